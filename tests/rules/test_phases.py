"""One node's way through a rolling upgrade. test_judge.py has the verdicts."""

import pytest
from msgspec.structs import replace

from informers.resource import Key, Meta
from kmm import labels
from kmm.api.nmc import NmcSpec, NmcStatus, NodeModulesConfig
from kmm.rules.node.assignment import Baseline, Failed, NoVerdict, Passed, Purpose, encode
from kmm.rules.node.node_taints import with_annotations, with_upgrade_taint
from kmm.rules.rollout.node_upgrade import Readings, plan_upgrade
from kmm.rules.rollout.phases import advance
from kmm.rules.states import Reason, State
from tests.rules.upgrades import RUNNING, TWO_DEVICES, healthy, module, stuck, tainted, waiting
from tests.rules.values import (
    KEY,
    NEW,
    NOW,
    OLD,
    READY,
    ago,
    assigned,
    draining,
    entry,
    failed,
    image_of,
    loaded,
    node,
    passed,
    reloading,
    snapshot,
    table,
    upgrading,
    verifying,
    with_ledger,
)

NIGHTS = [{"schedule": "0 2 * * *", "duration": "3h"}]
UNTOUCHED, DRAINING, RELOADING = assigned(OLD), upgrading(draining()), upgrading(reloading(1))
DRAINING_AGAIN = replace(DRAINING, revision=NEW.current(node()))
HAD_TWO = upgrading(reloading(1), before=TWO_DEVICES)
FAILURE = Failed(failed(NEW), "it broke", NEW.attempt)


def step(assignment, seen, now=NOW, **changes):
    return advance(module(**changes), assignment, seen, now).assignment


def phase_of(assignment):
    return assignment.upgrade and type(assignment.upgrade.phase).__name__


def rolling_back(phase):
    return upgrading(phase, goal=OLD, purpose=Purpose.ROLLBACK, verdict=FAILURE)


STEPS = {
    "nothing is tainted before the pull": (UNTOUCHED, waiting(pulled=False), None),
    "a pulled node is tainted": (UNTOUCHED, waiting(), "Draining"),
    "but not while another Module upgrades it": (
        UNTOUCHED,
        waiting(taint_holder=Key("a", "b")),
        None,
    ),
    "a leftover taint skips no drain": (UNTOUCHED, tainted(), "Draining"),
    "no reload without the taint": (DRAINING, waiting(), "Draining"),
    "no reload under a user": (DRAINING, tainted(users="p"), "Draining"),
    "nor if its devices cannot be counted": (DRAINING, tainted(unobserved="500"), "Draining"),
    "a tainted, empty node reloads": (DRAINING, tainted(), "Reloading"),
    "a cordon calls a drain off": (DRAINING, tainted(has_turn=False), None),
    "a node that cannot unload is let go": (RELOADING, stuck(State.WAITING_FOR_REBOOT), None),
    "and one that goes down as it is removed": (
        RELOADING,
        stuck(up=False, marked_for_removal=True),
        None,
    ),
    "a node that has lost its taint drains again": (
        RELOADING,
        healthy(taint_holder=None),
        "Draining",
    ),
    "a node that is down is no success": (RELOADING, healthy(up=False), "Reloading"),
    "nor are fewer devices": (HAD_TWO, healthy(devices=1), "Reloading"),
    "nor is a dependent that fails": (RELOADING, healthy(dependent_down="fs"), "Reloading"),
    "as many devices are": (HAD_TWO, healthy(devices=2), "Verifying"),
    "and more": (HAD_TWO, healthy(devices=3), "Verifying"),
    "health must last": (upgrading(verifying(20, healthy=14)), healthy(), "Verifying"),
    "and the check must pass": (
        upgrading(verifying(20, healthy=15)),
        healthy(check=RUNNING),
        "Verifying",
    ),
    "a relapse goes back": (upgrading(verifying(20, healthy=14)), stuck(), "Reloading"),
    "a healthy node is never late": (upgrading(reloading(9999)), healthy(), "Verifying"),
    "a failing node has until its deadline": (upgrading(reloading(599)), stuck(), "Reloading"),
}


@pytest.mark.parametrize(("assignment", "seen", "phase"), table(STEPS))
def test_a_node_moves_on(assignment, seen, phase):
    after = step(assignment, seen)
    assert (phase_of(after), after.verdict) == (phase, None)


def test_only_an_admitted_node_begins_and_only_in_a_window():
    assert step(UNTOUCHED, waiting(), listed=None) == UNTOUCHED
    assert step(UNTOUCHED, waiting(), policy={"windows": NIGHTS}) == UNTOUCHED
    assert phase_of(step(DRAINING, tainted(), policy={"windows": NIGHTS})) == "Reloading"


def test_a_stop_calls_off_only_the_nodes_that_are_untouched():
    before = [UNTOUCHED, DRAINING, DRAINING_AGAIN, RELOADING]
    after = [phase_of(step(each, tainted(), listed="Done")) for each in before]
    assert after == [None, None, "Reloading", "Verifying"]


WAS_DEAD = Baseline(broken=True, devices=0, best_devices=2, serving=True)
ENDINGS = {
    # name: (the node's upgrade, the node, the image that it will run, what is next, the verdict)
    "lasting health ends an upgrade": (
        upgrading(verifying(20, healthy=15)),
        healthy(),
        "new:1",
        None,
        Passed,
    ),
    "a failure starts a rollback": (
        upgrading(reloading(600)),
        stuck(),
        "old:1",
        Purpose.ROLLBACK,
        Failed,
    ),
    "so does an old driver that does not unload": (
        upgrading(reloading(600)),
        stuck(State.UNLOAD_FAILED),
        "old:1",
        Purpose.ROLLBACK,
        NoVerdict,
    ),
    "a node that proves nothing, and is no worse off, keeps the revision": (
        upgrading(verifying(20, healthy=15), before=WAS_DEAD),
        healthy(devices=0),
        "new:1",
        None,
        None,
    ),
    "a take-back that fails returns to the spec": (
        upgrading(reloading(600), OLD, NEW, Purpose.TAKE_BACK),
        stuck(),
        "new:1",
        Purpose.ROLLBACK,
        Failed,
    ),
    "a rollback that works is no pass": (
        rolling_back(verifying(20, healthy=15)),
        healthy(),
        "old:1",
        None,
        Failed,
    ),
}


@pytest.mark.parametrize(("assignment", "seen", "image", "purpose", "verdict"), table(ENDINGS))
def test_how_an_upgrade_ends(assignment, seen, image, purpose, verdict):
    after = step(assignment, seen, stopped=assignment.upgrade.purpose is not Purpose.UPGRADE)
    upgrade = after.upgrade
    assert image_of(upgrade.goal if upgrade else after.revision) == image
    assert (upgrade and upgrade.purpose, after.verdict and type(after.verdict)) == (
        purpose,
        verdict,
    )


def test_a_pass_stays_on_the_node_until_the_ledger_has_it():
    canary = assigned(NEW, verdict=Passed(passed(NEW)))
    assert step(canary, healthy()) == canary
    proven = with_ledger(module(), passed(NEW))
    assert advance(proven, canary, healthy(), NOW).assignment.verdict is None


def test_a_failure_stays_on_the_node_until_the_next_attempt():
    rolled_back = assigned(
        OLD, verdict=replace(FAILURE, finding=replace(failed(NEW), at=ago(3600)))
    )
    for policy, verdict in ({}, rolled_back.verdict), ({"maxUnavailable": 2}, None):
        known = with_ledger(module(policy=policy, stopped=not policy), failed(NEW))
        assert advance(known, rolled_back, healthy(), NOW).assignment.verdict == verdict


DEADLINES = {
    "a failing load": (stuck(), "LoadFailed: why"),
    "a plugin that is never ready": (stuck(State.STARTING_PLUGIN), "StartingPlugin: why"),
    "fewer devices": (healthy(devices=1), "it offers 1 of the 2 devices that it had"),
    "a node that went down": (healthy(up=False), "the node is not ready"),
    "a check that never ends": (healthy(check=RUNNING), RUNNING.message),
    "a failure that a new manager finds": (stuck(watched_since=ago(1)), "LoadFailed: why"),
    "a wait that it has seen through": (
        stuck(State.LOADING, watched_since=ago(600)),
        "Loading: why",
    ),
    "not a wait that it finds": (stuck(State.LOADING, watched_since=ago(599)), None),
    "not a claim's user": (stuck(State.WAITING_FOR_HOLDERS), None),
    "not a dependent's unload": (stuck(State.WAITING_FOR_DEPENDENTS), None),
    "not a build": (stuck(State.WAITING_FOR_IMAGE), None),
    "not somebody's taint": (stuck(State.TAINTED), None),
    "not a list that fails": (healthy(unobserved="500"), None),
}


@pytest.mark.parametrize(("seen", "cause"), table(DEADLINES))
def test_what_misses_the_deadline(seen, cause):
    after = step(upgrading(reloading(600), before=TWO_DEVICES), seen)
    assert (after.verdict and after.verdict.message) == cause
    expected = ("Draining", Purpose.ROLLBACK) if cause else ("Reloading", Purpose.UPGRADE)
    assert (phase_of(after), after.upgrade.purpose) == expected


PAUSES = {
    "disk pressure": (stuck(State.NODE_PRESSURE),),
    "a read that fails": (stuck(unobserved="500"),),
    "a claim's user": (stuck(State.WAITING_FOR_HOLDERS),),
}


@pytest.mark.parametrize("held_up", table(PAUSES))
def test_a_wait_for_others_pauses_the_deadline_and_makes_no_later_pod_evictable(held_up):
    paused = step(step(upgrading(reloading(540)), held_up), held_up, now=ago(-900))
    resumed = step(paused, stuck(), now=ago(-1000))
    assert resumed.upgrade.phase.drained_at == ago(540)
    assert step(resumed, stuck(), now=ago(-1059)).verdict is None
    assert isinstance(step(resumed, stuck(), now=ago(-1060)).verdict, Failed)


def test_a_relapse_starts_the_healthy_time_again():
    relapsed = step(upgrading(verifying(20, healthy=9)), stuck())
    assert step(relapsed, healthy()).upgrade.phase.healthy_since == NOW


SERVED_TWO = replace(TWO_DEVICES, serving=True)
HAS_LOST_ONE = Baseline(broken=True, devices=1, best_devices=2, serving=True)
RESTARTS = tainted(devices=0, best_devices=2)
BASELINES = {
    "a node must get back what it has": (
        DRAINING,
        tainted(devices=4, best_devices=2),
        Baseline(False, 4, 4, serving=True),
    ),
    "one that has had more is broken": (
        UNTOUCHED,
        waiting(devices=1, best_devices=2),
        HAS_LOST_ONE,
    ),
    "also if it loses them as it drains": (
        upgrading(draining(), before=SERVED_TWO),
        tainted(devices=1, best_devices=2),
        HAS_LOST_ONE,
    ),
    "but not if its plugin is only starting again": (
        upgrading(draining(), before=SERVED_TWO),
        replace(
            RESTARTS,
            plan=replace(RESTARTS.plan, reason=Reason(State.STARTING_PLUGIN), running=False),
        ),
        TWO_DEVICES,
    ),
    "after the first reload, the count stands": (
        upgrading(draining(), before=TWO_DEVICES, revision=NEW.current(node())),
        tainted(devices=4),
        TWO_DEVICES,
    ),
}


@pytest.mark.parametrize(("assignment", "seen", "baseline"), table(BASELINES))
def test_how_a_node_was_before(assignment, seen, baseline):
    assert step(assignment, seen).upgrade.before == baseline


def test_a_rollback_has_a_deadline_of_its_own_and_then_the_taint_is_lifted():
    assert step(rolling_back(draining(700)), stuck(), stopped=True).upgrade.phase == reloading(0)
    ended = step(rolling_back(reloading(600)), stuck(), stopped=True)
    assert ended.upgrade is None
    assert ended.verdict.message == "it broke; and after its rollback, LoadFailed: why"


@pytest.mark.parametrize(
    ("purpose", "checked"), [(each, each in ("Upgrade", "Repair")) for each in Purpose]
)
def test_a_way_back_needs_no_health_check(purpose, checked):
    assignment = encode(upgrading(reloading(1), purpose=purpose))
    on = with_annotations(node(READY), {labels.node_assignment(*KEY): assignment})
    config = NodeModulesConfig(Meta("n"), NmcSpec((entry(NEW),)), NmcStatus((loaded(NEW),)))
    checking = module(policy={"healthCheck": {"container": {"image": "diag:1"}}})
    seen = snapshot(with_upgrade_taint(on, KEY, wanted=True), config, checking)
    planned = plan_upgrade(seen, KEY, Readings(), NOW, ago(1))
    since = planned.progress.assignment.upgrade.phase.healthy_since
    assert (bool(planned.check_to_start), since) == (checked, None if checked else NOW)


def test_a_time_out_shorter_than_one_pass_still_lets_the_evictions_go_out():
    policy, seen = {"drainTimeoutSeconds": 1}, tainted(users="ns/job", evictions_due=True)
    assert step(upgrading(draining(10)), seen, policy=policy).upgrade
    assert not step(upgrading(draining(11)), seen, policy=policy).upgrade


def test_a_node_that_does_not_drain_in_time_is_released_until_later():
    policy, seen = {"drainTimeoutSeconds": 60}, tainted(users="ns/job (still running)")
    assert step(upgrading(draining(59)), seen, policy=policy).upgrade
    deferred = step(upgrading(draining(60)), seen, policy=policy)
    assert (deferred.upgrade, deferred.retry_at) == (None, ago(-60))
    assert deferred.verdict.message == "it did not drain in 60 s: ns/job (still running)"
    assert step(deferred, waiting(), policy=policy) == deferred
    assert phase_of(step(deferred, waiting(), ago(-60), policy=policy)) == "Draining"


EDITS = {
    "the new canary goes on": ({"canary": "a"}, "Draining", "newer:1"),
    "the others go back": ({"canary": "b"}, "Draining", "old:1"),
    "while paused, each finishes as it began": ({"policy": {"paused": True}}, "Reloading", "new:1"),
}


@pytest.mark.parametrize(("changes", "phase", "goal"), table(EDITS))
def test_an_edit_in_mid_upgrade(changes, phase, goal):
    after = step(RELOADING, stuck(), image="newer:1", **changes)
    assert (phase_of(after), image_of(after.upgrade.goal)) == (phase, goal)
