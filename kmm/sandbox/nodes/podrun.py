"""The containers of one Pod, and the status that a kubelet would report for them."""

import datetime
import hashlib
import re
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from kmm.sandbox.nodes.objects import Container, Pod

Json = dict[str, Any]
RUNNING: Literal["running"] = "running"


@dataclass(frozen=True)
class Exit:
    code: int = 0
    message: str = ""
    reason: str = ""


Outcome = Exit | Literal["running"]
SIGTERM = Exit(143)
_NEVER_STARTED = Exit(
    137,
    "The container could not be located when the pod was terminated",
    "ContainerStatusUnknown",
)


def timestamp() -> str:
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def image_id(image: str, build: str = "") -> str:
    """Return the repository and the digest, as a container's status has them."""
    name, _, pinned = image.partition("@")
    return f"{re.sub(r':[^:/]+$', '', name)}@{pinned or f'sha256:{digest(image + build)}'}"


class ContainerRun:
    def __init__(self, spec: Container, waiting_reason: str) -> None:
        self.spec = spec
        self.pulled = False
        self.image_id = image_id(spec.image)
        self.stalled = False
        self.pulling_since: float | None = None
        self.last_exit: Exit | None = None
        self.state: Json = {"waiting": {"reason": waiting_reason}}
        self._last_state: Json = {}
        self._starts = 0
        self._restart_at = 0.0

    @property
    def running(self) -> bool:
        return "running" in self.state

    @property
    def terminated(self) -> bool:
        return "terminated" in self.state

    @property
    def succeeded(self) -> bool:
        return self.terminated and self.state["terminated"]["exitCode"] == 0

    def wait(self, reason: str, message: str) -> None:
        self._enter({"waiting": {"reason": reason, "message": message}})

    def fail_pull(self, error: str) -> None:
        if self.state.get("waiting", {}).get("reason") in {"ErrImagePull", "ImagePullBackOff"}:
            message = f'Back-off pulling image "{self.spec.image}": ErrImagePull: {error}'
            self.wait("ImagePullBackOff", message)
        else:
            self.wait("ErrImagePull", error)

    def run(self, outcome: Outcome) -> None:
        """Take the outcome of a start, or of another look at a running container.

        Only a repeat of the last failure backs off, so that nobody waits for a cured one.
        """
        if not self.running:
            if outcome == self.last_exit and time.monotonic() < self._restart_at:
                message = f"back-off restarting failed container={self.spec.name}"
                self.wait("CrashLoopBackOff", message)
                return
            self._restart_at = time.monotonic() + min(10 << min(self._starts, 5), 300)
            self._starts += 1
            self._enter({"running": {"startedAt": timestamp()}})
        if isinstance(outcome, Exit):
            self.end(outcome)

    def end(self, exit: Exit) -> None:
        terminated = {
            "exitCode": exit.code,
            "reason": exit.reason or ("Error" if exit.code else "Completed"),
            "message": exit.message[-4096:],
            "startedAt": self.state.get("running", {}).get("startedAt"),
            "finishedAt": timestamp(),
        }
        self.last_exit = exit
        self._enter({"terminated": terminated})

    def forget_last_state(self) -> None:
        """As when the kubelet has removed the container's predecessor."""
        self._last_state = {}

    def give_up(self, start_was_due: bool) -> None:
        """Settle a waiting container of a Pod that will start nothing more."""
        if "waiting" not in self.state:
            return
        if self._last_state:
            self.state = self._last_state
        elif start_was_due:
            self.end(_NEVER_STARTED)

    def status(self, pod_uid: str, ready: bool) -> Json:
        spec = self.spec
        status = {
            "name": spec.name,
            "image": spec.image,
            "imageID": "",
            "ready": ready,
            "started": self.running,
            "restartCount": max(self._starts - 1, 0),
            "state": self.state,
            "lastState": self._last_state,
        }
        # A kubelet learns both from the container, so a pull alone does not show.
        if self._starts:
            status["imageID"] = self.image_id
            status["containerID"] = f"sandbox://{digest(f'{pod_uid}{spec.name}{self._starts}')}"
        return status

    def _enter(self, state: Json) -> None:
        if self.terminated:
            self._last_state = self.state
        self.state = state


@dataclass
class PodRun:
    pod: Pod
    admitted: bool = False
    rejection: tuple[str, str] | None = None
    healthy: bool = True
    # The DRA drivers that have prepared its claims, and in which boot.
    prepared_by: frozenset[str] = frozenset()
    prepared_in_boot: str = ""
    # What a plugin Pod serves: a DRA driver, or extended resources.
    driver: str = ""
    resources: tuple[str, ...] = ()
    stopping_since: float | None = None
    stopped: bool = False
    reported: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        spec = self.pod.spec
        reason = "PodInitializing" if spec.init_containers else "ContainerCreating"
        self.init = [ContainerRun(container, reason) for container in spec.init_containers]
        self.main = [ContainerRun(container, reason) for container in spec.containers]
        self._start_time = timestamp()

    @property
    def containers(self) -> list[ContainerRun]:
        return self.init + self.main

    @property
    def running(self) -> bool:
        return any(container.running for container in self.main)

    @property
    def initialized(self) -> bool:
        return all(container.succeeded for container in self.init)

    @property
    def ready(self) -> bool:
        return self.healthy and all(container.running for container in self.main)

    @property
    def finished(self) -> bool:
        """Whether no container will run again."""
        if self.stopped or self.rejection:
            return True
        if any(self.is_over(container) and not container.succeeded for container in self.init):
            return True
        return all(self.is_over(container) for container in self.main)

    def is_over(self, container: ContainerRun) -> bool:
        policy = self.pod.spec.restart_policy
        if container.succeeded:
            return policy != "Always" or container in self.init
        return container.terminated and policy == "Never"

    def reject(self, reason: str, message: str) -> None:
        self.rejection = reason, f"Pod was rejected: {message}"
        self.stop(SIGTERM)

    def stop(self, exit: Exit) -> None:
        initialized = self.initialized
        for container in self.containers:
            if container.running:
                container.end(exit)
            container.give_up(start_was_due=initialized)
        self.stopped = True

    def phase(self) -> str:
        # The phase turns terminal only when the claims have been unprepared.
        if self.finished and not self.prepared_by:
            return "Succeeded" if all(c.succeeded for c in self.main) else "Failed"
        started = all(c.running or c.last_exit for c in self.main)
        return "Running" if started else "Pending"

    def status(self) -> Json:
        status: Json = {"phase": self.phase(), "startTime": self._start_time}
        if self.rejection:
            status |= {"reason": self.rejection[0], "message": self.rejection[1]}
            if "conditions" not in self.reported:
                return status
        uid = self.pod.metadata.uid
        return status | {
            "conditions": [
                self._condition("Initialized", self.initialized),
                self._condition("ContainersReady", self.ready),
                self._condition("Ready", self.ready),
            ],
            "initContainerStatuses": [c.status(uid, c.succeeded) for c in self.init],
            "containerStatuses": [c.status(uid, c.running and self.healthy) for c in self.main],
        }

    def _condition(self, kind: str, holds: bool) -> Json:
        for reported in self.reported.get("conditions", ()):
            if (reported["type"], reported["status"]) == (kind, str(holds)):
                return dict(reported)
        return {"type": kind, "status": str(holds), "lastTransitionTime": timestamp()}
