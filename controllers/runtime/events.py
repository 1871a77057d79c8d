"""Kubernetes Events, sent in the background.

- Recording never blocks or fails: what the queue cannot hold is dropped, as is what waits at
  shutdown, and a rejection by the server is final.
- A repeat raises the count of the first Event instead of making another.
- Per object and type, 25 events pass, then one every five minutes.
"""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

import structlog
from cachetools import LRUCache

from informers.client import Client
from informers.resource import Key, Meta, Partial, Resource, T
from informers.transport import ApiError

log = structlog.get_logger()

EVENTS = Resource("", ("v1",), "Event", "events", Partial)
CAPACITY = 1000
MEMORY = 4096
BURST = 25
REFILL_SECONDS = 300


class _Event(NamedTuple):
    resource: Resource[Any]
    key: Key
    uid: str
    type: str
    reason: str
    message: str


class Recorder:
    def __init__(
        self, client: Client, component: str = "kmm", now: Callable[[], float] = time.monotonic
    ) -> None:
        self._client = client
        self._component = component
        self._now = now
        self._waiting: SimpleQueue[tuple[_Event, int] | None] = SimpleQueue()
        self._stopped = False
        self._sent: LRUCache[_Event, tuple[Meta, int]] = LRUCache(MEMORY)
        self._next_token: LRUCache[tuple[str, str], float] = LRUCache(MEMORY)

    def record(
        self,
        resource: Resource[T],
        obj: T,
        type: Literal["Normal", "Warning"],
        reason: str,
        message: str,
    ) -> None:
        if self._waiting.qsize() < CAPACITY:
            event = _Event(resource, obj.metadata.key, obj.metadata.uid, type, reason, message)
            self._waiting.put((event, time.time_ns()))

    def run(self) -> None:
        while (waiting := self._waiting.get()) and not self._stopped:
            event, nanoseconds = waiting
            try:
                if self._admit(event):
                    self._send(event, nanoseconds)
            except ApiError as error:
                log.warning("event dropped", reason=event.reason, error=str(error))

    def stop(self) -> None:
        self._stopped = True
        self._waiting.put(None)

    def _admit(self, event: _Event) -> bool:
        now = self._now()
        full = now - (BURST - 1) * REFILL_SECONDS
        token = max(full, self._next_token.get((event.uid, event.type), full))
        if token <= now:
            self._next_token[event.uid, event.type] = token + REFILL_SECONDS
        return token <= now

    def _send(self, event: _Event, nanoseconds: int) -> None:
        when = f"{datetime.fromtimestamp(nanoseconds // 10**9, UTC):%Y-%m-%dT%H:%M:%SZ}"
        first, count = self._sent.get(event, (None, 0))
        latest = {"count": count + 1, "lastTimestamp": when}
        if first:
            try:
                self._client.patch(EVENTS, Partial(first), latest, if_unchanged=False)
                self._sent[event] = (first, count + 1)
                return
            except ApiError as error:
                if error.code != 404:  # Events expire.
                    raise
        namespace, name = event.key
        body = {
            "metadata": {
                "namespace": namespace or "default",
                "name": f"{name[:236].rstrip('.-')}.{nanoseconds:x}",
            },
            "involvedObject": {
                "apiVersion": event.resource.api_version(self._client.version(event.resource)),
                "kind": event.resource.kind,
                "namespace": namespace,
                "name": name,
                "uid": event.uid,
            },
            "type": event.type,
            "reason": event.reason,
            "message": event.message,
            "source": {"component": self._component},
            "reportingComponent": self._component,
            "firstTimestamp": when,
            **latest,
        }
        self._sent[event] = (self._client.create(EVENTS, body).metadata, count + 1)
