"""Sequences in which a rollout could cost more than it promises. The referee judges each step."""

from datetime import timedelta

import pytest

from kmm import labels
from tests.model.cluster import FIRST_GROUP, SELECTOR, loader, plugin, tolerating
from tests.model.objects import NAMESPACE, READY, REMOVAL_TAINTS, is_up, rollout_of
from tests.model.story import DEADLINE, Story
from tests.model.world import DEVICES, Defect

KERNEL_5_15 = ("5.15.0", "amd64", "small")
KERNEL_6_8 = ("6.8.0", "amd64", "small")
EVERY_NODE = {"maxUnavailable": "100%"}
either_plugin = pytest.mark.parametrize("field", ["dra", "devicePlugin"])


def after_a_failed_rollout(**spec):
    story = Story(3, **spec)
    story.world.spoil("gpu:v2", Defect.FAILS_TO_LOAD)
    story.set_release("v2")
    story.run_past_deadlines()
    assert (story.degraded(), story.releases()) == ("RolloutFailed", ["v1"] * 3)
    return story


def hung(story):
    return [name for name, node in story.world["nodes"].items() if not is_up(node)]


def plugin_pods(story):
    return [pod["metadata"]["name"] for name in story.nodes for pod in story.world.plugins(name)]


@pytest.mark.parametrize(
    ("second", "trait"),
    [
        pytest.param(KERNEL_6_8, "6.8.0", id="kernel"),
        pytest.param(("6.1.0", "arm64", "small"), "arm64", id="architecture"),
        pytest.param(("6.1.0", "amd64", "large"), "large", id="instance type"),
    ],
)
def test_a_driver_that_is_bad_on_one_group_costs_one_node(second, trait):
    story = Story([FIRST_GROUP] * 2 + [second] * 3, EVERY_NODE)
    story.world.spoil("gpu:v2", Defect.FAILS_TO_LOAD, where=trait)
    story.set_release("v2")
    story.run()
    assert sorted(story.releases()[2:], key=str) == [None, "v1", "v1"]
    story.nodes.append(story.join(second))
    story.run()
    assert (story.releases()[-1], story.devices()[-1]) == ("v1", DEVICES)
    story.run_past_deadlines()
    assert (story.degraded(), story.releases()[2:]) == ("RolloutFailed", ["v1"] * 4)


def test_a_node_that_joins_gets_its_groups_driver_and_not_another_groups():
    story = Story([FIRST_GROUP, KERNEL_6_8], EVERY_NODE)
    story.world.spoil("gpu:v2", Defect.FAILS_TO_LOAD, where="6.8.0")
    story.set_release("v2")
    story.run()
    story.nodes.append(story.join(KERNEL_6_8))
    story.run()
    assert (story.releases()[-1], story.devices()[-1]) == ("v1", DEVICES)


@either_plugin
def test_a_node_with_dead_devices_proves_nothing(field):
    story = Story(7, EVERY_NODE, **plugin(field))
    dead, *working = story.nodes
    story.world.dead_nodes.add(dead)
    for name in working:
        story.start_user(name)
    story.run()
    story.world.spoil("gpu:v2", Defect.NO_DEVICES)
    story.set_release("v2")
    story.run_past_deadlines(4)
    assert sum(f"job-{name}" not in story.world["pods"] for name in working) == 1
    assert (story.degraded(), story.devices()[1:]) == ("RolloutFailed", [DEVICES] * 6)
    assert rollout_of(story.module)["failure"]["node"] in working


def test_a_node_held_for_removal_boots_with_what_works_and_not_with_what_gave_no_verdict():
    story = Story(1, {"maxRemovals": 0})
    [node] = story.nodes
    story.world.dead_nodes.add(node)
    story.run()
    story.world.spoil("gpu:v2", Defect.NO_DEVICES)
    story.set_release("v2")
    story.run_past_deadlines()
    story.label(node, "gpu", None)
    story.run()
    assert story.releases() == ["v2"]
    story.world.dead_nodes.clear()
    story.boot(node)
    story.run()
    assert (story.releases(), story.devices()) == (["v1"], [DEVICES])
    assert story.degraded() == "RemovalHeld"


def test_a_node_held_for_removal_boots_another_kernel_with_what_works_there():
    story = Story([FIRST_GROUP, KERNEL_6_8], {"maxRemovals": 0})
    story.world.spoil("gpu:v2", Defect.NO_DEVICES, KERNEL_6_8[0])
    story.set_release("v2")
    story.run_past_deadlines()
    story.label(story.nodes[0], "gpu", None)
    story.run()
    assert story.releases() == ["v2", "v1"]
    story.boot(story.nodes[0], KERNEL_6_8[0])
    story.run()
    assert (story.releases(), story.devices()) == (["v1"] * 2, [DEVICES] * 2)


def with_v2_bad_on_the_second_nodes_kernel():
    story = Story([FIRST_GROUP, KERNEL_6_8], {"maxRemovals": 0})
    story.world.spoil("gpu:v2", Defect.NO_DEVICES, KERNEL_6_8[0])
    story.set_release("v2")
    story.run_past_deadlines()
    assert story.releases() == ["v2", "v1"]
    return story


def test_a_node_held_for_its_plugin_boots_another_kernel_with_what_works_there():
    story = with_v2_bad_on_the_second_nodes_kernel()
    story.apply(**plugin(None))
    story.boot(story.nodes[0], KERNEL_6_8[0])
    story.run()
    assert (story.releases()[0], story.devices()[0]) == ("v1", DEVICES)


@pytest.mark.parametrize("field", ["dra", None])
def test_a_held_node_boots_with_a_driver_that_works_after_the_spec_has_dropped_its_own(field):
    story = with_v2_bad_on_the_second_nodes_kernel()
    story.label(story.nodes[0], "gpu", None)
    story.apply(moduleLoader=None, **plugin(field))
    story.boot(story.nodes[0], KERNEL_6_8[0])
    story.run()
    assert (story.releases()[0], story.devices()[0]) == ("v1", DEVICES)


def test_a_held_node_keeps_its_plugin_through_a_boot_after_the_spec_has_dropped_it():
    story = Story([FIRST_GROUP] * 4 + [KERNEL_6_8])
    for name in story.nodes[:4]:
        story.label(name, "gpu", None)
    story.apply(**plugin(None))
    story.boot(story.nodes[0], KERNEL_6_8[0])
    story.run()
    assert (story.degraded(), story.devices()) == ("RemovalHeld", [DEVICES] * 4 + [0])


def test_a_held_node_boots_without_the_driver_that_needs_a_dependency_that_it_lacks():
    story = Story([FIRST_GROUP, KERNEL_6_8], {"maxRemovals": 0})
    story.label(story.nodes[1], "base", "yes")
    story.add_module("base", {"base": "yes"})
    story.apply(selector={labels.ready(NAMESPACE, "base"): ""}, moduleLoader=loader("gpu", "v2"))
    story.boot(story.nodes[0], KERNEL_6_8[0])
    story.run()
    assert (story.degraded(), story.releases()) == ("RemovalHeld", ["v1", "v2"])


def test_a_plugin_from_a_paused_edit_tolerates_the_taint_of_a_held_node_that_boots_into_it():
    story = Story(2, {"maxRemovals": 0}, tolerations=tolerating("gpu"))
    held, other = story.nodes
    story.set_taints(held, "NoExecute", "gpu")
    story.apply(upgradePolicy={"paused": True})
    story.apply(tolerations=None, moduleLoader=loader("gpu", "v2"), **plugin("dra", "plugin:2"))
    story.apply(upgradePolicy={"paused": False})
    for name in (other, held):
        story.boot(name, KERNEL_6_8[0])
        story.run()
    assert (story.degraded(), story.devices()) == ("RemovalHeld", [DEVICES] * 2)


def test_a_limit_on_removals_also_keeps_the_plugin_of_a_canary_in_mid_upgrade():
    story = Story(1, {"maxRemovals": 0})
    story.world.spoil("gpu:v2", Defect.NO_DEVICES)
    story.set_release("v2")
    story.run()
    assert story.tainted() == story.nodes
    story.edit(**plugin(None))
    story.run_past_deadlines()
    assert (story.releases(), story.devices()) == (["v1"], [DEVICES])
    assert story.degraded() == "RemovalHeld"
    story.command(labels.APPROVE_REMOVAL)
    story.run_past_deadlines()
    assert (story.releases(), story.plugins()) == (["v2"], [])


def test_a_node_boots_with_what_works_during_a_pause_too():
    story = Story(1)
    [node] = story.nodes
    story.world.dead_nodes.add(node)
    story.run()
    story.world.spoil("gpu:v2", Defect.NO_DEVICES)
    story.set_release("v2")
    story.run_past_deadlines()
    story.apply(upgradePolicy={"paused": True})
    assert story.releases() == ["v2"]
    story.world.dead_nodes.clear()
    story.boot(node)
    story.run()
    assert (story.releases(), story.devices()) == (["v1"], [DEVICES])


@pytest.mark.parametrize("label", [SELECTOR["gpu"], None], ids=["selected", "held"])
def test_a_kernel_without_a_mapping_does_not_hide_the_next_change_of_kernel(label):
    narrow = loader("gpu", "v1", regexp="^6")
    story = Story([FIRST_GROUP, KERNEL_6_8], {"maxRemovals": 0}, moduleLoader=narrow)
    node = story.nodes[0]
    story.world.spoil("gpu:v2", Defect.NO_DEVICES, KERNEL_6_8[0])
    story.edit(moduleLoader=loader("gpu", "v2", regexp="^6"))
    story.run_past_deadlines()
    story.label(node, "gpu", label)
    story.run()
    for kernel, *_ in KERNEL_5_15, KERNEL_6_8:
        story.boot(node, kernel)
        story.run()
    assert (story.releases(), story.devices()) == (["v1"] * 2, [DEVICES] * 2)


@pytest.mark.parametrize("halt", ["paused", "failed"])
def test_a_kernel_that_a_bad_edit_maps_waits_while_the_rollout_is_halted(halt):
    narrow = loader("gpu", "v1", regexp=r"^6\.8\.")
    story = Story([KERNEL_6_8] * 2, {"paused": halt == "paused"}, moduleLoader=narrow)
    story.world.spoil("gpu:v2", Defect.NO_DEVICES)
    story.edit(moduleLoader=loader("gpu", "v2", regexp=r"^[56]\."))
    story.run_past_deadlines()
    assert story.degraded() == ("RolloutFailed" if halt == "failed" else None)
    story.nodes.append(newcomer := story.join(KERNEL_5_15))
    story.run()
    assert story.releases() == ["v1", "v1", None]
    assert newcomer in story.ready()["message"]


def test_the_first_failed_take_back_stops_an_abort():
    story = Story(4, EVERY_NODE)
    story.set_release("v2")
    story.run()
    story.world.spoil("gpu:v1", Defect.FAILS_TO_LOAD)
    story.command(labels.ROLLOUT_ABORT)
    story.run()
    assert sorted(story.releases(), key=str) == [None, "v2", "v2", "v2"]
    for _ in range(4):
        story.run(after=DEADLINE + 100)
        assert (story.releases(), story.devices()) == (["v2"] * 4, [DEVICES] * 4)
    assert story.degraded()


def test_undoing_a_driver_that_hangs_does_not_fail_the_one_before_it():
    story = Story(3)
    story.set_release("v2")
    story.run()
    story.world.spoil("gpu:v3", Defect.HANGS)
    story.set_release("v3")
    story.run()
    [canary] = hung(story)
    story.set_release("v2")
    story.run_past_deadlines(3)
    story.nodes.append(story.join())
    story.run()
    assert [story.release_on(name) for name in story.nodes if name != canary] == ["v2"] * 3
    story.boot(canary)
    story.run_past_deadlines()
    assert (story.releases(), story.ready()["status"]) == (["v2"] * 4, "True")


def test_two_canaries_that_hang_and_are_deleted_stop_the_rollout():
    story = Story(5)
    story.repairs_left = 5
    story.world.spoil("gpu:v2", Defect.HANGS)
    story.set_release("v2")
    for _ in range(6):
        story.run(after=90)
    assert (story.repairs_left, story.degraded()) == (3, "RolloutFailed")
    assert [story.release_on(name) for name in story.world["nodes"]] == ["v1"] * 5


@pytest.mark.parametrize("mark", REMOVAL_TAINTS)
def test_canaries_that_an_autoscaler_removes_do_not_stop_the_rollout(mark):
    story = Story(5, {"minReadySeconds": 60})
    story.run(after=70)
    story.set_release("v2")
    for _ in range(3):
        story.run_until(lambda: "v2" in story.releases())
        [canary] = story.tainted()
        story.world.set_taint(canary, mark, "NoSchedule")
        story.round()
        story.world.set_up(canary, False)
        story.round()
        story.remove(canary)
        story.nodes.remove(canary)
    for _ in range(4):
        story.run(after=70)
    assert (story.releases(), story.ready()["status"]) == (["v2"] * 2, "True")


def test_a_canary_that_goes_down_while_it_is_being_deleted_gives_no_verdict():
    story = Story(3)
    story.set_release("v2")
    story.run_until(lambda: None in story.releases())
    [canary] = story.tainted()
    story.world.delete_behind_finalizer(canary)
    story.world.set_up(canary, False)
    story.run_past_deadlines(2)
    story.nodes.remove(canary)
    assert story.releases() == ["v2"] * 2
    assert "failure" not in rollout_of(story.module)


@either_plugin
def test_losing_every_node_modules_config_stops_no_plugin(field):
    story = Story(3, **plugin(field))
    before = plugin_pods(story)
    story.lose("nodemodulesconfigs")
    story.run()
    assert (plugin_pods(story), story.ready()["status"]) == (before, "True")


@either_plugin
def test_losing_the_revisions_too_after_a_failed_rollout_stops_no_plugin(field):
    story = after_a_failed_rollout(**plugin(field))
    before = plugin_pods(story)
    story.lose("nodemodulesconfigs", "controllerrevisions")
    story.run_past_deadlines()
    assert (plugin_pods(story), story.releases()) == (before, ["v1"] * 3)


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param({"moduleLoader": loader("gpu", "v2")}, id="of the image"),
        pytest.param({"moduleLoader": loader("gpu", "v2", versioned=True)}, id="and the version"),
        pytest.param(
            {"moduleLoader": loader("gpu", "v2")} | plugin("dra", "plugin:2"), id="and the plugin"
        ),
    ],
)
def test_what_runs_goes_on_when_a_backup_restores_the_module_alone_after_a_failed_edit(edit):
    versioned = "version" in edit["moduleLoader"]["container"]
    story = Story(3, moduleLoader=loader("gpu", "v1", versioned))
    story.world.spoil("gpu:v2", Defect.FAILS_TO_LOAD)
    story.edit(**edit)
    story.run_past_deadlines()
    story.restore_module_alone()
    story.run_past_deadlines(2)
    assert (story.releases(), story.ready()["status"]) == (["v1"] * 3, "False")
    # The old DaemonSet went with the old Module. Only the plugin in the spec can be made again.
    assert story.devices() == [DEVICES] * 3 or "lost" in story.ready()["message"].lower()
    assert "StartingPlugin" not in story.ready()["reason"] + story.ready()["message"]


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_mistyped_toleration_is_held_although_the_plugin_changes_too(has_loader):
    story = Story(3, {"maxRemovals": 1}, has_loader, tolerations=tolerating("gpu"))
    for name in story.nodes:
        story.set_taints(name, "NoExecute", "gpu")
        story.start_user(name)
        story.protected.add(name)
    story.run()
    before = plugin_pods(story)
    story.apply(tolerations=tolerating("gpv"), **plugin("dra", "plugin:2"))
    assert (story.degraded(), plugin_pods(story)) == ("RemovalHeld", before)


def test_an_approval_covers_only_the_nodes_that_the_status_named():
    story = Story(5, {"maxRemovals": 1})
    for name in story.nodes[:2]:
        story.label(name, "gpu", None)
    story.run()
    assert story.degraded() == "RemovalHeld"
    story.command(labels.APPROVE_REMOVAL)
    for name in story.nodes[2:]:
        story.label(name, "gpu", None)
    story.manager.hear()
    for job in story.manager.due():
        if job[0] is story.manager.node_reconciler:
            story.manager.run(job)
    story.run()
    assert (story.releases(), story.degraded()) == ([None, None, "v1", "v1", "v1"], "RemovalHeld")


def ten_seconds_of_disk_pressure(story, name):
    story.world.set_disk_pressure(name, True)
    story.run()
    story.run(after=4)
    story.world.set_disk_pressure(name, False)
    story.run()


def one_failed_read(story, name):
    """The node's ResourceSlices are listed to count its devices."""
    story.storage.failing_read = 1
    story.run_until(lambda: not story.storage.failing_read or not story.tainted())
    story.storage.failing_read = 0
    story.run()


@pytest.mark.parametrize(
    ("defect", "hiccup"),
    [(Defect.FAILS_TO_LOAD, ten_seconds_of_disk_pressure), (Defect.NO_DEVICES, one_failed_read)],
)
def test_a_hiccup_pauses_the_deadline_and_does_not_start_it_afresh(defect, hiccup):
    story = Story(2)
    story.world.spoil("gpu:v2", defect)
    story.set_release("v2")
    story.run()
    [canary] = story.tainted()
    for _ in range(3):
        story.world.now += timedelta(minutes=9)
        hiccup(story, canary)
    assert (story.degraded(), story.releases()) == ("RolloutFailed", ["v1", "v1"])


def test_a_node_that_a_dependent_kept_from_the_rollout_takes_the_new_driver_when_it_boots():
    story = Story(2)
    story.add_module("fs", {READY: ""}, upgradePolicy={"strategy": "OnReboot"})
    story.set_release("v2")
    story.run()
    assert story.releases() == ["v1", "v1"]
    story.boot(story.nodes[1])
    story.run()
    assert (story.releases(), story.devices()) == (["v1", "v2"], [DEVICES] * 2)
    assert "fs" in story.world.machines[story.nodes[1]].loaded


def test_a_driver_that_will_not_unload_is_the_nodes_obstacle_and_no_failure():
    story = Story(3)
    story.world.busy_nodes.add(story.nodes[0])
    story.set_release("v2")
    story.run_past_deadlines()
    assert (story.releases(), story.devices()) == (["v1", "v2", "v2"], [DEVICES] * 3)
    assert "failure" not in rollout_of(story.module)
    assert story.nodes[0] in story.ready()["message"]
