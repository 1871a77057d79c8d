"""Prepares one Module's coming kernels on one node, and holds the node's reboot meanwhile."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, NamedTuple

from controllers.helpers.watches import COALESCE_SECONDS, edited
from controllers.kernel_updates import plan
from controllers.runtime.clock import utc_now
from controllers.runtime.controller import Watch, each
from controllers.runtime.writer import Writer
from controllers.state.caches import Caches
from controllers.state.coming_kernels import ComingKernels
from informers.resource import Key
from informers.store import Store
from kmm import labels
from kmm.api.core import Node, Pod
from kmm.api.module import Module
from kmm.manifests.settings import Settings
from kmm.rules import kernel_versions, pods
from kmm.rules.coming_kernels import modules_on
from kmm.rules.kernel_updates.node_plan import KernelPlan, plan_kernels
from kmm.rules.kernel_updates.preparation import Preparer
from kmm.rules.kernel_updates.watchers import Watcher, installed_kernels
from kmm.rules.module.resolved import ResolvedModule


class Placement(NamedTuple):
    module: Key
    node: str

    def __str__(self) -> str:
        return f"{self.module} on {self.node}"


class KernelUpdateReconciler:
    def __init__(
        self,
        caches: Caches,
        coming: ComingKernels,
        watchers: Store[Watcher],
        writer: Writer,
        settings: Settings,
        now: Callable[[], datetime] = utc_now,
    ) -> None:
        self._caches = caches
        self._coming = coming
        self._watchers = watchers
        self._writer = writer
        self._settings = settings
        self._now = now
        self._watchers_on = watchers.index(lambda watcher: [watcher.spec.node_name])
        self._watchers_of = watchers.index(lambda watcher: [watcher.module])

    def watches(self) -> Iterable[Watch[Any, Placement]]:
        caches, delay = self._caches, COALESCE_SECONDS
        of_revision = each(lambda it: self._placements(pods.module_of(it.metadata)))
        return [
            Watch(self._watchers, each(_placement_of_watcher)),
            Watch(caches.pods, each(_placement_of_pod), predicate=each(_placement_of_pod)),
            Watch(caches.nodes, self._after_node_change, predicate=self._after_node_change),
            Watch(caches.modules, self._after_module_change, delay),
            Watch(caches.revisions, of_revision, delay),
            Watch(caches.mics, each(lambda mic: self._recorded(mic.metadata.key)), delay),
        ]

    def _after_node_change(self, old: Node | None, new: Node | None) -> set[Placement]:
        """A node without a record may need one once it is selected, or boots an older kernel."""
        if new is None:
            return set()
        name, watching = new.metadata.name, list[Key]()
        if old is None or (old.kernel, old.metadata.labels) != (new.kernel, new.metadata.labels):
            watching = [watcher.module for watcher in self._watchers_on[name]]
        modules = (*modules_on(new), *(modules_on(old) if old else ()), *watching)
        return {Placement(module, name) for module in modules}

    def _after_module_change(self, old: Module | None, new: Module | None) -> list[Placement]:
        def progress(module: Module | None) -> object:
            return module and ResolvedModule(module.metadata.key, module).progress

        module = new or old
        if module and edited(old, new):
            return self._placements(module.metadata.key)
        recorded = self._recorded(module.metadata.key) if module else []
        return recorded if recorded and progress(old) != progress(new) else []

    def _recorded(self, module: Key) -> list[Placement]:
        return [Placement(module, node.metadata.name) for node in self._coming.nodes_of[module]]

    def _placements(self, module: Key) -> list[Placement]:
        """A node may have no record only because the spec was invalid, or not yet recorded."""
        watched = (
            p for watcher in self._watchers_of[module] for p in _placement_of_watcher(watcher)
        )
        return [*self._recorded(module), *watched]

    def reconcile(self, placement: Placement) -> float | None:
        key, name = placement
        node = self._caches.nodes.get(Key("", name))
        if node is None or self._caches.modules.unreadable(key):
            return self._writer.apply(placement, []).requeue()
        watchers = [watcher for watcher in self._watchers_on[name] if watcher.module == key]
        own_pods = [p for p in self._caches.pods_on[name] if placement in _placement_of_pod(p)]
        module, installed = self._caches.resolve(key), installed_kernels(watchers)
        wanted = KernelPlan()
        if key in modules_on(node) or kernel_versions.coming(installed or (), node.kernel):
            view = self._caches.snapshot(node).view(key)
            preparer = Preparer(module, view, own_pods, self._now(), self._settings.managed)
            wanted = plan_kernels(preparer, installed)

        # The record quotes a Pod that cannot be created, so it is planned second.
        pod_writes = plan.plan_pods(module, node, wanted, own_pods, self._settings)
        created = self._writer.apply((placement, "Pods"), pod_writes)
        record = plan.with_refusals(wanted, created.failures)
        writes = [
            *plan.plan_watchers(key, record, watchers),
            *plan.plan_record(module, node, record),
        ]
        outcome = self._writer.apply(placement, writes)
        outcome.errors += created.errors
        return outcome.requeue(wanted.retry_after, created.retry_after)


def _placement_of_watcher(watcher: Watcher) -> list[Placement]:
    return [Placement(watcher.module, watcher.spec.node_name)] if watcher.spec.node_name else []


def _placement_of_pod(pod: Pod) -> list[Placement]:
    is_ours = labels.PREPARES_KERNEL in pod.metadata.labels
    return [Placement(pods.module_of(pod.metadata), pod.spec.node_name)] if is_ours else []
