"""A kernel module or a DRA driver has one owner on a node."""

from collections.abc import Iterator

from kmm.api.loader import Modprobe
from kmm.api.revision import Snapshot


def kernel_module(modprobe: Modprobe) -> Iterator[str]:
    # The kernel takes - and _ in a module's name for the same character.
    if modprobe.module_name:
        yield f"the kernel module {modprobe.module_name.replace('-', '_')}"


def dra_driver(name: str) -> Iterator[str]:
    if name:
        yield f"the DRA driver {name}"


def of_spec(snapshot: Snapshot) -> Iterator[str]:
    """Name what a spec needs to own on each of its nodes."""
    yield from kernel_module(snapshot.container.modprobe)
    yield from dra_driver(snapshot.dra.driver_name if snapshot.dra else "")
