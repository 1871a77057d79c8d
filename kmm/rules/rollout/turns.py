"""What a rollout still has to do on a node, whether it could start now, and what to pull first."""

from msgspec.structs import replace

from kmm import labels
from kmm.api.core import Node
from kmm.api.nmc import Entry
from kmm.rules import taints
from kmm.rules.coming_kernels import stranded_by_reboot
from kmm.rules.module.conditions import HOW_TO_FINISH
from kmm.rules.module.ledger import group_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver, same_revision
from kmm.rules.node import kernel_state, repair
from kmm.rules.node.assignment import Assignment, Failed, NodeUpgrade, NoVerdict, Purpose
from kmm.rules.node.model import Decision, ModuleOnNode, Turn, name_users
from kmm.rules.node.workers import unbuilt_entry
from kmm.rules.states import Reason, State, node_pressure
from kmm.rules.text import join_first

DRAINING = Reason(State.DRAINING, "the users of its devices must leave")
_REMOVAL_TAINTS = (
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupt",
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/asg-lifecycle-termination",
)
"""How the keys begin of the taints that autoscalers and spot markets announce a removal with."""


def with_turn(
    module: ResolvedModule, node: ModuleOnNode, decision: Decision, *, just_booted: bool
) -> Decision:
    assignment = decision.assignment or Assignment()
    if decision.assignment is None and (decision.selection.taints or node.missing):
        return decision
    turn = _with_repair(module, node, assignment, _next_turn(module, node, assignment))
    if turn is None:
        return decision
    if skipped := opted_out(module, node) or _obstacle(module, node, turn):
        return replace(decision, reason=skipped)
    if stranding := _reboot_would_strand(module, node, turn):
        return replace(decision, reason=stranding)
    if _waits_for_jobs(module, node, turn):
        pods = name_users(node.blocking_upgrade)
        return replace(
            decision, reason=Reason(State.WAITING_FOR_HOLDERS, f"{pods}; {HOW_TO_FINISH}")
        )
    may_move = just_booted and node.moves_at_boot and not turn.repair
    holds_load = may_move and _may_be_canary(module, node, turn)
    reason = _waiting(module, node, assignment, turn)
    return replace(decision, reason=reason, turn=turn, holds_load=holds_load)


def reboots(module: ResolvedModule, turn: Turn | NodeUpgrade) -> bool:
    """Whether a kernel module that has to go would go with a reboot."""
    return turn.repair == "Reboot" if turn.repair else module.policy.reload == "Reboot"


def reloads(loaded: Entry | None, turn: Turn | NodeUpgrade) -> bool:
    if turn.repair:
        return turn.repair == "Reboot" or (turn.repair == "Reload" and loaded is not None)
    return loaded is not None and not same_driver(loaded, turn.goal)


def disturbs_users(module: ResolvedModule, node: ModuleOnNode, turn: Turn | NodeUpgrade) -> bool:
    """Whether the users of the devices must leave before the node can have its turn."""
    own, loaded, sets = (
        node.assignment or Assignment(),
        kernel_state.loaded_now(node),
        module.plugin_sets,
    )
    if turn.repair and reloads(loaded, turn):
        return True
    goal = turn.goal
    old, new = own.revision.id.plugin, goal.id.plugin
    is_looked_for = kernel_state.lacks_record(node, module.key)
    if own.revision.has_loader and loaded is None and not is_looked_for:
        return False  # Nothing is in the kernel for them to use, as just after a boot.
    if not same_driver(own.revision if is_looked_for else loaded, goal) or not (old and new):
        return True
    has_new_names = own.resource_names not in ((), module.policy.resource_names)
    check = module.policy.health_check
    is_way_back = own.upgrade and own.upgrade.purpose.goes_back
    needs_device = (
        check
        and not is_way_back
        and (
            check.resource_claim_template_name
            or any("/" in name for name in check.container.resources.get("limits", {}))
        )
    )
    is_another = (old.role, sets.dra_driver(old)) != (new.role, sets.dra_driver(new))
    return bool(is_another or has_new_names or needs_device)


def opted_out(module: ResolvedModule, node: ModuleOnNode) -> Reason | None:
    label = labels.skip_upgrade(*module.key)
    has_it = label in node.node.metadata.labels
    return Reason(State.OPTED_OUT, f"it has the label {label}") if has_it else None


def is_marked_for_removal(node: Node) -> bool:
    tainted = any(taint.key.startswith(_REMOVAL_TAINTS) for taint in node.spec.taints)
    return tainted or node.metadata.deleting


def _waits_for_jobs(module: ResolvedModule, node: ModuleOnNode, turn: Turn) -> bool:
    return bool(not module.drain and node.blocking_upgrade and disturbs_users(module, node, turn))


def _next_turn(module: ResolvedModule, node: ModuleOnNode, assignment: Assignment) -> Turn | None:
    group, ledger = group_of(node.node), module.ledger_to_go_by
    runs, spec, safe = assignment.revision, module.current(node.node), ledger.safe(group)
    if not same_revision(runs, spec):
        is_discredited = ledger.has_failed(group, runs) and assignment.tried != "Passed"
        return Turn(spec, safe if safe and is_discredited else runs)
    if safe is None or same_revision(safe, spec):
        return None

    # The node has the spec, which is not good for its group: it has failed, or is still unproven.
    # Serving is not enough to go by where a health check has never agreed.
    is_checked = module.policy.health_check is None or module.ledger.has_ever_passed(group, spec)
    is_verified = assignment.tried == "Passed" or (is_checked and _serves(node, assignment))
    if (rollout := module.rollout) and (failure := rollout.failure):
        has_broken = assignment.unhealthy and assignment.unhealthy.attempt == module.attempt
        is_to_blame = failure.node == node.node.metadata.name or has_broken
        must_go = rollout.aborted or is_to_blame or not is_verified
        return Turn(safe, runs, Purpose.TAKE_BACK) if must_go and not failure.take_back else None
    is_updated_in_place = not module.rolls_plugin and same_driver(safe, spec)
    return None if is_verified or assignment.tried or is_updated_in_place else Turn(spec, safe)


def _with_repair(
    module: ResolvedModule, node: ModuleOnNode, assignment: Assignment, turn: Turn | None
) -> Turn | None:
    """Another revision may well be the cure, so a turn that could bring one goes first."""
    unhealthy, rollout = assignment.unhealthy, module.rollout
    if not (unhealthy and unhealthy.own_fault) or unhealthy.may_recover or node.missing:
        return turn
    step = repair.next_step(module, replace(node, assignment=assignment))
    was_in_vain = isinstance(assignment.verdict, NoVerdict) and not assignment.verdict.yielded
    is_held = module.stopped or was_in_vain or (rollout and rollout.next_window)
    is_busy = turn and _waits_for_jobs(module, node, turn)
    if step and (turn is None or (turn.purpose is Purpose.UPGRADE and (is_held or is_busy))):
        return Turn(assignment.revision, assignment.revision, Purpose.REPAIR, step)
    return turn


def _serves(node: ModuleOnNode, assignment: Assignment) -> bool:
    has_driver = same_driver(kernel_state.loaded_now(node), assignment.revision)
    # A load whose record is lost is being looked for, and the plugin says whether it works.
    has_driver = has_driver or (node.recorded is None and any(pod.ready for pod in node.plugins))
    has_plugin = assignment.revision.id.plugin is None or any(pod.ready for pod in node.plugins)
    return has_driver and has_plugin and not node.devices.shortfall


def _obstacle(module: ResolvedModule, node: ModuleOnNode, turn: Turn) -> Reason | None:
    """Say why a rollout cannot start on the node now."""
    if node.pinned_by and module.policy.reload != "Reboot" and not turn.repair:
        needed_by = join_first(node.pinned_by)
        return Reason(State.SKIPPED, f"it is needed by {needed_by}, which never unloads")
    if is_marked_for_removal(node.node):
        return Reason(State.SKIPPED, "the node is being removed")
    if node.node.up_since is None:
        return Reason(State.SKIPPED, "the node is not ready")
    if node.node.spec.unschedulable:
        return Reason(State.SKIPPED, "the node is cordoned")
    if foreign := taints.untolerated(node.node, module.spec.pod_tolerations):
        return Reason(State.SKIPPED, f"the node has the taint {taints.describe(foreign[0])}")
    if pressure := node_pressure(node.node):
        return Reason(State.SKIPPED, pressure.detail)
    return None


def _reboot_would_strand(module: ResolvedModule, node: ModuleOnNode, turn: Turn) -> Reason | None:
    """The reboot would bring up the node's newest kernel. The way back never waits for that."""
    if turn.purpose.goes_back or not reboots(module, turn):
        return None
    stranded = next(stranded_by_reboot(node.node), None)
    if stranded is None or not reloads(kernel_state.loaded_now(node), turn):
        return None
    other, newest = stranded
    why = f"it would boot {newest.kernel}, for which the Module {other} has no driver yet"
    return Reason(State.SKIPPED, f"{why}; see `kmm kernels`")


def _may_be_canary(module: ResolvedModule, node: ModuleOnNode, turn: Turn) -> bool:
    """A node that has just booted waits for an answer, but never for an image that is not there."""
    rollout = module.rollout
    is_asked = rollout and (rollout.needs_canary or node.node.metadata.name in module.upgrades)
    pullers = node.pullers.values()
    pull_fails = any(p.findings or p.failure_message(p.request.images.values()) for p in pullers)
    return bool(is_asked) and not (
        pull_fails or unbuilt_entry(module, node, module.entry(turn.goal))
    )


def _waiting(
    module: ResolvedModule, node: ModuleOnNode, assignment: Assignment, turn: Turn
) -> Reason:
    listed, holder = module.upgrades.get(node.node.metadata.name), taints.upgraded_by(node.node)
    if assignment.upgrade:
        return DRAINING
    if listed and listed.phase == "Pulling":
        return Reason(State.PULLING, "its images are there, and its turn comes next")
    if isinstance(assignment.verdict, Failed | NoVerdict) and assignment.verdict.retry_at:
        return Reason(State.DEFERRED, assignment.verdict.message)
    if holder and holder != module.key:
        return Reason(State.WAITING_FOR_TURN, f"the Module {holder} is upgrading this node")
    if turn.repair:
        return Reason(State.WAITING_FOR_TURN, f"its next repair is {turn.repair}")
    if turn.purpose is Purpose.TAKE_BACK:
        return Reason(State.WAITING_FOR_TURN, "it is to be taken back to the proven revision")
    if assignment.revision.is_empty:
        because = " and the rollout is paused" * module.paused
        because = " and the rollout has stopped" if module.stopped else because
        return Reason(State.WAITING_FOR_TURN, f"no revision for it has passed a canary{because}")
    if same_revision(assignment.revision, turn.goal):
        return Reason(State.WAITING_FOR_TURN, "its revision has yet to be verified")
    return Reason(State.WAITING_FOR_TURN, "it runs an earlier revision")
