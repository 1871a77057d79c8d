"""What a node's plugins offer: ResourceSlices, and extended resources in the Node's status."""

import time
from contextlib import suppress
from dataclasses import dataclass

from informers.client import Client, NotServedError
from kmm.api.core import NODES, Node
from kmm.api.dra import RESOURCE_SLICES, ResourceSlice
from kmm.sandbox.nodes.faults import Faults
from kmm.sandbox.nodes.machine import Machine
from kmm.sandbox.nodes.podrun import digest

DEVICES_PER_NODE = 2
WIPE_SECONDS = 30.0
"""How long a kubelet leaves a stopped driver's ResourceSlices, in case the driver comes back."""


@dataclass
class _Published:
    slice: ResourceSlice
    boot_id: str
    wipe_at: float | None = None


class DevicePublisher:
    def __init__(self, client: Client, faults: Faults, machine: Machine, node: Node) -> None:
        self._client = client
        self._faults = faults
        self._machine = machine
        self._node = node
        self._slices: dict[str, _Published] = {}
        self._deleted_uids: set[str] = set()
        self._resources: dict[str, int] = {}
        self._generation = 0

    def on_slice_deleted(self, uid: str) -> None:
        self._deleted_uids.add(uid)

    def seconds_to_next_wipe(self) -> float | None:
        times = [each.wipe_at for each in self._slices.values() if each.wipe_at is not None]
        return min(times) - time.monotonic() if times else None

    def publish(self) -> None:
        machine = self._machine
        registered: set[str] = set()
        devices: dict[str, int] = {}
        resources = dict.fromkeys(self._resources, 0)
        for run in machine.plugins():
            images = run.pod.image, machine.loaded.get(run.pod.module, "")
            run.healthy = not self._faults.find("unready", machine.name, *images)
            if not run.healthy:
                continue
            registered.add(run.driver)
            if not self._faults.find("hang", machine.name, *images):
                fault = self._faults.find("devices", machine.name, *images)
                count = int(fault.number) if fault else DEVICES_PER_NODE
                devices |= {run.driver: count} if run.driver else {}
                resources |= dict.fromkeys(run.resources, count)
        with suppress(NotServedError):
            self._drop_slices(registered)
            for driver, count in devices.items():
                published = self._slices.get(driver)
                if not published or len(published.slice.spec.devices or ()) != count:
                    self._write_slice(driver, count)
        if resources != self._resources:
            amounts = {name: str(count) for name, count in resources.items()}
            status = {"status": {"capacity": amounts, "allocatable": amounts}}
            self._client.patch(NODES, self._node, status, status=True, if_unchanged=False)
            self._resources = resources

    def _drop_slices(self, registered: set[str]) -> None:
        """Forget the slices that others deleted, and wipe those that a kubelet would."""
        now = time.monotonic()
        for driver, published in list(self._slices.items()):
            if driver in registered:
                published.wipe_at = None
            elif published.wipe_at is None:
                published.wipe_at = now + WIPE_SECONDS
            expired = published.wipe_at is not None and published.wipe_at <= now
            if published.slice.metadata.uid in self._deleted_uids:
                del self._slices[driver]
            elif expired or published.boot_id != self._machine.boot_id:
                self._client.delete(RESOURCE_SLICES, published.slice)
                del self._slices[driver]

    def _write_slice(self, driver: str, count: int) -> None:
        node = self._machine.name
        version = self._client.version(RESOURCE_SLICES, rediscover=True)
        name = f"{node[:40].rstrip('.-')}-{digest(f'{self._node.metadata.uid}/{driver}')[:10]}"
        self._generation += 1
        shape: dict[str, object] = {"basic": {}} if version == "v1beta1" else {}
        body = {
            "apiVersion": RESOURCE_SLICES.api_version(version),
            "kind": RESOURCE_SLICES.kind,
            "metadata": {"name": name, "ownerReferences": [NODES.as_owner(self._node)]},
            "spec": {
                "driver": driver,
                "nodeName": node,
                "pool": {"name": node, "generation": self._generation, "resourceSliceCount": 1},
                "devices": [{"name": f"device-{index}", **shape} for index in range(count)],
            },
        }
        response = self._client.transport.request(
            "PATCH",
            self._client.path(RESOURCE_SLICES, name=name),
            query={"fieldManager": "kubelet", "force": "true"},
            body=body,
            content_type="application/apply-patch+yaml",
        )
        written = RESOURCE_SLICES.decode(response.data)
        self._slices[driver] = _Published(written, self._machine.boot_id)
