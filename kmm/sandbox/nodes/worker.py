"""What kmm.worker would do to a simulated node's kernel. `make test-kernel` shows the real one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import msgspec.yaml
from msgspec.structs import replace

from informers.client import Client
from informers.resource import Key
from kmm import labels
from kmm.api.firmware_folders import firmware_folders
from kmm.api.nmc import Entry, ModuleConfig
from kmm.api.worker_report import WorkerReport
from kmm.sandbox.nodes import checker, invariants
from kmm.sandbox.nodes.faults import Faults
from kmm.sandbox.nodes.machine import Machine
from kmm.sandbox.nodes.objects import Pod
from kmm.sandbox.nodes.podrun import RUNNING, Exit, Outcome
from kmm.worker.hand_over import may_take_over

_KILLED = Exit(137, reason="OOMKilled")


@dataclass(frozen=True)
class SimulatedWorker:
    client: Client
    faults: Faults
    machine: Machine
    pod: Pod
    accuse: Callable[[Machine, Iterable[str]], None]

    def run(self, last_exit: Exit | None) -> Outcome:
        machine, pod = self.machine, self.pod
        env = {variable.name: variable.value for variable in pod.spec.containers[0].env}
        rebooted = env.get("KMM_BOOT_ID", "") not in ("", machine.boot_id)
        if pod.action == "Reboot":
            machine.reboot_requested |= not rebooted
            return Exit() if rebooted else RUNNING
        text = pod.metadata.annotations[labels.WORKER_CONFIG]
        config = msgspec.yaml.decode(text, type=ModuleConfig)
        kernel = config.kernel_version
        if rebooted:
            result = Exit(1, "the node has rebooted since this worker was made")
        elif kernel.removesuffix("+") != machine.kernel.removesuffix("+"):
            result = Exit(1, f"the image is for kernel {kernel}, not for {machine.kernel}")
        elif pod.action == "Load":
            result = self._load(config)
        elif machine.has_oopsed(pod.module):
            return RUNNING
        else:
            result = self._unload(config, last_exit)
        if pod.action == "Load" and result.code and pod.module not in machine.loaded:
            machine.bring_back(pod.module)
        if result.code and result != last_exit:
            machine.record(f"{pod.action.lower()}-failed", pod.module, config.container_image)
        return result

    def _entry(self) -> Entry | None:
        """Return None for a worker that keeps no record: the Go operator's, or an old image."""
        text = self.pod.metadata.annotations.get(labels.WORKER_ENTRY)
        if not text or self.faults.find("old-worker", self.machine.name, ""):
            return None
        return msgspec.json.decode(text, type=Entry)

    def _firmware_folder(self) -> str:
        arguments = self.pod.spec.containers[0].args
        return arguments[-1] if "--firmware-path" in arguments else ""

    def _take_over(self, entry: Entry) -> None:
        machine, module = self.machine, entry.key
        offers = (key for key, loaded in machine.records.items() if may_take_over(entry, loaded))
        if module in machine.records or not (giver := next(offers, None)):
            return
        machine.records[giver] = replace(entry, takes_over="")
        by_module: list[dict[Key, Any]] = [
            machine.records,
            machine.loaded,
            machine.displaced,
            machine.firmware_folders,
            machine.kernel_log,
        ]
        for each in by_module:
            if giver in each:
                each[module] = each.pop(giver)
        machine.unloaded_at[giver] = int(self.pod.metadata.resource_version)
        machine.record("take-over", module, entry.config.container_image)

    def _load(self, config: ModuleConfig) -> Exit:
        machine, module, image = self.machine, self.pod.module, config.container_image
        entry = self._entry()
        if entry:
            self._take_over(entry)
            entry = replace(entry, takes_over="")
        killed = self.faults.find("kill-loader", machine.name, image)
        if entry and (earlier := machine.records.get(module)) and module in machine.loaded:
            folder = machine.firmware_folders.get(module, "")
            report = WorkerReport(True, None if earlier == entry else earlier, "", folder)
            if report.earlier:
                machine.reported_earlier.add(module)
            return _KILLED if killed else Exit(0, report.encode().decode())
        name = config.modprobe.module_name
        if machine.has_oopsed(module):
            quote = machine.kernel_log[module].oops
            return Exit(
                1, f"the driver has oopsed, so the node needs a reboot; the kernel says: {quote}"
            )
        if findings := [*checker.load_obstacles(self.faults, machine, config)]:
            return Exit(1, "; ".join(each.message for each in findings))
        machine.kernel_log.pop(module, None)
        if fault := self.faults.find("oops-in-init", machine.name, image):
            machine.oops(module, fault.message)
            return self._load(config)
        if fault := self.faults.find("load", machine.name, image, loaded=machine.loaded.values()):
            return Exit(1, fault.message)
        machine.displace(module, set(config.in_tree))
        if entry and name in machine.in_tree:
            return Exit(1, checker.in_tree_namesake(name))
        if entry and machine.loaded.get(module, image) != image:
            return Exit(1, f"another build of {name} is loaded; unload it or reboot the node")
        self.accuse(machine, invariants.before_load(machine, module, image))
        # Like modprobe, succeed without a change if the module is there already.
        if module not in machine.loaded:
            machine.loaded[module] = image
            machine.record("load", module, image)
            checker.follow_drivers(self.faults, machine)
        machine.bring_back(module, besides=[*config.in_tree, name])
        if folder := self._firmware_folder():
            machine.firmware_folders[module] = folder
        if entry is None:
            return _KILLED if killed else Exit()
        machine.records[module] = entry
        warning = self.faults.find("warning", machine.name, image)
        report = WorkerReport(True, None, warning.message if warning else "", folder)
        return _KILLED if killed else Exit(0, report.encode().decode())

    def _unload(self, config: ModuleConfig, last_exit: Exit | None) -> Exit:
        image = config.container_image
        machine, module, entry = self.machine, self.pod.module, self._entry()
        if entry and entry.unload_from == "RecordIfAny" and module not in machine.records:
            if not entry.upgrading:
                machine.bring_back(module)
            return Exit()
        fault = self.faults.find("unload", machine.name, image)
        result = Exit(int(fault.number), fault.message) if fault else Exit()
        if result.code != 1 and module in machine.loaded:
            held = self.faults.find("held", machine.name, machine.loaded[module])
            is_busy = bool(held) or machine.is_in_use(module)
            busy = Exit(1, f"modprobe: FATAL: Module {config.modprobe.module_name} is in use.")
            if not (is_busy and last_exit == busy):
                self.accuse(machine, invariants.before_unload(self.client, machine, self.pod))
            if is_busy:
                return busy
            self.faults.treat(machine.name, "Reload")
            machine.unloaded_at[module] = int(self.pod.metadata.resource_version)
            machine.records.pop(module, None)
            machine.record("unload", module, machine.loaded.pop(module))
            if machine.firmware_folders.get(module) in firmware_folders(self._firmware_folder()):
                del machine.firmware_folders[module]
        if entry and not entry.upgrading and not result.code:
            machine.bring_back(module)
        if entry and not fault and (warning := self.faults.find("warning", machine.name, image)):
            return Exit(0, WorkerReport(warning=warning.message).encode().decode())
        return result
