"""One test's share of the sandbox: a namespace, simulated nodes and a manager."""

import itertools
import json
import os
import time
from contextlib import contextmanager

from informers.resource import Key
from informers.transport import ApiError
from kmm import labels
from kmm.sandbox.manager import ACCOUNT, NAMESPACE, Manager
from kmm.sandbox.nodes.fleet import KERNEL, Fleet
from tests.harness import build
from tests.harness.objects import Objects
from tests.harness.waiting import eventually

# Owners come before what they would make again.
_PURGED = (
    *("PreflightValidation", "Module", "ModuleImagesConfig", "Deployment", "ReplicaSet", "Job"),
    *("DaemonSet", "PodDisruptionBudget", "Node", "NodeModulesConfig", "Pod", "ResourceClaim"),
    *("ResourceSlice", "DeviceClass", "ControllerRevision"),
)


@contextmanager
def open_cluster(plane, manager_kubeconfig):
    """Yield a Cluster whose manager has not started; at the end, clean up and judge the run."""
    with Fleet(plane.kubeconfig) as fleet:
        cluster = Cluster(plane, manager_kubeconfig, fleet)
        try:
            yield cluster
        finally:
            for manager in cluster.managers:
                manager.kill()
            fleet.__exit__()
            complaints = cluster.complaints()
            cluster.clean_up()
    assert not complaints, "\n".join([*complaints[:20], cluster.report()])


class Cluster(Objects):
    def __init__(self, plane, manager_kubeconfig, fleet):
        super().__init__(plane.kubeconfig)
        self.plane = plane
        self.fleet = fleet
        self.faults = fleet.faults
        self.namespace = self.add_namespace()
        self.managers = []
        self.tolerated_errors = []
        """Texts of logged exceptions that the test expects."""
        self.expects_admission_refusals = False
        """Excuses the 403s that RBAC allowed, such as for a Pod whose ServiceAccount is missing."""
        self._manager_kubeconfig = manager_kubeconfig
        self._first_request = len(plane.audit.requests())
        self._numbers = itertools.count(1)
        self.manager = self.add_manager()

    def add_manager(self, config=None, kubeconfig=None):
        """Return another manager, not started."""
        self.managers.append(Manager(self.plane, kubeconfig or self._manager_kubeconfig, config))
        return self.managers[-1]

    def add_namespace(self):
        name = f"t{os.urandom(3).hex()}"
        self.create({"kind": "Namespace", "metadata": {"name": name}})
        eventually(lambda: self.get("ServiceAccount", "default", name))
        return name

    def add_node(self, name=None, kernel=KERNEL, labels=None, selected=True, **options):
        """Add a node that build.module selects, with these labels besides."""
        name = name or f"{self.namespace}-node-{next(self._numbers):02}"
        labels = (build.SELECTOR if selected else {}) | (labels or {})
        return self.fleet.add_node(name, kernel, labels, **options)

    def add_nodes(self, count, **options):
        nodes = [self.add_node(wait=False, **options) for _ in range(count)]
        for node in nodes:
            node.wait_for_taints()
        return nodes

    def key(self, name="gpu"):
        """A Module's key, as in node.loaded[key] and labels.ready(*key)."""
        return Key(self.namespace, name)

    def labels(self, node):
        return self.get("Node", node)["metadata"]["labels"]

    def label(self, node, changes):
        """None removes a label."""
        self.patch("Node", node, {"metadata": {"labels": changes}})

    def taints(self, node):
        return self.get("Node", node)["spec"].get("taints", [])

    def taint(self, node, key, effect="NoSchedule", value=""):
        self._retaint(node, key, [{"key": key, "effect": effect, "value": value}])

    def untaint(self, node, key):
        self._retaint(node, key, [])

    def cordon(self, node, cordoned=True):
        self.patch("Node", node, {"spec": {"unschedulable": cordoned}})
        key = build.CORDON["key"]
        eventually(lambda: any(taint["key"] == key for taint in self.taints(node)) == cordoned)

    def uncordon(self, node):
        self.cordon(node, cordoned=False)

    def edit(self, name="gpu", **spec):
        """Merge these fields into a Module's spec."""
        return self.patch("Module", name, {"spec": spec})

    def is_ready(self, node, name="gpu", role=None):
        """Whether the node has the Module's ready label, or that of its plugin of that role."""
        key = self.key(name)
        label = labels.plugin_ready(*key, role) if role else labels.ready(*key)
        return label in self.labels(node)

    def condition(self, kind, name="gpu"):
        """Return a Module's condition, or {} if it has none for its current spec."""
        module = self.get("Module", name)
        status = module.get("status", {})
        if status.get("observedGeneration") != module["metadata"]["generation"]:
            return {}
        return next((c for c in status.get("conditions", ()) if c["type"] == kind), {})

    def wait_ready(self, name="gpu", timeout=60):
        # A manager that has yet to hear of the nodes would call the Module Ready too.
        reason = "AllNodesReady" if self.fleet.nodes else "NoEligibleNodes"
        eventually(lambda: self.condition("Ready", name)["reason"] == reason, timeout)

    def pods(self, node=None, labels=""):
        return self.list("Pod", labels=labels, fields=f"spec.nodeName={node}" if node else "")

    def hold_device(self, node=None, name="holder", device_class=build.DRIVER, **spec):
        """Run a Pod that claims a device, and return it once it is running."""
        self.create(build.claim_template(name, device_class))
        self.create(build.pod(name, node, claim=name, **spec))
        eventually(lambda: self.get("Pod", name)["status"]["phase"] == "Running")
        return self.get("Pod", name)

    def requests(self):
        """Return what the manager's ServiceAccount has asked during this test."""
        user = f"system:serviceaccount:{NAMESPACE}:{ACCOUNT}"
        requests = self.plane.audit.requests()[self._first_request :]
        return [request for request in requests if request.user.username == user]

    def writes(self):
        """Return the manager's writes during this test, less those to its Lease."""
        return [r for r in self.requests() if r.is_write and r.target.resource != "leases"]

    def wait_quiet(self, seconds=2, timeout=60):
        """Wait until the manager has written nothing for so long; return its writes so far."""
        deadline = time.monotonic() + timeout
        writes, since = self.writes(), time.monotonic()
        while time.monotonic() - since < seconds:
            assert time.monotonic() < deadline, f"the manager keeps writing: {writes[-10:]}"
            time.sleep(0.1)
            if len(now := self.writes()) > len(writes):
                writes, since = now, time.monotonic()
        return writes

    def complaints(self):
        found = self.fleet.violations + self.fleet.errors
        for request in self.requests():
            authorized = request.annotations.get("authorization.k8s.io/decision") == "allow"
            if request.response.code == 403 and not (
                authorized and self.expects_admission_refusals
            ):
                found.append(f"the manager was refused: {request}")
            if request.target.resource == "secrets" and request.verb in ("list", "watch"):
                found.append(f"the manager read Secrets in bulk: {request}")
        for manager in self.managers:
            for line in manager.log.read_text().splitlines():
                if "Traceback" in line and not any(text in line for text in self.tolerated_errors):
                    found.append(f"the manager logged an exception: {_readable(line)}")
        return found

    def report(self):
        lines = ["-- on the nodes", *map(str, self.fleet.history()[-30:])]
        for manager in self.managers:
            tail = manager.log.read_text().splitlines()[-40:]
            lines += [f"-- {manager.name}", *map(_readable, tail)]
        return "\n".join(lines)

    def clean_up(self):
        # The namespace stays: deleting one costs the control plane more than a whole test.
        eventually(lambda: not sum(self.purge(kind) for kind in _PURGED))
        for lease in self.list("Lease", NAMESPACE):
            self.delete("Lease", lease["metadata"]["name"], NAMESPACE)

    def _retaint(self, node, key, added):
        def written():
            current = self.get("Node", node)
            kept = [taint for taint in current["spec"].get("taints", ()) if taint["key"] != key]
            guard = {"resourceVersion": current["metadata"]["resourceVersion"]}
            try:
                return self.patch(
                    "Node", node, {"metadata": guard, "spec": {"taints": kept + added}}
                )
            except ApiError as error:
                if error.code != 409:
                    raise
                return None

        eventually(written)


def _readable(line):
    try:
        return " ".join(f"{key}={value}" for key, value in json.loads(line).items())
    except (ValueError, AttributeError):
        return line
