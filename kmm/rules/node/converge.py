"""Given a node's assignment: its labels, its next worker or pull, and the state that it is in.

Nothing here knows why the node has that assignment. The node reconciler takes the step, the
Module's status shows the reason, and `kmm explain` prints it.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from kmm import labels
from kmm.api.images import ImageSpec
from kmm.api.nmc import Entry
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver
from kmm.rules.node import describe, health, kernel_state, pulling
from kmm.rules.node.health_check import CheckState, plan_startup_check
from kmm.rules.node.model import Decision, ModuleOnNode, NodePlan, StartWorker
from kmm.rules.node.node_labels import (
    LabelPlan,
    Service,
    plan_labels,
    plan_service,
    plugin_ready_labels,
)
from kmm.rules.node.pulling import Pull
from kmm.rules.node.transition import (
    AwaitReboot,
    LeaveToOther,
    Postpone,
    Reboot,
    Stay,
    Unload,
    plan_transition,
)
from kmm.rules.node.workers import PodPlan, plan_worker
from kmm.rules.states import State


def converge(
    module: ResolvedModule, node: ModuleOnNode, decision: Decision, ahead: Sequence[Pull]
) -> NodePlan:
    """`ahead` is what to pull for a later assignment."""
    selection, assignment = decision.selection, decision.assignment
    # An edit that is held back may have added a dependency.
    node = replace(node, assignment=assignment, missing=() if selection.held else node.missing)

    # What the kernel has, and what it should have.
    found = kernel_state.loaded_now(node)
    had = found or node.wanted or node.recorded
    wanted = module.entry(assignment.revision, had, assignment.tolerations) if assignment else None
    loaded = _as_recorded(module, node, found, wanted)
    replacement = pulling.for_replacement(node, loaded, wanted)
    can_load = replacement.is_done(node) and not selection.blocking
    transition = plan_transition(node, loaded, wanted, successor_can_load=can_load)
    if decision.holds_load:
        transition = Stay()
    leaving = isinstance(transition, Unload | Reboot | LeaveToOther | AwaitReboot)
    postponed = transition.reason if isinstance(transition, Postpone) else None

    # What that means for its labels, which start and stop its plugin.
    service = plan_service(module, node, decision, wanted, loaded, leaving=leaving)
    label_plan = plan_labels(module, node, selection, wanted, loaded, service)
    # A frozen Module may have no spec to look for the load with, until it is corrected.
    may_look = wanted or module.frozen
    is_looked_for = may_look and not loaded and kernel_state.lacks_record(node, module.key)
    if postponed or is_looked_for:
        label_plan = LabelPlan({}, kept=label_plan.stops if postponed else None)

    # And for its Pods.
    may_run = _plugin_may_run(module, node, label_plan)
    work = plan_worker(module, node, transition, selection, plugin_may_run=may_run)
    handing_over = transition.waiting if isinstance(transition, LeaveToOther) else None
    if isinstance(transition, LeaveToOther) and not (handing_over or may_run or node.plugins):
        loaded = None
    pulls = [replacement] if replacement.images else ahead
    pull_plan = pulling.plan_pulls(module, node, pulls, selection.blocking)
    pull_wait = pull_plan.reason

    plugin_wait = describe.plugin_wait(module, node, selection, service)
    unload_unrecorded = loaded is None and node.recorded is not None
    settled = not (plugin_wait or postponed or label_plan.changes or unload_unrecorded)
    reason = (
        postponed
        or (transition.reason if isinstance(transition, AwaitReboot) else None)
        or describe.kept_for_users(module, node, selection, service, label_plan)
        or work.reason
        or pull_wait
        or plugin_wait
        or handing_over
        or describe.at_rest(module, node, decision, loaded, service)
        or describe.READY[bool(label_plan.changes)]
    )
    running = settled and _runs_assignment(decision, loaded, service)

    # And how healthy it is.
    devices = node.devices.shortfall if service.plugin_wanted else ""
    serves = (running or (settled and service.ready)) and not devices
    check_steps, check = plan_startup_check(module, node, serves=serves)
    # A node whose record is lost serves on, whatever becomes of the loader that looks for its load.
    is_staying = assignment and not (selection.taints or selection.held or leaving or is_looked_for)
    fault = health.fault_of(node, work.reason, plugin_wait, devices, check) if is_staying else ""
    return NodePlan(
        reason=reason,
        wanted=wanted,
        recorded=_record(module, node, loaded, work),
        labels=label_plan.changes | plugin_ready_labels(module, node, service),
        steps=pull_plan.steps + work.steps + check_steps,
        needs_live_read=work.needs_live_read or _disturbs(module, node, decision, label_plan),
        decision=decision,
        awaits_dependency=describe.awaits_dependency(module, node, selection),
        loaded=loaded,
        leaving=leaving,
        starts_plugin=service.plugin_may_start and bool(label_plan.changes) and not node.plugins,
        running=running,
        fault=fault,
        healthy=serves and check.state is CheckState.PASSED,
        health=None if label_plan.kept else health.describe(decision, reason, fault, check),
        polls=work.needs_live_read and reason.state is State.WAITING_FOR_HOLDERS,
        kept=label_plan.kept,
        pulled=all(each.is_done(node) for each in pulls),
        pull_failure=pull_wait.detail if pull_wait and pull_wait.state is State.PULL_FAILED else "",
        findings=tuple(found for each in pulls for found in each.findings(module, node)),
        images=_images(module, node, wanted, *(each.entry for each in pulls if each.due), loaded),
    )


def _as_recorded(
    module: ResolvedModule, node: ModuleOnNode, found: Entry | None, wanted: Entry | None
) -> Entry | None:
    """Describe what is loaded in the terms of today's spec, where that needs no reload."""
    if found and wanted and same_driver(found, wanted):
        if node.worker and kernel_state.may_have_unloaded(node.worker):
            return None
        return kernel_state.loaded_as(wanted, found)
    if not (found or wanted) and (left := kernel_state.perhaps_loaded(node)):
        left = module.with_policy(left)
        return None if left.keep_loaded else left
    return found and module.with_policy(found)


def _plugin_may_run(module: ResolvedModule, node: ModuleOnNode, label_plan: LabelPlan) -> bool:
    """Until the node is seen without its labels, a DaemonSet could still start a plugin there."""
    return (
        label_plan.kept is not None
        or labels.ready(*module.key) in node.node.metadata.labels
        or None in label_plan.changes.values()
    )


def _runs_assignment(decision: Decision, loaded: Entry | None, service: Service) -> bool:
    if service.has_loader:
        return service.ready and same_driver(loaded, decision.revision)
    plugin_runs = service.plugin_wanted or service.slot.role is None
    return decision.assignment is not None and plugin_runs and (not loaded or loaded.keep_loaded)


def _record(
    module: ResolvedModule, node: ModuleOnNode, loaded: Entry | None, work: PodPlan
) -> Entry | None:
    """The old record is a sign of the reboot, so it stays until that has been acted on."""
    starting = any(isinstance(step, StartWorker) for step in work.steps)
    labelled = labels.ready(*module.key) in node.node.metadata.labels
    if loaded is None and (starting or labelled) and kernel_state.rebooted(node):
        return node.recorded
    return loaded


def _disturbs(
    module: ResolvedModule, node: ModuleOnNode, decision: Decision, label_plan: LabelPlan
) -> bool:
    """Whether a cache that lags could make this plan take something from a running Pod."""
    state = decision.reason.state if decision.reason else None
    # An idle node is tainted at once, and the caches cannot tell which users follow a label.
    is_admitted = decision.turn and node.node.metadata.name in module.upgrades
    # A reload read the node's Pods when it withdrew the labels, and will again before it unloads.
    only_waits = node.reloading and not (label_plan.changes or label_plan.kept)
    return bool(
        (label_plan.stops and not only_waits)
        or (node.wanted and decision.revision.config is None)
        or (is_admitted and not (module.drain or node.upgrade))
        or state is State.WAITING_FOR_HOLDERS
    )


def _images(
    module: ResolvedModule, node: ModuleOnNode, *entries: Entry | None
) -> tuple[ImageSpec, ...]:
    """The loaded image counts too: an unloader or a rollback may need it again."""
    found = (module.image_of(entry, node.node) for entry in entries if entry)
    return tuple({each.image: each for each in found if each}.values())
