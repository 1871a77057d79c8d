"""Which revision a node should run, and why.

`CHECKS` is the specification. Each check either answers or passes, and the first answer stands.
Under a rollout, no check replaces a driver that works: only the node's own upgrade does that.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from kmm import labels
from kmm.rules import pods
from kmm.rules.module.ledger import Group, group_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NOTHING, NodeRevision, same_driver, same_revision
from kmm.rules.node import kernel_state
from kmm.rules.node.assignment import Assignment, Draining, Origin
from kmm.rules.node.model import Decision, ModuleOnNode, Selection
from kmm.rules.rollout import turns
from kmm.rules.rollout.adopt import adopt
from kmm.rules.rollout.selection import hold_removal, select
from kmm.rules.states import Reason, State


class Case(Struct, frozen=True):
    """What the checks go by."""

    module: ResolvedModule
    node: ModuleOnNode
    selection: Selection
    group: Group
    spec: NodeRevision
    """What the spec asks for on this node."""
    own: Assignment | None
    """What the node has been given, resolved for the kernel that it runs now."""
    has_new_kernel: bool

    @property
    def is_loaded(self) -> bool:
        return kernel_state.loaded_now(self.node) is not None

    def keep(self, reason: Reason | None = None) -> Decision:
        return Decision(self.own, reason)

    def give(self, revision: NodeRevision, origin: Origin) -> Decision:
        own = self.own or Assignment(revision, origin)
        if same_revision(own.revision, revision) and own.origin is not Origin.ADOPTED:
            return Decision(replace(own, revision=revision))
        return Decision(replace(own, revision=revision, origin=origin, tried=""))


def is_not_selected(case: Case) -> Decision | None:
    return None if case.selection.selected else Decision()


def is_frozen_or_held(case: Case) -> Decision | None:
    """An invalid spec, a pause and maxRemovals all leave the node as it is."""
    return case.keep(case.selection.held) if case.module.frozen or case.selection.held else None


def is_kept_off_by_a_taint(case: Case) -> Decision | None:
    """A taint keeps a kernel module off a node, but takes nothing from one that has it."""
    is_new = case.own is None and case.spec.has_loader
    return Decision() if is_new and case.selection.taints else None


def is_upgrading(case: Case) -> Decision | None:
    """From its drain on, a node's own upgrade moves its assignment."""
    own, node = case.own, case.node
    if own is None or own.upgrade is None or own.can_be_released:
        return None
    if isinstance(own.upgrade.phase, Draining):
        return case.keep(turns.DRAINING)
    pinned = node.pinned_by and case.module.policy.reload != "Reboot"
    return case.keep(None if pinned else Reason(State.VERIFYING, "it must show that it is healthy"))


def has_another_owner(case: Case) -> Decision | None:
    """A node keeps what it really has, and gets nothing that another Module has there."""
    rival, own = case.node.rival, case.own
    if rival is None:
        return None
    has_it = own and (case.node.wanted or case.is_loaded or not own.revision.has_loader)
    state = State.SHARED_DRIVER if rival.shares else State.WAITING_FOR_OWNER
    reason = Reason(state, f"the Module {rival.module} has {rival.driver}{' too' * rival.shares}")
    return Decision(own if has_it else None, reason)


def waits_for_its_version_label(case: Case) -> Decision | None:
    """A node whose label names another version keeps what it has. One with no label loses it."""
    module, node, own = case.module, case.node, case.own
    have, label = node.node.metadata.labels, labels.version_module(*module.key)
    asked, version = have.get(label), module.spec.version
    if not (version and module.policy.strategy == "Manual") or asked == version:
        return None
    if not asked:
        unset = f"the label {label} is not set to {version}"
        held = hold_removal(module, node, unset, by_edit=False) if node.wanted else None
        return case.keep(held) if held else Decision(None, _for_version_label(unset))
    waiting = _for_version_label(f"the label {label} is {asked}, not {version}")
    if own and own.revision.has_loader:
        unmapped = _no_mapping(case, f" in version {own.revision.version}")
        return case.keep(waiting if own.revision.is_mapped else unmapped)
    if have.get(labels.version_worker_pod(*module.key)) != asked:
        return Decision(None, waiting)
    cleared = module.of_version(asked, node.node)
    if cleared is None:
        return Decision(None, _no_mapping(case, f" in version {asked}"))
    return replace(case.give(cleared, Origin.ADOPTED), reason=waiting)


def has_no_mapping(case: Case) -> Decision | None:
    """A lost mapping is no reason to take a working driver away."""
    if case.spec.is_mapped:
        return None
    is_new = case.module.rolling and (case.own is None or case.own.revision.is_empty)
    good = case.module.ledger.good(case.group) if is_new else None
    return replace(
        case.give(good, Origin.LEDGER) if good else case.keep(), reason=_no_mapping(case)
    )


def is_moved_by_its_administrator(case: Case) -> Decision | None:
    """Under Manual and OnReboot there is no canary."""
    return None if case.module.rolling else case.give(case.spec, Origin.SPEC)


def has_opted_out(case: Case) -> Decision | None:
    """Such a node keeps its spec even through a change of kernel."""
    is_outdated = case.own and not same_revision(case.own.revision, case.spec)
    opted_out = turns.opted_out(case.module, case.node)
    keeps = is_outdated and case.own and not case.own.revision.is_empty
    return case.keep(opted_out) if opted_out and keeps else None


def is_new_to_its_group(case: Case) -> Decision | None:
    """A node that joins, or boots another kernel, gets what is safe there or else nothing."""
    own = case.own
    if case.spec.is_empty or not (own is None or own.revision.is_empty or case.has_new_kernel):
        return None
    if own and own.upgrade:
        return None
    if safe := case.module.ledger_to_go_by.safe(case.group):
        return case.give(safe, Origin.LEDGER)
    if _has_never_served(case.module):
        return case.give(case.spec, Origin.SPEC)
    return case.give(NOTHING, Origin.LEDGER) if own else Decision()


def has_nothing_to_lose(case: Case) -> Decision | None:
    """A node that does not serve need not wait for its turn to get what is known to work."""
    module, node, own = case.module, case.node, case.own
    if own is None or own.upgrade or module.paused:
        return None
    if module.rollout and _has_never_served(module):
        needs_unload = case.is_loaded and not same_driver(own.revision, case.spec)
        serves = any(pod.ready for pod in node.plugins)
        return None if needs_unload or serves else case.give(case.spec, Origin.SPEC)
    ledger, safe = module.ledger_to_go_by, module.ledger_to_go_by.safe(case.group)
    loader = node.worker if node.worker and node.worker.action == "Load" else None
    cannot_load = loader and pods.failure_message(loader.pod)
    is_discredited = ledger.has_failed(case.group, own.revision) and own.tried != "Passed"
    is_free = cannot_load or is_discredited or (_has_just_booted(case) and node.moves_at_boot)
    if safe and is_free and not case.is_loaded and not kernel_state.lacks_record(node, module.key):
        is_better = cannot_load or is_discredited or same_revision(safe, case.spec)
        return case.give(safe, Origin.LEDGER) if is_better else None
    return None


def runs_the_spec(case: Case) -> Decision | None:
    """An edit that changes nothing for this node needs no turn."""
    runs = case.own.revision if case.own else NOTHING
    return case.give(case.spec, Origin.SPEC) if same_revision(runs, case.spec) else None


def waits_for_its_turn(case: Case) -> Decision | None:
    return case.keep()


CHECKS: tuple[Callable[[Case], Decision | None], ...] = (
    is_not_selected,
    is_frozen_or_held,
    is_kept_off_by_a_taint,
    is_upgrading,
    has_another_owner,
    waits_for_its_version_label,
    has_no_mapping,
    is_moved_by_its_administrator,
    has_opted_out,
    is_new_to_its_group,
    has_nothing_to_lose,
    runs_the_spec,
    waits_for_its_turn,
)


def assign(module: ResolvedModule, node: ModuleOnNode) -> Decision:
    case = _gather(module, node)
    decision = next(filter(None, (check(case) for check in CHECKS)))
    assignment = decision.assignment and _kept_current(case, decision.assignment)
    decision = replace(decision, assignment=assignment, selection=case.selection)
    may_have_turn = module.rolling and case.selection.selected and not module.frozen
    if may_have_turn and decision.reason is None and not node.reloading:
        return turns.with_turn(module, node, decision, just_booted=_has_just_booted(case))
    return decision


def _gather(module: ResolvedModule, node: ModuleOnNode) -> Case:
    own = adopt(module, node)
    upgrade = own.upgrade if own and module.rolling else None
    revisions = (own.revision if own else NOTHING, upgrade.goal if upgrade else NOTHING)
    has_new_kernel = any(
        r.config and r.config.kernel_version != node.node.kernel for r in revisions
    )
    if own:
        # Nothing that an upgrade knows of its goal or its way back holds on another kernel.
        revision = module.for_kernel_of(node.node, own.revision)
        own = replace(own, revision=revision, upgrade=None if has_new_kernel else upgrade)
    selection, spec = select(module, node, own), module.current(node.node)
    return Case(module, node, selection, group_of(node.node), spec, own, has_new_kernel)


def _kept_current(case: Case, assignment: Assignment) -> Assignment:
    """Note what the node has been seen with, for the day when that changes."""
    module, node = case.module, case.node
    if module.frozen:
        return assignment
    if case.is_loaded:
        assignment = replace(assignment, boot_id=node.node.status.node_info.boot_id)
    if node.devices.offered < node.devices.best:
        assignment = replace(assignment, best_devices=node.devices.best)
    if case.selection.held:
        return assignment
    tolerations = module.spec.pod_tolerations
    return replace(assignment, selector_hash=module.selector_hash, tolerations=tolerations)


def _has_never_served(module: ResolvedModule) -> bool:
    if module.findings or module.module is None:
        return False
    if module.rollout:
        return not module.rollout.has_served
    # A Module that was never edited need not wait for its first status.
    return module.module.metadata.generation <= 1 and len(module.snapshots) == 1


def _has_just_booted(case: Case) -> bool:
    """Whether no worker has been started since the node lost its kernel module in a reboot."""
    boot_id, worker = case.own.boot_id if case.own else "", case.node.worker
    working = worker is not None and kernel_state.is_current(worker, case.node.node)
    has_booted = boot_id not in ("", case.node.node.status.node_info.boot_id)
    return has_booted and not working and not case.is_loaded


def _for_version_label(detail: str) -> Reason:
    return Reason(State.WAITING_FOR_VERSION_LABEL, detail)


def _no_mapping(case: Case, where: str = "") -> Reason:
    kernel = case.node.node.kernel or "an unknown kernel"
    return Reason(State.NO_KERNEL_MAPPING, f"no kernel mapping matches {kernel}{where}")
