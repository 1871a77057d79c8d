"""Keeps a Module's revisions as ControllerRevisions, for the nodes that run an old one. Pure.

Their owner is the Namespace. A foreground deletion takes at once all that the Module owns, while
jobs may still need a plugin that only an earlier revision describes. And one without any owner
would be adopted, and then pruned, by a DaemonSet that selects the Module's label.
"""

from collections.abc import Iterator, Sequence, Set
from datetime import datetime, timedelta

from informers.resource import Partial
from informers.writes import Action, Delete, Patch, Write
from kmm import labels
from kmm.api.core import NAMESPACES, Json
from kmm.api.module import Module
from kmm.api.revision import REVISIONS, Revision, Snapshot
from kmm.rules import controller_revisions, names
from kmm.rules.module.ledger import Finding
from kmm.rules.module.revisions import PluginRevision, id_of

HISTORY = 10
"""How many are kept besides those in use."""
TIME_TO_RESTORE = timedelta(hours=1)
"""A backup may bring the revisions back before their Module."""


def need_namespace(snapshot: Snapshot, have: Sequence[Revision]) -> bool:
    """Whether one is about to be given its owner."""
    return all(each.data != snapshot for each in have) or any(map(_has_another_owner, have))


def record(
    module: Module, snapshot: Snapshot, have: Sequence[Revision], namespace: Partial | None
) -> Iterator[Write]:
    """Make the snapshot the newest revision."""
    meta, number = module.metadata, max((each.revision for each in have), default=0) + 1
    about = {"module": str(meta.key), "revision": snapshot.driver, "number": number}
    action = Action("record revision", "the spec has changed", about)
    if known := next((each for each in have if each.data == snapshot), None):
        if known.revision < number - 1:
            yield Write(Patch(REVISIONS, known, {"revision": number}), [meta.key], [action])
        return
    if namespace is None:
        return
    metadata = {
        "name": names.unique(meta.name, meta.uid, snapshot),
        "namespace": meta.namespace,
        "labels": {labels.MODULE_NAME: meta.name, labels.MODULE_NAMESPACE: meta.namespace},
        "ownerReferences": _owners(namespace),
    }
    create = controller_revisions.create(REVISIONS, metadata, number, snapshot)
    yield Write(create, [meta.key], [action])


def reown(module: Module, have: Sequence[Revision], namespace: Partial) -> Iterator[Write]:
    """In the first two stored formats the Module owns its revisions, and after a restore nobody."""
    for each in filter(_has_another_owner, have):
        patch = Patch(REVISIONS, each, {"metadata": {"ownerReferences": _owners(namespace)}})
        yield Write(patch, [module.metadata.key], independent=True)


def _has_another_owner(revision: Revision) -> bool:
    owner = revision.metadata.controller
    return not revision.metadata.deleting and (owner is None or owner.kind != NAMESPACES.kind)


def _owners(namespace: Partial) -> list[Json]:
    return [NAMESPACES.as_owner(namespace) | {"blockOwnerDeletion": False}]


def abandoned_at(revision: Revision) -> datetime:
    """Return when it is deleted if there is no such Module, as after a removal by force."""
    return datetime.fromisoformat(revision.metadata.creation_timestamp or "") + TIME_TO_RESTORE


def prune(
    module: Module,
    have: Sequence[Revision],
    in_use: Set[str | PluginRevision],
    findings: Sequence[Finding],
) -> Iterator[Write]:
    """Keep the newest, the two last proven, and one for each driver and plugin that is in use."""
    unmet = set(in_use)
    proven = list(dict.fromkeys(each.revision for each in findings if each.passed))
    for rank, each in enumerate(sorted(have, key=lambda each: -each.revision)):
        its_id = id_of(each.data)
        provides = {its_id.driver, its_id.plugin} & unmet
        if rank < HISTORY or provides or its_id in proven[:2]:
            unmet -= provides
        else:
            yield Write(Delete(REVISIONS, each), [module.metadata.key], independent=True)
