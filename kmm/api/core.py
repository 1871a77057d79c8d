"""Kubernetes' own kinds, cut down to what the operator reads."""

from typing import Any

from msgspec import field
from msgspec.structs import force_setattr, replace

from informers.resource import Meta, Partial, Resource, Value
from kmm.api.sharing import first_seen, with_shared_texts
from kmm.labels import WORKER_ACTION


class Reference(Value, frozen=True):
    name: str = ""
    """The object's name, in the Module's namespace."""


class Toleration(Value, frozen=True):
    key: str = ""
    """The taint's key. Empty, with the operator Exists, stands for every key."""
    operator: str = ""
    """Equal (the default) compares the taint's value; Exists takes any."""
    value: str = ""
    """The value that Equal compares."""
    effect: str = ""
    """NoSchedule, PreferNoSchedule or NoExecute. Empty stands for all three."""
    toleration_seconds: int | None = None
    """How long a Pod stays once a NoExecute taint has appeared. Unset means for ever."""


class Taint(Value, frozen=True):
    key: str
    effect: str
    value: str = ""
    time_added: str | None = None


class Readiness(Value, frozen=True):
    """A condition of a Node or a Pod."""

    type: str
    status: str
    last_transition_time: str | None = None


class NodeSpec(Value, frozen=True):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False


class NodeInfo(Value, frozen=True):
    kernel_version: str = ""
    boot_id: str = field(default="", name="bootID")


class NodeStatus(Value, frozen=True):
    node_info: NodeInfo = NodeInfo()
    conditions: tuple[Readiness, ...] = ()
    allocatable: dict[str, str] = {}


class Node(Value, frozen=True):
    metadata: Meta
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = field(default_factory=NodeStatus)

    @property
    def kernel(self) -> str:
        return self.status.node_info.kernel_version.removesuffix("+")

    @property
    def listed_resources(self) -> list[str]:
        """Its extended resources, also those of which it offers none."""
        return sorted(name for name in self.status.allocatable if "/" in name)

    @property
    def extended_resources(self) -> tuple[str, ...]:
        """Those of which it offers any."""
        return tuple(name for name in self.listed_resources if self.status.allocatable[name] != "0")

    @property
    def up_since(self) -> str | None:
        """When the node last became ready; None while it is known to be down."""
        for condition in self.status.conditions:
            if condition.type == "Ready":
                return condition.last_transition_time or "" if condition.status == "True" else None
        return ""


class Waiting(Value, frozen=True):
    reason: str = ""
    message: str = ""


class Terminated(Value, frozen=True):
    exit_code: int = 0
    reason: str = ""
    message: str = ""
    finished_at: str | None = None


class Running(Value, frozen=True):
    pass


class ContainerState(Value, frozen=True):
    waiting: Waiting | None = None
    running: Running | None = None
    terminated: Terminated | None = None


class ContainerStatus(Value, frozen=True):
    name: str
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()
    image_id: str = field(default="", name="imageID")


class PodClaim(Value, frozen=True):
    resource_claim_name: str | None = None


class PodSpec(Value, frozen=True):
    node_name: str = ""
    service_account_name: str = ""
    image_pull_secrets: tuple[Reference, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()


class PodStatus(Value, frozen=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: tuple[Readiness, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()
    extended_resource_claim_status: PodClaim | None = None


class Pod(Value, frozen=True):
    metadata: Meta
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    def __post_init__(self) -> None:
        # When many Modules load at once, the cache holds a worker for each on every node.
        if WORKER_ACTION in self.metadata.labels:
            meta = replace(
                self.metadata,
                labels=with_shared_texts(self.metadata.labels),
                annotations=with_shared_texts(self.metadata.annotations),
                owner_references=first_seen(self.metadata.owner_references),
            )
            force_setattr(self, "metadata", meta)
            status = replace(
                self.status,
                conditions=first_seen(self.status.conditions),
                init_container_statuses=first_seen(self.status.init_container_statuses),
                container_statuses=first_seen(self.status.container_statuses),
            )
            force_setattr(self, "status", status)

    @property
    def containers(self) -> tuple[ContainerStatus, ...]:
        return self.status.init_container_statuses + self.status.container_statuses

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def ready(self) -> bool:
        return not self.metadata.deleting and any(
            c.type == "Ready" and c.status == "True" for c in self.status.conditions
        )

    @property
    def claims(self) -> set[str]:
        """The names of the ResourceClaims that it uses."""
        status = self.status
        named = (*self.spec.resource_claims, *status.resource_claim_statuses)
        claims = (*named, status.extended_resource_claim_status)
        return {c.resource_claim_name for c in claims if c and c.resource_claim_name}


class LabelSelector(Value, frozen=True):
    match_labels: dict[str, str] = {}


class TemplateSpec(Value, frozen=True):
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()


class Template(Value, frozen=True):
    metadata: Meta
    spec: TemplateSpec


class DaemonSetSpec(Value, frozen=True):
    selector: LabelSelector
    template: Template


class DaemonSetStatus(Value, frozen=True):
    observed_generation: int = 0
    desired_number_scheduled: int = 0
    updated_number_scheduled: int = 0
    number_available: int = 0


class DaemonSet(Value, frozen=True):
    metadata: Meta
    spec: DaemonSetSpec
    status: DaemonSetStatus = DaemonSetStatus()


class Secret(Value, frozen=True):
    metadata: Meta
    data: dict[str, bytes] = {}
    type: str = ""


class ServiceAccount(Value, frozen=True):
    metadata: Meta


class ConfigMap(Value, frozen=True):
    metadata: Meta
    data: dict[str, str] = {}


Json = dict[str, Any]
"""A Kubernetes value that we pass on whole."""

NODES = Resource("", ("v1",), "Node", "nodes", Node)
PODS = Resource("", ("v1",), "Pod", "pods", Pod)
NAMESPACES = Resource("", ("v1",), "Namespace", "namespaces", Partial)
CONFIG_MAPS = Resource("", ("v1",), "ConfigMap", "configmaps", ConfigMap)
SERVICE_ACCOUNTS = Resource("", ("v1",), "ServiceAccount", "serviceaccounts", ServiceAccount)
SECRETS = Resource("", ("v1",), "Secret", "secrets", Secret)
DAEMON_SETS = Resource("apps", ("v1",), "DaemonSet", "daemonsets", DaemonSet)
