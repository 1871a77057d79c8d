"""A bad driver gets no further than it must."""

import pytest

from tests.harness.waiting import consistently, eventually
from tests.rollout.driver import RESOURCE


def test_a_canary_that_does_not_load_is_rolled_back_and_can_be_retried(cluster, gpu):
    nodes = canary, *rest = cluster.add_nodes(3)
    gpu.install(budget=3, versioned=True)
    with cluster.faults.fail_load("Unknown symbol in module", gpu.image("v2")):
        gpu.release("v2")
        edited = gpu.read()
        gpu.expire(canary, "Unknown symbol")
        gpu.wait_failed(canary.name, "Unknown symbol in module")
        gpu.wait_condition("Progressing", "False", "RolloutFailed")
        assert gpu.tags(nodes) == ["v1"] * 3
        assert cluster.is_ready(canary, role="dra")
        assert [gpu.loads(node) for node in rest] == [["v1"], ["v1"]]
        assert gpu.read()["spec"] == edited["spec"]
        assert gpu.read()["metadata"]["generation"] == edited["metadata"]["generation"]
        gpu.wait_metrics(pending=3, kmm_rollout_failed=1)
        told = {("Warning", "RollingBack"), ("Warning", "RolloutFailed"), ("Normal", "RolledBack")}
        eventually(lambda: told <= {(e["type"], e["reason"]) for e in cluster.list("Event")})

        cluster.manager.restart()
        canary.reboot()
        nodes.append(cluster.add_node())
        gpu.wait_until(nodes, ["v1"] * 4)
        eventually(lambda: cluster.is_ready(nodes[-1], role="dra"))
    consistently(lambda: not gpu.upgrades(), 1)
    gpu.retry()
    gpu.wait_done(nodes, "v2")


@pytest.mark.parametrize("policy", [{}, {"resourceNames": [RESOURCE]}], ids=["slices", "resources"])
def test_fewer_devices_stop_the_rollout_and_the_old_spec_takes_the_fleet_back(cluster, gpu, policy):
    nodes = _, short, _ = cluster.add_nodes(3)
    gpu.install(**policy)
    cluster.faults.device_count(1, gpu.image("v2"), short.name)
    gpu.release("v2")
    gpu.run_out_of_patience(short, "1 of the 2 devices")
    gpu.wait_condition("Degraded", "True", "RolloutFailed", short.name, "1 of the 2 devices")
    gpu.wait_until(nodes, ["v2", "v1", "v1"])

    gpu.release("v1", progressDeadlineSeconds=600)
    gpu.wait_done(nodes, "v1")
    assert [gpu.loads(node) for node in nodes] == [["v1", "v2", "v1"]] * 2 + [["v1"]]


def test_a_driver_that_will_not_unload_stays_in_service_and_yields_its_place(cluster, gpu):
    nodes = stuck, _ = cluster.add_nodes(2)
    gpu.install()
    cluster.faults.fail_unload("Module gpu is in use", node=stuck.name)
    gpu.release("v2")
    gpu.expire(stuck, "in use")
    gpu.wait_until(nodes, ["v1", "v2"])
    gpu.wait_condition("Ready", "False", "Deferred", stuck.name, "Module gpu is in use")
    assert [gpu.loads(node) for node in nodes] == [["v1"], ["v1", "v2"]]
    assert cluster.is_ready(stuck, role="dra")


def test_a_node_that_fails_its_rollback_too_is_untainted_and_recovers_when_it_can(cluster, gpu):
    nodes = cluster.add_nodes(2)
    gpu.install()
    with cluster.faults.fail_load("No such device"):
        gpu.release("v2")
        gpu.wait_at(nodes[0], "Reloading", "No such device")
        gpu.set_policy(progressDeadlineSeconds=2)
        gpu.wait_failed("and after its rollback")
    gpu.wait_until(nodes, ["v1", "v1"])


def test_an_image_that_cannot_be_pulled_disturbs_nothing(cluster, gpu):
    nodes = cluster.add_nodes(2)
    gpu.install()
    cluster.faults.missing_image(gpu.image("typo"))
    gpu.release("typo", progressDeadlineSeconds=1)
    gpu.wait_condition("Degraded", "True", "PullFailed", "not found")
    consistently(lambda: gpu.watch.peak(gpu.key) == 0)
    gpu.release("v2", progressDeadlineSeconds=600)
    gpu.wait_done(nodes, "v2")


def test_an_edit_in_mid_rollout_starts_afresh_with_one_canary(cluster, gpu):
    nodes = done, first, second, untouched = cluster.add_nodes(4)
    gpu.install(budget=2, versioned=True)
    cluster.faults.plugin_never_ready(gpu.image("v2"), "*0[2-4]")
    gpu.release("v2")
    for node in (first, second):
        gpu.wait_at(node, "Reloading", "StartingPlugin")
    with cluster.faults.plugin_never_ready(gpu.image("v3")):
        gpu.release("v3")
        eventually(lambda: gpu.tags(nodes) == ["v2", "v3", "v1", "v1"])
        eventually(lambda: gpu.tainted() == [first.name])
        consistently(lambda: gpu.upgrades().keys() <= {first.name, second.name}, 1)
    gpu.wait_done(nodes, "v3")
    assert (gpu.loads(done), gpu.loads(untouched)) == (["v1", "v2", "v3"], ["v1", "v3"])


def test_time_without_a_manager_is_not_held_against_the_driver(cluster, gpu):
    node = cluster.add_node()
    gpu.install()
    with cluster.faults.hold_worker("Unload"):
        gpu.release("v2")
        gpu.wait_at(node, "Reloading", "Unloading")
        cluster.manager.kill()
        gpu.expire(node)
    cluster.manager.start()
    gpu.wait_done([node], "v2")
    assert gpu.loads(node) == ["v1", "v2"]
