"""Which nodes a rollout admits."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from informers.resource import Key
from kmm.api.rollout import Failure, Rollout, Upgrade
from kmm.rules.node.assignment import Purpose
from kmm.rules.rollout.admission import Budget, InFlight, RolloutNodes, admit, can_wait
from kmm.rules.rollout.pending import Pending, PendingNodes, Urgency
from tests.harness import build
from tests.rules.values import (
    GROUP,
    KEY,
    NEW,
    NOW,
    OLD,
    OTHER_GROUP,
    ago,
    draining,
    entry,
    node,
    reloading,
    rolling,
    table,
    upgrading,
    verifying,
    with_rollout,
)

FAILURE, OTHER = Failure("another", "it broke", "old"), Key("ns", "other")
NODES = [f"n{number:03}" for number in range(200)]
UPGRADE = Pending(Urgency.UPGRADE)
ALL_PENDING = PendingNodes(dict.fromkeys(NODES, UPGRADE))


def plan(nodes, policy=None, window_open=True, listed=(), **rollout):
    """The spec has passed in GROUP, and not yet in OTHER_GROUP."""
    module = with_rollout(rolling(proven=[NEW, OLD], **policy or {}), nodes=listed, **rollout)
    return admit(module, module.rollout, RolloutNodes(**nodes), window_open=window_open, now=NOW)


def admitted(policy=None, nodes=None, **situation):
    listed = plan({"total": 50, "pending": ALL_PENDING, **(nodes or {})}, policy, **situation).nodes
    return [each.node for each in listed if each.phase == "Pulling"]


def at(phase, zone="", **upgrade):
    return InFlight(upgrading(phase, **upgrade), GROUP, zone)


def pending(**nodes):
    return {"pending": PendingNodes(nodes)}


CANARY = UPGRADE._replace(canary=True)
ON_TRIAL = {"in_flight": {"c": at(reloading(1))._replace(group=OTHER_GROUP)}}
ROOMS = {
    "a canary goes alone": (5, {}, pending(a=CANARY, b=CANARY), 1),
    "and waits for another group's": (5, {}, pending(a=CANARY) | ON_TRIAL, 0),
    "and for a node that has lost its assignment": (5, {}, pending(a=CANARY) | {"tainted": "b"}, 0),
    "a group that has passed goes on beside a canary": (5, {}, ON_TRIAL, 4),
    "a number": (5, {}, {}, 5),
    "a percentage rounds down": ("7%", {}, {}, 3),
    "but not to nothing": ("1%", {}, {}, 1),
    "never over a hundred": (500, {}, {}, 100),
    "an upgrading node counts once": (
        5,
        {},
        {"in_flight": {"a": at(draining())}, "tainted": ["a"]},
        4,
    ),
    "a stray taint counts": (5, {}, {"in_flight": {"a": at(reloading(1))}, "tainted": ["b"]}, 3),
    "a budget that has shrunk": (1, {}, {"tainted": ["a", "b"]}, 0),
    "after a failure": (5, {"failure": FAILURE}, {}, 0),
    "what others take out counts": (5, {}, {"budgets": {KEY: Budget(5, frozenset("ab"))}}, 3),
}


@pytest.mark.parametrize(("most", "rollout", "seen", "expected"), table(ROOMS))
def test_room(most, rollout, seen, expected):
    assert len(admitted({"maxUnavailable": most}, seen, **rollout)) == expected
    assert admitted({"maxUnavailable": most, "paused": True}, seen, **rollout) == []
    assert admitted({"maxUnavailable": most}, seen, window_open=False, **rollout) == []


def zone(name):
    return UPGRADE._replace(zone=name)


DEPENDED_ON = UPGRADE._replace(interrupts=(OTHER,))
ORDERS = {
    "idle nodes go first": (pending(a=UPGRADE, b=UPGRADE, c=UPGRADE) | {"busy": {"a"}}, "bc"),
    "broken ones before those": (pending(a=UPGRADE, b=UPGRADE, c=Pending(Urgency.BROKEN)), "ac"),
    "a canary with dead devices comes after a busy one": (
        pending(a=CANARY._replace(urgency=Urgency.POOR_WITNESS), b=CANARY) | {"busy": {"b"}},
        "b",
    ),
    "one zone at a time": (pending(a=zone("y"), b=zone("x"), c=zone("y")), "b"),
    "that of a node which is under way": (
        pending(a=zone("y"), b=zone("x")) | {"in_flight": {"c": at(reloading(1), "y")}},
        "a",
    ),
    "a dependent's budget holds": (
        pending(a=DEPENDED_ON, b=DEPENDED_ON, c=UPGRADE)
        | {"budgets": {OTHER: Budget(1, frozenset())}},
        "ac",
    ),
    "a deferred node waits": (
        pending(a=UPGRADE, b=UPGRADE) | {"deferred": {"a": ago(-1)}},
        "b",
    ),
    "and then goes last": (
        pending(a=UPGRADE, b=UPGRADE, c=UPGRADE) | {"deferred": {"a": ago(1)}, "busy": {"c"}},
        "bc",
    ),
}


@pytest.mark.parametrize(("seen", "expected"), table(ORDERS))
def test_who_is_next(seen, expected):
    assert admitted({"maxUnavailable": 2}, seen) == list(expected)


class Unbatched(PendingNodes):
    def batches(self):
        return [[name] for name in self]


def test_batching_the_nodes_changes_nobodys_turn():
    rng, names = random.Random(1), NODES[:12]

    def some(most):
        return rng.sample(names, rng.randint(0, most))

    for _ in range(2000):
        urgencies = [*Urgency, *[Urgency.UPGRADE] * 9]
        nodes = {
            name: Pending(
                rng.choice(urgencies),
                rng.choice("xxy"),
                interrupts=rng.choice([(), (OTHER,)]),
                canary=rng.random() < 0.2,
            )
            for name in some(12)
        }
        seen = {
            "deferred": {name: ago(rng.choice([-1, 1])) for name in some(2)},
            "tainted": some(1),
            "busy": set(some(12)),
            "budgets": {OTHER: Budget(rng.randint(1, 3), frozenset(some(2)))},
        }
        situation = {
            "window_open": rng.random() < 0.8,
            "failure": FAILURE if rng.random() < 0.2 else None,
            "listed": listing(some(2), "Pulling").nodes,
        }
        policy = {"maxUnavailable": rng.randint(1, 8)}
        batched, alone = (seen | {"pending": kind(nodes)} for kind in (PendingNodes, Unbatched))
        assert admitted(policy, batched, **situation) == admitted(policy, alone, **situation)


class Watched(PendingNodes):
    """Notes which nodes are looked at."""

    def __init__(self, nodes):
        super().__init__(nodes)
        self.looked_at = set()

    def __getitem__(self, name):
        self.looked_at.add(name)
        return super().__getitem__(name)


LIMITS = {
    "the budget": ({}, {}, 5),
    "a pause": ({"paused": True}, {}, 0),
    "another zone": ({}, {"in_flight": {"a": at(reloading(1), "x")}}, 0),
    "a dependent's budget": ({}, {"budgets": {OTHER: Budget(2, frozenset())}}, 2),
}


@pytest.mark.parametrize(("policy", "seen", "expected"), table(LIMITS))
def test_admitting_a_few_nodes_does_not_look_at_all(policy, seen, expected):
    nodes = Watched(dict.fromkeys(NODES, DEPENDED_ON))
    assert admitted({"maxUnavailable": 5} | policy, seen | {"pending": nodes}) == NODES[:expected]
    assert len(nodes.looked_at) <= expected + 2


def test_a_rollback_waits_for_no_window_and_no_pause():
    seen = pending(a=UPGRADE, b=Pending(Urgency.TAKE_BACK))
    assert admitted({"paused": True}, seen, window_open=False, failure=FAILURE) == ["b"]


def test_no_node_is_taken_back_once_a_take_back_has_failed():
    nodes = pending(a=Pending(Urgency.TAKE_BACK))
    assert admitted({}, nodes, failure=replace(FAILURE, take_back=True)) == []


@pytest.mark.parametrize("stop", [{"policy": {"paused": True}}, {"failure": FAILURE}], ids=str)
def test_a_stop_calls_off_only_the_nodes_that_are_untouched(stop):
    drained_again = at(draining(), revision=NEW.current(node()))
    in_flight = {"a": at(draining()), "b": drained_again, "c": at(reloading(5))}
    listed = plan({"in_flight": in_flight}, **stop).nodes
    assert [each.phase for each in listed] == ["Done", "Draining", "Reloading"]


def test_a_new_driver_takes_one_disturbed_node_as_its_canary():
    phases = {"a": draining(), "b": verifying(5), "c": reloading(5)}
    in_flight = {name: at(phase) for name, phase in phases.items()}
    module = with_rollout(rolling("newer:1", proven=[OLD]))
    nodes = RolloutNodes(in_flight=in_flight)
    assert admit(module, module.rollout, nodes, window_open=True, now=NOW).canary == "b"


HUNG = {"up": False, "down_with_new_load": True, "group": OTHER_GROUP}
NEW_THERE = NEW.revision(NEW.revision_id, OTHER_GROUP)
TRYING = replace(upgrading(reloading(5)).upgrade, goal=NEW_THERE)
DOWN = {
    "a canary that hangs with its new load": (
        InFlight(upgrading(reloading(5), upgrade=TRYING), **HUNG),
        True,
    ),
    "not one that went down before that": (
        InFlight(upgrading(reloading(5), upgrade=TRYING), OTHER_GROUP, up=False),
        False,
    ),
    "nor a node whose group has passed": (
        at(reloading(5))._replace(up=False, down_with_new_load=True),
        False,
    ),
    "nor one that is rolled back": (
        at(reloading(5), goal=OLD, purpose=Purpose.ROLLBACK)._replace(**HUNG),
        False,
    ),
}


@pytest.mark.parametrize(("in_flight", "noted"), table(DOWN))
def test_whose_deletion_would_count_as_a_lost_canary(in_flight, noted):
    (listed,) = plan({"in_flight": {"a": in_flight}}).nodes
    assert listed.went_down is noted


def test_the_status_is_small_whatever_the_nodes_ran():
    modprobe = {"moduleName": "gpu", "parameters": [f"p{n}={'x' * 95}" for n in range(256)]}
    module = with_rollout(
        rolling(maxUnavailable="100%", spec={"moduleLoader": build.loader(modprobe=modprobe)}),
    )
    each = UPGRADE._replace(fallback=module.current(node()))
    seen = RolloutNodes(200, pending=PendingNodes(dict.fromkeys(NODES, each)))
    listed = admit(module, module.rollout, seen, window_open=True, now=NOW).nodes
    assert len(listed) == 100
    assert len(msgspec.json.encode(listed)) < 40_000


def listing(names, phase="Reloading", **fields):
    listed = (Upgrade(name, phase, entry(rolling())) for name in names)
    return Rollout("revision", "attempt", nodes=tuple(listed), **fields)


TWELVE = listing(NODES[:12])
STATUSES = {
    "a phase only describes": (listing("a"), listing("a", "Verifying"), {}, True),
    "two of twelve places are free": (TWELVE, listing(NODES[2:14]), {}, True),
    "a quarter of them is": (TWELVE, listing(NODES[3:15]), {}, False),
    "a small rollout never waits": (listing("abcd"), listing("bcde"), {}, False),
    "the budget has grown": (TWELVE, listing(NODES[:13]), {}, False),
    "an admission is withdrawn": (TWELVE, listing(NODES[1:12]), pending(n000=UPGRADE), False),
    "a failure": (TWELVE, listing(NODES[:12], failure=FAILURE), {}, False),
    "a drain is called off": (
        TWELVE,
        replace(TWELVE, nodes=listing(["n000"], "Done").nodes + TWELVE.nodes[1:]),
        {"in_flight": {"n000": at(draining())}},
        False,
    ),
}


@pytest.mark.parametrize(("stored", "new", "seen", "expected"), table(STATUSES))
def test_which_status_can_wait(stored, new, seen, expected):
    assert can_wait(stored, new, RolloutNodes(**seen)) is expected
