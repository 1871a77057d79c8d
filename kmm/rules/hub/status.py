"""A ManagedClusterModule's status. Its size is bounded, whatever the number of clusters."""

from collections.abc import Collection, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from informers.writes import Action, Event, Patch, Write
from kmm.api.hub import MANAGED_CLUSTER_MODULES, FleetStatus, ManagedClusterModule
from kmm.api.module import Condition
from kmm.api.ocm import ManifestWork
from kmm.rules.hub import coming
from kmm.rules.hub.plan import FleetPlan
from kmm.rules.hub.results import ClusterResult
from kmm.rules.hub.states import ClusterState
from kmm.rules.module.conditions import (
    NOT_STALLED,
    UP_TO_DATE,
    Problem,
    as_conditions,
    count_of,
    name_by_detail,
)
from kmm.rules.text import join_first, truncate

_NEEDS_A_PERSON = (
    "InvalidSpec",
    ClusterState.ROLLOUT_FAILED,
    ClusterState.DEADLINE_EXCEEDED,
    ClusterState.NO_NODES_LEFT,
    ClusterState.REMOVAL_HELD,
    ClusterState.NEEDS_REBOOT,
    ClusterState.NO_CANARY,
    ClusterState.UNKNOWN_ARCHITECTURE,
)


def fleet_status(
    fleet: ManagedClusterModule,
    plan: FleetPlan,
    works: Collection[ManifestWork],
    problems: Iterable[Problem],
    now: str,
) -> FleetStatus:
    by_state = _by_state(plan.results)
    found = [*(p for state, p in by_state.items() if not state.settled), *problems]
    stopped = list(_stops(fleet, plan, by_state.keys()))
    moving = [
        problem
        for state, problem in by_state.items()
        if state.progressing and not (stopped and state is ClusterState.WAITING_FOR_TURN)
    ]
    ready = sum(each.state is ClusterState.READY for each in plan.results)
    settled = Problem(
        "AllClustersReady" if ready else "NoClustersSelected",
        f"ready on {count_of(ready, 'cluster')}",
    )
    notes = [by_state[state] for state in by_state if state is ClusterState.ARCHITECTURE_ASSUMED]
    failures, waits = ([p for p in found if p.failed is failed] for failed in (True, False))
    rows = {
        "Ready": (not found, (failures + stopped + waits or [settled]) + notes),
        "Progressing": (bool(moving), moving or stopped or waits or failures[:1] or [settled]),
        "Degraded": (bool(failures), failures or [Problem("NoFailures", "nothing is failing")]),
        **_for_kstatus(failures + stopped + waits),
    }
    if fleet.spec.module_spec.prepares_kernels:
        rows[coming.CONDITION] = (not plan.coming, coming.findings(plan.coming))
    stored = (c for c in fleet.status.conditions if c.type in rows or c.type != coming.CONDITION)
    return FleetStatus(
        number_desired=len(works),
        number_applied=sum(work.has("Applied") for work in works),
        number_degraded=sum(work.has("Degraded") for work in works),
        number_ready=ready,
        number_failed=sum(each.state.failed for each in plan.results),
        observed_generation=fleet.metadata.generation,
        conditions=as_conditions(rows, stored, fleet.metadata.generation, now),
        rollout=plan.rollout,
    )


def frozen_status(
    fleet: ManagedClusterModule, problems: Sequence[Problem], now: str
) -> FleetStatus:
    """Say why the hub leaves every cluster as it is."""
    rows = {
        "Ready": (False, problems),
        "Progressing": (False, problems),
        "Degraded": (True, problems),
        **_for_kstatus(problems),
    }
    generation = fleet.metadata.generation
    conditions = as_conditions(rows, fleet.status.conditions, generation, now)
    return replace(fleet.status, observed_generation=generation, conditions=conditions)


def plan_status(fleet: ManagedClusterModule, status: FleetStatus) -> list[Write]:
    if status == fleet.status:
        return []
    body = {"status": status if status.rollout else _with_null_rollout(status)}
    patch = Patch(MANAGED_CLUSTER_MODULES, fleet, body, status=True, if_unchanged=False)
    old, new = _degraded(fleet.status), _degraded(status)
    actions = []
    if new and (old is None or old.reason != new.reason):
        event = Event(MANAGED_CLUSTER_MODULES, fleet, "Warning", new.reason, truncate(new.message))
        actions.append(Action("report failure", event.message, events=[event]))
    elif old and not new:
        event = Event(
            MANAGED_CLUSTER_MODULES, fleet, "Normal", "Recovered", f"{old.reason} is over"
        )
        actions.append(Action("report recovery", event.message, events=[event]))
    return [Write(patch, [fleet.metadata.key], actions)]


def _for_kstatus(problems: Sequence[Problem]) -> dict[str, tuple[bool, Sequence[Problem]]]:
    """Helm and Flux keep waiting while Reconciling is true, and give up on Stalled."""
    problems = [each for each in problems if each.reason != ClusterState.NODES_UNHEALTHY]
    final = [each for each in problems if each.reason in _NEEDS_A_PERSON][:1]
    return {
        "Reconciling": (bool(problems) and not final, problems[:1] or [UP_TO_DATE]),
        "Stalled": (bool(final), final or [NOT_STALLED]),
    }


def _with_null_rollout(status: FleetStatus) -> object:
    return {**msgspec.to_builtins(status), "rollout": None}


def _degraded(status: FleetStatus) -> Condition | None:
    return next((c for c in status.conditions if (c.type, c.status) == ("Degraded", "True")), None)


def _by_state(results: Iterable[ClusterResult]) -> dict[ClusterState, Problem]:
    """Sum up the clusters in each state, the most pressing state first."""
    clusters: dict[ClusterState, dict[str, list[str]]] = {}
    for result in results:
        for state, detail in result.findings:
            clusters.setdefault(state, {}).setdefault(detail, []).append(result.name)
    return {
        state: Problem(state, name_by_detail(clusters[state], "cluster"), state.failed)
        for state in ClusterState
        if state in clusters
    }


def _stops(
    fleet: ManagedClusterModule, plan: FleetPlan, states: Collection[ClusterState]
) -> Iterable[Problem]:
    """Say why no further cluster gets its turn."""
    if plan.gate.halted:
        message = f"no further cluster gets the edit, since {join_first(plan.gate.failed)} failed"
        yield Problem("Halted", f"{message}; correct the spec, or retry")
    elif fleet.spec.module_spec.upgrade_policy.paused and ClusterState.WAITING_FOR_TURN in states:
        yield Problem("Paused", "no further cluster gets the edit")
    elif plan.gate.silent and len(plan.gate.silent) == plan.gate.upgrading:
        message = f"{join_first(plan.gate.silent)} went silent after fetching the edit"
        yield Problem("Unreachable", f"{message}; a retry goes on without it")
