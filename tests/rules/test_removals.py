"""Which removals maxRemovals permits, and what an approval lets go."""

from dataclasses import replace as with_fields

import pytest
from msgspec.structs import replace

from kmm import labels
from kmm.api.module import ModuleStatus
from kmm.rules.rollout.removals import Removal, plan_removals
from tests.rules.values import NOW, ago, rolling, table

NODES = [f"n{number:02}" for number in range(20)]


def permits(seconds, approved=False):
    return {f"gone{n}": Removal(ago(each), approved) for n, each in enumerate(seconds)}


REMOVALS = {
    # name: (maxRemovals, held nodes, earlier permits, whether they go)
    "as many as the limit go": (2, 2, {}, True),
    "of one more, none does": (2, 3, {}, False),
    "a percentage is of the nodes that had the driver": ("10%", 2, {}, True),
    "the last ten minutes count": (2, 1, permits([1, 599]), False),
    "and no more": (2, 1, permits([1, 600]), True),
    "nor do approved removals": (2, 1, permits([1, 2], approved=True), True),
}


@pytest.mark.parametrize(("limit", "held", "earlier", "go"), table(REMOVALS))
def test_max_removals(limit, held, earlier, go):
    module = rolling(maxRemovals=limit)
    plan = plan_removals(module, NODES[:held], ago(2), earlier, NODES[:20], NOW)
    assert [name for name, permit in plan.permits.items() if permit] == NODES[: held * go]
    assert (plan.held is None) is go


def test_the_first_of_many_vanishing_labels_does_not_slip_through():
    plan = plan_removals(rolling(maxRemovals=2), NODES[:1], ago(1), {}, NODES, NOW)
    assert (plan.permits, plan.timer) == ({}, ago(-1))


HELD = plan_removals(rolling(maxRemovals=0), "ab", ago(2), {}, NODES, NOW).held
APPROVALS = {
    # name: (the approval, what the status holds, the nodes that are held by now, those that go)
    "an approval lets the nodes go that it names": (HELD.approval, HELD, "ab", "ab"),
    "and none whose label has vanished since": (HELD.approval, HELD, "abcd", "ab"),
    "it needs no status": (HELD.approval, None, "abcd", "ab"),
    "it is void for a later spec": (HELD.approval.replace("2", "1", 1), HELD, "ab", ""),
    "the generation alone means the nodes in the status": ("2", HELD, "abcd", "ab"),
    "and so none, if the status names none": ("2", None, "ab", ""),
    "an earlier generation means none": ("1", HELD, "ab", ""),
}


@pytest.mark.parametrize(("approval", "reported", "held", "go"), table(APPROVALS))
def test_an_approval(approval, reported, held, go):
    module = rolling(maxRemovals=0, annotations={labels.APPROVE_REMOVAL: approval})
    stored = replace(module.module, status=ModuleStatus(held_removal=reported))
    plan = plan_removals(with_fields(module, module=stored), held, ago(2), {}, NODES, NOW)
    assert plan.permits == dict.fromkeys(go, Removal(NOW, approved=True))
