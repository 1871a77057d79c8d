"""Giving a node in mid-upgrade another goal, for which it is drained again."""

from datetime import datetime

from msgspec.structs import replace

from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_revision
from kmm.rules.node.assignment import (
    Assignment,
    Draining,
    NodeUpgrade,
    Purpose,
)
from kmm.rules.rollout.judge import UpgradingNode
from kmm.rules.rollout.removals import NO_LIMIT


def follow_orders(
    module: ResolvedModule, upgrade: NodeUpgrade, node: UpgradingNode, now: datetime
) -> NodeUpgrade | None:
    """Turn a node round after an abort or an edit. One that an edit overtakes is the new canary."""
    rollout, spec = module.rollout, module.revision(module.revision_id, node.group)
    if rollout is None:
        return None
    is_forward, has_spec = upgrade.purpose is Purpose.UPGRADE, same_revision(upgrade.goal, spec)
    if rollout.aborted and is_forward and has_spec:
        if not module.ledger.has_passed(node.group, spec):
            return turned_back(module, upgrade, now)
        # A node that is well again finishes. The way back has its own canary, and may be closed.
        swapped = {"goal": upgrade.fallback, "fallback": upgrade.goal, "purpose": Purpose.TAKE_BACK}
        return None if node.plan.running else _drained_again(module, upgrade, now, **swapped)
    if has_spec or module.paused:
        return None
    # Under a limit of the user's, losing the plugin is a removal. That is decided outside a turn.
    is_limited = module.policy.max_removals not in (None, NO_LIMIT)
    is_removal = is_limited and upgrade.fallback.id.plugin and not spec.id.plugin
    if rollout.canary == node.name and upgrade.attempt != module.attempt and not is_removal:
        return _drained_again(module, upgrade, now, purpose=Purpose.UPGRADE, goal=spec)
    return turned_back(module, upgrade, now) if is_forward else None


def turn_round(assignment: Assignment, upgrade: NodeUpgrade, node: UpgradingNode) -> Assignment:
    """An empty kernel must not get the abandoned revision while the node is drained again."""
    is_empty = assignment.revision.has_loader and node.plan.loaded is None
    revision = upgrade.goal if is_empty else assignment.revision
    return replace(assignment, upgrade=upgrade, revision=revision)


def turned_back(module: ResolvedModule, upgrade: NodeUpgrade, now: datetime) -> NodeUpgrade:
    return _drained_again(module, upgrade, now, purpose=Purpose.ROLLBACK, goal=upgrade.fallback)


def _drained_again(
    module: ResolvedModule, upgrade: NodeUpgrade, now: datetime, **changes: object
) -> NodeUpgrade:
    turned = replace(upgrade, attempt=module.attempt, began=now, phase=Draining(now), **changes)
    plugin = turned.goal.id.plugin
    if plugin and plugin.role == "device-plugin":
        return turned
    return replace(turned, before=replace(turned.before, resources=()))
