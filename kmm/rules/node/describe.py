"""Says what state a Module is in on a node, where no worker or pull Pod explains it."""

from kmm import labels
from kmm.api.nmc import Entry
from kmm.rules import pods, taints
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver
from kmm.rules.node.model import Decision, ModuleOnNode, Selection, name_users
from kmm.rules.node.node_labels import LabelPlan, Service, holders
from kmm.rules.states import PLUGIN_STOPPING, Reason, State, node_down
from kmm.rules.text import join_first

READY = {False: Reason(State.READY), True: Reason(State.LABELLING)}
"""By whether labels are still to be written."""
_PLUGIN_LOST = Reason(
    State.REVISION_LOST,
    "the DaemonSet and the ControllerRevision of its plugin are lost; apply the spec that it ran",
)
_MOOT_UNDER_A_TAINT = (
    *(State.WAITING_FOR_OWNER, State.SHARED_DRIVER),
    *(State.NO_KERNEL_MAPPING, State.WAITING_FOR_VERSION_LABEL),
)


def kept_for_users(
    module: ResolvedModule,
    node: ModuleOnNode,
    selection: Selection,
    service: Service,
    label_plan: LabelPlan,
) -> Reason | None:
    """Name the Pods for which a plugin stays that would otherwise stop."""
    despite_taint = service.has_loader and service.ready and bool(selection.taints)
    if label_plan.kept:
        return Reason(State.WAITING_FOR_HOLDERS, name_users(holders(module, node)))
    if despite_taint and node.users and not node.reloading:
        return Reason(State.WAITING_FOR_HOLDERS, name_users(node.users))
    return None


def plugin_wait(
    module: ResolvedModule, node: ModuleOnNode, selection: Selection, service: Service
) -> Reason | None:
    if service.outdated_plugins:
        return node_down(node.node) or PLUGIN_STOPPING
    if not (service.plugin_wanted and service.slot.role):
        return None
    label = labels.plugin_ready(*module.key, service.slot.role)
    # During an upgrade, this very plan sets the label.
    labelled = label in node.node.metadata.labels or node.upgrade
    if labelled and any(pod.ready for pod in node.plugins):
        return None
    if selection.taints:
        return _tainted(module, node, selection)
    plugin = node.assignment.revision.id.plugin if node.assignment and module.rolling else None
    if module.plugin_sets.is_lost(plugin) and not module.frozen:
        return _PLUGIN_LOST
    if message := next(filter(None, map(pods.failure_message, node.plugins)), ""):
        return Reason(State.PLUGIN_FAILED, message)
    return node_down(node.node) or Reason(State.STARTING_PLUGIN, "its plugin is not ready")


def awaits_dependency(module: ResolvedModule, node: ModuleOnNode, selection: Selection) -> bool:
    coming = {each.label for each in node.missing}
    return (
        not selection.selected
        and not module.gone
        and bool(coming)
        and selection.unmatched.keys() <= coming
    )


def at_rest(
    module: ResolvedModule,
    node: ModuleOnNode,
    decision: Decision,
    loaded: Entry | None,
    service: Service,
) -> Reason | None:
    """Say why a node on which nothing is under way is not simply Ready."""
    selection, reason = decision.selection, decision.reason
    dependencies = Reason(State.WAITING_FOR_DEPENDENCY, join_first(m.module for m in node.missing))
    if loaded and not decision.revision.config:
        return Reason(State.KEPT_UNTIL_REBOOT, loaded.config.container_image)
    if not selection.selected:
        unloaded = any(not each.loaded for each in node.missing) and not selection.taints
        waits = unloaded and awaits_dependency(module, node, selection)
        frozen = "the Module's spec is invalid, or not yet recorded" if module.frozen else ""
        return dependencies if waits else Reason(State.NOT_SELECTED, selection.lacking or frozen)
    if selection.taints and (reason is None or reason.state in _MOOT_UNDER_A_TAINT):
        return _tainted(module, node, selection)
    if reason:
        return reason
    if loaded and not same_driver(loaded, decision.revision):
        pinned = f", needed by {join_first(node.pinned_by)}, which never unloads" * bool(
            node.pinned_by
        )
        return Reason(State.WAITING_FOR_REBOOT, f"it runs {loaded.config.container_image}{pinned}")
    if node.missing and not (service.plugin_wanted or service.ready):
        return dependencies
    return None


def _tainted(module: ResolvedModule, node: ModuleOnNode, selection: Selection) -> Reason:
    """A node that still has the Module's startup taint is of no use to anybody, so it counts."""
    is_new = any(taint.key == module.spec.startup_taint for taint in node.node.spec.taints)
    if is_new and (bar := next(filter(taints.bars_plugins, selection.taints), None)):
        return Reason(State.WAITING_FOR_TAINT, taints.describe(bar))
    return Reason(State.TAINTED, taints.describe(selection.taints[0]))
