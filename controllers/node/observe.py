"""What the node reconciler knows of a node before it plans.

Most passes need only the caches. Before a step that disturbs the node, the Node, its Modules, its
Pods and their claims are read from the API server, since a cache may lag.
"""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from controllers.state.caches import Caches
from controllers.state.live import live_snapshot
from informers.client import Client
from informers.resource import Key
from informers.transport import ApiError
from kmm.api.core import NODES, PODS, Node
from kmm.api.dra import RESOURCE_SLICES
from kmm.api.module import MODULES, Module
from kmm.rules.names import matches
from kmm.rules.node.health import Vitals
from kmm.rules.rollout import node_upgrade
from kmm.rules.rollout.node_upgrade import Readings
from kmm.rules.rollout.snapshot import NodeSnapshot
from kmm.rules.text import truncate


class Observation(Struct, frozen=True):
    node: Node
    """As it is stored. The snapshot has its marks in today's format."""
    snapshot: NodeSnapshot
    modules: list[Key]
    """The Modules to plan for. The node keeps what it has of any other."""
    readings: Mapping[Key, Readings] = {}
    """For each of them whose rollout has something to do here."""
    unread: Mapping[Key, str] = {}
    """The Modules that are left out, with the read that failed or "" if the cache is behind."""
    differs_from_cache: bool = False
    """No watch may tell us when what was read live changes."""
    vitals: Mapping[Key, Vitals] = {}
    """As of the last pass."""


def observe(caches: Caches, client: Client, node: Node, known: Iterable[Key]) -> Observation:
    """`known` are the Modules whose summaries have the node."""
    cached, have = caches.snapshot(node), node.metadata.labels
    selecting = (m.metadata.key for m in caches.modules.all() if matches(m.spec.selector, have))
    keys = [*{*cached.traces, *cached.recorded, *selecting, *known}]
    for key in keys:  # A Module that depends on one of these may be waiting for it.
        keys.extend(each for each in caches.dependents_of(key) if each not in keys)
    keys.sort()

    snapshot, unread = cached, dict[Key, str]()
    if doubtful := [key for key in keys if needs_live_read(cached, key)]:
        try:
            snapshot, unread = _read_live(caches, client, node, cached, doubtful)
        except ApiError as error:
            unread = dict.fromkeys(doubtful, truncate(f"reading the node's Pods: {error}"))
    keys = [key for key in keys if key not in unread]
    upgrading = (key for key in keys if node_upgrade.is_upgrading(snapshot, key))
    readings = {key: _read_for_upgrade(caches, client, snapshot, key) for key in upgrading}
    differs = any(snapshot.plan(key).state is not cached.plan(key).state for key in doubtful)
    return Observation(node, snapshot, keys, readings, unread, differs)


def needs_live_read(snapshot: NodeSnapshot, key: Key) -> bool:
    for_upgrade = node_upgrade.is_draining(snapshot, key) or node_upgrade.may_be_free(snapshot, key)
    return for_upgrade or snapshot.plan(key).needs_live_read


def _read_live(
    caches: Caches, client: Client, stored: Node, cached: NodeSnapshot, doubtful: list[Key]
) -> tuple[NodeSnapshot, dict[Key, str]]:
    """Return the live snapshot, and the Modules for which the cache is behind."""
    name = cached.node.metadata.name
    node = client.get(NODES, cached.node.metadata.key)
    if node is None or _without_version(node) != _without_version(stored):
        return cached, dict.fromkeys(doubtful, "")
    live = live_snapshot(caches, client, node)
    if live.nmc is not cached.nmc:
        return cached, dict.fromkeys(doubtful, "")
    behind = (
        key
        for key in doubtful
        if not _is_reloading(live, key)
        and demands(client.get(MODULES, key), name) != demands(live.resolve(key).module, name)
    )
    return live, dict.fromkeys(behind, "")


def _is_reloading(snapshot: NodeSnapshot, key: Key) -> bool:
    """The Module was read live when the reload began, and the node is out of service by now."""
    return snapshot.view(key).reloading and not node_upgrade.is_draining(snapshot, key)


def demands(module: Module | None, node: str) -> object:
    """Return all in a Module that bears on whether one node is disturbed."""
    if module is None:
        return None
    meta, rollout = module.metadata, module.status.rollout
    listed = rollout and [each.phase == "Done" for each in rollout.nodes if each.node == node]
    progress = rollout and (rollout.observed_generation, rollout.attempt, rollout.failure)
    return meta.uid, meta.generation, meta.annotations, progress, listed


def _without_version(node: Node) -> Node:
    """A heartbeat changes the version, and nothing that we read."""
    return replace(node, metadata=replace(node.metadata, resource_version=""))


def _read_for_upgrade(caches: Caches, client: Client, snapshot: NodeSnapshot, key: Key) -> Readings:
    node, slices, best_in_group = snapshot.node, None, 0
    if snapshot.plan(key).turn:
        enough = max(snapshot.view(key).devices.best, 1)
        best_in_group = caches.devices.best_in_group(node, snapshot.device_names(key), enough)
    if node_upgrade.needs_slices(snapshot, key):
        try:
            on_node = f"spec.nodeName={node.metadata.name}"
            slices = tuple(client.list(RESOURCE_SLICES, fields=on_node))
        except ApiError as error:
            return Readings(error=truncate(f"listing its ResourceSlices: {error}"))
    refusals = {}
    draining = node_upgrade.is_draining(snapshot, key)
    for pod in node_upgrade.evictable(snapshot, key) if draining else ():
        try:
            client.evict(PODS, pod, dry_run=True)
        except ApiError as error:
            refusals[pod.metadata.key] = str(error)
    return Readings(slices, best_in_group, refusals)
