"""All state is in the cluster."""

from kmm import labels
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import (
    metric,
    plugins,
    samples,
    steps,
    wait_counts,
    wait_for,
    wait_image_found,
    workers,
)

NEW_WORKER = "registry.example.com/kmm-worker:next"


def restart(cluster):
    """Restart the manager, and wait until it has looked at everything."""
    cluster.manager.restart()
    for controller in ("node", "module", "dra", "device-plugin", "pod-node-label", "namespace"):
        reconciles = ("controller_runtime_reconcile_total", controller)
        eventually(lambda r=reconciles: metric(cluster, r[0], controller=r[1]))
    eventually(lambda: not any(s.value for s in samples(cluster) if s.name == "workqueue_depth"))


def test_a_settled_cluster_gets_no_write_from_heartbeats_a_restart_or_a_new_release(cluster):
    asked = {labels.version_module(*cluster.key()): "1"}
    nodes = cluster.add_nodes(2, labels=asked)
    cluster.create(build.module(moduleLoader=build.loader(version="1"), dra=build.dra()))
    cluster.create(build.module("nic", devicePlugin=build.device_plugin()))
    unmapped = build.loader(kernelMappings=[{"literal": "0.1"}])
    cluster.create(build.module("unmapped", moduleLoader=unmapped))
    cluster.wait_ready()
    cluster.wait_ready("nic")
    cluster.hold_device(nodes[0])
    for node in nodes:
        cluster.cordon(node)
    joining = cluster.add_node(labels=asked)
    for name, role in (("gpu", "dra"), ("nic", "device-plugin")):
        eventually(lambda name=name, role=role: cluster.is_ready(joining, name, role))
    eventually(lambda: [len(plugins(cluster, node)) for node in nodes] == [2, 1])
    wait_counts(cluster, "dra", 1, 1, 2)
    wait_counts(cluster, "devicePlugin", 1, 1, 3, "nic")
    wait_image_found(cluster)
    wait_for(cluster, "Progressing", "WaitingForHolders", nodes[0])
    wait_for(cluster, "Degraded", "NoKernelMapping", name="unmapped")
    eventually(lambda: "Starting" not in cluster.condition("Progressing")["message"])
    cluster.wait_ready("nic")
    settled = cluster.wait_quiet(3)

    for node in nodes:
        node.heartbeat()
    cluster.manager.env["RELATED_IMAGE_WORKER"] = NEW_WORKER
    restart(cluster)
    assert cluster.wait_quiet(3)[len(settled) :] == []


def test_a_new_worker_image_replaces_the_workers_that_fail_and_no_other(cluster):
    failing, slow = cluster.add_nodes(2)
    cluster.faults.fail_pull("no such host", image="*/kmm-worker:0*", node=failing.name)
    stalled = cluster.faults.stall_pull(build.IMAGE, node=slow.name)
    cluster.create(build.module(moduleLoader=build.loader()))
    wait_for(cluster, "Degraded", "LoadFailed", failing, "no such host")
    (pulling,) = eventually(lambda: workers(cluster, slow))

    cluster.manager.env["RELATED_IMAGE_WORKER"] = NEW_WORKER
    cluster.manager.restart()
    eventually(lambda: cluster.is_ready(failing))
    assert NEW_WORKER in failing.pulled
    assert workers(cluster, slow)[0]["metadata"]["uid"] == pulling["metadata"]["uid"]
    stalled.lift()
    eventually(lambda: cluster.is_ready(slow))
    assert steps(failing) == steps(slow) == ["load"]


def test_a_failing_node_is_not_announced_again_after_a_restart(cluster):
    cluster.add_node()
    cluster.faults.fail_load("Exec format error")
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
    cluster.create(build.module("nic", devicePlugin=build.device_plugin()))
    wait_for(cluster, "Degraded", "LoadFailed")
    cluster.wait_ready("nic")
    wait_counts(cluster, "devicePlugin", 1, 1, 1, "nic")
    wait_image_found(cluster)
    settled = cluster.wait_quiet(2)
    restart(cluster)
    assert cluster.wait_quiet(2)[len(settled) :] == []
