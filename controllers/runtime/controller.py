"""The controller loop: changes become keys, and workers reconcile keys.

A reconciler returns None when it is done, or the seconds after which to run again. Whatever it
raises is counted, logged and retried with back-off.
"""

import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, Protocol

import structlog
from prometheus_client import Counter, Gauge, Histogram

from controllers.runtime.writer import WritesFailedError
from informers.batching import BATCH_SECONDS
from informers.resource import Key, Meta, T
from informers.store import Store
from informers.throttle import urgent_requests
from informers.transport import OUTAGE_RETRY_SECONDS, ApiError
from workqueue.lanes import BULK, K, Priority
from workqueue.queue import WorkQueue

log = structlog.get_logger()

_PREFIX = "controller_runtime"
_BY = ["controller"]
TOTAL = Counter(f"{_PREFIX}_reconcile", "Reconciles, by result", [*_BY, "result"])
ERRORS = Counter(f"{_PREFIX}_reconcile_errors", "Reconciles that failed", _BY)
# We retry every failure, so this stays at 0. Dashboards for controller-runtime expect it.
TERMINAL = Counter(f"{_PREFIX}_terminal_reconcile_errors", "Failures that are not retried", _BY)
PANICS = Counter(f"{_PREFIX}_reconcile_panics", "Unexpected exceptions", _BY)
WORKERS = Gauge(f"{_PREFIX}_max_concurrent_reconciles", "Workers", _BY)
ACTIVE = Gauge(f"{_PREFIX}_active_workers", "Workers that are reconciling", _BY)
SECONDS = Histogram(
    f"{_PREFIX}_reconcile_time_seconds",
    "Time that a reconcile took",
    _BY,
    buckets=(0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
)


def in_lane(lane: Callable[[T], Hashable]) -> Callable[[T | None, T | None], Priority]:
    """Give a change the bulk lane that its object names."""
    return lambda old, new: Priority(lane(obj)) if (obj := new or old) else BULK


@dataclass(frozen=True)
class Watch(Generic[T, K]):
    """Which keys a change in a store enqueues, and how.

    The functions get the old and the new object. The old one is None for an object that is new,
    and for every object when the controller starts. The new one is None for a deletion.
    """

    store: Store[T]
    keys: Callable[[T | None, T | None], Iterable[K]]
    delay: float = 0
    """Changes within this many seconds share one reconcile. An urgent change does not wait."""
    priority: Callable[[T | None, T | None], Priority] = lambda old, new: BULK
    """It may read any cache, but it must be quick: the store's next change waits for it."""
    unreadable: Callable[[Meta], Iterable[K]] = lambda meta: ()
    """The keys for an object that does not decode, or that did not until now. It must be quick."""
    predicate: Callable[[T | None, T | None], object] = lambda old, new: True
    """A change that it rejects wakes no thread. It too runs in the store's, and must be quick."""


_Changes = SimpleQueue[tuple[Watch[Any, K], Any, Any, Priority] | None]


def each(keys: Callable[[T], Iterable[K]]) -> Callable[[T | None, T | None], Iterable[K]]:
    """Map both the old and the new object to keys, so that a former owner is reconciled too."""
    return lambda old, new: {key for obj in (old, new) if obj is not None for key in keys(obj)}


def itself(old: T | None, new: T | None) -> list[Key]:
    """Map a change to the changed object's own key."""
    return [obj.metadata.key for obj in (new or old,) if obj]


class Reconciler(Protocol[K]):
    def watches(self) -> Iterable[Watch[Any, K]]: ...

    def reconcile(self, key: K, /) -> float | None: ...


class Controller(Generic[K]):
    def __init__(
        self,
        name: str,
        reconciler: Reconciler[K],
        workers: int = 1,
        least_delay: Callable[[K], float] = lambda key: 0,
    ) -> None:
        """`least_delay` lets more changes gather for a key. Those without a delay never wait."""
        self.name = name
        self._least_delay = least_delay
        self._queue: WorkQueue[K] = WorkQueue(name)
        self._reconciler = reconciler
        self._workers = workers
        self._bulk_changes: _Changes[K] = SimpleQueue()
        self._urgent_changes: _Changes[K] = SimpleQueue()
        self._stopping = False
        results = ("success", "error", "requeue", "requeue_after")
        self._results = {result: TOTAL.labels(name, result) for result in results}
        self._active = ACTIVE.labels(name)
        self._seconds = SECONDS.labels(name)
        for counter in (ERRORS, TERMINAL, PANICS):
            counter.labels(name)
        WORKERS.labels(name).set(workers)

    def enqueue(self, key: K, after: float = 0, priority: Priority = BULK) -> None:
        """Reconcile a key for a cause that no watch reports. Any thread may call this."""
        if after and not priority.urgent:
            self._queue.add_after(key, max(after, self._least_delay(key)), priority)
        else:
            self._queue.add(key, priority)

    def tasks(self) -> list[Callable[[], None]]:
        """Return the loops to run, each in a thread, once every store has synced.

        Changes are mapped to keys on threads of our own, so that we delay no store.
        """
        return [self._dispatch_bulk, self._dispatch_urgent, *[self._work] * self._workers]

    def stop(self) -> None:
        """Let the loops return. No new reconcile starts."""
        self._stopping = True
        self._bulk_changes.put(None)
        self._urgent_changes.put(None)
        self._queue.shut_down()

    def _dispatch_bulk(self) -> None:
        for watch in self._reconciler.watches():
            watch.store.subscribe(partial(self._sort_change, watch))
            watch.store.subscribe_unreadable(partial(self._dispatch_unreadable, watch))
        while change := self._bulk_changes.get():
            self._dispatch(*change)
            if self._bulk_changes.empty():
                time.sleep(BATCH_SECONDS)

    def _dispatch_urgent(self) -> None:
        while change := self._urgent_changes.get():
            self._dispatch(*change)

    def _sort_change(self, watch: Watch[T, K], old: T | None, new: T | None) -> None:
        if not watch.predicate(old, new):
            return
        priority = watch.priority(old, new)
        changes = self._urgent_changes if priority.urgent else self._bulk_changes
        changes.put((watch, old, new, priority))

    def _dispatch(
        self, watch: Watch[T, K], old: T | None, new: T | None, priority: Priority
    ) -> None:
        for key in watch.keys(old, new):
            self.enqueue(key, watch.delay, priority)
            if priority.urgent:
                watch.store.batching.hurry(priority.lane, key)

    def _dispatch_unreadable(self, watch: Watch[T, K], meta: Meta) -> None:
        for key in watch.unreadable(meta):
            self.enqueue(key, watch.delay)

    def _work(self) -> None:
        structlog.contextvars.bind_contextvars(controller=self.name)
        while (key := self._queue.get()) is not None and not self._stopping:
            structlog.contextvars.bind_contextvars(key=str(key))
            urgent_requests.set(self._queue.is_urgent(key))
            started = time.monotonic()
            self._active.inc()
            try:
                self._results[self._reconcile(key)].inc()
            finally:
                self._active.dec()
                self._seconds.observe(time.monotonic() - started)
                self._queue.done(key)

    def _reconcile(self, key: K) -> str:
        try:
            again = self._reconciler.reconcile(key)
        except Exception as error:
            return self._failed(key, error)
        self._queue.forget(key)
        if again is None:
            return "success"
        self._queue.requeue(key, again)
        return "requeue_after"

    def _failed(self, key: K, error: Exception) -> str:
        causes = error.exceptions if isinstance(error, ExceptionGroup) else (error,)
        if isinstance(error, WritesFailedError):
            self._queue.requeue(key, error.retry_after)
        elif any(isinstance(cause, ApiError) and cause.is_outage for cause in causes):
            self._queue.retry(key, at_most=OUTAGE_RETRY_SECONDS)
        else:
            self._queue.retry(key)
        # A conflict means that the cache is behind, which is routine.
        if self._stopping or all(isinstance(c, ApiError) and c.code == 409 for c in causes):
            log.debug("trying again", error="; ".join(map(str, causes)))
            return "requeue"
        ERRORS.labels(self.name).inc()
        if all(isinstance(cause, ApiError) for cause in causes):
            log.error("reconcile failed", error="; ".join(map(str, causes)))
        else:
            PANICS.labels(self.name).inc()
            log.error("unexpected exception", exc_info=error)
        return "error"
