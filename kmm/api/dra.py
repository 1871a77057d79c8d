"""The kinds of resource.k8s.io, in the shape that its three versions share."""

from collections.abc import Iterable

from informers.resource import Meta, Resource, Value
from kmm.api.core import Json

_GROUP = "resource.k8s.io"
_VERSIONS = ("v1", "v1beta2", "v1beta1")


class DeviceClassSpec(Value, frozen=True):
    selectors: tuple[Json, ...] = ()
    config: tuple[Json, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(Value, frozen=True):
    metadata: Meta
    spec: DeviceClassSpec = DeviceClassSpec()


class AllocatedDevice(Value, frozen=True):
    driver: str


class AllocatedDevices(Value, frozen=True):
    results: tuple[AllocatedDevice, ...] = ()


class FieldRequirement(Value, frozen=True):
    operator: str
    values: tuple[str, ...] = ()


class NodeSelectorTerm(Value, frozen=True):
    match_fields: tuple[FieldRequirement, ...] = ()


class NodeSelector(Value, frozen=True):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()


class Allocation(Value, frozen=True):
    devices: AllocatedDevices = AllocatedDevices()
    node_selector: NodeSelector = NodeSelector()


class Consumer(Value, frozen=True):
    name: str
    uid: str


class ClaimStatus(Value, frozen=True):
    allocation: Allocation = Allocation()
    reserved_for: tuple[Consumer, ...] = ()


class ResourceClaim(Value, frozen=True):
    metadata: Meta
    status: ClaimStatus = ClaimStatus()

    @property
    def drivers(self) -> set[str]:
        return {device.driver for device in self.status.allocation.devices.results}

    @property
    def nodes(self) -> list[str]:
        """The node that its devices are on; none for devices that many nodes can reach."""
        return [
            name
            for term in self.status.allocation.node_selector.node_selector_terms
            for requirement in term.match_fields
            if requirement.operator == "In"
            for name in requirement.values
        ]


class DeviceTaint(Value, frozen=True):
    key: str


class BasicDevice(Value, frozen=True):
    taints: tuple[DeviceTaint, ...] = ()


class Device(BasicDevice, frozen=True):
    basic: BasicDevice = BasicDevice()
    """Where v1beta1 keeps the taints."""


class Pool(Value, frozen=True):
    name: str
    generation: int = 0


class SliceSpec(Value, frozen=True):
    driver: str
    pool: Pool
    node_name: str = ""
    devices: tuple[Device, ...] | None = None
    """The API server writes null for a slice that has none."""


class ResourceSlice(Value, frozen=True):
    metadata: Meta
    spec: SliceSpec


def published(slices: Iterable[ResourceSlice]) -> list[Device]:
    """Return the devices of one driver's slices. Only a pool's newest generation counts."""
    specs = sorted((each.spec for each in slices), key=lambda spec: spec.pool.generation)
    newest = {spec.pool.name: spec.pool.generation for spec in specs}
    current = (spec for spec in specs if spec.pool.generation == newest[spec.pool.name])
    return [device for spec in current for device in spec.devices or ()]


DEVICE_CLASSES = Resource(_GROUP, _VERSIONS, "DeviceClass", "deviceclasses", DeviceClass)
RESOURCE_CLAIMS = Resource(_GROUP, _VERSIONS, "ResourceClaim", "resourceclaims", ResourceClaim)
RESOURCE_SLICES = Resource(_GROUP, _VERSIONS, "ResourceSlice", "resourceslices", ResourceSlice)
