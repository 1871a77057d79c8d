"""Whether a manager is at work, by its Lease. Without one, nothing moves a node on."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime

from controllers.runtime.election import LEASES, Lease
from informers.client import Client
from informers.resource import Key, Value
from informers.transport import ApiError
from kmm import __version__, labels
from kmm.cli.terminal import warn

_USUAL_NAMESPACE = "kmm-operator-system"
_USUAL_NAMES = {"kmm.manager": "kmm.sigs.x-k8s.io", "kmm.hub": "kmm-hub.sigs.x-k8s.io"}
REFRESH_SECONDS = 5


class Vacancy(Value, frozen=True):
    lease: str
    since: datetime
    """When a manager last renewed it."""


class Leadership:
    def __init__(self, client: Client, program: str = "kmm.manager") -> None:
        self._client = client
        self._program = program
        self._vacancy: Vacancy | None = None
        self._next_read = 0.0

    def vacancy(self) -> Vacancy | None:
        """None also stands for not knowing: there is no Lease, or the user may not read it."""
        if time.monotonic() >= self._next_read:
            self._next_read = time.monotonic() + REFRESH_SECONDS
            with suppress(ApiError):
                leases = manager_leases(self._client, self._program)
                self._vacancy = vacancy_of(leases, server_time(self._client)) if leases else None
        return self._vacancy


def server_time(client: Client) -> datetime:
    """The clock of the user's machine may be further off than a Lease lasts."""
    return parsedate_to_datetime(client.transport.request("GET", "/version").headers["Date"])


def manager_leases(client: Client, program: str = "kmm.manager") -> list[Lease]:
    """A user who may not list Leases may still be able to read the one in the usual place."""
    try:
        return list(client.list(LEASES, labels=f"{labels.LEASE_OF}={program}"))
    except ApiError as error:
        if error.code != 403:
            raise
    lease = client.get(LEASES, Key(_USUAL_NAMESPACE, _USUAL_NAMES[program]))
    return [lease] if lease else []


def latest(leases: Sequence[Lease]) -> Lease | None:
    """Only the Lease that was renewed last counts. Others are left from earlier installations."""
    return max((each for each in leases if each.spec.renew_time), key=_renewed, default=None)


def _renewed(lease: Lease) -> datetime:
    return datetime.fromisoformat(lease.spec.renew_time or "")


def vacancy_of(leases: Sequence[Lease], now: datetime) -> Vacancy | None:
    lease = latest(leases)
    if lease is None:
        return None
    renewed = _renewed(lease)
    expiry = renewed + timedelta(seconds=lease.spec.lease_duration_seconds)
    if lease.spec.holder_identity and now <= expiry:
        return None
    return Vacancy(str(lease.metadata.key), renewed.replace(microsecond=0))


def describe_vacancy(vacancy: Vacancy) -> str:
    return (
        f"nobody holds the Lease {vacancy.lease} since {vacancy.since:%FT%TZ}, so no manager is"
        " at work: the states say what is due, not what is under way"
    )


def version_mismatch(lease: Lease | None) -> str:
    """Say so if the Lease's holder is of another release than this command."""
    if not (lease and lease.spec.holder_identity) or lease.spec.holder_version == __version__:
        return ""
    return (
        f"this is kmm {__version__}, but the manager is"
        f" {lease.spec.holder_version or 'an earlier release'}, whose rules may differ"
    )


def warn_of_another_version(client: Client, program: str) -> None:
    try:
        if mismatch := version_mismatch(latest(manager_leases(client, program))):
            warn(f"{mismatch}; use the kmm of the manager's release")
    except ApiError as error:
        if error.is_outage:
            raise  # The command would only wait as long again.
