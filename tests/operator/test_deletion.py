"""A deleted Module leaves nothing behind, takes nothing else along, and is not held up."""

from kmm import labels
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import (
    foreign_daemon_set,
    forget,
    names,
    plugins,
    steps,
    wait_deleted,
    wait_for,
    workers,
    workers_made,
)

THEIRS = "example.com/backup"


def test_a_node_that_is_down_holds_the_deletion_only_until_it_reboots_or_is_deleted(cluster):
    rebooting, leaving, _ = nodes = [*cluster.add_nodes(2), cluster.add_node(selected=False)]
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
    cluster.wait_ready()
    made = workers_made(cluster)
    rebooting.down()
    leaving.down()
    forget(*nodes)

    cluster.delete("Module", "gpu")
    wait_for(cluster, "Progressing", "NodeDown", rebooting, leaving)
    rebooting.reboot()
    # Nothing deletes its Pods: the operator must not count on the Pod collector.
    cluster.delete("Node", leaving)
    wait_deleted(cluster)
    assert workers_made(cluster) == made
    assert steps(rebooting) == ["boot"]


def test_a_plugin_pod_that_has_outlived_its_node_does_not_hold_the_deletion(cluster):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
    cluster.wait_ready()
    (orphan,) = names(plugins(cluster))

    cluster.delete("Node", node)
    cluster.delete("Module", "gpu")
    wait_deleted(cluster)
    # The Pod collector would have done it too, a minute later.
    assert ("delete", orphan) in {(w.verb, w.target.name) for w in cluster.wait_quiet(1)}


def test_deletion_finishes_while_a_loader_pulls_and_after_the_manager_was_down(cluster):
    loaded, stuck = cluster.add_nodes(2)
    cluster.faults.stall_pull(build.IMAGE, node=stuck.name)
    module = build.module(moduleLoader=build.loader(), dra=build.dra())
    module["metadata"]["finalizers"] = [THEIRS]
    cluster.create(module)
    eventually(lambda: cluster.is_ready(loaded, role="dra") and workers(cluster, stuck))

    cluster.manager.kill()
    cluster.delete("Module", "gpu")
    cluster.manager.start()
    wait_deleted(cluster)
    assert cluster.get("Module", "gpu")["metadata"]["finalizers"] == [THEIRS]
    assert steps(loaded) == ["load", "plugin-start", "plugin-stop", "unload"]
    assert steps(stuck) == []
    # The DaemonSet's own revisions are left to the garbage collector.
    eventually(lambda: not cluster.list("ControllerRevision"))
    cluster.wait_quiet(1.5)
    assert cluster.list("DaemonSet") == cluster.list("ControllerRevision") == []


def test_what_a_module_leaves_when_its_finalizer_is_removed_by_hand_is_cleaned_up(cluster):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
    cluster.wait_ready()

    cluster.manager.kill()
    cluster.patch("Module", "gpu", {"metadata": {"finalizers": None}})
    cluster.delete("Module", "gpu", propagationPolicy="Orphan")
    eventually(lambda: cluster.get("Module", "gpu") is None)
    cluster.manager.start()
    eventually(lambda: not any(map(cluster.list, ("DaemonSet", "DeviceClass", "Pod", "nmc"))))
    assert steps(node) == ["load", "plugin-start", "plugin-stop", "unload"]


def test_other_peoples_objects_with_the_modules_label_are_left_alone(cluster):
    cluster.add_node()
    marks = {labels.MODULE_NAME: "gpu", labels.ROLE: "dra"}
    theirs = cluster.create(foreign_daemon_set("theirs", marks, nodeSelector={"no": "node"}))
    pod = build.pod("lookalike", schedulerName="nobody")
    pod["metadata"]["labels"] = {labels.MODULE_NAME: "gpu", labels.WORKER_ACTION: "Load"}
    pod = cluster.create(pod)
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
    cluster.wait_ready()

    cluster.delete("Module", "gpu")
    eventually(lambda: cluster.get("Module", "gpu") is None)
    (left,) = cluster.list("DaemonSet")
    assert (left["metadata"]["uid"], left["spec"]) == (theirs["metadata"]["uid"], theirs["spec"])
    assert cluster.get("Pod", "lookalike") == pod


def test_modules_with_nothing_on_any_node_go_at_once(cluster):
    cluster.add_node()
    for number in range(20):
        cluster.create(build.module(f"empty-{number}"))
    eventually(lambda: all("finalizers" in each["metadata"] for each in cluster.list("Module")))
    for number in range(20):
        cluster.delete("Module", f"empty-{number}")
    eventually(lambda: not cluster.list("Module"))
