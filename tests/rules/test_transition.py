"""When and why a node loads or unloads a kernel module."""

import pytest
from msgspec.structs import replace

from informers.resource import Key
from kmm.rules.node.model import Dependency, ModuleOnNode, Rival
from kmm.rules.node.transition import (
    Cause,
    LeaveToOther,
    Load,
    Postpone,
    Reboot,
    Stay,
    Unload,
    plan_transition,
)
from kmm.rules.states import Reason, State
from tests.rules.values import entry, node, reloading, table, upgrading, with_loader

V1, V2 = entry(with_loader(image="gpu:1")), entry(with_loader(image="gpu:2"))
STUCK = replace(V1, keep_loaded=True)
OTHER = Key("ns", "other")
RELOADING = upgrading(reloading(1))
SHARER = Rival(OTHER, "the kernel module gpu", shares=True)
UNDER_PRESSURE = Postpone(Reason(State.NODE_PRESSURE, "no worker can run under DiskPressure"))


def needs(loaded):
    return {"missing": (Dependency("ready", OTHER, loaded),)}


TRANSITIONS = {
    # name: (loaded, wanted, the successor can load, what else is on the node, the answer)
    "a node loads what it should have": (None, V1, True, {}, Load(V1)),
    "it keeps what it should have": (V1, V1, True, {}, Stay()),
    "it unloads what it should not have": (V1, None, True, {}, Unload(V1, Cause.NOT_WANTED)),
    "it unloads to make way for another driver": (V1, V2, True, {}, Unload(V1, Cause.REPLACED)),
    "but not before that driver could load": (V1, V2, False, {}, Stay()),
    "nor under a dependent that never unloads": (V1, V2, True, {"pinned_by": (OTHER,)}, Stay()),
    "it unloads ahead of what it depends on": (
        V1,
        V1,
        True,
        needs(False),
        Unload(V1, Cause.DEPENDENCY_UNLOADED),
    ),
    "but not for a dependency that has only lost its label": (V1, V1, True, needs(True), Stay()),
    "a driver that cannot unload outlasts its deletion": (STUCK, None, True, {}, Stay()),
    "and an edit": (STUCK, V2, True, {}, Stay()),
    "until a rollout reboots the node": (STUCK, V2, True, {"assignment": RELOADING}, Reboot(STUCK)),
    "what another Module serves from is left to it": (
        V1,
        None,
        True,
        {"rival": SHARER},
        LeaveToOther(),
    ),
    "and is not replaced under it": (V1, V2, True, {"rival": SHARER}, Stay()),
    "nothing stops while no unloader could run": (
        V1,
        V2,
        True,
        {"node": node(pressure="DiskPressure")},
        UNDER_PRESSURE,
    ),
}


@pytest.mark.parametrize(("loaded", "wanted", "can_load", "more", "expected"), table(TRANSITIONS))
def test_transition(loaded, wanted, can_load, more, expected):
    on_node = ModuleOnNode(**{"node": node(), **more})
    assert plan_transition(on_node, loaded, wanted, successor_can_load=can_load) == expected
