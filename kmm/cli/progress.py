"""kmm rollout status: follow a Module until its nodes run its spec, or it is clear they won't."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

import click
from msgspec.structs import replace
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from informers.resource import Key, Value
from kmm import labels
from kmm.api.module import Condition
from kmm.cli.cluster import ClusterState
from kmm.cli.leader import Leadership, describe_vacancy
from kmm.cli.report import COMPUTED_STATES, further_problems, is_true, observed, reported_problems
from kmm.cli.target import Target
from kmm.cli.terminal import dump, plain, show, styled
from kmm.rules.module.conditions import UP_TO_DATE, describe_failure
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.assignment import Purpose
from kmm.rules.node.model import NodePlan
from kmm.rules.states import OWN_FAULTS, Reason, State
from kmm.rules.text import join_first

MAX_LINES = 12
_SHOWN_OTHERWISE = ("RolloutFailed", "Paused", "WaitingForWindow")
_PHASES = {
    "Pulling": "its images are being pulled",
    "Draining": "the users of its devices must leave",
    "Reloading": "its driver or plugin is being replaced",
    "Verifying": "it is healthy, and must stay so for minReadySeconds",
    "Done": "its upgrade taint is being lifted",
}


class Wait(Value, frozen=True):
    nodes: tuple[str, ...]
    """Empty for what holds up the whole Module."""
    reason: str
    detail: str


class Progress(Value, frozen=True):
    updated: int
    total: int
    waits: tuple[Wait, ...]
    done: bool
    failure: str
    next_window: datetime | None = None
    unhealthy: tuple[str, ...] = ()
    """The nodes with a fault of their own, for which the rollout does not wait."""


def follow(target: Target, name: str, watch: bool, timeout: float, output: str | None) -> None:
    meta = target.module(name).metadata
    key, cluster, deadline = meta.key, ClusterState(target), Deadline()
    leadership = Leadership(target.client)
    with _display(key, output) as display:
        last = None
        for _ in cluster.follow(timeout):
            module = cluster.caches.resolve(key)
            if module.module is None or module.gone or module.module.metadata.uid != meta.uid:
                raise click.ClickException(f"{key} has been deleted")
            plans = {each.node.metadata.name: each.plan(key) for each in cluster.snapshots(key)}
            progress = measure(module, plans, deadline)
            if vacancy := leadership.vacancy():
                no_leader = Wait((), "NoLeader", describe_vacancy(vacancy))
                progress = replace(progress, waits=(no_leader, *progress.waits))
            if progress != last:
                display(last := progress)
            if progress.failure:
                raise click.ClickException(plain(f"{key} failed: {progress.failure}"))
            if progress.done or not watch:
                return
        raise click.ClickException(f"timed out waiting for {key}")


class Deadline:
    """The rollout has a deadline only for a node that it reloads. This one is for the rest."""

    def __init__(self) -> None:
        self._stuck_at: object = None
        self._since = 0.0

    def is_over(self, stuck_at: object, seconds: float) -> bool:
        """Whether `stuck_at` has been the same, and not None, for so many seconds."""
        if stuck_at is None or stuck_at != self._stuck_at:
            self._stuck_at, self._since = stuck_at, time.monotonic()
        return stuck_at is not None and time.monotonic() - self._since >= seconds


def measure(module: ResolvedModule, plans: dict[str, NodePlan], deadline: Deadline) -> Progress:
    assert module.module is not None
    rollout, policy = module.rollout, module.policy
    upgrades = {node: each for node, each in module.upgrades.items() if not each.repair}
    conditions = module.module.status.conditions
    others = {node: plan for node, plan in plans.items() if node not in upgrades}
    unhealthy = _own_faults(conditions, others)
    updated = sum(
        (plan.state if node in unhealthy else plan.shown.state) is State.READY
        for node, plan in others.items()
    )
    shown = (plan.shown.state for plan in others.values())
    total = len(upgrades) + sum(state is State.READY or not state.settled for state in shown)
    if module.problems:
        return Progress(0, total, (), False, "; ".join(module.problems))
    if not _status_is_up_to_date(module):
        wait = Wait((), "Waiting", "for the manager to take up the latest change")
        return Progress(0, total, (wait,), False, "")

    failure = ""
    turns = (plan.turn for plan in others.values() if plan.state is not State.DEFERRED)
    going_back = any(turn and turn.purpose is Purpose.TAKE_BACK for turn in turns)
    reloading = any(upgrade.phase != "Pulling" for upgrade in upgrades.values())
    # A node's own fault comes last in Degraded, and is never the reason of Reconciling.
    fails = _reason(conditions, "Degraded") == _reason(conditions, "Reconciling")
    stuck = fails and not reloading and not policy.paused
    stuck_at = (module.module.metadata.generation, updated) if stuck else None
    if rollout and rollout.failure and not upgrades and not going_back:
        failure = "it was aborted" if rollout.aborted else describe_failure(rollout.failure)
    elif deadline.is_over(stuck_at, policy.progress_deadline_seconds):
        failure = "".join(f"{p.reason}: {p.message}" for p in reported_problems(conditions)[:1])
    is_finished = all(
        not _awaits_its_turn(plan) if node in unhealthy else plan.shown.state.settled
        for node, plan in others.items()
    )
    is_excused = unhealthy and _reason(conditions, "Reconciling") == UP_TO_DATE.reason
    is_reported = bool(is_excused or is_true(conditions, "Ready"))
    done = is_finished and is_reported and not (upgrades or failure)
    next_window = rollout.next_window if rollout and not done else None
    waits = tuple(_waits(module, others))
    return Progress(updated, total, waits, done, failure, next_window, tuple(unhealthy))


def _own_faults(conditions: tuple[Condition, ...], plans: dict[str, NodePlan]) -> list[str]:
    """Until its deadline, only the manager knows whether a fault is the node's or the edit's."""
    is_excused = _reason(conditions, "Reconciling") == UP_TO_DATE.reason
    is_known = not is_true(conditions, "Ready")
    return [
        node
        for node, plan in plans.items()
        if plan.shown.state in OWN_FAULTS or (plan.fault and is_known and is_excused)
    ]


def _awaits_its_turn(plan: NodePlan) -> bool:
    """A broken node is upgraded too, unless it has had its try."""
    return plan.turn is not None and not plan.turn.repair and plan.state is not State.DEFERRED


def _reason(conditions: tuple[Condition, ...], kind: str) -> str:
    return next((each.reason for each in conditions if each.type == kind), f"no {kind}")


def _status_is_up_to_date(module: ResolvedModule) -> bool:
    """Whether the status is about the latest edit, retry and abort."""
    if module.module is None or module.frozen or not observed(module.module):
        return False
    if module.rollout is None:
        return not module.rolling
    abort = module.module.metadata.annotations.get(labels.ROLLOUT_ABORT)
    return module.rollout.aborted or abort != module.attempt


def _waits(module: ResolvedModule, others: dict[str, NodePlan]) -> Iterator[Wait]:
    assert module.module is not None
    if module.rollout and module.policy.paused:
        yield Wait((), "Paused", "no more nodes start until `kmm rollout resume`")
    if (opening := module.rollout and module.rollout.next_window) and any(
        plan.turn for plan in others.values()
    ):
        yield Wait((), "WaitingForWindow", f"the next window opens at {opening:%FT%TZ}")
    for problem in further_problems(module.module.status.conditions, COMPUTED_STATES):
        if problem.reason not in _SHOWN_OTHERWISE:
            yield Wait((), problem.reason, problem.message)
    for node, upgrade in module.upgrades.items():
        phase = f"RollingBack/{upgrade.phase}" if upgrade.rolling_back else upgrade.phase
        phase = f"{State.REPAIRING}/{upgrade.repair}/{phase}" if upgrade.repair else phase
        yield Wait((node,), phase, upgrade.waiting_for or _PHASES[upgrade.phase])
    groups: dict[Reason, list[str]] = {}
    for node, plan in others.items():
        is_quiet = plan.shown.state in (State.READY, State.NOT_SELECTED)
        if not is_quiet and node not in module.upgrades:
            groups.setdefault(plan.shown, []).append(node)
    for why in sorted(groups, key=lambda g: (not g.state.failed, g.state.settled, g)):
        yield Wait(tuple(groups[why]), *why)


def _headline(key: Key, progress: Progress) -> str:
    counts = f"{progress.updated} of {progress.total} nodes updated"
    counts += f"; unhealthy: {join_first(progress.unhealthy)}" if progress.unhealthy else ""
    return f"{key} is rolled out: {counts}" if progress.done else f"{key}: {counts}"


def _lines(progress: Progress) -> list[str]:
    lines = [
        "  " + ": ".join(filter(None, (join_first(wait.nodes, most=3), wait.reason, wait.detail)))
        for wait in progress.waits
    ]
    if len(lines) > MAX_LINES:
        lines[MAX_LINES:] = [f"  and {len(lines) - MAX_LINES} more; `kmm status` has every node"]
    return lines


@contextmanager
def _display(key: Key, output: str | None) -> Iterator[Callable[[Progress], None]]:
    console, shown = Console(), set[str]()

    def log(progress: Progress) -> None:
        lines = [_headline(key, progress), *_lines(progress)]
        show(*(line for line in lines if line not in shown))
        shown.clear()
        shown.update(lines)

    def redraw(progress: Progress) -> None:
        top, total = Table.grid(padding=(0, 2)), progress.total or 1
        filled = total if progress.done else progress.updated
        top.add_row(ProgressBar(total, filled, width=24), styled(_headline(key, progress), "bold"))
        live.update(Group(top, *map(styled, _lines(progress))), refresh=True)

    if output:
        yield lambda progress: dump(progress, output)
    elif console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            yield redraw
    else:
        yield log
