"""A Module's labels on a node. They are what starts and stops its plugin there."""

from collections.abc import Iterable

from msgspec import Struct

from informers.resource import Key
from kmm import labels
from kmm.api.core import Pod
from kmm.api.nmc import Entry
from kmm.rules import names, pods, taints
from kmm.rules.module.plugin_sets import Slot, slot_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node import kernel_state
from kmm.rules.node.model import Decision, ModuleOnNode, Selection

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
    kept_for_users: bool = False
    """The DRA driver should stop, but stays for the Pods that use its devices."""
    stops_dra_driver: bool = False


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
    outdated = [pod for pod in node.plugins if not plugin_wanted or slot_of(pod) != slot]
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
    stops_dra_driver = _stops_dra_driver(module, node, gates, service)
    kept_for_users = stops_dra_driver and bool(node.claim_users)
    if kept_for_users:
        gates = {labels.plugin_target(*module.key, "dra"): ""}
    desired = gates | _version_labels(module, node, selection, wanted, loaded)
    changes = {label: value for label, value in desired.items() if have.get(label) != value}
    return LabelPlan(changes, kept_for_users, stops_dra_driver and not kept_for_users)


def has_plugin_target(module: Key, have: dict[str, str]) -> bool:
    return any(labels.plugin_target(*module, role) in have for role in names.ROLES)


def uses_device_plugin(module: ResolvedModule, node: ModuleOnNode) -> bool:
    """Whether Pods use the device plugin here, or nobody has looked yet."""
    targeted = labels.plugin_target(*module.key, "device-plugin") in node.node.metadata.labels
    return targeted and node.resource_users != ()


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
    if module.rolling and (sets.running(plugin) or not module.frozen):
        if plugin is None:
            return Slot(None, version)
        if sets.is_lost(plugin):
            return Slot(plugin.role, schedule)  # Its Pod may have outlived its DaemonSet.
        slot = sets.slot_for_revision(plugin)
        return Slot(slot.role, "") if revision.has_loader and entry is None else slot
    if entry is None and module.spec.module_loader and not module.frozen:
        return Slot(module.role, "")
    keeps = module.frozen or version != module.spec.version
    return sets.slot_for_version(module.role, version, schedule if keeps else None)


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
    if module.module and module.policy.strategy != "Manual" and not module.frozen:
        # Without it, going back to Manual would unload every node.
        runs = loaded if loaded and not module.gone else wanted
        if node.reloading:
            runs = wanted  # It changes along with the other labels, and needs no write of its own.
        desired[asked] = (runs and runs.version) or None
    return desired


def _stops_dra_driver(
    module: ResolvedModule, node: ModuleOnNode, gates: Labels, service: Service
) -> bool:
    """Whether these labels would take a DRA driver away that runs, or is about to restart."""
    if kernel_state.rebooted(node):
        return False  # No device is prepared in a new boot.
    have = node.node.metadata.labels
    drivers = [pod for pod in node.plugins if pods.role_of(pod.metadata) == "dra"]
    running = any(not pod.metadata.deleting for pod in drivers)
    withdraws = any(label in have and have[label] != value for label, value in gates.items())
    if running:
        return withdraws or not (service.plugin_may_start and service.slot.role == "dra")
    schedule = labels.version_schedule_pod(*module.key)
    moves = have.get(schedule) != gates[schedule]
    return (withdraws or moves) and _dra_driver_restarts(module, node)


def _all_select(module: ResolvedModule, label: str) -> bool:
    """Just after a loader is added, a DaemonSet may not select `ready` yet."""
    return all(label in each.spec.template.spec.node_selector for each in module.daemon_sets)


def _dra_driver_restarts(module: ResolvedModule, node: ModuleOnNode) -> bool:
    """Whether a DaemonSet will restart the DRA driver here, unless we withdraw its labels."""
    have = node.node.metadata.labels
    untolerated = taints.untolerated(node.node, module.spec.pod_tolerations)
    return (
        labels.plugin_target(*module.key, "dra") in have
        and not any(map(taints.evicts_plugins, untolerated))
        and any(
            pods.role_of(each.metadata) == "dra"
            and not each.metadata.deleting
            and pods.runs_on(each, have)
            for each in module.daemon_sets
        )
    )
