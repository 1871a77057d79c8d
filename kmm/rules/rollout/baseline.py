"""How a node was before its upgrade. It is judged against that afterwards."""

from msgspec.structs import replace

from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.assignment import (
    Assignment,
    Baseline,
    NodeUpgrade,
)
from kmm.rules.rollout.judge import UpgradingNode
from kmm.rules.states import State

NOT_COMING_UP = (State.LOAD_FAILED, State.PLUGIN_FAILED, State.STARTING_PLUGIN)


def of(node: UpgradingNode) -> Baseline:
    """A node that is still on its way up, say after a reboot, is taken to be as well as ever."""
    plan, dependents = node.plan, node.serving_dependents
    best = min(node.best_devices, node.enough_devices)
    if plan.running and node.devices is not None:
        return Baseline(
            node.devices < best, node.devices, max(node.devices, best), dependents, True
        )
    is_broken = plan.state in NOT_COMING_UP
    return Baseline(is_broken, 0 if is_broken else best, best, dependents)


def refreshed(
    module: ResolvedModule, assignment: Assignment, upgrade: NodeUpgrade, node: UpgradingNode
) -> Baseline:
    """A drain can take days, so the node is looked at again until its reload begins."""
    old, before = upgrade.before, of(node)
    # A node that has booted, or whose plugin restarts, has not broken for that.
    if node.unobserved or (before.broken > old.broken and not (old.serving and before.serving)):
        before = replace(old, serving=old.serving and node.plan.running)
    if not module.policy.resource_names and _keeps_a_device_plugin(assignment, upgrade):
        # What was learnt may be wrong or incomplete, so the node must get back all that it had.
        had = node.resources if before.serving else () if before.broken else node.best_resources
        before = replace(before, resources=had)
    return before


def _keeps_a_device_plugin(assignment: Assignment, upgrade: NodeUpgrade) -> bool:
    plugins = (each.id.plugin for each in (assignment.revision, upgrade.goal))
    return all(each and each.role == "device-plugin" for each in plugins)
