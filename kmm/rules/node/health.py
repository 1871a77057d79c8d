"""When a node is healthy. The canary, the status and the repair all go by this.

A fault shows at once, in that the Module is not Ready. Once it has outlasted the deadline, it is
stored in the node's assignment, and stays there until the node has been healthy for a while.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from kmm import labels
from kmm.rules import pods
from kmm.rules.module.ledger import group_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import RevisionId
from kmm.rules.node import repair
from kmm.rules.node.assignment import Assignment, Unhealthy
from kmm.rules.node.health_check import Check, CheckState
from kmm.rules.node.model import Decision, ModuleOnNode, NodePlan
from kmm.rules.states import Reason, State

_NOT_LOADED = (State.LOAD_FAILED, State.LOADING, State.CANCELLING)


def fault_of(
    node: ModuleOnNode, work: Reason | None, plugin: Reason | None, devices: str, check: Check
) -> str:
    """`work` and `plugin` say why the worker and the plugin are waited for, if they are."""
    if node.node.up_since is None or node.missing or (node.upgrade and not node.upgrade.repair):
        return ""
    match work or plugin:
        case Reason(State.LOAD_FAILED, cause):
            return f"its kernel module does not load: {cause}"
        case Reason(State.PLUGIN_FAILED, cause):
            return f"its plugin fails: {cause}"
        case Reason(State.LOADING):
            return "its loader has not finished"
        case Reason(State.STARTING_PLUGIN | State.CANCELLING, wait):
            return wait
        case None:
            return devices or (check.message if check.state is CheckState.FAILED else "")
    return ""


def describe(decision: Decision, reason: Reason, fault: str, check: Check) -> Reason | None:
    """Return the state that a node's health puts it in, if that says more than `reason`."""
    assignment, selection = decision.assignment, decision.selection
    if assignment is None or selection.taints or selection.held:
        return None
    unhealthy, upgrade = assignment.unhealthy, assignment.upgrade
    if upgrade:
        return upgrade.repair and Reason(State.REPAIRING, f"{upgrade.repair}: {reason}")
    if unhealthy and unhealthy.own_fault:
        state = State.QUARANTINED if unhealthy.quarantined else State.UNHEALTHY
        waits = f"; {decision.reason}" if decision.reason else ""
        return Reason(state, (fault or "it has yet to stay healthy") + waits)
    if reason.state.failed:
        return None
    if check.state is CheckState.FAILED:
        return Reason(State.CHECK_FAILED, check.message)
    if fault and unhealthy and reason.state not in _NOT_LOADED:
        return Reason(State.PLUGIN_FAILED, fault)
    if not reason.state.settled:
        return None
    if fault:
        return Reason(State.WAITING_FOR_DEVICES, fault)
    return Reason(State.VERIFYING, check.message) if check.state is CheckState.RUNNING else None


class Vitals(NamedTuple):
    """A node's health over time. It is only a memo, so that a node on its way up costs no write."""

    boot_id: str = ""
    attempt: str = ""
    served_with: RevisionId | None = None
    own_fault: bool | None = None
    """Whether it has stopped being healthy under a revision that works. None while it is."""
    faulty_since: datetime | None = None
    healthy_since: datetime | None = None
    """Only kept while a fault might return."""
    works_elsewhere: bool = False
    """Its revision has passed on its group."""
    is_excused: bool = False
    """It has just booted or is kept from serving, so what was wrong before may be over."""


def observe(
    module: ResolvedModule, node: ModuleOnNode, plan: NodePlan, before: Vitals, now: datetime
) -> Vitals:
    assignment = plan.decision.assignment
    if assignment is None or assignment.upgrade:
        return Vitals()
    vitals = Vitals(node.node.status.node_info.boot_id, module.attempt)
    if plan.healthy:
        # In a crash loop a plugin is ready for a moment at each start.
        crashes = before.faulty_since and any(map(pods.failure_message, node.plugins))
        return vitals._replace(
            served_with=plan.revision.id if plan.running else None,
            faulty_since=before.faulty_since if crashes else None,
            healthy_since=(before.healthy_since or now)
            if crashes or assignment.unhealthy
            else None,
        )

    is_kept_off = plan.decision.selection.taints or node.missing or node.node.up_since is None
    is_excused = bool(is_kept_off) or before.boot_id not in ("", vitals.boot_id)
    has_recovered = before.healthy_since and now >= _recovered_at(module, before.healthy_since)
    since = None if has_recovered or is_excused else before.faulty_since
    is_edited = before.attempt != module.attempt
    was_broken = since and (before.own_fault or (is_edited and before.works_elsewhere))
    # The nodes of an edit without a canary stop together, and the first to return proves it.
    has_stopped_for_an_edit = (
        before.own_fault is False and before.served_with != plan.revision.id and not is_excused
    )
    works_elsewhere = module.ledger.has_passed(group_of(node.node), plan.revision)
    is_untouched = plan.fault and plan.state is State.WAITING_FOR_REBOOT
    if is_edited and not before.own_fault:
        since = None  # A correction gets its own deadline.
    return vitals._replace(
        served_with=before.served_with,
        own_fault=bool(
            was_broken or is_untouched or (works_elsewhere and not has_stopped_for_an_edit)
        ),
        faulty_since=since or (now if plan.fault else None),
        works_elsewhere=works_elsewhere,
        is_excused=is_excused,
    )


def record(
    module: ResolvedModule, node: ModuleOnNode, plan: NodePlan, vitals: Vitals, now: datetime
) -> tuple[Assignment | None, datetime | None]:
    """Return the assignment with the node's health in it, and when time alone would change that."""
    assignment, due = plan.decision.assignment, None
    if assignment is None or assignment.upgrade:
        return assignment, None
    unhealthy = assignment.unhealthy
    if unhealthy and vitals.is_excused and module.spec.repair:
        unhealthy = replace(unhealthy, may_recover=True)
    if unhealthy and vitals.healthy_since:
        due = _recovered_at(module, vitals.healthy_since)
        unhealthy = unhealthy if now < due else None
    elif plan.fault and vitals.faulty_since:
        due = vitals.faulty_since + timedelta(seconds=module.policy.progress_deadline_seconds)
        if now >= due and unhealthy:
            unhealthy = replace(unhealthy, may_recover=False)
        # An image that has never loaded is no problem of the node's, for others to act on.
        elif now >= due and (vitals.own_fault or plan.state not in _NOT_LOADED):
            unhealthy = Unhealthy(vitals.faulty_since, module.attempt, bool(vitals.own_fault))
    is_retried = labels.REPAIR_RETRY in node.node.metadata.annotations
    if unhealthy or assignment.unhealthy or is_retried:
        assignment = repair.with_history(assignment, now, is_retried=is_retried)
        if unhealthy and unhealthy.own_fault:
            is_given_up = repair.has_given_up(module, replace(node, assignment=assignment))
            unhealthy = replace(unhealthy, quarantined=is_given_up)
        assignment = replace(assignment, unhealthy=unhealthy)
    return assignment, due if due and now < due else None


def _recovered_at(module: ResolvedModule, healthy_since: datetime) -> datetime:
    return healthy_since + timedelta(seconds=module.policy.min_ready_seconds)
