"""A driver that breaks after its rollout, on the real API server.

A short deadline is only set while it can do no harm, so that no test races it.
"""

from kmm import labels
from tests.cli.conftest import Kmm
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import forget, metric, plugins, steps, uids, wait_for

STARTUP_TAINT = "example.com/gpu-starting"
REPAIRS = ["RestartPlugin", "Reload", "Reboot"]


def conditions_of(cluster, node):
    return {each["type"]: each for each in cluster.get("Node", node)["status"]["conditions"]}


def problem_on(cluster, node):
    return conditions_of(cluster, node)[labels.PROBLEM_CONDITION]["status"]


def has_taint(cluster, node, key):
    return key in (each["key"] for each in cluster.taints(node))


def test_a_broken_node_is_marked_repaired_quarantined_and_retried(cluster, tmp_path):
    broken, healthy = cluster.add_nodes(2)
    kmm = Kmm(tmp_path, cluster.plane.kubeconfig)
    spec = {"moduleLoader": build.loader(), "dra": build.dra()}
    cluster.create(build.module(upgradePolicy={"minReadySeconds": 0}, **spec))
    cluster.wait_ready()
    eventually(lambda: cluster.get("Module", "gpu")["status"]["rollout"]["hasServed"])
    kubelets, earlier_writes = conditions_of(cluster, broken), len(cluster.wait_quiet(1))
    forget(broken, healthy)

    def set_policy(deadline, paused):
        cluster.edit(upgradePolicy={"progressDeadlineSeconds": deadline, "paused": paused})

    fault = cluster.faults.device_count(0, node=broken.name)
    set_policy(1, paused=False)
    wait_for(cluster, "Degraded", "Unhealthy", broken.name, "0 of the 2 devices")
    eventually(lambda: problem_on(cluster, broken) == "True")
    found = conditions_of(cluster, broken)
    assert "0 of the 2 devices" in found.pop(labels.PROBLEM_CONDITION)["message"]
    assert found == kubelets
    assert metric(cluster, "kmm_module_unhealthy_nodes") == 1
    counts = {"faultyNumber": 1, "failedNumber": 1, "healthyNumber": 1}
    assert cluster.get("Module", "gpu")["status"]["nodeFaults"] == counts
    assert "nothing to retry" in kmm("repair", "retry", broken.name, code=1).stderr

    set_policy(600, paused=True)
    cluster.edit(repair={"steps": REPAIRS})
    for starts, outcome in enumerate(("Unhealthy", "Unhealthy", "Quarantined"), 1):
        set_policy(600, paused=False)
        wait_for(cluster, "Degraded", "Repairing", REPAIRS[starts - 1])
        eventually(lambda n=starts: steps(broken).count("plugin-start") >= n)
        eventually(lambda n=starts: steps(broken).count("load") == n - 1)
        set_policy(1, paused=True)
        wait_for(cluster, "Degraded", outcome)
    assert (steps(broken).count("unload"), steps(broken).count("boot")) == (1, 1)
    eventually(lambda: has_taint(cluster, broken, labels.QUARANTINE_TAINT))
    assert problem_on(cluster, broken) == "True"
    said = kmm("explain", broken.name).stdout
    assert "tried RestartPlugin, Reload, Reboot; quarantined" in said

    set_policy(600, paused=True)
    kmm("repair", "retry", broken.name)
    eventually(lambda: not has_taint(cluster, broken, labels.QUARANTINE_TAINT))
    fault.cured_by("RestartPlugin")
    set_policy(600, paused=False)
    cluster.wait_ready()
    eventually(lambda: problem_on(cluster, broken) == "False" and not cluster.taints(broken))
    assert labels.REPAIR_RETRY not in cluster.get("Node", broken)["metadata"]["annotations"]
    assert "nodeFaults" not in cluster.get("Module", "gpu")["status"]
    assert steps(healthy) == []
    assert [w for w in cluster.writes()[earlier_writes:] if w.target.name == healthy.name] == []


def test_the_startup_taint_returns_after_a_reboot_until_the_driver_serves(cluster):
    node = cluster.add_node()
    spec = {"moduleLoader": build.loader(), "dra": build.dra(), "startupTaint": STARTUP_TAINT}
    cluster.create(build.module(**spec))
    cluster.wait_ready()
    with cluster.faults.fail_load("No such device"):
        node.reboot()
        wait_for(cluster, "Degraded", "LoadFailed")
        assert has_taint(cluster, node, STARTUP_TAINT)
        cluster.create(build.pod("job"))
        eventually(lambda: "untolerated taint" in str(cluster.get("Pod", "job")["status"]))
    cluster.wait_ready()
    eventually(lambda: cluster.get("Pod", "job")["spec"]["nodeName"] == node.name)


def test_two_pools_run_two_versions_with_a_dependent_and_a_move_keeps_the_driver(cluster):
    """The recipe of docs/deploying.md."""
    staying, moving = cluster.add_nodes(2, labels={"pool": "stable"})

    def add_pool(pool):
        loader = build.loader(modprobe={"moduleName": "example_gpu"})
        plugin, selector = build.device_plugin(), {"pool": pool}
        cluster.create(
            build.module(
                pool,
                selector=selector,
                moduleLoader=loader,
                devicePlugin=plugin,
                upgradePolicy={"minReadySeconds": 0},
            )
        )
        needs = {labels.ready(*cluster.key(pool)): ""}
        peer = build.loader("registry.example.com/peer:v1", modprobe={"moduleName": "peermem"})
        cluster.create(build.module(f"peer-{pool}", selector=needs, moduleLoader=peer))

    def wait_for_pools(**pools):
        for pool, node in pools.items():
            eventually(lambda p=pool, n=node: cluster.is_ready(n, f"peer-{p}"))
            cluster.wait_ready(pool)

    add_pool("stable")
    add_pool("next")
    wait_for_pools(stable=moving)
    eventually(lambda: cluster.is_ready(staying, "peer-stable"))
    plugin = uids(plugins(cluster, staying))
    forget(staying, moving)

    cluster.label(moving, {"pool": "next"})
    wait_for_pools(stable=staying, next=moving)
    assert "take-over" in steps(moving, cluster.key("next"))
    assert steps(moving, cluster.key("peer-next")) == ["take-over"]
    assert "unload" not in steps(moving)

    newer = build.IMAGE.replace(":v1", ":v2")
    cluster.edit("next", moduleLoader={"container": {"containerImage": newer}})
    eventually(lambda: moving.loaded[cluster.key("next")] == newer)
    wait_for_pools(next=moving)
    assert (steps(staying), uids(plugins(cluster, staying))) == ([], plugin)
