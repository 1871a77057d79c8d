"""A kernel module or a DRA driver has one owner on a node."""

from collections.abc import Iterator

from kmm.api.loader import Modprobe
from kmm.api.revision import Snapshot

DRA_DRIVER = "the DRA driver"


def kernel_module(modprobe: Modprobe) -> Iterator[str]:
    return kernel_module_named(modprobe.module_name)


def kernel_module_named(name: str) -> Iterator[str]:
    # The kernel takes - and _ in a module's name for the same character.
    if name:
        yield f"the kernel module {name.replace('-', '_')}"


def dra_driver(name: str) -> Iterator[str]:
    if name:
        yield f"{DRA_DRIVER} {name}"


def of_spec(snapshot: Snapshot) -> Iterator[str]:
    """Name what a spec needs to own on each of its nodes."""
    yield from kernel_module(snapshot.container.modprobe)
    yield from dra_driver(snapshot.dra.driver_name if snapshot.dra else "")
