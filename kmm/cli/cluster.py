"""The manager's own caches, filled with as much as the user may read."""

import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from controllers.state.caches import Caches
from controllers.state.live import live_snapshot
from informers.cache import Cache
from informers.client import NotServedError
from informers.reflector import Reflector
from informers.resource import Key
from informers.store import Store
from informers.transport import ApiError
from kmm.api.core import Node
from kmm.cli.target import Target, installed, unless_forbidden
from kmm.cli.terminal import warn
from kmm.rules.names import matches
from kmm.rules.rollout.snapshot import NodeSnapshot
from kmm.rules.rollout.summary import concerns

MAX_LIVE_NODES = 20
PAUSE_SECONDS = 0.2
QUIET_SECONDS = 2.0
"""The longest time between two refreshes. No watch reports a deadline or a workload's Pod."""


class ClusterState:
    def __init__(self, target: Target, *, everywhere: bool = False, node: str = "") -> None:
        """Read the cluster now, or only what concerns one node.

        Claims and other Modules may be in any namespace, so all are read if that is allowed.
        """
        self.client = target.client
        cache = Cache(self.client)
        self.caches = caches = Caches(cache)
        self._home = "" if everywhere else target.namespace
        self._selectors: dict[Store[Any], str] = {}
        if node:
            self._selectors |= dict.fromkeys((caches.nodes, caches.nmcs), f"metadata.name={node}")
            self._selectors |= dict.fromkeys((caches.pods, caches.slices), f"spec.nodeName={node}")
        stores = [r.store for r in cache.reflectors if r.store is not caches.device_classes]
        with ThreadPoolExecutor(len(stores)) as pool:
            self.scopes = dict(zip(stores, pool.map(self._fill, stores), strict=True))
            """The namespace from which each store was filled: "" for all, None for none."""
        self.sees_all = all(
            scope == "" for store, scope in self.scopes.items() if store is not caches.slices
        )
        if not self.sees_all:
            warn(
                "you may not read Pods, claims and Modules in every namespace, so a wait for one"
                " that you cannot see shows only in the Module's conditions"
            )

    def _fill(self, store: Store[Any]) -> str | None:
        caches = self.caches
        global_kind = store in (caches.nodes, caches.nmcs, caches.slices)
        *wider, narrowest = ["", self._home] if self._home and not global_kind else [""]
        for namespace in wider:
            with unless_forbidden():
                return self._list(store, namespace)
        try:
            return self._list(store, narrowest)
        except ApiError as error:
            if error.code == 403 and store in (caches.claims, caches.slices):
                return None
            raise

    def _list(self, store: Store[Any], namespace: str) -> str:
        fields = self._selectors.get(store, "")
        with installed(store.resource), suppress(NotServedError):
            found = self.client.list(store.resource, namespace, labels=store.labels, fields=fields)
            store.replace(found, 0, rewind=True)
        return namespace

    def follow(self, timeout: float = 0) -> Iterator[None]:
        """Yield now, and again after each change, until the time-out if there is one."""
        deadline = time.monotonic() + (timeout or math.inf)
        yield
        with self._watching() as changed:
            busy = 0.0
            while time.monotonic() < deadline:
                # A refresh is slow in a large cluster, so the watches get an equal share of time.
                time.sleep(max(PAUSE_SECONDS, busy))
                changed.wait(min(QUIET_SECONDS, max(0, deadline - time.monotonic())))
                changed.clear()
                began = time.monotonic()
                yield
                busy = time.monotonic() - began

    @contextmanager
    def _watching(self) -> Iterator[threading.Event]:
        changed = threading.Event()
        with ExitStack() as watches:
            for store, namespace in self.scopes.items():
                if namespace is not None:
                    store.subscribe(lambda old, new: changed.set())
                    reflector = Reflector(self.client, store, namespace=namespace)
                    threading.Thread(target=reflector.run, daemon=True).start()
                    watches.callback(reflector.stop)
            yield changed

    def snapshots(self, key: Key) -> list[NodeSnapshot]:
        """Return the nodes that a Module selects or has something on, ordered by name."""
        found, live_reads = [], 0
        self.take_census(key)
        for node in sorted(self.caches.nodes.all(), key=lambda node: node.metadata.name):
            snapshot = self.caches.snapshot(node)
            if belongs_to(snapshot, key):
                if snapshot.plan(key).needs_live_read and live_reads < MAX_LIVE_NODES:
                    snapshot, live_reads = self.snapshot(key, node), live_reads + 1
                found.append(snapshot)
        return found

    def take_census(self, key: Key) -> None:
        """List the Pods that request devices, if a node of the Module may wait for them."""
        caches, module = self.caches, self.caches.resolve(key).module
        conditions = module.status.conditions if module else ()
        is_ready = module and ("Ready", "True", module.metadata.generation) in (
            (each.type, each.status, each.observed_generation) for each in conditions
        )
        if not is_ready and caches.has_users_without_claims():
            with unless_forbidden():
                caches.census.refresh(self.client, caches.pod_selectors(), datetime.now(UTC))

    def snapshot(self, key: Key, node: Node) -> NodeSnapshot:
        """Like the reconciler, list the node's Pods if the Module's plan depends on them."""
        cached = self.caches.snapshot(node)
        if cached.plan(key).needs_live_read and self.scopes[self.caches.pods] == "":
            with suppress(ApiError):  # The plan from the caches is the more cautious one.
                return live_snapshot(self.caches, self.client, node)
        return cached


def belongs_to(snapshot: NodeSnapshot, key: Key) -> bool:
    """Whether a Module selects the node, or has something on it."""
    module = snapshot.resolve(key)
    matching = matches(module.own_selector, snapshot.node.metadata.labels)
    # A frozen Module may pass a new node over, yet its user wants to see the ones that it names.
    selects = matching and (module.frozen or concerns(snapshot, key))
    return selects or key in {*snapshot.recorded, *snapshot.traces}
