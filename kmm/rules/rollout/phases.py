"""One node's way through an upgrade: Draining, Reloading, Verifying.

The rollout admits a node by listing it in status.rollout.nodes. From the pull of its images on,
the node's own assignment says how far it has come. A take-back and a rollback go the same way.
"""

from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from kmm.rules.module.conditions import OOPSED
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver, same_revision
from kmm.rules.node import repair
from kmm.rules.node.assignment import (
    Assignment,
    Baseline,
    Draining,
    Failed,
    NodeUpgrade,
    NoVerdict,
    Oops,
    Origin,
    Passed,
    Purpose,
    Reloading,
    Verdict,
    Verifying,
)
from kmm.rules.node.health_check import CheckState
from kmm.rules.rollout import judge, kernel_log, outcome, windows
from kmm.rules.rollout.judge import UpgradingNode
from kmm.rules.rollout.turns import reboots
from kmm.rules.states import State
from kmm.rules.text import truncate

LEAST_DEFERRAL = timedelta(seconds=10)
TIME_TO_EVICT = timedelta(seconds=10)
"""Evictions that are due get this much more time, or a short time-out could always come first."""

# These waits are not the new driver's doing, so they do not use up its deadline.
_NOT_ITS_FAULT = (
    State.WAITING_FOR_HOLDERS,
    State.WAITING_FOR_DEPENDENTS,
    State.WAITING_FOR_DEPENDENCY,
    State.WAITING_FOR_IMAGE,
    State.TAINTED,
    State.NODE_PRESSURE,
)
_BROKEN = (State.LOAD_FAILED, State.PLUGIN_FAILED, State.STARTING_PLUGIN)


class Advance(NamedTuple):
    assignment: Assignment
    waiting_for: str = ""
    timer: datetime | None = None
    """When the passing of time alone would change the answer."""
    verdict: Verdict | None = None
    """Set in the step that reaches one, also about a rollback."""
    reads_kernel_log: bool = False


def advance(
    module: ResolvedModule, assignment: Assignment, node: UpgradingNode, now: datetime
) -> Advance:
    """Take the node one phase on, if it is ready for that. The kernel has the last word."""
    upgrade = assignment.upgrade
    if upgrade and upgrade.oops:
        return _await_reboot(assignment, upgrade, upgrade.oops, node, now)
    step = _step(module, assignment, node, now)
    if not (upgrade and _ends_a_trial(module, upgrade, step, node)):
        return step
    if node.kernel_log is None:
        return Advance(assignment, kernel_log.READING, reads_kernel_log=True)
    if node.kernel_log.oops:
        return _after_oops(module, assignment, upgrade, node, truncate(node.kernel_log.oops), now)
    return step


def _ends_a_trial(
    module: ResolvedModule, upgrade: NodeUpgrade, step: Advance, node: UpgradingNode
) -> bool:
    """Whether the step lets a new kernel module go on to other nodes, or would unload it."""
    is_new = upgrade.purpose is not Purpose.ROLLBACK and not same_driver(
        upgrade.goal, upgrade.fallback
    )
    if not (is_new and isinstance(upgrade.phase, Reloading) and node.has_tried_goal and node.up):
        return False
    if following := step.assignment.upgrade:
        return not same_driver(following.goal, upgrade.goal)
    return step.verdict is not None and not module.ledger.is_proven(node.group, upgrade.goal)


def _after_oops(
    module: ResolvedModule,
    assignment: Assignment,
    upgrade: NodeUpgrade,
    node: UpgradingNode,
    quote: str,
    now: datetime,
) -> Advance:
    verdict = judge.failed(module, upgrade, node, f"{OOPSED}: {quote}", now)
    back = _turned_back(module, upgrade, now)
    if reboots(module, upgrade):
        turned = _turn_round(assignment, back, node)
    else:
        # It is assigned its old revision at once, so that any boot loads that.
        back = replace(back, phase=Reloading(now, now), oops=Oops(node.boot_id, quote))
        turned = replace(assignment, upgrade=back, revision=back.goal, origin=Origin.ROLLBACK)
    return Advance(replace(turned, verdict=verdict), verdict.message, verdict=verdict)


def _await_reboot(
    assignment: Assignment, upgrade: NodeUpgrade, oops: Oops, node: UpgradingNode, now: datetime
) -> Advance:
    if node.boot_id == oops.boot_id:
        return Advance(assignment, "it needs a reboot, and keeps its taint until then")
    return _enter(replace(assignment, upgrade=replace(upgrade, oops=None)), Reloading(now, now))


def _step(
    module: ResolvedModule, assignment: Assignment, node: UpgradingNode, now: datetime
) -> Advance:
    upgrade = assignment.upgrade
    if upgrade is None:
        return _begin(module, _forget_verdict(module, assignment, node), node, now)
    if assignment.can_be_released:
        return _drain_untouched(module, assignment, upgrade, node, now)
    if node.marked_for_removal and not node.up:
        return Advance(replace(assignment, revision=upgrade.fallback, upgrade=None))
    if node.plan.state is State.WAITING_FOR_REBOOT:
        return _release(assignment)  # A dependent that never unloads has pinned the kernel module.
    if not upgrade.repair and (turned := _follow_orders(module, upgrade, node, now)):
        return Advance(_turn_round(assignment, turned, node), "the spec has changed or is aborted")
    match upgrade.phase:
        case Reloading(drained_for_reboot=False) if reboots(module, upgrade) and node.plan.leaving:
            return _enter(assignment, Draining(now), "a reboot needs the whole node drained")
        case Reloading() as phase if node.taint_holder == module.key:
            return _verify(module, assignment, upgrade, phase, node, now)
        case Reloading():
            return _enter(assignment, Draining(now), "it has lost its taint")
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
        Baseline(False, best, best, node.serving_dependents) if is_verified else _baseline(node)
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


def _baseline(node: UpgradingNode) -> Baseline:
    """A node that is still on its way up, say after a reboot, is taken to be as well as ever."""
    plan, dependents = node.plan, node.serving_dependents
    best = min(node.best_devices, node.enough_devices)
    if plan.running and node.devices is not None:
        return Baseline(
            node.devices < best, node.devices, max(node.devices, best), dependents, True
        )
    is_broken = plan.state in _BROKEN
    return Baseline(is_broken, 0 if is_broken else best, best, dependents)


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
            return _release(replace(assignment, verdict=verdict))
        return _release(assignment)
    if not node.plan.pulled:
        return _await_pull(module, assignment, node, now)
    phase = upgrade.phase
    assert isinstance(phase, Draining)
    if upgrade.repair:
        return _drain(module, assignment, upgrade, phase, node, now)
    old, before = upgrade.before, _baseline(node)
    # A node that has booted, or whose plugin restarts, has not broken for that.
    if node.unobserved or (before.broken > old.broken and not (old.serving and before.serving)):
        before = replace(old, serving=old.serving and node.plan.running)
    if not module.policy.resource_names and _keeps_a_device_plugin(assignment, upgrade):
        # What was learnt may be wrong or incomplete, so the node must get back all that it had.
        had = node.resources if before.serving else () if before.broken else node.best_resources
        before = replace(before, resources=had)
    upgrade = replace(upgrade, goal=turn.goal, attempt=module.attempt, before=before)
    return _drain(module, replace(assignment, upgrade=upgrade), upgrade, phase, node, now)


def _keeps_a_device_plugin(assignment: Assignment, upgrade: NodeUpgrade) -> bool:
    plugins = (each.id.plugin for each in (assignment.revision, upgrade.goal))
    return all(each and each.role == "device-plugin" for each in plugins)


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
        return _enter(_moved(assignment, upgrade, node, now), reloading)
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


def _follow_orders(
    module: ResolvedModule, upgrade: NodeUpgrade, node: UpgradingNode, now: datetime
) -> NodeUpgrade | None:
    """Turn a node round after an abort or an edit. One that an edit overtakes is the new canary."""
    rollout, spec = module.rollout, module.revision(module.revision_id, node.group)
    if rollout is None:
        return None
    is_forward, has_spec = upgrade.purpose is Purpose.UPGRADE, same_revision(upgrade.goal, spec)
    if rollout.aborted and is_forward and has_spec:
        if not module.ledger.has_passed(node.group, spec):
            return _turned_back(module, upgrade, now)
        # A node that is well again finishes. The way back has its own canary, and may be closed.
        swapped = {"goal": upgrade.fallback, "fallback": upgrade.goal, "purpose": Purpose.TAKE_BACK}
        return None if node.plan.running else _drained_again(module, upgrade, now, **swapped)
    if has_spec or module.paused:
        return None
    if rollout.canary == node.name and upgrade.attempt != module.attempt:
        return _drained_again(module, upgrade, now, purpose=Purpose.UPGRADE, goal=spec)
    return _turned_back(module, upgrade, now) if is_forward else None


def _verify(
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
    if is_as_before and assignment.startup_taint and not upgrade.purpose.goes_back:
        # It has shown in this boot all that the startup taint would wait for.
        noted = replace(assignment.startup_taint, boot_id=node.boot_id, has_returned=False)
        is_new_boot = assignment.startup_taint.boot_id != node.boot_id
        assignment = replace(assignment, startup_taint=noted) if is_new_boot else assignment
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
        return Advance(_forget_verdict(module, passed, node))
    has_goal = not node.plan.loaded or same_driver(node.plan.loaded, upgrade.goal)
    is_good = has_goal and module.ledger.has_passed(node.group, upgrade.goal)
    is_no_worse = (is_as_before and upgrade.before.serving) or (is_good and upgrade.before.broken)
    if isinstance(verdict, NoVerdict) and is_no_worse:
        # The node is no worse off, so it keeps the revision.
        return Advance(replace(assignment, upgrade=None, verdict=None, tried="NoVerdict"))
    back = _turned_back(module, upgrade, now)
    return Advance(replace(_turn_round(assignment, back, node), verdict=verdict), verdict.message)


def _forget_verdict(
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


def _turn_round(assignment: Assignment, upgrade: NodeUpgrade, node: UpgradingNode) -> Assignment:
    """An empty kernel must not get the abandoned revision while the node is drained again."""
    is_empty = assignment.revision.has_loader and node.plan.loaded is None
    revision = upgrade.goal if is_empty else assignment.revision
    return replace(assignment, upgrade=upgrade, revision=revision)


def _turned_back(module: ResolvedModule, upgrade: NodeUpgrade, now: datetime) -> NodeUpgrade:
    return _drained_again(module, upgrade, now, purpose=Purpose.ROLLBACK, goal=upgrade.fallback)


def _drained_again(
    module: ResolvedModule, upgrade: NodeUpgrade, now: datetime, **changes: object
) -> NodeUpgrade:
    turned = replace(upgrade, attempt=module.attempt, began=now, phase=Draining(now), **changes)
    plugin = turned.goal.id.plugin
    if plugin and plugin.role == "device-plugin":
        return turned
    return replace(turned, before=replace(turned.before, resources=()))


def _enter(assignment: Assignment, phase: Draining | Reloading, why: str = "") -> Advance:
    assert assignment.upgrade is not None
    return Advance(replace(assignment, upgrade=replace(assignment.upgrade, phase=phase)), why)


def _release(assignment: Assignment) -> Advance:
    return Advance(replace(assignment, upgrade=None))
