"""A Pod as a kubelet sees it: the operator's view, and what it takes to run one."""

from informers.resource import Key, Resource, Value
from kmm import labels
from kmm.api import core


class Variable(Value, frozen=True):
    name: str
    value: str = ""


class Container(Value, frozen=True):
    name: str
    image: str
    image_pull_policy: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()


class PodSpec(core.PodSpec, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    restart_policy: str = "Always"
    node_selector: dict[str, str] = {}
    tolerations: tuple[core.Toleration, ...] = ()


class Pod(core.Pod, frozen=True):
    spec: PodSpec

    @property
    def module(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.labels.get(labels.MODULE_NAME, ""))

    @property
    def action(self) -> str:
        """Load, Unload or Pull for a worker; otherwise empty."""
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
