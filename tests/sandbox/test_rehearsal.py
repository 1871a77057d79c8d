"""A user makes a sandbox node fail with `kubectl annotate`, as docs/sandbox.md shows."""

from kmm import labels
from kmm.sandbox.nodes.programs import DEVICE_RESOURCE
from kmm.sandbox.nodes.rehearsal import PREFIX
from tests.harness import build
from tests.harness.waiting import eventually


def annotate(cluster, node, *changes):
    words = [PREFIX + change for change in changes]
    cluster.plane.kubectl("annotate", "--overwrite", "node", node.name, *words)


def test_a_load_fails_on_the_annotated_node_until_the_annotation_goes(cluster):
    failing, other_image = cluster.add_nodes(2)
    annotate(cluster, failing, "fail-load=*-kmod:*", "fail-laod=*")
    annotate(cluster, other_image, "fail-load=another:*")
    assert "fail-laod is unknown; use" in eventually(lambda: cluster.fleet.notices)[0]

    cluster.create(build.module(moduleLoader=build.loader()))
    eventually(lambda: "rehearsal: Exec format error" in cluster.condition("Degraded")["message"])
    eventually(lambda: other_image.loaded)
    assert not failing.loaded
    annotate(cluster, failing, "fail-load-")
    cluster.wait_ready()


def test_a_node_goes_down_comes_under_pressure_and_reboots(idle_cluster):
    cluster, node = idle_cluster, idle_cluster.add_node()

    def conditions():
        return {each.type: each.status for each in node.read().status.conditions}

    annotate(cluster, node, "down=true")
    eventually(lambda: conditions()["Ready"] == "Unknown")
    annotate(cluster, node, "down-", "disk-pressure=true")
    eventually(lambda: conditions().items() >= {"Ready": "True", "DiskPressure": "True"}.items())
    first_boot = node.boot_id
    annotate(cluster, node, "reboot=1")
    eventually(lambda: node.read().status.node_info.boot_id != first_boot)


def test_lost_devices_and_a_crash_loop_last_until_their_cure(cluster):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader(), devicePlugin=build.device_plugin()))
    cluster.wait_ready()

    def devices():
        return int(node.read().status.allocatable[DEVICE_RESOURCE])

    def restart_plugin():
        [old] = cluster.pods(labels=labels.ROLE)
        cluster.delete("Pod", old["metadata"]["name"])
        eventually(
            lambda: any(r.pod.metadata.uid != old["metadata"]["uid"] for r in node.plugins())
        )

    annotate(cluster, node, "crash-plugin=*", "cured-by=RestartPlugin")
    eventually(lambda: "CrashLoopBackOff" in str(cluster.pods(labels=labels.ROLE)))
    restart_plugin()
    annotate(cluster, node, "crash-plugin-", "lose-devices=1", "cured-by=Reboot")
    eventually(lambda: devices() == 1)
    restart_plugin()
    assert eventually(devices) == 1
    node.reboot()
    eventually(lambda: devices() == 2)


def test_nodes_join_and_boot_into_another_kernel(idle_cluster):
    cluster, node = idle_cluster, idle_cluster.add_node()
    cluster.label(node, {labels.ready("other", "gpu"): ""})
    eventually(lambda: cluster.fleet.violations).clear()
    annotate(cluster, node, "next-kernel=6.9.0", "reboot=1", "join=1", "join-taints=new:NoSchedule")
    eventually(lambda: node.read().status.node_info.kernel_version == "6.9.0")
    peer = eventually(lambda: cluster.fleet.nodes[f"{node.name}-1"]).read()
    assert (peer.kernel, "new" in [taint.key for taint in peer.spec.taints]) == ("6.9.0", True)
    assert peer.metadata.labels.items() >= build.SELECTOR.items()
    assert labels.ready("other", "gpu") not in peer.metadata.labels
    annotate(cluster, node, "lose-devices=some")
    assert "must be a number or all" in eventually(lambda: cluster.fleet.notices)[0]
