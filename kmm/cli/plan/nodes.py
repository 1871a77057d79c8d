"""Reads the manager's plan for a node as the change that the node ends up with. Pure."""

from collections.abc import Iterator, Mapping
from dataclasses import replace as copy_with

from msgspec.structs import replace

from controllers.helpers.daemonsets import desired_set
from informers.resource import Key
from kmm.api.nmc import Entry
from kmm.api.rollout import Rollout
from kmm.cli.plan.model import Action, NodeChange
from kmm.rules.module.ledger import Group
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NOTHING, NodeRevision, RevisionId, same_driver
from kmm.rules.node import repair
from kmm.rules.rollout import admission
from kmm.rules.rollout.admission import RolloutNodes
from kmm.rules.rollout.pending import PendingNodes, Urgency
from kmm.rules.rollout.snapshot import NodeSnapshot
from kmm.rules.states import OWN_FAULTS, Reason, State

_HOLDING_STATES = {
    *(State.TAINTED, State.OPTED_OUT, State.SKIPPED, State.DEFERRED, State.NODE_DOWN),
    *(State.NODE_PRESSURE, State.WAITING_FOR_VERSION_LABEL, State.WAITING_FOR_DEPENDENCY),
    *(
        State.WAITING_FOR_REBOOT,
        State.WAITING_FOR_OWNER,
        State.SHARED_DRIVER,
        State.WAITING_FOR_HOLDERS,
    ),
}
"""The states in which a node waits for something other than the Module's own work."""


def running(snapshot: NodeSnapshot, key: Key) -> NodeRevision:
    """Return the kernel module and the plugin that a node has."""
    module, plan, plugin = snapshot.resolve(key), snapshot.plan(key), None
    if snapshot.view(key).plugins:
        selected = module.plugin_sets.selected_by(snapshot.node.metadata.labels)
        plugin = selected or plan.revision.id.plugin
    if loaded := plan.loaded:
        return NodeRevision(RevisionId(loaded.revision, plugin), loaded.config, loaded.version)
    return NodeRevision(RevisionId(plugin=plugin))


def goal_of(snapshot: NodeSnapshot, key: Key) -> NodeRevision | None:
    """Return what the node is to have in the end. None means that its kernel has no mapping."""
    plan, spec = snapshot.plan(key), snapshot.resolve(key).current(snapshot.node)
    if plan.turn and not plan.turn.repair:
        return plan.turn.goal
    loses_it = plan.loaded and plan.decision.assignment is None
    if loses_it or not (plan.selected or plan.awaits_dependency):
        return NOTHING
    # Without a turn, the node is assigned the spec or says what keeps it from that.
    return spec if spec.is_mapped else None


def change_on(before: NodeSnapshot, after: NodeSnapshot, key: Key) -> NodeChange:
    """`after` is the node under the new spec, less its pause and its maxRemovals."""
    module, plan, node = after.resolve(key), after.plan(key), after.node
    has, goal = running(before, key), goal_of(after, key)
    change = NodeChange(node.metadata.name, node.kernel, Action.NONE, _image(has))
    if goal is None:
        return held(change, Reason(State.NO_KERNEL_MAPPING, "it keeps what it has"))
    action = _action(module, has, goal)
    is_barred = plan.selected and (plan.decision.selection.held or not plan.eligible)
    if action is Action.NONE and before.plan(key).eligible and is_barred:
        action = Action.WITHDRAW
    if action is Action.NONE and has.id.plugin and _template_changes(before.resolve(key), module):
        action = Action.RESTART_PLUGIN
    change = replace(change, action=action, to_image=_image(goal))
    if action is Action.NONE:
        return change
    if action is Action.UNLOAD and (heir := after.view(key).heir):
        stays = f"the Module {heir.module} takes over the kernel module as it is"
        return replace(change, action=Action.STOP_PLUGIN if has.id.plugin else action, detail=stays)
    if action in (Action.RELOAD, Action.REBOOT, Action.UNLOAD):
        others = after.affected_by(key) if action is Action.REBOOT else after.reloaded_with(key)
        change = replace(change, interrupts=tuple(map(str, others)))
    if action is Action.UNLOAD and plan.loaded and plan.loaded.keep_loaded and not plan.turn:
        return held(change, Reason(State.KEPT_UNTIL_REBOOT, "its plugin stops at once"))
    is_removal = action in (Action.WITHDRAW, Action.UNLOAD, Action.STOP_PLUGIN)
    if plan.state in _HOLDING_STATES and not is_removal:
        return held(change, plan.reason)
    if action is Action.LOAD and plan.turn and plan.wanted:
        return replace(change, detail=f"until its turn it gets {_image(plan.wanted)}")
    if after.view(key).reloading:
        return replace(change, detail="it is in the middle of an upgrade")
    return replace(change, detail=plan.detail) if action is Action.WITHDRAW else change


def health_warning(snapshot: NodeSnapshot, key: Key) -> str:
    """Say what becomes of a node that is unhealthy already, since a repair may well reboot it."""
    plan, module = snapshot.plan(key), snapshot.resolve(key)
    if plan.shown.state not in OWN_FAULTS:
        return ""
    step = repair.next_step(module, snapshot.view(key)) if module.rolling else None
    fate = f"its next repair is {step}" if step else "it holds no rollout up"
    return f"{snapshot.node.metadata.name} is {plan.shown.state}, and {fate}"


def held(change: NodeChange, reason: Reason) -> NodeChange:
    return replace(change, held_by=reason.state, detail=reason.detail)


def turns(rollout: Rollout, nodes: RolloutNodes, groups: Mapping[str, Group]) -> Iterator[str]:
    """Yield the pending nodes in the order in which the rollout would admit them."""
    canaries: dict[Group, str] = {}
    for name in admission.queue(rollout, nodes):
        if nodes.pending[name].canary:
            canaries.setdefault(groups[name], name)
    yield from canaries.values()
    once_proven = {
        name: each._replace(canary=False, urgency=min(each.urgency, Urgency.UPGRADE))
        for name, each in nodes.pending.items()
        if name not in canaries.values() and not each.repair
    }
    yield from admission.queue(rollout, copy_with(nodes, pending=PendingNodes(once_proven)))


def _action(module: ResolvedModule, has: NodeRevision, goal: NodeRevision) -> Action:
    if has.config is None and goal.config:
        return Action.LOAD
    if has.config and goal.config is None:
        return Action.UNLOAD
    if not same_driver(has, goal):
        reboots = module.rolling and module.policy.reload == "Reboot"
        return Action.REBOOT if reboots else Action.RELOAD
    if has.id.plugin == goal.id.plugin:
        return Action.NONE
    if goal.id.plugin is None:
        return Action.STOP_PLUGIN
    return Action.RESTART_PLUGIN if has.id.plugin else Action.START_PLUGIN


def _template_changes(before: ResolvedModule, after: ResolvedModule) -> bool:
    """Tolerations and the pull Secret are in no revision. Outside Rolling they restart a plugin."""
    if after.rolls_plugin or before.spec == after.spec or not before.revision_id.plugin:
        return False
    old, new = (desired_set(each, before.snapshot, "").pod_spec for each in (before, after))
    return old != new


def _image(driver: Entry | NodeRevision) -> str:
    return driver.config.container_image if driver.config else ""
