"""Which revision a node should run, and why.

`CHECKS` is the specification. Each check either answers or passes, and the first answer stands.
Under a rollout, no check replaces a driver that works: only the node's own upgrade does that.
"""

from collections.abc import Callable
from datetime import datetime
from functools import partial

from msgspec.structs import replace

from kmm import labels
from kmm.rules import pods
from kmm.rules.images import distributions
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NOTHING, NodeRevision, same_driver, same_revision
from kmm.rules.node import kernel_state
from kmm.rules.node.assignment import Assignment, Draining, Origin
from kmm.rules.node.model import Decision, ModuleOnNode
from kmm.rules.rollout import turns
from kmm.rules.rollout.assignment_notes import kept_current
from kmm.rules.rollout.case import Case, follows_in_place, gather, has_the_specs_driver
from kmm.rules.rollout.selection import hold_removal
from kmm.rules.states import Reason, State


def has_oopsed(case: Case) -> Decision | None:
    """Whatever becomes of the Module or the node, an unload could hang until the next boot."""
    return case.keep() if case.own and case.own.oops_in(case.node.node) else None


def joins_or_boots_while_frozen(case: Case) -> Decision | None:
    """The spec cannot be acted on, but the ledger still knows what works in the node's group."""
    module, node, own = case.module, case.node, case.own or Assignment()
    good = module.good_while_frozen(case.group)
    serves = case.is_loaded or kernel_state.lacks_record(node, module.key)
    if good is None or serves or own.upgrade or node.rival:
        return None
    had, selection = own.revision, case.selection
    if had.is_empty:
        needs_it = not (selection.unmatched or selection.taints)
    else:
        may_move = had.has_loader and selection.selected and not turns.opted_out(module, node)
        needs_it = may_move and _is_in_doubt(case, own) and _takes_nothing(had, good)
    if needs_it and (case.has_new_kernel or not _costs_an_in_tree_driver(case, good)):
        return Decision(replace(own, revision=good, origin=Origin.LEDGER, tried=""))
    return None


def is_not_selected(case: Case) -> Decision | None:
    return None if case.selection.selected else Decision()


def is_frozen(case: Case) -> Decision | None:
    """An invalid spec leaves the node as it is."""
    return case.keep() if case.module.frozen else None


def is_held_for_removal(case: Case) -> Decision | None:
    """The hold may be for a mistake, so a node that boots meanwhile still gets what works."""
    return _hold(case, case.selection.held) if case.selection.held else None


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
    keeps_load = case.is_loaded and case.node.heir is None
    has_it = own and (case.node.wanted or keeps_load or not own.revision.has_loader)
    state = State.SHARED_DRIVER if rival.shares else State.WAITING_FOR_OWNER
    reason = Reason(state, f"the Module {rival.module} has {rival.driver}{' too' * rival.shares}")
    return Decision(own if has_it else None, reason)


def waits_for_its_version_label(case: Case) -> Decision | None:
    """A node whose label names another version keeps what it has. One with no label loses it."""
    module, node, own = case.module, case.node, case.own
    have, label = node.node.metadata.labels, labels.version_module(*module.key)
    asked, version = have.get(label), module.spec.version
    if not module.follows_version_label or asked == version:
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


def would_lose_its_plugin(case: Case) -> Decision | None:
    """Dropping the plugin from the spec is a removal, which a pause and a user's limit hold."""
    if not (case.own and case.own.revision.id.plugin) or case.spec.id.plugin:
        return None
    cause = "the spec no longer has its plugin"
    held = hold_removal(case.module, case.node, cause, by_edit=True, only_if_limited=True)
    if held:
        return _hold(case, held)
    keeps_driver = has_the_specs_driver(case, case.own.revision) and not case.module.stopped
    return case.give(case.spec, Origin.SPEC) if keeps_driver and not case.own.upgrade else None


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
    ledger = case.module.ledger_to_go_by
    safe = ledger.safe(case.group) or case.module.ledger.good(case.group)
    first = safe or (case.spec if has_never_served(case.module) else None)
    if first and (case.has_new_kernel or not _costs_an_in_tree_driver(case, first)):
        return case.give(first, Origin.LEDGER if safe else Origin.SPEC)
    return case.give(NOTHING, Origin.LEDGER) if own else Decision()


def has_nothing_to_lose(case: Case) -> Decision | None:
    """A node that does not serve need not wait for its turn to get what is known to work."""
    module, node, own = case.module, case.node, case.own
    if own is None or own.upgrade:
        return None
    if own.before_boot and _cannot_load(node):
        back = replace(own, revision=own.before_boot, origin=Origin.ROLLBACK, before_boot=None)
        return Decision(replace(back, boot_id=node.node.status.node_info.boot_id))
    # A pause stops the rollout, but a boot must not bring back what is not known to work.
    if module.paused and (has_never_served(module) or not _has_just_booted(case)):
        return None
    if module.rollout and has_never_served(module):
        needs_unload = case.is_loaded and not same_driver(own.revision, case.spec)
        serves = any(pod.ready for pod in node.plugins) or _costs_an_in_tree_driver(case, case.spec)
        return None if needs_unload or serves else case.give(case.spec, Origin.SPEC)
    ledger, safe = module.ledger_to_go_by, module.ledger_to_go_by.safe(case.group)
    if safe is None or case.is_loaded or kernel_state.lacks_record(node, module.key):
        return None
    has_failed = ledger.has_failed(case.group, own.revision) and own.tried != "Passed"
    # A boot may have cured what kept the node from giving a verdict on its revision.
    had_no_verdict = own.tried == "NoVerdict" and _has_just_booted(case)
    is_unverified = own.origin is Origin.ADOPTED or had_no_verdict
    is_a_guess = is_unverified and not ledger.has_passed(case.group, own.revision)
    # It has just come back from this one, which did not load.
    has_tried_it = own.origin is Origin.ROLLBACK and same_revision(safe, case.spec)
    is_free = (_cannot_load(node) and not has_tried_it) or has_failed or is_a_guess
    # Going back to the same kernel module only for a plugin that was dropped mends nothing.
    is_futile = safe.id.plugin and not case.spec.id.plugin and has_the_specs_driver(case, safe)
    may_take_it = is_free and not (is_futile or _costs_an_in_tree_driver(case, safe))
    return case.give(safe, Origin.LEDGER) if may_take_it else None


def moves_at_its_boot(case: Case) -> Decision | None:
    """A node that a rollout cannot reload takes at its boot what its turn would have brought."""
    module, own = case.module, case.own
    if own is None or own.upgrade or not (case.node.moves_at_boot and _has_just_booted(case)):
        return None
    safe, rollout = module.ledger_to_go_by.safe(case.group), module.rollout
    if safe is None or rollout is None or same_revision(safe, own.revision):
        return None
    is_next = same_revision(safe, case.spec) and not (module.paused or module.stopped)
    if is_next or (rollout.aborted and same_revision(own.revision, case.spec)):
        moved = replace(own, revision=safe, origin=Origin.LEDGER, tried="")
        return Decision(replace(moved, before_boot=own.revision))
    return None


def runs_the_spec(case: Case) -> Decision | None:
    """An edit that changes nothing for this node needs no turn."""
    runs = case.own.revision if case.own else NOTHING
    return case.give(case.spec, Origin.SPEC) if same_revision(runs, case.spec) else None


def has_its_plugin_updated_in_place(case: Case) -> Decision | None:
    """Unless the strategy is Rolling, an edit of the plugin alone is left to its DaemonSet."""
    module, runs, sets = case.module, (case.own or Assignment()).revision, case.module.plugin_sets
    if module.rolls_plugin or not has_the_specs_driver(case, runs) or case.node.upgrade:
        return None
    if follows_in_place(case, runs):
        return case.give(case.spec, Origin.SPEC)
    # Until the spec's plugin has a DaemonSet, it is open whether that will be the node's own.
    is_open = not (sets.running(case.spec.id.plugin) or module.paused)
    return case.keep(Reason(State.STARTING_PLUGIN, "its DaemonSet is updated")) if is_open else None


def waits_for_its_turn(case: Case) -> Decision | None:
    return case.keep()


CHECKS: tuple[Callable[[Case], Decision | None], ...] = (
    has_oopsed,
    joins_or_boots_while_frozen,
    is_not_selected,
    is_frozen,
    is_held_for_removal,
    is_kept_off_by_a_taint,
    is_upgrading,
    has_another_owner,
    waits_for_its_version_label,
    has_no_mapping,
    would_lose_its_plugin,
    is_moved_by_its_administrator,
    has_opted_out,
    is_new_to_its_group,
    has_nothing_to_lose,
    moves_at_its_boot,
    runs_the_spec,
    has_its_plugin_updated_in_place,
    waits_for_its_turn,
)


def assign(module: ResolvedModule, node: ModuleOnNode) -> Decision:
    case = gather(module, node)
    decision = next(filter(None, (check(case) for check in CHECKS)))
    assignment = decision.assignment and kept_current(case, decision.assignment)
    # A frozen Module selects the nodes that have it, so also one that has just been given it.
    is_given = module.frozen and assignment is not None
    selection = replace(case.selection, selected=True) if is_given else case.selection
    decision = replace(decision, assignment=assignment, selection=selection)
    may_have_turn = module.rolling and case.selection.selected and not module.frozen
    if may_have_turn and decision.reason is None and not node.reloading:
        return turns.with_turn(module, node, decision, just_booted=_has_just_booted(case))
    return decision


def _hold(case: Case, held: Reason) -> Decision:
    """Keep the node as it is, unless it has booted with a revision that is not known to work."""
    module, own, ledger = case.module, case.own, case.module.ledger_to_go_by
    is_ours_to_move = module.rolling and not (case.node.rival or has_opted_out(case))
    if not (own and own.revision.has_loader and is_ours_to_move) or has_never_served(module):
        return case.keep(held)
    # A newer revision may need what the node is held for lacking, such as a dependency.
    if case.has_new_kernel and ledger.has_passed(case.group, own.revision):
        return case.keep(held)
    # Losing the driver or the plugin is the very thing that is held.
    takes_nothing = partial(_takes_nothing, own.revision)
    safer = is_new_to_its_group(case) or has_nothing_to_lose(case)
    if safer and takes_nothing(safer.revision):
        return replace(safer, reason=held)
    if (safer or case.has_new_kernel) and (good := ledger.good(case.group, takes_nothing)):
        return Decision(replace(own, revision=good, origin=Origin.LEDGER, tried=""), held)
    return case.keep(held)


def _is_in_doubt(case: Case, own: Assignment) -> bool:
    """The lack of a finding alone says nothing: its page of the ledger may have been lost."""
    if finding := case.module.ledger.latest(case.group, own.revision):
        return not finding.passed
    is_a_guess = case.has_new_kernel or own.origin is Origin.ADOPTED
    return is_a_guess or own.tried not in ("", "Passed") or _cannot_load(case.node)


def _takes_nothing(had: NodeRevision, revision: NodeRevision) -> bool:
    return revision.has_loader and bool(revision.id.plugin or not had.id.plugin)


def _cannot_load(node: ModuleOnNode) -> bool:
    """Whether a loader of the node's own revision is failing."""
    worker, own = node.worker, node.assignment
    if worker is None or worker.action != "Load" or not pods.failure_message(worker.pod):
        return False
    return own is None or same_driver(worker.entry, own.revision)


def _costs_an_in_tree_driver(case: Case, revision: NodeRevision) -> bool:
    """A node may be serving with a driver of its kernel's own, unless it has only just joined."""
    had = case.own.revision.config if case.own else None
    removed = set(revision.config.in_tree if revision.config else ()) - set(
        had.in_tree if had else ()
    )
    finding, joined = (
        case.module.ledger.latest(case.group, revision),
        case.node.node.metadata.creation_timestamp,
    )
    is_newer = finding and finding.passed and joined and datetime.fromisoformat(joined) > finding.at
    return bool(removed) and not (is_newer or case.node.inherits_from)


def has_never_served(module: ResolvedModule) -> bool:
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
    if where:
        return Reason(State.NO_KERNEL_MAPPING, f"no kernel mapping matches {kernel}{where}")
    return Reason(State.NO_KERNEL_MAPPING, distributions.no_mapping(kernel))
