"""What a revision is: all that a node runs for a Module, which is a kernel module and a plugin."""

import msgspec
from msgspec.structs import replace

from informers.resource import Value
from kmm import labels
from kmm.api.core import DaemonSet
from kmm.api.loader import LoaderContainer, Modprobe, ModprobeArgs
from kmm.api.module import DRA, ModuleSpec, Plugin
from kmm.api.nmc import Entry, ModuleConfig
from kmm.api.revision import Snapshot
from kmm.rules import names, pods

_NO_LOADER = LoaderContainer((), Modprobe())


class PluginRevision(Value, frozen=True):
    """Identifies a plugin's spec. Under Rolling, each has a DaemonSet of its own."""

    role: labels.Role
    version: str
    spec_hash: str


class RevisionId(Value, frozen=True):
    driver: str = ""
    """The hash of the loader's container. Empty if there is no loader."""
    plugin: PluginRevision | None = None


class NodeRevision(Value, frozen=True):
    """What one node runs, once the mappings are resolved. `same_revision` compares two."""

    id: RevisionId = RevisionId()
    """The spec that it comes from."""
    config: ModuleConfig | None = None
    """The kernel module. None if there is no loader, or no mapping for the kernel."""
    version: str = ""

    @property
    def has_loader(self) -> bool:
        return bool(self.id.driver)

    @property
    def is_mapped(self) -> bool:
        return self.config is not None or not self.has_loader

    @property
    def is_empty(self) -> bool:
        """A node can run nothing of it."""
        return self.config is None and (self.has_loader or self.id.plugin is None)


NOTHING = NodeRevision()


def snapshot_of(spec: ModuleSpec) -> Snapshot:
    """Return the part of a spec that is stored as a ControllerRevision."""
    if spec.module_loader is None:
        return Snapshot("", _NO_LOADER, spec.dra, spec.device_plugin)
    container = replace(spec.module_loader.container, image_pull_policy="")
    return Snapshot(names.digest(container), container, spec.dra, spec.device_plugin)


def plugin_of(snapshot: Snapshot) -> Plugin | None:
    return snapshot.dra or snapshot.device_plugin


def id_of(snapshot: Snapshot) -> RevisionId:
    plugin, version = plugin_of(snapshot), snapshot.container.version
    if plugin is None:
        return RevisionId(snapshot.driver)
    role: labels.Role = "device-plugin"
    if isinstance(plugin, DRA):
        # DeviceClasses are no part of what a node runs.
        role, plugin = "dra", replace(plugin, device_classes=())
    # A DaemonSet's node selector depends on whether there is a loader.
    spec_hash = names.digest(role, version, plugin, bool(snapshot.driver))
    return RevisionId(snapshot.driver, PluginRevision(role, version, spec_hash))


def plugin_run_by(daemon_set: DaemonSet) -> PluginRevision | None:
    """Return the revision that a DaemonSet is annotated with. An inherited one has none."""
    annotation = daemon_set.metadata.annotations.get(labels.PLUGIN_REVISION, "")
    try:
        return msgspec.json.decode(annotation, type=PluginRevision)
    except msgspec.DecodeError:
        return None


def version_run_by(daemon_set: DaemonSet) -> str:
    """Return the Module's version, which may differ from the label that the DaemonSet selects."""
    plugin = plugin_run_by(daemon_set)
    return plugin.version if plugin else pods.version_of(daemon_set.metadata)


def loads_alike(one: Modprobe, other: Modprobe) -> bool:
    def loading(modprobe: Modprobe) -> Modprobe:
        return replace(
            modprobe,
            dir_name=modprobe.root.strip("/"),
            firmware_path=modprobe.firmware_path.strip("/"),
            args=ModprobeArgs(modprobe.args.load),
            raw_args=ModprobeArgs(modprobe.raw_args.load),
        )

    return one == other or loading(one) == loading(other)


def same_driver(one: Entry | NodeRevision | None, other: Entry | NodeRevision | None) -> bool:
    """Whether going from one to the other needs no load and no unload."""
    ours, theirs = one and one.config, other and other.config
    if not (one and other and ours and theirs):
        return ours is theirs
    return (
        one.version == other.version
        and ours.kernel_version == theirs.kernel_version
        and ours.container_image == theirs.container_image
        and ours.in_tree == theirs.in_tree
        and loads_alike(ours.modprobe, theirs.modprobe)
    )


def same_revision(one: NodeRevision, other: NodeRevision) -> bool:
    """Whether a node could not tell them apart, as after an edit of another kernel's mapping."""
    return one.id.plugin == other.id.plugin and same_driver(one, other)
