"""The Pods that look for, build and sign an image, as the rules see them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from kmm.api.core import Pod, Terminated
from kmm.api.images import ImageSpec
from kmm.rules import pods
from kmm.rules.images.pulls import Outcome, first_pull, registry_check
from kmm.rules.secrets import WINDOW, hide_secrets
from kmm.rules.text import truncate

SCHEDULING_SECONDS = 60
MAX_LOG = 1500
_KUBELET_LOG_BYTES = 2048
"""The kubelet makes a termination message of no more of a log than this."""
_TOO_SHORT_TO_RECOGNISE = re.compile(rf"^(?:\s*+\S){{,{WINDOW}}}")
"""What that cut may leave of a secret."""
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COMPILER_ERROR = re.compile(r"[\w.+-]{1,60}:\d+:\d+: (?:fatal )?error: .*|ERROR: modpost: .*")
_ERROR_LENGTH = 200


class Stage(StrEnum):
    PULL = "pull"
    """A node pulls the image, with its own credentials and mirrors."""
    CHECK = "check"
    """The builder asks the registry itself, past any mirror."""
    BUILD = "build"
    SIGN = "sign"

    @property
    def makes_image(self) -> bool:
        return self in (Stage.BUILD, Stage.SIGN)


def making_stages(image: ImageSpec, *, push: bool) -> tuple[Stage, ...]:
    """Return how the image is made. A build that is not pushed leaves nothing to sign."""
    if image.build:
        return (Stage.BUILD, Stage.SIGN) if image.sign and push else (Stage.BUILD,)
    return (Stage.SIGN,) if image.sign else ()


@dataclass(frozen=True, slots=True)
class Job:
    """The Pod of one stage."""

    stage: Stage
    pod: Pod
    node_down: bool = False
    """Its node is down or has been deleted, so no kubelet will report on it."""
    redact: Callable[[str], str] = field(default=hide_secrets, repr=False)
    """Takes the secrets that the Pod was given out of what it has printed."""

    @property
    def succeeded(self) -> bool:
        return self.pod.status.phase == "Succeeded"

    @property
    def ended(self) -> bool:
        return self.pod.finished or self.node_down or self.pod.status.phase == "Unknown"

    @property
    def answer(self) -> Outcome:
        """What a pull or a check has found out about the image."""
        if self.stage is Stage.CHECK:
            return registry_check(self.pod)
        return first_pull(self.pod).outcome

    @property
    def _terminated(self) -> Terminated | None:
        return next((c.state.terminated for c in self.pod.containers if c.state.terminated), None)

    @property
    def log(self) -> str:
        """The end of its log. It may hold secrets, so only `failure` may be quoted."""
        return _TERMINAL_CODES.sub("", self._terminated.message) if self._terminated else ""

    def age(self, now: datetime) -> float:
        """Return the seconds since it ended, or else since it was created."""
        end = self._terminated
        since = (end and end.finished_at) or self.pod.metadata.creation_timestamp
        return (now - datetime.fromisoformat(since)).total_seconds() if since else 0

    def failure(self, now: datetime) -> str:
        """Say why it has failed or cannot run, or return "" if nothing is wrong."""
        pod, end = self.pod, self._terminated
        if self.succeeded:
            return ""
        if end and end.exit_code and end.reason == "OOMKilled":
            remedy = "; raise build.resources" if self.stage is Stage.BUILD else ""
            return f"it ran out of memory (OOMKilled){remedy}"
        if end and end.exit_code and end.message:
            quote = self.redact(self.log)
            if len(end.message.encode()) >= _KUBELET_LOG_BYTES:
                quote = _TOO_SHORT_TO_RECOGNISE.sub("", quote)
            return (
                _ending_in_its_error(quote.strip())[-MAX_LOG:] or f"it exited with {end.exit_code}"
            )
        if end and end.exit_code:
            return f"it exited with {end.exit_code} {end.reason} {pod.status.message}".strip()
        if message := first_pull(pod).cause or pods.failure_message(pod):
            return truncate(hide_secrets(message))
        if self.ended:
            return f"its node {pod.spec.node_name} is down"
        if not pod.spec.node_name and self.age(now) >= SCHEDULING_SECONDS:
            return "no node takes its Pod; check the selector, the tolerations and the free room"
        return ""


def _ending_in_its_error(log: str) -> str:
    """A condition has room only for the end of a log, where make says nothing of the cause."""
    error = _COMPILER_ERROR.search(log)
    if error is None or error.end() == len(log):
        return log
    return f"{log}\nThe compiler said: {error[0][:_ERROR_LENGTH]}"
