"""One operator on a control plane of its own, and the meters on it. Needs Linux's /proc."""

import re
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from informers.reflector import Reflector
from informers.store import Store
from kmm import labels
from kmm.api.core import NODES
from kmm.manager.config import DEFAULT_IMAGES
from kmm.sandbox.controlplane import ControlPlane
from kmm.sandbox.manager import ACCOUNT, NAMESPACE, Manager, install_chart
from kmm.sandbox.nodes.fleet import Fleet
from kmm.sandbox.processes import wait_for
from tests.harness import build
from tests.harness.objects import Objects

TIMEOUT = 3600
QUIET_SECONDS = 2.5
IDLE_SHARE = 0.05
"""Of one core. An operator that uses less, and writes nothing, has finished its work."""
AS_THE_CHART_RUNS_IT = {
    "leaderElection": {"enabled": True},
    "metrics": {"secureServing": True, "enableAuthnAuthz": True},
}
# The control plane shares the machine with the operator, so it does only what the work needs.
_API_SERVER = {"enable-priority-and-fairness": "false"}
_CONTROLLERS = {
    "controllers": "daemonset,nodelifecycle,garbagecollector,podgc,serviceaccount",
    "node-monitor-period": "5s",
}


@dataclass(frozen=True)
class Operator:
    name: str
    command: list[str]
    checkout: Path | None = None
    """The source tree whose code and chart are used, if it is this project."""
    manifests: Path | None = None
    """Its CRDs, to apply instead of our chart."""
    config: dict = field(default_factory=dict)


@dataclass
class Cost:
    seconds: float = 0
    """Until the work was done. The others run on until the operator is idle."""
    cpu: float = 0
    writes_by_kind: Counter = field(default_factory=Counter)

    @property
    def writes(self):
        return self.writes_by_kind.total()


class _Process(Manager):
    def __init__(self, plane, kubeconfig, operator):
        super().__init__(plane, kubeconfig, AS_THE_CHART_RUNS_IT | operator.config)
        self.env = dict(DEFAULT_IMAGES)
        if operator.checkout:
            self.env["PYTHONPATH"] = str(operator.checkout)
            # The allocator is set up as in that commit's image.
            image = (operator.checkout / "Containerfile").read_text()
            self.env.update(re.findall(r"^ENV (MALLOC_\w+)=(\S+)", image, re.MULTILINE))
        self._command = operator.command

    def prepare(self):
        command, env = super().prepare()
        return [*self._command, command[-1]], env


@contextmanager
def open_rig(operator):
    with ControlPlane(api_server_flags=_API_SERVER) as plane:
        kubeconfig = _install(plane, operator)
        plane.start_controllers(_CONTROLLERS)
        with Fleet(plane.kubeconfig) as fleet:
            rig = Rig(plane, fleet, operator, kubeconfig)
            threading.Thread(target=rig.watch.run, daemon=True).start()
            try:
                yield rig
            finally:
                rig.watch.stop()
        for complaint in [*fleet.errors[:3], *fleet.violations[:3]]:
            say(f"warning: {complaint}")


def _install(plane, operator):
    if operator.manifests is None:
        return install_chart(plane, path=operator.checkout and operator.checkout / "charts/kmm")
    plane.kubectl("create", "namespace", NAMESPACE)
    plane.kubectl("create", "serviceaccount", ACCOUNT, "-n", NAMESPACE)
    subject = f"--serviceaccount={NAMESPACE}:{ACCOUNT}"
    plane.kubectl("create", "clusterrolebinding", "bench", "--clusterrole=cluster-admin", subject)
    plane.kubectl("apply", "--server-side", "-f", operator.manifests)
    plane.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=2m")
    return plane.service_account_kubeconfig(NAMESPACE, ACCOUNT)


def _kind_of(write):
    resource = "/".join(filter(None, (write.target.resource, write.target.subresource)))
    refusal = f" ({write.response.code})" if write.response.code >= 300 else ""
    return f"{write.verb} {resource}{refusal}"


def say(text):
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def in_parallel(action, items):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(action, items))


class Rig(Objects):
    def __init__(self, plane, fleet, operator, kubeconfig):
        super().__init__(plane.kubeconfig)
        self.plane, self.fleet, self.operator = plane, fleet, operator
        self.manager = _Process(plane, kubeconfig, operator)
        self.watch = Reflector(self.client, Store(NODES))

    def add_node(self, name):
        return self.fleet.add_node(name, labels=build.SELECTOR, images=40, wait=False)

    def add_nodes(self, names):
        nodes = in_parallel(self.add_node, names)
        for node in nodes:
            node.wait_for_taints()
        return nodes

    def start(self):
        """Start the operator, and wait until it leads."""
        known = len(self.writes(leases=True))
        self.manager.start()
        if self.manager.config["leaderElection"].get("enabled"):
            self.wait("the Lease", lambda: len(self.writes(leases=True)) > known)

    def serving(self, name, role=None):
        """Count the nodes that have a Module's ready label, or that of its plugin."""
        key = (self.namespace, name)
        label = labels.plugin_ready(*key, role) if role else labels.ready(*key)
        return sum(label in node.metadata.labels for node in self.watch.store.all())

    def wait(self, what, check):
        wait_for(what, lambda: self.manager.check() or check(), TIMEOUT)

    def settle(self):
        """Wait until the operator is idle; return the time at which it last was not."""
        busy_at, writes = time.monotonic(), len(self.writes())
        deadline = busy_at + 600
        while time.monotonic() < busy_at + QUIET_SECONDS:
            cpu = self.cpu()
            time.sleep(0.5)
            before, writes = writes, len(self.writes())
            if writes > before or self.cpu() - cpu > 0.5 * IDLE_SHARE:
                busy_at = time.monotonic()
            if busy_at > deadline:
                say("warning: the operator does not come to rest")
                break
        return busy_at

    @contextmanager
    def metered(self):
        cost, began = Cost(), time.monotonic()
        cpu, writes = self.cpu(), len(self.writes())
        yield cost
        cost.seconds = time.monotonic() - began
        self.settle()
        cost.cpu, cost.writes_by_kind = self.cpu() - cpu, self.writes_since(writes)

    def cpu(self):
        self.manager.check()
        # The clock that clock_getcpuclockid(3) names. /proc counts only in ticks of 10 ms.
        return time.clock_gettime(~self.manager.process.pid << 3 | 2)

    def memory(self, kind="VmHWM"):
        """Return the peak resident memory in MiB, or with VmRSS the present."""
        status = Path(f"/proc/{self.manager.process.pid}/status").read_text()
        return int(re.search(rf"{kind}:\s*(\d+)", status)[1]) / 1024

    def memory_at_rest(self):
        """A new process, so that what an install has left in the allocator hides nothing."""
        self.settle()
        self.manager.stop()
        self.start()
        self.settle()
        return self.memory("VmRSS")

    def writes_since(self, known):
        """Count the writes after so many, by verb and resource, with refused ones apart."""
        made = self.writes()[known:]
        kinds = Counter(map(_kind_of, made))
        say(f"writes: {dict(kinds.most_common())}")
        return kinds

    def writes(self, leases=False):
        """Return the operator's writes, refused ones and events included; or those to its Lease."""
        user = f"system:serviceaccount:{NAMESPACE}:{ACCOUNT}"
        return [
            each
            for each in self.plane.audit.requests()
            if each.is_write
            and each.user.username == user
            and (each.target.resource == "leases") == leases
        ]
