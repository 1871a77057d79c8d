"""The caches that the reconcilers share, and the way from them to the rules' values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from threading import Lock

from cachetools import LRUCache

from controllers.state import earlier_formats
from controllers.state.census import Census, as_workload
from controllers.state.devices import DeviceCounts
from informers.cache import Cache
from informers.resource import Key, Meta
from kmm import labels
from kmm.api.core import (
    DAEMON_SETS,
    NODES,
    PODS,
    ContainerState,
    ContainerStatus,
    DaemonSet,
    Node,
    Pod,
    PodStatus,
    Running,
)
from kmm.api.dra import DEVICE_CLASSES, RESOURCE_CLAIMS, RESOURCE_SLICES, DeviceClass, ResourceClaim
from kmm.api.images import MICS
from kmm.api.module import MODULES, Module
from kmm.api.nmc import NMCS
from kmm.api.revision import REVISIONS
from kmm.manifests.settings import Settings
from kmm.manifests.worker_pod import fingerprint
from kmm.rules import names, pods, taints
from kmm.rules.module.resolved import ResolvedModule, resolve_module
from kmm.rules.node import ownership
from kmm.rules.node.assignment import assignment_of
from kmm.rules.pod_selector import PodSelector
from kmm.rules.rollout.snapshot import Modules, NodeSnapshot
from kmm.rules.rollout.users import Workload

_RUNNING = PodStatus(container_statuses=(ContainerStatus("", ContainerState(running=Running())),))
"""The cache has claims and not their Pods, which are taken to be running."""


def class_owner(device_class: DeviceClass) -> list[Key]:
    have = device_class.metadata.labels
    owner = Key(have.get(labels.MODULE_NAMESPACE, ""), have.get(labels.MODULE_NAME, ""))
    return [owner] if all(owner) else []


def made_for_its_module(meta: Meta) -> bool:
    """Whether a labelled DaemonSet is ours to change. Deleting a Module can orphan ours."""
    if owner := meta.controller:
        return (owner.kind, owner.name) == (MODULES.kind, pods.module_of(meta).name)
    return labels.APPLIED in meta.annotations


def rollouts_on(node: Node) -> set[Key]:
    """Return the Modules for which the node has an upgrade taint, a verdict or a permit."""
    annotations, found = node.metadata.annotations, {taints.upgraded_by(node)}
    for key in filter(None, map(names.module_of_annotation, annotations)):
        assignment = assignment_of(node, key)
        in_rollout = assignment and (assignment.upgrade or assignment.verdict)
        if in_rollout or labels.node_removal(*key) in annotations:
            found.add(key)
    return {key for key in found if key}


def _plugin_set_of(daemon_set: DaemonSet) -> list[Key]:
    meta = daemon_set.metadata
    return [pods.module_of(meta)] if pods.role_of(meta) and made_for_its_module(meta) else []


def _dependencies_of(module: Module) -> list[Key]:
    dependencies = ResolvedModule(module.metadata.key, module).dependencies
    return [each.module for each in dependencies.values()]


def _in_use_on(claim: ResourceClaim) -> list[str]:
    return claim.nodes if claim.status.reserved_for else []


def _drivers_in_use(claim: ResourceClaim) -> list[tuple[str, str]]:
    return [(driver, node) for node in _in_use_on(claim) for driver in claim.drivers]


class Caches:
    def __init__(self, cache: Cache, settings: Settings | None = None) -> None:
        """Without settings, no worker counts as made by an earlier configuration."""
        self._settings = settings
        self.modules = cache.watch(MODULES)
        self.nodes = cache.watch(NODES)
        self.nmcs = cache.watch(NMCS)
        self.mics = cache.watch(MICS)
        self.pods = cache.watch(PODS, labels=labels.MODULE_NAME)
        self.daemon_sets = cache.watch(DAEMON_SETS, labels=labels.MODULE_NAME)
        # A DaemonSet's own revisions carry the name's label too, but not the namespace's.
        ours = f"{labels.MODULE_NAME},{labels.MODULE_NAMESPACE}"
        self.revisions = cache.watch(REVISIONS, labels=ours)
        self.device_classes = cache.watch(DEVICE_CLASSES)
        self.claims = cache.watch(RESOURCE_CLAIMS)
        self.slices = cache.watch(RESOURCE_SLICES)
        self.census = Census()
        self.devices = DeviceCounts(self.nodes, self.slices)

        self.pods_on = self.pods.index(lambda pod: [pods.node_of(pod)])
        self.pods_of = self.pods.index(lambda pod: [pods.module_of(pod.metadata)])
        self.daemon_sets_of = self.daemon_sets.index(_plugin_set_of)
        self.revisions_of = self.revisions.index(lambda each: [pods.module_of(each.metadata)])
        self.classes_of = self.device_classes.index(class_owner)
        self.claims_on = self.claims.index(_in_use_on)
        self.claims_for = self.claims.index(lambda c: c.drivers if c.status.reserved_for else ())
        self.nodes_in_rollout = self.nodes.index(rollouts_on)
        self._drivers_in_use = self.claims.index(_drivers_in_use)
        self._dependents = self.modules.index(_dependencies_of)
        self._askers = self.revisions.index(lambda each: ownership.of_spec(each.data))
        self._finder = Modules(
            self.resolve,
            self.dependents_of,
            self._asking_for,
            self._is_outdated,
            self.devices.count,
        )
        self._resolved: LRUCache[Key, tuple[object, ResolvedModule]] = LRUCache(4096)
        self._resolved_lock = Lock()

    def resolve(self, key: Key) -> ResolvedModule:
        """Return what a Module asks for. The status of the DaemonSets in it may be old."""
        module, mic = self.modules.get(key), self.mics.get(key)
        revisions, daemon_sets = self.revisions_of[key], self.daemon_sets_of[key]
        specs = [
            (s.metadata.uid, s.metadata.generation, s.metadata.annotations) for s in daemon_sets
        ]
        unreadable = tuple(self._unreadable_parts(key))
        inputs = (module, mic, revisions, specs, unreadable)
        with self._resolved_lock:
            known = self._resolved.get(key)
            if known is None or known[0] != inputs:
                images = mic.status.images_states if mic else ()
                current = [*map(earlier_formats.migrate_revision, revisions)]
                resolved = resolve_module(key, module, current, daemon_sets, images, unreadable)
                known = self._resolved[key] = (inputs, resolved)
            return known[1]

    def _unreadable_parts(self, key: Key) -> Iterator[str]:
        """Taken for lost, these would cost nodes their revision or their plugin."""
        for kind, store in (REVISIONS.kind, self.revisions), (DAEMON_SETS.kind, self.daemon_sets):
            for each in store.all_unreadable():
                if pods.module_of(each.metadata) == key:
                    yield (
                        f"the {kind} {each.metadata.name} cannot be read: {each.error};"
                        " run the release of KMM that wrote it, or delete it"
                    )

    def dependents_of(self, key: Key) -> list[Key]:
        """Return the Modules whose selectors name this one's labels."""
        return [module.metadata.key for module in self._dependents[key]]

    def has_users_without_claims(self) -> bool:
        roles = (pods.role_of(each.metadata) for each in self.daemon_sets.all())
        modules = (self.resolve(each.metadata.key) for each in self.modules.all())
        return "device-plugin" in roles or any(each.names_its_users for each in modules)

    def pod_selectors(self) -> list[PodSelector]:
        found = (self.resolve(each.metadata.key).pod_selector for each in self.modules.all())
        return [each for each in found if each]

    def nodes_using(self, driver: str) -> set[str]:
        """Name the nodes where a Pod uses one of a DRA driver's devices."""
        in_use = self._drivers_in_use.keys()
        return {node for its_driver, node in in_use if its_driver == driver}

    def snapshot(self, node: Node) -> NodeSnapshot:
        name = node.metadata.name
        known = {pod.metadata.key: as_workload(pod) for pod in self.census.pods_on[name]}
        for claim in self.claims_on[name]:
            for consumer in claim.status.reserved_for:
                key = Key(claim.metadata.namespace, consumer.name)
                user = known.get(key) or Workload(
                    Pod(Meta(key.name, key.namespace), status=_RUNNING)
                )
                known[key] = replace(user, dra_drivers=user.dra_drivers | claim.drivers)
        return self.snapshot_with(node, self.pods_on[name], [*known.values()], is_live=False)

    def snapshot_with(
        self,
        node: Node,
        module_pods: Iterable[Pod],
        workloads: Sequence[Workload],
        *,
        is_live: bool,
    ) -> NodeSnapshot:
        nmc = self.nmcs.get(node.metadata.key)
        node = self.migrated(node)
        return NodeSnapshot(node, nmc, module_pods, workloads, self._finder, is_live)

    def migrated(self, node: Node) -> Node:
        """Return the node with its marks in today's format. It is the same object if they are."""
        return earlier_formats.migrate_node(node, self.nmcs.get(node.metadata.key), self.resolve)

    def _asking_for(self, driver: str) -> set[Key]:
        return {pods.module_of(revision.metadata) for revision in self._askers[driver]}

    def _is_outdated(self, made: pods.Worker | pods.Puller) -> bool:
        if self._settings is None or not pods.failure_message(made.pod):
            return False
        if isinstance(made, pods.Puller):
            return made.request.worker_image != self._settings.worker_image
        secret = self.resolve(made.entry.key).spec.image_repo_secret
        made_as = made.pod.metadata.annotations.get(labels.WORKER_HASH)
        return made_as != fingerprint(made.entry, secret, self._settings)
