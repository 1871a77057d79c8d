"""An upgrade that the administrator orders, node by node, with the version label."""

import pytest

from kmm import labels
from kmm.sandbox.nodes.fleet import KERNEL
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import (
    NEW_KERNEL,
    NEW_PLUGIN_IMAGE,
    booting,
    forget,
    our_labels,
    steps,
    wait_counts,
    wait_for,
    wait_steps,
    workers,
)

NAME = "gpu.example.com"
UPGRADE = ("holder-stop", "unprepare", "plugin-stop", "unload", "load", "plugin-start")


def image(version, kernel="${KERNEL_FULL_VERSION}"):
    return f"registry.example.com/gpu-kmod:{version}-{kernel}"


def ask(cluster, node, version):
    cluster.label(node, {labels.version_module(*cluster.key(NAME)): version})


def versions(cluster):
    label = labels.version_schedule_pod(*cluster.key(NAME))
    return sorted(each["metadata"]["labels"][label] for each in cluster.list("DaemonSet"))


@pytest.fixture
def nodes(cluster):
    """Two nodes on version 1 of a Module that has just moved to version 2."""
    nodes = cluster.add_nodes(2, labels={labels.version_module(*cluster.key(NAME)): "1"})
    spec = {"dra": build.dra(), "tolerations": [build.CORDON]}
    cluster.create(build.module(NAME, moduleLoader=build.loader(image(1), version="1"), **spec))
    cluster.wait_ready(NAME)
    forget(*nodes)
    loader, dra = build.loader(image(2), version="2"), build.dra(image=NEW_PLUGIN_IMAGE)
    cluster.edit(NAME, moduleLoader=loader, dra=dra)
    wait_for(cluster, "Progressing", "WaitingForVersionLabel", *nodes, name=NAME)
    eventually(lambda: versions(cluster) == ["1", "2"])
    return nodes


def test_a_node_upgrades_when_its_label_is_changed_or_removed_and_set_again(cluster, nodes):
    (first, second), key = nodes, cluster.key(NAME)
    untouched = our_labels(cluster, second)

    cluster.hold_device(first)
    cluster.cordon(first)
    ask(cluster, first, "2")
    wait_for(cluster, "Progressing", "WaitingForHolders", first, "holder", name=NAME)
    cluster.delete("Pod", "holder")
    wait_steps(first, "holder-start", *UPGRADE)
    assert (first.loaded[key], first.history[-1].detail) == (image(2, KERNEL), NEW_PLUGIN_IMAGE)
    assert cluster.labels(first)[labels.version_ready(*key)] == "2"
    eventually(lambda: cluster.is_ready(first, NAME, "dra"))
    wait_counts(cluster, "dra", 2, 2, 2, NAME)
    assert (steps(second), our_labels(cluster, second)) == ([], untouched)
    assert versions(cluster) == ["1", "2"]

    cluster.hold_device(second, "late")
    cluster.cordon(second)
    ask(cluster, second, None)
    wait_for(cluster, "Progressing", "WaitingForHolders", second, "late", name=NAME)
    cluster.delete("Pod", "late")
    wait_steps(second, "holder-start", *UPGRADE[:4])
    eventually(lambda: versions(cluster) == ["2"])
    assert our_labels(cluster, second).keys() <= {labels.plugin_target(*key, "dra")}
    ask(cluster, second, "2")
    wait_steps(second, "holder-start", *UPGRADE)
    assert second.loaded[key] == image(2, KERNEL)
    assert steps(first) == ["holder-start", *UPGRADE]
    cluster.wait_ready(NAME)


def test_a_node_that_reboots_in_mid_upgrade_gets_its_own_versions_image_for_its_kernel(
    cluster, nodes
):
    (behind, moving), key = nodes, cluster.key(NAME)
    cluster.manager.kill()
    with booting(cluster, behind):
        behind.reboot(NEW_KERNEL)
        cluster.manager.start()
    eventually(lambda: "plugin-start" in steps(behind))
    assert steps(behind) == ["boot", "load", "plugin-start"]
    assert behind.loaded[key] == image(1, NEW_KERNEL)
    assert behind.history[-1].detail == build.PLUGIN_IMAGE

    with cluster.faults.hold_worker("Unload"):
        ask(cluster, moving, "2")
        eventually(lambda: workers(cluster, moving, "Unload"))
        moving.reboot(NEW_KERNEL)
        wait_steps(moving, "plugin-stop", "boot", "load", "plugin-start")
    assert moving.loaded[key] == image(2, NEW_KERNEL)


def test_the_old_daemon_set_stays_for_a_tainted_node_and_returns_as_it_was(cluster, nodes):
    ahead, behind = nodes
    ask(cluster, ahead, "2")
    cluster.taint(behind, "example.com/maintenance")
    wait_steps(ahead, *UPGRADE[2:])
    wait_steps(behind, "plugin-stop")
    wait_counts(cluster, "dra", 1, 1, 1, NAME)
    cluster.wait_quiet(1.5)
    assert versions(cluster) == ["1", "2"]

    old = f"{labels.version_schedule_pod(*cluster.key(NAME))}=1"
    cluster.delete("DaemonSet", cluster.list("DaemonSet", labels=old)[0]["metadata"]["name"])
    cluster.untaint(behind, "example.com/maintenance")
    wait_steps(behind, "plugin-stop", "plugin-start")
    assert behind.history[-1].detail == build.PLUGIN_IMAGE
