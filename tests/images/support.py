"""Modules that are built and signed, and a record of the Pods that ran for them."""

from kmm import labels
from kmm.sandbox.nodes.fleet import KERNEL
from tests.harness import build

REPOSITORY = "registry.example.com/gpu-kmod"
TEMPLATE = f"{REPOSITORY}:${{KERNEL_FULL_VERSION}}"
IMAGE = f"{REPOSITORY}:{KERNEL}"
BUILD = {"dockerfileConfigMap": {"name": "recipe"}}
SIGN = {
    "keySecret": {"name": "signing"},
    "certSecret": {"name": "signing"},
    "filesToSign": ["/opt/lib/modules/${KERNEL_FULL_VERSION}/*.ko"],
}
KEY = "not-a-real-key"


def module(name="gpu", image=TEMPLATE, spec=None, **container):
    return build.module(name, moduleLoader=build.loader(image, **container), **(spec or {}))


def add_recipe(cluster, name="recipe"):
    data = {"dockerfile": "FROM scratch\n"}
    cluster.create({"kind": "ConfigMap", "metadata": {"name": name}, "data": data})


def add_keys(cluster):
    data = {"key": KEY, "cert": "not-a-real-certificate"}
    cluster.create({"kind": "Secret", "metadata": {"name": "signing"}, "stringData": data})


def states(cluster, name="gpu"):
    found = cluster.get("mic", name)["status"]["imagesStates"]
    return {state["image"]: state.get("status") for state in found}


def image_pods(cluster):
    return [p for p in cluster.pods() if labels.WORKER_ACTION not in p["metadata"]["labels"]]


def degraded_by(cluster, name="gpu"):
    condition = cluster.condition("Degraded", name)
    return condition["message"] if condition["status"] == "True" else ""


class Jobs:
    """Notes each build and sign Pod that runs. `outcome` may decide how it ends."""

    def __init__(self, cluster):
        self.outcome = lambda kind, pod: None
        self._ran = {}
        cluster.faults.missing_image(f"{REPOSITORY}:*")
        cluster.fleet.hooks.append(self._run)

    @property
    def kinds(self):
        return [kind for kind, _ in list(self._ran.values())]

    @property
    def destinations(self):
        all_args = [args for _, args in list(self._ran.values())]
        return [a[a.index("--destination") + 1] for a in all_args if "--destination" in a]

    def _run(self, pod, container):
        kind = pod.metadata.labels.get(labels.RESOURCE_TYPE, "").removesuffix("Image").lower()
        if not kind:
            return None
        outcome = self.outcome(kind, pod)
        self._ran[pod.metadata.uid] = kind, container.args
        return outcome
