"""The manager's own reconcilers, caches and writer, taking one step at a time on one thread.

A key runs only when its real watches, or its own timer, have enqueued it.
"""

from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import msgspec

from controllers.device_plugin import DevicePluginReconciler
from controllers.dra import DRAReconciler
from controllers.module.reconciler import ModuleReconciler
from controllers.node.reconciler import NodeReconciler
from controllers.pod_node_label import PodNodeLabelReconciler
from controllers.rollout.reconciler import RolloutReconciler
from controllers.runtime.writer import Writer, WritesFailedError
from controllers.state.caches import Caches
from controllers.state.results import NodeResults
from informers.cache import Cache
from informers.client import Client
from informers.selector import matcher
from informers.transport import ApiError
from kmm.manifests.settings import Settings

SETTINGS = Settings("worker:1", "build", "sign", 0, "spc_t", "/lib/firmware", 0)


class Manager:
    def __init__(self, world, settings=SETTINGS):
        self.world = world
        client = Client(world.storage)
        cache = Cache(client)
        self.caches = Caches(cache, settings)
        results = NodeResults(self.caches)
        self._heard = {reflector.store: 0 for reflector in cache.reflectors}
        self._changes, self._timers, self.queue = [], {}, {}
        self.events = []
        self.hear()

        def writer():
            recorder = SimpleNamespace(emit=self.events.append)
            return Writer(client, recorder, lambda: world.now.timestamp())

        shared, clock = (self.caches, results, client), lambda: world.now
        of_modules = [
            ModuleReconciler(*shared, writer(), clock),
            DRAReconciler(*shared, writer()),
            DevicePluginReconciler(*shared, writer()),
            RolloutReconciler(*shared, writer(), clock),
        ]
        of_nodes = [
            NodeReconciler(*shared, writer(), settings, clock),
            PodNodeLabelReconciler(*shared, writer()),
        ]
        self.node_reconciler = of_nodes[0]
        results.listeners.append(
            lambda key: self.queue.update({(r, key): None for r in of_modules})
        )
        for reconciler in of_modules + of_nodes:
            for watch in reconciler.watches():
                watch.store.subscribe(partial(self._note, reconciler, watch))

    def _note(self, reconciler, watch, old, new):
        if watch.predicate(old, new):
            self._changes.append((reconciler, watch, old, new))

    def hear(self, share=lambda heard, all_: all_):
        """Let each cache hear of some more changes, by default all."""
        for store, heard in self._heard.items():
            changes = self.world.storage.changes.get(store.resource.plural, ())
            if heard == len(changes):
                continue
            self._heard[store], selects = share(heard, len(changes)), matcher(store.labels)
            for body, gone in changes[heard : self._heard[store]]:
                if selects(body["metadata"].get("labels", {})):
                    obj = msgspec.convert(body, store.resource.type)
                    store.observe_deletion(obj.metadata) if gone else store.observe(obj)

    @property
    def has_work(self):
        """A list of other people's Pods changes a cache without any write."""
        return bool(self.queue or self._changes)

    def due(self):
        """Return the (reconciler, key) pairs that wait in the queues."""
        changes, self._changes = self._changes, []
        for reconciler, watch, old, new in changes:
            self.queue.update({(reconciler, key): None for key in sorted(watch.keys(old, new))})
        for job in [job for job, at in self._timers.items() if at <= self.world.now]:
            self.queue[job] = None
            del self._timers[job]
        return list(self.queue)

    def run(self, job):
        reconciler, key = job
        del self.queue[job]
        again = 1
        with suppress(ApiError):
            try:
                again = reconciler.reconcile(key)
            except WritesFailedError as error:
                again = error.retry_after
        if again is not None:
            at = self.world.now + timedelta(seconds=again)
            self._timers[job] = min(at, self._timers.get(job, at))
