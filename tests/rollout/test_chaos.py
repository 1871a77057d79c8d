"""The budget and the invariants hold while managers die and nodes come and go."""

import random
import time

from tests.harness import build
from tests.harness.waiting import consistently, eventually
from tests.rollout.driver import TIMEOUT

SEED = 6


def test_fifty_nodes_are_upgraded_by_managers_that_are_killed_at_random(cluster, gpu):
    chance = random.Random(SEED)
    nodes = cluster.add_nodes(50)
    gpu.install(budget=10, maxUnavailable="20%")
    cluster.create(build.claim_template())
    cluster.create(build.replica_set(replicas=12, claim="device"))
    budget = {"maxUnavailable": 3, "selector": {"matchLabels": {"app": "app"}}}
    cluster.create({"kind": "PodDisruptionBudget", "metadata": {"name": "app"}, "spec": budget})

    def all_run():
        return cluster.get("ReplicaSet", "app")["status"]["readyReplicas"] == 12

    eventually(all_run, TIMEOUT)
    gpu.release("v2")
    for upgraded in sorted([0, 1, *chance.sample(range(2, 45), 6)]):
        eventually(lambda least=upgraded: gpu.tags(nodes).count("v2") >= least, TIMEOUT)
        time.sleep(chance.random() / 2)
        cluster.manager.restart()
    gpu.wait_done(nodes, "v2")
    eventually(all_run, TIMEOUT)
    assert gpu.watch.canary_went_alone(gpu.key)
    assert [gpu.loads(node) for node in nodes] == [["v1", "v2"]] * 50


def test_a_new_leader_keeps_to_the_budget_that_the_last_one_has_used(cluster, gpu):
    nodes = cluster.add_nodes(4)
    cluster.manager.stop()
    leader, standby = (cluster.add_manager({"leaderElection": {"enabled": True}}) for _ in "12")
    cluster.manager = leader
    leader.start()
    gpu.install(budget=2)
    standby.start()
    with cluster.faults.hold_worker("Load", "*0[2-4]"):
        gpu.release("v2")
        for node in nodes[1:3]:
            gpu.wait_at(node, "Reloading", "Loading")
        leader.stop()
        eventually(lambda: "controllers started" in standby.log.read_text(), TIMEOUT)
        consistently(lambda: len(gpu.upgrades()) == 2, 1)
    gpu.wait_done(nodes, "v2")


def test_two_modules_roll_on_the_same_nodes_one_at_a_time(cluster, drivers, gpu):
    nodes = cluster.add_nodes(6)
    nic = drivers("nic")
    nic.install(budget=3, versioned=True, wait=False)
    gpu.install(budget=3)
    nic.wait_ready()
    with cluster.faults.stall_pull("*:v2"):
        for driver in (gpu, nic):
            driver.release("v2")
            driver.wait_at(nodes[0], "Pulling")
        held = cluster.faults.hold_worker("Load")
    with held:
        holder = eventually(lambda: _holder(nodes[0], gpu, nic))
        first, second = (gpu, nic) if holder is gpu else (nic, gpu)
        # The second does not queue up behind the first, but takes another node as its canary.
        second.wait_at(nodes[1], "Reloading", "Loading")
        assert (first.tainted(), second.tainted()) == ([nodes[0].name], [nodes[1].name])
        assert second.tags(nodes) == ["v1", "", "v1", "v1", "v1", "v1"]
    for driver in (gpu, nic):
        driver.wait_done(nodes, "v2")
        assert [driver.loads(node) for node in nodes] == [["v1", "v2"]] * 6
    for node in nodes:
        reloads = [h.what for h in node.history if h.what in ("load", "unload")][2:]
        assert reloads == ["unload", "load"] * 2


def _holder(node, *drivers):
    return next((driver for driver in drivers if node.name in driver.tainted()), None)


def test_a_node_may_reboot_or_vanish_at_each_step(cluster, gpu):
    faults, image = cluster.faults, gpu.image("v2")
    steps = [
        ("Pulling", "Pulling", lambda node: faults.stall_pull(image, node)),
        ("Draining", "no controller", None),
        ("Reloading", "StoppingPlugin", lambda node: faults.slow_plugin_stop(node=node)),
        ("Reloading", "Unloading", lambda node: faults.hold_worker("Unload", node)),
        ("Reloading", "Loading", lambda node: faults.hold_worker("Load", node)),
        ("Reloading", "StartingPlugin", lambda node: faults.plugin_never_ready(image, node)),
        ("Verifying", "", lambda node: faults.plugin_never_ready(image, node)),
    ]
    canary, *nodes = cluster.add_nodes(1 + 2 * len(steps))
    rebooting, vanishing = nodes[::2], nodes[1::2]
    cases = [*zip(rebooting, steps, strict=True), *zip(vanishing, steps, strict=True)]
    gpu.install(budget=len(nodes))
    holds = {node: hold(node.name) for node, (_, _, hold) in cases if hold}
    holders = [node for node in nodes if node not in holds]
    for node in holders:
        cluster.hold_device(node, f"on-{node}")

    gpu.release("v2")
    for node in nodes[-2:]:
        gpu.wait_at(node, "Reloading", "StartingPlugin")
    gpu.set_policy(minReadySeconds=500)
    for node in nodes[-2:]:
        holds[node].lift()
    for node, (phase, waiting_for, _) in cases:
        gpu.wait_at(node, phase, waiting_for)

    for node in vanishing:
        node.delete()
    for node in rebooting:
        node.reboot()
    for hold in holds.values():
        hold.lift()
    cluster.delete("Pod", f"on-{holders[0]}")
    gpu.set_policy(minReadySeconds=0)
    gpu.wait_done([canary, *rebooting], "v2")
    eventually(lambda: len(cluster.list("nmc")) == len(cluster.pods()) == 1 + len(rebooting))
    assert cluster.list("Event", fields="reason=RollingBack") == []
