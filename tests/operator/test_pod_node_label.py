"""PodNodeLabelReconciler, on Pods that no kubelet runs: the test says when each is ready."""

import pytest

from informers.transport import ApiError
from kmm import labels
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import foreign_daemon_set, our_labels

NODE = "bare"
OURS = labels.NODE_LABELER_FINALIZER


@pytest.fixture
def add_pod(cluster):
    cluster.create({"kind": "Node", "metadata": {"name": NODE, "labels": {"bare": "yes"}}})

    def add(name, role, *, node=NODE, namespace=None, owned=True, finalizers=(OURS,)):
        where = {"namespace": namespace or cluster.namespace}
        pod = build.pod(name, nodeName=node, schedulerName="nobody")
        marks = {labels.MODULE_NAME: "gpu", **({labels.ROLE: role} if role else {})}
        pod["metadata"] |= {**where, "labels": marks, "finalizers": list(finalizers)}
        if owned:
            # The DaemonSet controller ignores this owner, since it is being deleted.
            owner = foreign_daemon_set(name, {"set": name}, nodeSelector={"no": "node"})
            owner["metadata"] |= {**where, "finalizers": ["example.com/keep"]}
            uid = cluster.create(owner)["metadata"]["uid"]
            cluster.delete("DaemonSet", name, namespace)
            reference = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": uid}
            pod["metadata"] |= {"ownerReferences": [reference | {"controller": True}]}
            pod["metadata"]["labels"]["set"] = name
        cluster.create(pod)
        if node:
            set_ready(cluster, name, True, namespace)

    return add


def set_ready(cluster, name, ready, namespace=None):
    status = {"conditions": [{"type": "Ready", "status": str(ready)}]}
    cluster.patch("Pod", name, {"status": status}, namespace, status=True)


def release(cluster, name):
    """Delete a Pod, and wait until the operator has let go of it."""
    cluster.delete("Pod", name)

    def released():
        pod = cluster.get("Pod", name)
        return not pod or OURS not in pod["metadata"].get("finalizers", ())

    eventually(released)


def test_a_node_is_labelled_while_a_ready_pod_of_that_module_namespace_and_role_is_there(
    cluster, add_pod
):
    elsewhere = cluster.add_namespace()
    dra, device_plugin = (labels.plugin_ready(*cluster.key(), r) for r in ("dra", "device-plugin"))
    namesake = labels.plugin_ready(elsewhere, "gpu", "dra")

    def labelled():
        return our_labels(cluster, NODE).keys()

    def has_all():
        assert labelled() == {dra, device_plugin, namesake}
        return True

    add_pod("loader", "module-loader")
    add_pod("ownerless", None, owned=False, finalizers=())
    add_pod("first", "dra")
    eventually(labelled)
    assert our_labels(cluster, NODE) == {dra: ""}
    set_ready(cluster, "first", False)
    eventually(lambda: not labelled())

    set_ready(cluster, "first", True)
    add_pod("second", "dra")
    add_pod("roleless", None)
    add_pod("namesake", "dra", namespace=elsewhere)
    eventually(has_all)
    cluster.label(NODE, {dra: None, labels.plugin_ready(elsewhere, "none", "dra"): ""})
    eventually(has_all)

    release(cluster, "first")
    assert labelled() == {dra, device_plugin, namesake}
    release(cluster, "second")
    assert labelled() == {device_plugin, namesake}
    release(cluster, "roleless")
    assert labelled() == {namesake}


def test_the_finalizer_alone_is_released_also_without_a_node(cluster, add_pod):
    add_pod("shared", "dra", finalizers=["example.com/theirs", OURS])
    add_pod("unscheduled", "dra", node="")
    add_pod("stranded", "device-plugin")

    release(cluster, "shared")
    assert cluster.get("Pod", "shared")["metadata"]["finalizers"] == ["example.com/theirs"]
    release(cluster, "unscheduled")
    assert cluster.get("Pod", "unscheduled") is None
    cluster.delete("Node", NODE)
    release(cluster, "stranded")
    eventually(lambda: cluster.get("Pod", "stranded") is None)


def test_a_namespace_cannot_be_deleted_while_it_holds_a_module(cluster):
    def refusal():
        try:
            cluster.delete("Namespace", cluster.namespace, dryRun=["All"])
        except ApiError as error:
            return str(error)
        return ""

    cluster.create(build.module())
    assert "holds Modules" in eventually(refusal)
    marks = cluster.get("Namespace", cluster.namespace)["metadata"]["labels"]
    assert marks["kmm.node.k8s.io/contains-modules"] == ""
    cluster.delete("Module", "gpu")
    eventually(lambda: not refusal())
