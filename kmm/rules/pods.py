"""What a Module's Pods and DaemonSets are, and what has become of them."""

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Literal, NamedTuple, cast

import msgspec
import msgspec.yaml
from msgspec import Struct
from msgspec.structs import replace

from informers.resource import Key, Meta, Value
from kmm import labels
from kmm.api.core import ContainerStatus, DaemonSet, Pod, Terminated, Toleration
from kmm.api.nmc import NMCS, Entry, ModuleConfig
from kmm.api.worker_report import Fault, Finding, WorkerReport
from kmm.rules.names import ROLES, matches
from kmm.rules.text import truncate

Action = Literal["Load", "Unload", "Reboot", "Pull"]

AT_STARTUP = "startup"
"""The value of a health check's label, unless it is part of an upgrade."""

_NOT_YET = ("ContainerCreating", "PodInitializing")
_PAST_THE_PULL = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_COMMAND_NOT_FOUND = 127


def module_of(meta: Meta) -> Key:
    return Key(meta.namespace, meta.labels.get(labels.MODULE_NAME, ""))


def role_of(meta: Meta) -> labels.Role | None:
    """Return the role of a plugin's DaemonSet or Pod. Old device plugins have no role label."""
    role = meta.labels.get(labels.ROLE) or "device-plugin"
    return role if role in ROLES else None


def version_of(meta: Meta) -> str:
    module = module_of(meta)
    return meta.labels.get(labels.version_schedule_pod(*module)) or meta.labels.get(
        labels.version_device_plugin(*module), ""
    )


def selects(selector: dict[str, str], module: Key, version: str, have: dict[str, str]) -> bool:
    """Whether a plugin runs on a node. One without a version keeps off nodes that have one."""
    return matches(selector, have) and bool(
        version or labels.version_schedule_pod(*module) not in have
    )


def runs_on(daemon_set: DaemonSet, have: dict[str, str]) -> bool:
    meta, selector = daemon_set.metadata, daemon_set.spec.template.spec.node_selector
    return selects(selector, module_of(meta), version_of(meta), have)


def is_plugin(pod: Pod) -> bool:
    owner = pod.metadata.controller
    # The finalizer marks a Pod whose DaemonSet was deleted without it.
    marked = labels.NODE_LABELER_FINALIZER in pod.metadata.finalizers
    ours = owner.kind == "DaemonSet" if owner else marked
    return ours and role_of(pod.metadata) is not None


def awaits_deletion(meta: Meta) -> bool:
    """Whether a DELETE would still change something. One that was cut short leaves a Pod marked."""
    return not meta.deleting or not (meta.deletion_grace_period_seconds or meta.finalizers)


def failure_message(pod: Pod) -> str:
    """Quote why a Pod is failing; empty if it is not."""
    for container in pod.containers:
        state, last = container.state, container.last_state.terminated
        if state.terminated and state.terminated.exit_code == 0:
            continue
        if state.waiting and state.waiting.reason not in (*_NOT_YET, "CrashLoopBackOff", ""):
            return truncate(state.waiting.message or state.waiting.reason)
        if (ended := state.terminated or last) and ended.exit_code:
            exited = f"{container.name} exited with {ended.exit_code} {ended.reason}"
            return truncate(ended.message or exited)
    if pod.status.phase == "Failed":
        return truncate(f"{pod.status.reason} {pod.status.message}") or "the Pod failed"
    return ""


def outcome_of(pod: Pod) -> object:
    """Return all that the rules read of one of our Pods."""
    pulls = pod.metadata.labels.get(labels.WORKER_ACTION) == "Pull"
    return (
        replace(pod.metadata, resource_version=""),
        pod.spec,
        pod.ready,
        pod.finished and (pod.status.phase, pod.status.reason),
        failure_message(pod),
        [(c.state.terminated, c.last_state) for c in pod.status.container_statuses if _ran(c)],
        [c.name for c in pod.containers if pulls and _has_image(c)],
        [w for c in pod.containers if (w := c.state.waiting) and w.reason not in _NOT_YET],
    )


def _ran(container: ContainerStatus) -> bool:
    return bool(container.state.terminated or container.last_state.terminated)


def exit_of(pod: Pod, container: str = "worker") -> Terminated | None:
    """Return how the latest finished run of a container ended."""
    for each in pod.containers:
        if each.name == container:
            return each.state.terminated or each.last_state.terminated
    return None


def report_of(pod: Pod) -> WorkerReport:
    ended = exit_of(pod)
    return WorkerReport.decode(ended.message if ended else "")


def examines_node(pod: Pod) -> bool:
    """Whether it is a health check, or reads the kernel's log."""
    have = pod.metadata.labels
    return labels.HEALTH_CHECK in have or have.get(labels.WORKER_ACTION) == "ReadLog"


def is_startup_check(pod: Pod) -> bool:
    return pod.metadata.labels.get(labels.HEALTH_CHECK) == AT_STARTUP


class Worker(Struct, frozen=True):
    pod: Pod
    action: Action
    entry: Entry
    """What it loads or unloads. The boot is unknown for the Go operator's workers."""
    outdated: bool = False
    """The manager would make it differently today, say with another worker image."""

    @property
    def exit(self) -> Terminated | None:
        return exit_of(self.pod)

    @property
    def report(self) -> WorkerReport:
        """What it had to say, if it has succeeded."""
        return report_of(self.pod)

    @property
    def succeeded(self) -> bool:
        return self.pod.status.phase == "Succeeded" or bool(self.exit and not self.exit.exit_code)

    @property
    def over(self) -> bool:
        """It will do nothing more."""
        meta = self.pod.metadata
        removed = meta.deleting and not meta.deletion_grace_period_seconds
        return self.succeeded or self.pod.finished or removed


class Image(NamedTuple):
    """An image for a pull Pod to fetch."""

    container: str
    image: str
    pull_policy: str = ""


WORKER_IMAGE = ""
"""Stands for the worker's image, which only the manager's settings name."""


class PullRequest(Value, frozen=True):
    """The annotation that says what a pull Pod was made for."""

    images: dict[str, str]
    """By container."""
    generation: int = 0
    worker_image: str = ""
    attempt: str = ""
    account: str = ""
    """The plugin's ServiceAccount, if this is a second Pod for the plugin's images."""


class Puller(Struct, frozen=True):
    pod: Pod
    request: PullRequest
    outdated: bool = False
    """The manager has another worker image now."""
    checks: Entry | None = None
    """The kernel module whose image it opens and checks."""

    @property
    def findings(self) -> tuple[Finding, ...] | None:
        """What the check has found, once it has ended. One that has crashed says nothing."""
        opener = exit_of(self.pod, "image-extractor")
        if opener and _lacks_a_shell(opener):
            why = f"the image lacks /bin/sh, mkdir or cp: {opener.message}"
            return (Finding(Fault.IMAGE, why),)
        has_ended = exit_of(self.pod) or self.pod.status.phase == "Succeeded"
        return report_of(self.pod).findings if has_ended else None

    @property
    def over(self) -> bool:
        """Its containers have all ended, though the kubelet may be slow to say so of the Pod."""
        ended = [each.state.terminated for each in self.pod.containers]
        return self.pod.finished or (bool(ended) and all(ended))

    def has_pulled(self, image: str) -> bool:
        if image not in self.request.images.values():
            return False
        pulled = any(map(_has_image, self._containers_of([image])))
        return pulled or self.pod.status.phase == "Succeeded"

    def failure_message(self, images: Collection[str]) -> str:
        """Quote why one of these images cannot be pulled; empty if nothing says so."""
        waits = (c.state.waiting for c in self._containers_of(images) if not _has_image(c))
        failed = (each for each in waits if each and each.reason not in (*_NOT_YET, ""))
        return next((truncate(each.message or each.reason) for each in failed), "")

    def _containers_of(self, images: Collection[str]) -> list[ContainerStatus]:
        return [c for c in self.pod.containers if self.request.images.get(c.name) in images]


def _lacks_a_shell(ended: Terminated) -> bool:
    cannot_start = ended.reason == "StartError" and "/bin/sh" in ended.message
    return cannot_start or ended.exit_code == _COMMAND_NOT_FOUND


def _has_image(container: ContainerStatus) -> bool:
    """An image without a shell cannot start, which proves just as well that it is there."""
    waiting = container.state.waiting
    return bool(container.image_id or (waiting and waiting.reason in _PAST_THE_PULL))


def node_of(pod: Pod) -> str:
    """Return the Pod's node. For a health check that is known before it is scheduled."""
    owner = pod.metadata.controller
    return pod.spec.node_name or (owner.name if owner and owner.kind == NMCS.kind else "")


def made_for_node(pod: Pod) -> bool:
    """Anybody can label a Pod. Only one made for this node's config speaks for its kernel."""
    owner = pod.metadata.controller
    return owner is not None and (owner.kind, owner.name) == (NMCS.kind, node_of(pod))


def as_worker(pod: Pod) -> Worker | None:
    action = pod.metadata.labels.get(labels.WORKER_ACTION)
    if action not in ("Load", "Unload", "Reboot") or not made_for_node(pod):
        return None
    try:
        entry = _entry_of(pod)
    except (KeyError, msgspec.DecodeError):
        return None
    ours = entry.key == module_of(pod.metadata)
    return Worker(pod, cast(Action, action), entry) if ours else None


def as_puller(pod: Pod) -> Puller | None:
    meta = pod.metadata
    if meta.labels.get(labels.WORKER_ACTION) != "Pull" or not made_for_node(pod):
        return None
    try:
        request = msgspec.json.decode(meta.annotations[labels.PULLED_IMAGES], type=PullRequest)
        checks = _entry_of(pod) if labels.WORKER_ENTRY in meta.annotations else None
        return Puller(pod, request, checks=checks)
    except (KeyError, msgspec.DecodeError):
        return None


def sort_out(
    own_pods: Iterable[Pod], is_outdated: Callable[[Worker | Puller], bool]
) -> tuple[Worker | None, dict[str, Puller], tuple[Pod, ...]]:
    """Find a Module's worker and pull Pods on a node, and the Pods that should be neither."""
    worker, pullers, surplus = None, dict[str, Puller](), []
    for pod in own_pods:
        if worker is None and (worker := as_worker(pod)):
            worker = replace(worker, outdated=True) if is_outdated(worker) else worker
        elif (puller := as_puller(pod)) and puller.request.account not in pullers:
            pullers[puller.request.account] = replace(puller, outdated=is_outdated(puller))
        elif not examines_node(pod):
            surplus.append(pod)
    return worker, pullers, tuple(surplus)


@lru_cache(512)
def _decode_entry(text: str) -> Entry:
    return msgspec.json.decode(text, type=Entry)


def _entry_of(pod: Pod) -> Entry:
    notes = pod.metadata.annotations
    if labels.WORKER_ENTRY in notes:
        return _decode_entry(notes[labels.WORKER_ENTRY])
    module = module_of(pod.metadata)
    tolerations = notes.get(labels.WORKER_TOLERATIONS, "")
    return Entry(
        name=module.name,
        namespace=module.namespace,
        service_account_name=pod.spec.service_account_name,
        config=msgspec.yaml.decode(notes[labels.WORKER_CONFIG], type=ModuleConfig),
        image_repo_secret=next(iter(pod.spec.image_pull_secrets), None),
        tolerations=msgspec.yaml.decode(tolerations, type=tuple[Toleration, ...] | None) or (),
        version=notes.get(labels.WORKER_MODULE_VERSION, ""),
    )
