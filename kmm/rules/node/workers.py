"""Which worker Pod to start or stop next, or what that has to wait for."""

from typing import NamedTuple

from msgspec.structs import replace

from kmm import labels
from kmm.api.core import Pod, Taint
from kmm.api.images import ImageSpec
from kmm.api.loader import Modprobe
from kmm.api.nmc import Entry, ModuleConfig
from kmm.rules import pods, taints
from kmm.rules.images import tags
from kmm.rules.images.pipeline import is_settled
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import loads_alike, same_driver
from kmm.rules.node import kernel_state
from kmm.rules.node.model import (
    ModuleOnNode,
    Selection,
    StartWorker,
    Step,
    StopMode,
    StopPod,
    name_users,
)
from kmm.rules.node.node_labels import awaited_users
from kmm.rules.node.transition import Cause, Load, Reboot, Transition, Unload
from kmm.rules.pods import Action, Worker
from kmm.rules.states import PLUGIN_STOPPING, Reason, State, node_down, node_pressure
from kmm.rules.text import join_first

WORKING: dict[Action, State] = {
    "Load": State.LOADING,
    "Unload": State.UNLOADING,
    "Reboot": State.REBOOTING,
}
FAILING: dict[Action, State] = {
    "Load": State.LOAD_FAILED,
    "Unload": State.UNLOAD_FAILED,
    "Reboot": State.REBOOT_FAILED,
    "Pull": State.PULL_FAILED,
}


class PodPlan(NamedTuple):
    steps: tuple[Step, ...] = ()
    reason: Reason | None = None
    """What the node is doing or waiting for, unless there is nothing to do."""
    needs_live_read: bool = False


def plan_worker(
    module: ResolvedModule,
    node: ModuleOnNode,
    transition: Transition,
    selection: Selection,
    *,
    plugin_may_run: bool,
) -> PodPlan:
    """`plugin_may_run`: the node still has the labels with which a DaemonSet starts the plugin."""
    job = _job(module, node, transition, selection)
    if node.surplus:
        why = "it is a duplicate, or its annotations were changed"
        steps = tuple(step for pod in node.surplus for step in stop(pod, StopMode.DELETE, why))
        return PodPlan(steps, Reason(State.CANCELLING, f"a worker is deleted, since {why}"))
    if node.worker:
        return _supervise(module, node, node.worker, job)
    if job is None:
        return PodPlan()
    # Removing an in-tree module is an unload too. After a reboot nothing can be using it, and a
    # loader that only rebuilds a lost record finds it gone.
    replaces_in_tree = bool(job.entry.config.in_tree) and not (
        kernel_state.rebooted(node) or kernel_state.lacks_record(node, module.key)
    )
    disturbs = job.action != "Load" or replaces_in_tree
    wait = (
        _before_load(module, node, job.entry, selection.blocking) if job.action == "Load" else None
    )
    if disturbs and not wait:
        wait = _wait_for_users(module, node, job.action, plugin_may_run=plugin_may_run)
    if wait := wait or node_down(node.node):
        return PodPlan((), wait, needs_live_read=wait.state is State.WAITING_FOR_HOLDERS)
    return PodPlan((job,), _working(job.action, job.entry), needs_live_read=disturbs)


def stop(pod: Pod, mode: StopMode, why: str, *, finished: bool = False) -> tuple[StopPod, ...]:
    """Return the step that stops a Pod, or none if only the kubelet has something left to do."""
    releases = mode is not StopMode.CANCEL and labels.WORKER_FINALIZER in pod.metadata.finalizers
    needed = releases or pods.awaits_deletion(pod.metadata)
    return (StopPod(pod, mode, why, finished),) if needed else ()


def obstacle(
    module: ResolvedModule, node: ModuleOnNode, entry: Entry | None, blocking: list[Taint]
) -> Reason | None:
    """Say why no Pod that needs the entry's image could run on the node now."""
    if unavailable := node_down(node.node) or node_pressure(node.node):
        return unavailable
    if blocking:
        return Reason(State.TAINTED, taints.describe(blocking[0]))
    return unbuilt_entry(module, node, entry)


def unbuilt_entry(module: ResolvedModule, node: ModuleOnNode, entry: Entry | None) -> Reason | None:
    image = module.image_of(entry, node.node) if entry else None
    return unbuilt(module, image) if image else None


def unbuilt(module: ResolvedModule, image: ImageSpec) -> Reason | None:
    """Wait for an image that the cluster has to make. A prebuilt one is simply tried."""
    if not (image.build or image.sign):
        return None
    state = next((each for each in module.images if each.image == image.image), None)
    if state and (conflict := tags.conflict(image, state)):
        return Reason(State.IMAGE_FAILED, f"{image.image}: {conflict}")
    if state and is_settled(image, state):
        return None
    if state and state.message:
        return Reason(State.IMAGE_FAILED, f"{image.image}: {state.message}")
    presence = (state and state.status) or "is being looked for"
    return Reason(State.WAITING_FOR_IMAGE, f"{image.image} {presence}")


def _job(
    module: ResolvedModule, node: ModuleOnNode, transition: Transition, selection: Selection
) -> StartWorker | None:
    match transition:
        case Load(entry) if node.inherits_from:
            why = f"it takes over what the Module {node.inherits_from} has loaded"
            return StartWorker("Load", replace(entry, takes_over=str(node.inherits_from)), why)
        case Load(entry):
            why = "the node has rebooted" if kernel_state.rebooted(node) else "the node needs it"
            return StartWorker("Load", entry, why)
        case Unload(entry, cause):
            upgrading = cause is not Cause.NOT_WANTED or (
                selection.selected and _awaits_new_version(module, entry)
            )
            unloader = replace(_unloader_entry(module, entry), upgrading=upgrading)
            return StartWorker("Unload", unloader, cause)
        case Reboot(entry):
            why = "only a reboot takes the old kernel module out"
            if node.upgrade and node.upgrade.repair:
                why = "the node is unhealthy, and a reboot may repair it"
            entry = _unloader_entry(module, entry) if entry else _without_loader(module, node)
            return StartWorker("Reboot", entry, why)
    return None


def _without_loader(module: ResolvedModule, node: ModuleOnNode) -> Entry:
    """Return what a worker needs to know that has no kernel module to see to."""
    config = ModuleConfig(node.node.kernel, "", False, Modprobe())
    return Entry(module.key.name, module.key.namespace, module.spec.service_account, config)


def _awaits_new_version(module: ResolvedModule, loaded: Entry) -> bool:
    """An upgrade by the version label may begin with the label's removal."""
    return module.follows_version_label and module.spec.version != loaded.version


def _supervise(
    module: ResolvedModule, node: ModuleOnNode, worker: Worker, job: StartWorker | None
) -> PodPlan:
    """Let an existing worker run if it does the job, and get it out of the way otherwise."""
    pod = worker.pod
    in_this_boot = kernel_state.is_current(worker, node.node)
    needed = job is not None and _does_the_job(module, node, worker, job)
    if in_this_boot and needed and worker.action == "Reboot" and worker.succeeded:
        return PodPlan((), _working("Reboot", worker.entry))  # The Pod is the proof that we asked.
    if (
        not in_this_boot
        or worker.succeeded
        or (worker.over and (pod.metadata.deleting or not needed))
    ):
        why = "its result is recorded" if in_this_boot and worker.succeeded else "it is not needed"
        steps = stop(pod, StopMode.DELETE, why, finished=worker.succeeded)
        return PodPlan(steps, _working(job.action, job.entry) if job else None)
    if needed and not pod.metadata.deleting:
        steps = stop(pod, StopMode.RETRY, "it failed for good") if worker.over else ()
        if message := pods.failure_message(pod):
            return PodPlan(steps, Reason(FAILING[worker.action], message))
        return PodPlan(steps, node_down(node.node) or _working(worker.action, worker.entry))
    if job and job.action == "Reboot" != worker.action and pod.metadata.deleting:
        abandon = StopPod(pod, StopMode.ABANDON, "it does not stop, and the reboot will end it")
        return PodPlan((abandon,), _working("Reboot", job.entry))
    steps = stop(pod, StopMode.CANCEL, "it no longer does what the node needs")
    cancelling = Reason(State.CANCELLING, f"its {worker.action.lower()}er is stopping")
    return PodPlan(steps, node_down(node.node) or cancelling)


def _does_the_job(
    module: ResolvedModule, node: ModuleOnNode, worker: Worker, job: StartWorker
) -> bool:
    if job.action != worker.action or not same_driver(job.entry, worker.entry):
        return False
    if job.action == "Load":
        dependency_unloaded = any(not each.loaded for each in node.missing)
        if dependency_unloaded or unbuilt_entry(module, node, job.entry):
            return False
    # A failing worker is replaced as soon as it would be made differently.
    made_differently = worker.outdated or replace(worker.entry, boot_id="") != job.entry
    return not (made_differently and pods.failure_message(worker.pod))


def _working(action: Action, entry: Entry) -> Reason:
    return Reason(WORKING[action], entry.config.container_image)


def _unloader_entry(module: ResolvedModule, loaded: Entry) -> Entry:
    config, loader = loaded.config, module.spec.module_loader
    if loader and not module.problems:
        # An unloader that fails for its arguments is mended by correcting the Module.
        modprobe = loader.container.modprobe
        if loads_alike(modprobe, config.modprobe):
            config = replace(config, modprobe=modprobe)
    kept = replace(loaded.without_status(), firmware_folder=loaded.firmware_folder)
    return replace(kept, config=config, unload_from=loaded.unload_from)


def _before_load(
    module: ResolvedModule, node: ModuleOnNode, entry: Entry, blocking: list[Taint]
) -> Reason | None:
    missing = list(node.missing)
    # A node that reboots while it is cordoned gets back what it had, though no label says so.
    if blocking and kernel_state.rebooted(node):
        blocking = [taint for taint in blocking if taint.effect == "NoExecute"]
        missing = [each for each in missing if not (each.loaded and each.label.endswith(".ready"))]
    if missing:
        return Reason(State.WAITING_FOR_DEPENDENCY, join_first(each.module for each in missing))
    return obstacle(module, node, entry, blocking)


def _wait_for_users(
    module: ResolvedModule, node: ModuleOnNode, action: Action, *, plugin_may_run: bool
) -> Reason | None:
    """Name whoever still depends on what is in the kernel."""
    if node.plugins or plugin_may_run:
        return node_down(node.node) or PLUGIN_STOPPING
    if running := [each for each in awaited_users(module, node) if each.running]:
        return Reason(State.WAITING_FOR_HOLDERS, name_users(running))
    if action == "Unload" and node.dependents:
        return Reason(State.WAITING_FOR_DEPENDENTS, join_first(node.dependents))
    return None
