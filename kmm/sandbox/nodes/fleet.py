"""All the simulated nodes of a cluster, served by three watches and a few threads."""

import threading
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from informers.client import Client
from informers.reflector import Reflector
from informers.resource import Key
from informers.store import Store
from informers.transport import ApiError, Transport, credentials
from kmm.api.core import NODES, Json, Node
from kmm.api.dra import RESOURCE_SLICES, ResourceSlice
from kmm.rules.images.kernels import ARCHITECTURE_LABEL
from kmm.sandbox.nodes import invariants
from kmm.sandbox.nodes.faults import Faults
from kmm.sandbox.nodes.machine import Happening
from kmm.sandbox.nodes.node import SimulatedNode
from kmm.sandbox.nodes.objects import PODS, Pod
from kmm.sandbox.nodes.programs import Programs
from kmm.sandbox.nodes.rehearsal import Rehearsal
from kmm.sandbox.processes import wait_for
from workqueue.queue import WorkQueue

KERNEL = "6.8.0-40-generic"
_WORKERS = 6


class Fleet:
    """A context manager. It leaves alone the Pods of nodes that it did not add."""

    def __init__(self, kubeconfig: Path) -> None:
        self.client = Client(Transport(credentials(str(kubeconfig))))
        self.nodes: dict[str, SimulatedNode] = {}
        self.faults = Faults(self._wake_all)
        self._programs = Programs(self.client, self.faults)
        self.hooks = self._programs.hooks
        self.violations = self._programs.violations
        """The operator's invariants that were seen broken."""
        self.errors: list[str] = []
        """The simulation's own failures."""
        self.notices: list[str] = []
        """Complaints about the annotations with which a user makes a node fail."""
        self._rehearsals: dict[str, Rehearsal] = {}
        self._queue: WorkQueue[str] = WorkQueue("kubelets")
        self._node_store, pods, slices = Store(NODES), Store(PODS), Store(RESOURCE_SLICES)
        self._pods = pods.index(lambda pod: [pod.spec.node_name])
        self._node_store.subscribe(self._on_node)
        pods.subscribe(self._on_pod)
        slices.subscribe(self._on_slice)
        self._reflectors: list[Reflector[Any]] = [
            Reflector(self.client, self._node_store),
            Reflector(self.client, pods),
            Reflector(self.client, slices),
        ]
        self._workers = [threading.Thread(target=self._work, daemon=True) for _ in range(_WORKERS)]

    def __enter__(self) -> Self:
        for reflector in self._reflectors:
            threading.Thread(target=reflector.run, daemon=True).start()
        for worker in self._workers:
            worker.start()
        stores = [reflector.store for reflector in self._reflectors]
        wait_for("the list of Pods", lambda: all(store.synced.is_set() for store in stores))
        return self

    def __exit__(self, *_: object) -> None:
        for reflector in self._reflectors:
            reflector.stop()
        self._queue.shut_down()
        for worker in self._workers:
            worker.join()

    def add_node(
        self,
        name: str,
        kernel: str = KERNEL,
        labels: Mapping[str, str] | None = None,
        *,
        taints: Iterable[Json] = (),
        images: int = 0,
        arch: str = "amd64",
        wait: bool = True,
    ) -> SimulatedNode:
        """Register a node that lists so many images; wait until it has lost its not-ready taint."""
        spec = {"taints": list(taints)}
        node = SimulatedNode(
            self._programs, self._queue.add, name, kernel, labels or {}, spec, images, arch
        )
        self._rehearsals[name] = Rehearsal(self.faults, node, self._join)
        self.nodes[name] = node
        self._queue.add(name)
        if wait:
            node.wait_for_taints()
        return node

    def history(self) -> list[Happening]:
        """Return what has happened on all nodes, oldest first."""
        happenings = [each for node in list(self.nodes.values()) for each in node.history]
        return sorted(happenings, key=lambda happening: happening.time)

    def _join(self, name: str, kernel: str, labels: Mapping[str, str], taints: list[Json]) -> None:
        if name not in self.nodes:
            arch = labels.get(ARCHITECTURE_LABEL, "amd64")
            self.add_node(name, kernel, labels, taints=taints, arch=arch, wait=False)

    def _wake_all(self) -> None:
        for name in list(self.nodes):
            self._queue.add(name)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        for pod in (old, new):
            if pod and pod.spec.node_name in self.nodes:
                self._queue.add(pod.spec.node_name)

    def _on_slice(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        deleted = old and (not new or new.metadata.uid != old.metadata.uid)
        if old and deleted and (node := self.nodes.get(old.spec.node_name)):
            node.kubelet.devices.on_slice_deleted(old.metadata.uid)
            self._queue.add(node.name)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if new and (node := self.nodes.get(new.metadata.name)):
            if old:
                self._programs.accuse(node, invariants.after_node_change(node, old, new))
                findings = invariants.after_earlier_load(self.client, node, old, new)
                self._programs.accuse(node, findings)
            if not old or old.metadata.annotations != new.metadata.annotations:
                self._queue.add(node.name)

    def _work(self) -> None:
        while name := self._queue.get():
            try:
                if (delay := self._sync(self.nodes[name])) is not None:
                    self._queue.add_after(name, delay)
            except Exception as error:
                # The server may be restarting or an object gone; an invalid write is our fault.
                if not isinstance(error, ApiError) or error.code in (400, 422):
                    self.errors.append(traceback.format_exc())
                self._queue.add_after(name, 1)
            finally:
                self._queue.done(name)

    def _sync(self, node: SimulatedNode) -> float | None:
        with node.lock:
            seen = self._node_store.get(Key("", node.name))
            if seen:
                self.notices += self._rehearsals[node.name].follow(seen.metadata)
            delay = node.kubelet.sync(seen, self._pods[node.name]) if seen and node.is_up else None
            if node.reboot_requested:
                node.follow_reboot_request()
            return delay
