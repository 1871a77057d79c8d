"""Applies plans. No reconciler writes to the cluster in any other way.

- The writes are sent in order. One that fails holds back the later writes of its subjects.
- Each action is logged, and its events are recorded, once its write has succeeded.
- A write that fails, or is needed again at once, is retried ever more slowly and reported.
"""

import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import structlog
from msgspec.structs import replace

from controllers.runtime.backoff import Attempt, Failure, WriteBackoff
from controllers.runtime.events import Recorder
from informers.client import Client
from informers.resource import Key, Object
from informers.transport import ApiError
from informers.writes import Create, Delete, Event, Evict, Patch, ReplaceFields, Request, Write

log = structlog.get_logger()

_VERBS = {
    Create: "creating",
    Patch: "updating",
    ReplaceFields: "updating",
    Delete: "deleting",
    Evict: "evicting",
}
_Written = dict[tuple[str, Key], Any]
"""By kind and key: the server's answers to the plan's earlier writes."""


class WritesFailedError(ExceptionGroup[ApiError]):
    """Some of a plan's writes failed. The controller counts that, and runs the key again."""

    retry_after: float


@dataclass(slots=True)
class Outcome:
    failures: list[Failure] = field(default_factory=list)
    """The writes that are refused, keep failing or do not last."""
    unfinished: set[Key] = field(default_factory=set)
    """The subjects for which something is still to be written."""
    errors: list[ApiError] = field(default_factory=list)
    retry_after: float | None = None

    def requeue(self, *seconds: float | None) -> float | None:
        """End a reconcile: return when it should run again, or raise this pass's errors."""
        waits = [each for each in (*seconds, self.retry_after) if each is not None]
        if self.errors:
            error = WritesFailedError("some writes failed", self.errors)
            error.retry_after = min(waits)
            raise error
        return min(waits, default=None)


class Writer:
    """Each reconciler has its own. It is safe to share between that reconciler's workers."""

    def __init__(
        self, client: Client, recorder: Recorder, now: Callable[[], float] = time.monotonic
    ) -> None:
        self._client = client
        self._recorder = recorder
        self._backoff = WriteBackoff(now)

    def apply(self, scope: Hashable, plan: Iterable[Write]) -> Outcome:
        """Apply the whole plan for one key. An empty plan ends that key's failures."""
        outcome, written = Outcome(), _Written()
        held_back: set[Key] = set()
        targets: set[Hashable] = set()
        for write in plan:
            attempt = _attempt(scope, write)
            while attempt.target in targets:  # Two writes to one object back off separately.
                attempt = replace(attempt, target=(attempt.target, "again"))
            targets.add(attempt.target)
            ready = held_back.isdisjoint(write.subjects) and _has_owner(write.request, written)
            due = ready and self._backoff.is_due(attempt)
            if not (due and self._try(write, attempt, written, outcome)):
                outcome.unfinished.update(write.subjects)
                held_back.update(() if write.independent else write.subjects)
        outcome.failures, outcome.retry_after = self._backoff.review(scope, targets)
        return outcome

    def record(self, event: Event) -> None:
        """Record an Event about something that was observed, and not done."""
        self._recorder.emit(event)

    def _try(self, write: Write, attempt: Attempt, written: _Written, outcome: Outcome) -> bool:
        request = write.request
        try:
            written[request.resource.kind, request.key] = self._send(request, written)
        except ApiError as error:
            if error.code == 404 and self._is_gone(request):
                return False
            self._backoff.failed(attempt, error)
            outcome.errors.append(error)
            return False
        self._backoff.succeeded(attempt)
        for action in write.actions:
            log.info(action.name, **action.fields, reason=action.reason)
            for event in action.events:
                self.record(event)
        return True

    def _send(self, request: Request, written: _Written) -> Object | None:
        client, resource = self._client, request.resource
        if isinstance(request, Create):
            return self._create(request, written)
        obj: Object = written.get((resource.kind, request.key)) or request.obj
        match request:
            case Patch(body=body, status=status, if_unchanged=if_unchanged, strategic=strategic):
                obj = client.patch(
                    resource,
                    obj,
                    body,
                    status=status,
                    if_unchanged=if_unchanged,
                    strategic=strategic,
                )
            case ReplaceFields(body=body):
                obj = client.replace_fields(resource, obj, body)
            case Delete(if_unchanged=if_unchanged, force=force):
                client.delete(resource, obj, if_unchanged=if_unchanged, force=force)
            case Evict():
                client.evict(resource, obj)
        return obj

    def _create(self, request: Create, written: _Written) -> Object:
        resource, metadata = request.resource, dict(request.body["metadata"])
        if owner := request.owned_by:
            made = written[owner.resource.kind, owner.key]
            metadata["ownerReferences"] = [owner.resource.as_owner(made)]
        try:
            created: Object = self._client.create(resource, {**request.body, "metadata": metadata})
        except ApiError as error:
            if not (error.code == 409 and request.name_if_taken and self._taken(request, metadata)):
                raise
            metadata["name"] = request.name_if_taken
            created = self._client.create(resource, {**request.body, "metadata": metadata})
        return created

    def _taken(self, request: Create, metadata: dict[str, Any]) -> bool:
        """Tell somebody else's namesake from one of ours that the cache has yet to show."""
        namesake = self._client.get(request.resource, request.key)
        if namesake is None:
            return False
        theirs, (ours,) = namesake.metadata.controller, metadata["ownerReferences"]
        same_owner = theirs and (theirs.kind, theirs.name) == (ours["kind"], ours["name"])
        return not (same_owner and metadata["labels"].keys() <= namesake.metadata.labels.keys())

    def _is_gone(self, request: Request) -> bool:
        """Tell a deleted object, which a watch will report, from a webhook that answers 404."""
        if isinstance(request, Create):
            return False
        try:
            name = f"metadata.name={request.key.name}"
            return not any(self._client.list(request.resource, request.key.namespace, fields=name))
        except ApiError:
            return False


def _has_owner(request: Request, written: _Written) -> bool:
    """Whether the owner that this plan is to make first, if there is one, has been made."""
    owner = request.owned_by if isinstance(request, Create) else None
    return owner is None or (owner.resource.kind, owner.key) in written


def _attempt(scope: Hashable, write: Write) -> Attempt:
    request = write.request
    kind, verb = request.resource.kind, _VERBS[type(request)]
    part = "the status of " if isinstance(request, Patch) and request.status else ""
    description = f"{verb} {part}the {kind} {request.key.name}"
    if isinstance(request, Create):
        # One name can serve several objects in turn, and a loop may alternate between them.
        content = hash(msgspec.json.encode(request.body))
        return Attempt(scope, (description, content), content, description, write.subjects)
    body = getattr(request, "body", None)
    content = hash((request.obj.metadata.uid, msgspec.json.encode(body)))
    target = (description, request.key.namespace)
    return Attempt(scope, target, content, description, write.subjects)
