"""What the log and the Events say of the writes on a node. Pure."""

from collections.abc import Iterator, Sequence
from typing import Literal

from informers.resource import Key
from informers.writes import Action, Event
from kmm import labels
from kmm.api.core import NODES, PODS, Node, Pod
from kmm.api.module import MODULES
from kmm.rules import taints
from kmm.rules.module.revisions import same_driver
from kmm.rules.node.assignment import Assignment, Draining, NodeUpgrade, NoVerdict, assignment_of
from kmm.rules.node.model import NodePlan
from kmm.rules.pods import Worker
from kmm.rules.rollout.admission import is_large
from kmm.rules.rollout.node_upgrade import UpgradeStep
from kmm.rules.rollout.snapshot import NodeSnapshot


def action(
    name: str,
    reason: str,
    snapshot: NodeSnapshot,
    key: Key,
    events: Sequence[Event] = (),
    **fields: str,
) -> Action:
    """Unless another is given, the image is that of the kernel module or else of the plugin."""
    plan, spec = snapshot.plan(key), snapshot.resolve(key).spec
    entry, plugin = plan.wanted or plan.loaded, spec.dra or spec.device_plugin
    image = entry.config.container_image if entry else plugin.container.image if plugin else ""
    about = {"module": str(key), "node": snapshot.node.metadata.name, "image": image}
    return Action(name, str(reason), about | fields, events)


def recorded_worker(snapshot: NodeSnapshot, key: Key, plan: NodePlan) -> Worker | None:
    """Return the worker whose success the plan is about to record."""
    old, new = snapshot.recorded.get(key), plan.recorded
    if old is new or (old and new and old.boot_id == new.boot_id and same_driver(old, new)):
        return None
    worker = snapshot.view(key).worker
    succeeded = worker and worker.succeeded and worker.action == ("Load" if new else "Unload")
    return worker if succeeded else None


def of_result(snapshot: NodeSnapshot, key: Key, plan: NodePlan) -> Iterator[Action]:
    if worker := recorded_worker(snapshot, key, plan):
        done, report = f"{worker.action}ed", worker.report
        image = (report.earlier or worker.entry).config.container_image
        why = "its worker found an earlier load" if report.earlier else "its worker has succeeded"
        events = [_worker_event(snapshot, key, f"Module{done}", image)]
        if report.warning:
            message = f"{key}: {report.warning}"
            events.append(Event(NODES, snapshot.node, "Warning", "WorkerWarning", message))
        yield action(done.lower(), why, snapshot, key, events, image=image)


def _worker_event(snapshot: NodeSnapshot, key: Key, reason: str, image: str) -> Event:
    """A large rollout's unloads are summed up on the Module. Each Node's ModuleLoaded follows."""
    module, upgrade = snapshot.resolve(key), snapshot.view(key).upgrade
    as_planned = snapshot.view(key).reloading and not _goes_back(upgrade)
    if reason == "ModuleUnloaded" and as_planned and module.module and is_large(module.rollout):
        message = f"{snapshot.node.metadata.name}: {image}"
        return Event(MODULES, module.module, "Normal", reason, message, routine=True)
    return Event(NODES, snapshot.node, "Normal", reason, f"{key}: {image}")


def of_labels(snapshot: NodeSnapshot, key: Key, plan: NodePlan) -> Iterator[Action]:
    if not plan.labels:
        return
    name = "label"
    if (ready := labels.ready(*key)) in plan.labels:
        name = "withdraw ready" if plan.labels[ready] is None else "mark ready"
    changes = ", ".join(f"{k}-" if v is None else f"{k}={v}" for k, v in plan.labels.items())
    yield action(name, str(plan.reason), snapshot, key, labels=changes)


def eviction(snapshot: NodeSnapshot, key: Key, pod: Pod) -> Action:
    message = f"the Module {key} is upgrading the driver on {snapshot.node.metadata.name}"
    event = Event(PODS, pod, "Normal", "Evicted", message)
    why = "it is in the way of the node's upgrade"
    return action("evict", why, snapshot, key, [event], pod=str(pod.metadata.key))


def of_upgrade(
    snapshot: NodeSnapshot, key: Key, step: UpgradeStep, before: Node
) -> Iterator[Action]:
    """Describe a change of the node's upgrade and taint."""
    old, new = step.before.upgrade, step.progress.assignment.upgrade
    was_tainted, is_tainted = (taints.upgraded_by(n) == key for n in (before, snapshot.node))
    events: Sequence[Event]
    if step.kernel_warning:
        events = _events(snapshot, key, "KernelWarning", step.kernel_warning, "Warning")
        yield action("note kernel warning", step.kernel_warning, snapshot, key, events)
    if step.progress.verdict and not was_tainted:
        events = _events(snapshot, key, "CheckFailed", step.progress.waiting_for, "Warning")
        yield action("refuse image", step.progress.waiting_for, snapshot, key, events)
    if is_tainted and not was_tainted:
        message = "the images are pulled; draining"
        events = () if _goes_back(new) else _events(snapshot, key, "UpgradeStarted", message)
        if new and new.repair:
            events = _events(snapshot, key, "RepairStarted", new.repair)
        yield action("taint", "the rollout has admitted the node", snapshot, key, events)
    if new and _goes_back(new) and (old is None or old.purpose is not new.purpose):
        why = step.progress.waiting_for or "its revision has failed, or was aborted"
        events = _events(snapshot, key, "RollingBack", why, "Warning")
        image = {"image": new.goal.config.container_image} if new.goal.config else {}
        yield action("roll back", why, snapshot, key, events, **image)
    if was_tainted and not is_tainted:
        why, events = _outcome(snapshot, key, step)
        yield action("untaint", why, snapshot, key, events)


def of_health(snapshot: NodeSnapshot, key: Key, before: Node, after: Node) -> Iterator[Action]:
    old, new = ((assignment_of(node, key) or Assignment()).unhealthy for node in (before, after))
    fault = snapshot.plan(key).fault
    if new and not old:
        events = _events(snapshot, key, "NodeUnhealthy", fault, "Warning")
        yield action("mark unhealthy", fault, snapshot, key, events)
    if new and new.quarantined and not (old and old.quarantined):
        why = f"no repair is left, and {fault or 'it is unhealthy'}"
        events = _events(snapshot, key, "NodeQuarantined", why, "Warning")
        yield action("quarantine", why, snapshot, key, events)
    if old and not new and snapshot.plan(key).healthy:
        events = _events(snapshot, key, "NodeRecovered", "it is healthy again")
        yield action("mark healthy", "it has stayed healthy", snapshot, key, events)


def _goes_back(upgrade: NodeUpgrade | None) -> bool:
    return upgrade is not None and upgrade.purpose.goes_back


def _outcome(snapshot: NodeSnapshot, key: Key, step: UpgradeStep) -> tuple[str, Sequence[Event]]:
    old, verdict, why = step.before.upgrade, step.progress.verdict, step.progress.waiting_for
    if old is None or verdict is None:
        return "its upgrade is called off", ()
    if old.repair and not isinstance(old.phase, Draining):
        message = f"{old.repair}: {why or 'healthy'}"
        if why:
            return message, _events(snapshot, key, "RepairFailed", message, "Warning")
        return message, _events(snapshot, key, "Repaired", message)
    if why:
        reason = "DrainTimedOut" if isinstance(old.phase, Draining) else "RollbackFailed"
        return why, _events(snapshot, key, reason, why, "Warning")
    if _goes_back(old):
        return "it is rolled back, and healthy", _events(snapshot, key, "RolledBack", "healthy")
    healthy = f"healthy: {step.check.message}".removesuffix(": ")
    message = verdict.message if isinstance(verdict, NoVerdict) else healthy
    return f"it is upgraded, and {message}", _events(snapshot, key, "Upgraded", message)


def _events(
    snapshot: NodeSnapshot,
    key: Key,
    reason: str,
    message: str,
    type: Literal["Normal", "Warning"] = "Normal",
) -> list[Event]:
    """Of the routine events a Node gets only the canary's. The others have ModuleLoaded."""
    module, node = snapshot.resolve(key), snapshot.node
    routine = reason in ("UpgradeStarted", "Upgraded")
    events = []
    if module.module:
        text = f"{node.metadata.name}: {message}"
        events.append(Event(MODULES, module.module, type, reason, text, routine))
    if not (routine and module.rollout and module.rollout.canary_passed):
        events.append(Event(NODES, node, type, reason, f"{key}: {message}"))
    return events
