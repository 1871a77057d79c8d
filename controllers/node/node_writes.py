"""The writes to the Node itself: its labels, annotations, taints and condition. Pure."""

from collections.abc import Iterator, Mapping
from datetime import datetime

from msgspec.structs import replace

from controllers.node import actions
from controllers.node.observe import Observation
from informers.resource import Key
from informers.writes import Action, Patch, Write
from kmm import labels
from kmm.api.core import NODES, Json, Node
from kmm.manifests.settings import Settings
from kmm.rules import taints
from kmm.rules.module.ledger import group_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NOTHING
from kmm.rules.node import node_taints
from kmm.rules.node.assignment import (
    Assignment,
    Origin,
    assignment_of,
    assignments,
    encode,
)
from kmm.rules.node.model import NodePlan
from kmm.rules.node.node_labels import plugin_ready_changes
from kmm.rules.rollout import startup_taints
from kmm.rules.rollout.node_upgrade import UpgradeStep
from kmm.rules.rollout.snapshot import NodeSnapshot


def patch_node(
    seen: Observation,
    snapshot: NodeSnapshot,
    plans: Mapping[Key, NodePlan],
    upgrades: Mapping[Key, UpgradeStep],
    settings: Settings,
    now: datetime,
) -> Iterator[Write]:
    """Labels, annotations and taints change in one patch, so that they always agree."""
    before, after = seen.node, snapshot.node
    done: dict[Key, list[Action]] = {}
    for key, step in upgrades.items():
        if step.progress.assignment != step.before or after.spec != before.spec:
            done[key] = list(actions.of_upgrade(snapshot, key, step, before))
    for key, plan in plans.items():
        marked = _with_marks(after, snapshot, key, plan)
        if plan.labels or marked is not after:
            after = marked
            done.setdefault(key, []).extend(actions.of_labels(snapshot, key, plan))
    for key in plans if after is not before else ():
        for action in actions.of_health(snapshot, key, before, after):
            done.setdefault(key, []).append(action)
    after = node_taints.with_quarantine(_with_startup_taints(seen, snapshot, after, settings, done))
    after = node_taints.with_autoscaler_annotations(_without_spent_retry(after))
    yield from _write_condition(before, after, snapshot, seen.modules, now)

    label_changes = {k: v for plan in plans.values() for k, v in plan.labels.items()}
    released = None if taints.upgraded_by(after) else taints.upgraded_by(before)
    if released:  # This saves the labeller, which takes over from here, a patch of its own.
        plugins = snapshot.view(released).plugins
        label_changes |= plugin_ready_changes(released, before.metadata.labels, plugins)
    if body := _merge_patch(before, after, label_changes):
        performed = [action for each in done.values() for action in each]
        yield Write(Patch(NODES, before, body), list(done or seen.modules), performed)


def _with_startup_taints(
    seen: Observation,
    snapshot: NodeSnapshot,
    node: Node,
    settings: Settings,
    done: dict[Key, list[Action]],
) -> Node:
    served = {} if seen.unread else startup_taints.served(snapshot, seen.modules)
    for taint, (key, *_) in served.items():
        why = "every Module that names it serves on the node"
        done.setdefault(key, []).append(actions.action("untaint", why, snapshot, key, taint=taint))
    if node is seen.node:
        return node_taints.without_taints(node, served)
    returning = {
        taint: key
        for taint, key in startup_taints.returning(snapshot, seen.node, node).items()
        if not settings.would_keep_manager_off(node.metadata.name, taint)
    }
    for taint, key in returning.items():
        why = "the node has rebooted"
        done.setdefault(key, []).append(actions.action("taint", why, snapshot, key, taint=taint))
    lifted = {*served, *startup_taints.abandoned(seen.node, node)}
    return node_taints.with_taints(node_taints.without_taints(node, lifted), returning)


def _without_spent_retry(node: Node) -> Node:
    is_asked = labels.REPAIR_RETRY in node.metadata.annotations
    if is_asked and not any(each.repairs for each in assignments(node).values()):
        return node_taints.with_annotations(node, {labels.REPAIR_RETRY: None})
    return node


def _merge_patch(before: Node, after: Node, label_changes: dict[str, str | None]) -> Json:
    had, has = before.metadata.annotations, after.metadata.annotations
    changed = {name: has.get(name) for name in {**had, **has} if had.get(name) != has.get(name)}
    metadata = {"labels": label_changes, "annotations": changed}
    body: Json = {
        "metadata": {name: changes for name, changes in metadata.items() if changes},
        "spec": {"taints": after.spec.taints} if after.spec.taints != before.spec.taints else {},
    }
    return {name: part for name, part in body.items() if part}


def with_assignment(node: Node, key: Key, assignment: Assignment | None) -> Node:
    """One that says nothing is not stored."""
    if assignment and assignment.revision == NOTHING:
        keeps_work_off = assignment.startup_taint and assignment.startup_taint.has_returned
        if not (assignment.upgrade or assignment.verdict or keeps_work_off):
            assignment = None
    name = labels.node_assignment(*key)
    if assignment == assignment_of(node, key) and (
        assignment or name not in node.metadata.annotations
    ):
        return node
    return node_taints.with_annotations(node, {name: encode(assignment)})


def _with_marks(node: Node, snapshot: NodeSnapshot, key: Key, plan: NodePlan) -> Node:
    module, assignment = snapshot.resolve(key), plan.decision.assignment
    if module.frozen:
        return _with_marks_while_frozen(node, module, assignment) if assignment else node
    if assignment and plan.labels:
        # This patch may stop the plugin. Noting the best count now saves one when the devices go.
        best = max(assignment.best_devices, snapshot.view(key).devices.best)
        assignment = replace(assignment, best_devices=best)
    # Until its first load, a node's wanted entry says as much, so the label's patch can be awaited.
    can_wait = plan.wanted and not (plan.labels or plan.loaded or assignment_of(node, key))
    # Only the assignment tells a dependency that leaves meanwhile from a mistyped selector.
    can_wait = can_wait and not module.dependencies
    # A node that keeps its plugin for the users still needs to know which resources are whose.
    is_kept = assignment is None and plan.kept is not None
    node = node if can_wait or is_kept else with_assignment(node, key, assignment)
    # A permission to lose the driver lapses when the node serves again.
    permit = labels.node_removal(*key)
    is_leaving = plan.decision.selection.held or (
        module.spec.role is None and plan.revision.id.plugin
    )
    has_lapsed = module.gone or (plan.eligible and assignment and not is_leaving)
    if has_lapsed and permit in node.metadata.annotations:
        return node_taints.with_annotations(node, {permit: None})
    return node


def _with_marks_while_frozen(node: Node, module: ResolvedModule, assignment: Assignment) -> Node:
    """What is adopted without the spec may be a guess, unlike the ledger's choice and the boot."""
    good, stored = module.good_while_frozen(group_of(node)), assignment_of(node, module.key)
    if (assignment.revision, assignment.origin) == (good, Origin.LEDGER):
        return with_assignment(node, module.key, assignment)
    if stored and stored.boot_id != assignment.boot_id:
        return with_assignment(node, module.key, replace(stored, boot_id=assignment.boot_id))
    return node


def _write_condition(
    before: Node, after: Node, snapshot: NodeSnapshot, subjects: list[Key], now: datetime
) -> Iterator[Write]:
    """A node that has never been unhealthy has no such condition, and so costs no write."""
    had, has = (
        sorted(key for key, its in assignments(node).items() if its.unhealthy)
        for node in (before, after)
    )
    conditions = before.status.conditions
    was_true = any((c.type, c.status) == (labels.PROBLEM_CONDITION, "True") for c in conditions)
    if was_true == bool(has) and (had == has or not has):
        return
    faults = (f"{key}: {snapshot.plan(key).fault or 'it is unhealthy'}" for key in has)
    message, time = "; ".join(faults) or "its Modules are healthy", f"{now:%Y-%m-%dT%H:%M:%SZ}"
    condition = {
        "type": labels.PROBLEM_CONDITION,
        "status": str(bool(has)),
        "reason": "ModuleUnhealthy" if has else "ModulesHealthy",
        "message": message,
        "lastHeartbeatTime": time,
        **({} if was_true == bool(has) else {"lastTransitionTime": time}),
    }
    body = {"status": {"conditions": [condition]}}
    yield Write(
        Patch(NODES, before, body, status=True, strategic=True), has or subjects, independent=True
    )
