"""One node's way through an upgrade: Draining, Reloading, Verifying.

The rollout admits a node by listing it in status.rollout.nodes. From the pull of its images on,
the node's own assignment says how far it has come. A take-back and a rollback go the same way.
"""

from datetime import datetime, timedelta

from msgspec.structs import replace

from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_revision
from kmm.rules.node import repair
from kmm.rules.node.assignment import (
    Assignment,
    Baseline,
    Draining,
    Failed,
    NodeUpgrade,
    NoVerdict,
    Origin,
    Purpose,
    Reloading,
)
from kmm.rules.rollout import baseline, judge, kernel_log, oopses, verification, windows
from kmm.rules.rollout.judge import UpgradingNode
from kmm.rules.rollout.progress import Advance, enter, release
from kmm.rules.rollout.turning_round import follow_orders, turn_round
from kmm.rules.rollout.turns import reboots
from kmm.rules.states import State
from kmm.rules.text import truncate

LEAST_DEFERRAL = timedelta(seconds=10)
TIME_TO_EVICT = timedelta(seconds=10)
"""Evictions that are due get this much more time, or a short time-out could always come first."""


def advance(
    module: ResolvedModule, assignment: Assignment, node: UpgradingNode, now: datetime
) -> Advance:
    """Take the node one phase on, if it is ready for that. The kernel has the last word."""
    upgrade = assignment.upgrade
    if upgrade and upgrade.oops:
        return oopses.await_reboot(assignment, upgrade, upgrade.oops, node, now)
    step = _step(module, assignment, node, now)
    if not (upgrade and oopses.ends_a_trial(module, upgrade, step, node)):
        return step
    if node.kernel_log is None:
        return Advance(assignment, kernel_log.READING, reads_kernel_log=True)
    if node.kernel_log.oops:
        return oopses.after_oops(
            module, assignment, upgrade, node, truncate(node.kernel_log.oops), now
        )
    return step


def _step(
    module: ResolvedModule, assignment: Assignment, node: UpgradingNode, now: datetime
) -> Advance:
    upgrade = assignment.upgrade
    if upgrade is None:
        return _begin(module, verification.forget_verdict(module, assignment, node), node, now)
    if assignment.can_be_released:
        return _drain_untouched(module, assignment, upgrade, node, now)
    if node.marked_for_removal and not node.up:
        return Advance(replace(assignment, revision=upgrade.fallback, upgrade=None))
    if node.plan.state is State.WAITING_FOR_REBOOT:
        return release(assignment)  # A dependent that never unloads has pinned the kernel module.
    if not upgrade.repair and (turned := follow_orders(module, upgrade, node, now)):
        return Advance(turn_round(assignment, turned, node), "the spec has changed or is aborted")
    match upgrade.phase:
        case Reloading(drained_for_reboot=False) if reboots(module, upgrade) and node.plan.leaving:
            return enter(assignment, Draining(now), "a reboot needs the whole node drained")
        case Reloading() as phase if node.taint_holder == module.key:
            return verification.verify(module, assignment, upgrade, phase, node, now)
        case Reloading():
            return enter(assignment, Draining(now), "it has lost its taint")
        case Draining() as phase:
            return _drain(module, assignment, upgrade, phase, node, now)


def is_admitted(module: ResolvedModule, node: UpgradingNode) -> bool:
    """Whether the rollout, as of the present spec, wants this node disturbed."""
    listed, turn = module.upgrades.get(node.name), node.plan.turn
    return (
        listed is not None
        and turn is not None
        and listed.phase in ("Pulling", "Draining")
        and listed.rolling_back == (turn.purpose is Purpose.TAKE_BACK)
        and listed.repair == turn.repair
        and (turn.repair is None or bool(node.plan.fault))
    )


def _begin(
    module: ResolvedModule, assignment: Assignment, node: UpgradingNode, now: datetime
) -> Advance:
    turn, retry_at = node.plan.turn, assignment.retry_at
    if turn is None or not is_admitted(module, node) or (retry_at and now < retry_at):
        return Advance(assignment)
    if not node.plan.pulled:
        return _await_pull(module, assignment, node, now)
    if node.taint_holder not in (None, module.key):
        return Advance(assignment, f"the Module {node.taint_holder} is upgrading this node")
    is_verified = same_revision(assignment.revision, turn.goal)
    is_urgent = is_verified or turn.purpose is Purpose.TAKE_BACK
    if not is_urgent and not windows.schedule(module.policy.windows, now).is_open:
        return Advance(assignment, "the window has closed")
    # A node that has the unproven revision already may well be broken by it.
    best = node.best_devices
    before = (
        Baseline(False, best, best, node.serving_dependents) if is_verified else baseline.of(node)
    )
    upgrade = NodeUpgrade(
        turn.purpose,
        turn.goal,
        turn.fallback,
        module.attempt,
        now,
        Draining(now),
        before,
        repair=turn.repair,
    )
    most = max(assignment.best_devices, node.devices or 0)
    return Advance(replace(assignment, upgrade=upgrade, best_devices=most))


def _await_pull(
    module: ResolvedModule, assignment: Assignment, node: UpgradingNode, now: datetime
) -> Advance:
    verdict = judge.judge_check(module, assignment, node, now)
    # The rollout has yet to hear of a failure that is stored, and so still lists the node.
    is_known = (
        isinstance(assignment.verdict, Failed) and assignment.verdict.attempt == module.attempt
    )
    if verdict is None or is_known:
        return Advance(assignment, str(node.plan.reason))
    refused = replace(assignment, upgrade=None, verdict=verdict)
    return Advance(refused, verdict.message, verdict=verdict)


def _drain_untouched(
    module: ResolvedModule,
    assignment: Assignment,
    upgrade: NodeUpgrade,
    node: UpgradingNode,
    now: datetime,
) -> Advance:
    """Until its reload begins, a node can still be released as it is."""
    turn = node.plan.turn
    if module.rollout is None:
        return Advance(assignment, "the rollout has yet to see the latest spec")
    is_as_begun = turn and same_revision(turn.goal, upgrade.goal) and turn.repair == upgrade.repair
    if not (turn and is_as_begun and is_admitted(module, node)):
        is_halted = (module.paused or module.stopped) and upgrade.purpose is Purpose.UPGRADE
        if turn and node.blocked and not (is_halted or isinstance(assignment.verdict, Failed)):
            why = f"it has yielded its place, and waits for {node.users}"
            verdict = replace(judge.no_verdict(module, assignment, why, now), yielded=True)
            return release(replace(assignment, verdict=verdict))
        return release(assignment)
    if not node.plan.pulled:
        return _await_pull(module, assignment, node, now)
    phase = upgrade.phase
    assert isinstance(phase, Draining)
    if upgrade.repair:
        return _drain(module, assignment, upgrade, phase, node, now)
    before = baseline.refreshed(module, assignment, upgrade, node)
    upgrade = replace(upgrade, goal=turn.goal, attempt=module.attempt, before=before)
    return _drain(module, replace(assignment, upgrade=upgrade), upgrade, phase, node, now)


def _drain(
    module: ResolvedModule,
    assignment: Assignment,
    upgrade: NodeUpgrade,
    phase: Draining,
    node: UpgradingNode,
    now: datetime,
) -> Advance:
    if node.taint_holder != module.key:
        other = node.taint_holder and f"the Module {node.taint_holder} is upgrading this node"
        return Advance(assignment, other or "")
    if not (blocker := node.unobserved or node.users):
        reloading = Reloading(now, now, drained_for_reboot=reboots(module, upgrade))
        return enter(_moved(assignment, upgrade, node, now), reloading)
    timeout = module.policy.drain_timeout_seconds
    # A node that has failed, or is half-way to another revision, cannot be released as it is.
    is_fit = assignment.can_be_released or (node.plan.running and not assignment.verdict)
    if timeout is None or not is_fit:
        return Advance(assignment, blocker)
    limit = phase.tainted_at + timedelta(seconds=timeout) + TIME_TO_EVICT * node.evictions_due
    if now < limit:
        return Advance(assignment, blocker, limit)
    why = f"it did not drain in {timeout} s: {blocker}"
    verdict = NoVerdict(why, module.attempt, now + max(timedelta(seconds=timeout), LEAST_DEFERRAL))
    return Advance(replace(assignment, upgrade=None, verdict=verdict), why, verdict=verdict)


def _moved(
    assignment: Assignment, upgrade: NodeUpgrade, node: UpgradingNode, now: datetime
) -> Assignment:
    """Return what has `converge` take the node to its goal."""
    if upgrade.repair is None:
        origin = Origin.UPGRADE if upgrade.purpose is Purpose.UPGRADE else Origin.ROLLBACK
        return replace(assignment, revision=upgrade.goal, origin=origin, tried="")
    restart = repair.restart_for(upgrade.repair, node.boot_id, node.plugin_pods, node.plan.loaded)
    attempted = repair.with_attempt(assignment, upgrade.repair, now)
    return replace(attempted, upgrade=replace(upgrade, restart=restart))
