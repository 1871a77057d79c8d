"""What a rollout has yet to do on a node, and what keeps it from starting there."""

import pytest

from informers.resource import Key
from kmm import labels
from kmm.api.rollout import Failure
from kmm.rules.node.model import DeviceCount, ModuleOnNode
from kmm.rules.rollout.assign import assign
from kmm.rules.rollout.snapshot import plan_node
from kmm.rules.states import State
from tests.harness import build
from tests.rules.values import (
    KEY,
    NEW,
    OLD,
    READY,
    assigned,
    booted,
    failed,
    failing,
    image_of,
    node,
    passed,
    rolling,
    serving,
    table,
    with_ledger,
    with_rollout,
)

OLDEST = rolling("oldest:1")
CHECK = {"container": {"image": "diag:1"}}


def trying(**fields):
    return with_rollout(rolling(proven=[OLD], earlier=[OLDEST], **fields))


def stopped(*findings, node="another", take_back=False, **rollout):
    module = with_ledger(trying(), *findings, passed(OLD))
    return with_rollout(module, failure=Failure(node, "it broke", take_back=take_back), **rollout)


TURNS = {
    # name: (the Module, the node, its turn as (purpose, goal, the way back))
    "an outdated node goes back to its own": (
        trying(),
        serving(OLDEST),
        ("Upgrade", "new:1", "oldest:1"),
    ),
    "one whose own has failed, to the good one": (
        with_ledger(trying(paused=True), failed(OLDEST), passed(OLD)),
        failing(OLDEST),
        ("Upgrade", "new:1", "old:1"),
    ),
    "a node with nothing has no way back": (
        with_rollout(NEW),
        ModuleOnNode(node()),
        ("Upgrade", "new:1", None),
    ),
    "a node that serves with the spec has no turn": (trying(), serving(NEW), None),
    "unless no health check has ever agreed": (
        trying(healthCheck=CHECK),
        serving(NEW),
        ("Upgrade", "new:1", "old:1"),
    ),
    "or it has lost devices": (
        trying(),
        serving(NEW, devices=DeviceCount(1, 2)),
        ("Upgrade", "new:1", "old:1"),
    ),
    "a canary whose record is lost is verified again": (
        trying(),
        failing(NEW, assignment=None),
        ("Upgrade", "new:1", "old:1"),
    ),
    "a node that gave no verdict is not tried again": (
        trying(),
        serving(NEW, devices=DeviceCount(0, 2), assignment=assigned(NEW, tried="NoVerdict")),
        None,
    ),
    "after a failure, a node that does not serve is taken back": (
        stopped(failed(NEW)),
        serving(NEW, devices=DeviceCount(0, 2)),
        ("TakeBack", "old:1", "new:1"),
    ),
    "and so is the one that failed": (
        stopped(failed(NEW), node="n"),
        serving(NEW),
        ("TakeBack", "old:1", "new:1"),
    ),
    "a node that had passed stays": (stopped(failed(NEW)), serving(NEW), None),
    "but not after an abort": (
        stopped(passed(NEW), aborted=True),
        serving(NEW),
        ("TakeBack", "old:1", "new:1"),
    ),
    "until a take-back has failed": (
        stopped(passed(NEW), aborted=True, take_back=True),
        serving(NEW),
        None,
    ),
}


@pytest.mark.parametrize(("module", "on_node", "expected"), table(TURNS))
def test_what_a_turn_brings(module, on_node, expected):
    turn = assign(module, on_node).turn
    assert (turn and (turn.purpose, image_of(turn.goal), image_of(turn.fallback))) == expected


OBSTACLES = {
    "it has opted out": (serving(OLD, node(READY, labels.skip_upgrade(*KEY))), "it has the label"),
    "a dependent never unloads": (serving(OLD, pinned_by=(Key("ns", "fs"),)), "needed by ns/fs"),
    "an autoscaler will remove it": (
        serving(OLD, node(READY, taint="ToBeDeletedByClusterAutoscaler")),
        "being removed",
    ),
    "it is down": (serving(OLD, node(READY, up=False)), "not ready"),
    "it has somebody's taint": (serving(OLD, node(READY, taint="repair")), "the taint repair"),
    "it is under pressure": (serving(OLD, node(READY, pressure="DiskPressure")), "DiskPressure"),
}


@pytest.mark.parametrize(("on_node", "why"), table(OBSTACLES))
def test_why_a_node_is_passed_over(on_node, why):
    decision = assign(trying(), on_node)
    assert (decision.turn, image_of(decision.revision)) == (None, "old:1")
    assert why in decision.reason.detail


@pytest.mark.parametrize(
    ("needs_canary", "state"), [(True, State.WAITING_FOR_TURN), (False, State.LOADING)]
)
def test_a_node_that_only_moves_at_a_boot_waits_to_be_the_canary(needs_canary, state):
    module = with_rollout(trying(), needs_canary=needs_canary)
    assert plan_node(module, booted(OLD, moves_at_boot=True)).state is state


def test_an_upgrade_pulls_all_that_it_and_its_rollback_need_while_paused():
    module = trying(paused=True, healthCheck=CHECK, spec={"dra": build.dra(image="plugin:2")})
    (pull,) = plan_node(module, serving(OLD)).steps
    assert [each.image for each in pull.images] == ["new:1", "old:1", "", "plugin:2", "diag:1"]
    assert plan_node(trying(), serving(OLD)).steps == ()
