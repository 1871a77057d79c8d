"""Module: the one resource that users write. Each field's docstring is its description."""

from contextlib import suppress

import msgspec

from informers.resource import Meta, Resource, Value
from kmm.api.core import Json, Reference, Toleration
from kmm.api.kernel_updates import KernelUpdates
from kmm.api.loader import ModuleLoader
from kmm.api.nmc import GROUP
from kmm.api.rollout import HeldRemoval, Repair, Rollout, UpgradePolicy
from kmm.labels import Role


class PluginContainer(Value, frozen=True):
    image: str
    """The container's image."""
    command: tuple[str, ...] = ()
    """Replaces the image's entry point."""
    args: tuple[str, ...] = ()
    """Replaces the image's arguments."""
    env: tuple[Json, ...] = ()
    """Environment variables, as in a Pod."""
    image_pull_policy: str = ""
    """Always, IfNotPresent or Never, as in a Pod."""
    resources: Json = {}
    """Requests and limits, as in a Pod."""
    volume_mounts: tuple[Json, ...] = ()
    """Mounts, as in a Pod."""
    startup_probe: Json | None = None
    """Holds back the liveness probe until it passes, as in a Pod. Not on an init container."""
    liveness_probe: Json | None = None
    """As in a Pod. It replaces a DRA driver's default probe. Not on an init container."""
    security_context: Json | None = None
    """As in a Pod. It replaces the default, `privileged: true`, as a whole."""


class Plugin(Value, frozen=True):
    container: PluginContainer
    """The plugin's container. It runs privileged unless it has a securityContext."""
    init_container: PluginContainer | None = None
    """Runs before the plugin."""
    service_account_name: str = ""
    """The ServiceAccount of the plugin's Pods."""
    volumes: tuple[Json, ...] = ()
    """Volumes, as in a Pod. A hostPath must be under /dev, /sys, /var, /opt or /run."""
    automount_service_account_token: bool | None = None
    """Whether the Pods get their ServiceAccount's token."""


class DeviceClassTemplate(Value, frozen=True):
    name: str
    """The DeviceClass's name, unique in the cluster."""
    selectors: tuple[Json, ...] = ()
    """A device is in the class when it satisfies all of these."""
    config: tuple[Json, ...] = ()
    """Configuration that the driver gets with each claim of the class."""
    extended_resource_name: str = ""
    """Lets Pods ask for these devices as an extended resource, such as example.com/gpu."""


class DRA(Plugin, frozen=True, kw_only=True):
    driver_name: str
    """The name under which the driver registers and publishes its devices."""
    device_classes: tuple[DeviceClassTemplate, ...] = ()
    """The DeviceClasses to keep for the driver."""


class ModuleSpec(Value, frozen=True):
    selector: dict[str, str]
    """Labels that a node must have to get the Module."""
    tolerations: tuple[Toleration, ...] = ()
    """Taints that do not keep the Module from a node. Every Pod made for it carries them."""
    image_repo_secret: Reference | None = None
    """The Secret with which to pull and push the Module's images."""
    image_rebuild_trigger_generation: int | None = None
    """Change it to have every image looked for again, and built if it is missing."""
    upgrade_policy: UpgradePolicy = UpgradePolicy()
    """How nodes move from one driver to the next."""
    module_loader: ModuleLoader | None = None
    """The kernel module to load."""
    device_plugin: Plugin | None = None
    """A device plugin to run on the nodes. Not together with dra."""
    dra: DRA | None = None
    """A DRA driver to run on the nodes, and its DeviceClasses. Not together with devicePlugin."""
    repair: Repair | None = None
    """What to try on a node whose driver has stopped working. Unset, it is only reported."""
    deletion_protection: bool = False
    """Refuse to delete the Module, which would take its driver from every node."""
    startup_taint: str = ""
    """The key of a taint that new nodes are born with. The Module's Pods tolerate it, and it is
    removed once every Module that names it and selects the node serves there. It returns
    after a reboot."""
    kernel_updates: KernelUpdates | None = None
    """What to do about kernels that nodes have installed and will boot. An edit reloads nothing."""

    @property
    def pod_tolerations(self) -> tuple[Toleration, ...]:
        """The tolerations, with that of the startup taint."""
        startup = (Toleration(self.startup_taint, "Exists"),) if self.startup_taint else ()
        return self.tolerations + startup

    @property
    def service_account(self) -> str:
        """That of the Pods that pull images and check a node. It may bring pull Secrets."""
        runs_as = self.module_loader or self.dra or self.device_plugin
        return (runs_as and runs_as.service_account_name) or "default"

    @property
    def prepares_kernels(self) -> bool:
        return bool(self.module_loader and self.kernel_updates and self.kernel_updates.prepare)

    @property
    def version(self) -> str:
        return self.module_loader.container.version if self.module_loader else ""

    @property
    def role(self) -> Role | None:
        return "dra" if self.dra else "device-plugin" if self.device_plugin else None


class Counts(Value, frozen=True):
    nodes_matching_selector_number: int | None = None
    """Nodes that match the selector and whose taints are tolerated."""
    desired_number: int | None = None
    """Nodes that should have it."""
    available_number: int | None = None
    """Nodes that have it."""


class NodeFaults(Value, frozen=True, omit_defaults=False):
    faulty_number: int
    """Nodes that have broken under a revision that works elsewhere."""
    failed_number: int
    """Those of them that make the Module Degraded. The others may yet recover by themselves."""
    healthy_number: int
    """Nodes that are healthy with the spec."""


class Condition(Value, frozen=True):
    type: str
    """Ready, Progressing, Degraded, Reconciling or Stalled."""
    status: str
    """True or False."""
    reason: str
    """The cause in one word."""
    message: str
    """The cause, and the nodes that it concerns."""
    last_transition_time: str
    """When the status last changed."""
    observed_generation: int = 0
    """The generation of the spec that this describes."""


class ModuleStatus(Value, frozen=True):
    module_loader: Counts | None = None
    """How far the kernel module has got."""
    device_plugin: Counts | None = None
    """How far the device plugin has got."""
    dra: Counts | None = None
    """How far the DRA driver has got."""
    image_rebuild_trigger_generation: int | None = None
    """The last imageRebuildTriggerGeneration that was acted on."""
    observed_generation: int = 0
    """The generation of the spec that the conditions describe."""
    conditions: tuple[Condition, ...] = ()
    """Whether the Module is ready, on its way or failing, and why."""
    rollout: Rollout | None = None
    """The state of a rolling upgrade."""
    held_removal: HeldRemoval | None = None
    """The removal that maxRemovals holds back."""
    resource_names: tuple[str, ...] = ()
    """The extended resources that nodes began to offer when the device plugin started."""
    node_faults: NodeFaults | None = None
    """Unset unless a node has a fault that is no edit's doing."""


class Module(Value, frozen=True):
    metadata: Meta
    spec: ModuleSpec
    status: ModuleStatus = ModuleStatus()
    unreadable: str = ""
    """Not stored: why the spec or a field of the status does not decode. That part is empty."""


def _salvage(raw: bytes | msgspec.Raw, error: str) -> Module:
    """Keep what can be read of an unreadable Module, so that it does not pass for deleted."""
    stored = msgspec.json.decode(raw)
    spec, status = ModuleSpec({}), {}
    with suppress(msgspec.ValidationError):
        spec = msgspec.convert(stored.get("spec"), ModuleSpec)
    for name, value in (stored.get("status") or {}).items():
        with suppress(msgspec.ValidationError):
            msgspec.convert({name: value}, ModuleStatus)
            status[name] = value
    metadata = msgspec.convert(stored["metadata"], Meta)
    return Module(metadata, spec, msgspec.convert(status, ModuleStatus), unreadable=error)


MODULES = Resource(GROUP, ("v1beta1",), "Module", "modules", Module, _salvage)
