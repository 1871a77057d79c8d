"""Leader election on a Lease, compatible with client-go's.

- A candidate takes a missing or released Lease at once, and any other once it has stayed unchanged
  for its own duration on the candidate's clock, so clock skew is harmless.
- Every write carries the version last read, so one of two racers wins.
- A leader that cannot renew stops writing well before another candidate may take over.
"""

import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

import structlog
from prometheus_client import Gauge

from informers.client import Client
from informers.resource import Key, Meta, Resource, Value
from informers.transport import ApiError

log = structlog.get_logger()

LEADING = Gauge("leader_election_master_status", "1 on the leader, else 0", ["name"])


class LeaseSpec(Value, frozen=True):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    lease_transitions: int = 0
    renew_time: str | None = None

    @property
    def holder_version(self) -> str:
        """Empty if the holder does not say."""
        parts = self.holder_identity.split("_")
        return parts[-1] if len(parts) > 2 else ""


class Lease(Value, frozen=True):
    metadata: Meta
    spec: LeaseSpec = LeaseSpec()


LEASES = Resource("coordination.k8s.io", ("v1",), "Lease", "leases", Lease)


class LeaseLostError(Exception):
    """Another process may be the leader now, so this one must end."""


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    lease: int = 15
    deadline: float = 10
    """How long after a renewal the leader may still write."""
    retry: float = 2

    def __post_init__(self) -> None:
        if not self.lease > self.deadline > 1.2 * self.retry > 0:
            raise ValueError("leader election needs lease > deadline > 1.2 * retry > 0")


def _since_boot() -> float:
    """Unlike time.monotonic, this also counts the time that the machine was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Elector:
    def __init__(
        self,
        client: Client,
        key: Key,
        timing: Timing = Timing(),
        now: Callable[[], float] = _since_boot,
        labels: Mapping[str, str] | None = None,
        version: str = "",
    ) -> None:
        """The client must be the elector's alone, so that no other work delays a renewal."""
        # Unlike a label, the identity does not outlive its holder, so it tells the truth after a
        # downgrade too.
        self.identity = f"{socket.gethostname()}_{uuid.uuid4()}_{version}".removesuffix("_")
        self._client = client
        self._key = key
        self._labels = {"labels": dict(labels)} if labels else {}
        self._timing = timing
        self._now = now
        self._stopped = threading.Event()
        self._seen: Lease | None = None
        self._seen_since = 0.0
        self._renewed = float("-inf")
        LEADING.labels(key.name).set_function(self.leads)

    def leads(self) -> bool:
        return self._now() < self._renewed + self._timing.deadline

    def run(self, elected: Callable[[Lease], None]) -> None:
        """Win the Lease, call `elected`, and renew it until stopped. Raises LeaseLostError."""
        timing = self._timing
        # A standby looks twice as often as the leader renews, to take over promptly.
        while not (lease := self.try_to_lead()):
            if self._stopped.wait(timing.retry * random.uniform(0.5, 1)):
                return
        elected(lease)
        while not self._stopped.wait(timing.retry):
            if self._now() > self._renewed + timing.retry + timing.deadline:
                raise LeaseLostError(f"could not renew the Lease {self._key} in time")
            self.try_to_lead()

    def stop(self) -> None:
        self._stopped.set()

    def try_to_lead(self) -> Lease | None:
        """Take or renew the Lease, and return it if that worked."""
        started = self._now()
        try:
            lease = self._renew_without_reading() or self._read_and_claim()
        except ApiError as error:
            if error.code != 409:
                log.warning("cannot update the Lease", lease=str(self._key), error=str(error))
            return None
        if lease:
            self._seen, self._renewed = lease, started
        return lease

    def release(self) -> None:
        """Let a standby take over at once. Call it only when all work has stopped."""
        if not self._is_ours(self._seen):
            return
        self._renewed = float("-inf")
        try:
            lease = self._client.get(LEASES, self._key)
            if lease and self._is_ours(lease):
                spec = {"holderIdentity": "", "leaseDurationSeconds": 1}
                self._client.patch(LEASES, lease, {"spec": spec})
        except ApiError as error:
            log.warning("cannot release the Lease", lease=str(self._key), error=str(error))

    def _is_ours(self, lease: Lease | None) -> bool:
        return lease is not None and lease.spec.holder_identity == self.identity

    def _renew_without_reading(self) -> Lease | None:
        if not (self._seen and self._is_ours(self._seen)):
            return None
        try:
            return self._claim(self._seen)
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            return None

    def _read_and_claim(self) -> Lease | None:
        lease = self._client.get(LEASES, self._key)
        if lease and lease.spec.holder_identity and not self._is_ours(lease):
            if self._is_ours(self._seen):
                self._renewed = float("-inf")
                raise LeaseLostError(f"{lease.spec.holder_identity} took the Lease {self._key}")
            if not self._seen or self._seen.spec != lease.spec:
                self._seen, self._seen_since = lease, self._now()
            if self._now() < self._seen_since + lease.spec.lease_duration_seconds:
                return None
        return self._claim(lease)

    def _claim(self, lease: Lease | None) -> Lease:
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        spec = {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": self._timing.lease,
            "renewTime": now,
        }
        if not self._is_ours(lease):
            transitions = lease.spec.lease_transitions + 1 if lease else 0
            spec |= {"acquireTime": now, "leaseTransitions": transitions}
        if lease:
            return self._client.patch(LEASES, lease, {"metadata": self._labels, "spec": spec})
        metadata = {**self._key._asdict(), **self._labels}
        return self._client.create(LEASES, {"metadata": metadata, "spec": spec})
