"""Conditions, events, columns and metrics say what is happening."""

import json

from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import (
    NEW_PLUGIN_IMAGE,
    events,
    metric,
    samples,
    wait_counts,
    wait_deleted,
    wait_for,
)

MODPROBE = "modprobe: ERROR: could not insert 'gpu': Key was rejected by service"


def states(cluster):
    return [cluster.condition(kind).get("status") for kind in ("Ready", "Progressing", "Degraded")]


def test_the_conditions_follow_a_module_through_a_failure_that_they_quote(cluster):
    good, bad = cluster.add_nodes(2)
    with cluster.faults.fail_load(MODPROBE, node=bad.name):
        with cluster.faults.hold_worker():
            cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
            wait_for(cluster, "Progressing", "Loading", good, bad)
            assert states(cluster) == ["False", "True", "False"]
            unready_since = cluster.condition("Ready")["lastTransitionTime"]
        degraded = wait_for(cluster, "Degraded", "LoadFailed", bad, MODPROBE)
        assert good.name not in degraded["message"]
        eventually(lambda: states(cluster) == ["False", "False", "True"])
        assert cluster.condition("Ready")["lastTransitionTime"] == unready_since
        wait_counts(cluster, "moduleLoader", 2, 2, 1)

    def kubectl(*arguments):
        return cluster.plane.kubectl(*arguments, "-n", cluster.namespace)

    kubectl("wait", "--for=condition=Ready", "module/gpu", "--timeout=2m")
    assert states(cluster) == ["True", "False", "False"]
    wait_counts(cluster, "dra", 2, 2, 2)
    assert kubectl("get", "modules", "--no-headers").split()[:5] == ["gpu", "True", "2", "2", "2"]
    row = kubectl("get", "nmc", good.name, "--no-headers").split()
    assert row[:4] == [good.name, good.kernel, "gpu", "gpu"]

    eventually(lambda: events(cluster, "gpu", "Recovered"))
    for subject in ("gpu", bad):
        (event,) = events(cluster, subject, "LoadFailed")
        assert event["type"] == "Warning"
        assert MODPROBE in event["message"]

    cluster.faults.missing_image(NEW_PLUGIN_IMAGE)
    edited = cluster.edit(dra={"container": {"image": NEW_PLUGIN_IMAGE}})
    degraded = wait_for(cluster, "Degraded", "PluginFailed", NEW_PLUGIN_IMAGE, "not found")
    assert degraded["observedGeneration"] == edited["metadata"]["generation"] == 2


def test_the_status_stays_small_however_many_nodes_fail_in_their_own_words(cluster):
    nodes = cluster.add_nodes(9)
    for node in nodes:
        cluster.faults.fail_load(f"{'noise ' * 600}the end on {node}", node=node.name)
    cluster.create(build.module(moduleLoader=build.loader()))
    wait_for(cluster, "Degraded", "LoadFailed", f"the end on {nodes[0]}", "6 more nodes")
    assert len(json.dumps(cluster.get("Module", "gpu")["status"])) < 8000


def test_metrics_count_modules_nodes_and_workers_and_go_with_their_module(cluster):
    _, bad = nodes = cluster.add_nodes(2)
    cluster.faults.fail_load(MODPROBE, node=bad.name)
    loader = build.loader(modprobe={"moduleName": "gpu", "args": {"load": ["-f", "-q"]}})
    cluster.create(build.module(moduleLoader=loader, devicePlugin=build.device_plugin()))
    raw = build.loader(modprobe={"rawArgs": {"load": ["nic"], "unload": ["-r", "nic"]}})
    cluster.create(build.module("nic", moduleLoader=raw, selector={"no": "node"}))

    gpu = {"namespace": cluster.namespace, "name": "gpu"}
    expected = [
        (2, "kmm_module_num", {}),
        (1, "kmm_device_plugin_num", {}),
        (1, "kmm_modprobe_args", {**gpu, "modprobeArgs": "-f,-q"}),
        (1, "kmm_modprobe_raw_args", {"name": "nic", "modprobeRawArgs": "nic"}),
        (1, "kmm_module_nodes", {**gpu, "state": "Ready"}),
        (1, "kmm_module_nodes", {**gpu, "state": "LoadFailed"}),
        (1, "kmm_module_condition", {**gpu, "condition": "Degraded"}),
        (1, "kmm_worker_duration_seconds_count", {**gpu, "action": "Load"}),
        (1, "kmm_worker_failures_total", {**gpu, "action": "Load"}),
    ]

    def as_expected():
        assert [(metric(cluster, n, **having), n, having) for _, n, having in expected] == expected
        return True

    def label_values():
        return {value for sample in samples(cluster) for value in sample.labels.values()}

    eventually(as_expected)
    idle = {f"kmm_{kind}_num" for kind in ("in_cluster_build", "in_cluster_sign", "preflight")}
    idle |= {"kmm_worker_failures_total", "kmm_worker_duration_seconds_count"}
    idle |= {"informer_watch_restarts_total"}
    assert idle <= {sample.name for sample in samples(cluster) if sample.value == 0}
    assert label_values().isdisjoint(node.name for node in nodes)

    cluster.delete("Module", "gpu")
    wait_deleted(cluster)
    eventually(lambda: "gpu" not in label_values())
