"""The writes for the DaemonSets of one Module and role. Pure."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from controllers.helpers import daemonsets
from controllers.helpers.daemonsets import DesiredSet
from informers.resource import Key
from informers.writes import Action, Delete, Patch, Request, Write, remove_finalizers
from kmm import labels
from kmm.api.core import DAEMON_SETS, DaemonSet, Node, Pod, Toleration
from kmm.api.revision import Snapshot
from kmm.manifests.daemonset import ON_DELETE, ROLLING_UPDATE
from kmm.manifests.settings import KUBELET_ROOT_DIR
from kmm.rules import pods, taints
from kmm.rules.module import plugins
from kmm.rules.module.conditions import UPDATING, Problem
from kmm.rules.module.plugins import InUse, NeededSet
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.assignment import assignment_of, encode
from kmm.rules.node.model import NodePlan
from kmm.rules.states import State
from kmm.rules.text import join_first

POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Observation:
    module: ResolvedModule
    role: labels.Role
    daemon_sets: Sequence[DaemonSet]
    in_use: InUse
    nodes: Collection[Node]
    module_pods: Collection[Pod]
    plan_on: Callable[[Node], NodePlan]
    kept_for_users: bool = False
    """Some node keeps its plugin only for the users of its devices."""
    removals_held: bool = False
    claims: Callable[[str], Mapping[Key, Collection[str]]] = lambda driver: {}
    """Given a DRA driver: the claims that are in use, each with its nodes."""
    neighbours: Sequence[ResolvedModule] = ()
    """The other Modules with a DRA driver."""
    kubelet_root_dir: str = KUBELET_ROOT_DIR


@dataclass
class PluginPlan:
    writes: list[Write] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    poll_seconds: float | None = None
    """Set if it waits for something that does not enqueue the Module."""
    podless: list[DesiredSet] = field(default_factory=list)
    """DaemonSets that have none of the Pods that they should. Their status never says why."""


def plan_identification(module: ResolvedModule, role: labels.Role) -> PluginPlan:
    """Note on inherited DaemonSets which revision they run. No Pod restarts."""
    plan = PluginPlan()
    for each in module.plugin_sets.unidentified:
        if pods.role_of(each.metadata) == role:
            revision = plugins.identify(module, each, partial(_was_made_from, module, each))
            body = {"metadata": {"annotations": {labels.PLUGIN_REVISION: encode(revision)}}}
            patch = Patch(DAEMON_SETS, each, body, if_unchanged=False)
            plan.writes.append(Write(patch, [module.key]))
            plan.problems.append(Problem(UPDATING, f"{each.metadata.name} is being taken over"))
            plan.poll_seconds = POLL_SECONDS
    return plan


def _was_made_from(module: ResolvedModule, existing: DaemonSet, snapshot: Snapshot) -> bool:
    desired = daemonsets.desired_set(module, snapshot, pods.version_of(existing.metadata))
    return desired.was_written_to(existing)


def plan_plugin(seen: Observation) -> PluginPlan:
    module, plan = seen.module, PluginPlan()
    sets = plugins.plan_daemon_sets(module, seen.role, seen.daemon_sets, seen.in_use)
    for surplus in (*sets.twins, *sets.retired):
        in_use = seen.kept_for_users
        if (surplus in sets.twins and not in_use) or plugins.is_idle(
            surplus, seen.module_pods, seen.nodes, in_use=in_use
        ):
            action = _action("delete DaemonSet", "no node needs it", module, surplus.metadata.name)
            plan.writes.append(_write(module, Delete(DAEMON_SETS, surplus), action))
        else:
            plan.poll_seconds = POLL_SECONDS
    for needed in sets.needed:
        if (old := needed.existing) and plugins.waits_for_its_pods(old):
            why = "it starts no Pods, and its successor needs the name"
            action = _action("release DaemonSet", why, module, old.metadata.name)
            patches = remove_finalizers(DAEMON_SETS, old, plugins.FOREGROUND_DELETION)
            plan.writes += [_write(module, each, action) for each in patches]
            continue
        port = plugins.DEFAULT_HEALTH_PORT
        if seen.role == "dra":
            port = plugins.health_port(module, needed.existing, seen.neighbours)
        kept = () if needed.existing else _tolerations_of_kept_nodes(seen)
        desired = daemonsets.desired_set(
            module, needed.snapshot, needed.schedule, port, kept, seen.kubelet_root_dir
        )
        write, problem = _converge(seen, needed, desired)
        plan.writes += [write] if write else []
        plan.problems += [problem] if problem else []
        if problem and problem.reason != UPDATING:
            plan.poll_seconds = POLL_SECONDS
        if not write and needed.existing and _has_no_pods(needed.existing):
            plan.podless.append(desired)
    return plan


def _converge(
    seen: Observation, needed: NeededSet, desired: DesiredSet
) -> tuple[Write | None, Problem | None]:
    """Return the write that a DaemonSet needs, and what it waits for."""
    module, existing = seen.module, needed.existing
    if existing and _needs_no_update(seen, existing, desired):
        return None, _progress(module, existing)
    if obstacle := _obstacle(seen, needed, desired):
        return None, obstacle
    name = existing.metadata.name if existing else desired.key.name
    image = desired.pod_spec["containers"][0]["image"]
    problem = None if module.rolls_plugin else Problem(UPDATING, f"{name} is starting its Pods")
    if existing is None:
        action = _action("create DaemonSet", "nodes need its plugin", module, name, image)
        return _write(module, daemonsets.create(desired), action), problem
    if stranded := _stranded(seen, needed):
        # New Pods get the new template, and no running one is restarted for it.
        desired = desired.with_strategy(ON_DELETE)
        message = f"a taint would keep the driver from its users on {join_first(stranded)}"
        problem = Problem(State.WAITING_FOR_HOLDERS, message)
        if daemonsets.is_as_written(existing, desired):
            return None, problem
    action = _action("update DaemonSet", "it differs from the spec", module, name, image)
    return _write(module, daemonsets.update(existing, desired), action), problem


def _needs_no_update(seen: Observation, existing: DaemonSet, desired: DesiredSet) -> bool:
    if daemonsets.is_as_written(existing, desired):
        return True
    # A DaemonSet stops its Pods at once on the nodes whose taints it no longer tolerates.
    if daemonsets.is_untouched(existing) and (
        seen.module.paused or seen.removals_held or _would_drop_a_node(seen, existing, desired)
    ):
        return existing.metadata.controller is not None
    # One from before the Module turned Rolling finishes any update that it has begun.
    status = existing.status
    updating = status.updated_number_scheduled < status.desired_number_scheduled
    updating = updating or status.observed_generation < existing.metadata.generation
    as_before = daemonsets.is_as_written(existing, desired.with_strategy(ROLLING_UPDATE))
    return seen.module.rolls_plugin and as_before and updating


def _would_drop_a_node(seen: Observation, existing: DaemonSet, desired: DesiredSet) -> bool:
    """A node that is about to stop its plugin may yet find users, when its Pods are read."""
    had, has = existing.spec.template.spec.tolerations, desired.tolerations
    if set(had) <= set(has):
        return False
    return any(
        seen.plan_on(node).state in (State.WAITING_FOR_HOLDERS, State.STOPPING_PLUGIN)
        for node in seen.nodes
        if set(taints.untolerated(node, has)) - set(taints.untolerated(node, had))
        and pods.runs_on(existing, node.metadata.labels)
    )


def _tolerations_of_kept_nodes(seen: Observation) -> tuple[Toleration, ...]:
    """Return what the spec has lost, and a DaemonSet that is made again needs for those nodes."""
    if not (seen.kept_for_users or seen.removals_held or seen.module.paused or seen.module.frozen):
        return ()
    key, has = seen.module.key, seen.module.spec.pod_tolerations
    barred = (assignment_of(node, key) for node in seen.nodes if taints.untolerated(node, has))
    had = (each for assignment in barred if assignment for each in assignment.tolerations)
    return tuple(dict.fromkeys(each for each in had if each not in has))


def _progress(module: ResolvedModule, existing: DaemonSet) -> Problem | None:
    """Under Rolling the DaemonSets restart nothing, and the nodes' states say all."""
    name, status = existing.metadata.name, existing.status
    if module.rolls_plugin:
        return None
    if status.observed_generation < existing.metadata.generation:
        return Problem(UPDATING, f"{name} is starting its Pods")
    updated, wanted = status.updated_number_scheduled, status.desired_number_scheduled
    return (
        Problem(UPDATING, f"{name} has updated {updated} of {wanted} Pods")
        if updated < wanted
        else None
    )


def _has_no_pods(existing: DaemonSet) -> bool:
    status = existing.status
    observed = status.observed_generation >= existing.metadata.generation
    return observed and status.desired_number_scheduled > 0 and not status.updated_number_scheduled


def _obstacle(seen: Observation, needed: NeededSet, desired: DesiredSet) -> Problem | None:
    """Say why a new template would stop a Pod that must stay, or start one that must not."""
    if needed.existing and (dra := needed.snapshot.dra):
        driver = needed.existing.spec.template.metadata.annotations.get(labels.DRA_DRIVER, "")
        if driver != dra.driver_name and (claims := seen.claims(driver)):
            message = f"{driver} stays for the claims {join_first(claims)}"
            return Problem(State.WAITING_FOR_HOLDERS, message)
    selector = desired.pod_spec["nodeSelector"]
    nodes = _unprepared(seen, needed, selector)
    message = f"the DaemonSet waits for the labels of {join_first(nodes)}"
    return Problem("LabellingNodes", message) if nodes else None


def _unprepared(seen: Observation, needed: NeededSet, selector: dict[str, str]) -> list[str]:
    """Name the nodes on which a new node selector would stop or start a Pod out of turn."""
    module, existing = seen.module, needed.existing
    if existing and existing.spec.template.spec.node_selector == selector:
        return []

    def out_of_turn(node: Node) -> bool:
        have = node.metadata.labels
        selected = pods.selects(selector, module.key, needed.schedule, have)
        running = existing is not None and pods.runs_on(existing, have)
        if selected == running:
            return False
        if running and existing and plugins.follows_our_labels(existing):
            return True  # Its labels will either stop the Pod, once that is safe, or keep it.
        plan = seen.plan_on(node)
        planned = {k: v for k, v in (have | plan.labels).items() if v is not None}
        in_use = running and plan.state is State.WAITING_FOR_HOLDERS
        return in_use or pods.selects(selector, module.key, needed.schedule, planned) != selected

    return [node.metadata.name for node in seen.nodes if out_of_turn(node)]


def _stranded(seen: Observation, needed: NeededSet) -> list[str]:
    """Name the nodes with device users where a DRA driver, once stopped, could not start again."""
    spec, dra = seen.module.spec, needed.snapshot.dra
    if spec.module_loader or dra is None or seen.module.rolls_plugin:
        return []
    in_use = {name for nodes in seen.claims(dra.driver_name).values() for name in nodes}
    return [
        node.metadata.name
        for node in seen.nodes
        if node.metadata.name in in_use
        and any(map(taints.bars_plugins, taints.untolerated(node, spec.pod_tolerations)))
    ]


def _action(
    name: str, why: str, module: ResolvedModule, daemon_set: str, image: str = ""
) -> Action:
    return Action(name, why, {"module": str(module.key), "daemon_set": daemon_set, "image": image})


def _write(module: ResolvedModule, request: Request, action: Action) -> Write:
    return Write(request, [module.key], [action], independent=True)
