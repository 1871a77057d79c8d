"""What a rollout concludes from its nodes, and what makes it start afresh."""

from dataclasses import replace as with_fields

import pytest
from msgspec.structs import replace

from kmm import labels
from kmm.api.rollout import Failure, Upgrade
from kmm.rules.module.conditions import CANARIES_LOST
from kmm.rules.module.ledger import Stop
from kmm.rules.node.assignment import Failed, Passed
from kmm.rules.rollout import outcome
from kmm.rules.rollout.outcome import Evidence
from tests.harness import build
from tests.rules.values import (
    GROUP,
    NEW,
    NOW,
    OLD,
    OTHER_GROUP,
    assigned,
    entry,
    failed,
    passed,
    reloading,
    rolling,
    table,
    upgrading,
    with_ledger,
    with_rollout,
)

FAILURE = Failure("another", "it broke", "old")


def after_edit(edited, **rollout):
    stored = with_rollout(NEW, **rollout).module.status
    module = with_fields(edited, module=replace(edited.module, status=stored))
    return outcome.resumed(module, None, 1)


EDITS = {
    "no edit": (rolling(), False),
    "a pause": (rolling(paused=True), False),
    "somebody's annotation": (rolling(annotations={"example.com/synced": "now"}), False),
    "a retry": (rolling(annotations={labels.ROLLOUT_RETRY: "now"}), True),
    "a longer deadline": (rolling(progressDeadlineSeconds=900), True),
    "another driver": (rolling("newer:1"), True),
    "another plugin": (rolling(spec={"dra": build.dra()}), True),
}


@pytest.mark.parametrize(("edited", "afresh"), table(EDITS))
def test_what_clears_a_failure(edited, afresh):
    after = after_edit(edited, failure=FAILURE, lost_canaries=("a",))
    assert (after.failure, after.lost_canaries) == ((None, ()) if afresh else (FAILURE, ("a",)))


def test_a_new_budget_keeps_the_progress_and_a_retry_asks_for_a_new_canary():
    assert after_edit(rolling(proven=[NEW], maxUnavailable=9)).canary_passed
    retried = rolling(annotations={labels.ROLLOUT_RETRY: "now"})
    assert not after_edit(with_ledger(retried, failed(NEW), passed(NEW))).canary_passed


@pytest.mark.parametrize(
    ("number", "failure"), [(1, FAILURE), (3, None)], ids=["wiped", "applied anew"]
)
def test_a_failure_outlasts_the_status_but_not_a_later_application(number, failure):
    assert outcome.resumed(NEW, Stop(1, NEW.attempt, FAILURE), number).failure == failure


def concluded(assignments, **rollout):
    module = with_rollout(rolling(proven=[OLD]), **rollout)
    return outcome.concluded(module, module.rollout, assignments, Evidence())


def has_failed(attempt=NEW.attempt, take_back=False):
    return {"a": assigned(OLD, verdict=Failed(failed(NEW), "why", attempt, take_back))}


FAILURES = {
    # name: (the nodes, the failure so far, the node that the rollout's failure names)
    "a node's failure stops the rollout": (has_failed(), None, "a"),
    "the first one is kept": (has_failed(), FAILURE, "another"),
    "unless a take-back fails": (has_failed(take_back=True), FAILURE, "a"),
    "that of an earlier attempt stops nothing": (has_failed("earlier"), None, None),
}


@pytest.mark.parametrize(("assignments", "before", "named"), table(FAILURES))
def test_which_failure_counts(assignments, before, named):
    failure = concluded(assignments, failure=before).failure
    assert (failure and failure.node) == named


def test_a_failure_names_the_last_good_revision():
    assert concluded(has_failed()).failure == Failure("a", "why", OLD.revision_id.driver)


HAS_PASSED = {"c": assigned(NEW, verdict=Passed(passed(NEW)))}
LOSSES = {
    # name: (lost so far, whether b had gone down, the nodes that are left, lost now, it stops)
    "one lost canary may be chance": ("", True, {}, "b", False),
    "two in a row stop the rollout": ("a", True, {}, "ab", True),
    "a canary that was removed while it was up is not lost": ("a", False, {}, "a", False),
    "nor is one whose Node is still there": ("a", True, {"b": upgrading(reloading(1))}, "a", False),
    "a pass ends the row": ("a", False, HAS_PASSED, "", False),
}


@pytest.mark.parametrize(("before", "went_down", "assignments", "lost", "stops"), table(LOSSES))
def test_lost_canaries(before, went_down, assignments, lost, stops):
    listed = Upgrade("b", "Reloading", entry(OLD), went_down=went_down)
    rollout = concluded(assignments, nodes=(listed,), lost_canaries=tuple(before))
    assert rollout.lost_canaries == tuple(lost)
    assert (rollout.failure and rollout.failure.message) == (
        f"{CANARIES_LOST}: a, b" if stops else None
    )


def served(outdated=False, **counts):
    specs = {"old": OLD.revision_id, "new": NEW.revision_id}
    serving = {(GROUP, specs[name]): count for name, count in counts.items()}
    return Evidence(serving, {GROUP} if outdated else set())


PROOFS = {
    # name: (the ledger, the nodes' verdicts, what the others show, what passes next)
    "a canary proves the spec": ([passed(OLD)], HAS_PASSED, Evidence(), NEW),
    "once": ([passed(NEW)], HAS_PASSED, Evidence(), None),
    "a first install proves itself": ([], {}, served(new=1), NEW),
    "and so does a new group": ([passed(NEW, OTHER_GROUP)], {}, served(new=1), NEW),
    "a takeover proves what most nodes run": ([], {}, served(True, old=3, new=1), OLD),
    "but never what has failed": ([failed(NEW)], {}, served(True, old=1, new=3), OLD),
    "later, serving proves nothing while a node is outdated": (
        [passed(OLD)],
        {},
        served(True, new=9),
        None,
    ),
    "but does once the whole group runs the spec": ([passed(OLD)], {}, served(new=9), NEW),
}


@pytest.mark.parametrize(("ledger", "assignments", "evidence", "expected"), table(PROOFS))
def test_what_proves_a_revision(ledger, assignments, evidence, expected):
    module, stopped = with_ledger(rolling(earlier=[OLD]), *ledger), failed(NEW) in ledger
    findings = outcome.new_findings(module, assignments, evidence, NOW, stopped=stopped)
    passes = [(each.revision, each.group) for each in findings if each.passed]
    assert passes == ([(expected.revision_id, GROUP)] if expected else [])
