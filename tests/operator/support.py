"""What the operator's tests ask of a cluster, in their own words."""

import json
import threading
from contextlib import contextmanager, suppress

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from informers.reflector import Reflector
from informers.store import Store
from informers.transport import ApiError
from kmm import labels
from tests.harness.waiting import eventually

K = "kmm.node.kubernetes.io/"
B = "beta.kmm.node.kubernetes.io/"
NEW_IMAGE = "registry.example.com/gpu-kmod:v2"
NEW_PLUGIN_IMAGE = "registry.example.com/gpu-plugin:v2"
BY_KERNEL = "registry.example.com/gpu-kmod:${KERNEL_FULL_VERSION}"
NEW_KERNEL = "6.9.1-7-generic"
LONG_AGO = "2000-01-01T00:00:00Z"


def names(objects):
    return sorted(each["metadata"]["name"] for each in objects)


def uids(objects):
    return sorted(each["metadata"]["uid"] for each in objects)


def steps(node, module=None):
    """What has happened on a node since `forget`, less pulls; for one Module, if given."""
    return [
        each.what
        for each in node.history
        if each.what != "pull" and (module is None or each.subject == module)
    ]


def forget(*nodes):
    for node in nodes:
        node.history.clear()


def our_labels(cluster, node):
    return {k: v for k, v in cluster.labels(node).items() if "kmm.node.kubernetes.io/" in k}


def workers(cluster, node=None, action=None):
    return cluster.pods(node, labels.WORKER_ACTION + (f"={action}" if action else ""))


def plugins(cluster, node=None):
    return cluster.pods(node, labels.ROLE)


@contextmanager
def booting(cluster, node):
    """Hold the loader until the last boot's plugin Pod is gone, which else might start again."""
    with cluster.faults.hold_worker("Load", node.name):
        yield
        eventually(lambda: not _daemon_set_pods(cluster, node))


def _daemon_set_pods(cluster, node):
    """`plugins` goes by the role label, which an old Go operator's plugin Pods lack."""
    return [
        pod
        for pod in cluster.pods(node, K + "module.name")
        if any(owner["kind"] == "DaemonSet" for owner in pod["metadata"].get("ownerReferences", ()))
    ]


def workers_made(cluster):
    """The names of the loaders, unloaders and pullers that the manager has created so far."""
    return [
        write.target.name
        for write in cluster.writes()
        if (write.verb, write.target.resource, write.response.code) == ("create", "pods", 201)
        and write.target.name.startswith("kmm-")
    ]


def entries(cluster, node, part):
    """The spec or status entries of a node's NodeModulesConfig, by the Module's name."""
    found = (cluster.get("nmc", node) or {}).get(part, {}).get("modules") or ()
    return {entry["name"]: entry for entry in found}


def wait_counts(cluster, field, matching, desired, available, name="gpu", timeout=60):
    def check():
        assert cluster.get("Module", name)["status"][field] == {
            "nodesMatchingSelectorNumber": matching,
            "desiredNumber": desired,
            "availableNumber": available,
        }
        return True

    eventually(check, timeout)


def wait_image_found(cluster, name="gpu"):
    """The look for a prebuilt image runs beside the load, and Ready does not wait for it."""
    eventually(lambda: cluster.get("mic", name)["status"]["imagesStates"][0]["status"] == "Exists")
    eventually(lambda: not cluster.pods(labels=f"{labels.IMAGE_OWNER}={name}"))


def wait_for(cluster, kind, reason, *texts, name="gpu"):
    """Wait until a condition is true, and gives that reason and those texts. Return it."""

    def check():
        condition = cluster.condition(kind, name)
        said = f"{condition.get('reason')}: {condition.get('message')}"
        assert all(text in said for text in (f"{reason}: ", *map(str, texts))), said
        assert condition["status"] == "True"
        return condition

    return eventually(check)


def backdate_reload(cluster, node, name="gpu"):
    """Let a reloading node's time run out, so that no test races a real deadline.

    Returns None if the node is not reloading, or the manager has just changed it.
    """
    annotation, meta = (
        labels.node_assignment(*cluster.key(name)),
        cluster.get("Node", node)["metadata"],
    )
    record = json.loads(meta.get("annotations", {}).get(annotation, "{}"))
    upgrade = record.get("upgrade", {})
    if "startedAt" in upgrade.get("phase", {}) and upgrade["purpose"] != "Rollback":
        upgrade["phase"]["startedAt"] = LONG_AGO
        past = {annotation: json.dumps(record)}
        body = {"metadata": {"annotations": past, "resourceVersion": meta["resourceVersion"]}}
        with suppress(ApiError):
            return cluster.patch("Node", node, body)
    return None


def wait_steps(node, *expected, module=None):
    def check():
        assert steps(node, module) == list(expected)
        return True

    eventually(check)


def wait_deleted(cluster, name="gpu", namespace=None):
    """Wait for a Module to go, and check that nothing of it outlives it."""
    namespace = namespace or cluster.namespace

    def gone():
        module = cluster.get("Module", name, namespace)
        finalizers = module["metadata"].get("finalizers", ()) if module else ()
        assert labels.MODULE_FINALIZER not in finalizers, module.get("status")
        return True

    eventually(gone)
    named = f"{labels.MODULE_NAME}={name}"
    owned = f"{named},{labels.MODULE_NAMESPACE}={namespace}"
    assert names(cluster.list("DaemonSet", namespace, named)) == []
    assert names(cluster.list("Pod", namespace, named)) == []
    assert names(cluster.list("DeviceClass", labels=owned)) == []
    assert names(cluster.list("nmc", labels=labels.module_in_use(namespace, name))) == []
    for node in cluster.list("Node"):
        left = {label for label in node["metadata"]["labels"] if f"{namespace}.{name}" in label}
        assert left <= {labels.version_module(namespace, name)}
        assert (namespace, name) not in cluster.fleet.nodes[node["metadata"]["name"]].loaded


def events(cluster, name, reason):
    found = cluster.list("Event", "", fields=f"involvedObject.name={name},reason={reason}")
    return [
        each for each in found if each["metadata"]["namespace"] in ("default", cluster.namespace)
    ]


def samples(cluster):
    text = urllib3.request("GET", f"http://{cluster.manager.metrics_address}/metrics").data.decode()
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def metric(cluster, metric_name, /, **having):
    found = (s for s in samples(cluster) if s.name == metric_name)
    return sum(s.value for s in found if having.items() <= s.labels.items())


@contextmanager
def watching(cluster, resource):
    """Yield a list that gets every (old, new) change; it is complete when the block ends."""
    store, changes = Store(resource), []
    reflector = Reflector(cluster.client, store)
    threading.Thread(target=reflector.run, daemon=True).start()
    try:
        assert store.synced.wait(60)
        store.subscribe(lambda old, new: changes.append((old, new)))
        yield changes
        eventually(lambda: _versions(store.all()) == _versions(cluster.client.list(resource)))
    finally:
        reflector.stop()


def _versions(objects):
    return {each.metadata.uid: each.metadata.resource_version for each in objects}


def withdrawn(changes):
    """The labels that any of the changes removed."""
    return {
        label
        for old, new in changes
        if old and new
        for label in old.metadata.labels.keys() - new.metadata.labels.keys()
    }


def foreign_daemon_set(name, marks, **pod_spec):
    container = {"name": "main", "image": "registry.example.com/other:v1"}
    template = {"metadata": {"labels": marks}, "spec": {"containers": [container], **pod_spec}}
    return {
        "kind": "DaemonSet",
        "metadata": {"name": name, "labels": marks},
        "spec": {"selector": {"matchLabels": marks}, "template": template},
    }
