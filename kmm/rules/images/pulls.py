"""What a Pod's status says about an image: it exists, it is absent, or nobody could tell."""

import re
from enum import Enum, auto
from typing import NamedTuple

from kmm.api.core import Pod, Waiting

# The words of containerd, CRI-O, Docker and kaniko. A refusal is never taken for absence, though
# some registries refuse for a repository that they lack: a build might replace a good image.
_ABSENT = re.compile(
    r": not found\b|(manifest|name)[ _]unknown|manifest for \S+ not found"
    r"|(artifact|repository) \S+ not found"  # Harbor
    r"|tag \S+ was deleted or has expired"  # Quay
    r"|/manifests/\S+ unexpected status code 404",
    re.I,
)
_MIRRORS = re.compile(r"\(Mirrors also failed: \[.*?\]\): ", re.S)
_OTHER_PLATFORM = "no match for platform"
_BACKING_OFF = re.compile(r'^Back-off pulling image "[^"]*"(: ErrImagePull: )?')
_PULL_FAILED = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "RegistryUnavailable")
_PAST_THE_PULL = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


class Outcome(Enum):
    PENDING = auto()
    PULLED = auto()
    ABSENT = auto()
    UNANSWERED = auto()
    BACKING_OFF = auto()
    """The pull failed. Between its tries, an older kubelet does not say why."""


class Pull(NamedTuple):
    outcome: Outcome
    cause: str = ""


def says_absent(message: str) -> bool:
    """CRI-O quotes its mirrors too, but only the registry's own answer counts."""
    answer = _MIRRORS.sub("", message)
    return bool(_ABSENT.search(answer)) and _OTHER_PLATFORM not in answer


def is_absent(waiting: Waiting) -> bool:
    """Whether a container waits for an image that does not exist."""
    not_found = waiting.reason in _PULL_FAILED and says_absent(waiting.message)
    return not_found or waiting.reason == "ErrImageNeverPull"


def first_pull(pod: Pod) -> Pull:
    """Say how pulling the image of the Pod's first container went."""
    first = next(iter(pod.containers), None)
    waiting = first.state.waiting if first else None
    if waiting and waiting.reason == "ErrImageNeverPull":
        return Pull(Outcome.ABSENT, waiting.message)
    if waiting and waiting.reason in _PULL_FAILED:
        cause = _BACKING_OFF.sub("", waiting.message)
        if not cause:
            return Pull(Outcome.BACKING_OFF)
        return Pull(Outcome.ABSENT if says_absent(cause) else Outcome.UNANSWERED, cause)
    pulled = (
        pod.status.phase == "Succeeded"
        or (first and first.image_id)
        or (waiting and waiting.reason in _PAST_THE_PULL)
    )
    return Pull(Outcome.PULLED if pulled else Outcome.PENDING)


def registry_check(pod: Pod) -> Outcome:
    """Say what the registry told a check Pod, whose message is the image's digest or its log."""
    ended = next((c.state.terminated for c in pod.containers if c.state.terminated), None)
    message = ended.message if ended else ""
    if pod.status.phase == "Succeeded":
        return Outcome.PULLED if "sha256:" in message else Outcome.UNANSWERED
    # A kubelet shows the container's end first, and the phase only once the Pod is torn down.
    if pod.status.phase == "Failed" or (ended and ended.exit_code):
        return Outcome.ABSENT if says_absent(message) else Outcome.UNANSWERED
    return Outcome.PENDING
