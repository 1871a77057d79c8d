"""What a node's plugins offer: ResourceSlices, and extended resources in the Node's status."""

from contextlib import suppress

from informers.client import Client, NotServedError
from informers.transport import ApiError
from kmm.api.core import NODES, Node
from kmm.api.dra import RESOURCE_SLICES
from kmm.sandbox.nodes.faults import Faults
from kmm.sandbox.nodes.machine import Machine
from kmm.sandbox.nodes.podrun import digest

DEVICES_PER_NODE = 2


class DevicePublisher:
    def __init__(self, client: Client, faults: Faults, machine: Machine, node: Node) -> None:
        self._client = client
        self._faults = faults
        self._machine = machine
        self._node = node
        self._slices: dict[str, int] = {}
        self._resources: dict[str, int] = {}
        self._generation = 0

    def publish(self) -> None:
        machine = self._machine
        slices: dict[str, int] = {}
        resources = dict.fromkeys(self._resources, 0)
        for run in machine.plugins():
            images = run.pod.image, machine.loaded.get(run.pod.module, "")
            run.healthy = not self._faults.find("unready", machine.name, *images)
            fault = self._faults.find("devices", machine.name, *images)
            count = int(fault.number) if fault else DEVICES_PER_NODE
            if run.healthy:
                slices |= {run.driver: count} if run.driver else {}
                resources |= dict.fromkeys(run.resources, count)
        for driver in slices.keys() | self._slices.keys():
            if slices.get(driver) != self._slices.get(driver):
                with suppress(NotServedError):
                    self._write_slice(driver, slices.get(driver))
        if resources != self._resources:
            amounts = {name: str(count) for name, count in resources.items()}
            status = {"status": {"capacity": amounts, "allocatable": amounts}}
            self._client.patch(NODES, self._node, status, status=True, if_unchanged=False)
            self._resources = resources

    def _write_slice(self, driver: str, count: int | None) -> None:
        node = self._machine.name
        version = self._client.version(RESOURCE_SLICES, rediscover=True)
        name = f"{node[:40].rstrip('.-')}-{digest(f'{node}/{driver}')[:10]}"
        path = self._client.path(RESOURCE_SLICES, name=name)
        if count is None:
            try:
                self._client.transport.request("DELETE", path)
            except ApiError as error:
                if error.code != 404:
                    raise
            del self._slices[driver]
            return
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
        self._client.transport.request(
            "PATCH",
            path,
            query={"fieldManager": "kubelet", "force": "true"},
            body=body,
            content_type="application/apply-patch+yaml",
        )
        self._slices[driver] = count
