"""When a trial waits for the kernel's log, and what becomes of a node that has had an oops."""

from datetime import datetime

from msgspec.structs import replace

from kmm.rules.module.conditions import OOPSED
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver
from kmm.rules.node.assignment import (
    Assignment,
    NodeUpgrade,
    Oops,
    Origin,
    Purpose,
    Reloading,
)
from kmm.rules.rollout import judge
from kmm.rules.rollout.judge import UpgradingNode
from kmm.rules.rollout.progress import Advance, enter
from kmm.rules.rollout.turning_round import turn_round, turned_back
from kmm.rules.rollout.turns import reboots


def ends_a_trial(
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


def after_oops(
    module: ResolvedModule,
    assignment: Assignment,
    upgrade: NodeUpgrade,
    node: UpgradingNode,
    quote: str,
    now: datetime,
) -> Advance:
    verdict = judge.failed(module, upgrade, node, f"{OOPSED}: {quote}", now)
    back = turned_back(module, upgrade, now)
    if reboots(module, upgrade):
        turned = turn_round(assignment, back, node)
    else:
        # It is assigned its old revision at once, so that any boot loads that.
        back = replace(back, phase=Reloading(now, now), oops=Oops(node.boot_id, quote))
        turned = replace(assignment, upgrade=back, revision=back.goal, origin=Origin.ROLLBACK)
    return Advance(replace(turned, verdict=verdict), verdict.message, verdict=verdict)


def await_reboot(
    assignment: Assignment, upgrade: NodeUpgrade, oops: Oops, node: UpgradingNode, now: datetime
) -> Advance:
    if node.boot_id == oops.boot_id:
        return Advance(assignment, "it needs a reboot, and keeps its taint until then")
    return enter(replace(assignment, upgrade=replace(upgrade, oops=None)), Reloading(now, now))
