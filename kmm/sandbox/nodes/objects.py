"""A Pod as a kubelet sees it: the operator's view, and what it takes to run one."""

from informers.resource import Key, Resource, Value
from kmm import labels
from kmm.api import core

_CRITICAL_PRIORITY = 2_000_000_000


class Variable(Value, frozen=True):
    name: str
    value: str = ""


class ProbeTarget(Value, frozen=True):
    port: int | str


class Probe(Value, frozen=True):
    grpc: ProbeTarget | None = None
    http_get: ProbeTarget | None = None
    tcp_socket: ProbeTarget | None = None


class Resources(Value, frozen=True):
    limits: dict[str, str] = {}


class Container(Value, frozen=True):
    name: str
    image: str
    image_pull_policy: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    resources: Resources = Resources()
    liveness_probe: Probe = Probe()
    startup_probe: Probe = Probe()

    @property
    def probe_ports(self) -> set[int | str]:
        return {
            target.port
            for probe in (self.liveness_probe, self.startup_probe)
            for target in (probe.grpc, probe.http_get, probe.tcp_socket)
            if target
        }


class PodSpec(core.PodSpec, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    restart_policy: str = "Always"
    host_network: bool = False
    priority: int = 0
    node_selector: dict[str, str] = {}
    tolerations: tuple[core.Toleration, ...] = ()


class Pod(core.Pod, frozen=True):
    spec: PodSpec

    @property
    def module(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.labels.get(labels.MODULE_NAME, ""))

    @property
    def action(self) -> str:
        """What a worker is for, such as Load or Pull; otherwise empty."""
        return self.metadata.labels.get(labels.WORKER_ACTION, "")

    @property
    def role(self) -> str:
        """`dra` or `device-plugin` for a plugin; otherwise empty."""
        owner = self.metadata.controller
        if not (self.module.name and owner and owner.kind == "DaemonSet"):
            return ""
        role = self.metadata.labels.get(labels.ROLE) or "device-plugin"
        return "" if role == "module-loader" else role

    @property
    def image(self) -> str:
        return self.spec.containers[0].image

    @property
    def is_critical(self) -> bool:
        return self.spec.priority >= _CRITICAL_PRIORITY

    def is_selected(self, node: core.Node) -> bool:
        return self.spec.node_selector.items() <= node.metadata.labels.items()

    def is_evicted(self, node: core.Node) -> bool:
        return not all(
            any(
                toleration.key in ("", taint.key)
                and toleration.effect in ("", taint.effect)
                and (toleration.operator == "Exists" or toleration.value == taint.value)
                for toleration in self.spec.tolerations
            )
            for taint in node.spec.taints
            if taint.effect == "NoExecute"
        )


PODS = Resource("", ("v1",), "Pod", "pods", Pod)
