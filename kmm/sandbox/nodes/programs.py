"""What each container would do if it ran."""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from informers.client import Client
from kmm import labels
from kmm.api.module import MODULES
from kmm.sandbox.nodes import checker, invariants
from kmm.sandbox.nodes.faults import Faults
from kmm.sandbox.nodes.kernel_watcher import watch_kernels
from kmm.sandbox.nodes.machine import Machine
from kmm.sandbox.nodes.objects import Container, Pod
from kmm.sandbox.nodes.podrun import RUNNING, ContainerRun, Exit, Outcome, PodRun
from kmm.sandbox.nodes.worker import SimulatedWorker

DEVICE_RESOURCE = "example.com/device"

Hook = Callable[[Pod, Container], Outcome | None]
"""Decides a container's outcome, or leaves it to the next. Asked again while it says RUNNING."""


@dataclass
class Programs:
    client: Client
    faults: Faults
    hooks: list[Hook] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)

    def accuse(self, machine: Machine, findings: Iterable[str]) -> None:
        self.violations.extend([f"on {machine.name}, invariant {found}" for found in findings])

    def outcome(self, machine: Machine, run: PodRun, container: ContainerRun) -> Outcome:
        pod = run.pod
        for hook in self.hooks[::-1]:
            if outcome := hook(pod, container.spec):
                return outcome
        if error := self._start_error(machine, run, container):
            return error
        if labels.KERNEL_WATCHER in pod.metadata.labels:
            return watch_kernels(machine, run, container)
        if container in run.init:
            return Exit()
        if labels.HEALTH_CHECK in pod.metadata.labels:
            return self._check_health(machine, pod)
        if pod.action in ("Load", "Unload", "Reboot"):
            worker = SimulatedWorker(self.client, self.faults, machine, pod, self.accuse)
            return worker.run(container.last_exit)
        if checker.only_looks(pod, container.spec):
            return checker.look(self.faults, machine, pod, container.spec)
        if pod.role:
            if self.faults.find(
                "crash", machine.name, pod.image, machine.loaded.get(pod.module, "")
            ):
                return Exit(2, "panic: the device does not answer")
            return RUNNING if container.running else self._start_plugin(machine, run)
        if "--digest-file" in container.spec.args:
            return self._ask_registry(container.spec)
        if pod.module.name or labels.IMAGE_OWNER in pod.metadata.labels:
            for image in _destinations(container.spec):
                self.faults.push(image)
                machine.record("push", pod.module, image)
            return Exit()
        return RUNNING

    def _ask_registry(self, builder: Container) -> Exit:
        (image,) = (arg.removeprefix("IMAGE=") for arg in builder.args if arg.startswith("IMAGE="))
        if self.faults.lacks(image):
            return Exit(1, f"error building image: {image}: MANIFEST_UNKNOWN: manifest unknown")
        return Exit(0, f"sha256:{hashlib.sha256(image.encode()).hexdigest()}")

    def _start_error(self, machine: Machine, run: PodRun, container: ContainerRun) -> Exit | None:
        spec = container.spec
        if container.running:
            return None
        if spec.command[:1] == ("/bin/sh",) and self.faults.find("no-shell", "", spec.image):
            message = 'exec: "/bin/sh": stat /bin/sh: no such file or directory'
            return Exit(128, f"failed to create containerd task: {message}", "StartError")
        if run.pod.spec.host_network:
            for port in spec.probe_ports & machine.host_ports(besides=run):
                return Exit(1, f"listen tcp :{port}: bind: address already in use")
        return None

    def _check_health(self, machine: Machine, pod: Pod) -> Exit:
        driver = machine.loaded.get(pod.module, "")
        fault = self.faults.find("check", machine.name, pod.image, driver)
        machine.record("check-failed" if fault else "check", pod.module, pod.image)
        return Exit(1, fault.message) if fault else Exit()

    def _start_plugin(self, machine: Machine, run: PodRun) -> Outcome:
        pod = run.pod
        if labels.ready(*pod.module) in pod.spec.node_selector and pod.module not in machine.loaded:
            return Exit(1, "the kernel module is not loaded")
        if pod.role == "dra":
            run.driver = pod.metadata.annotations.get(labels.DRA_DRIVER) or self._driver(pod)
            machine.drivers[pod.module] = run.driver
        else:
            module = self.client.get(MODULES, pod.module)
            named = module.spec.upgrade_policy.resource_names if module else ()
            run.resources = machine.resources[pod.module] = named or (DEVICE_RESOURCE,)
        self.accuse(machine, invariants.before_plugin_start(machine, pod))
        machine.record("plugin-start", pod.module, pod.image)
        return RUNNING

    def _driver(self, pod: Pod) -> str:
        module = self.client.get(MODULES, pod.module)
        return module.spec.dra.driver_name if module and module.spec.dra else ""


def _destinations(container: Container) -> list[str]:
    words = [part for word in container.command + container.args for part in word.split("=", 1)]
    return [value for flag, value in itertools.pairwise(words) if flag == "--destination"]
