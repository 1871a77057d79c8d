"""A driver that breaks after its rollout: what is said, what is kept off, what is repaired."""

from contextlib import suppress
from dataclasses import replace

import pytest

from kmm import labels
from tests.model.cluster import loader, plugin
from tests.model.manager import SETTINGS, Manager
from tests.model.objects import (
    GPU,
    READY,
    STARTUP_TAINT,
    condition,
    labels_of,
    rollout_of,
    taints_of,
)
from tests.model.storage import Crash
from tests.model.story import DefaultStory, Story
from tests.model.test_checks import pods_ever
from tests.model.test_defaults import ever_tainted
from tests.model.world import DEVICES, REPAIRS, Defect

EVERY_REPAIR = {"steps": list(REPAIRS)}
CHECK = {"healthCheck": {"container": {"image": "check:1"}}}


def is_true(story, kind):
    return condition(story.module, kind)["status"] == "True"


def problem_on(story, name):
    return condition(story.world["nodes"][name], labels.PROBLEM_CONDITION).get("status")


def has_taint(story, name, key):
    return any(each["key"] == key for each in taints_of(story.world["nodes"][name]))


def repairs_on(story, name):
    return story.referee.seen.nodes[name].repairs


def kill(story, name, cure=None):
    story.world.dead_nodes.add(name)
    story.world.cures |= {name: cure} if cure else {}
    story.run()


@pytest.mark.parametrize("field", ["devicePlugin", "dra"])
def test_devices_that_vanish_show_at_once_and_are_a_fault_after_the_deadline(field):
    story = DefaultStory(2, field)
    broken, other = story.nodes
    kill(story, broken)
    assert (story.ready()["reason"], story.degraded()) == ("WaitingForDevices", None)
    assert problem_on(story, broken) is None

    story.run_past_deadlines(2)
    assert story.degraded() == "Unhealthy"
    assert f"{broken} (it offers 0 of the 4 devices that it had)" in story.ready()["message"]
    assert (problem_on(story, broken), problem_on(story, other)) == ("True", None)
    assert not is_true(story, "Stalled")
    assert not ever_tainted(story)

    story.restart_manager()
    story.run()
    assert story.degraded() == "Unhealthy"
    story.world.dead_nodes.clear()
    story.run()
    assert is_true(story, "Ready")
    assert problem_on(story, broken) == "False"


def test_a_lower_count_can_be_accepted():
    story = DefaultStory(2)
    kill(story, story.nodes[0])
    story.run_past_deadlines()
    story.referee.seen.nodes[story.nodes[0]].most_devices = 0
    accepted = {"metadata": {"annotations": {labels.ACCEPT_DEVICES: "0"}}}
    story.storage.patch("nodes", story.nodes[0], accepted)
    story.run()
    assert is_true(story, "Ready")


def test_one_dead_card_holds_no_release():
    story = Story(3)
    kill(story, story.nodes[0])
    story.run_past_deadlines()
    story.set_release("v2")
    story.run_past_deadlines(3)
    assert story.releases() == ["v2"] * 3
    assert story.degraded() == "Unhealthy"
    assert not any(is_true(story, each) for each in ("Ready", "Reconciling", "Stalled"))


def test_a_bad_edit_of_the_plugin_is_no_fault_of_the_nodes_and_is_not_repaired():
    story = DefaultStory(1, repair=EVERY_REPAIR)
    story.world.broken_images.add("plugin:2")
    story.apply(**plugin("devicePlugin", "plugin:2"))
    story.run_past_deadlines(3)
    assert (story.degraded(), is_true(story, "Stalled")) == ("PluginFailed", True)
    assert not ever_tainted(story)


def test_faults_that_cluster_on_the_new_revision_fail_it():
    story = DefaultStory(5, busy=3)
    story.set_release("v2")
    story.run()
    assert story.releases() == ["v1"] * 3 + ["v2"] * 2
    for name in story.nodes[3:]:
        story.world.machines[name].defect = Defect.NO_DEVICES
    story.run()
    story.end_jobs()
    assert "RevisionInDoubt" in story.ready()["message"]
    assert story.releases() == ["v1"] * 3 + ["v2"] * 2

    story.run_past_deadlines()
    assert story.degraded() == "RolloutFailed"
    assert (story.releases(), story.devices()) == (["v1"] * 5, [DEVICES] * 5)


def test_one_fault_on_the_new_revision_does_not():
    story = DefaultStory(4, busy=2)
    story.set_release("v2")
    story.run()
    kill(story, story.nodes[3])
    story.run_past_deadlines()
    story.end_jobs()
    assert story.releases() == ["v2"] * 4
    assert not rollout_of(story.module).get("failure")


def test_ready_names_the_nodes_that_a_taint_keeps_unserved():
    story = DefaultStory(2)
    story.set_taints(story.nodes[0], "NoSchedule", "maintenance")
    story.run()
    assert (
        f"{story.nodes[0]} (maintenance:NoSchedule): selected, but not" in story.ready()["message"]
    )


def test_different_digests_under_one_tag_are_named():
    story = DefaultStory(1)
    assert "MixedDigests" not in story.ready()["message"]
    story.world.digests["gpu:v1-6.1.0"] = "sha256:2"
    late = story.join()
    story.run()
    assert f"{story.nodes[0]} (sha256:1); 1 node: {late} (sha256:2)" in story.ready()["message"]
    assert is_true(story, "Ready")


# Keeping work off.


def test_the_startup_taint_returns_after_a_reboot_until_the_driver_serves_and_is_checked():
    story = Story(1, CHECK, startupTaint=STARTUP_TAINT)
    (name,) = story.nodes
    assert not has_taint(story, name, STARTUP_TAINT)
    story.world.broken_images |= {"gpu:v1", "check of gpu:v1"}
    story.boot(name)
    story.run()
    assert has_taint(story, name, STARTUP_TAINT)

    story.world.broken_images.remove("gpu:v1")
    story.run()
    assert (story.devices(), story.degraded()) == ([DEVICES], "CheckFailed")
    assert has_taint(story, name, STARTUP_TAINT)

    story.world.broken_images.clear()
    story.run(after=300)
    assert not has_taint(story, name, STARTUP_TAINT)
    assert not story.has_a_health_check()


@pytest.mark.parametrize("tolerated", [(), (STARTUP_TAINT,)])
def test_it_returns_to_the_managers_own_node_only_if_the_manager_tolerates_it(tolerated):
    story = Story(2, startupTaint=STARTUP_TAINT)
    settings = replace(SETTINGS, own_node=story.nodes[0], startup_taints=tolerated)
    story.manager = Manager(story.world, settings)
    story.world.broken_images.add("gpu:v1")
    for name in story.nodes:
        story.boot(name)
    story.run()
    assert [has_taint(story, n, STARTUP_TAINT) for n in story.nodes] == [bool(tolerated), True]


def test_a_taint_that_has_returned_goes_with_its_module():
    story = Story(1, startupTaint=STARTUP_TAINT)
    story.world.broken_images.add("gpu:v1")
    story.boot(story.nodes[0])
    story.run()
    story.delete()
    story.run()
    assert not has_taint(story, story.nodes[0], STARTUP_TAINT)


def test_a_taint_does_not_return_if_it_would_keep_out_what_it_waits_for():
    story = DefaultStory(1)
    story.add_module("fs", {READY: ""}, startupTaint="example.com/fs")
    story.boot(story.nodes[0])
    story.run()
    assert set(story.world.machines[story.nodes[0]].loaded) == {"gpu", "fs"}
    assert story.devices() == [DEVICES]


def test_a_node_that_reboots_while_cordoned_gets_its_kernel_modules_and_nothing_else():
    story = DefaultStory(1)
    story.add_module("fs", {READY: ""})
    (name,) = story.nodes
    story.world.set_cordon(name, True)
    story.run()
    story.boot(name)
    story.run()
    assert set(story.world.machines[name].loaded) == {"gpu", "fs"}
    assert READY not in labels_of(story.world["nodes"][name])
    assert not story.plugins()


# Repairs.


@pytest.mark.parametrize("field", ["devicePlugin", "dra"])
@pytest.mark.parametrize("cure", REPAIRS)
def test_the_steps_are_tried_in_order_until_one_helps(field, cure):
    story = DefaultStory(2, field, repair=EVERY_REPAIR)
    broken = story.nodes[1]
    kill(story, broken, cure)
    assert not ever_tainted(story)
    story.run_past_deadlines(3)
    assert repairs_on(story, broken) == REPAIRS[: REPAIRS.index(cure) + 1]
    assert (is_true(story, "Ready"), problem_on(story, broken)) == (True, "False")
    assert ever_tainted(story) == [broken]
    assert not story.tainted()


def test_a_node_that_stays_broken_is_quarantined_until_it_is_retried_or_recovers():
    story = DefaultStory(2, repair=EVERY_REPAIR)
    broken = story.nodes[0]
    kill(story, broken)
    for _ in range(6):
        story.run_past_deadlines()
        story.restart_manager()
    story.run()
    assert (repairs_on(story, broken), story.degraded()) == (REPAIRS, "Quarantined")
    assert has_taint(story, broken, labels.QUARANTINE_TAINT)
    assert story.plugins() == ["plugin:1"] * 2

    story.retry_repairs(broken)
    story.run()
    assert not has_taint(story, broken, labels.QUARANTINE_TAINT)
    story.run_past_deadlines(3)
    assert (repairs_on(story, broken), story.degraded()) == (REPAIRS, "Quarantined")

    story.boot(broken)
    story.world.dead_nodes.clear()
    story.run()
    assert is_true(story, "Ready")
    assert not has_taint(story, broken, labels.QUARANTINE_TAINT)


def test_a_node_that_keeps_breaking_runs_out_of_repairs_for_a_week():
    story = DefaultStory(1, repair={"steps": ["RestartPlugin"]})
    (name,) = story.nodes
    for expected in (None, "Quarantined"):
        kill(story, name, "RestartPlugin")
        story.run_past_deadlines()
        assert story.degraded() == expected
    story.world.dead_nodes.clear()
    story.run()
    story.run(after=7 * 24 * 3600)
    story.referee.seen.nodes[name].repairs = ()
    kill(story, name, "RestartPlugin")
    story.run_past_deadlines()
    assert is_true(story, "Ready")


def test_a_repair_waits_for_a_job_and_a_pause_as_an_upgrade_does():
    story = DefaultStory(1, busy=1, repair=EVERY_REPAIR)
    (name,) = story.nodes
    kill(story, name, "Reload")
    story.run_past_deadlines(3)
    assert (repairs_on(story, name), story.jobs()) == (("RestartPlugin",), [name])
    assert f"WaitingForHolders: ns/job-{name}" in story.ready()["message"]

    story.apply(upgradePolicy={"paused": True})
    story.end_jobs()
    assert story.degraded() == "Unhealthy"
    story.apply(upgradePolicy={"paused": False})
    assert is_true(story, "Ready")


def test_with_too_many_unhealthy_nodes_none_is_repaired():
    story = Story(5, repair=EVERY_REPAIR)
    for name in story.nodes[:2]:
        kill(story, name, "Reload")
    story.run_past_deadlines(2)
    assert "TooManyUnhealthy" in story.ready()["message"]
    assert not ever_tainted(story)

    story.apply(repair={"maxUnhealthy": 2})
    assert len(story.tainted()) == 1
    story.run_past_deadlines(2)
    assert is_true(story, "Ready")


def test_a_module_without_a_loader_skips_the_reload_and_can_reboot():
    story = Story(1, has_loader=False, repair=EVERY_REPAIR)
    kill(story, story.nodes[0], "Reboot")
    story.run_past_deadlines(2)
    assert repairs_on(story, story.nodes[0]) == ("RestartPlugin", "Reboot")
    assert is_true(story, "Ready")


# Pools.


@pytest.mark.parametrize("how", ["label", "rename"])
@pytest.mark.parametrize(("release", "unloads"), [("v1", 0), ("v2", 1)])
def test_a_node_that_moves_to_a_module_with_the_same_driver_reloads_nothing(how, release, unloads):
    story = DefaultStory(1)
    (name,) = story.nodes
    selector = {"gpu": "pool" if how == "label" else "yes"}
    story.add_module("twin", selector, moduleLoader=loader("gpu", release))
    story.label(name, "gpu", "pool") if how == "label" else story.delete()
    story.run()
    assert len(pods_ever(story, "Unload")) == unloads
    assert story.world.machines[name].loaded["gpu"]["name"] == "twin"
    assert condition(story.world["modules"]["twin"], "Ready")["reason"] == "AllNodesReady"
    assert (story.module is None) == (how == "rename")


def a_move_under_way(rounds, driver="v1", dependent="v1"):
    """A driver and its dependent are so many rounds into their hand-over to another pool."""
    story = DefaultStory(1)
    story.add_module("peer", {READY: ""})
    story.add_module("twin", {"gpu": "pool"}, moduleLoader=loader("gpu", driver))
    on_twin = {labels.ready(GPU[0], "twin"): ""}
    story.add_module("twin-peer", on_twin, moduleLoader=loader("peer", dependent))
    story.label(story.nodes[0], "gpu", "pool")
    for _ in range(rounds):
        story.round()
    return story


@pytest.mark.parametrize(
    ("driver", "dependent", "unloads"), [("v1", "v1", 0), ("v1", "v2", 1), ("v2", "v1", 2)]
)
def test_a_dependent_moves_to_another_pool_along_with_its_driver(driver, dependent, unloads):
    story = a_move_under_way(0, driver, dependent)
    (name,) = story.nodes
    story.run()
    assert len(pods_ever(story, "Unload")) == unloads
    loaded = story.world.machines[name].loaded
    assert [loaded[each]["name"] for each in ("gpu", "peer")] == ["twin", "twin-peer"]


def owners_in_the_kernel(story):
    loaded = story.world.machines[story.nodes[0]].loaded
    return {module: entry["name"] for module, entry in loaded.items()}


@pytest.mark.parametrize("rounds", [3, 4, 5])
def test_a_move_that_is_undone_half_way_hands_the_loads_back(rounds):
    story = a_move_under_way(rounds)
    story.label(story.nodes[0], "gpu", "yes")
    story.run()
    assert owners_in_the_kernel(story) == {"gpu": "gpu", "peer": "peer"}
    assert story.ready()["status"] == "True"


@pytest.mark.parametrize("rounds", [3, 4, 5])
@pytest.mark.parametrize(("heir", "left"), [("twin", {}), ("twin-peer", {"gpu": "twin"})])
def test_an_heir_that_is_deleted_half_way_unloads_what_it_has_taken_over(heir, left, rounds):
    story = a_move_under_way(rounds)
    story.storage.delete("modules", heir)
    story.run()
    assert owners_in_the_kernel(story) == left
    assert heir not in story.world["modules"]


def test_a_dependent_is_handed_over_whichever_write_is_a_managers_last():
    for writes in range(1, 30):
        story = a_move_under_way(0)
        story.storage.mishap = (writes, Crash())
        with suppress(Crash):
            story.run()
        story.storage.mishap = None
        story.restart_manager()
        story.run()
        assert not pods_ever(story, "Unload"), writes


def test_an_heir_unloads_no_driver_under_a_dependent_of_its_predecessor():
    story = DefaultStory(1, **plugin(None))
    (name,) = story.nodes
    story.add_module("peer", {READY: ""}, **plugin("dra"))
    story.add_module("twin", {"gpu": "pool"}, moduleLoader=loader("gpu", "v1"))
    story.world.start_user(name, "dra")
    story.world.machines[name].user = None  # The referee would take it for a user of gpu's plugin.
    story.label(name, "gpu", "pool")
    story.run()
    story.storage.delete("modules", "twin")
    story.run()
    assert owners_in_the_kernel(story) == {"gpu": "twin", "peer": "peer"}
    story.world.end_user(name)
    story.run()
    assert owners_in_the_kernel(story) == {}
