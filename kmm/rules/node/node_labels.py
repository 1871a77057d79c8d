"""A Module's labels on a node. They are what starts and stops its plugin there."""

from collections.abc import Iterable

from msgspec import Struct

from informers.resource import Key
from kmm import labels
from kmm.api.core import Pod
from kmm.api.nmc import Entry
from kmm.rules import names, pods, taints
from kmm.rules.module.plugin_sets import Slot, slot_of
from kmm.rules.module.plugins import restorable
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver
from kmm.rules.node import kernel_state
from kmm.rules.node.assignment import assignment_of
from kmm.rules.node.model import Decision, DeviceUser, ModuleOnNode, Selection
from kmm.rules.states import State

Labels = dict[str, str | None]
"""Desired values; None stands for no such label."""


class Service(Struct, frozen=True):
    """What a node can offer for a Module at this moment."""

    has_loader: bool
    ready: bool
    """The kernel module is loaded, stays, and may be used."""
    slot: Slot
    """The DaemonSet whose plugin goes with that kernel module."""
    plugin_wanted: bool
    outdated_plugins: list[Pod]
    """The plugin Pods that must stop. No other starts until they have."""

    @property
    def plugin_may_start(self) -> bool:
        return self.plugin_wanted and not self.outdated_plugins


class LabelPlan(Struct, frozen=True):
    changes: Labels
    stops: Slot | None = None
    """The plugin that the Module's labels were to take away, whether or not they do."""
    kept: Slot | None = None
    """The plugin should stop, but stays for its users or until an unloader can run."""


def plan_service(
    module: ResolvedModule,
    node: ModuleOnNode,
    decision: Decision,
    wanted: Entry | None,
    loaded: Entry | None,
    *,
    leaving: bool,
) -> Service:
    worker, selection, assigned = node.worker, decision.selection, decision.assignment
    working = worker is not None and not worker.over and kernel_state.is_current(worker, node.node)
    stable = selection.selected and not leaving and not working
    has_loader = assigned.revision.has_loader if assigned else bool(module.spec.module_loader)
    ready = stable and bool(loaded and wanted) and not selection.blocking
    # In an upgrade, the next plugin's version is labelled along with `ready`, which saves a write.
    between_drivers = leaving or node.reloading
    slot = _slot(module, node, decision, loaded if ready else None if between_drivers else wanted)
    supported = ready if has_loader else stable and all(each.loaded for each in node.missing)
    plugin_wanted = assigned is not None and slot.role is not None and supported
    restarted = assigned.restart.plugin_pods if assigned else ()
    outdated = [
        pod
        for pod in node.plugins
        if not plugin_wanted or slot_of(pod) != slot or pod.metadata.uid in restarted
    ]
    return Service(has_loader, ready, slot, plugin_wanted, outdated)


def plan_labels(
    module: ResolvedModule,
    node: ModuleOnNode,
    selection: Selection,
    wanted: Entry | None,
    loaded: Entry | None,
    service: Service,
) -> LabelPlan:
    have = node.node.metadata.labels
    gates = _plugin_gates(module, node, selection, loaded, service)
    stopped = _plugin_to_stop(module, node, gates, service)
    kept = stopped if stopped and holders(module, node) else None
    if kept and kept.role:
        gates = {labels.plugin_target(*module.key, kept.role): ""}
    desired = gates | _version_labels(module, node, selection, wanted, loaded)
    changes = {label: value for label, value in desired.items() if have.get(label) != value}
    return LabelPlan(changes, stopped, kept)


def awaited_users(module: ResolvedModule, node: ModuleOnNode) -> list[DeviceUser]:
    """Whoever moves a version label has drained the node, so only certain users count there."""
    was_drained = module.follows_version_label and not module.gone
    return [each for each in node.users if each.certain or not was_drained]


def holders(module: ResolvedModule, node: ModuleOnNode) -> list[DeviceUser]:
    """Return the users for whom the plugin stays."""
    return [each for each in awaited_users(module, node) if not each.follows_label]


def has_plugin_target(module: Key, have: dict[str, str]) -> bool:
    return any(labels.plugin_target(*module, role) in have for role in names.ROLES)


def plugin_ready_changes(module: Key, have: dict[str, str], plugins: Iterable[Pod]) -> Labels:
    ready = {pods.role_of(pod.metadata) for pod in plugins if pod.ready}
    desired = {labels.plugin_ready(*module, r): "" if r in ready else None for r in names.ROLES}
    return {label: value for label, value in desired.items() if have.get(label) != value}


def plugin_ready_labels(module: ResolvedModule, node: ModuleOnNode, service: Service) -> Labels:
    """During an upgrade these share the node's other patches, which saves two writes."""
    if taints.upgraded_by(node.node) != module.key:
        return {}
    staying = (pod for pod in node.plugins if pod not in service.outdated_plugins)
    return plugin_ready_changes(module.key, node.node.metadata.labels, staying)


def _slot(
    module: ResolvedModule, node: ModuleOnNode, decision: Decision, entry: Entry | None
) -> Slot:
    """Pick the DaemonSet for the kernel module that is ready or, failing that, about to be."""
    sets, revision, version = module.plugin_sets, decision.revision, entry.version if entry else ""
    plugin = revision.id.plugin
    schedule = node.node.metadata.labels.get(labels.version_schedule_pod(*module.key), "")
    if module.rolling and (not module.frozen or _has_a_known_plugin(module, node, decision)):
        if entry and revision.config and not same_driver(entry, revision):
            plugin = sets.selected_by(node.node.metadata.labels)  # The next one must wait too.
        if plugin is None:
            return Slot(None, version)
        if sets.is_lost(plugin):
            return Slot(plugin.role, schedule)  # Its Pod may have outlived its DaemonSet.
        slot = sets.slot_for_revision(plugin)
        return Slot(slot.role, "") if revision.has_loader and entry is None else slot
    is_held = decision.reason is not None and decision.reason.state is State.REMOVAL_HELD
    role = plugin.role if plugin and (is_held or module.frozen) else module.role
    if entry is None and module.spec.module_loader and not module.frozen:
        return Slot(role, "")
    keeps = module.frozen or version != module.spec.version
    return sets.slot_for_version(role, version, schedule if keeps else None)


def _has_a_known_plugin(module: ResolvedModule, node: ModuleOnNode, decision: Decision) -> bool:
    """A frozen Module may have guessed it. That the node has none is only known if it is stored."""
    assigned, stored = decision.revision.id, assignment_of(node.node, module.key)
    if assigned.plugin:
        return module.can_run_while_frozen(assigned.plugin)
    return bool(stored and stored.revision.id == assigned and not module.plugin_sets.unidentified)


def _plugin_gates(
    module: ResolvedModule,
    node: ModuleOnNode,
    selection: Selection,
    loaded: Entry | None,
    service: Service,
) -> Labels:
    """Return the labels that the DaemonSets' node selectors name."""
    key, have = module.key, node.node.metadata.labels
    ready_label, version_label = labels.ready(*key), labels.version_ready(*key)
    role, schedule = service.slot
    if not (service.has_loader or service.plugin_wanted):
        schedule = ""
    gates: Labels = {
        ready_label: "" if service.ready else None,
        version_label: (loaded.version if loaded and service.ready else "") or None,
        labels.version_schedule_pod(*key): schedule or None,
        **{labels.plugin_target(*key, each): None for each in names.ROLES},
    }
    # The version.ready label of the Module "gpu" is also the ready label of "gpu.version".
    # Only the first has a value, so leave alone the one that is not ours.
    if have.get(version_label) == "":
        del gates[version_label]
    if have.get(ready_label) and not service.ready:
        del gates[ready_label]
    if have.get(labels.version_device_plugin(*key), schedule) != schedule:
        gates[labels.version_device_plugin(*key)] = None
    # An eligible node has the target label before the load, if that alone starts no plugin.
    awaits_load = service.has_loader and selection.eligible and not service.ready
    awaits_load = awaits_load and not (node.rival and node.wanted is None)
    if role and (service.plugin_may_start or (awaits_load and _all_select(module, ready_label))):
        gates[labels.plugin_target(*key, role)] = ""
    return gates


def _version_labels(
    module: ResolvedModule,
    node: ModuleOnNode,
    selection: Selection,
    wanted: Entry | None,
    loaded: Entry | None,
) -> Labels:
    have, desired = node.node.metadata.labels, Labels()
    cleared, asked = labels.version_worker_pod(*module.key), labels.version_module(*module.key)
    # It outlasts a boot into a kernel with no mapping, so that the node keeps its version.
    still_asked = (
        selection.selected and module.spec.version and have.get(cleared) == have.get(asked)
    )
    if wanted or not still_asked:
        desired[cleared] = (wanted and wanted.version) or None
    if module.module and module.strategy in ("Rolling", "OnReboot") and not module.frozen:
        # Without it, going back to Manual would unload every node.
        runs = loaded if loaded and not module.gone else wanted
        if node.reloading:
            runs = wanted  # It changes along with the other labels, and needs no write of its own.
        desired[asked] = (runs and runs.version) or None
    return desired


def _plugin_to_stop(
    module: ResolvedModule, node: ModuleOnNode, gates: Labels, service: Service
) -> Slot | None:
    """Return the plugin that these labels would take away, if it runs or is about to restart."""
    if kernel_state.rebooted(node):
        return None  # No device is in use in a new boot.
    have, schedule = node.node.metadata.labels, labels.version_schedule_pod(*module.key)
    withdraws = any(label in have and have[label] != value for label, value in gates.items())
    if running := next((slot_of(p) for p in node.plugins if not p.metadata.deleting), None):
        stays = service.plugin_may_start and service.slot.role == running.role and not withdraws
        stopped = None if stays else running
    else:
        moves = have.get(schedule) != gates[schedule]
        stopped = _restarting_plugin(module, node, service) if withdraws or moves else None
    # The users of a plugin that is only swapped for its like stay, and get the next one at once.
    is_swap = node.reloading and service.plugin_wanted
    return None if is_swap and stopped and stopped.role == service.slot.role else stopped


def _all_select(module: ResolvedModule, label: str) -> bool:
    """Just after a loader is added, a DaemonSet may not select `ready` yet."""
    return all(label in each.spec.template.spec.node_selector for each in module.daemon_sets)


def _restarting_plugin(module: ResolvedModule, node: ModuleOnNode, service: Service) -> Slot | None:
    """Return the plugin that will start here again, unless we withdraw its labels."""
    have = node.node.metadata.labels
    tolerations = (node.assignment or node.wanted or module.spec).tolerations
    if any(map(taints.evicts_plugins, taints.untolerated(node.node, tolerations))):
        return None
    roles = [role for role in names.ROLES if labels.plugin_target(*module.key, role) in have]
    for each in module.daemon_sets if roles else ():
        if not each.metadata.deleting and pods.runs_on(each, have):
            return slot_of(each)
    # A DaemonSet that has gone is made again, unless the node is simply moving to another.
    had_plugin = roles and (labels.ready(*module.key) in have or not service.has_loader)
    if had_plugin and not service.plugin_wanted:
        slot = Slot(roles[0], have.get(labels.version_schedule_pod(*module.key), ""))
        return slot if restorable(module, slot) else None
    return None
