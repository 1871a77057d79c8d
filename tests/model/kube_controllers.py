"""Kubernetes' own controllers: DaemonSets, the scheduler, taint evictions, garbage collection."""

from kmm import labels
from tests.model.objects import (
    NAMESPACE,
    image_of,
    is_deleting,
    labels_of,
    owner_of,
    taints_of,
    tolerates,
)
from tests.model.storage import TEMPLATE_GENERATION

FOREGROUND = "foregroundDeletion"


def _tolerations(effect, *keys):
    return [
        {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": effect} for key in keys
    ]


OF_EVERY_POD = _tolerations("NoExecute", "not-ready", "unreachable")
OF_DAEMONS = OF_EVERY_POD + _tolerations(
    "NoSchedule", "disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"
)


def is_barred(pod_spec, node, effect, implied=OF_DAEMONS):
    return any(
        taint["effect"] == effect
        and not tolerates(pod_spec.get("tolerations", ()), taint)
        and not tolerates(implied, taint)
        for taint in taints_of(node)
    )


def belongs_on(daemon_set, node):
    """Whether its Pod may run on there. A NoSchedule taint only bars a start."""
    pod, have = daemon_set["spec"]["template"]["spec"], labels_of(node)
    schedule = labels.version_schedule_pod(NAMESPACE, labels_of(daemon_set).get(labels.MODULE_NAME))
    selects = pod["nodeSelector"].items() <= have.items()
    selects = selects and not ("affinity" in pod and schedule in have)
    return selects and not is_deleting(daemon_set) and not is_barred(pod, node, "NoExecute")


def keeps(daemon_set, pod, node):
    """Whether the DaemonSet, which may be gone, leaves this Pod of its own alone."""
    if daemon_set is None or not belongs_on(daemon_set, node):
        return False
    on_delete = daemon_set["spec"]["updateStrategy"]["type"] == "OnDelete"
    return on_delete or not _is_outdated(pod, daemon_set)


def daemon_set_of(storage, pod):
    owner = owner_of(pod)
    found = storage["daemonsets"].get(owner["name"])
    return found if found and found["metadata"]["uid"] == owner["uid"] else None


def collect_garbage(world):
    """A foreground deletion takes all that the owner has, or gets meanwhile, before the owner."""
    storage = world.storage
    for plural, parts in (
        ("modules", ("daemonsets", "controllerrevisions")),
        ("daemonsets", ("pods",)),
    ):
        for name, owner in list(storage[plural].items()):
            if FOREGROUND not in (finalizers := owner["metadata"].get("finalizers", [])):
                continue
            owned = [(p, each) for p in parts for each in storage[p].values() if _owns(owner, each)]
            for part, each in owned:
                if part == "daemonsets":
                    waits = {"metadata": {"finalizers": [FOREGROUND]}}
                    storage.patch(part, each["metadata"]["name"], waits)
                if not is_deleting(each):
                    storage.delete(part, each["metadata"]["name"])
            if not owned:
                others = [each for each in finalizers if each != FOREGROUND]
                storage.patch(plural, name, {"metadata": {"finalizers": others}})


def _owns(owner, obj):
    references = obj["metadata"].get("ownerReferences", ())
    return any(each["uid"] == owner["metadata"]["uid"] for each in references)


def run_controllers(world, name):
    """Each of them does its work for one node."""
    storage, node = world.storage, world["nodes"][name]
    for pod in list(storage["pods"].values()):
        unscheduled = "nodeName" not in pod["spec"] and owner_of(pod)["name"] == name
        if unscheduled and not _has_config(storage, pod):
            storage.delete("pods", pod["metadata"]["name"])
        elif unscheduled:
            storage.patch("pods", pod["metadata"]["name"], {"spec": {"nodeName": name}})
    on_node = world.pods_on(name)
    for pod in on_node:
        if not is_deleting(pod) and not _stays(storage, pod, node):
            storage.delete("pods", pod["metadata"]["name"])
    served = {owner_of(pod)["uid"] for pod in on_node}
    for daemon_set in list(storage["daemonsets"].values()):
        lacks_pod = daemon_set["metadata"]["uid"] not in served and belongs_on(daemon_set, node)
        if lacks_pod and not is_barred(daemon_set["spec"]["template"]["spec"], node, "NoSchedule"):
            _create_pod(
                storage, daemon_set, name, f"{daemon_set['metadata']['name']}-{next(world.ids)}"
            )
        _count_pods(storage, daemon_set)


def _stays(storage, pod, node):
    if is_barred(pod["spec"], node, "NoExecute", OF_EVERY_POD):
        return False
    kind = owner_of(pod)["kind"]
    if kind == "DaemonSet":
        return keeps(daemon_set_of(storage, pod), pod, node)
    return kind == "ReplicaSet" or _has_config(storage, pod)


def _has_config(storage, pod):
    config = storage["nodemodulesconfigs"].get(owner_of(pod)["name"])
    return config is not None and config["metadata"]["uid"] == owner_of(pod)["uid"]


def _is_outdated(pod, daemon_set):
    template = daemon_set["spec"]["template"]
    edited = any(
        pod["spec"].get(part) != template["spec"].get(part)
        for part in ("tolerations", "nodeSelector")
    )
    return edited or image_of(pod) != image_of(template)


def _count_pods(storage, daemon_set):
    """Write the status. Only while an update is under way does it need the counts."""
    meta = daemon_set["metadata"]
    own = [pod for pod in storage["pods"].values() if owner_of(pod)["uid"] == meta["uid"]]
    outdated = sum(_is_outdated(pod, daemon_set) for pod in own)
    status = {
        "observedGeneration": meta["generation"],
        "desiredNumberScheduled": len(own) if outdated else 0,
        "updatedNumberScheduled": len(own) - outdated if outdated else 0,
    }
    if daemon_set.get("status") != status:
        storage.patch("daemonsets", meta["name"], {"status": status})


def _create_pod(storage, daemon_set, node_name, pod_name):
    template, meta = daemon_set["spec"]["template"], daemon_set["metadata"]
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "controller": True}
    own = {
        "name": pod_name,
        "labels": labels_of(template)
        | {"pod-template-generation": meta["annotations"][TEMPLATE_GENERATION]},
        "namespace": NAMESPACE,
        "ownerReferences": [owner | {"name": meta["name"], "uid": meta["uid"]}],
    }
    spec = template["spec"] | {"nodeName": node_name}
    storage.create("pods", {"metadata": template["metadata"] | own, "spec": spec})
