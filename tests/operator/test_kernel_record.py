"""What the manager makes of the worker's report: `ready` means that the kernel holds this build."""

import pytest

from kmm import labels
from tests.harness import build
from tests.harness.waiting import consistently, eventually
from tests.operator.support import NEW_IMAGE, entries, events, steps, workers


def load(cluster, **spec):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader(), **spec))
    cluster.wait_ready()
    return node


def set_image(cluster, image):
    cluster.edit(moduleLoader={"container": {"containerImage": image}})


def loaded_image(cluster, node):
    return entries(cluster, node, "status")["gpu"]["config"]["containerImage"]


def delete_module(cluster):
    cluster.delete("Module", "gpu")
    eventually(lambda: not cluster.get("Module", "gpu"))


@pytest.mark.parametrize("strategy", ["Manual", "Rolling"])
def test_a_node_that_rejoins_with_the_old_build_says_so_and_is_upgraded(cluster, strategy):
    node = load(cluster, upgradePolicy={"strategy": strategy, "minReadySeconds": 0})
    cluster.add_node()
    cluster.wait_ready()
    node.delete()
    eventually(lambda: not cluster.get("nmc", node))
    set_image(cluster, NEW_IMAGE)
    cluster.wait_ready()

    with cluster.faults.hold_worker("Unload"):
        node.rejoin()
        eventually(lambda: workers(cluster, action="Unload"))
        assert loaded_image(cluster, node) == build.IMAGE
        if strategy == "Rolling":
            assert labels.UPGRADING_TAINT in [taint["key"] for taint in cluster.taints(node)]
    eventually(lambda: node.loaded == {cluster.key(): NEW_IMAGE})
    cluster.wait_ready()


def test_a_paused_rollout_leaves_a_rejoined_node_its_old_build(cluster):
    node = load(cluster, upgradePolicy={"strategy": "Rolling", "minReadySeconds": 0})
    cluster.add_node()
    cluster.wait_ready()
    node.delete()
    eventually(lambda: not cluster.get("nmc", node))
    set_image(cluster, NEW_IMAGE)
    cluster.wait_ready()
    cluster.edit(upgradePolicy={"paused": True})

    node.rejoin()
    eventually(lambda: cluster.is_ready(node))
    consistently(lambda: loaded_image(cluster, node) == build.IMAGE, 1)
    assert steps(node) == ["load"]


def test_the_distributions_namesake_is_named_until_it_is_listed(cluster):
    node = cluster.add_node()
    node.in_tree.add("gpu")
    cluster.create(build.module(moduleLoader=build.loader()))
    eventually(lambda: "inTreeModulesToRemove" in cluster.condition("Degraded")["message"])
    assert not cluster.is_ready(node)
    cluster.edit(moduleLoader={"container": {"inTreeModulesToRemove": ["gpu"]}})
    cluster.wait_ready()


def replace_in_tree(cluster, spec=None, **container):
    version = container.get("version")
    node = cluster.add_node(
        labels={labels.version_module(*cluster.key()): version} if version else {}
    )
    node.in_tree.add("stock")
    loader = build.loader(inTreeModulesToRemove=["stock"], **container)
    cluster.create(build.module(moduleLoader=loader, **(spec or {})))
    cluster.wait_ready()
    assert not node.in_tree
    return node


@pytest.mark.parametrize("strategy", ["Manual", "Rolling"])
def test_an_in_tree_module_stays_out_in_an_upgrade_and_is_back_after_a_deletion(cluster, strategy):
    node = replace_in_tree(cluster, {"upgradePolicy": {"strategy": strategy, "minReadySeconds": 0}})
    with cluster.faults.hold_worker("Load"):
        set_image(cluster, NEW_IMAGE)
        eventually(lambda: workers(cluster, action="Load"))
        assert (node.loaded, node.in_tree) == ({}, set())
    cluster.wait_ready()
    delete_module(cluster)
    assert node.in_tree == {"stock"}


def test_removing_the_version_label_brings_it_back_unless_there_is_a_new_version(cluster):
    node, label = replace_in_tree(cluster, version="1"), labels.version_module(*cluster.key())

    def in_tree_without_the_label():
        cluster.label(node, {label: None})
        eventually(lambda: not node.loaded and not workers(cluster))
        return node.in_tree

    cluster.edit(moduleLoader={"container": {"version": "2", "containerImage": NEW_IMAGE}})
    eventually(lambda: "is 1, not 2" in cluster.condition("Progressing")["message"])
    assert in_tree_without_the_label() == set()
    cluster.label(node, {label: "2"})
    eventually(lambda: cluster.is_ready(node))
    assert in_tree_without_the_label() == {"stock"}


@pytest.mark.parametrize("recorded", [True, False], ids=["with a record", "without one"])
def test_an_image_that_is_gone_does_not_hold_up_the_unload(cluster, recorded):
    old_worker = cluster.faults.old_worker()
    if recorded:
        old_worker.lift()
    node = load(cluster)
    old_worker.lift()
    assert entries(cluster, node, "status")["gpu"].get("unloadFrom") == (
        (recorded and "Record") or None
    )
    cluster.faults.missing_image(build.IMAGE)
    node.prune_image(build.IMAGE)
    delete_module(cluster)
    assert not node.loaded


def test_what_was_loaded_without_a_record_is_unloaded_with_its_image(cluster):
    with cluster.faults.old_worker():
        node = load(cluster)
    with cluster.faults.hold_worker():
        cluster.delete("Module", "gpu")
        (unloader,) = eventually(lambda: workers(cluster, action="Unload"))
        assert unloader["spec"]["initContainers"][0]["image"] == build.IMAGE
    eventually(lambda: not node.loaded)


def test_an_unloader_cleans_the_firmware_folder_that_its_loader_wrote_to(idle_cluster):
    cluster = idle_cluster
    cluster.manager.config = {"worker": {"firmwareHostPath": "/var/first"}}
    cluster.manager.start()
    node = cluster.add_node()
    loader = build.loader(modprobe={"moduleName": "gpu", "firmwarePath": "/firmware"})
    cluster.create(build.module(moduleLoader=loader))
    cluster.wait_ready()
    assert node.firmware_folders == {cluster.key(): "/var/first"}
    cluster.manager.config = {"worker": {"firmwareHostPath": "/var/second"}}
    cluster.manager.restart()
    delete_module(cluster)
    assert (steps(node), node.firmware_folders) == (["load", "unload"], {})


def kill_loader(cluster):
    node = cluster.add_node()
    cluster.faults.kill_loader(build.IMAGE)
    cluster.create(build.module(moduleLoader=build.loader()))
    eventually(lambda: "137" in cluster.condition("Degraded")["message"])
    assert node.loaded
    assert not cluster.is_ready(node)
    return node


def test_what_a_killed_loader_left_is_found_by_the_next_images_loader(cluster):
    node = kill_loader(cluster)
    set_image(cluster, NEW_IMAGE)
    cluster.wait_ready()
    assert node.loaded == {cluster.key(): NEW_IMAGE}


def test_what_a_killed_loader_left_is_unloaded_with_its_module(cluster):
    node = kill_loader(cluster)
    delete_module(cluster)
    assert not node.loaded


def test_warnings_reach_the_nodes_events_and_the_status(cluster):
    with cluster.faults.worker_warns("the path was taken"):
        node = load(cluster)
    assert entries(cluster, node, "status")["gpu"]["warning"] == "the path was taken"
    cluster.faults.worker_warns("core stays loaded")
    delete_module(cluster)
    expected = {f"{cluster.key()}: the path was taken", f"{cluster.key()}: core stays loaded"}
    eventually(lambda: {e["message"] for e in events(cluster, node, "WorkerWarning")} == expected)
