"""One simulated node: its Node object, and what can be done to the machine."""

import threading
from collections.abc import Callable, Mapping

from informers.resource import Key
from kmm.api.core import NODES, Json, Node
from kmm.sandbox.binaries import KUBERNETES_VERSION
from kmm.sandbox.nodes.kubelet import Kubelet
from kmm.sandbox.nodes.machine import Machine, Pressure
from kmm.sandbox.nodes.objects import PODS
from kmm.sandbox.nodes.podrun import digest, timestamp
from kmm.sandbox.nodes.programs import Programs
from kmm.sandbox.processes import wait_for

_RESOURCES = {"cpu": "64", "memory": "256Gi", "ephemeral-storage": "1Ti", "pods": "250"}
_PRESSURE_REASONS = {
    "DiskPressure": "KubeletHasDiskPressure",
    "PIDPressure": "KubeletHasInsufficientPID",
}
_HEALTH_TAINTS = {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}


class SimulatedNode(Machine):
    """Registers itself. It has no address, so the API server never dials it."""

    def __init__(
        self,
        programs: Programs,
        wake: Callable[[str], None],
        name: str,
        kernel: str,
        labels: Mapping[str, str],
        spec: Json,
        images: int,
        arch: str,
    ) -> None:
        super().__init__(name, kernel)
        self.is_up = True
        self.lock = threading.RLock()
        """Held while the kubelet works, so that nothing happens to the machine in mid-step."""
        self._programs = programs
        self._client = programs.client
        self._arch = arch
        self._wake = wake
        self._since = timestamp()
        standard = {
            "kubernetes.io/hostname": name[:63].rstrip(".-"),
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": arch,
        }
        self._registration: Json = {
            "metadata": {"name": name, "labels": {**standard, **labels}},
            "spec": spec,
            "status": {"capacity": _RESOURCES, "images": [_image(n) for n in range(images)]},
        }
        self._register()

    def __repr__(self) -> str:
        return self.name

    def read(self) -> Node | None:
        return self._client.get(NODES, Key("", self.name))

    def heartbeat(self) -> None:
        self._client.patch(
            NODES, self._registered, {"status": self._status()}, status=True, if_unchanged=False
        )

    def down(self) -> None:
        """Lose touch with the cluster. Its containers and its kernel stay as they are."""
        self.set_reachable(False)
        self.wait_for_taints()

    def up(self) -> None:
        self.set_reachable(True)
        self.wait_for_taints()

    def set_reachable(self, reachable: bool) -> None:
        """As `up` or `down`, without waiting for the node controller."""
        with self.lock:
            self._announce(up=reachable)
            if not reachable:
                self.kubelet.report_unreachable()

    def reboot(self, kernel: str = "") -> None:
        """Come up with a new boot ID and nothing loaded, also after `down`."""
        with self.lock:
            self._come_back(kernel)
        self.wait_for_taints()

    def delete(self) -> None:
        """Leave the cluster, and delete its Pods as the Pod collector would a minute later."""
        with self.lock:
            self.is_up = False
            self._client.delete(NODES, self._registered)
        for pod in self._client.list(PODS, fields=f"spec.nodeName={self.name}"):
            self._client.delete(PODS, pod, force=True)

    def rejoin(self) -> None:
        """After `delete`, register again with the first labels, in the same boot."""
        with self.lock:
            self.is_up = True
            self._since = timestamp()
            self._register()
        self._wake(self.name)
        self.wait_for_taints()

    def set_pressure(self, condition: Pressure, present: bool) -> None:
        """Under pressure, the kubelet rejects every new Pod that is not critical."""
        with self.lock:
            self.pressure = self.pressure | {condition} if present else self.pressure - {condition}
            self.heartbeat()

    def install_kernel(self, kernel: str) -> None:
        """Install the kernel that the next boot runs, in place of the last one. "" removes that."""
        with self.lock:
            self.installed_kernels.discard(self.next_kernel)
            self.installed_kernels |= {self.kernel, kernel} - {""}
            self.next_kernel = kernel
        self._wake(self.name)

    def prune_image(self, image: str) -> None:
        """Remove an image, as the kubelet's garbage collection does."""
        with self.lock:
            self.pulled.discard(image)

    def follow_reboot_request(self) -> None:
        """Reboot because a worker or the user has asked for it. The caller holds the lock."""
        if not self._programs.faults.find("no-return", self.name, ""):
            self._come_back()
        elif self.is_up:
            self.set_reachable(False)

    def wait_for_taints(self) -> None:
        """Wait until the real node controller has tainted or untainted the node."""

        def followed() -> bool:
            node = self.read()
            return not node or self.is_up != any(t.key in _HEALTH_TAINTS for t in node.spec.taints)

        wait_for(f"the taints of {self.name} to follow its health", followed)

    def _come_back(self, kernel: str = "") -> None:
        self.boot(kernel)
        self._programs.faults.treat(self.name, "Reboot")
        self._announce(up=True)

    def _register(self) -> None:
        body = self._registration | {"status": self._registration["status"] | self._status()}
        self._registered = self._client.create(NODES, body)
        self.kubelet = Kubelet(self._programs, self, self._registered)

    def _announce(self, *, up: bool) -> None:
        self.is_up = up
        self._since = timestamp()
        self.heartbeat()
        self._wake(self.name)

    def _status(self) -> Json:
        times = {"lastHeartbeatTime": timestamp(), "lastTransitionTime": self._since}
        healthy = {
            "MemoryPressure": ("False", "KubeletHasSufficientMemory"),
            "DiskPressure": ("False", "KubeletHasNoDiskPressure"),
            "PIDPressure": ("False", "KubeletHasSufficientPID"),
            "Ready": ("True", "KubeletReady"),
        }
        for condition in self.pressure:
            healthy[condition] = ("True", _PRESSURE_REASONS[condition])
        lost = dict.fromkeys(healthy, ("Unknown", "NodeStatusUnknown"))
        return {
            "conditions": [
                {"type": kind, "status": status, "reason": reason, **times}
                for kind, (status, reason) in (healthy if self.is_up else lost).items()
            ],
            "nodeInfo": {
                "bootID": self.boot_id,
                "kernelVersion": self.kernel,
                "kubeletVersion": f"v{KUBERNETES_VERSION}",
                "containerRuntimeVersion": "simulated://0",
                "operatingSystem": "linux",
                "architecture": self._arch,
            },
        }


def _image(index: int) -> Json:
    name = f"registry.example.com/platform/workload-{index}"
    return {"names": [f"{name}@sha256:{digest(name)}", f"{name}:v1.{index}.0"], "sizeBytes": 10**8}
