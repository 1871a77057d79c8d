"""Sequences of events too particular for a random history to find, each with its outcome."""

from collections import Counter

import pytest

from controllers.rollout.reconciler import RolloutReconciler
from kmm import labels
from tests.model.cluster import FIRST_GROUP, SELECTOR, loader, plugin
from tests.model.kubelet import exited
from tests.model.objects import GPU, is_deleting, labels_of
from tests.model.story import Story

CHECKED = {"healthCheck": {"container": {"image": "check:1"}}}
DEVICE_PLUGIN = plugin("devicePlugin")


def stop_plugins_slowly(story):
    run_pod, stopping = story.kubelet.run_pod, []

    def stop_slowly(pod):
        if labels.ROLE in labels_of(pod) and is_deleting(pod):
            stopping.append(pod["metadata"]["name"])
            if stopping.count(stopping[-1]) < 8:
                return
        run_pod(pod)

    story.kubelet.run_pod = stop_slowly


def test_an_unload_waits_for_a_plugin_that_is_slow_to_stop():
    story = Story(1)
    stop_plugins_slowly(story)
    story.set_release("v2")
    story.run_until(lambda: story.releases() == ["v2"])


def test_an_earlier_revision_has_a_canary_again_whichever_reconciler_runs_first():
    story = Story(4, {"maxUnavailable": "100%"})
    for release in ("v2", "v3"):
        story.set_release(release)
        story.run()
    story.world.broken_images.add("gpu:v2")
    story.set_release("v2")
    story.manager.hear()
    story.manager.run(next(j for j in story.manager.due() if isinstance(j[0], RolloutReconciler)))
    story.run()
    assert story.releases() == [None, "v3", "v3", "v3"]


def test_a_node_is_drained_again_when_its_reload_becomes_a_reboot():
    story = Story(1)
    canary = story.nodes[0]
    story.world.start_user(canary, role=None)
    story.protected.add(canary)
    story.world.busy_nodes.add(canary)
    story.set_release("v2")
    story.run()
    assert story.ready()["reason"] == "UnloadFailed"

    story.apply(upgradePolicy={"reload": "Reboot"})
    assert story.releases() == ["v1"]
    assert f"is Draining: ns/job-{canary}" in story.ready()["message"]
    story.protected.clear()
    story.run()
    assert story.releases() == ["v2"]


def test_a_removed_toleration_is_held_for_a_module_without_a_loader():
    tolerations = [{"key": "gpu", "operator": "Exists"}]
    story = Story(3, {"maxRemovals": 1}, has_loader=False, tolerations=tolerations)
    for node in story.nodes:
        story.set_taints(node, "NoExecute", "gpu")
    story.apply(tolerations=[{"key": "gpv", "operator": "Exists"}])
    assert story.ready()["reason"] == "RemovalHeld"
    [daemon_set] = story.world["daemonsets"].values()
    assert tolerations[0] in daemon_set["spec"]["template"]["spec"]["tolerations"]


def test_a_taint_unloads_neither_a_module_nor_its_dependent():
    story = Story(1)
    story.add_module("fs", {labels.ready(*GPU): ""})
    story.referee.invariants.may_unload = False
    story.world.set_cordon(story.nodes[0], True)
    story.run()
    story.run()
    assert set(story.world.machines[story.nodes[0]].loaded) == {"gpu", "fs"}
    assert story.world["modules"]["fs"]["status"].get("heldRemoval") is None


def test_swapping_a_plugin_unloads_no_dependent():
    story = Story(2, has_loader=False)
    story.add_module("fs", {labels.plugin_ready(*GPU, "dra"): ""})
    story.referee.invariants.may_unload = False
    stop_plugins_slowly(story)
    story.edit(dra={"container": {"image": "plugin:2"}})
    for _ in range(80):
        story.round()
    assert story.plugins() == ["plugin:2"] * 2
    assert all("fs" in machine.loaded for machine in story.world.machines.values())


@pytest.mark.parametrize(("second_edit", "loads"), [({"6.8.0": "good"}, "good"), ({}, None)])
def test_a_mapping_that_was_corrected_or_withdrawn_reaches_no_node(second_edit, loads):
    def mapped(releases):
        mappings = [
            {"literal": kernel, "containerImage": f"gpu:{release}-{kernel}"}
            for kernel, release in ({"6.1.0": "v1"} | releases).items()
        ]
        return {"container": {"kernelMappings": mappings, "modprobe": {"moduleName": "gpu"}}}

    story = Story(1, {"paused": True}, moduleLoader=mapped({}))
    story.apply(moduleLoader=mapped({"6.8.0": "bad"}))
    story.apply(moduleLoader=mapped(second_edit))
    story.nodes.append(story.join(("6.8.0", *FIRST_GROUP[1:])))
    story.run()
    assert story.releases() == ["v1", loads]


def test_a_dependent_that_cannot_unload_is_its_nodes_obstacle_and_no_verdict():
    story = Story(2)
    story.add_module("fs", {labels.ready(*GPU): ""})
    story.kubelet.take_out = lambda entry, node, action: exited(1)
    story.set_release("v2")
    story.run()
    story.run(after=700)
    assert (story.tainted(), story.plugins()) == (story.nodes[1:], ["plugin:1"])
    assert story.degraded() != "RolloutFailed"
    assert f"Deferred: 1 node: {story.nodes[0]}" in story.ready()["message"]
    assert "the Module ns/fs does not unload" in story.ready()["message"]


def test_an_abort_turns_back_a_node_that_is_half_way():
    story = Story(2)
    story.world.broken_images.add("gpu:v2")
    story.set_release("v2")
    story.run()
    story.command(labels.ROLLOUT_ABORT)
    story.run()
    assert (story.tainted(), story.releases()) == ([], ["v1", "v1"])


def test_a_failed_canary_is_rolled_back_however_long_that_drain_takes():
    story = Story(2, CHECKED | {"drainTimeoutSeconds": 60})
    canary = story.nodes[0]
    story.world.broken_images.add("check of gpu:v2")
    story.set_release("v2")
    story.run_until(story.has_a_health_check)
    story.protected.add(canary)
    story.start_user(canary)
    story.run()
    story.run(after=70)
    assert story.tainted() == [canary]
    story.world.end_user(canary)
    story.run()
    assert (story.tainted(), story.releases()) == ([], ["v1", "v1"])


def test_a_canary_that_rejoins_does_not_escape_its_health_check():
    story = Story(3, CHECKED)
    story.world.broken_images.add("check of gpu:v2")
    story.set_release("v2")
    story.run_until(story.has_a_health_check)
    story.rejoin(story.nodes[0])
    story.run()
    assert story.releases() == ["v1"] * 3


def test_nodes_that_passed_their_check_stay_upgraded_through_a_retry_that_fails():
    story = Story(3, CHECKED)
    story.set_release("v2")
    story.run_until(story.has_a_health_check)
    story.run_until(lambda: story.nodes[0] not in story.tainted())
    story.world.broken_images.add("check of gpu:v2")
    story.run()
    story.command(labels.ROLLOUT_RETRY)
    story.run()
    assert (story.ready()["reason"], story.releases()) == ("RolloutFailed", ["v2", "v1", "v1"])


def test_adding_a_loader_in_a_pause_takes_no_plugin_from_a_cordoned_node():
    story = Story(2, {"paused": True}, has_loader=False, **DEVICE_PLUGIN)
    story.world.set_cordon(story.nodes[0], True)
    story.run()
    story.apply(moduleLoader=loader("gpu", "v1"))
    assert story.plugins() == ["plugin:1"] * 2


def test_device_classes_stay_until_their_driver_is_replaced_everywhere():
    story = Story(2, {"paused": True}, dra={"deviceClasses": [{"name": "gpu"}]})
    story.apply(**DEVICE_PLUGIN)
    assert list(story.world["deviceclasses"]) == ["gpu"]
    story.apply(upgradePolicy={"paused": False})
    assert list(story.world["deviceclasses"]) == []


def test_a_new_node_that_two_startup_taints_block_is_reported():
    story = Story(1, startupTaint="example.com/gpu")
    story.add_module("nic", SELECTOR, startupTaint="example.com/nic")
    story.set_taints(story.join(), "NoSchedule", "example.com/gpu", "example.com/nic")
    story.run()
    assert story.ready()["reason"] == "WaitingForTaint"
    assert "example.com/nic" in story.ready()["message"]


def test_a_module_that_is_emptied_is_not_loaded_again():
    story = Story(2, {"paused": True})
    story.apply(moduleLoader=None, dra=None)
    story.apply(upgradePolicy={"paused": False})
    assert story.ready()["status"] == "True"
    assert (story.tainted(), story.releases(), story.plugins()) == ([], [None, None], [])


def test_a_loader_that_is_added_waits_for_the_owner_of_its_kernel_module():
    story = Story(1, has_loader=False, upgradePolicy={"strategy": "Manual"})
    story.add_module("twin", SELECTOR, moduleLoader=loader("twin", "v2", module_name="gpu"))
    story.apply(moduleLoader=loader("gpu", "v1"))
    assert (story.ready()["reason"], story.releases()) == ("WaitingForOwner", ["v2"])


@pytest.mark.parametrize(("at_once", "is_large"), [(20, False), (21, True)])
def test_only_a_large_rollout_sums_its_unloads_up_on_the_module(at_once, is_large):
    story = Story(22, {"maxUnavailable": at_once})
    story.manager.events.clear()
    story.set_release("v2")
    story.run()
    events = Counter((each.reason, each.resource.kind) for each in story.manager.events)
    assert bool(events["ModuleUnloaded", "Module"]) is is_large
    assert events["ModuleUnloaded", "Module"] + events["ModuleUnloaded", "Node"] == 22
    assert events["ModuleLoaded", "Node"] == events["Upgraded", "Module"] == 22


def test_a_loader_that_finishes_although_it_was_cancelled_is_undone():
    story = Story(1)
    world, manager, (name,) = story.world, story.manager, story.nodes

    def only_the_manager_acts():
        for _ in range(10):
            manager.hear()
            for job in manager.due():
                manager.run(job)

    story.boot(name)
    only_the_manager_acts()
    story.storage.delete("modules", "gpu")
    only_the_manager_acts()
    (pod,) = (p for p in world.pods_on(name) if labels_of(p).get(labels.WORKER_ACTION) == "Load")
    assert is_deleting(pod)
    story.kubelet.finish_while_stopping(pod)
    assert story.releases() == ["v1"]
    story.run()
    assert (story.module, story.releases()) == (None, [None])
