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
def node(cluster):
    status = {"conditions": [{"type": "Ready", "status": "True"}]}
    metadata = {"name": NODE, "labels": {"kubernetes.io/hostname": NODE}}
    cluster.create({"kind": "Node", "metadata": metadata, "status": status})


def add_pod(cluster, name, role, namespace=None, finalizers=(OURS,), **spec):
    """Have a DaemonSet of that name make a Pod on the node, and return it, ready."""
    marks = {"set": name, labels.MODULE_NAME: "gpu", **({labels.ROLE: role} if role else {})}
    spec = {"nodeName": NODE, "tolerations": [{"operator": "Exists"}], **spec}
    owner = foreign_daemon_set(name, marks, **spec)
    owner["metadata"]["namespace"] = namespace
    owner["spec"]["template"]["metadata"]["finalizers"] = list(finalizers)
    cluster.create(owner)
    (pod,) = eventually(lambda: cluster.list("Pod", namespace, f"set={name}"))
    set_ready(cluster, pod, True)
    return pod


def where(pod):
    return {"name": pod["metadata"]["name"], "namespace": pod["metadata"].get("namespace")}


def set_ready(cluster, pod, ready):
    status = {"conditions": [{"type": "Ready", "status": str(ready)}]}
    cluster.patch("Pod", changes={"status": status}, status=True, **where(pod))


def release(cluster, pod):
    """Delete a Pod, wait until the operator has let go of it, and return what is left."""

    def finalizers():
        return (cluster.get("Pod", **where(pod)) or {"metadata": {}})["metadata"].get("finalizers")

    cluster.delete("Pod", **where(pod))
    eventually(lambda: OURS not in (finalizers() or ()))
    return cluster.get("Pod", **where(pod))


def test_a_node_is_labelled_while_a_ready_pod_of_that_module_namespace_and_role_is_there(
    cluster, node
):
    elsewhere = cluster.add_namespace()
    dra, device_plugin = (labels.plugin_ready(*cluster.key(), r) for r in ("dra", "device-plugin"))
    namesake = labels.plugin_ready(elsewhere, "gpu", "dra")

    def labelled():
        return our_labels(cluster, NODE).keys()

    def has_all():
        assert labelled() == {dra, device_plugin, namesake}
        return True

    add_pod(cluster, "loader", "module-loader")
    ownerless = build.pod("ownerless", nodeName=NODE)
    ownerless["metadata"]["labels"] = {labels.MODULE_NAME: "gpu"}
    set_ready(cluster, cluster.create(ownerless), True)
    first = add_pod(cluster, "first", "dra")
    eventually(labelled)
    assert our_labels(cluster, NODE) == {dra: ""}
    set_ready(cluster, first, False)
    eventually(lambda: not labelled())

    set_ready(cluster, first, True)
    second = add_pod(cluster, "second", "dra")
    roleless = add_pod(cluster, "roleless", None)
    add_pod(cluster, "namesake", "dra", elsewhere)
    eventually(has_all)
    cluster.label(NODE, {dra: None, labels.plugin_ready(elsewhere, "none", "dra"): ""})
    eventually(has_all)

    release(cluster, first)
    assert labelled() == {dra, device_plugin, namesake}
    release(cluster, second)
    assert labelled() == {device_plugin, namesake}
    release(cluster, roleless)
    assert labelled() == {namesake}


def test_the_finalizer_alone_is_released_also_without_a_node(cluster, node):
    shared = add_pod(cluster, "shared", "dra", finalizers=["example.com/theirs", OURS])
    unscheduled = add_pod(cluster, "unscheduled", "dra", nodeName="", schedulerName="nobody")
    stranded = add_pod(cluster, "stranded", "device-plugin")

    assert release(cluster, shared)["metadata"]["finalizers"] == ["example.com/theirs"]
    assert release(cluster, unscheduled) is None
    cluster.delete("Node", NODE)
    release(cluster, stranded)
    eventually(lambda: cluster.get("Pod", **where(stranded)) is None)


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
