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
from kmm import labels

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
                self._vacancy = vacancy_of(leases, self._server_time()) if leases else None
        return self._vacancy

    def _server_time(self) -> datetime:
        """The clock of the user's machine may be further off than a Lease lasts."""
        response = self._client.transport.request("GET", "/version")
        return parsedate_to_datetime(response.headers["Date"])


def manager_leases(client: Client, program: str = "kmm.manager") -> list[Lease]:
    """A user who may not list Leases may still be able to read the one in the usual place."""
    try:
        return list(client.list(LEASES, labels=f"{labels.LEASE_OF}={program}"))
    except ApiError as error:
        if error.code != 403:
            raise
    lease = client.get(LEASES, Key(_USUAL_NAMESPACE, _USUAL_NAMES[program]))
    return [lease] if lease else []


def vacancy_of(leases: Sequence[Lease], now: datetime) -> Vacancy | None:
    """Only the Lease that was renewed last counts. Others are left from earlier installations."""
    renewals = [(datetime.fromisoformat(t), each) for each in leases if (t := each.spec.renew_time)]
    if not renewals:
        return None
    renewed, lease = max(renewals, key=lambda renewal: renewal[0])
    expiry = renewed + timedelta(seconds=lease.spec.lease_duration_seconds)
    if lease.spec.holder_identity and now <= expiry:
        return None
    return Vacancy(str(lease.metadata.key), renewed.replace(microsecond=0))


def describe_vacancy(vacancy: Vacancy) -> str:
    return (
        f"nobody holds the Lease {vacancy.lease} since {vacancy.since:%FT%TZ}, so no manager is"
        " at work: the states say what is due, not what is under way"
    )
