"""All the writes for one node, in order. Pure.

Each relies on the ones before it. A worker's result is recorded before its Pod is deleted, and the
labels stop a plugin before an unloader starts.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from controllers.node import actions, nmc_writes, pod_writes
from controllers.node.observe import Observation
from informers.resource import Key
from informers.writes import Action, Delete, Patch, Write
from kmm import labels
from kmm.api.core import NODES, Json, Node
from kmm.api.dra import RESOURCE_SLICES
from kmm.manifests.settings import Settings
from kmm.rules import taints
from kmm.rules.module.revisions import NOTHING
from kmm.rules.node import node_taints
from kmm.rules.node.assignment import Assignment, Draining, Reloading, assignment_of, encode
from kmm.rules.node.model import NodePlan, StartPull, StartWorker
from kmm.rules.node.node_labels import plugin_ready_changes
from kmm.rules.rollout import node_upgrade, startup_taints
from kmm.rules.rollout.node_upgrade import UpgradeStep
from kmm.rules.rollout.snapshot import NodeSnapshot

POLL_SECONDS = 2.0
"""For what no watch tells us: other people's Pods, and a node's ResourceSlices."""
FIRST_POLL_SECONDS = 0.25


class NodeWork(Struct, frozen=True):
    snapshot: NodeSnapshot
    """The node, with its upgrades as they will be."""
    plans: Mapping[Key, NodePlan]
    upgrades: Mapping[Key, UpgradeStep]
    writes: list[Write]
    requeue_after: float | None


def plan_work(
    seen: Observation, settings: Settings, now: datetime, watched_since: datetime
) -> NodeWork:
    snapshot, upgrades = _advance_upgrades(seen, now, watched_since)
    plans = {key: snapshot.plan(key) for key in seen.modules if _may_act(seen, snapshot, key)}
    starts = [key for key, plan in plans.items() if _starts_a_pod(plan, upgrades.get(key))]
    config = nmc_writes.plan_config(snapshot, plans, needed_as_owner=starts)
    pods = pod_writes.PodWrites(snapshot, config, settings, now)
    writes = [
        *config.writes,
        *_remove_stale_slices(seen, snapshot, plans),
        *_patch_node(seen, snapshot, plans, upgrades),
        *(write for key, plan in plans.items() for write in pods.for_steps(key, plan)),
        *(write for key, step in upgrades.items() for write in pods.for_upgrade(key, step)),
    ]
    timers = [step.progress.timer for step in upgrades.values()]
    timers += (pods.retry_at(plan) for plan in plans.values())
    waits = [max((timer - now).total_seconds(), 0) for timer in timers if timer]
    waits += (_poll_interval(step, now) for step in upgrades.values() if step.polls)
    if _polls(seen, plans):
        waits.append(POLL_SECONDS)
    return NodeWork(snapshot, plans, upgrades, writes, min(waits, default=None))


def _advance_upgrades(
    seen: Observation, now: datetime, watched_since: datetime
) -> tuple[NodeSnapshot, dict[Key, UpgradeStep]]:
    """Move each upgrade on first, so that its new phase and its labels share one patch."""
    snapshot, steps = seen.snapshot, {}
    for key, readings in seen.readings.items():
        module = snapshot.resolve(key)
        if module.frozen or key not in seen.modules:
            continue
        step = steps[key] = node_upgrade.plan_upgrade(snapshot, key, readings, now, watched_since)
        assignment = step.progress.assignment
        node = _with_assignment(snapshot.node, key, assignment)
        node = node_taints.with_upgrade_taint(node, key, wanted=assignment.upgrade is not None)
        snapshot = snapshot if node == snapshot.node else snapshot.with_node(node)
    return snapshot, steps


def _with_assignment(node: Node, key: Key, assignment: Assignment | None) -> Node:
    """One that says nothing is not stored."""
    if (
        assignment
        and assignment.revision == NOTHING
        and not (assignment.upgrade or assignment.verdict)
    ):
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
        return node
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
    node = node if can_wait or is_kept else _with_assignment(node, key, assignment)
    # A permission to lose the driver lapses when the node serves again.
    permit = labels.node_removal(*key)
    is_leaving = plan.decision.selection.held or (
        module.spec.role is None and plan.revision.id.plugin
    )
    has_lapsed = module.gone or (plan.eligible and assignment and not is_leaving)
    if has_lapsed and permit in node.metadata.annotations:
        return node_taints.with_annotations(node, {permit: None})
    return node


def _may_act(seen: Observation, snapshot: NodeSnapshot, key: Key) -> bool:
    """If a new phase needs facts that were not read, the pass after its write reads them."""
    plan, readings = snapshot.plan(key), seen.readings.get(key)
    if readings and plan.starts_plugin and node_upgrade.needs_slices(snapshot, key):
        return readings.slices is not None
    return snapshot.is_live or not plan.needs_live_read


def _starts_a_pod(plan: NodePlan, upgrade: UpgradeStep | None) -> bool:
    starts = any(isinstance(step, StartWorker | StartPull) for step in plan.steps)
    return starts or bool(upgrade and (upgrade.check_to_start or upgrade.log_reader_to_start))


def _remove_stale_slices(
    seen: Observation, snapshot: NodeSnapshot, plans: Mapping[Key, NodePlan]
) -> Iterator[Write]:
    for key in plans.keys() & seen.readings.keys():
        for stale in node_upgrade.stale_slices(snapshot, key, seen.readings[key]):
            why = "only what the next DRA driver publishes may count"
            action = actions.action("delete slice", why, snapshot, key, slice=stale.metadata.name)
            yield Write(Delete(RESOURCE_SLICES, stale), [key], [action])


def _patch_node(
    seen: Observation,
    snapshot: NodeSnapshot,
    plans: Mapping[Key, NodePlan],
    upgrades: Mapping[Key, UpgradeStep],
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
    startup = {} if seen.unread else startup_taints.served_startup_taints(snapshot, seen.modules)
    for taint, (key, *_) in startup.items():
        why = "every Module that names it serves on the node"
        done.setdefault(key, []).append(actions.action("untaint", why, snapshot, key, taint=taint))
    after = node_taints.with_autoscaler_annotations(node_taints.without_taints(after, startup))

    label_changes = {k: v for plan in plans.values() for k, v in plan.labels.items()}
    released = None if taints.upgraded_by(after) else taints.upgraded_by(before)
    if released:  # This saves the labeller, which takes over from here, a patch of its own.
        plugins = snapshot.view(released).plugins
        label_changes |= plugin_ready_changes(released, before.metadata.labels, plugins)
    if body := _merge_patch(before, after, label_changes):
        performed = [action for each in done.values() for action in each]
        yield Write(Patch(NODES, before, body), list(done or seen.modules), performed)


def _merge_patch(before: Node, after: Node, label_changes: dict[str, str | None]) -> Json:
    had, has = before.metadata.annotations, after.metadata.annotations
    changed = {name: has.get(name) for name in {**had, **has} if had.get(name) != has.get(name)}
    metadata = {"labels": label_changes, "annotations": changed}
    body: Json = {
        "metadata": {name: changes for name, changes in metadata.items() if changes},
        "spec": {"taints": after.spec.taints} if after.spec.taints != before.spec.taints else {},
    }
    return {name: part for name, part in body.items() if part}


def _poll_interval(step: UpgradeStep, now: datetime) -> float:
    """Most of an upgrade's waits are over in a moment, so look often at first."""
    upgrade = step.progress.assignment.upgrade
    match upgrade and upgrade.phase:
        case Draining(since) | Reloading(since):
            return min(max((now - since).total_seconds() / 4, FIRST_POLL_SECONDS), POLL_SECONDS)
    return POLL_SECONDS


def _polls(seen: Observation, plans: Mapping[Key, NodePlan]) -> bool:
    waits_for_pods = any(plan.polls for plan in plans.values())
    return bool(seen.unread or seen.differs_from_cache or waits_for_pods)
