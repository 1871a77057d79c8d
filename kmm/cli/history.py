"""kmm rollout history: a Module's revisions, what each changed, and how it fared."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

import click
import msgspec

from controllers.state.earlier_formats import migrate_revision
from informers.resource import Value
from kmm import labels
from kmm.api.core import NODES, Json, Node
from kmm.api.module import Module
from kmm.api.nmc import NMCS
from kmm.api.revision import REVISIONS, Revision, Snapshot
from kmm.api.rollout import Rollout
from kmm.cli.target import Target, installed, unless_forbidden
from kmm.cli.terminal import dump, show, table
from kmm.rules.module.conditions import describe_failure
from kmm.rules.module.ledger import Stop, page_of
from kmm.rules.module.resolved import ResolvedModule, resolve_module
from kmm.rules.module.revisions import id_of, plugin_of
from kmm.rules.node.assignment import assignment_of
from kmm.rules.text import join_first, truncate

MAX_CHANGES = 8


class Outcome(StrEnum):
    PROVEN = "Proven"
    FAILED = "Failed"
    ABORTED = "Aborted"
    UNPROVEN = "Unproven"
    """It is the spec's, and has neither passed nor failed yet."""
    SUPERSEDED = "Superseded"
    """An edit replaced it before it passed or failed."""


class HistoryEntry(Value, frozen=True):
    number: int
    created: str | None
    nodes: int | None
    """How many run it; None if the user may not count them."""
    note: str
    spec: Snapshot
    changes: tuple[str, ...]
    """How it differs from the revision before it in the list."""
    outcome: Outcome
    detail: str


def history(target: Target, name: str, output: str | None) -> None:
    module = target.module(name)
    key, revisions, counts = module.metadata.key, revisions_of(target, module), None
    resolved = resolve_module(key, module, revisions)
    with installed(NMCS), unless_forbidden():
        counts = _count_nodes(target, resolved, revisions)
    entries = list(entries_of(resolved, revisions, counts))
    if output:
        dump({"revisions": entries}, output)
    elif entries:
        headers = ("REVISION", "DRIVER", "CREATED", "VERSION", "NODES", "OUTCOME", "NOTE", "IMAGES")
        show(table(headers, map(_row, entries)), "", *(x for e in entries for x in _details(e)))
    else:
        click.echo(f"{key} has no revisions: the manager has recorded none.", err=True)


def revisions_of(target: Target, module: Module) -> list[Revision]:
    """Return them oldest first."""
    namespace, name = module.metadata.key
    ours = f"{labels.MODULE_NAME}={name},{labels.MODULE_NAMESPACE}={namespace}"
    stored = target.client.list(REVISIONS, namespace, labels=ours)
    return sorted(map(migrate_revision, stored), key=lambda each: each.revision)


def last_proven(module: ResolvedModule, revisions: Iterable[Revision]) -> Revision | None:
    """Return the revision that passed last and has not failed since, apart from the spec's."""
    by_id = {id_of(each.data): each for each in revisions}
    others = (each.revision for each in module.findings if each.revision != module.revision_id)
    candidates = (by_id[each] for each in others if each in by_id)
    return next((r for r in candidates if outcome_of(module, r)[0] is Outcome.PROVEN), None)


def entries_of(
    module: ResolvedModule, revisions: Sequence[Revision], counts: Counter[int] | None
) -> Iterator[HistoryEntry]:
    has_failed = module.rollout is not None and module.rollout.failure is not None
    last_good = last_proven(module, revisions) if has_failed else None
    for before, each in zip([None, *revisions], revisions, strict=False):
        current = each.data == module.snapshot
        notes = {
            "current": current,
            "failed": current and has_failed,
            "last-good": each is last_good,
        }
        yield HistoryEntry(
            each.revision,
            each.metadata.creation_timestamp,
            None if counts is None else counts[each.revision],
            ",".join(note for note, applies in notes.items() if applies),
            each.data,
            tuple(differences(as_spec(before.data), as_spec(each.data))) if before else (),
            *outcome_of(module, each),
        )


def outcome_of(module: ResolvedModule, revision: Revision) -> tuple[Outcome, str]:
    current, stop = revision.data == module.snapshot, page_of(revision).stop
    ending: Stop | Rollout | None = stop if stop and stop.number == revision.revision else None
    if current and module.rolling:
        ending = module.rollout
    if ending and ending.aborted:
        return Outcome.ABORTED, ""
    if ending and ending.failure:
        return Outcome.FAILED, describe_failure(ending.failure)
    latest = module.ledger.latest_anywhere(id_of(revision.data))
    if latest is None:
        return Outcome.UNPROVEN if current else Outcome.SUPERSEDED, ""
    if latest.passed:
        return Outcome.PROVEN, f"at {latest.at:%FT%TZ}"
    return Outcome.FAILED, f"on {latest.node}, at {latest.at:%FT%TZ}"


def as_spec(snapshot: Snapshot) -> Json:
    """Return a revision under the names that its parts have in a Module's spec."""
    parts = {
        "moduleLoader": {"container": snapshot.container} if snapshot.driver else None,
        "dra": snapshot.dra,
        "devicePlugin": snapshot.device_plugin,
    }
    return {name: msgspec.to_builtins(part) for name, part in parts.items() if part}


def differences(old: object, new: object, path: str = "") -> Iterator[str]:
    """Name each field in which two JSON values differ, with both its values."""
    if old == new:
        return
    if isinstance(old, dict | None) and isinstance(new, dict | None):
        old, new = old or {}, new or {}
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{path}.{name}".lstrip("."))
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    else:
        yield f"{path}: {_in_short(old)} -> {_in_short(new)}"


def _in_short(value: object) -> str:
    if value is None:
        return "unset"
    return truncate(value if isinstance(value, str) else msgspec.json.encode(value).decode())


def _count_nodes(
    target: Target, module: ResolvedModule, revisions: Sequence[Revision]
) -> Counter[int]:
    """Count by revision number. Where a node could be running several, the newest counts."""
    key, nodes = module.key, dict[str, Node]()
    configs = target.client.list(NMCS, labels=labels.module_in_use(*key))
    drivers = {
        c.metadata.name: e.revision for c in configs for e in c.status.modules if e.key == key
    }
    with unless_forbidden():
        nodes = {node.metadata.name: node for node in target.client.list(NODES)}
    newest = {id_of(each.data): each.revision for each in revisions}
    newest_with_driver = {each.data.driver: each.revision for each in revisions}
    counts = Counter[int]()
    for name in {*drivers, *nodes}:
        node, driver = nodes.get(name), drivers.get(name)
        assignment = assignment_of(node, key) if node else None
        assigned = assignment.revision.id if assignment else None
        if assigned and assigned.driver == (driver or "") and assigned in newest:
            counts[newest[assigned]] += 1
        elif driver and driver in newest_with_driver:
            counts[newest_with_driver[driver]] += 1
        elif node and "" in newest_with_driver and _runs_plugin(module, node):
            counts[newest_with_driver[""]] += 1
    return counts


def _runs_plugin(module: ResolvedModule, node: Node) -> bool:
    role = module.spec.role
    return role is not None and labels.plugin_ready(*module.key, role) in node.metadata.labels


def _row(entry: HistoryEntry) -> tuple[object, ...]:
    container, plugin = entry.spec.container, plugin_of(entry.spec)
    drivers = {m.container_image or container.container_image for m in container.kernel_mappings}
    images = (join_first(drivers), f"plugin {plugin.container.image}" if plugin else "")
    return (
        entry.number,
        entry.spec.driver,
        entry.created,
        container.version,
        "?" if entry.nodes is None else entry.nodes,
        entry.outcome,
        entry.note,
        ", ".join(filter(None, images)),
    )


def _details(entry: HistoryEntry) -> Iterator[str]:
    yield f"Revision {entry.number}: {entry.outcome}, {entry.detail}".removesuffix(", ")
    yield from (f"  {change}" for change in entry.changes[:MAX_CHANGES])
    if len(entry.changes) > MAX_CHANGES:
        yield f"  and {len(entry.changes) - MAX_CHANGES} more changes; -o yaml has them all"
