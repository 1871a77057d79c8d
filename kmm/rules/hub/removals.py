"""Takes a Module from a cluster, and holds that back where it looks like a mistake.

Every ManifestWork orphans its Module, so that losing the ManifestWork takes nothing from a node. A
removal therefore has two steps: the ManifestWork is made to own the Module, and it is deleted once
OCM's agent has applied that.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated

import msgspec

from informers.resource import Value
from informers.writes import Action, Delete, Patch, Write
from kmm import labels
from kmm.api.hub import MANAGED_CLUSTER_MODULES, ManagedClusterModule
from kmm.api.ocm import AGENT_FINALIZER, MANIFEST_WORKS, OWN, ManifestWork
from kmm.rules import names
from kmm.rules.hub.feedback import read_report
from kmm.rules.hub.results import ClusterResult
from kmm.rules.hub.states import ClusterFinding, ClusterState
from kmm.rules.rollout.removals import allowance

PERIOD = timedelta(minutes=10)
SETTLING = timedelta(seconds=2)
"""Labels that one command removes vanish one by one. The first must not slip through alone."""
_NO_LIMIT = "100%"
_Time = Annotated[datetime, msgspec.Meta(tz=True)]


@dataclass(frozen=True, slots=True)
class Departure:
    """A ManifestWork whose Module is no longer wanted."""

    work: ManifestWork
    cause: str
    always_held: bool = False
    """The edit would leave the Module nowhere, so it needs an approval in a fleet of any size."""

    @property
    def cluster(self) -> str:
        return self.work.metadata.namespace

    @property
    def begun(self) -> bool:
        return self.work.metadata.deleting or self.work.spec.delete_option == OWN


class RemovalLog(Value, frozen=True):
    """An annotation of the ManagedClusterModule, since a removal leaves nothing else behind."""

    recent: dict[str, _Time] = {}
    """When each cluster's removal was let through without an approval."""
    settling: str = ""
    """A hash of the clusters that are about to be let through."""
    settling_since: _Time | None = None


@dataclass(frozen=True, slots=True)
class Permission:
    granted: Collection[str]
    log: RemovalLog
    refusal: str = ""
    """Why the other clusters are held. Empty while they only settle."""


def decide(
    fleet: ManagedClusterModule,
    departures: Sequence[Departure],
    clusters: Collection[str],
    now: datetime,
) -> Permission:
    """Say which removals may begin. `clusters` are all those that have a ManifestWork."""
    limit, log = fleet.spec.max_removals, _read_log(fleet)
    recent = {name: at for name, at in log.recent.items() if now < at + PERIOD}
    pending = {each.cluster: each for each in departures if not each.begun}
    approved = pending.keys() if limit == _NO_LIMIT else pending.keys() & approved_clusters(fleet)
    waiting = pending.keys() - approved
    if not waiting:
        return Permission(approved, RemovalLog(recent))

    total = len({*clusters, *recent})
    allowed = allowance(limit, total)
    if any(pending[name].always_held for name in waiting):
        return Permission(approved, RemovalLog(recent), "that unloads the driver everywhere")
    if (count := len(waiting | recent.keys())) > allowed:
        refusal = f"that makes {count} in ten minutes, and maxRemovals allows {allowed}"
        return Permission(approved, RemovalLog(recent), refusal)

    settling = names.digest(sorted(waiting))
    since = (log.settling == settling and log.settling_since) or now
    if now < since + SETTLING:
        return Permission(approved, RemovalLog(recent, settling, since))
    # A removal whose write fails comes here again, and keeps the time that it was given.
    logged = {name: now for name in waiting if name not in recent or recent[name] <= since}
    return Permission(set(pending), RemovalLog(recent | logged, settling, since))


def due_times(log: RemovalLog) -> Iterator[datetime]:
    yield from (at + PERIOD for at in log.recent.values())
    if log.settling_since:
        yield log.settling_since + SETTLING


def plan_log(
    fleet: ManagedClusterModule, departures: Sequence[Departure], log: RemovalLog
) -> Iterator[Write]:
    """Store the log, and strike from the approval the clusters that do not wait for it."""
    unspent = approved_clusters(fleet) & {each.cluster for each in departures if not each.begun}
    notes: dict[str, str | None] = {}
    if unspent != approved_clusters(fleet):
        notes[labels.APPROVE_REMOVAL] = approval_of(unspent) or None
    if log != _read_log(fleet):
        empty = log == RemovalLog()
        notes[labels.FLEET_REMOVALS] = None if empty else msgspec.json.encode(log).decode()
    if notes:
        patch = Patch(MANAGED_CLUSTER_MODULES, fleet, {"metadata": {"annotations": notes}})
        yield Write(patch, [fleet.metadata.key])


def plan_removal(fleet: ManagedClusterModule, departure: Departure) -> Iterator[Write]:
    """Take the next step of a removal that is permitted."""
    work, subjects = departure.work, [fleet.metadata.key]
    if work.metadata.deleting:
        return
    if work.module and not departure.begun:
        action = Action("remove Module", departure.cause, _fields(fleet, work))
        patch = Patch(MANIFEST_WORKS, work, {"spec": {"deleteOption": OWN}})
        yield Write(patch, subjects, [action], independent=True)
    elif not _awaited(work):
        yield Write(Delete(MANIFEST_WORKS, work, if_unchanged=True), subjects, independent=True)


def plan_detached(fleet: ManagedClusterModule, work: ManifestWork) -> Iterator[Write]:
    """No agent would hear of a removal, so a cluster that has left the hub keeps its Module."""
    if not work.metadata.deleting:
        action = Action("forget cluster", "its ManagedCluster is gone", _fields(fleet, work))
        yield Write(Delete(MANIFEST_WORKS, work), [fleet.metadata.key], [action], independent=True)


def describe(fleet: ManagedClusterModule, departure: Departure, refusal: str) -> ClusterResult:
    work, cause = departure.work, departure.cause
    if refusal:
        remedy = f"undo the change, or run kmm hub approve {fleet.metadata.name}"
        finding = ClusterFinding(ClusterState.REMOVAL_HELD, f"{cause}, but {refusal}; {remedy}")
    else:
        awaited = _awaited(work) if departure.begun and not work.metadata.deleting else ""
        finding = ClusterFinding(ClusterState.REMOVING, f"{cause}; {awaited}".removesuffix("; "))
    revision = work.metadata.annotations.get(labels.FLEET_REVISION, "")
    return ClusterResult(departure.cluster, (finding,), revision, nodes=read_report(work).nodes)


def approval_of(clusters: Collection[str]) -> str:
    return ",".join(sorted(clusters))


def approved_clusters(fleet: ManagedClusterModule) -> set[str]:
    return set(fleet.metadata.annotations.get(labels.APPROVE_REMOVAL, "").split(",")) - {""}


def _awaited(work: ManifestWork) -> str:
    """Say why deleting the ManifestWork now would leave its Module behind."""
    # The agent applies nothing before it has added its finalizer.
    if work.module is None or AGENT_FINALIZER not in work.metadata.finalizers:
        return ""
    if work.applied is None:
        return "OCM's agent has yet to hear of it"
    if work.applied.status != "True" and work.has("Available"):
        return f"OCM's agent cannot take the Module over: {read_report(work).refusal}"
    return ""


def _read_log(fleet: ManagedClusterModule) -> RemovalLog:
    try:
        annotation = fleet.metadata.annotations.get(labels.FLEET_REMOVALS, "")
        return msgspec.json.decode(annotation, type=RemovalLog)
    except msgspec.DecodeError:
        return RemovalLog()


def _fields(fleet: ManagedClusterModule, work: ManifestWork) -> dict[str, str]:
    return {"managed_cluster_module": fleet.metadata.name, "cluster": work.metadata.namespace}
