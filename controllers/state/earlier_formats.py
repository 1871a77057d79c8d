"""Reads what the first two stored formats kept about rollouts, so that no rule knows of them.

The first (commit d887c1c) kept each node's upgrade in the Module's status. The second (98b96e2)
kept it in two annotations of the Node, and one proof for all nodes on the ControllerRevision. The
next write to each object stores what is returned here.
"""

from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from informers.resource import Key, Value
from kmm import labels
from kmm.api.core import Node
from kmm.api.nmc import Entry, NodeModulesConfig
from kmm.api.revision import Revision
from kmm.api.rollout import Rollout
from kmm.rules import taints
from kmm.rules.module.ledger import Finding, Group, Page, Stop, group_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NodeRevision, RevisionId, id_of
from kmm.rules.node.assignment import (
    Assignment,
    Baseline,
    Draining,
    Failed,
    NodeUpgrade,
    Origin,
    Purpose,
    Reloading,
    encode,
)
from kmm.rules.node.node_taints import with_annotations

T = TypeVar("T")
_PREFIXES = tuple(
    f("*", "*").removesuffix("*.*") for f in (labels.node_revision, labels.node_upgrade)
)


class _Progress(Value, frozen=True):
    number: int
    rollout: Rollout


class _Given(Value, frozen=True):
    revision: RevisionId
    selector_hash: str = ""
    admitted: bool = False


class _Previous(Value, frozen=True):
    id: RevisionId = RevisionId()
    entry: Entry | None = None


class _Record(Value, frozen=True):
    phase: str
    revision: RevisionId
    previous: _Previous
    attempt: str
    rolling_back: bool = False
    failure: str = ""
    devices: int | None = None
    dependents: tuple[Key, ...] = ()
    tainted_at: datetime | None = None
    started_at: datetime | None = None
    drained_for_reboot: bool = False


def migrate_revision(revision: Revision) -> Revision:
    """The old proof names no group, so it becomes a pass on a group that no node is in."""
    have = revision.metadata.annotations
    if labels.LEDGER in have or not have.keys() & {labels.PROVEN, labels.ROLLOUT_PROGRESS}:
        return revision
    proven_at = _decode(f'"{have.get(labels.PROVEN)}"', datetime)
    saved, stop = _decode(have.get(labels.ROLLOUT_PROGRESS), _Progress), None
    if saved and (rollout := saved.rollout).failure:
        stop = Stop(saved.number, rollout.attempt, rollout.failure, rollout.aborted)
    findings = (Finding(id_of(revision.data), Group(), True, proven_at),) if proven_at else ()
    annotations = have | {labels.LEDGER: encode(Page(findings, stop)) or ""}
    return replace(revision, metadata=replace(revision.metadata, annotations=annotations))


def migrate_node(
    node: Node, config: NodeModulesConfig | None, resolve: Callable[[Key], ResolvedModule]
) -> Node:
    marked = (name for name in node.metadata.annotations if name.startswith(_PREFIXES))
    keys = {
        Key(*name.partition("/")[2].split(".", 2)[1:]) for name in marked if name.count(".") > 4
    }
    for key in keys.union(filter(None, [taints.upgraded_by(node)])):
        have, old = (
            node.metadata.annotations,
            (labels.node_revision(*key), labels.node_upgrade(*key)),
        )
        if labels.node_assignment(*key) in have and key not in keys:
            continue
        module = resolve(key)
        if module.frozen:
            continue
        given = _decode(have.get(old[0]), _Given)
        record = _decode(have.get(old[1]), _Record) or _from_status(module, node)
        if key in keys or record:
            wanted = (
                next((e for e in config.spec.modules if e.key == key), None) if config else None
            )
            new = {
                labels.node_assignment(*key): encode(
                    _assignment(module, node, wanted, given, record)
                )
            }
            node = with_annotations(node, dict.fromkeys(old) | new)
    return node


def _from_status(module: ResolvedModule, node: Node) -> _Record | None:
    """The first format's status names no generation, and had one plugin for each version."""
    rollout = module.module.status.rollout if module.module else None
    listed = rollout.nodes if rollout and not rollout.observed_generation else ()
    upgrade = next((each for each in listed if each.node == node.metadata.name), None)
    if not (rollout and upgrade and upgrade.started_at):
        return None
    had, sets, failure = upgrade.previous, module.plugin_sets, rollout.failure
    version = module.revision(RevisionId(rollout.revision), group_of(node)).version
    return _Record(
        upgrade.phase,
        RevisionId(rollout.revision, sets.of_version(version, version)),
        _Previous(RevisionId(had.revision, sets.of_version(had.version, had.version)), had),
        rollout.attempt,
        upgrade.rolling_back,
        failure.message if failure and failure.node == upgrade.node else "",
        upgrade.devices,
        started_at=upgrade.started_at,
    )


def _assignment(
    module: ResolvedModule,
    node: Node,
    wanted: Entry | None,
    given: _Given | None,
    record: _Record | None,
) -> Assignment | None:
    group = group_of(node)

    def resolved(spec: RevisionId, entry: Entry | None) -> NodeRevision:
        if entry and spec.driver:
            return NodeRevision(spec, entry.config, entry.version)
        return module.revision(spec, group)

    tolerations = module.spec.pod_tolerations
    if wanted:
        tolerations = wanted.tolerations[: -len(taints.PRESSURE)]
    assignment = Assignment(origin=Origin.ADOPTED, tolerations=tolerations)
    if given:
        runs, tried = resolved(given.revision, wanted), "Passed" if given.admitted else ""
        assignment = replace(
            assignment, revision=runs, selector_hash=given.selector_hash, tried=tried
        )
    since = record and (record.tainted_at or record.started_at)
    if not (record and since and record.phase in ("Draining", "Reloading", "Verifying")):
        return assignment if given else None

    previous = resolved(record.previous.id, record.previous.entry)
    goal = previous if record.rolling_back else resolved(record.revision, None)
    phase: Draining | Reloading = Draining(since)
    if record.phase != "Draining":
        phase = Reloading(since, record.started_at or since, None, record.drained_for_reboot)
    before = Baseline(False, record.devices or 0, record.devices or 0, record.dependents)
    purpose = Purpose.ROLLBACK if record.rolling_back else Purpose.UPGRADE
    finding = Finding(record.revision, group, False, since, node.metadata.name)
    return replace(
        assignment,
        revision=assignment.revision if given and record.phase == "Draining" else goal,
        tried="",
        upgrade=NodeUpgrade(purpose, goal, previous, record.attempt, since, phase, before),
        verdict=Failed(finding, record.failure, record.attempt) if record.failure else None,
    )


def _decode(text: str | None, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(text or "", type=kind)
    except msgspec.DecodeError:
        return None
