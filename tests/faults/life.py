"""A Module's whole life on two nodes, with the manager behind the fault-injecting proxy."""

import json
import re
import threading
from contextlib import contextmanager

from kmm import labels
from kmm.sandbox.manager import ACCOUNT, NAMESPACE
from tests.harness import build
from tests.harness.cluster import open_cluster
from tests.harness.proxy import Proxy
from tests.harness.waiting import eventually
from tests.operator.support import backdate_reload

FIRST, GOOD, BAD = (f"registry.example.com/gpu-kmod:{tag}" for tag in ("v1", "v2", "bad"))
POLICY = {"strategy": "Rolling", "minReadySeconds": 1}

_PLUGIN = {"apiVersion": "client.authentication.k8s.io/v1"}
_KINDS = ("Module", "ModuleImagesConfig", "NodeModulesConfig", "DaemonSet", "DeviceClass")
# What differs between two runs however well they went.
_INCIDENTAL = {
    *("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields"),
    *("lastTransitionTime", "bootId", "deprecated.daemonset.template.generation"),
}


def is_change(request):
    """Whether it writes the cluster's state, which Events are no part of."""
    return request.is_write and "/events" not in request.path


@contextmanager
def open_life(sandbox, namespace):
    """Lives that share a namespace can be compared name for name."""
    with open_cluster(*sandbox) as cluster, Proxy(cluster.plane) as proxy:
        if not cluster.get("Namespace", namespace):
            cluster.create({"kind": "Namespace", "metadata": {"name": namespace}})
        cluster.namespace = namespace
        if not cluster.get("ResourceClaimTemplate", "device"):
            cluster.create(build.claim_template())
        eventually(lambda: cluster.get("ServiceAccount", "default"))
        yield Life(cluster, proxy)


class Life:
    def __init__(self, cluster, proxy):
        self.cluster, self.proxy, self.manager = cluster, proxy, cluster.manager
        self._credential = cluster.plane.workspace.path / "credential.json"
        self.manager.kubeconfig = cluster.plane.user_kubeconfig("unused", server=proxy.url)
        config = json.loads(self.manager.kubeconfig.read_text())
        plugin = {**_PLUGIN, "command": "cat", "args": [str(self._credential)]}
        config["users"][0]["user"] = {"exec": plugin}
        self.manager.kubeconfig.write_text(json.dumps(config))
        self.rotate_token()
        self.server_is_up = threading.Lock()
        self.phase = ""
        self.nodes = cluster.add_nodes(2)
        self.phases = (self.install, self.upgrade, self.rollback, self.deletion)
        """Each starts something, and returns the check for its end."""
        self.killed = []
        """The manager's processes that were crashed on purpose."""
        cluster.faults.fail_load("Exec format error", image=BAD)

    def install(self):
        spec = {"moduleLoader": build.loader(FIRST), "dra": build.dra(), "upgradePolicy": POLICY}
        self.cluster.create(build.module(**spec))
        self.cluster.create(build.replica_set(node=self.nodes[0], claim="device"))
        return lambda: self._serves(FIRST) and self._is("Ready")

    def upgrade(self):
        self.cluster.edit(moduleLoader=build.loader(GOOD))
        return lambda: self._serves(GOOD) and self._is("Ready")

    def rollback(self):
        self.cluster.edit(moduleLoader=build.loader(BAD))
        return lambda: (
            self._expire_deadline_and_see_rollback() and self._serves(GOOD) and self._is("Degraded")
        )

    def deletion(self):
        self.cluster.delete("Module", "gpu")
        self.cluster.delete("ReplicaSet", "app")
        return self._is_gone

    def rotate_token(self):
        """Give the manager a new token, and revoke the last by deleting what it is bound to."""
        self.cluster.delete("Secret", "token-anchor", NAMESPACE)
        anchor = {"name": "token-anchor", "namespace": NAMESPACE}
        self.cluster.create({"kind": "Secret", "metadata": anchor})
        bound = ("--bound-object-kind=Secret", "--bound-object-name=token-anchor")
        token = self.cluster.plane.kubectl("create", "token", ACCOUNT, "-n", NAMESPACE, *bound)
        # Past its expiry, the plugin is asked again whenever the client wants a token.
        status = {"token": token.strip(), "expirationTimestamp": "2020-01-01T00:00:00Z"}
        draft = self._credential.with_suffix(".new")
        draft.write_text(json.dumps({**_PLUGIN, "kind": "ExecCredential", "status": status}))
        draft.replace(self._credential)

    def wait(self, check, timeout=200):
        """Wait as a kubelet would watch over the manager, but forgive only our own kills."""

        def restarted_and_checked():
            if not self.manager.running:
                if self.manager.process not in self.killed:
                    self.manager.check()
                self.manager.start(wait=False)
            with self.server_is_up:
                return check()

        eventually(restarted_and_checked, timeout)

    def is_working(self):
        return self.manager.log.read_text().count("controllers started") > len(self.killed)

    def state(self):
        """Return all that the operator has made of the cluster and of the nodes' kernels."""
        cluster = self.cluster
        state = {kind: cluster.list(kind) for kind in _KINDS}
        for daemon_set in state["DaemonSet"]:
            del daemon_set["status"]
        revisions = cluster.list("ControllerRevision", labels=labels.MODULE_NAMESPACE)
        state["ControllerRevision"] = sorted(revisions, key=lambda each: each["revision"])
        state["Namespace"] = cluster.get("Namespace", cluster.namespace)["metadata"]["labels"]
        state["Node"] = [(n["metadata"], n["spec"]) for n in cluster.list("Node")]
        state["Pod"] = sorted(
            [pod["spec"].get("nodeName", ""), pod["metadata"].get("generateName", "a worker")]
            for pod in cluster.pods()
        )
        state["kernels"] = [
            [(each.what, each.detail) for each in node.history if each.what in ("load", "unload")]
            for node in self.nodes
        ]
        return _without_incidentals(state)

    def _serves(self, image):
        return self.cluster.pods(labels="app")[0]["status"]["phase"] == "Running" and all(
            node.loaded.get(self.cluster.key()) == image and self.cluster.is_ready(node, role="dra")
            for node in self.nodes
        )

    def _is_gone(self):
        left = [each for each in (self.cluster.get("Module", "gpu"), *self.cluster.pods()) if each]
        assert not left, json.dumps(_without_incidentals(left), indent=1)
        return True

    def _is(self, condition):
        return self.cluster.condition(condition)["status"] == "True"

    def _expire_deadline_and_see_rollback(self):
        rollout = self.cluster.get("Module", "gpu")["status"]["rollout"]
        for upgrade in rollout.get("nodes", ()):
            if "Exec format error" in upgrade.get("waitingFor", "") and not upgrade.get(
                "rollingBack"
            ):
                backdate_reload(self.cluster, upgrade["node"])
        return rollout["failure"] and not rollout.get("nodes")


def _without_incidentals(value):
    if isinstance(value, dict):
        return {k: _without_incidentals(v) for k, v in value.items() if k not in _INCIDENTAL}
    if isinstance(value, list | tuple):
        return [_without_incidentals(each) for each in value]
    # Digests take in the Module's UID. The ledger and the assignments hold times and boot IDs.
    varying = (
        r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b[0-9a-f]{8,}\b|\d{4}-[\d-]+T[\d:.+Z]+"
    )
    return re.sub(varying, "#", value) if isinstance(value, str) else value
