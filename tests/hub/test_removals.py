"""When a cluster loses its Module. `let_agents_work` returns the clusters that still have one."""

import random
import string

import pytest

from kmm import labels
from tests.hub import server
from tests.hub.manifests import SELECTOR, progressive
from tests.hub.test_revisions import stored_by_98b96e2
from tests.hub.world import World

TYPO = {"selector": {"example.com/fleet": "gpsu"}}


def edit(world, **spec):
    server.patch(world.fleets, "gpu", {"spec": spec})
    world.run()


def deselect(world, clusters):
    for name in clusters:
        world.clusters[name]["metadata"]["labels"] = {}
    world.run()


def approve(world, clusters):
    approval = {labels.APPROVE_REMOVAL: ",".join(clusters)}
    server.patch(world.fleets, "gpu", {"metadata": {"annotations": approval}})


def left(world, *silent):
    world.wait(seconds=2)
    return world.let_agents_work(*silent)


def held(world):
    return "".join(each.name for each in world.plan.results if each.state == "RemovalHeld")


@pytest.mark.parametrize(
    ("clusters", "limit", "deselected", "is_held"),
    [
        pytest.param(1, None, 1, False, id="a lone cluster's label is no edit"),
        pytest.param(5, None, 3, False, id="three may always go"),
        pytest.param(5, None, 4, True, id="four of five may not"),
        pytest.param(49, None, 4, False, id="a tenth may go"),
        pytest.param(49, None, 5, True, id="and it rounds down"),
        pytest.param(5, 0, 1, True, id="the user may allow none"),
        pytest.param(5, "80%", 4, False, id="or more"),
    ],
)
def test_how_many_clusters_may_lose_their_label(clusters, limit, deselected, is_held):
    names = "".join(sorted(string.ascii_letters))[:clusters]
    world = World(names)
    edit(world, maxRemovals=limit)
    world.let_agents_work()
    deselect(world, names[:deselected])
    assert left(world) == (names if is_held else names[deselected:])
    assert held(world) == (names[:deselected] if is_held else "")
    assert "".join(sorted(world.works)) == left(world)


@pytest.mark.parametrize("strategy", [None, progressive()], ids=["All", "Progressive"])
@pytest.mark.parametrize("clusters", ["a", "abc", "abcde"])
def test_a_mistyped_selector_takes_nothing_and_can_be_undone(strategy, clusters):
    world = World(clusters, strategy).install()
    before = server.plain(world.works)
    edit(world, **TYPO)
    world.wait(hours=5)
    assert (world.works, held(world)) == (before, clusters)
    assert world.condition("Stalled").reason == "RemovalHeld"
    assert "kmm hub approve gpu" in world.condition("Degraded").message
    edit(world, selector=SELECTOR)
    assert (world.works, world.condition("Ready").status) == (before, "True")


def test_an_edit_that_empties_a_fleet_is_not_held_if_it_has_no_nodes_or_no_limit():
    idle, unlimited = World("ab").install(), World("abcde").install()
    for name in "ab":
        idle.report(name, nodes=0)
    edit(idle, **TYPO)
    edit(unlimited, maxRemovals="100%", **TYPO)
    assert (left(idle), left(unlimited)) == ("", "")


def test_an_edit_that_narrows_the_selector_counts_like_labels():
    world = World("abc").install()
    world.clusters["c"]["metadata"]["labels"]["tier"] = "gold"
    edit(world, selector={"tier": "gold"})
    assert left(world) == "c"


def test_the_first_of_many_vanishing_labels_does_not_slip_through():
    world = World("abcde").install()
    for name in "abcd":
        deselect(world, name)
        world.wait(seconds=1)
        assert world.let_agents_work() == "abcde"
    assert left(world) == "abcde"


def test_the_removals_of_the_last_ten_minutes_count():
    world = World("abcde").install()
    for name in "abcd":
        deselect(world, name)
        left(world)
        world.wait(minutes=1)
    assert (left(world), held(world)) == ("de", "d")
    world.wait(seconds=world.plan.seconds_until_due)
    assert left(world) == "e"
    world.wait(minutes=10)
    assert world.fleet["metadata"]["annotations"] == {}


def test_an_approval_covers_only_the_clusters_that_it_names_and_only_once():
    world = World("abcde").install()
    edit(world, maxRemovals=0)
    deselect(world, "ab")
    approve(world, "abe")
    deselect(world, "cd")
    assert (left(world), held(world)) == ("cde", "cd")
    world.clusters["a"]["metadata"]["labels"] = dict(SELECTOR)
    world.let_agents_work()
    deselect(world, "ae")
    assert (left(world), held(world)) == ("acde", "acde")


def test_approved_removals_do_not_count():
    world = World("abcdef").install()
    approve(world, "abcd")
    deselect(world, "abcd")
    deselect(world, "e")
    assert left(world) == "f"


def test_a_removal_waits_for_its_agent_and_can_be_called_off_until_then():
    world = World("ab").install()
    deselect(world, "ab")
    assert left(world, "a", "b") == "ab"
    assert "has yet to hear of it" in world.condition("Progressing").message
    world.clusters["a"]["metadata"]["labels"] = dict(SELECTOR)
    assert (left(world), world.owned & {"a"}) == ("a", set())


@pytest.mark.parametrize("exists", [True, False])
def test_a_manifest_work_that_cannot_be_applied_stays_only_if_its_module_exists(exists):
    world = World("a").install()
    if not exists:
        del world.modules["a"]
    deselect(world, "a")
    world.wait(seconds=2)
    world.fetch("a", refusal="denied")
    world.run()
    assert ("deletionTimestamp" not in world.works["a"]["metadata"]) == exists
    assert ("denied" in world.condition("Ready").message) == exists


def test_a_manifest_work_that_no_agent_has_seen_goes_without_one():
    world = World("a")
    world.run()
    deselect(world, "a")
    world.wait(seconds=2)
    assert world.works == {}


@pytest.mark.parametrize("then", [None, progressive()], ids=["All", "Progressive"])
def test_a_move_to_another_namespace_needs_an_approval_and_leaves_no_module_behind(then):
    world = World("a").install()
    old = world.modules["a"]
    edit(world, spokeNamespace="other")
    edit(world, rolloutStrategy=then)
    assert (left(world), held(world)) == ("a", "a")
    assert world.modules["a"]["metadata"]["namespace"] == "drivers"
    approve(world, "a")
    world.run()
    world.fetch("a")
    world.run()
    assert (world.owned, world.modules["a"]["spec"]) == ({"a"}, old["spec"])
    assert "deletionTimestamp" in world.works["a"]["metadata"]
    left(world)
    assert (world.modules["a"]["metadata"]["namespace"], held(world)) == ("other", "")


def test_a_deletion_is_never_held_and_waits_for_every_agent():
    world = World("abcde").install()
    edit(world, maxRemovals=0, **TYPO)
    server.delete(world.fleets, "gpu")
    assert (world.let_agents_work("e"), world.state("e")) == ("e", "Removing")
    assert (world.let_agents_work(), world.fleets, world.works) == ("", {}, {})


@pytest.mark.parametrize("collector_is_done", [False, True])
@pytest.mark.parametrize("stored_by_release", [False, True])
def test_a_deletion_that_orphans_takes_nothing(collector_is_done, stored_by_release):
    world = stored_by_98b96e2("halted") if stored_by_release else World("ab")
    world.let_agents_work()
    world.fleet["metadata"]["finalizers"].append("orphan")
    server.delete(world.fleets, "gpu")
    if collector_is_done:
        for revision in world.revisions.values():
            del revision["metadata"]["ownerReferences"]
        world.fleet["metadata"]["finalizers"].remove("orphan")
    assert (world.let_agents_work(), sorted(world.works)) == ("ab", ["a", "b"])
    assert not world.fleets or world.fleet["metadata"]["finalizers"] == ["orphan"]


@pytest.mark.parametrize("stored_by_release", [False, True])
def test_a_hub_that_is_restored_empty_takes_nothing(stored_by_release):
    world = stored_by_98b96e2("halted") if stored_by_release else World("ab")
    world.let_agents_work()
    for objects in (world.fleets, world.works, world.revisions, world.configs):
        objects.clear()
    assert world.let_agents_work() == "ab"


def test_a_cluster_that_leaves_the_hub_keeps_its_module():
    world = World("abcde").install()
    world.clusters.clear()
    assert (world.let_agents_work(), world.works) == ("abcde", {})


@pytest.mark.parametrize("seed", range(8))
def test_no_more_than_three_unapproved_removals_begin_in_any_ten_minutes(seed):
    chance, names = random.Random(seed), "abcdefgh"
    world, begun, approved = World(names).install(), [], set()

    def removing():
        options = {name: work["spec"]["deleteOption"] for name, work in world.works.items()}
        return {name for name, option in options.items() if option["propagationPolicy"] != "Orphan"}

    for _ in range(40):
        before, had = removing(), set(world.modules)
        match chance.randrange(5):
            case 0 | 1:
                for name in chance.sample(names, chance.randrange(1, 4)):
                    world.clusters[name]["metadata"]["labels"] = chance.choice([{}, SELECTOR])
            case 2:
                server.patch(
                    world.fleets, "gpu", {"spec": chance.choice([TYPO, {"selector": SELECTOR}])}
                )
            case 3 if chance.random() < 0.3:
                approved = set(held(world))
                approve(world, approved)
        world.wait(seconds=chance.choice([1, 3, 100]))
        begun += [(world.now, name) for name in removing() - before - approved]
        assert len({name for at, name in begun if (world.now - at).total_seconds() < 600}) <= 3
        permitted, approved = removing(), set()
        world.let_agents_work(*chance.sample(names, 3))
        assert had - set(world.modules) <= permitted
    assert begun
