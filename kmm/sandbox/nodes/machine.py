"""The model of one node: its kernel, its images and its containers. No I/O."""

import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from informers.resource import Key
from kmm.api.nmc import Entry
from kmm.sandbox.nodes.podrun import Exit, PodRun

Pressure = Literal["DiskPressure", "PIDPressure"]


@dataclass(frozen=True)
class Happening:
    node: str
    what: str
    """pull, load, unload, load-failed, unload-failed, plugin-start, plugin-stop, holder-start,
    holder-stop, unprepare, check, check-failed, push or boot."""
    subject: Key | None = None
    """The Module, or for a claim holder the Pod."""
    detail: str = ""
    """The image, or for a boot the kernel."""
    time: float = field(default_factory=time.monotonic, repr=False)


class Machine:
    def __init__(self, name: str, kernel: str) -> None:
        self.name = name
        self.kernel = kernel
        self.earlier_kernels: set[str] = set()
        self.boot_id = str(uuid.uuid4())
        self.loaded: dict[Key, str] = {}
        """By Module: the image that its kernel module came from."""
        self.records: dict[Key, Entry] = {}
        """By Module: the record that its loader has left on the node."""
        self.reported_earlier: set[Key] = set()
        """The Modules whose loader has found an earlier load, and succeeded without loading."""
        self.in_tree: set[str] = set()
        """The names of the distribution's own modules that are loaded."""
        self.displaced: dict[Key, set[str]] = {}
        """By Module: those that its loader has removed, and that have yet to come back."""
        self.firmware_folders: dict[Key, str] = {}
        """By Module: the folder that holds its firmware."""
        self.unloaded_at: dict[Key, int] = {}
        """By Module: the resource version of its last unloader, which dates the unload."""
        self.drivers: dict[Key, str] = {}
        """By Module: the DRA driver that last ran for it."""
        self.pulled: set[str] = set()
        self.pressure: set[Pressure] = set()
        self.reboot_requested = False
        self.runs: dict[str, PodRun] = {}
        """By the Pod's UID."""
        self.history: list[Happening] = []

    def record(self, what: str, subject: Key | None, detail: str = "") -> None:
        self.history.append(Happening(self.name, what, subject, detail))

    def displace(self, module: Key, names: set[str]) -> None:
        out = self.in_tree.union(*self.displaced.values()) & names
        self.displaced.setdefault(module, set()).update(out)
        self.in_tree -= names

    def bring_back(self, module: Key, besides: Iterable[str] = ()) -> None:
        """Load the in-tree modules that were removed for this Module and no other."""
        names = self.displaced.pop(module, set())
        self.displaced[module] = names.intersection(besides)
        self.in_tree |= names.difference(*self.displaced.values())

    def plugins(self) -> list[PodRun]:
        return [run for run in self.runs.values() if run.pod.role and run.running]

    def serves(self, drivers: frozenset[str]) -> bool:
        return drivers <= {run.driver for run in self.plugins() if run.ready}

    def holders(self, driver: str) -> list[PodRun]:
        """Return the Pods for which the driver has prepared a device in this boot."""
        return [
            run
            for run in self.runs.values()
            if driver in run.prepared_by and run.prepared_in_boot == self.boot_id
        ]

    def host_ports(self, besides: PodRun) -> set[int | str]:
        """Return the node's ports on which other Pods answer their probes."""
        return {
            port
            for run in self.runs.values()
            if run is not besides and run.pod.spec.host_network
            for container in run.main
            if container.running
            for port in container.spec.probe_ports
        }

    def boot(self, kernel: str) -> None:
        self.earlier_kernels.add(self.kernel)
        self.kernel = kernel
        self.boot_id = str(uuid.uuid4())
        self.loaded.clear()
        self.records.clear()
        self.in_tree.update(*self.displaced.values())
        self.displaced.clear()
        self.reboot_requested = False
        for run in self.runs.values():
            run.admitted = False
            for container in run.containers:
                if container.running:
                    container.end(Exit(255, reason="Unknown"))
        self.record("boot", None, kernel)
