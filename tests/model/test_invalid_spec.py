"""Nodes join and boot, and records are lost, while an invalid spec is stored."""

import pytest

from tests.model.cluster import FIRST_GROUP, loader, plugin, tolerating
from tests.model.objects import OVERSIZE_REGEXP
from tests.model.story import DefaultStory, Story
from tests.model.world import DEVICES, Defect

KERNEL_6_8 = ("6.8.0", "amd64", "small")


def make_invalid(story, **spec):
    story.apply(moduleLoader=loader("gpu", "v3", regexp=f".|{OVERSIZE_REGEXP}"), **spec)
    assert story.degraded() == "InvalidSpec"


def entries(story):
    return [story.world["nodemodulesconfigs"][name]["spec"]["modules"][0] for name in story.nodes]


@pytest.mark.parametrize("field", ["dra", "devicePlugin"])
def test_a_node_that_joins_serves_and_is_not_disturbed_by_the_correction(field):
    story = DefaultStory(1, field, tolerations=tolerating("gpu"))
    make_invalid(story)
    story.nodes.append(story.join(taints=[{"key": "gpu", "effect": "NoExecute"}]))
    story.run()
    assert (story.releases(), story.devices()) == (["v1"] * 2, [DEVICES] * 2)
    assert entries(story)[1] == entries(story)[0]
    assert story.ready()["status"] == "False"
    story.start_user(story.nodes[1])
    story.apply(moduleLoader=loader("gpu", "v1"))
    assert (story.jobs(), story.ready()["status"]) == (story.nodes[1:], "True")


def test_a_node_does_not_boot_into_what_has_failed_on_its_new_kernel():
    story = Story([FIRST_GROUP, FIRST_GROUP, KERNEL_6_8])
    story.world.spoil("gpu:v2", Defect.NO_DEVICES, KERNEL_6_8[0])
    story.set_release("v2")
    story.run_past_deadlines(2)
    node = next(name for name in story.nodes if story.release_on(name) == "v2")
    make_invalid(story)
    story.boot(node, KERNEL_6_8[0])
    story.run()
    assert (story.release_on(node), story.devices()) == ("v1", [DEVICES] * 3)


def test_a_new_kernels_loader_keeps_the_account_and_the_tolerations_that_the_node_had():
    with_account = loader("gpu", "v1") | {"serviceAccountName": "loader"}
    story = Story(1, moduleLoader=with_account, tolerations=tolerating("gpu"))
    [before] = entries(story)
    make_invalid(story, tolerations=None)
    story.boot(story.nodes[0], KERNEL_6_8[0])
    story.run()
    [after] = entries(story)
    assert after["config"]["kernelVersion"] == KERNEL_6_8[0]
    assert after | {"config": None} == before | {"config": None}
    assert story.devices() == [DEVICES]


@pytest.mark.parametrize("strategy", ["Rolling", "Manual"])
def test_a_deleted_daemon_set_is_made_again_with_the_plugin_that_its_nodes_ran(strategy):
    story = Story(1, {"strategy": strategy}, tolerations=tolerating("gpu"))
    story.set_taints(story.nodes[0], "NoExecute", "gpu")
    make_invalid(story, tolerations=None, **plugin("dra", "plugin:2"))
    story.lose("daemonsets")
    story.run()
    assert (story.plugins(), story.devices()) == (["plugin:1"], [DEVICES])


def test_a_node_whose_revision_has_no_plugin_gets_none_of_another_nodes():
    story = DefaultStory(2, "dra", busy=1)
    story.apply(moduleLoader=loader("gpu", "v2"), **plugin(None))
    story.run_past_deadlines()
    assert (story.releases(), story.plugins()) == (["v1", "v2"], ["plugin:1"])
    make_invalid(story)
    assert story.plugins() == ["plugin:1"]


def test_a_node_boots_with_what_it_ran_although_the_proof_of_that_is_lost():
    story = Story(2)
    earlier = set(story.world["controllerrevisions"])
    story.set_release("v2")
    story.run_past_deadlines()
    story.world.spoil("gpu:v1", Defect.FAILS_TO_LOAD)
    make_invalid(story)
    story.lose("controllerrevisions", choose=lambda names: set(names) - earlier)
    story.boot(story.nodes[0])
    story.run()
    assert (story.releases(), story.devices()) == (["v2"] * 2, [DEVICES] * 2)


def after_a_failed_plugin(field):
    story = Story(3)
    story.world.broken_images.add("plugin:2")
    story.apply(**plugin(field, "plugin:2"))
    story.run_past_deadlines(2)
    assert (story.degraded(), story.plugins()) == ("RolloutFailed", ["plugin:1"] * 3)
    return story


def test_an_invalid_spec_that_ends_the_rollout_moves_no_node_to_the_other_kind_of_plugin():
    story = after_a_failed_plugin("devicePlugin")
    make_invalid(story, upgradePolicy={"strategy": "Manual"})
    assert (story.plugins(), story.devices()) == (["plugin:1"] * 3, [DEVICES] * 3)


@pytest.mark.parametrize("field", ["dra", "devicePlugin"])
def test_a_deleted_daemon_set_is_not_made_again_with_a_plugin_that_has_failed(field):
    story = after_a_failed_plugin(field)
    make_invalid(story, upgradePolicy={"strategy": "Manual"})
    story.lose("daemonsets")
    story.run()
    assert (story.plugins(), story.devices()) == (["plugin:1"] * 3, [DEVICES] * 3)
