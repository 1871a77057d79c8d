"""What the Pod of a Module's health check says of a node, after an upgrade or a boot."""

from enum import Enum, auto
from typing import NamedTuple

from kmm.api.core import Node, Pod
from kmm.rules import names, pods
from kmm.rules.module.conditions import CHECK_FAILED
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.assignment import Reloading
from kmm.rules.node.model import ModuleOnNode, StartCheck, Step, StopMode
from kmm.rules.node.workers import stop
from kmm.rules.text import truncate


class CheckState(Enum):
    RUNNING = auto()
    PASSED = auto()
    FAILED = auto()


class Check(NamedTuple):
    """A Module without a health check passes."""

    state: CheckState = CheckState.PASSED
    message: str = ""


def pod_name(module: ResolvedModule, node: Node, phase: Reloading) -> str:
    """The name changes whenever an earlier result would prove nothing."""
    name, boot = node.metadata.name, node.status.node_info.boot_id
    identity = (name, module.key, boot, phase.drained_at, module.policy.health_check)
    return names.unique(f"kmm-check-{name}-{module.key.name}", *identity)


def plan_startup_check(
    module: ResolvedModule, node: ModuleOnNode, *, serves: bool
) -> tuple[tuple[Step, ...], Check]:
    """A node keeps the Module's startup taint until it has passed the check in this boot."""
    name, checks = _startup_name(module, node), {p.metadata.name: p for p in node.startup_checks}
    pod = checks.pop(name, None)
    steps = [s for old in checks.values() for s in stop(old, StopMode.DELETE, "the check is over")]
    if not name:
        return tuple(steps), Check()
    if pod is None:
        return (*steps, *[StartCheck(name)] * serves), result_of(None)
    if pod.status.phase == "Failed":
        mode = StopMode.RETRY if was_rejected(pod) else StopMode.RECHECK
        steps += stop(pod, mode, "the node is checked again")
    return tuple(steps), result_of(pod)


def _startup_name(module: ResolvedModule, node: ModuleOnNode) -> str:
    check, assignment = module.policy.health_check, node.assignment
    if not (check and assignment) or assignment.is_committed or assignment.revision.is_empty:
        return ""
    name, boot = node.node.metadata.name, node.node.status.node_info.boot_id
    identity = (name, module.key, boot, assignment.revision, check)
    is_waiting = any(taint.key == module.spec.startup_taint for taint in node.node.spec.taints)
    return names.unique(f"kmm-check-{name}-{module.key.name}", *identity) if is_waiting else ""


def result_of(pod: Pod | None) -> Check:
    if pod is None or pod.metadata.deleting:
        return Check(CheckState.RUNNING, "its health check has yet to start")
    ended = next((c.state.terminated for c in pod.containers if c.state.terminated), None)
    if pod.status.phase == "Succeeded":
        return Check(CheckState.PASSED, truncate(ended.message if ended else ""))
    if ended and ended.exit_code and not was_rejected(pod):
        return Check(CheckState.FAILED, f"{CHECK_FAILED}: {pods.failure_message(pod)}")
    doing = "is running" if pod.spec.node_name else "is not scheduled; can it get its device?"
    return Check(CheckState.RUNNING, f"its health check {pods.failure_message(pod) or doing}")


def was_rejected(pod: Pod) -> bool:
    """Whether the kubelet ended the Pod, such as for want of a device, and not the check itself."""
    return pod.status.phase == "Failed" and bool(pod.status.reason)
