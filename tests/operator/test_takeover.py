"""Starting on a cluster that the Go operator has been running."""

import itertools
from datetime import UTC, datetime

import pytest

from kmm import labels
from kmm.api.core import NODES
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.predecessor import Predecessor
from tests.operator.support import (
    NEW_IMAGE,
    booting,
    entries,
    forget,
    plugins,
    steps,
    uids,
    wait_deleted,
    wait_for,
    wait_steps,
    watching,
    withdrawn,
    workers,
    workers_made,
)

RESTART = ["plugin-stop", "plugin-start"]


@pytest.fixture
def cluster(idle_cluster):
    return idle_cluster


def test_no_module_reloads_no_label_flickers_and_plugins_restart_once_node_by_node(cluster):
    nodes = cluster.add_nodes(3)
    left = [
        Predecessor(cluster, "gpu", "dra", version="v1"),
        Predecessor(cluster, "nic", "device-plugin"),
        Predecessor(cluster, "old", "device-plugin", version="v1", old=True),
        Predecessor(cluster, "bare", "device-plugin", loader=False, old=True),
    ]
    for each, node in itertools.product(left, nodes):
        each.settle(node)
    cluster.hold_device(nodes[0])
    classes = cluster.list("DeviceClass")
    forget(*nodes)

    with watching(cluster, NODES) as changes:
        cluster.manager.start()
        for each in left:
            cluster.wait_ready(each.name)
    assert workers_made(cluster) == []
    assert {label.rpartition(".")[2] for label in withdrawn(changes)} <= {
        "dra-ready",
        "device-plugin-ready",
    }
    assert uids(cluster.list("DaemonSet")) == uids(each.daemon_set for each in left)
    assert cluster.list("DeviceClass") == classes
    for each in left:
        assert [steps(node, each.key) for node in nodes] == [RESTART] * len(nodes)
        happened = (h.what for h in cluster.fleet.history() if h.subject == each.key)
        assert [what for what in happened if what != "pull"] == RESTART * len(nodes)
        now = cluster.get("DaemonSet", each.daemon_set["metadata"]["name"])
        assert now["spec"]["selector"] == each.daemon_set["spec"]["selector"]
        assert now["metadata"]["labels"][labels.ROLE] == each.role
    assert entries(cluster, nodes[0], "status")["old"]["bootId"] == nodes[0].boot_id

    cluster.delete("Pod", "holder")
    for each in left:
        cluster.delete("Module", each.name)
    for each in left:
        wait_deleted(cluster, each.name)


def test_its_workers_and_finalizers_in_flight_are_finished(cluster):
    pending, done, stopping = cluster.add_nodes(3)
    leaving = cluster.add_node(selected=False)
    gpu = Predecessor(cluster, "gpu", "dra", version="v1")
    gpu.settle(stopping)
    cluster.delete("Pod", plugins(cluster)[0]["metadata"]["name"])
    hold = cluster.faults.hold_worker(node=pending.name)
    for node in (pending, done):
        gpu.want(node)
        gpu.start_worker(node, "Load")
    gpu.record(leaving)
    gpu.start_worker(leaving, "Unload")
    wait_steps(done, "load")
    wait_steps(leaving, "unload")

    cluster.manager.start()
    wait_for(cluster, "Progressing", "Loading", pending)
    hold.lift()
    cluster.wait_ready()
    eventually(lambda: not workers(cluster) and len(plugins(cluster)) == 3)
    assert workers_made(cluster) == []
    assert entries(cluster, leaving, "status") == {}
    assert [steps(node).count("load") for node in (pending, done, stopping)] == [1, 1, 0]


def test_an_old_record_without_a_boot_does_not_outlive_a_reboot_and_its_upgrade_goes_on(cluster):
    rebooted, behind = cluster.add_nodes(2)
    old = Predecessor(cluster, "gpu", "device-plugin", version="v1", old=True)
    for node in (rebooted, behind):
        old.settle(node)
    # Such records are told apart from a reboot by whole seconds.
    loaded = entries(cluster, rebooted, "status")["gpu"]["lastTransitionTime"]
    eventually(lambda: (datetime.now(UTC) - datetime.fromisoformat(loaded)).total_seconds() > 1)
    cluster.edit(moduleLoader=build.loader(NEW_IMAGE, version="v2"))
    forget(rebooted, behind)

    with booting(cluster, rebooted):
        rebooted.reboot()
        cluster.manager.start()
    wait_steps(rebooted, "boot", "load", "plugin-start")
    assert rebooted.loaded[old.key] == old.image
    wait_for(cluster, "Progressing", "WaitingForVersionLabel", behind)
    assert steps(behind) == []

    for node in (rebooted, behind):
        cluster.label(node, {labels.version_module(*old.key): "v2"})
    wait_steps(behind, "plugin-stop", "unload", "load", "plugin-start")
    eventually(lambda: not cluster.get("DaemonSet", old.daemon_set["metadata"]["name"]))
    assert old.schedule not in cluster.labels(behind)


def test_a_driver_without_a_loader_is_kept_for_its_holder_if_deleted_in_between(cluster):
    node = cluster.add_node()
    Predecessor(cluster, "gpu", "dra", loader=False).settle(node)
    cluster.hold_device(node)
    cluster.delete("Module", "gpu")
    forget(node)

    cluster.manager.start()
    wait_for(cluster, "Progressing", "WaitingForHolders", node, "holder")
    cluster.delete("Pod", "holder")
    wait_deleted(cluster)
    assert steps(node) == ["holder-stop", "unprepare", "plugin-stop"]


def test_of_two_daemon_sets_that_it_made_for_one_version_one_stays(cluster):
    original = Predecessor(cluster, "gpu", "dra").daemon_set
    kept = ("generateName", "labels", "ownerReferences")
    twin = cluster.create(original | {"metadata": {k: original["metadata"][k] for k in kept}})
    cluster.manager.start()
    cluster.wait_ready()
    assert uids(cluster.list("DaemonSet")) in (uids([original]), uids([twin]))
