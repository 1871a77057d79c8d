"""The client's limit on its own request rate."""

import threading
import time
from collections.abc import Callable


class Throttle:
    """A token bucket that all threads share, and that the server can pause."""

    def __init__(self, rate: float, burst: int, now: Callable[[], float] = time.monotonic) -> None:
        self._interval = 1 / rate
        self._allowance = (burst - 1) / rate
        self._now = now
        self._lock = threading.Lock()
        self._next = now() - self._allowance

    def reserve(self) -> float:
        """Take a token and return the seconds to wait before using it."""
        with self._lock:
            now = self._now()
            due = max(self._next, now - self._allowance)
            self._next = due + self._interval
            return max(0.0, due - now)

    def pause(self, seconds: float) -> None:
        with self._lock:
            self._next = max(self._next, self._now() + seconds)
