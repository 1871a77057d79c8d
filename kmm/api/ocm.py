"""Open Cluster Management's kinds, cut down to what the hub and its spokes read."""

from typing import Any

import msgspec

from informers.resource import Meta, Partial, Resource, Value
from kmm.api.module import ModuleSpec

_CLUSTER_GROUP = "cluster.open-cluster-management.io"
AGENT_FINALIZER = f"{_CLUSTER_GROUP}/manifest-work-cleanup"


class OcmCondition(Value, frozen=True):
    type: str
    status: str
    message: str = ""
    observed_generation: int = 0


class Claim(Value, frozen=True):
    name: str = ""
    value: str = ""


class ClusterClaim(Value, frozen=True):
    """On a spoke: a fact about the cluster, which OCM's agent copies to the hub."""

    metadata: Meta
    spec: Claim = Claim()


class ClusterStatus(Value, frozen=True):
    cluster_claims: tuple[Claim, ...] = ()
    conditions: tuple[OcmCondition, ...] = ()


class ManagedCluster(Value, frozen=True):
    metadata: Meta
    status: ClusterStatus = ClusterStatus()

    @property
    def reachable(self) -> bool:
        """OCM sets the condition to Unknown once the cluster's agent has been silent for long."""
        return not any(
            each.type == "ManagedClusterConditionAvailable" and each.status != "True"
            for each in self.status.conditions
        )

    def claim(self, name: str) -> str:
        return next((each.value for each in self.status.cluster_claims if each.name == name), "")


class ModuleManifest(Value, frozen=True, omit_defaults=False):
    api_version: str
    kind: str
    metadata: Meta
    spec: ModuleSpec


class Workload(Value, frozen=True):
    manifests: tuple[ModuleManifest, ...] = ()


class JsonPath(Value, frozen=True):
    name: str
    path: str


class FeedbackRule(Value, frozen=True):
    type: str
    json_paths: tuple[JsonPath, ...] = ()


class ManifestConfig(Value, frozen=True):
    resource_identifier: dict[str, str]
    feedback_rules: tuple[FeedbackRule, ...] = ()


class DeleteOption(Value, frozen=True):
    propagation_policy: str = ""


OWN = DeleteOption("Foreground")
"""The objects go with their ManifestWork, once the agent has applied this. It is OCM's default."""
ORPHAN = DeleteOption("Orphan")


class WorkSpec(Value, frozen=True):
    workload: Workload = Workload()
    manifest_configs: tuple[ManifestConfig, ...] = ()
    delete_option: DeleteOption | None = None


class FieldValue(Value, frozen=True):
    integer: int | None = None
    string: str | None = None
    boolean: bool | None = None


class FeedbackValue(Value, frozen=True):
    name: str
    field_value: FieldValue

    @property
    def value(self) -> Any:
        held = self.field_value
        return next((v for v in (held.integer, held.string, held.boolean) if v is not None), None)


class StatusFeedback(Value, frozen=True):
    values: tuple[FeedbackValue, ...] = ()


class ManifestStatus(Value, frozen=True):
    conditions: tuple[OcmCondition, ...] = ()
    status_feedback: StatusFeedback = StatusFeedback()


class ResourceStatus(Value, frozen=True):
    manifests: tuple[ManifestStatus, ...] = ()


class WorkStatus(Value, frozen=True):
    conditions: tuple[OcmCondition, ...] = ()
    resource_status: ResourceStatus = ResourceStatus()


class ManifestWork(Value, frozen=True):
    """On the hub, in a cluster's namespace: objects that OCM's agent keeps in that cluster."""

    metadata: Meta
    spec: WorkSpec = WorkSpec()
    status: WorkStatus = WorkStatus()

    @property
    def module(self) -> ModuleManifest | None:
        return next(iter(self.spec.workload.manifests), None)

    @property
    def applied(self) -> OcmCondition | None:
        """The condition Applied, if the agent has tried to apply the present spec."""
        current = ("Applied", self.metadata.generation)
        return next(
            (c for c in self.status.conditions if (c.type, c.observed_generation) == current), None
        )

    def has(self, condition: str) -> bool:
        return any((c.type, c.status) == (condition, "True") for c in self.status.conditions)


def _without_content(raw: bytes | msgspec.Raw, _error: str) -> ManifestWork:
    """Somebody has put other things into the ManifestWork, so the hub must write it anew."""
    return ManifestWork(msgspec.json.decode(raw, type=Partial).metadata)


CLUSTER_CLAIMS = Resource(
    _CLUSTER_GROUP, ("v1alpha1",), "ClusterClaim", "clusterclaims", ClusterClaim, optional=True
)
MANAGED_CLUSTERS = Resource(
    _CLUSTER_GROUP, ("v1",), "ManagedCluster", "managedclusters", ManagedCluster, optional=True
)
MANIFEST_WORKS = Resource(
    "work.open-cluster-management.io",
    ("v1",),
    "ManifestWork",
    "manifestworks",
    ManifestWork,
    _without_content,
    optional=True,
)
