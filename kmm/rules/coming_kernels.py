"""What is known of the kernels that a node has installed and does not run yet.

It is an annotation of the Node, one for each Module that prepares kernels. A node with no coming
kernel has none.
"""

from collections.abc import Iterator
from datetime import datetime
from enum import StrEnum
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from informers.resource import Key, Value
from kmm import labels
from kmm.api.core import Node
from kmm.rules import kernel_versions

_PREFIX = labels.coming_kernels("", "").removesuffix(".")


class KernelState(StrEnum):
    """A Module's state on a node's coming kernel, the worst first."""

    NO_KERNEL_MAPPING = "NoKernelMapping"
    NO_REVISION = "NoRevision"
    IMAGE_FAILED = "ImageFailed"
    PULL_FAILED = "PullFailed"
    CHECK_FAILED = "CheckFailed"
    WAITING_FOR_IMAGE = "WaitingForImage"
    WAITING_FOR_NODE = "WaitingForNode"
    PULLING = "Pulling"
    PREPARED = "Prepared"

    @property
    def failed(self) -> bool:
        return self.startswith("No") or self.endswith("Failed")


class Preparation(Value, frozen=True):
    """How far one Module has got with one kernel on one node."""

    kernel: str
    state: KernelState
    message: str = ""
    """It never quotes a build's log, which changes with each retry and may hold a Secret."""
    driver: str = ""
    """The revision of the kernel module that the node would get."""
    image: str = ""
    content: str = ""
    """A hash of what is pulled and checked. The state is about that and nothing else."""


class KernelRecord(Value, frozen=True):
    kernels: tuple[Preparation, ...] = ()
    """The likeliest to be booted first. One that has been booted stays until its driver loads."""
    has_driver: bool = False
    """The node has the Module's kernel module today, and so has something to lose."""
    held_since: datetime | None = None
    """When the hold of its reboot began."""
    hold_expired: bool = False

    def coming(self, node: Node) -> list[Preparation]:
        names = kernel_versions.coming((each.kernel for each in self.kernels), node.kernel)
        return [each for each in self.kernels if each.kernel in names]

    def stranding(self, node: Node) -> Preparation | None:
        """Return the node's newest kernel, if booting that would cost it the driver."""
        newest = next(iter(self.coming(node)), None)
        if newest is None or newest.state is KernelState.PREPARED or not self.has_driver:
            return None
        return newest if kernel_versions.is_newer(newest.kernel, node.kernel) else None


def record_of(node: Node, module: Key) -> KernelRecord:
    return _decode(node.metadata.annotations.get(labels.coming_kernels(*module), ""))


def annotations_on(node: Node) -> list[str]:
    return [each for each in node.metadata.annotations if each.startswith(_PREFIX)]


def modules_on(node: Node) -> list[Key]:
    """Return the Modules that have a record on the node."""
    parts = (each.removeprefix(_PREFIX).partition(".") for each in annotations_on(node))
    return [Key(namespace, name) for namespace, _, name in parts if name]


def recorded_kernels(node: Node) -> set[str]:
    records = (record_of(node, module) for module in modules_on(node))
    return {each.kernel for record in records for each in record.kernels}


def installed_on(node: Node) -> set[str]:
    """Name the kernels that the node is known to have: the running one, and the coming ones."""
    return {node.kernel, *recorded_kernels(node)}


def stranded_by_reboot(node: Node) -> Iterator[tuple[Key, Preparation]]:
    """Yield each Module that has no driver for the node's newest kernel."""
    for module in sorted(modules_on(node)):
        if newest := record_of(node, module).stranding(node):
            yield module, newest


@lru_cache(512)
def _decode(text: str) -> KernelRecord:
    """One that somebody has spoilt counts as lost. A kubelet can write its Node's annotations."""
    try:
        record = msgspec.json.decode(text, type=KernelRecord)
    except msgspec.DecodeError:
        return KernelRecord()
    kernels = tuple(each for each in record.kernels if kernel_versions.is_release(each.kernel))
    since = record.held_since if record.held_since and record.held_since.tzinfo else None
    return replace(record, kernels=kernels[: kernel_versions.MAX_COMING + 1], held_since=since)
