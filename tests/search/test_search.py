"""The searches that are run. search.py says what their depth counts."""

import gc
import os

import pytest

from tests.search import events
from tests.search.search import Search, installed
from tests.search.steps import is_quiet
from tests.search.world import KERNELS

OLD, NEW = KERNELS
FLEETS = {
    "two groups": {"a": OLD, "b": OLD, "c": NEW},
    "one group, and room for a node": {"a": OLD, "b": OLD},
    "two groups of one, and room for a node": {"a": OLD, "c": NEW},
}
SHALLOW = [("two groups", ("at each step",))]
DEEP = [
    *((fleet, ("at each step",)) for fleet in FLEETS),
    ("two groups", ("at each step", "when all is quiet")),
]


@pytest.fixture
def without_garbage_collection():
    """The search keeps nearly all that it makes, so looking for cycles only costs time."""
    gc.disable()
    yield
    gc.enable()


def first_edit(state):
    yield "the spec is edited to v2", events.edit(state, "v2")


@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("without_garbage_collection")
@pytest.mark.parametrize(
    ("fleet", "moments"), DEEP if os.environ.get("SEARCH") == "deep" else SHALLOW, ids=str
)
def test_no_order_of_events_breaks_a_promise(fleet, moments):
    """The first event is an edit. Each of `moments` says when one more, of any kind, may come."""
    search = Search()
    states = search.deepen(search.start(installed(**FLEETS[fleet])), first_edit)
    for moment in moments:
        states = search.deepen(states if moment == "at each step" else filter(is_quiet, states))
    print(f"\n{fleet}: depth {1 + len(moments)}, {len(search.reached):,} states")
    if search.harmful:
        pytest.fail("\n\n".join(search.traces()), pytrace=False)
