"""Writes as data, so that a pure function can plan them. No I/O.

A plan is a sequence of `Write`. controllers/runtime/writer.py applies one, in order.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from informers.resource import Key, Object, Resource


class Create(Struct, frozen=True):
    resource: Resource[Any]
    body: Mapping[str, Any]
    owned_by: "Create | None" = None
    """An earlier request of the plan, which makes this object's controller."""
    name_if_taken: str = ""
    """The name to use if somebody else's object has the one in the body."""

    @property
    def key(self) -> Key:
        metadata = self.body["metadata"]
        return Key(metadata.get("namespace", ""), metadata["name"])


class _Change(Struct, frozen=True):
    resource: Resource[Any]
    obj: Object
    """As it was observed. If the plan has already written it, that result takes its place."""

    @property
    def key(self) -> Key:
        return self.obj.metadata.key


class Patch(_Change, frozen=True):
    """A JSON merge patch, in which None removes a field."""

    body: Mapping[str, Any]
    status: bool = False
    if_unchanged: bool = True
    """Fail with a conflict if the object has changed since it was observed."""
    strategic: bool = False
    """Merge a built-in kind's lists by their keys, such as conditions by their type."""


class ReplaceFields(_Change, frozen=True):
    """Sets each field, named by a JSON pointer, whole. The object must be unchanged."""

    body: Mapping[str, Any]


class Delete(_Change, frozen=True):
    if_unchanged: bool = False
    force: bool = False
    """Do not wait for a kubelet to confirm that a Pod has stopped."""


class Evict(_Change, frozen=True):
    """Deletes a Pod if its disruption budgets allow that."""


Request = Create | Patch | ReplaceFields | Delete | Evict


class Event(Struct, frozen=True):
    """A Kubernetes Event about an object."""

    resource: Resource[Any]
    obj: Object
    type: Literal["Normal", "Warning"]
    reason: str
    message: str
    routine: bool = False
    """There may be very many like it, and they may be summed up in one."""


class Action(Struct, frozen=True):
    """Something that a write does. It becomes one log line once the write has succeeded."""

    name: str
    """A verb, such as load, evict or roll back."""
    reason: str
    fields: Mapping[str, object] = {}
    """What it concerns, such as the Module, the node and the image."""
    events: Sequence[Event] = ()


class Write(Struct, frozen=True):
    request: Request
    subjects: Sequence[Key]
    """The resources on whose behalf it is made, and whose status should show its failure."""
    actions: Sequence[Action] = ()
    """Empty for bookkeeping, such as a status that only describes."""
    independent: bool = False
    """No later write relies on it. Otherwise its failure holds back its subjects' later writes."""


def add_finalizer(resource: Resource[Any], obj: Object, finalizer: str) -> list[Patch]:
    """Return the request that adds the finalizer, or none if it is there."""
    have = obj.metadata.finalizers
    body = {"metadata": {"finalizers": [*have, finalizer]}}
    return [] if finalizer in have else [Patch(resource, obj, body)]


def remove_finalizers(resource: Resource[Any], obj: Object, *ours: str) -> list[Patch]:
    """Return the request that removes these finalizers, or none if they are gone."""
    have = obj.metadata.finalizers
    others = [each for each in have if each not in ours]
    body = {"metadata": {"finalizers": others}}
    return [] if len(others) == len(have) else [Patch(resource, obj, body)]


def release(resource: Resource[Any], deleted: Object, finalizer: str) -> list[Patch]:
    """Like remove_finalizers, for an object that is being deleted and whose state is past caring.

    Nobody can add a finalizer to it. So if ours is the last, other changes need not conflict.
    """
    shared = len(deleted.metadata.finalizers) > 1
    return [
        replace(p, if_unchanged=shared) for p in remove_finalizers(resource, deleted, finalizer)
    ]
