"""Which assignment a node gets when its own is missing. The spec is new:1, and old:1 has passed."""

import pytest
from msgspec.structs import replace

from kmm.rules.node.assignment import Origin
from kmm.rules.node.model import ModuleOnNode
from kmm.rules.rollout.adopt import adopt
from kmm.rules.rollout.snapshot import plan_node
from tests.rules.values import (
    NEW,
    OLD,
    READY,
    assigned,
    booted,
    entry,
    image_of,
    loaded,
    node,
    reloading,
    rolling,
    serving,
    table,
    upgrading,
    with_rollout,
)

MODULE, FORGOTTEN = with_rollout(rolling(proven=[OLD])), rolling("forgotten:1")
OF_THE_GO_OPERATOR = replace(entry(OLD), revision="", last_transition_time="2030-03")
ADOPTIONS = {
    # name: (the node, the image that it is found to have)
    "a node is found to run what it has loaded": (serving(OLD, assignment=None), "old:1"),
    "also if no spec is known for that": (serving(FORGOTTEN, assignment=None), "forgotten:1"),
    "or the Go operator has loaded it": (
        ModuleOnNode(node(READY), OF_THE_GO_OPERATOR, OF_THE_GO_OPERATOR),
        "old:1",
    ),
    "what is loaded counts for more than what is wanted": (
        ModuleOnNode(node(READY), entry(NEW), loaded(OLD)),
        "old:1",
    ),
    "and for more than a restored assignment": (serving(NEW, assignment=assigned(OLD)), "new:1"),
    "after a boot, it has what it had before": (booted(OLD, assignment=None), "old:1"),
    "with only its labels left, it is taken to have the good one": (
        ModuleOnNode(node(READY)),
        "old:1",
    ),
}


@pytest.mark.parametrize(("on_node", "image"), table(ADOPTIONS))
def test_a_missing_record_is_rebuilt_and_not_acted_on(on_node, image):
    adopted = adopt(MODULE, on_node)
    assert (image_of(adopted.revision), adopted.origin) == (image, Origin.ADOPTED)
    assert not plan_node(MODULE, on_node).leaving


KEPT = {
    "a node that runs its assignment": (serving(OLD),),
    "one that has lost its NodeModulesConfig": (
        ModuleOnNode(node(READY), assignment=assigned(NEW)),
    ),
    "one that is on its way to another driver": (serving(OLD, assignment=upgrading(reloading(1))),),
    "one that has never had anything": (ModuleOnNode(node()),),
}


@pytest.mark.parametrize("on_node", table(KEPT))
def test_what_needs_no_adoption(on_node):
    assert adopt(MODULE, on_node) == on_node.assignment
