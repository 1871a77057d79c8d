"""What a reloaded node says of the revision that it was given."""

import pytest
from msgspec.structs import replace

from kmm.rules.node.assignment import Baseline, Failed, NoVerdict, Passed, Purpose
from kmm.rules.node.health_check import Check, CheckState
from kmm.rules.rollout.judge import judge
from kmm.rules.states import State
from tests.rules.upgrades import TWO_DEVICES, healthy, module, stuck
from tests.rules.values import GROUP, NEW, NOW, OLD, reloading, table, upgrading, verifying

VERIFIED, OVERDUE = verifying(20, healthy=15), reloading(600)
WAS_DEAD = Baseline(broken=True, devices=0, best_devices=2)
BAD_CHECK = Check(CheckState.FAILED, "ECC errors")
VERDICTS = {
    # name: (its phase, how it was before, how it is now, the verdict)
    "a node passes when it has been as well as ever": (
        VERIFIED,
        TWO_DEVICES,
        healthy(devices=2),
        Passed,
    ),
    "but not before minReadySeconds": (
        verifying(20, healthy=14),
        TWO_DEVICES,
        healthy(devices=2),
        None,
    ),
    "a node that was broken can pass": (VERIFIED, WAS_DEAD, healthy(devices=2), Passed),
    "but proves nothing by staying so": (VERIFIED, WAS_DEAD, healthy(devices=0), NoVerdict),
    "and cannot fail a revision": (OVERDUE, WAS_DEAD, stuck(), NoVerdict),
    "a node that was well fails it at the deadline": (OVERDUE, TWO_DEVICES, stuck(), Failed),
    "and no sooner": (reloading(599), TWO_DEVICES, stuck(), None),
    "nor while the deadline is paused": (reloading(600, paused=1), TWO_DEVICES, stuck(), None),
    "a failed health check needs no deadline": (
        verifying(1),
        TWO_DEVICES,
        healthy(check=BAD_CHECK),
        Failed,
    ),
    "a node that goes down fails it": (OVERDUE, TWO_DEVICES, healthy(up=False), Failed),
    "unless it is being removed": (
        OVERDUE,
        TWO_DEVICES,
        healthy(up=False, marked_for_removal=True),
        NoVerdict,
    ),
    "an old driver that is busy is the node's own obstacle": (
        OVERDUE,
        TWO_DEVICES,
        stuck(State.UNLOAD_FAILED),
        NoVerdict,
    ),
    "and so is a dependent that does not unload": (
        OVERDUE,
        TWO_DEVICES,
        stuck(State.WAITING_FOR_DEPENDENTS, dependent_stuck="fs"),
        NoVerdict,
    ),
}


@pytest.mark.parametrize(("phase", "before", "seen", "expected"), table(VERDICTS))
def test_judge(phase, before, seen, expected):
    verdict = judge(module(), upgrading(phase, before=before), seen, NOW)
    assert (verdict and type(verdict)) == expected


def test_a_failure_counts_against_what_was_tried_and_in_the_nodes_group():
    forward = judge(module(), upgrading(OVERDUE), stuck(), NOW)
    back = judge(module(), upgrading(OVERDUE, OLD, NEW, Purpose.TAKE_BACK), stuck(), NOW)
    found = [
        (each.finding.revision, each.finding.group, each.take_back) for each in (forward, back)
    ]
    assert found == [(NEW.revision_id, GROUP, False), (OLD.revision_id, GROUP, True)]


def test_a_node_that_keeps_giving_no_verdict_waits_twice_as_long_each_time():
    assignment, waits = upgrading(OVERDUE), []
    for _ in range(8):
        verdict = judge(module(), assignment, stuck(State.UNLOAD_FAILED), NOW)
        assignment = replace(assignment, verdict=verdict)
        waits.append((verdict.retry_at - NOW).total_seconds() / 600)
    assert waits == [1, 2, 4, 8, 16, 32, 64, 64]
