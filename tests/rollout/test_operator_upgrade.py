"""Upgrading the operator reloads no module and restarts no plugin, also in mid-rollout."""

import subprocess
import time
from functools import partial
from pathlib import Path

import pytest

from kmm import labels
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import forget, steps, wait_for
from tests.rollout.driver import Driver

STORED_FORMATS = ("d887c1c", "98b96e2")


def check_out(commit, folder):
    root = Path(__file__).parents[2]
    archive = subprocess.run(
        ["git", "archive", commit], cwd=root, stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def has_assignment(cluster, node, driver):
    annotations = cluster.get("Node", node)["metadata"].get("annotations", {})
    return labels.node_assignment(*driver.key) in annotations


@pytest.mark.parametrize("commit", STORED_FORMATS)
def test_an_earlier_releases_modules_and_rollouts_go_on_undisturbed(idle_cluster, tmp_path, commit):
    cluster = idle_cluster
    check_out(commit, tmp_path)
    earlier = cluster.add_manager()
    earlier.env["PYTHONPATH"] = str(tmp_path)
    earlier.start()

    def install(name, count, **options):
        nodes = cluster.add_nodes(count, labels={"for": name})
        driver, spec = Driver(cluster, None, name), options.pop("spec", {})
        driver.install(spec={"selector": {"for": name}, **spec}, wait=False, **options)
        return driver, nodes

    good, good_nodes = install("good", 3, versioned=True)
    bad, bad_nodes = install("bad", 2)
    bare, bare_nodes = install("bare", 1, spec={"moduleLoader": None})
    manual, (shared,) = install("manual", 1, strategy="Manual")
    same_module = build.loader(manual.image("v1"), modprobe={"moduleName": "manual"})
    for name in ("good", "bad", "bare", "manual"):
        cluster.wait_ready(name)
    cluster.create(build.module("twin", selector={"for": "manual"}, moduleLoader=same_module))
    has_twins = commit == "d887c1c"
    if has_twins:
        cluster.wait_ready("twin")

    held = cluster.faults.plugin_never_ready(good.image("v2"), good_nodes[1].name)
    cluster.faults.device_count(1, bad.image("v2"))
    good.release("v2")
    bad.release("v2")
    good.wait_at(good_nodes[1], "Reloading", "StartingPlugin")
    bad.wait_at(bad_nodes[0], "Reloading", "1 of the 2 devices")
    eventually(lambda: good.plugin_starts(good_nodes[1]) == ["v1", "v1"])
    earlier.stop()
    assert "needsCanary" not in good.read()["status"]["rollout"]
    nodes = [*good_nodes, *bad_nodes, *bare_nodes, shared]
    forget(*nodes)

    bad.began = time.monotonic()
    cluster.manager.start()
    for driver in (good, bad, bare):
        eventually(lambda d=driver: d.read()["status"]["rollout"]["observedGeneration"])
    for driver, its_nodes in (good, good_nodes), (bad, bad_nodes), (bare, bare_nodes):
        for node in its_nodes:
            eventually(partial(has_assignment, cluster, node, driver))
    rivalry = "SharedDriver" if has_twins else "WaitingForOwner"
    wait_for(cluster, "Progressing", rivalry, manual.key, name="twin")
    bare.wait_ready()
    cluster.wait_quiet()
    assert [steps(node) for node in nodes] == [[]] * len(nodes)
    marks = {name for node in cluster.list("Node") for name in node["metadata"]["annotations"]}
    assert not marks & {form(*good.key) for form in (labels.node_revision, labels.node_upgrade)}

    held.lift()
    bad.run_out_of_patience(bad_nodes[0], "1 of the 2 devices")
    cluster.delete("Module", "twin")
    good.wait_done(good_nodes, "v2")
    bad.wait_failed("1 of the 2 devices")
    manual.wait_ready()
    assert [good.loads(node) for node in good_nodes] == [[], [], ["v2"]]
    assert [bad.loads(node) for node in bad_nodes] == [["v1"], []]
    assert [steps(node) for node in (*bare_nodes, shared)] == [[], []]

    def tolerates_a_quarantine():
        (daemon_set,) = cluster.list("DaemonSet", labels=f"{labels.MODULE_NAME}=bare")
        return labels.QUARANTINE_TAINT in str(daemon_set["spec"]["template"]["spec"]["tolerations"])

    assert not tolerates_a_quarantine()
    cluster.edit("bare", repair={"steps": ["RestartPlugin"]})
    eventually(tolerates_a_quarantine)
