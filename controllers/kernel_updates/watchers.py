"""Keeps a Module's kernel watcher, and sums up for its condition what the nodes' records say."""

from collections.abc import Iterable
from typing import Any

from controllers.helpers import daemonsets
from controllers.helpers.status import problems_of
from controllers.helpers.watches import COALESCE_SECONDS, module_watches
from controllers.runtime.controller import Watch, each, itself
from controllers.runtime.writer import Writer
from controllers.state.caches import Caches
from controllers.state.coming_kernels import ComingKernels, changed_records
from controllers.state.results import NodeResults
from informers.resource import Key
from informers.store import Store
from informers.writes import Action, Delete, Write
from kmm import labels
from kmm.api.core import DAEMON_SETS, DaemonSet
from kmm.api.module import MODULES
from kmm.manifests.kernel_watcher import ROLE, kernel_watcher, watcher_name
from kmm.manifests.settings import Settings
from kmm.rules import pods
from kmm.rules.kernel_updates import overview
from kmm.rules.kernel_updates.watchers import Watcher, prepares
from kmm.rules.module.resolved import ResolvedModule


class KernelWatcherReconciler:
    def __init__(
        self,
        caches: Caches,
        results: NodeResults,
        coming: ComingKernels,
        watchers: Store[Watcher],
        writer: Writer,
        settings: Settings,
    ) -> None:
        self._caches = caches
        self._results = results
        self._coming = coming
        self._watchers = watchers
        self._writer = writer
        self._settings = settings
        self._reporting = watchers.index(_module_if_reporting)

    def watches(self) -> Iterable[Watch[Any, Key]]:
        caches, delay = self._caches, COALESCE_SECONDS
        return [
            *module_watches(caches),
            Watch(
                caches.daemon_sets, each(_watched_module), delay, predicate=each(_watched_module)
            ),
            Watch(self._watchers, each(_module_if_reporting), delay),
            Watch(caches.nodes, changed_records, delay, predicate=changed_records),
            Watch(caches.mics, itself, delay),
        ]

    def reconcile(self, key: Key) -> float | None:
        module = self._caches.resolve(key)
        existing = self._caches.daemon_sets.get(Key(key.namespace, watcher_name(key.name)))
        outcome = self._writer.apply(key, plan_watcher(module, existing, self._settings))
        if prepares(module):
            found = overview.findings(self._coming.overview(module), self._unwatched(key, existing))
            self._results.found(module, overview.CONDITION, problems_of(outcome) + found)
        return outcome.requeue()

    def _unwatched(self, key: Key, daemon_set: DaemonSet | None) -> int | None:
        if daemon_set is None or not daemon_set.status.observed_generation:
            return None
        return max(daemon_set.status.desired_number_scheduled - self._reporting.count(key), 0)


def plan_watcher(
    module: ResolvedModule, existing: DaemonSet | None, settings: Settings
) -> list[Write]:
    about = {"module": str(module.key)}
    if module.problems or (existing and existing.metadata.deleting):
        return []
    if not prepares(module):
        action = Action("stop watching kernels", "the Module does not prepare them", about)
        return [Write(Delete(DAEMON_SETS, existing), [module.key], [action])] if existing else []
    assert module.module is not None
    body = kernel_watcher(module, settings)
    desired = daemonsets.DesiredSet(body, MODULES.as_owner(module.module), {})
    if existing and daemonsets.is_as_written(existing, desired):
        return []
    request = daemonsets.update(existing, desired) if existing else daemonsets.create(desired)
    action = Action("watch kernels", "kernelUpdates.prepare is set", about)
    return [Write(request, [module.key], [action])]


def _watched_module(daemon_set: DaemonSet) -> list[Key]:
    meta = daemon_set.metadata
    return [pods.module_of(meta)] if meta.labels.get(labels.ROLE) == ROLE else []


def _module_if_reporting(watcher: Watcher) -> list[Key]:
    return [] if watcher.installed is None else [watcher.module]
