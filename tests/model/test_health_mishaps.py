"""What else can happen in the middle of a check, an oops, a repair or a startup taint."""

from datetime import timedelta

import pytest

from tests.model.cluster import loader, plugin
from tests.model.objects import READY, RESOURCE, STARTUP_TAINT
from tests.model.story import DefaultStory, Story
from tests.model.test_checks import pods_ever
from tests.model.test_defaults import ever_tainted
from tests.model.test_health import (
    CHECK,
    EVERY_REPAIR,
    has_taint,
    is_true,
    kill,
    problem_on,
    repairs_on,
)
from tests.model.world import DEVICES, KERNELS, REPAIRS, Defect

# An oops.


def oopsed(story):
    story.world.spoil("gpu:v2", Defect.OOPSES)
    story.set_release("v2")
    story.run()
    assert "NeedsReboot" in story.ready()["message"]
    return story


@pytest.mark.parametrize(
    ("mishap", "ends_with"),
    [
        pytest.param(lambda story: story.delete(), None, id="a deletion"),
        pytest.param(lambda story: story.label(story.nodes[0], "gpu", None), None, id="a label"),
        pytest.param(
            lambda story: story.edit(
                upgradePolicy={"strategy": "Manual"}, moduleLoader=loader("gpu", "v3")
            ),
            "v3",
            id="another strategy",
        ),
    ],
)
def test_nothing_but_a_reboot_ends_the_wait_after_an_oops(mishap, ends_with):
    story = oopsed(Story(1))
    mishap(story)
    story.run_past_deadlines()
    assert len(pods_ever(story, "Unload")) == 1
    assert "NeedsReboot" in story.ready()["message"] + story.degraded()
    assert story.tainted() == story.nodes

    story.boot(story.nodes[0])
    story.run_past_deadlines()
    assert (story.releases(), story.tainted()) == ([ends_with], [])


def test_what_stands_on_a_driver_that_has_oopsed_is_not_unloaded_either():
    story = Story(1)
    story.add_module("fs", {READY: ""})
    assert "fs" in oopsed(story).world.machines[story.nodes[0]].loaded


# The startup taint.


def test_the_startup_taint_returns_when_an_upgrade_leaves_a_rebooted_node_without_a_driver():
    story = Story(1, {"reload": "Reboot"}, startupTaint=STARTUP_TAINT)
    story.world.broken_images |= {"gpu:v1", "gpu:v2"}
    story.set_release("v2")
    story.run_past_deadlines(3)
    assert (story.releases(), story.tainted()) == ([None], [])
    assert has_taint(story, story.nodes[0], STARTUP_TAINT)


def test_it_returns_after_another_modules_upgrade_too():
    story = Story(
        1, {"reload": "Reboot"}, tolerations=[{"key": STARTUP_TAINT, "operator": "Exists"}]
    )
    story.add_module("nic", {"gpu": "yes"}, startupTaint=STARTUP_TAINT)
    story.world.broken_images.add("nic:v1")
    story.set_release("v2")
    story.run_past_deadlines(3)
    assert not story.tainted()
    assert has_taint(story, story.nodes[0], STARTUP_TAINT)


@pytest.mark.parametrize("policy", [{}, CHECK])
def test_it_does_not_return_where_the_upgrade_has_seen_the_node_serve(policy):
    story = Story(1, {"reload": "Reboot", **policy}, startupTaint=STARTUP_TAINT)
    story.set_release("v2")
    story.run()
    assert story.releases() == ["v2"]
    assert not any(STARTUP_TAINT in str(n["spec"]) for n, _ in story.storage.changes["nodes"])


def test_the_startup_taint_returns_on_a_new_kernel_for_which_nothing_is_proven():
    story = Story(1, startupTaint=STARTUP_TAINT, moduleLoader=loader("gpu", "v1", regexp="^6.1"))
    story.apply(moduleLoader=loader("gpu", "v2"), upgradePolicy={"paused": True})
    story.lose("controllerrevisions")
    story.run()
    story.boot(story.nodes[0], KERNELS[1])
    story.run()
    assert story.releases() == [None]
    assert has_taint(story, story.nodes[0], STARTUP_TAINT)


@pytest.mark.parametrize("turn", ["repair", "upgrade"])
def test_a_turn_does_not_lift_the_startup_taint_of_a_node_that_fails_its_check(turn):
    repair = EVERY_REPAIR if turn == "repair" else None
    story = Story(1, CHECK, startupTaint=STARTUP_TAINT, repair=repair)
    (name,) = story.nodes
    story.world.broken_images |= {"check of gpu:v1", "check of gpu:v2"}
    story.boot(name)
    story.run()
    story.set_release("v1" if repair else "v2")
    story.run_past_deadlines(3)
    assert has_taint(story, name, STARTUP_TAINT)
    assert repairs_on(story, name) == (REPAIRS if repair else ())


# Whose fault it is.


def test_an_image_that_does_not_load_on_a_new_kernel_is_no_fault_of_the_node():
    story = DefaultStory(2, repair=EVERY_REPAIR)
    name = story.nodes[0]
    story.world.spoil("gpu:v1", Defect.FAILS_TO_LOAD, KERNELS[1])
    story.world.set_up(name, False)
    story.run()
    story.boot(name, KERNELS[1])
    story.run_past_deadlines(3)
    assert (story.degraded(), problem_on(story, name)) == ("LoadFailed", None)
    assert not ever_tainted(story)


def test_nor_is_a_bad_plugin_that_came_while_it_was_cordoned():
    story = DefaultStory(1, repair=EVERY_REPAIR)
    story.world.set_cordon(story.nodes[0], True)
    story.run()
    story.world.broken_images.add("plugin:2")
    story.apply(**plugin("devicePlugin", "plugin:2"))
    story.world.set_cordon(story.nodes[0], False)
    story.run_past_deadlines(3)
    assert (story.degraded(), is_true(story, "Stalled")) == ("PluginFailed", True)
    assert not ever_tainted(story)


def test_a_plugin_that_waits_for_another_module_is_not_unhealthy():
    story = DefaultStory(1)
    tolerant = {"moduleLoader": None, "tolerations": [{"operator": "Exists"}]}
    story.add_module("monitor", {READY: ""}, **tolerant, **plugin("devicePlugin", "monitor:1"))
    story.set_taints(story.nodes[0], "NoSchedule", "maintenance")
    story.world.broken_images.add("monitor:1")  # It cannot work without the other's plugin.
    story.run_past_deadlines(2)
    assert problem_on(story, story.nodes[0]) is None


@pytest.mark.parametrize("are_named", [True, False])
def test_nodes_that_wait_for_a_plugin_with_another_resource_name_have_lost_nothing(are_named):
    story = Story(3, {"resourceNames": [RESOURCE] if are_named else None, "drain": "Wait"})
    story.apply(**plugin("devicePlugin"))
    for name in story.nodes[1:]:
        story.start_user(name)
    story.world.resources["plugin:2"] = renamed = f"{RESOURCE}-2"
    policy = {"resourceNames": [renamed] if are_named else None}
    story.edit(
        moduleLoader=loader("gpu", "v2"), upgradePolicy=policy, **plugin("devicePlugin", "plugin:2")
    )
    story.run_past_deadlines(2)
    assert story.releases() == ["v2", "v1", "v1"]
    assert [problem_on(story, name) for name in story.nodes] == [None] * 3


def test_a_node_that_has_never_served_where_the_others_do_stalls_no_later_edit():
    story = DefaultStory(0)
    story.nodes = [story.join(), story.join()]
    story.world.broken_images |= {f"plugin:{each} on {story.nodes[0]}" for each in (1, 2)}
    story.run_past_deadlines(2)
    story.apply(**plugin("devicePlugin", "plugin:2"))
    story.run_past_deadlines(3)
    assert not is_true(story, "Stalled")


def test_a_correction_gets_a_deadline_of_its_own():
    story = DefaultStory(1)
    story.world.broken_images |= {"plugin:2", "plugin:3"}
    story.apply(**plugin("devicePlugin", "plugin:2"))
    story.run_past_deadlines()
    story.apply(**plugin("devicePlugin", "plugin:3"))
    assert story.degraded() is None


@pytest.mark.parametrize("fails", [("gpu:v1", "gpu:v2"), ("plugin:1",)], ids=["load", "plugin"])
def test_a_release_does_not_wait_for_the_deadline_of_a_node_that_was_unhealthy(fails):
    story = DefaultStory(3)
    name = story.nodes[0]
    story.world.dead_nodes.add(name)
    story.world.broken_images |= {f"{each} on {name}" for each in fails}
    story.boot(name)
    story.run_past_deadlines()
    story.set_release("v2")
    story.run()
    assert story.releases()[1:] == ["v2"] * 2
    for _ in range(3):
        assert not any(is_true(story, each) for each in ("Ready", "Reconciling", "Stalled"))
        story.run_past_deadlines()


# Repairs.


def test_a_node_that_was_mended_by_hand_gets_time_to_come_up():
    story = DefaultStory(1, repair=EVERY_REPAIR)
    (name,) = story.nodes
    story.apply(upgradePolicy={"paused": True})
    kill(story, name, "Reboot")
    story.run_past_deadlines()
    story.world.set_cordon(name, True)
    story.apply(upgradePolicy={"paused": False})
    story.boot(name)
    story.run()
    story.world.broken_images.add("plugin:1")  # It is slow to start.
    story.world.set_cordon(name, False)
    story.run()
    story.world.broken_images.clear()
    story.run()
    assert is_true(story, "Ready")
    assert not ever_tainted(story)


def test_an_unload_that_hangs_does_not_keep_a_node_from_its_reboot():
    story = DefaultStory(1, repair=EVERY_REPAIR)
    (name,) = story.nodes
    story.world.machines[name].has_oopsed = True
    kill(story, name, "Reboot")
    story.run_past_deadlines(4)
    assert repairs_on(story, name) == REPAIRS
    assert is_true(story, "Ready")


def test_a_reload_happens_once_though_the_spec_turns_invalid_meanwhile():
    story = DefaultStory(1, repair={"steps": ["Reload"]})
    kill(story, story.nodes[0], "Reload")
    story.world.now += timedelta(seconds=700)
    story.run_until(lambda: pods_ever(story, "Unload"))
    story.edit(upgradePolicy={"maxUnavailable": "many"})
    for _ in range(40):
        story.round()
    assert story.degraded() == "InvalidSpec"
    assert (len(pods_ever(story, "Unload")), story.devices()) == (1, [DEVICES])


def test_a_load_that_hangs_is_a_fault_that_a_reboot_repairs():
    story = DefaultStory(1, field=None, repair={"steps": ["Reboot"]})
    (name,) = story.nodes
    story.world.hanging_loads.add(name)
    story.boot(name)
    story.run()
    story.world.hanging_loads.clear()
    story.run_past_deadlines()
    assert (problem_on(story, name), story.releases()) == ("False", ["v1"])


def test_a_node_that_serves_is_not_repaired_for_a_lost_record():
    story = DefaultStory(1, repair=EVERY_REPAIR)
    (name,) = story.nodes
    story.world.missing_images.add("gpu:v1")
    story.world.machines[name].pulled.clear()
    story.lose("nodemodulesconfigs")
    story.run_past_deadlines(3)
    assert (problem_on(story, name), story.devices()) == (None, [DEVICES])
    assert not ever_tainted(story)


def test_an_upgrade_that_waits_for_a_job_holds_up_no_restart_of_the_plugin():
    story = DefaultStory(2, busy=1, repair=EVERY_REPAIR)
    story.set_release("v2")
    story.run()
    kill(story, story.nodes[0], "RestartPlugin")
    story.run_past_deadlines()
    assert (story.releases(), story.devices()) == (["v1", "v2"], [DEVICES] * 2)
    assert story.jobs() == story.busy


def test_a_repair_whose_image_cannot_be_pulled_yields_its_place():
    story = DefaultStory(2, repair={"steps": ["Reload"], "maxUnhealthy": 2})
    story.world.missing_images.add("gpu:v1")
    story.world.machines[story.nodes[0]].pulled.clear()
    for name in story.nodes:
        kill(story, name, "Reload")
    story.run_past_deadlines(2)
    assert story.devices() == [0, DEVICES]
    assert "its Reload needs an image: not found" in story.ready()["message"]

    story.world.missing_images.clear()
    story.run_past_deadlines(3)
    assert is_true(story, "Ready")
