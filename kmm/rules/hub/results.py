"""What there is to say of each cluster, for the conditions and for `kmm hub status`."""

from collections.abc import Iterator
from dataclasses import dataclass

from kmm import labels
from kmm.rules.hub import rollout, turns
from kmm.rules.hub.claims import MAX_VALUE
from kmm.rules.hub.cluster import Context, Standing
from kmm.rules.hub.delivery import Delivery
from kmm.rules.hub.feedback import Report
from kmm.rules.hub.rollout import Gate
from kmm.rules.hub.states import ClusterFinding, ClusterState
from kmm.rules.hub.turns import ClusterTurn
from kmm.rules.text import join_first

_UNWRITTEN = "the hub has yet to write its ManifestWork"


@dataclass(frozen=True, slots=True)
class ClusterResult:
    name: str
    findings: tuple[ClusterFinding, ...]
    """The most pressing first. There is at least one."""
    revision: str = ""
    """The one in its ManifestWork, whatever is about to be written there."""
    kernels: tuple[str, ...] = ()
    nodes: tuple[int, int] | None = None
    """How many nodes have the Module, and how many should."""

    @property
    def state(self) -> ClusterState:
        return self.findings[0].state


def describe(context: Context, gate: Gate, standing: Standing) -> ClusterResult:
    found = {*_of_claims(standing), *_of_images(standing), *_of_module(context, gate, standing)}
    if all(each.state.settled for each in found):
        found.add(ClusterFinding(ClusterState.READY))
    return ClusterResult(
        standing.name,
        tuple(sorted(found, key=lambda each: (each.state.rank, each.detail))),
        standing.had.delivery.revision if standing.had else "",
        tuple(standing.claimed.kernels),
        standing.report.nodes,
    )


def _of_claims(standing: Standing) -> Iterator[ClusterFinding]:
    if not standing.claimed.kernels:
        detail = (
            f"it has no claim {labels.KERNELS_CLAIM}; check that KMM runs there with"
            " controller.managed, and that the cluster has no more than 20 claims"
        )
        yield ClusterFinding(ClusterState.NO_CLAIM, detail)
    if standing.claimed.full:
        detail = f"its kernels fill the claim's {MAX_VALUE} characters, so some may be left out"
        yield ClusterFinding(ClusterState.CLAIM_FULL, detail)


def _of_images(standing: Standing) -> Iterator[ClusterFinding]:
    have = standing.kept.delivery.mappings if standing.kept else {}
    for offer in standing.all_offers:
        if offer.obstacle and offer.mapping != have.get(offer.mapping.literal):
            yield offer.obstacle
        if offer.note:
            yield offer.note
    # One unmapped kernel is no fault: the claim also names those of nodes that are not selected.
    if standing.offers and standing.upgraded is None and not any(standing.offers.values()):
        detail = f"no kernel mapping matches {join_first(standing.offers)}"
        yield ClusterFinding(ClusterState.NO_KERNEL_MAPPING, detail)


def _of_module(context: Context, gate: Gate, standing: Standing) -> Iterator[ClusterFinding]:
    report, turn = standing.report, rollout.current_turn(context, standing)
    if turn and turn.failure:
        yield _failure_of(turn.failure, standing)
    if not standing.reachable:
        holds_turn = turn is not None and turn.is_open
        detail = "it went silent in its turn, and holds up the rollout until a retry"
        yield ClusterFinding(ClusterState.UNREACHABLE, detail if holds_turn else "it is skipped")
        return
    if standing.leaving:
        yield ClusterFinding(
            ClusterState.REMOVING, "the cluster or its ManifestWork is being deleted"
        )
        return
    if context.pace and rollout.needs_turn(context, standing):
        yield _wait_for_turn(gate, standing)
    if standing.kept is None or (turn and turn.failure):
        return

    unchanged = standing.had is not None and standing.had.delivery == standing.kept.delivery
    if unchanged and (failure := _reported_failure(report, turn, standing.kept.delivery)):
        yield failure
    if report.refusal and unchanged:
        return
    if report.unhealthy_nodes:
        yield report.unhealthy_nodes
    if turn and turn.is_open:
        yield (
            _progress_of(turn, standing)
            if unchanged
            else ClusterFinding(ClusterState.UPGRADING, _UNWRITTEN)
        )
    elif not (unchanged and report.healthy) or _may_have_unhealthy_nodes(report):
        yield ClusterFinding(ClusterState.APPLYING, report.progress if unchanged else _UNWRITTEN)


def _may_have_unhealthy_nodes(report: Report) -> bool:
    """A node that has lost its devices has until its deadline, and is not ready meanwhile."""
    return report.faulty_nodes > 0 and not (report.is_ready or report.failed_nodes)


def _reported_failure(
    report: Report, turn: ClusterTurn | None, delivery: Delivery
) -> ClusterFinding | None:
    failure = report.failure
    if failure is None or not turns.is_about_turn(turn, report):
        return None
    # A spoke calls a kernel unmapped while the hub withholds it, which the image's state explains.
    explained = delivery.withheld and failure.state is ClusterState.NO_KERNEL_MAPPING
    return None if explained else failure


def _failure_of(state: ClusterState, standing: Standing) -> ClusterFinding:
    if state is ClusterState.NO_NODES_LEFT:
        detail = (
            "the edit leaves the Module on no node; correct the selector, or accept it by a retry"
        )
        return ClusterFinding(state, detail)
    said = standing.report.failure
    if said and said.state == state:
        return said
    return ClusterFinding(
        state, standing.report.progress if standing.reachable else "it went silent"
    )


def _progress_of(turn: ClusterTurn, standing: Standing) -> ClusterFinding:
    if turn.healthy_since:
        return ClusterFinding(ClusterState.SOAKING, f"healthy since {turn.healthy_since:%FT%TZ}")
    return ClusterFinding(ClusterState.UPGRADING, standing.report.progress)


def _wait_for_turn(gate: Gate, standing: Standing) -> ClusterFinding:
    hopeful = gate.canary_passed or gate.upgrading or gate.halted
    if hopeful or standing.kept is None or standing.report.has_conditions:
        return ClusterFinding(ClusterState.WAITING_FOR_TURN)
    detail = "it reports no conditions, so another cluster must prove the edit first"
    return ClusterFinding(ClusterState.NO_CANARY, detail)
