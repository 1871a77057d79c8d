"""The DRA driver stays while a Pod on its node holds one of its devices."""

import pytest

from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import (
    NEW_IMAGE,
    NEW_PLUGIN_IMAGE,
    booting,
    forget,
    plugins,
    steps,
    wait_counts,
    wait_deleted,
    wait_for,
    wait_steps,
    workers,
)

RELEASE = ("holder-stop", "unprepare", "plugin-stop")


@pytest.fixture
def node(cluster):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
    cluster.wait_ready()
    return node


def hold(cluster, node, name="holder", **options):
    cluster.hold_device(node, name, **options)
    forget(node)


def wait_held(cluster, node, holder="holder"):
    wait_for(cluster, "Progressing", "WaitingForHolders", node, f"{cluster.namespace}/{holder}")
    assert [pod["metadata"].get("deletionTimestamp") for pod in plugins(cluster, node)] == [None]


def test_a_cordon_leaves_the_driver_to_its_holders_and_a_reboot_waits_for_nobody(cluster, node):
    hold(cluster, node)
    cluster.cordon(node)
    wait_held(cluster, node)

    with booting(cluster, node):
        node.reboot()
    eventually(lambda: "holder-start" in steps(node))
    assert steps(node)[:2] == ["boot", "load"]
    wait_held(cluster, node)

    forget(node)
    cluster.delete("Pod", "holder")
    wait_steps(node, *RELEASE)
    assert not cluster.is_ready(node)


def test_a_restart_of_the_driver_waits_for_nobody_but_a_reload_and_a_deletion_do(cluster, node):
    hold(cluster, node)
    cluster.edit(dra={"container": {"image": NEW_PLUGIN_IMAGE}})
    wait_steps(node, "plugin-stop", "plugin-start")

    forget(node)
    cluster.edit(moduleLoader=build.loader(NEW_IMAGE), upgradePolicy={"minReadySeconds": 0})
    wait_held(cluster, node)
    cluster.delete("Pod", "holder")
    wait_steps(node, *RELEASE, "unload", "load", "plugin-start")
    cluster.wait_ready()

    hold(cluster, node, "second")
    cluster.delete("Module", "gpu")
    wait_held(cluster, node, "second")
    cluster.delete("Pod", "second")
    wait_deleted(cluster)
    assert steps(node) == [*RELEASE, "unload"]


def test_a_driver_that_restarts_on_a_tainted_node_comes_back_for_its_holders(cluster, node):
    hold(cluster, node)
    cluster.taint(node, "example.com/maintenance")
    wait_held(cluster, node)
    cluster.edit(dra={"container": {"image": NEW_PLUGIN_IMAGE}})
    wait_steps(node, "plugin-stop", "plugin-start")

    forget(node)
    cluster.delete("Pod", "holder")
    wait_steps(node, *RELEASE)


def test_without_a_loader_a_restart_waits_for_the_holders_on_a_tainted_node(cluster):
    node = cluster.add_node()
    cluster.create(build.module(dra=build.dra()))
    cluster.wait_ready()
    hold(cluster, node)
    cluster.taint(node, "example.com/maintenance")
    wait_counts(cluster, "dra", 0, 0, 1)

    cluster.edit(dra={"container": {"image": NEW_PLUGIN_IMAGE}})
    wait_for(cluster, "Progressing", "WaitingForHolders", "taint", node)
    newcomer = cluster.add_node()
    eventually(lambda: cluster.is_ready(newcomer, role="dra"))
    assert plugins(cluster, newcomer)[0]["spec"]["containers"][0]["image"] == NEW_PLUGIN_IMAGE
    assert steps(node) == []

    cluster.edit(tolerations=[{"key": "example.com/maintenance", "operator": "Exists"}])
    wait_steps(node, "plugin-stop", "plugin-start")


def test_a_renamed_driver_or_an_added_loader_waits_for_the_holders(cluster):
    node = cluster.add_node()
    cluster.create(build.module(dra=build.dra(), upgradePolicy={"strategy": "Manual"}))
    cluster.wait_ready()
    hold(cluster, node)

    cluster.edit(dra={"driverName": "other.example.com"})
    wait_for(cluster, "Progressing", "WaitingForHolders", build.DRIVER, "holder")
    cluster.edit(dra={"driverName": build.DRIVER})
    with cluster.faults.hold_worker():
        cluster.edit(moduleLoader=build.loader())
        wait_held(cluster, node)
        assert steps(node) == []
    cluster.wait_ready()
    assert cluster.get("Pod", "holder")["status"]["phase"] == "Running"


def test_a_device_that_many_nodes_reach_holds_the_driver_only_where_it_is_used(cluster, node):
    idle = cluster.add_node()
    eventually(lambda: cluster.is_ready(idle, role="dra"))
    pool = {"name": "fabric", "generation": 1, "resourceSliceCount": 1}
    fabric = {"driver": build.DRIVER, "allNodes": True, "pool": pool}
    fabric["devices"] = [{"name": "link", "attributes": {"remote": {"bool": True}}}]
    remote = {"cel": {"expression": f'"remote" in device.attributes["{build.DRIVER}"]'}}
    cluster.create({"kind": "ResourceSlice", "metadata": {"name": "fabric"}, "spec": fabric})
    cluster.create(
        {"kind": "DeviceClass", "metadata": {"name": "remote"}, "spec": {"selectors": [remote]}}
    )
    hold(cluster, node, device_class="remote")
    assert "nodeSelector" not in cluster.list("ResourceClaim")[0]["status"]["allocation"]

    cluster.delete("Module", "gpu")
    wait_steps(idle, "load", "plugin-start", "plugin-stop", "unload")
    wait_held(cluster, node)
    cluster.delete("Pod", "holder")
    wait_deleted(cluster)
    assert steps(node) == [*RELEASE, "unload"]


def test_the_driver_comes_back_for_its_holders_after_a_foreground_deletion(cluster, node):
    hold(cluster, node)
    cluster.delete("Module", "gpu", propagationPolicy="Foreground")
    wait_steps(node, "plugin-stop", "plugin-start")
    wait_held(cluster, node)
    cluster.delete("Pod", "holder")
    wait_deleted(cluster)
    assert steps(node) == ["plugin-stop", "plugin-start", *RELEASE, "unload"]


def test_where_a_taint_evicts_the_driver_the_unload_still_waits_for_holders(cluster, node):
    hold(cluster, node, tolerations=[{"operator": "Exists"}])
    cluster.taint(node, "example.com/broken", "NoExecute")
    eventually(lambda: not cluster.is_ready(node) and not plugins(cluster))
    cluster.delete("Module", "gpu")
    eventually(lambda: not plugins(cluster) and not cluster.list("DaemonSet"))
    wait_for(cluster, "Progressing", "WaitingForHolders", node, "holder")
    assert (steps(node), workers(cluster)) == (["plugin-stop"], [])

    # Without its driver the holder never finishes, but its containers stop.
    cluster.delete("Pod", "holder")
    wait_deleted(cluster)
    assert steps(node) == ["plugin-stop", "holder-stop", "unload"]
