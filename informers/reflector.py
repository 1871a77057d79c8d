"""Keeps a store equal to the server: list, then watch, and never give up.

- A watch that ends resumes from the last version seen. After most errors, it lists again.
- While the server is away we try about once a second, so we are back as soon as it is. Other
  failures back off, and the back-off starts over once a watch has worked.
- A server whose storage was restored from a backup never reports that: a watch from a version
  that it has yet to reach just stays silent. So we ask for its version before we resume.
"""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from selectors import EVENT_READ, DefaultSelector
from typing import Generic

import msgspec
import structlog
import urllib3
from cachetools import TTLCache
from prometheus_client import Counter, Gauge

from informers.client import PAGE, Client, NotServedError
from informers.resource import Partial, T
from informers.store import Store
from informers.transport import ApiError, ServerDownError, status_error

log = structlog.get_logger()

RESTARTS = Counter("informer_watch_restarts", "Watches that ended, by cause", ["kind", "cause"])
VERSION = Gauge("informer_resource_version", "How far a cache has got", ["kind"])
SILENCE_SECONDS = 70.0
"""The server sends a bookmark every minute, so a longer silence is a dead connection."""
UNSERVED_SECONDS = 10.0
"""How often to look for a kind that the cluster does not serve."""
HEALTHY_SECONDS = 10.0
"""A watch that has lasted this long has worked."""
READY_SECONDS = 15.0
"""How long to wait for a server that answers to call itself ready."""
REPEAT_WARNING_SECONDS = 60
RESYNC_SECONDS = 10 * 3600


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


_decode_event = msgspec.json.Decoder(_Event).decode


class Backoff:
    """How long to wait after a failed read."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def after(self, error: Exception) -> float:
        if isinstance(error, ApiError) and error.is_outage:
            self.reset()
            return random.uniform(0.5, 1)
        # It starts low, because a server that has just started refuses requests for a moment.
        self._seconds = min(max(0.1, self._seconds * 1.5), 30)
        return self._seconds * random.uniform(1, 1.5)

    def reset(self) -> None:
        self._seconds = 0.0


class Reflector(Generic[T]):
    def __init__(
        self,
        client: Client,
        store: Store[T],
        *,
        namespace: str = "",
        silence: float = SILENCE_SECONDS,
    ) -> None:
        self.store = store
        self._client = client
        self._resource = store.resource
        self._namespace = namespace
        self._silence = silence
        self._stopped = threading.Event()
        self._backoff = Backoff()
        self._warned: TTLCache[object, bool] = TTLCache(16, REPEAT_WARNING_SECONDS)
        self._stream: urllib3.BaseHTTPResponse | None = None
        self._was_unreachable = False
        self._version = ""
        self._listed_as = ""
        """The API version of the last list; empty when a list is due."""
        self._version_gauge = VERSION.labels(self._resource.kind)
        for cause in ("closed", "expired", "error"):
            RESTARTS.labels(self._resource.kind, cause)

    def run(self) -> None:
        resync_at = _next_resync()
        while not self._stopped.is_set():
            try:
                served = self._discover()
                if served != self._listed_as or self._server_went_back():
                    self._listed_as = ""
                    self._advance_to(self._list())
                    self._listed_as = served
                self._watch()
                RESTARTS.labels(self._resource.kind, "closed").inc()
            except (ApiError, msgspec.DecodeError) as error:
                if not self._stopped.is_set():
                    self._stopped.wait(self._recover(error))
            if time.monotonic() > resync_at:
                self.store.resync()
                resync_at = _next_resync()

    def stop(self) -> None:
        self._stopped.set()
        if stream := self._stream:
            with suppress(OSError, ValueError, RuntimeError):  # It ended by itself meanwhile.
                stream.shutdown()

    def catch_up(self) -> None:
        """Return once the store holds all that the server held at the call."""
        if self.store.served or not self._resource.optional:
            with suppress(NotServedError):
                self._list()

    def _recover(self, error: Exception) -> float:
        """Decide whether to list again, and return how long to wait first."""
        code = error.code if isinstance(error, ApiError) else None
        not_installed = code == 404 and self._resource.optional and not self.store.served
        if isinstance(error, NotServedError) or not_installed:
            self.store.replace((), self.store.version, rewind=True, served=False)
            self._listed_as = ""
            return UNSERVED_SECONDS
        self._was_unreachable = isinstance(error, ApiError) and error.is_outage
        if code not in self._warned:
            self._warned[code] = True
            log.warning("watch failed", kind=self._resource.kind, error=str(error))
        RESTARTS.labels(self._resource.kind, "expired" if code == 410 else "error").inc()
        # A server that was down has forgotten our version, and may come back with other data.
        if code not in (0, 429) or isinstance(error, ServerDownError):
            self._listed_as = ""
        if code == 404 and not self.store.synced.is_set():
            return UNSERVED_SECONDS
        return self._backoff.after(error)

    def _discover(self) -> str:
        """Return the best API version that the server serves.

        Until a restarted server is ready, it names the versions that its predecessor served.
        """
        if self._was_unreachable and len(self._resource.versions) > 1:
            deadline = time.monotonic() + READY_SECONDS
            while not self._server_is_ready() and time.monotonic() < deadline:
                self._stopped.wait(0.25)
        self._was_unreachable = False
        return self._client.version(self._resource, rediscover=True)

    def _server_is_ready(self) -> bool:
        try:
            self._client.transport.request("GET", "/readyz", retries=0)
        except ApiError as error:
            if error.code == 0:
                raise
            return False
        return True

    def _server_went_back(self) -> bool:
        seen = max(int(self._version), self.store.newest_version)
        page = next(self._client.pages(self._resource, self._namespace, {"limit": 1}))
        return int(page.metadata.version) < seen

    def _list(self) -> str:
        """Replace the store's content, and return the version to watch from.

        We name no version, so the list is up to date and comes in pages. A list at "0", or at the
        last version seen, may be stale and comes whole.
        """
        try:
            return self._list_in_pages(PAGE)
        except ApiError as error:
            if error.code != 410:
                raise
            return self._list_in_pages(0)  # The token for the next page expired.

    def _list_in_pages(self, size: int) -> str:
        seen = self.store.newest_version
        query = {"labelSelector": self.store.labels, "limit": size}
        objects = []
        for page in self._client.pages(self._resource, self._namespace, query):
            for obj in map(self._resource.read, page.items or ()):
                # Keeping what we already hold spares a second copy of the whole cache.
                stored = self.store.get(obj.metadata.key)
                objects.append(stored if stored and stored == obj else obj)
        version = int(page.metadata.version)
        if version < seen:
            kind = self._resource.kind
            log.warning("the server's data went back in time", kind=kind, was=seen, now=version)
        self.store.replace(objects, version, rewind=version < seen)
        return page.metadata.version

    def _watch(self) -> None:
        started, heard = time.monotonic(), False
        try:
            for line in self._lines():
                heard = True
                self._apply(_decode_event(line))
        finally:
            if time.monotonic() - started >= HEALTHY_SECONDS:
                self._backoff.reset()
        if not heard and time.monotonic() - started < 1:
            raise ApiError(502, "the watch ended at once")

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            raise status_error(event.object)
        if event.type in ("ADDED", "MODIFIED"):
            obj = self._resource.read(event.object)
            self.store.observe(obj)
            self._advance_to(obj.metadata.resource_version)
            return
        meta = msgspec.json.decode(event.object, type=Partial).metadata
        if event.type == "DELETED":
            self.store.observe_deletion(meta)
        self._advance_to(meta.resource_version)

    def _advance_to(self, version: str) -> None:
        self._version = version
        self._version_gauge.set(int(version))

    def _lines(self) -> Iterator[bytes]:
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": random.randrange(300, 600),
            "resourceVersion": self._version,
            "labelSelector": self.store.labels,
        }
        path = self._client.path(self._resource, self._namespace)
        stream = self._stream = self._client.transport.request(
            "GET", path, query=query, stream_timeout=self._silence
        )
        try:
            pending: list[bytes] = []
            # A dropped or silent connection ends the watch like a clean close.
            with suppress(urllib3.exceptions.HTTPError), DefaultSelector() as unread:
                unread.register(stream, EVENT_READ)
                for chunk in () if self._stopped.is_set() else stream.stream(None):
                    *ends, rest = chunk.split(b"\n")
                    for end in ends:
                        yield b"".join((*pending, end)) if pending else end
                        pending.clear()
                    if rest:
                        pending.append(rest)
                    elif not unread.select(0):
                        time.sleep(self.store.batching.seconds())
        finally:
            self._stream = None
            stream.close()
            stream.release_conn()


def _next_resync() -> float:
    return time.monotonic() + RESYNC_SECONDS * random.uniform(0.9, 1.1)
