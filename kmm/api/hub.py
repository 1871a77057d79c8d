"""ManagedClusterModule: a Module for many clusters. Each field's docstring is its description."""

from typing import Literal

import msgspec

from informers.resource import Meta, Partial, Resource, Value
from kmm.api.module import Condition, ModuleSpec


class Progressive(Value, frozen=True):
    max_concurrency: int | str = 1
    """How many clusters may be upgrading at once after the canary has passed: a number, or a
    percentage such as 10%."""
    max_failures: int | str = 0
    """How many clusters may fail without halting the rollout: a number, or a percentage."""
    min_success_time: str = "0"
    """How long a cluster must stay healthy before its turn ends, such as 30m."""
    progress_deadline: str = "None"
    """How long a cluster may take to become healthy before it counts as failed, such as 2h. None
    sets no limit."""


class RolloutStrategy(Value, frozen=True):
    type: Literal["All", "Progressive"] = "All"
    """All gives every cluster an edit at once. Progressive gives it to a canary cluster first, and
    halts when a cluster fails."""
    progressive: Progressive = Progressive()
    """The settings of Progressive."""


class FleetSpec(Value, frozen=True):
    spoke_namespace: str
    """The Module's namespace in each cluster. It must exist there."""
    selector: dict[str, str]
    """Labels that a ManagedCluster must have to get the Module."""
    module_spec: ModuleSpec
    """The Module's spec. Its images are found, built and signed on the hub."""
    rollout_strategy: RolloutStrategy = RolloutStrategy()
    """How an edit moves from cluster to cluster."""
    max_removals: int | str | None = None
    """How many clusters may lose the Module within ten minutes without an approval: a number, or a
    percentage. Defaults to 10%, and at least 3. With 100%, no removal is ever held."""


class FleetRollout(Value, frozen=True, omit_defaults=False):
    revision: str
    """The revision of the spec that is being rolled out."""
    proven_revision: str
    """What new clusters get until the canary has passed. Empty if nothing is proven yet."""
    canary_passed: bool
    """A cluster has proven the revision, so the rest may go several at a time."""
    halted: bool
    """More clusters have failed than maxFailures allows."""


class FleetStatus(Value, frozen=True):
    number_desired: int | None = None
    """Clusters that have a ManifestWork."""
    number_applied: int | None = None
    """Clusters whose ManifestWork has the condition Applied."""
    number_degraded: int | None = None
    """Clusters whose ManifestWork has the condition Degraded. A failing driver does not set it."""
    number_ready: int | None = None
    """Clusters that report their Module ready with the latest spec."""
    number_failed: int | None = None
    """Clusters that are failing, for any cause. The condition Degraded names them."""
    observed_generation: int = 0
    """The generation of the spec that the conditions describe."""
    conditions: tuple[Condition, ...] = ()
    """Whether the clusters are ready, on their way or failing, and why."""
    rollout: FleetRollout | None = None
    """The state of a Progressive rollout."""


class ManagedClusterModule(Value, frozen=True):
    metadata: Meta
    spec: FleetSpec
    status: FleetStatus = FleetStatus()
    unreadable: str = ""
    """Not stored: why the spec could not be decoded, in which case it is empty."""


class FleetSnapshot(Value, frozen=True):
    """The part of the spec that reaches the clusters, and so the part that is rolled out."""

    spoke_namespace: str
    module_spec: ModuleSpec


class FleetRevision(Value, frozen=True):
    """A ControllerRevision that keeps a spec for the clusters that still have it."""

    metadata: Meta
    data: FleetSnapshot
    revision: int = 0
    """0 until the spec is proven, and then higher than that of any spec proven before."""


class _Reported(Value, frozen=True):
    status: FleetStatus = FleetStatus()


def _salvage(raw: bytes | msgspec.Raw, error: str) -> ManagedClusterModule:
    metadata = msgspec.json.decode(raw, type=Partial).metadata
    status = msgspec.json.decode(raw, type=_Reported).status
    return ManagedClusterModule(
        metadata, FleetSpec("", {}, ModuleSpec({})), status, unreadable=error
    )


MANAGED_CLUSTER_MODULES = Resource(
    "hub.kmm.sigs.x-k8s.io",
    ("v1beta1",),
    "ManagedClusterModule",
    "managedclustermodules",
    ManagedClusterModule,
    _salvage,
)
FLEET_REVISIONS = Resource(
    "apps", ("v1",), "ControllerRevision", "controllerrevisions", FleetRevision
)
