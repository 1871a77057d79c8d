"""What the workers that only look would report: the check, and the reader of the kernel's log."""

from collections.abc import Iterator

import msgspec

from kmm import labels
from kmm.api.nmc import Entry, ModuleConfig
from kmm.api.worker_report import Fault, Finding, WorkerReport
from kmm.sandbox.nodes.faults import Faults, Kind
from kmm.sandbox.nodes.machine import Machine
from kmm.sandbox.nodes.objects import Container, Pod
from kmm.sandbox.nodes.podrun import Exit

_OBSTACLES: dict[Kind, Fault] = {
    "bad-image": Fault.IMAGE,
    "unsigned": Fault.IMAGE,
    "unfit-node": Fault.NODE,
}


def only_looks(pod: Pod, container: Container) -> bool:
    return pod.action in ("Pull", "CheckKernel", "ReadLog") and container.args[:1] == ("kmod",)


def look(faults: Faults, machine: Machine, pod: Pod, container: Container) -> Exit:
    if faults.find("old-worker", machine.name, ""):
        return Exit(2, f"argument action: invalid choice: '{container.args[1]}'")
    entry = msgspec.json.decode(pod.metadata.annotations[labels.WORKER_ENTRY], type=Entry)
    image = entry.config.container_image
    if pod.action == "CheckKernel":
        bad = faults.find("bad-image", machine.name, image)
        report = WorkerReport(findings=(Finding(Fault.IMAGE, bad.message),) if bad else ())
    elif entry.boot_id != machine.boot_id:
        report = WorkerReport()
    elif pod.action == "ReadLog":
        report = machine.kernel_log.get(pod.module, WorkerReport())
    else:
        findings = [*load_obstacles(faults, machine, entry.config)]
        if "--after-reboot" not in container.args:
            findings += _unload_obstacles(faults, machine, entry)
        report = WorkerReport(findings=tuple(findings))
    if report.findings:
        machine.record("refuse", pod.module, report.findings[0].message)
    return Exit(0, report.encode().decode())


def load_obstacles(faults: Faults, machine: Machine, config: ModuleConfig) -> Iterator[Finding]:
    """What the check finds beforehand, and on which a loader fails."""
    for kind, whose in _OBSTACLES.items():
        if fault := faults.find(kind, machine.name, config.container_image):
            yield Finding(whose, fault.message)


def _unload_obstacles(faults: Faults, machine: Machine, entry: Entry) -> Iterator[Finding]:
    name = entry.config.modprobe.module_name
    if name in machine.in_tree and name not in entry.config.in_tree:
        yield Finding(Fault.NODE, in_tree_namesake(name))
    loaded = machine.loaded.get(entry.key)
    if loaded and (fault := faults.find("held", machine.name, loaded)):
        yield Finding(Fault.NODE, f"cannot unload the driver: {name} is held by {fault.message}")


def in_tree_namesake(name: str) -> str:
    return f"another build of {name} is loaded; list {name} in inTreeModulesToRemove"


def follow_drivers(faults: Faults, machine: Machine) -> None:
    """Let the loaded drivers oops and warn. What the kernel has logged outlasts the fault."""
    for module, image in machine.loaded.items():
        before = machine.kernel_log.get(module, WorkerReport())
        warning = faults.find("kernel-warning", machine.name, image)
        if warning and not before.warning:
            machine.kernel_log[module] = WorkerReport(warning=warning.message, oops=before.oops)
        if (oops := faults.find("oops", machine.name, image)) and not before.oops:
            machine.oops(module, oops.message)
