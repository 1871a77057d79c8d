"""The hub's caches. All but OCM's kinds and the nodes are read in the hub's own namespace only."""

from collections.abc import Collection
from datetime import UTC, datetime

from controllers.hub.failures import WriteFailures
from informers.cache import Cache
from informers.resource import Key, Object
from kmm import labels
from kmm.api.core import NODES
from kmm.api.hub import FLEET_REVISIONS, MANAGED_CLUSTER_MODULES, ManagedClusterModule
from kmm.api.images import MICS
from kmm.api.ocm import MANAGED_CLUSTERS, MANIFEST_WORKS, ManagedCluster
from kmm.rules import names
from kmm.rules.hub import image_configs
from kmm.rules.hub.plan import FleetView, works_by_cluster
from kmm.rules.images.kernels import architecture_of


def fleet_of(obj: Object) -> list[Key]:
    """The Go hub's ModuleImagesConfigs have an owner, but no label."""
    owner = obj.metadata.controller
    if owner and owner.kind == MANAGED_CLUSTER_MODULES.kind:
        return [Key("", owner.name)]
    name = obj.metadata.labels.get(labels.MANAGED_CLUSTER_MODULE)
    return [Key("", name)] if name else []


class HubCaches:
    def __init__(self, cache: Cache, namespace: str) -> None:
        self.namespace = namespace
        self.failures = WriteFailures()
        ours, shared = labels.MANAGED_CLUSTER_MODULE, labels.MODULE_NAME
        self.fleets = cache.watch(MANAGED_CLUSTER_MODULES)
        self.clusters = cache.watch(MANAGED_CLUSTERS)
        self.works = cache.watch(MANIFEST_WORKS, labels=ours)
        self.nodes = cache.watch(NODES)
        self.revisions = cache.watch(FLEET_REVISIONS, labels=ours, namespace=namespace)
        self.shared_configs = cache.watch(MICS, labels=f"{ours},{shared}", namespace=namespace)
        self.cluster_configs = cache.watch(MICS, labels=f"!{shared}", namespace=namespace)

        self.cluster_configs_of = self.cluster_configs.index(fleet_of)
        self._works_of = self.works.index(fleet_of)
        self._revisions_of = self.revisions.index(fleet_of)

    @property
    def missing_kinds(self) -> Collection[str]:
        """The kinds of Open Cluster Management that the cluster does not serve."""
        return [store.resource.kind for store in (self.clusters, self.works) if not store.served]

    def selecting(self, cluster: ManagedCluster) -> list[Key]:
        fleets, have = self.fleets.all(), cluster.metadata.labels
        return [each.metadata.key for each in fleets if names.matches(each.spec.selector, have)]

    def concerned_with(self, cluster: ManagedCluster) -> list[Key]:
        """A cluster that is no longer selected may still have a ManifestWork."""
        keys = (Key(cluster.metadata.name, each.metadata.name) for each in self.fleets.all())
        return self.selecting(cluster) + [Key("", key.name) for key in keys if self.works.get(key)]

    def shared_config_key(self, fleet: ManagedClusterModule) -> Key:
        return Key(self.namespace, image_configs.shared_name(fleet))

    def view(self, fleet: ManagedClusterModule) -> FleetView:
        key = fleet.metadata.key
        return FleetView(
            fleet,
            self.namespace,
            self.clusters.all(),
            works_by_cluster(fleet, self._works_of[key]),
            self._revisions_of[key],
            self.shared_configs.get(self.shared_config_key(fleet)),
            {architecture_of(node) for node in self.nodes.all()},
            datetime.now(UTC),
            {each.metadata.name for each in self.clusters.all_unreadable()},
        )
