"""What the nodes find out about a bad driver: before the drain, and from the kernel's log."""

from kmm.sandbox.nodes.faults import OOPS
from tests.cli.conftest import Kmm
from tests.harness.waiting import eventually


def failing_steps(cluster, node):
    explained = Kmm(None, cluster.plane.kubeconfig).json("explain", node.name)["modules"][0]
    return {each["step"]: each["detail"] for each in explained["steps"] if each["result"] == "fail"}


def test_what_the_check_finds_costs_no_node(cluster, gpu):
    nodes = held, _ = cluster.add_nodes(2)
    gpu.install()
    cluster.faults.unsigned_image(gpu.image("v2"))
    gpu.release("v2")
    gpu.wait_failed("is untouched", "is not signed")
    assert gpu.watch.peak(gpu.key) == 0
    assert "is not signed" in str(failing_steps(cluster, held))

    with cluster.faults.hold_module("peermem", node=held.name):
        gpu.release("v3")
        eventually(lambda: gpu.tags(nodes) == ["v1", "v3"] and not gpu.tainted())
        eventually(lambda: "held by peermem" in str(gpu.read()["status"]))
    assert held.name not in gpu.watch.taint_order[gpu.key]
    gpu.retry()
    gpu.wait_done(nodes, "v3")
    assert [gpu.loads(node) for node in nodes] == [["v1", "v3"]] * 2


def test_an_oops_fails_the_canary_which_keeps_its_taint_until_it_has_rebooted(cluster, gpu):
    nodes = cluster.add_nodes(2)
    gpu.install()
    cluster.faults.oops(gpu.image("v2"))
    gpu.release("v2")
    gpu.wait_condition("Degraded", "True", "RolloutFailed", OOPS)
    [canary] = [node for node in nodes if node.has_oopsed(gpu.key)]
    gpu.wait_at(canary, "Reloading", "needs a reboot")
    assert gpu.tainted() == [canary.name]
    assert OOPS in failing_steps(cluster, canary)["Oops"]
    assert not [run for run in list(canary.runs.values()) if run.pod.action == "Unload"]

    canary.reboot()
    gpu.wait_until(nodes, ["v1", "v1"])
    assert sorted(gpu.loads(node) for node in nodes) == [["v1"], ["v1", "v2", "v1"]]
