"""When Helm and Flux should go on waiting, and when they should give up."""

from dataclasses import replace as copy_with

import pytest
from msgspec.structs import replace

from kmm.api.rollout import Failure, Upgrade
from kmm.rules.module.conditions import Problem, conditions
from kmm.rules.states import Reason, State
from tests.rules.values import entry, rolling, table, with_rollout

MODULE = rolling(progressDeadlineSeconds=600)
READY, LOADING, FAILING, NO_IMAGE = (
    {Reason(state, "" if state is State.READY else "why"): {"n"}}
    for state in (State.READY, State.LOADING, State.LOAD_FAILED, State.PULL_FAILED)
)
HELD = [Problem(State.REMOVAL_HELD, "too many", failed=True)]
OVERDUE = "ProgressDeadlineExceeded"


def at(minute, states, generation=2, problems=(), **rollout):
    meta = replace(MODULE.module.metadata, generation=generation)
    edited = copy_with(MODULE, module=replace(MODULE.module, metadata=meta))
    return f"2030-01-01T00:{minute:02}:00Z", with_rollout(edited, **rollout), states, problems


def upgrading(phase):
    return (Upgrade("n", phase, entry(MODULE)),)


HISTORIES = {
    "ready": ([at(0, READY)], "Ready"),
    "a long wait is no failure": ([at(0, LOADING), at(59, LOADING)], "Reconciling"),
    "a failure may pass": ([at(0, FAILING), at(9, FAILING)], "Reconciling"),
    "one that outlasts the deadline stalls": ([at(0, FAILING), at(10, FAILING)], OVERDUE),
    "and stays so": ([at(0, FAILING), at(10, FAILING), at(11, FAILING)], OVERDUE),
    "until it passes": ([at(0, FAILING), at(10, FAILING), at(11, LOADING)], "Reconciling"),
    "the wait before it does not count": (
        [at(0, LOADING), at(20, FAILING), at(29, FAILING)],
        "Reconciling",
    ),
    "an edit gets a deadline of its own": (
        [at(0, FAILING), at(9, FAILING, 3), at(18, FAILING, 3)],
        "Reconciling",
    ),
    "an edit ends a stall": ([at(0, FAILING), at(10, FAILING), at(11, FAILING, 3)], "Reconciling"),
    "an upgrading node may still succeed": (
        [at(0, FAILING), at(30, FAILING, nodes=upgrading("Reloading"))],
        "Reconciling",
    ),
    "a canary that cannot pull stalls": (
        [at(0, NO_IMAGE), at(10, NO_IMAGE, nodes=upgrading("Pulling"))],
        OVERDUE,
    ),
    "a failed rollout stalls at once": (
        [at(0, READY, failure=Failure("n", "no"))],
        "RolloutFailed",
    ),
    "so does an aborted one": (
        [at(0, READY, failure=Failure("", "no"), aborted=True)],
        "RolloutAborted",
    ),
    "and a held removal": ([at(0, READY, problems=HELD)], "RemovalHeld"),
    "after whose approval a failure may pass": (
        [at(0, READY, problems=HELD), at(30, FAILING), at(31, FAILING)],
        "Reconciling",
    ),
}


@pytest.mark.parametrize(("history", "expected"), table(HISTORIES))
def test_exactly_one_of_ready_reconciling_and_stalled_is_true(history, expected):
    stored = ()
    for now, module, states, problems in history:
        status = replace(module.module.status, conditions=stored)
        seen = copy_with(module, module=replace(module.module, status=status))
        stored = conditions(seen, problems, states, now)
    true = [each for each in stored if each.status == "True"]
    (only,) = (each for each in true if each.type in ("Ready", "Reconciling", "Stalled"))
    assert (only.reason if only.type == "Stalled" else only.type) == expected
