"""NodeModulesConfig: what one node should have loaded, and what it has."""

from typing import Literal

from msgspec.structs import force_setattr, replace

from informers.resource import Key, Meta, Resource, Value
from kmm.api.core import Reference, Toleration
from kmm.api.loader import Modprobe
from kmm.api.sharing import first_seen

GROUP = "kmm.sigs.x-k8s.io"


class ModuleConfig(Value, frozen=True):
    kernel_version: str
    """The kernel that the image is for."""
    container_image: str
    """The image with the kernel module, its variables expanded."""
    insecure_pull: bool
    """The Module allows plain HTTP to the registry, or any certificate from it."""
    modprobe: Modprobe
    """What to load, and how."""
    image_pull_policy: str = ""
    """Always, IfNotPresent (the default) or Never."""
    in_tree_modules_to_remove: tuple[str, ...] = ()
    """Modules of the node's own kernel to unload first."""
    in_tree_module_to_remove: str = ""
    """Deprecated: see inTreeModulesToRemove."""

    @property
    def in_tree(self) -> tuple[str, ...]:
        single = self.in_tree_module_to_remove
        return self.in_tree_modules_to_remove or ((single,) if single else ())


class Entry(Value, frozen=True):
    name: str
    """The Module's name."""
    namespace: str
    """The Module's namespace."""
    service_account_name: str
    """The ServiceAccount of the worker Pods."""
    config: ModuleConfig
    """What the worker is given."""
    image_repo_secret: Reference | None = None
    """The Secret with which to pull the image."""
    tolerations: tuple[Toleration, ...] = ()
    """The loader's tolerations."""
    version: str = ""
    """The Module's version."""
    revision: str = ""
    """Which of the Module's revisions the config comes from."""
    dra_driver: str = ""
    """The DRA driver whose claim holders an unload waits for."""
    keep_loaded: bool = False
    """Never unload: the Module's strategy is OnReboot."""
    boot_id: str = ""
    """In the status: the boot of the node in which it was loaded."""
    last_transition_time: str = ""
    """In the status: when it was loaded."""
    unload_from: Literal["", "Record", "RecordIfAny", "Kernel"] = ""
    """In the status: what an unloader goes by, if not the image. Record is the loader's record on
    the node. RecordIfAny follows a loader that was killed. Kernel is the list of loaded modules,
    when there is no record and the image is gone."""
    warning: str = ""
    """In the status: what the loader had to warn of."""
    needs: tuple[str, ...] = ()
    """With keepLoaded: the Modules that it stands on, as namespace/name."""
    firmware_folder: str = ""
    """In the status: where on the node the loader put the firmware, and the unloader cleans."""
    upgrading: bool = False
    """For an unloader: a load will follow, so the removed in-tree modules do not come back."""
    takes_over: str = ""
    """For a loader: the Module, as namespace/name, whose identical load becomes this one's."""
    digest: str = ""
    """In the status: that of the image from which it was loaded."""

    @property
    def key(self) -> Key:
        return Key(self.namespace, self.name)

    def without_status(self) -> "Entry":
        bare = replace(self, boot_id="", last_transition_time="", unload_from="", warning="")
        return replace(bare, firmware_folder="", digest="", takes_over="")


class NmcSpec(Value, frozen=True):
    modules: tuple[Entry, ...] = ()
    """The kernel modules that the node should have."""

    def __post_init__(self) -> None:
        force_setattr(self, "modules", tuple(map(first_seen, self.modules)))


class NmcStatus(Value, frozen=True):
    modules: tuple[Entry, ...] = ()
    """The kernel modules that are loaded."""

    def __post_init__(self) -> None:
        shared = (
            replace(each, config=first_seen(each.config), tolerations=first_seen(each.tolerations))
            for each in self.modules
        )
        force_setattr(self, "modules", tuple(shared))


class NodeModulesConfig(Value, frozen=True):
    metadata: Meta
    spec: NmcSpec = NmcSpec()
    status: NmcStatus = NmcStatus()


NMCS = Resource(GROUP, ("v1beta1",), "NodeModulesConfig", "nodemodulesconfigs", NodeModulesConfig)
