"""The next step of one Module's upgrade on one node, from all that is observed there."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from informers.resource import Key
from kmm.api.core import Pod
from kmm.api.dra import ResourceSlice, published
from kmm.rules import pods, taints
from kmm.rules.module.ledger import group_of
from kmm.rules.module.revisions import same_driver
from kmm.rules.node import health_check
from kmm.rules.node.assignment import Assignment, Draining, NoVerdict, Reloading, Verifying
from kmm.rules.node.health_check import Check
from kmm.rules.node.model import Turn
from kmm.rules.rollout import drain, kernel_log, phases, turns
from kmm.rules.rollout.drain import Drain, DrainScope
from kmm.rules.rollout.judge import UpgradingNode
from kmm.rules.rollout.progress import Advance
from kmm.rules.rollout.snapshot import NodeSnapshot
from kmm.rules.states import State

# A Pod can be scheduled just before the node is tainted, and arrive after the drain.
_STILL_IN_USE = (State.WAITING_FOR_HOLDERS, State.WAITING_FOR_DEPENDENTS, State.UNLOAD_FAILED)


class Readings(Struct, frozen=True):
    """What an upgrade needs to know that no cache has."""

    slices: tuple[ResourceSlice, ...] | None = None
    """The node's ResourceSlices, if they were needed."""
    best_in_group: int = 0
    """The most devices that a node of its group offers now. The caches have that."""
    refusals: Mapping[Key, str] = {}
    """By Pod: why a dry run of its eviction failed."""
    error: str = ""
    """Why some of this could not be read."""


class UpgradeStep(Struct, frozen=True):
    before: Assignment
    progress: Advance
    evictions: tuple[Pod, ...] = ()
    check_to_start: str = ""
    """The name of the health check's Pod, if that is to be made now."""
    log_reader_to_start: str = ""
    """The same for the Pod that reads the kernel's log."""
    kernel_warning: str = ""
    spent_checks: tuple[Pod, ...] = ()
    check: Check = Check()
    blocked: bool = False
    """Its drain waits for a Pod that is not on its way out."""
    polls: bool = False
    """It waits for something that no watch reports."""


def is_upgrading(snapshot: NodeSnapshot, key: Key) -> bool:
    """Whether the Module's rollout has anything to do on the node, if only to clean up."""
    node, stored = snapshot.node, snapshot.view(key).assignment
    return bool(
        (stored and (stored.upgrade or stored.verdict))
        or node.metadata.name in snapshot.resolve(key).upgrades
        or taints.upgraded_by(node) == key
        or _check_pods(snapshot, key)
    )


def is_draining(snapshot: NodeSnapshot, key: Key) -> bool:
    """Whether the next step depends on who uses the node's devices."""
    upgrade = snapshot.view(key).upgrade
    if upgrade is None or taints.upgraded_by(snapshot.node) != key:
        return False
    return isinstance(upgrade.phase, Draining) or snapshot.plan(key).state in _STILL_IN_USE


def may_be_free(snapshot: NodeSnapshot, key: Key) -> bool:
    """Whether the node has yielded its place to others, and the caches know of no user on it."""
    view = snapshot.view(key)
    verdict = view.assignment.verdict if view.assignment else None
    return isinstance(verdict, NoVerdict) and verdict.yielded and not view.blocking_upgrade


def needs_slices(snapshot: NodeSnapshot, key: Key) -> bool:
    upgrade, plan = snapshot.view(key).upgrade, snapshot.plan(key)
    if upgrade is None or not snapshot.dra_drivers(key):
        return False
    return isinstance(upgrade.phase, Draining) or plan.running or plan.starts_plugin


def drain_scope(snapshot: NodeSnapshot, key: Key) -> DrainScope:
    module, plan, view = snapshot.resolve(key), snapshot.plan(key), snapshot.view(key)
    turn = view.upgrade or plan.turn or Turn(module.current(snapshot.node), plan.revision)
    goal = turn.goal
    is_in_the_way = plan.state is State.WAITING_FOR_HOLDERS and view.reloading
    if not (
        is_in_the_way
        or turns.disturbs_users(module, replace(view, assignment=plan.decision.assignment), turn)
    ):
        return DrainScope()
    reloads = turns.reloads(plan.loaded, turn)
    affected = [key, *(snapshot.affected_by(key) if reloads else ())]
    # Users that lose their devices for good have nowhere to go, so a removal evicts nobody.
    is_removal = goal.is_empty or (goal.id.plugin is None and bool(view.plugins))
    is_refused = any(snapshot.resolve(each).policy.drain == "Wait" for each in affected)
    return DrainScope(
        users={user.pod: user for user in snapshot.holders(affected)},
        whole_node=reloads and turns.reboots(module, turn),
        evict=module.drain == "Evict" and not (is_removal or is_refused),
    )


def evictable(snapshot: NodeSnapshot, key: Key) -> list[Pod]:
    """Return the Pods that a drain would evict, if their disruption budgets allow."""
    scope, since = drain_scope(snapshot, key), _closed_since(snapshot, key)
    users = drain.users(snapshot.workloads, scope)
    return [pod for pod in users if not drain.why_not_evict(pod, scope, since)]


def plan_upgrade(
    snapshot: NodeSnapshot, key: Key, readings: Readings, now: datetime, watched_since: datetime
) -> UpgradeStep:
    module, node, plan = snapshot.resolve(key), snapshot.node, snapshot.plan(key)
    before = plan.decision.assignment or Assignment()
    draining = is_draining(snapshot, key)
    users = _plan_drain(snapshot, key, readings) if draining else Drain()
    checks = {pod.metadata.name: pod for pod in _check_pods(snapshot, key)}
    check_name = _check_name(snapshot, key, before)
    check = health_check.result_of(checks.get(check_name)) if check_name else Check()
    phase = before.upgrade.phase if before.upgrade else None
    log_name = kernel_log.pod_name(module, node, phase) if isinstance(phase, Reloading) else ""
    dependents = before.upgrade.before.dependents if before.upgrade else ()
    in_doubt = {name: snapshot.count([name]) for name in snapshot.resources(key).in_doubt()}
    seen = UpgradingNode(
        name=node.metadata.name,
        plan=plan,
        group=group_of(node),
        boot_id=node.status.node_info.boot_id,
        plugin_pods=tuple(pod.metadata.uid for pod in snapshot.view(key).plugins),
        up=node.up_since is not None,
        marked_for_removal=turns.is_marked_for_removal(node),
        taint_holder=taints.upgraded_by(node),
        users=users.waiting_for,
        blocked=users.blocked,
        is_free=snapshot.is_live
        and not drain.users(snapshot.workloads, drain_scope(snapshot, key)),
        evictions_due=bool(users.evictions),
        devices=_count_devices(snapshot, key, readings),
        best_devices=_best_devices(snapshot, key, readings),
        enough_devices=snapshot.view(key).devices.enough,
        resources=tuple((name, each.offered) for name, each in in_doubt.items() if each.offered),
        best_resources=tuple((name, each.best) for name, each in in_doubt.items() if each.best),
        unobserved=readings.error,
        serving_dependents=tuple(k for k in snapshot.affected_by(key) if snapshot.plan(k).running),
        dependent_down=_dependent_down(snapshot, dependents),
        dependent_stuck=_dependent_stuck(snapshot, key),
        check=check,
        has_tried_goal=_has_tried_goal(snapshot, key),
        kernel_log=kernel_log.result_of(checks.get(log_name), now),
        watched_since=watched_since,
    )
    progress = phases.advance(module, before, seen, now)

    old, new = (each.upgrade and each.upgrade.phase for each in (before, progress.assignment))
    goes_on = new is not None and type(new) is type(old)
    checking = bool(check_name) and isinstance(new, Verifying)
    needed = {check_name * checking, log_name * progress.reads_kernel_log}
    spent = (p for name, p in checks.items() if name not in needed or health_check.was_rejected(p))
    counts_devices = progress.assignment.reloading and plan.running and readings.slices is not None
    # After an edit, a drain that can still be called off may turn out to be for nothing.
    is_confirmed = not before.can_be_released or (module.rollout is not None and plan.pulled)
    return UpgradeStep(
        before,
        progress,
        evictions=users.evictions if goes_on and is_confirmed and not readings.error else (),
        check_to_start=check_name if checking and check_name not in checks else "",
        log_reader_to_start=log_name if log_name in needed - checks.keys() else "",
        kernel_warning=seen.kernel_log.warning if seen.kernel_log and progress.verdict else "",
        spent_checks=tuple(spent),
        check=check,
        blocked=users.blocked,
        polls=bool(draining or readings.error or counts_devices or progress.reads_kernel_log),
    )


def stale_slices(snapshot: NodeSnapshot, key: Key, readings: Readings) -> list[ResourceSlice]:
    """Return what the stopped DRA driver published, just before its successor may start.

    A healthy driver does not rewrite identical slices, so only their absence tells the new
    driver's devices from the old one's.
    """
    if not (snapshot.view(key).reloading and snapshot.plan(key).starts_plugin):
        return []
    drivers = snapshot.dra_drivers(key)
    return [each for each in readings.slices or () if each.spec.driver in drivers]


def _closed_since(snapshot: NodeSnapshot, key: Key) -> datetime | None:
    """Return the time after which a new Pod must have come despite the taint."""
    upgrade = snapshot.view(key).upgrade
    match upgrade and upgrade.phase:
        case Draining(since) | Reloading(since):
            return since
    return None


def _plan_drain(snapshot: NodeSnapshot, key: Key, readings: Readings) -> Drain:
    if not snapshot.is_live:
        return Drain((), "its Pods have yet to be read")
    scope = drain_scope(snapshot, key)
    users = drain.users(snapshot.workloads, scope)
    return drain.plan_drain(users, scope, _closed_since(snapshot, key), readings.refusals)


def _has_tried_goal(snapshot: NodeSnapshot, key: Key) -> bool:
    view = snapshot.view(key)
    loading = view.worker.entry if view.worker and view.worker.action == "Load" else None
    tried = snapshot.plan(key).loaded or loading
    return bool(view.upgrade and tried and same_driver(tried, view.upgrade.goal))


def _check_name(snapshot: NodeSnapshot, key: Key, assignment: Assignment) -> str:
    """Name the Pod of the health check, if the node is to pass one. A way back needs none."""
    module, upgrade = snapshot.resolve(key), assignment.upgrade
    is_checked = upgrade and not upgrade.purpose.goes_back and module.policy.health_check
    if upgrade and is_checked and isinstance(upgrade.phase, Reloading):
        return health_check.pod_name(module, snapshot.node, upgrade.phase)
    return ""


def _count_devices(snapshot: NodeSnapshot, key: Key, readings: Readings) -> int | None:
    """Count what the plugin that the node should run offers. None if there is no way to."""
    module, plugin = snapshot.resolve(key), snapshot.plan(key).revision.id.plugin
    driver = module.plugin_sets.dra_driver(plugin)
    if driver and readings.slices is not None:
        return len(published(each for each in readings.slices if each.spec.driver == driver))
    if driver or (plugin and module.resource_names):
        return snapshot.view(key).devices.offered
    resources = snapshot.resources(key)
    if plugin and resources.can_tell_new and _gives_up_in_tree_driver(snapshot, key):
        return snapshot.count(resources.new()).offered
    return None


def _gives_up_in_tree_driver(snapshot: NodeSnapshot, key: Key) -> bool:
    """Nobody has counted the devices of such a node, but they may well have been at work."""
    turn = snapshot.view(key).upgrade or snapshot.plan(key).turn
    if turn is None or turn.goal.config is None:
        return False
    return bool(turn.fallback.is_empty and turn.goal.config.in_tree and turn.goal.id.plugin)


def _best_devices(snapshot: NodeSnapshot, key: Key, readings: Readings) -> int:
    """A count that the whole group has lost is no fault of this node's, but none at all is."""
    best, in_group = snapshot.view(key).devices.best, readings.best_in_group
    at_least = 1 if best or in_group or _gives_up_in_tree_driver(snapshot, key) else 0
    # While a node is on trial or has just booted, its group may have no other node to go by.
    turn = snapshot.plan(key).turn
    is_on_trial = turn and (turn.repair or not snapshot.is_outdated(key))
    has_booted_alone = snapshot.plan(key).loaded is None and not in_group
    return max(best if is_on_trial or has_booted_alone else min(best, in_group), at_least)


def _dependent_down(snapshot: NodeSnapshot, dependents: Iterable[Key]) -> str:
    for key in dependents:
        plan = snapshot.plan(key)
        belongs_here = plan.eligible or plan.awaits_dependency
        if belongs_here and not plan.running:
            return f"the Module {key} does not serve again: {plan.reason}"
    return ""


def _dependent_stuck(snapshot: NodeSnapshot, key: Key) -> str:
    for dependent in snapshot.reloaded_with(key):
        if (plan := snapshot.plan(dependent)).state is State.UNLOAD_FAILED:
            return f"the Module {dependent} does not unload: {plan.reason.detail}"
    return ""


def _check_pods(snapshot: NodeSnapshot, key: Key) -> list[Pod]:
    own = snapshot.own_pods.get(key, ())
    return [pod for pod in own if pods.examines_node(pod) and not pods.is_startup_check(pod)]
