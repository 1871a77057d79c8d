"""Which step of spec.repair an unhealthy node gets next, and what that takes from it.

A repair is a turn like an upgrade's, so the rollout's admission and phases do the rest.
"""

from datetime import datetime, timedelta

from msgspec.structs import replace

from kmm.api.nmc import Entry
from kmm.api.rollout import RepairStep
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.assignment import Assignment, Repairs, Restart
from kmm.rules.node.model import ModuleOnNode

MEMORY = timedelta(days=7)
"""A node that breaks again within this time of its last repair goes on with the next step."""


def next_step(module: ResolvedModule, node: ModuleOnNode) -> RepairStep | None:
    """Return the first step that has not been tried, and could do something here."""
    assignment, policy = node.assignment, module.spec.repair
    if not (assignment and policy):
        return None
    revision, tried = assignment.revision, assignment.repairs.tried if assignment.repairs else ()
    can_unload = module.policy.reload != "Reboot" and not node.pinned_by
    is_possible = {
        "RestartPlugin": revision.id.plugin is not None,
        "Reload": revision.config is not None and can_unload,
        "Reboot": True,
    }
    return next((step for step in policy.steps if step not in tried and is_possible[step]), None)


def has_given_up(module: ResolvedModule, node: ModuleOnNode) -> bool:
    has_tried = module.spec.repair and node.assignment and node.assignment.repairs
    return bool(has_tried) and next_step(module, node) is None


def restart_for(
    step: RepairStep, boot_id: str, plugin_pods: tuple[str, ...], loaded: Entry | None
) -> Restart:
    match step:
        case "RestartPlugin":
            return Restart(plugin_pods=plugin_pods)
        case "Reload":
            return Restart(loaded_at=loaded.last_transition_time if loaded else None)
        case "Reboot":
            return Restart(boot_id=boot_id)


def with_attempt(assignment: Assignment, step: RepairStep, now: datetime) -> Assignment:
    tried = assignment.repairs.tried if assignment.repairs else ()
    return replace(assignment, repairs=Repairs((*tried, step), now))


def with_history(assignment: Assignment, now: datetime, *, is_retried: bool) -> Assignment:
    """Forget the attempts at an administrator's word, or when a fault comes long after them."""
    repairs = assignment.repairs
    is_long_ago = repairs and assignment.unhealthy is None and now >= repairs.last_at + MEMORY
    return replace(assignment, repairs=None) if is_retried or is_long_ago else assignment
