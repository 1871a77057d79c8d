"""What the check before the drain, and the kernel's log after the load, do to a rollout."""

import json

import pytest

from kmm import labels
from tests.model.cluster import FIRST_GROUP, loader, plugin
from tests.model.objects import labels_of, rollout_of
from tests.model.story import DefaultStory, Story
from tests.model.test_defaults import ever_tainted
from tests.model.world import DEVICES, Defect


def pods_ever(story, action):
    made = {
        pod["metadata"]["uid"]: pod
        for pod, _ in story.storage.changes["pods"]
        if labels_of(pod).get(labels.WORKER_ACTION) == action
    }
    return list(made.values())


def with_jobs(story):
    for name in story.nodes:
        story.start_user(name)
    return story


def test_an_image_that_would_not_load_costs_no_node():
    story = with_jobs(Story(3))
    story.world.spoil("gpu:v2", Defect.WRONG_KERNEL)
    story.set_release("v2")
    story.run()
    assert story.degraded() == "RolloutFailed"
    assert "is untouched: the image would not load: gpu.ko was built" in story.ready()["message"]
    assert story.jobs() == story.nodes
    assert not ever_tainted(story)
    assert len(pods_ever(story, "Pull")) == 1

    story.nodes.append(story.join(FIRST_GROUP))
    story.run()
    assert story.releases() == ["v1"] * 4

    story.world.mend("gpu:v2")
    story.command(labels.ROLLOUT_RETRY)
    story.run()
    assert story.releases() == ["v2"] * 4


def test_a_fault_of_the_node_holds_only_that_node():
    story = Story(3)
    story.world.unfit_nodes.add(story.nodes[0])
    story.set_release("v2")
    story.run()
    assert story.releases() == ["v1", "v2", "v2"]
    assert story.nodes[0] not in ever_tainted(story)
    assert not story.degraded()
    assert "gpu is held by peermem" in story.ready()["message"]

    story.world.unfit_nodes.clear()
    story.run_past_deadlines()
    assert story.releases() == ["v2"] * 3


@pytest.mark.parametrize("fault", ["image", "node"])
def test_without_a_rollout_the_check_keeps_the_old_driver_too(fault):
    story = Story(1, {"strategy": "Manual"})
    if fault == "image":
        story.world.spoil("gpu:v2", Defect.WRONG_KERNEL)
    else:
        story.world.unfit_nodes.update(story.nodes)
    story.set_release("v2")
    story.run()
    assert (story.degraded(), story.releases(), story.devices()) == (
        "CheckFailed",
        ["v1"],
        [DEVICES],
    )

    story.world.unfit_nodes.clear()
    story.run_past_deadlines()
    assert story.releases() == ["v1" if fault == "image" else "v2"]


def test_a_plugin_with_its_own_service_account_is_pulled_ahead_with_that():
    story = Story(2, {"reload": "Reboot"})
    story.world.missing_images.add("plugin:2")
    edit = plugin("dra", "plugin:2")
    edit["dra"]["serviceAccountName"] = "dra"
    story.apply(moduleLoader=loader("gpu", "v2"), **edit)
    assert story.degraded() == "PullFailed"
    assert not ever_tainted(story)
    assert {p["spec"]["serviceAccountName"] for p in pods_ever(story, "Pull")} == {"default", "dra"}

    story.world.missing_images.clear()
    story.run()
    assert story.plugins() == ["plugin:2"] * 2


def test_only_a_canary_that_passes_has_its_kernels_log_read():
    story = Story(3)
    story.set_release("v2")
    story.run()
    assert story.releases() == ["v2"] * 3
    assert [pod["spec"]["nodeName"] for pod in pods_ever(story, "ReadLog")] == story.nodes[:1]


def test_an_oops_fails_the_canary_which_keeps_its_taint_until_it_has_rebooted():
    story = DefaultStory(3)
    story.world.spoil("gpu:v2", Defect.OOPSES)
    story.set_release("v2")
    story.run()
    story.restart_manager()
    story.run_past_deadlines(2)
    assert "BUG: gpu_probe" in rollout_of(story.module)["failure"]["message"]
    assert "NeedsReboot" in story.ready()["message"]
    assert (story.tainted(), story.devices()) == (story.nodes[:1], [0, DEVICES, DEVICES])
    assert len(pods_ever(story, "Unload")) == 1

    story.boot(story.nodes[0])
    story.run()
    assert (story.releases(), story.tainted()) == (["v1"] * 3, [])
    assert story.devices() == [DEVICES] * 3


def test_an_edit_that_is_undone_does_not_unload_a_driver_that_has_oopsed():
    story = Story(2, {"minReadySeconds": 300})
    story.world.spoil("gpu:v2", Defect.OOPSES)
    story.set_release("v2")
    story.run()
    story.set_release("v1")
    story.run()
    assert story.degraded() == "NeedsReboot"
    assert len(pods_ever(story, "Unload")) == 1


def test_where_reloads_are_reboots_an_oops_needs_no_administrator():
    story = Story(2, {"reload": "Reboot"})
    story.world.spoil("gpu:v2", Defect.OOPSES)
    story.set_release("v2")
    story.run()
    assert (story.degraded(), story.releases(), story.tainted()) == (
        "RolloutFailed",
        ["v1"] * 2,
        [],
    )


def test_a_module_that_leaves_between_unload_and_load_gives_the_in_tree_driver_back():
    story = Story(1, moduleLoader=loader("gpu", "v1", in_tree=True))
    story.edit(moduleLoader=loader("gpu", "v2", in_tree=True))
    story.run_until(lambda: story.releases() == [None])
    story.world.broken_images.add("gpu:v2")
    story.run()
    story.delete()
    story.run()
    entries = [
        pod["metadata"]["annotations"][labels.WORKER_ENTRY] for pod in pods_ever(story, "Unload")
    ]
    assert [json.loads(each).get("upgrading") for each in entries] == [True, None]
    assert story.module is None
