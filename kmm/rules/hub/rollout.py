"""Which clusters get the latest revision now.

Under Progressive, one cluster at a time is the canary until one has upgraded a node and stayed
healthy. Then up to maxConcurrency go at once, and none does while too many have failed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kmm.rules.hub import cluster, proof
from kmm.rules.hub.cluster import Context, Standing
from kmm.rules.hub.delivery import is_unserved
from kmm.rules.hub.revisions import SpecRevision
from kmm.rules.hub.states import ClusterState
from kmm.rules.hub.turns import ClusterTurn
from kmm.rules.hub.works import ClusterAssignment


@dataclass(frozen=True, slots=True)
class Gate:
    canary_passed: bool
    failed: Sequence[str] = ()
    """The clusters whose turn has failed."""
    halted: bool = False
    upgrading: int = 0
    silent: Sequence[str] = ()
    """The upgrading clusters that are unreachable. The driver may be the cause."""


class RolloutStep(NamedTuple):
    gate: Gate
    standings: list[Standing]
    """With `kept` set to what each cluster gets."""
    complete: bool
    """The latest revision is proven, and no reachable cluster still has to take it."""


def roll_out(context: Context, standings: Sequence[Standing]) -> RolloutStep:
    if context.pace is None:
        return _all_at_once(context, standings)
    turns = [(each, turn) for each in standings if (turn := current_turn(context, each))]
    failed = [each.name for each, turn in turns if turn.failure]
    upgrading = [each for each, turn in turns if turn.is_open]
    gate = Gate(
        proof.canary_passed(context, standings),
        failed,
        halted=len(failed) > context.pace.tolerated_failures,
        upgrading=len(upgrading),
        silent=[each.name for each in upgrading if not each.reachable],
    )
    trusted = _trusted(context, gate, standings)
    standings = [_without_a_turn(context, each, trusted) for each in standings]

    present = (each for each in standings if each.reachable and not each.leaving)
    waiting = [each for each in present if needs_turn(context, each)]
    eligible = [each for each in waiting if gate.canary_passed or _can_be_canary(each)]
    limit = context.pace.concurrency if gate.canary_passed else 1
    free = 0 if gate.halted or context.paused else max(0, limit - gate.upgrading)
    chosen = {each.name for each in sorted(eligible, key=_order)[:free]}
    loss_accepted = any(_accepts_loss(context, each) for each in standings)
    return RolloutStep(
        replace(gate, upgrading=gate.upgrading + len(chosen)),
        [
            _begin_turn(context, s, loss_accepted) if s.name in chosen else _sparing_a_failure(s)
            for s in standings
        ],
        complete=gate.canary_passed and not (gate.halted or gate.upgrading or waiting),
    )


def current_turn(context: Context, standing: Standing) -> ClusterTurn | None:
    """Return the cluster's turn, unless an edit or a retry has overtaken it."""
    turn = standing.turn
    if turn is None or _is_retried(context, standing):
        return None
    # Until an edit has something new for this cluster, its failure stands. Otherwise the same
    # driver could be tried on another.
    if not standing.outdated:
        return turn
    # An image that was made meanwhile takes a new turn, but does not end a halt.
    return turn if turn.failure and turn.revision == context.history.latest.name else None


def needs_turn(context: Context, standing: Standing) -> bool:
    if standing.upgraded is None or current_turn(context, standing):
        return False
    return standing.outdated or _is_retried(context, standing)


def _sparing_a_failure(standing: Standing) -> Standing:
    """Any edit makes a spoke try its failed driver again, so a new kernel uses the fallback."""
    had, kept = standing.had, standing.kept
    if not (had and kept and standing.report.rollout_failed):
        return standing
    if (had.delivery.revision, had.retry) != (kept.delivery.revision, kept.retry):
        return standing
    return replace(standing, kept=replace(kept, delivery=had.delivery))


def _is_retried(context: Context, standing: Standing) -> bool:
    """A retry also gives up on a cluster that went silent in its turn."""
    turn = standing.turn
    if turn is None or turn.retry == context.retry:
        return False
    return bool(turn.failure) or (turn.is_open and not standing.reachable)


def _all_at_once(context: Context, standings: Sequence[Standing]) -> RolloutStep:
    def given(standing: Standing) -> Standing:
        delivery = standing.upgraded
        # Until its images are there, a revision would change only the fallback.
        if standing.kept and standing.lacks_images and not standing.outdated:
            delivery = standing.kept.delivery
        if delivery is None:
            return standing
        return _sparing_a_failure(
            replace(standing, kept=ClusterAssignment(delivery, None, context.retry))
        )

    passed = any(map(proof.serves_latest, standings))
    failing = any(each.report.current and each.report.failure for each in standings)
    first = context.history.proven is None
    return RolloutStep(Gate(passed), list(map(given, standings)), passed and (first or not failing))


def _trusted(context: Context, gate: Gate, standings: Sequence[Standing]) -> SpecRevision:
    """Return the revision that new clusters get."""
    history = context.history
    if gate.canary_passed and not gate.halted:
        return history.latest
    # Before any cluster has reported, the nearest to a proven spec is the one first installed.
    installed = (s.kept.delivery.revision for s in standings if s.kept and not s.turn)
    known = (history.by_name[name] for name in installed if name in history.by_name)
    return history.proven or next(known, history.latest)


def _without_a_turn(context: Context, standing: Standing, trusted: SpecRevision) -> Standing:
    """Install a new cluster, and move an unaffected one to the latest revision once it is safe."""
    kept, upgraded = standing.kept, standing.upgraded
    if trusted.name != context.history.latest.name:
        is_new = kept is None and standing.claimed.kernels
        return cluster.start_with(context, standing, trusted) if is_new else standing
    if kept is None:
        return replace(standing, kept=ClusterAssignment(upgraded)) if upgraded else standing
    unaffected = not (standing.outdated or standing.lacks_images)
    if upgraded and unaffected and kept.delivery.revision != trusted.name:
        return replace(standing, kept=replace(kept, delivery=upgraded))
    return standing


def _can_be_canary(standing: Standing) -> bool:
    """A cluster that the proven revision cannot serve has no driver to lose."""
    if standing.kept is None:
        return all(map(is_unserved, standing.earlier_offers.values()))
    return standing.report.has_conditions


def _order(standing: Standing) -> tuple[object, ...]:
    """A fix goes first to the cluster that failed. Then come those that can show the most."""
    unfinished = standing.turn is not None and not standing.turn.succeeded
    report = standing.report
    failing, idle = report.failure is not None, not report.serves_nodes
    return not unfinished, failing, standing.lacks_images, idle, standing.name


def _accepts_loss(context: Context, standing: Standing) -> bool:
    turn = standing.turn
    if turn is None or turn.revision != context.history.latest.name:
        return False
    emptied = turn.failure is ClusterState.NO_NODES_LEFT
    return turn.loss_accepted or (emptied and _is_retried(context, standing))


def _begin_turn(context: Context, standing: Standing, loss_accepted: bool) -> Standing:
    kept, upgraded = standing.kept, standing.upgraded
    assert upgraded is not None
    # A second mistyped selector must not pass for a fix of the first.
    emptied = standing.turn is not None and standing.turn.failure is ClusterState.NO_NODES_LEFT
    turn = ClusterTurn(
        upgraded.revision,
        previous=kept.delivery.revision if kept else "",
        retry=context.retry,
        retried_attempt="" if standing.outdated else standing.report.failed_attempt,
        started_at=context.now,
        must_keep_nodes=(standing.report.selects_nodes or emptied) and not loss_accepted,
        loss_accepted=loss_accepted,
        faulty_before=standing.report.faulty_nodes,
    )
    return replace(standing, kept=ClusterAssignment(upgraded, turn, context.retry))
