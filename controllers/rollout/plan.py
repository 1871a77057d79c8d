"""The writes of a Module's rollout, in order. Pure.

A verdict goes into the ledger first, and into the Module's status after that. The node keeps it
until then, so no crash in between loses it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from dataclasses import replace as with_fields
from datetime import datetime, timedelta

from msgspec.structs import replace

from informers.writes import Action, Patch, Write
from kmm import labels
from kmm.api.core import NODES, Node
from kmm.api.module import MODULES
from kmm.api.revision import REVISIONS, Revision
from kmm.api.rollout import HeldRemoval, Rollout
from kmm.rules.module.conditions import Problem
from kmm.rules.module.ledger import Finding, Page, Stop, newest_first, page_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import RevisionId, id_of
from kmm.rules.node.assignment import Assignment, encode
from kmm.rules.rollout import admission, outcome, windows
from kmm.rules.rollout.admission import RolloutNodes
from kmm.rules.rollout.outbreaks import max_unhealthy
from kmm.rules.rollout.outcome import Evidence
from kmm.rules.rollout.pending import PendingNodes
from kmm.rules.rollout.removals import RemovalPlan, permit_of, plan_removals
from kmm.rules.states import State
from kmm.rules.text import join_first

MAX_FINDINGS = 500
"""On one ControllerRevision. Those of the groups that were heard of longest ago go."""
STATUS_DELAY = timedelta(seconds=2)
"""A change of the status that is not pressing, such as a node's phase, waits this long at most."""


@dataclass(frozen=True)
class Observation:
    module: ResolvedModule
    revisions: Sequence[Revision]
    in_rollout: RolloutNodes
    assignments: Mapping[str, Assignment]
    """Those that have an upgrade or a verdict."""
    evidence: Evidence
    nodes: Mapping[str, Node] = field(default_factory=dict)
    """Those that have such an assignment or a removal permit, or wait for a permit."""
    held: Collection[str] = ()
    """The nodes that maxRemovals keeps on their driver."""
    assigned: Collection[str] = ()
    held_by_edit: bool = False
    migrating: bool = False
    """Some node's upgrade is still stored in an earlier format, perhaps only in the status."""
    held_since: datetime | None = None
    status_written_at: datetime | None = None


@dataclass(frozen=True)
class RolloutPlan:
    writes: list[Write] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    timers: list[datetime] = field(default_factory=list)
    rollout: Rollout | None = None


def plan_rollout(seen: Observation, now: datetime) -> RolloutPlan:
    module = seen.module
    current = next((each for each in seen.revisions if each.data == module.snapshot), None)
    if current is None or seen.migrating:
        return RolloutPlan()
    schedule, rollout = windows.schedule(module.policy.windows, now), None
    if module.rolling:
        rollout = outcome.resumed(module, page_of(current).stop, current.revision)
        rollout = outcome.concluded(module, rollout, seen.assignments, seen.evidence)
    stopped = rollout is not None and rollout.failure is not None
    findings = outcome.new_findings(module, seen.assignments, seen.evidence, now, stopped=stopped)
    if rollout:
        # Who needs a canary is about to change, so the free places wait for the next pass.
        nodes = (
            with_fields(seen.in_rollout, pending=PendingNodes()) if findings else seen.in_rollout
        )
        rollout = admission.admit(module, rollout, nodes, window_open=schedule.is_open, now=now)
        rollout = replace(rollout, next_window=None if schedule.is_open else schedule.changes_at)

    permits = {
        n: permit for n, node in seen.nodes.items() if (permit := permit_of(node, module.key))
    }
    removals = plan_removals(
        module,
        seen.held,
        seen.held_since or now,
        permits,
        seen.assigned,
        now,
        by_edit=seen.held_by_edit,
    )
    postponed_until = _postponed_until(seen, rollout, now)
    writes = [
        *_write_ledger(seen, current, findings, rollout),
        *_store_status(module, module.rollout if postponed_until else rollout, removals.held),
        *_permit_removals(seen, removals),
        *_forget_old_abort(module),
    ]
    problems = [Problem(State.REMOVAL_HELD, removals.held.message, True)] if removals.held else []
    if rollout and not schedule.is_open and schedule.changes_at is None:
        message = "spec.upgradePolicy.windows: none ever opens; correct the schedule"
        problems.append(Problem("InvalidSpec", message, failed=True))
    waiting = seen.in_rollout
    if rollout and not stopped and (outbreak := seen.evidence.outbreak):
        message = f"no node begins while the upgraded {join_first(outbreak.nodes)} fail"
        problems.append(Problem("RevisionInDoubt", message))
    if rollout and waiting.too_many_unhealthy:
        allowed = max_unhealthy(module, waiting.total)
        message = f"none is repaired, since more nodes are unhealthy than maxUnhealthy's {allowed}"
        problems.append(Problem("TooManyUnhealthy", message, failed=True, holds_release=False))
    blocked = (each.blocked_since for each in waiting.in_flight.values() if each.blocked_since)
    deferrals = [*waiting.deferred.values(), *waiting.yielded.values()]
    deferrals += (since + admission.PATIENCE for since in blocked)
    timers = [removals.timer, postponed_until, schedule.changes_at if rollout else None, *deferrals]
    return RolloutPlan(writes, problems, [each for each in timers if each and each > now], rollout)


def _write_ledger(
    seen: Observation, current: Revision, findings: Sequence[Finding], rollout: Rollout | None
) -> Iterator[Write]:
    module, unfiled = seen.module, list(findings)
    for revision in sorted(seen.revisions, key=lambda each: -each.revision):
        page, news = (
            page_of(revision),
            [f for f in unfiled if f.content or f.revision == id_of(revision.data)],
        )
        unfiled = [each for each in unfiled if each not in news]
        latest = {
            (each.revision, each.group, each.passed): each
            for each in reversed(newest_first((*page.findings, *news)))
        }
        stop = page.stop
        if revision is current and rollout:
            failure = rollout.failure
            stop = (
                Stop(current.revision, rollout.attempt, failure, rollout.aborted)
                if failure
                else None
            )
        if news or stop != page.stop:
            text = encode(Page(newest_first(latest.values())[:MAX_FINDINGS], stop))
            changes = {labels.LEDGER: text, labels.PROVEN: None, labels.ROLLOUT_PROGRESS: None}
            patch = Patch(REVISIONS, revision, {"metadata": {"annotations": changes}})
            yield Write(patch, [module.key], [_finding_action(module, each) for each in news])


def _finding_action(module: ResolvedModule, finding: Finding) -> Action:
    name, ended = ("prove revision", "passed") if finding.passed else ("fail revision", "failed")
    why = f"{finding.node} has {ended}" if finding.node else "nodes serve healthily with it"
    return _action(name, why, module, finding.revision, group=str(finding.group))


def _postponed_until(seen: Observation, rollout: Rollout | None, now: datetime) -> datetime | None:
    stored = seen.module.rollout
    if not (stored and rollout and seen.status_written_at) or rollout == stored:
        return None
    due = seen.status_written_at + STATUS_DELAY
    return due if now < due and admission.can_wait(stored, rollout, seen.in_rollout) else None


def _store_status(
    module: ResolvedModule, rollout: Rollout | None, held: HeldRemoval | None
) -> Iterator[Write]:
    assert module.module is not None
    old = module.module.status
    if (rollout, held) != (old.rollout, old.held_removal):
        # The write is conditional, so the budget holds across crashes and changes of leader.
        body = {"status": {"rollout": rollout, "heldRemoval": held}}
        done = list(_status_actions(module, old.rollout, rollout)) if rollout else []
        yield Write(Patch(MODULES, module.module, body, status=True), [module.key], done)


def _status_actions(module: ResolvedModule, old: Rollout | None, new: Rollout) -> Iterator[Action]:
    if new.failure and not (old and old.failure):
        why = f"{new.failure.node}: {new.failure.message}".removeprefix(": ")
        yield _action("halt rollout", why, module, module.revision_id)
    before = {each.node for each in old.nodes} if old else set()
    for each in new.nodes:
        if each.phase == "Pulling" and each.node not in before:
            why = "the budget has room" if new.canary_passed or new.failure else "it is the canary"
            yield _action("admit", why, module, module.revision_id, node=each.node)


def _permit_removals(seen: Observation, removals: RemovalPlan) -> Iterator[Write]:
    module, key = seen.module, seen.module.key
    assert module.module is not None
    for name, permit in removals.permits.items():
        if node := seen.nodes.get(name):
            body = {"metadata": {"annotations": {labels.node_removal(*key): encode(permit)}}}
            why = "it was approved" if permit and permit.approved else "maxRemovals allows it"
            done = (
                [Action("permit removal", why, {"module": str(key), "node": name})]
                if permit
                else []
            )
            yield Write(Patch(NODES, node, body, if_unchanged=False), [key], done)
    # An approval is good for the nodes that are held now, and for no later ones.
    if labels.APPROVE_REMOVAL in module.module.metadata.annotations:
        spent = {"metadata": {"annotations": {labels.APPROVE_REMOVAL: None}}}
        yield Write(Patch(MODULES, module.module, spent, if_unchanged=False), [key])


def _forget_old_abort(module: ResolvedModule) -> Iterator[Write]:
    """Left in place, it would abort the same spec at once if that were applied again."""
    assert module.module is not None
    aborted = module.module.metadata.annotations.get(labels.ROLLOUT_ABORT)
    if aborted not in (None, module.attempt):
        spent = {"metadata": {"annotations": {labels.ROLLOUT_ABORT: None}}}
        yield Write(Patch(MODULES, module.module, spent), [module.key], independent=True)


def _action(
    name: str, why: str, module: ResolvedModule, revision: RevisionId, **more: str
) -> Action:
    plugin = revision.plugin.spec_hash if revision.plugin else ""
    about = {"module": str(module.key), "revision": revision.driver, "plugin_revision": plugin}
    return Action(name, why, about | more)
