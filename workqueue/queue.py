"""A de-duplicating, delaying, rate-limited queue of keys.

- Keys of one lane leave in arrival order. Lanes take turns, so a long one starves no other.
- A waiting key waits once, and no key is held by two workers: any number of adds during its run
  yield one more run.
- A key has at most one delayed entry, and the earlier deadline wins.
- After shutdown adds are ignored and delayed entries dropped; waiting keys are still handed out.
"""

import heapq
import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from math import inf
from typing import Generic, TypeVar

from workqueue import metrics
from workqueue.ratelimit import RetryLimiter

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    def __init__(self, name: str, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._changed = threading.Condition()
        self._lanes: OrderedDict[Hashable, OrderedDict[K, None]] = OrderedDict()
        self._dirty: dict[K, tuple[float, set[Hashable]]] = {}
        self._processing: dict[K, float] = {}
        self._deadlines: dict[K, float] = {}
        self._timers: list[tuple[float, int, K]] = []
        self._tiebreak = itertools.count()
        self._limiter = RetryLimiter()
        self._shut_down = False
        self._adds = metrics.ADDS.labels(name, name)
        self._retries = metrics.RETRIES.labels(name, name)
        self._waited = metrics.WAITED.labels(name, name)
        self._worked = metrics.WORKED.labels(name, name)
        metrics.DEPTH.labels(name, name).set_function(lambda: len(self._dirty))
        metrics.UNFINISHED.labels(name, name).set_function(lambda: sum(self._ages()))
        metrics.LONGEST.labels(name, name).set_function(lambda: max(self._ages(), default=0))

    def add(self, key: K, lane: Hashable = None) -> None:
        with self._changed:
            if self._shut_down:
                return
            if key not in self._dirty:
                self._dirty[key] = (self._now(), set())
                self._adds.inc()
            self._dirty[key][1].add(lane)
            if key not in self._processing:
                self._enqueue(key)

    def add_after(self, key: K, seconds: float) -> None:
        with self._changed:
            if self._shut_down:
                return
            self._retries.inc()
            deadline = self._now() + seconds
            if seconds <= 0:
                self.add(key)
            elif deadline < self._deadlines.get(key, inf):
                self._deadlines[key] = deadline
                heapq.heappush(self._timers, (deadline, next(self._tiebreak), key))
                self._changed.notify()

    def retry(self, key: K, at_most: float = inf) -> None:
        """Add the key after its back-off, or after so many seconds if that is sooner."""
        with self._changed:
            self.add_after(key, self._limiter.delay(key, self._now(), at_most))

    def forget(self, key: K) -> None:
        """Start the key's back-off over."""
        with self._changed:
            self._limiter.forget(key)

    def get(self, *, block: bool = True) -> K | None:
        """Hold the next key until done. None means shut down or, without block, nothing due."""
        with self._changed:
            while True:
                next_timer = self._fire_timers()
                if self._lanes:
                    if self._timers:
                        self._changed.notify()  # Another worker must mind the timers now.
                    return self._take()
                if self._shut_down or not block:
                    return None
                self._changed.wait(next_timer)

    def done(self, key: K) -> None:
        with self._changed:
            self._worked.observe(self._now() - self._processing.pop(key))
            if key in self._dirty:
                self._enqueue(key)

    def shut_down(self) -> None:
        with self._changed:
            self._shut_down = True
            self._timers.clear()
            self._deadlines.clear()
            self._changed.notify_all()

    def _enqueue(self, key: K) -> None:
        for lane in self._dirty[key][1]:
            self._lanes.setdefault(lane, OrderedDict())[key] = None
        self._changed.notify()

    def _take(self) -> K:
        turn = next(iter(self._lanes))
        self._lanes.move_to_end(turn)
        key = next(iter(self._lanes[turn]))
        since, lanes = self._dirty.pop(key)
        for lane in lanes:
            del self._lanes[lane][key]
            if not self._lanes[lane]:
                del self._lanes[lane]
        self._processing[key] = self._now()
        self._waited.observe(self._processing[key] - since)
        return key

    def _fire_timers(self) -> float | None:
        """Add the keys that are due, and return the seconds until the next."""
        while self._timers:
            deadline, _, key = self._timers[0]
            if self._deadlines.get(key) == deadline:
                if (left := deadline - self._now()) > 0:
                    return left
                del self._deadlines[key]
                self.add(key)
            heapq.heappop(self._timers)
        return None

    def _ages(self) -> list[float]:
        with self._changed:
            return [self._now() - since for since in self._processing.values()]
