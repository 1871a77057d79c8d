"""Time without a clock, so that states which differ only in when they came about are equal.

It is always NOW. A timer has either just been set or has run out. A finding's time is only ever
compared with another's, so it is replaced by its rank.
"""

from datetime import UTC, datetime, timedelta
from functools import cache

from msgspec.structs import replace

from kmm.rules.node.assignment import Failed, NoVerdict, Passed, Reloading, Verifying

NOW = datetime(2030, 1, 1, tzinfo=UTC)
LONG_AGO, LATER = NOW - timedelta(days=1), NOW + timedelta(days=1)


def without_history(assignment):
    """Drop how long a node must wait after a verdict, and the words for why."""
    verdict = assignment and assignment.verdict
    if not isinstance(verdict, Failed | NoVerdict):
        return assignment
    retry_at = verdict.retry_at and (LATER if verdict.retry_at > NOW else LONG_AGO)
    tries = {"tries": 1} if isinstance(verdict, NoVerdict) else {}
    return replace(assignment, verdict=replace(verdict, message="", retry_at=retry_at, **tries))


@cache
def after_min_ready(machine):
    upgrade = machine.assignment and machine.assignment.upgrade
    if upgrade and isinstance(upgrade.phase, Verifying) and upgrade.phase.healthy_since:
        return _with_phase(machine, healthy_since=LONG_AGO)
    return machine


@cache
def after_deadline(machine):
    machine = after_min_ready(machine)
    assignment = machine.assignment
    if assignment and assignment.retry_at:
        verdict = replace(assignment.verdict, retry_at=LONG_AGO)
        machine = machine.but(assignment=replace(assignment, verdict=verdict))
    phase = assignment and assignment.upgrade and assignment.upgrade.phase
    is_running = isinstance(phase, Reloading) and not phase.paused_at
    return _with_phase(machine, started_at=LONG_AGO) if is_running else machine


def _with_phase(machine, **changes):
    upgrade = machine.assignment.upgrade
    upgrade = replace(upgrade, phase=replace(upgrade.phase, **changes))
    return machine.but(assignment=replace(machine.assignment, upgrade=upgrade))


def ranked(state):
    """Return the state with the times of its findings and upgrades replaced by their ranks."""
    ranks = _ranks(_times_in_ledger(state.module), *map(_times_on_node, state.machines))
    if not ranks:
        return state
    machines = tuple(_rank_on_node(each, ranks) for each in state.machines)
    return replace(state, module=_rank_in_ledger(state.module, ranks), machines=machines)


@cache
def _ranks(*times):
    in_order = sorted(frozenset().union(*times))
    ranks = [LONG_AGO + timedelta(seconds=rank) for rank in range(len(in_order))]
    return None if ranks == in_order else frozenset(zip(in_order, ranks, strict=True))


@cache
def _times_in_ledger(module):
    return frozenset(each.at for *_, page in module.revisions for each in page.findings)


@cache
def _times_on_node(machine):
    assignment, times = machine.assignment, set()
    if assignment and assignment.upgrade:
        times.add(assignment.upgrade.began)
    if assignment and isinstance(assignment.verdict, Passed | Failed):
        times.add(assignment.verdict.finding.at)
    return frozenset(times)


def _ranked(finding, ranks):
    return replace(finding, at=dict(ranks)[finding.at])


@cache
def _rank_in_ledger(module, ranks):
    revisions = (
        (name, number, replace(page, findings=tuple(_ranked(f, ranks) for f in page.findings)))
        for name, number, page in module.revisions
    )
    return module.but(revisions=tuple(revisions))


@cache
def _rank_on_node(machine, ranks):
    if not _times_on_node(machine):
        return machine
    upgrade, verdict = machine.assignment.upgrade, machine.assignment.verdict
    if upgrade:
        upgrade = replace(upgrade, began=dict(ranks)[upgrade.began])
    if isinstance(verdict, Passed | Failed):
        verdict = replace(verdict, finding=_ranked(verdict.finding, ranks))
    return machine.but(assignment=replace(machine.assignment, upgrade=upgrade, verdict=verdict))
