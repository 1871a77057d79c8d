"""Keeps a ManagedClusterModule's ManifestWorks, revisions, images and status."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import structlog

from controllers.hub.caches import HubCaches, fleet_of
from controllers.hub.metrics import FleetMetrics
from controllers.runtime.controller import Watch, each, itself
from controllers.runtime.writer import Writer
from informers.reflector import UNSERVED_SECONDS
from informers.resource import Key
from kmm.api.hub import FleetStatus, ManagedClusterModule
from kmm.rules.hub.plan import plan_fleet
from kmm.rules.hub.status import fleet_status, frozen_status, plan_status
from kmm.rules.module.conditions import Problem
from kmm.rules.text import truncate
from kmm.rules.validation import hub_rules

log = structlog.get_logger()

_REMINDER_SECONDS = 60
COALESCE_SECONDS = 0.5
"""A pass looks at every cluster, so the reports that arrive within this time share one."""


class FleetReconciler:
    def __init__(self, caches: HubCaches, metrics: FleetMetrics, writer: Writer) -> None:
        self._caches = caches
        self._metrics = metrics
        self._writer = writer

    def watches(self) -> Iterable[Watch[Any, Key]]:
        caches = self._caches
        return [
            Watch(caches.fleets, itself),
            Watch(caches.clusters, each(caches.concerned_with), delay=COALESCE_SECONDS),
            Watch(caches.works, each(fleet_of), delay=COALESCE_SECONDS),
            Watch(caches.shared_configs, each(fleet_of), delay=COALESCE_SECONDS),
            Watch(caches.revisions, each(fleet_of)),
        ]

    def reconcile(self, key: Key) -> float | None:
        fleet, now = self._caches.fleets.get(key), f"{datetime.now(UTC):%FT%TZ}"
        if fleet is None:
            self._metrics.forget(key.name)
            self._caches.failures.forget(key)
            self._writer.apply(key, [])
            return self._writer.apply((key, "status"), []).requeue()
        if not fleet.metadata.deleting and (obstacles := self._obstacles(fleet)):
            again = UNSERVED_SECONDS / 5 if self._caches.missing_kinds else None
            return self._report(fleet, frozen_status(fleet, obstacles, now), again)

        view = self._caches.view(fleet)
        plan = plan_fleet(view)
        outcome = self._writer.apply(key, plan.writes)
        self._metrics.record(key.name, plan.results)
        self._caches.failures.record(key, "plan", outcome.failures)
        refused = self._caches.failures.of(key)
        status = fleet_status(fleet, plan, view.works.values(), refused, now)
        return outcome.requeue(self._report(fleet, status, plan.seconds_until_due))

    def _obstacles(self, fleet: ManagedClusterModule) -> list[Problem]:
        if missing := self._caches.missing_kinds:
            return [Problem("OCMNotInstalled", _without_ocm(missing), failed=True)]
        problems = hub_rules.problems(fleet)
        return [Problem("InvalidSpec", truncate(each), failed=True) for each in problems]

    def _report(
        self, fleet: ManagedClusterModule, status: FleetStatus, again: float | None
    ) -> float | None:
        scope = (fleet.metadata.key, "status")
        return self._writer.apply(scope, plan_status(fleet, status)).requeue(again)


class InstallationCheck:
    """Says in the log that OCM is missing, even if no ManagedClusterModule can show it."""

    def __init__(self, caches: HubCaches) -> None:
        self._caches = caches

    def watches(self) -> Iterable[Watch[Any, str]]:
        return []

    def reconcile(self, _: str) -> float | None:
        if not (missing := self._caches.missing_kinds):
            return None
        log.error(_without_ocm(missing))
        return _REMINDER_SECONDS


def _without_ocm(kinds: Iterable[str]) -> str:
    return (
        f"this cluster serves no {' or '.join(kinds)}: install the hub of Open Cluster Management"
        " (clusteradm init), and KMM goes on by itself"
    )
