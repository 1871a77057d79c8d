"""The end of a node's upgrade: its deadline's clock, and what a verdict does to its assignment."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver, same_revision
from kmm.rules.node.assignment import (
    Assignment,
    Failed,
    NodeUpgrade,
    NoVerdict,
    Passed,
    Purpose,
    Reloading,
    StartupTaint,
    Verdict,
    Verifying,
)
from kmm.rules.node.health_check import CheckState
from kmm.rules.rollout import judge, outcome
from kmm.rules.rollout.judge import UpgradingNode
from kmm.rules.rollout.progress import Advance
from kmm.rules.rollout.turning_round import turn_round, turned_back
from kmm.rules.states import State

# These waits are not the new driver's doing, so they do not use up its deadline.
_NOT_ITS_FAULT = (
    State.WAITING_FOR_HOLDERS,
    State.WAITING_FOR_DEPENDENTS,
    State.WAITING_FOR_DEPENDENCY,
    State.WAITING_FOR_IMAGE,
    State.TAINTED,
    State.NODE_PRESSURE,
)


def verify(
    module: ResolvedModule,
    assignment: Assignment,
    upgrade: NodeUpgrade,
    phase: Reloading,
    node: UpgradingNode,
    now: datetime,
) -> Advance:
    lacks = node.unobserved or judge.shortfall(upgrade, node)
    upgrade = replace(upgrade, phase=_next_phase(phase, node, lacks, now))
    assignment, why = replace(assignment, upgrade=upgrade), lacks or node.check.message
    if node.unobserved:
        return Advance(assignment, why)
    if verdict := judge.judge(module, assignment, node, now):
        return _conclude(module, assignment, upgrade, verdict, node, now)._replace(verdict=verdict)
    if enough := judge.verified_at(module, upgrade):
        return Advance(assignment, "", enough)
    return Advance(
        assignment, why, None if _is_held_up(node) else judge.deadline(module, upgrade, node)
    )


def _next_phase(phase: Reloading, node: UpgradingNode, lacks: str, now: datetime) -> Reloading:
    """Stop the deadline's clock while the node waits for others, and let it go on afterwards."""
    if node.unobserved:
        return replace(phase, paused_at=phase.paused_at or now)
    paused_at = (phase.paused_at or now) if lacks and _is_held_up(node) else None
    started_at = phase.started_at
    if phase.paused_at and not paused_at:
        started_at += now - phase.paused_at
    clock = (phase.drained_at, started_at, paused_at, phase.drained_for_reboot)
    if lacks:
        return Reloading(*clock)
    since = phase.healthy_since if isinstance(phase, Verifying) else None
    return Verifying(*clock, (since or now) if node.check.state is CheckState.PASSED else None)


def _is_held_up(node: UpgradingNode) -> bool:
    return node.up and node.plan.state in _NOT_ITS_FAULT and not node.dependent_stuck


def _conclude(
    module: ResolvedModule,
    assignment: Assignment,
    upgrade: NodeUpgrade,
    verdict: Verdict,
    node: UpgradingNode,
    now: datetime,
) -> Advance:
    is_as_before = judge.verified_at(module, upgrade) is not None
    why = "" if is_as_before or isinstance(verdict, Passed) else verdict.message
    if isinstance(verdict, Passed) and node.plan.healthy:
        assignment = replace(assignment, unhealthy=None)
    if is_as_before and not upgrade.purpose.goes_back:
        assignment = _with_boot_verified(assignment, node.boot_id)
    if upgrade.repair:  # It says nothing of the revision, and has no way back.
        return Advance(replace(assignment, upgrade=None), why)
    if upgrade.purpose is Purpose.ROLLBACK:
        # Nothing more can be tried, and the taint would keep all other work off the node for good.
        first = assignment.verdict
        if why and isinstance(first, Failed | NoVerdict):
            retry_at = now + timedelta(seconds=module.policy.progress_deadline_seconds)
            message = f"{first.message}; and after its rollback, {why}"[:2000]
            first = replace(first, message=message, retry_at=max(retry_at, first.retry_at or now))
        return Advance(replace(assignment, upgrade=None, verdict=first), why)
    if isinstance(verdict, Passed):
        passed = replace(assignment, upgrade=None, verdict=verdict, tried="Passed")
        return Advance(forget_verdict(module, passed, node))
    has_goal = not node.plan.loaded or same_driver(node.plan.loaded, upgrade.goal)
    is_good = has_goal and module.ledger.has_passed(node.group, upgrade.goal)
    is_no_worse = (is_as_before and upgrade.before.serving) or (is_good and upgrade.before.broken)
    if isinstance(verdict, NoVerdict) and is_no_worse:
        # The node is no worse off, so it keeps the revision.
        return Advance(replace(assignment, upgrade=None, verdict=None, tried="NoVerdict"))
    back = turned_back(module, upgrade, now)
    return Advance(replace(turn_round(assignment, back, node), verdict=verdict), verdict.message)


def _with_boot_verified(assignment: Assignment, boot_id: str) -> Assignment:
    """The node has shown in this boot all that its startup taint would wait for."""
    noted = assignment.startup_taint
    if noted is None or noted.boot_id == boot_id:
        return assignment
    return replace(assignment, startup_taint=StartupTaint(noted.key, boot_id))


def forget_verdict(
    module: ResolvedModule, assignment: Assignment, node: UpgradingNode
) -> Assignment:
    """A failure stays while it stops the rollout, so that a restore does not restart that."""
    match assignment.verdict:
        case Passed(finding):
            needed = outcome.is_news(module, finding, stopped=module.stopped)
        case Failed(finding, attempt=attempt):
            needed = attempt == module.attempt or outcome.is_news(module, finding, stopped=False)
        case NoVerdict(yielded=yielded) if node.plan.decision.holds_load or (
            yielded and node.is_free
        ):
            needed = False
        case NoVerdict(attempt=attempt):
            spec = module.revision(module.revision_id, node.group)
            is_done = same_revision(assignment.revision, spec) and node.plan.turn is None
            needed = attempt == module.attempt and not is_done
        case None:
            return assignment
    return assignment if needed else replace(assignment, verdict=None)
