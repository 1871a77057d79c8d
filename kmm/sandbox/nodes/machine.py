"""The model of one node: its kernel, its images and its containers. No I/O."""

import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from informers.resource import Key
from kmm.api.nmc import Entry
from kmm.api.worker_report import WorkerReport
from kmm.sandbox.nodes.podrun import Exit, PodRun

Pressure = Literal["DiskPressure", "PIDPressure"]


@dataclass(frozen=True)
class Happening:
    node: str
    what: str
    """pull, load, unload, load-failed, unload-failed, plugin-start, plugin-stop, holder-start,
    holder-stop, unprepare, check, check-failed, refuse, oops, take-over, push or boot."""
    subject: Key | None = None
    """The Module, or for a claim holder the Pod."""
    detail: str = ""
    """The image; for a boot the kernel, and for refuse and oops the cause."""
    time: float = field(default_factory=time.monotonic, repr=False)


class Machine:
    def __init__(self, name: str, kernel: str) -> None:
        self.name = name
        self.kernel = kernel
        self.next_kernel = ""
        """What its next boot runs, if not the same."""
        self.installed_kernels: set[str] = set()
        """Those that its package manager has installed, besides the one that it runs."""
        self.kernel_reports = 0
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
        self.resources: dict[Key, tuple[str, ...]] = {}
        """By Module: the extended resources of the device plugin that last ran for it."""
        self.kernel_log: dict[Key, WorkerReport] = {}
        """By Module: the oops and the warning since its latest load began."""
        self.pulled: set[str] = set()
        self.image_ids: dict[str, str] = {}
        """By image: the build that its latest pull got."""
        self.pressure: set[Pressure] = set()
        self.reboot_requested = False
        self.runs: dict[str, PodRun] = {}
        """By the Pod's UID."""
        self.history: list[Happening] = []

    def record(self, what: str, subject: Key | None, detail: str = "") -> None:
        self.history.append(Happening(self.name, what, subject, detail))

    def oops(self, module: Key, message: str) -> None:
        before = self.kernel_log.get(module, WorkerReport())
        self.kernel_log[module] = WorkerReport(warning=before.warning, oops=message)
        self.record("oops", module, message)

    def has_oopsed(self, module: Key) -> bool:
        return module in self.kernel_log and bool(self.kernel_log[module].oops)

    def is_in_use(self, module: Key) -> bool:
        """Whether a running Pod has one of the Module's devices open."""
        resources = self.resources.get(module, ())
        return any(run.running for run in self.holders(self.drivers.get(module, ""))) or any(
            container.running and not container.spec.resources.limits.keys().isdisjoint(resources)
            for run in self.runs.values()
            for container in run.main
        )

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

    def boot(self, kernel: str = "") -> None:
        self.earlier_kernels.add(self.kernel)
        self.kernel = kernel or self.next_kernel or self.kernel
        self.boot_id = str(uuid.uuid4())
        self.loaded.clear()
        self.records.clear()
        self.kernel_log.clear()
        self.in_tree.update(*self.displaced.values())
        self.displaced.clear()
        self.reboot_requested = False
        for run in self.runs.values():
            run.admitted = False
            for container in run.containers:
                if container.running:
                    container.end(Exit(255, reason="Unknown"))
        self.record("boot", None, self.kernel)
