"""Edits and second thoughts: only what needs a reload gets one, and only when it can succeed."""

import pytest

from kmm import labels
from kmm.api.core import NODES
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import (
    NEW_IMAGE,
    entries,
    forget,
    steps,
    uids,
    wait_for,
    wait_steps,
    watching,
    withdrawn,
    workers,
    workers_made,
)

DESELECT = dict.fromkeys(build.SELECTOR)


@pytest.fixture
def node(cluster):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader()))
    eventually(lambda: cluster.is_ready(node) and not workers(cluster))
    forget(node)
    return node


def test_a_module_stays_ready_through_harmless_edits_and_a_missing_image(cluster, node):
    with watching(cluster, NODES) as changes:
        cluster.edit(
            tolerations=[build.CORDON],
            imageRepoSecret={"name": "pull"},
            moduleLoader=build.loader(imagePullPolicy="Always"),
        )
        eventually(lambda: "imageRepoSecret" in entries(cluster, node, "status")["gpu"])
        assert entries(cluster, node, "status")["gpu"]["config"]["imagePullPolicy"] == "Always"
        assert len(workers_made(cluster)) == 1

        cluster.faults.missing_image(NEW_IMAGE)
        cluster.edit(moduleLoader=build.loader(NEW_IMAGE))
        wait_for(cluster, "Degraded", "PullFailed", node, NEW_IMAGE, "not found")
    assert (steps(node), withdrawn(changes)) == ([], set())
    assert entries(cluster, node, "status")["gpu"]["config"]["containerImage"] == build.IMAGE

    cluster.faults.push(NEW_IMAGE)
    wait_steps(node, "unload", "load")
    assert node.loaded[cluster.key()] == NEW_IMAGE
    eventually(lambda: cluster.is_ready(node) and not workers(cluster))

    cluster.edit(moduleLoader={"container": {"modprobe": {"parameters": ["debug=1"]}}})
    wait_steps(node, "unload", "load", "unload", "load")


def test_selecting_a_node_again_cancels_its_unloader_or_loads_again(cluster, node):
    def back():
        eventually(lambda: cluster.is_ready(node) and not workers(cluster))
        assert cluster.key() in node.loaded
        happened = steps(node)
        forget(node)
        return happened

    with cluster.faults.hold_worker("Unload"):
        cluster.label(node, DESELECT)
        eventually(lambda: workers(cluster, action="Unload"))
        cluster.label(node, build.SELECTOR)
        assert back() == []

    with cluster.faults.fail_unload("Module gpu is in use"):
        cluster.label(node, DESELECT)
        wait_for(cluster, "Degraded", "UnloadFailed", node, "Module gpu is in use")
        cluster.label(node, build.SELECTOR)
        assert back() == ["unload-failed"]

    with cluster.faults.fail_unload("cannot remove the firmware", module_gone=True):
        cluster.label(node, DESELECT)
        wait_for(cluster, "Degraded", "UnloadFailed", "cannot remove the firmware")
        cluster.label(node, build.SELECTOR)
        assert back() == ["unload", "unload-failed", "load"]

    with cluster.faults.hold_worker("Unload"):
        cluster.label(node, DESELECT)
        eventually(lambda: workers(cluster, action="Unload"))
        cluster.manager.kill()
    wait_steps(node, "unload")
    cluster.label(node, build.SELECTOR)
    cluster.manager.start()
    assert back() == ["unload", "load"]


def test_correcting_a_module_replaces_its_failing_worker(cluster):
    node = cluster.add_node()
    cluster.faults.fail_load("Unknown symbol in module", image=build.IMAGE)
    unauthorized = cluster.faults.fail_pull("401 Unauthorized", image=NEW_IMAGE)
    cluster.create(build.module(moduleLoader=build.loader()))
    wait_for(cluster, "Degraded", "LoadFailed", "Unknown symbol in module")

    def replaced(**spec):
        before = uids(workers(cluster))
        cluster.edit(**spec)
        eventually(lambda: uids(workers(cluster)) not in ([], before))
        return workers(cluster)[0]

    worker = replaced(moduleLoader={"container": {"modprobe": {"parameters": ["quiet=1"]}}})
    assert "quiet=1" in worker["metadata"]["annotations"][labels.WORKER_CONFIG]
    replaced(moduleLoader=build.loader(NEW_IMAGE))
    wait_for(cluster, "Degraded", "LoadFailed", "401 Unauthorized")
    worker = replaced(imageRepoSecret={"name": "pull"})
    assert worker["spec"]["imagePullSecrets"] == [{"name": "pull"}]

    unauthorized.lift()
    eventually(lambda: cluster.is_ready(node))
    assert "unload" not in steps(node)


def test_going_back_to_an_earlier_spec_works_whatever_text_it_holds(cluster):
    node = cluster.add_node()
    selectors = [{"cel": {"expression": "1 < 2 && 'é' > 'e'"}}]
    dra = build.dra(deviceClasses=[{"name": "gpu", "selectors": selectors}])
    cluster.create(build.module(moduleLoader=build.loader(), dra=dra))
    for image in (build.IMAGE, NEW_IMAGE, build.IMAGE):
        cluster.edit(moduleLoader=build.loader(image))
        cluster.wait_ready()
        assert node.loaded[cluster.key()] == image


def test_a_reload_does_not_wait_for_the_kubelet_to_clean_up_after_each_worker(cluster):
    node = cluster.add_node()
    with cluster.faults.slow_clean_up():
        cluster.create(build.module(moduleLoader=build.loader()))
        wait_steps(node, "load")
        cluster.edit(moduleLoader={"container": {"modprobe": {"parameters": ["debug=1"]}}})
        wait_steps(node, "load", "unload", "load")
        eventually(lambda: cluster.is_ready(node) and not workers(cluster))
