"""One cluster's turn in a Progressive rollout. It is kept on the cluster's ManifestWork."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from informers.resource import Value
from kmm.api.hub import Progressive
from kmm.rules.durations import parse_duration
from kmm.rules.hub.feedback import Report
from kmm.rules.hub.states import ClusterState
from kmm.rules.rollout.admission import count


class ClusterTurn(Value, frozen=True):
    revision: str
    previous: str
    """The revision that the cluster had before."""
    retry: str = ""
    """The ManagedClusterModule's retry annotation when the turn began."""
    retried_attempt: str = ""
    """The spoke's failure that this turn retries, and which it may report for a while yet."""
    started_at: datetime | None = None
    """Unset while the rollout is paused, so that the deadline starts again afterwards."""
    must_keep_nodes: bool = False
    """The cluster had nodes. A Module with none is Ready too, as after a mistyped selector."""
    loss_accepted: bool = False
    """This turn retries one that failed for that, so the revision may leave any cluster empty."""
    faulty_before: int = 0
    """How many of its nodes were broken when the turn began. Any more count against the edit."""
    received: bool = False
    upgraded_a_node: bool = False
    """Kept here, since a spoke forgets it when its mappings change."""
    healthy_since: datetime | None = None
    finished: bool = False
    failure: ClusterState | None = None
    """Kept here, so that a halt lasts while the spoke's report is out of date."""

    @property
    def is_open(self) -> bool:
        return not (self.finished or self.failure)

    @property
    def succeeded(self) -> bool:
        return self.finished and not self.failure


@dataclass(frozen=True, slots=True)
class Pace:
    """A valid spec.rolloutStrategy.progressive, worked out for a number of clusters."""

    concurrency: int
    tolerated_failures: int
    soak: timedelta
    deadline: timedelta | None

    @staticmethod
    def of(settings: Progressive, clusters: int) -> "Pace":
        deadline = settings.progress_deadline.removeprefix("None") or "0"
        return Pace(
            max(1, count(settings.max_concurrency, clusters)),
            count(settings.max_failures, clusters),
            parse_duration(settings.min_success_time or "0"),
            parse_duration(deadline) or None,
        )


def advance(
    turn: ClusterTurn, report: Report | None, pace: Pace, paused: bool, now: datetime
) -> ClusterTurn:
    """Take in what the cluster says. An unreachable one says nothing, whatever it said last."""
    if report is None:
        turn = turn if turn.finished else replace(turn, healthy_since=None)
    elif is_about_turn(turn, report):
        turn = _hear(turn, report, now)
    if not turn.is_open:
        return turn

    turn = replace(turn, started_at=None if paused else turn.started_at or now)
    due = due_at(turn, pace)
    if due is None or now < due:
        return turn
    if turn.healthy_since is None:
        return replace(turn, failure=ClusterState.DEADLINE_EXCEEDED)
    return replace(turn, finished=True) if report and report.healthy else turn


def due_at(turn: ClusterTurn, pace: Pace) -> datetime | None:
    """Return when an open turn's soak is over, or else its deadline."""
    if turn.healthy_since:
        return turn.healthy_since + pace.soak
    return turn.started_at + pace.deadline if turn.started_at and pace.deadline else None


def is_about_turn(turn: ClusterTurn | None, report: Report) -> bool:
    """Whether the report is about the Module, and the retry, that the cluster was last sent."""
    if report.refusal:
        return True
    retried = turn.retried_attempt if turn else ""
    retry_unseen = retried and report.failed_attempt == retried
    return report.current and not retry_unseen


def _hear(turn: ClusterTurn, report: Report, now: datetime) -> ClusterTurn:
    has_upgraded = turn.upgraded_a_node or report.upgraded_a_node
    turn = replace(turn, upgraded_a_node=has_upgraded and not report.has_only_faulty_nodes)
    if report.healthy and turn.must_keep_nodes and not (report.selects_nodes or turn.finished):
        return replace(turn, healthy_since=None, failure=ClusterState.NO_NODES_LEFT)
    if report.healthy and report.faulty_nodes <= turn.faulty_before:
        return replace(turn, healthy_since=turn.healthy_since or now, failure=None)
    found = report.failure
    failure = found.state if found and found.state != ClusterState.NO_KERNEL_MAPPING else None
    if failure is None and report.failed_nodes > turn.faulty_before:
        failure = ClusterState.DEGRADED
    if failure is None and turn.failure == ClusterState.DEADLINE_EXCEEDED:
        failure = turn.failure
    return replace(
        turn, failure=failure, healthy_since=turn.healthy_since if turn.finished else None
    )
