"""Lets changes gather, because waking a thread costs more than handling one change does."""

import time
from collections.abc import Callable, Hashable
from math import inf
from threading import Lock

from cachetools import TTLCache

BATCH_SECONDS = 0.05
HURRIED_BATCH_SECONDS = 0.005
HURRY_SECONDS = 0.5
MANY_KEYS = 5
RECENT_SECONDS = 2
"""A lane with so many urgent keys within this time is not hurried."""


class Batching:
    """How long a watch that has caught up sleeps. The watches of one process share it."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._hurried_until = -inf
        self._lock = Lock()
        self._urgent: TTLCache[Hashable, TTLCache[Hashable, None]] = TTLCache(
            256, RECENT_SECONDS, now
        )

    def hurry(self, lane: Hashable, key: Hashable) -> None:
        """Keep the sleeps short for a while: urgent work has begun, and awaits further changes."""
        with self._lock:
            keys = self._urgent.get(lane) or TTLCache(MANY_KEYS, RECENT_SECONDS, self._now)
            self._urgent[lane], keys[key] = keys, None
            if len(keys) < MANY_KEYS:
                self._hurried_until = self._now() + HURRY_SECONDS

    def seconds(self) -> float:
        return HURRIED_BATCH_SECONDS if self._now() < self._hurried_until else BATCH_SECONDS
