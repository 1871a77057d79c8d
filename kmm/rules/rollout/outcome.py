"""What a rollout has found out: the ledger's new findings, and whether it has to stop."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from kmm import labels
from kmm.api.rollout import Failure, Rollout, Upgrade
from kmm.rules.module.conditions import CANARIES_LOST, OUTBREAK
from kmm.rules.module.ledger import Finding, Group, Stop
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NodeRevision, RevisionId, same_revision
from kmm.rules.node.assignment import Assignment, Failed, Passed
from kmm.rules.rollout.outbreaks import Outbreak
from kmm.rules.text import join_first

MOST_LOST_CANARIES = 2


@dataclass(frozen=True)
class Evidence:
    """What the nodes that are not upgrading show."""

    serving: Mapping[tuple[Group, RevisionId], int] = field(default_factory=dict)
    """How many nodes serve well with each revision."""
    outdated: Set[Group] = frozenset()
    """The groups in which some node does not run the spec."""
    has_served: bool = False
    lost: Mapping[tuple[Group, RevisionId], NodeRevision] = field(default_factory=dict)
    """Of the revisions in `serving` whose spec is lost: what one of their nodes is assigned."""
    outbreak: Outbreak | None = None


def is_news(module: ResolvedModule, finding: Finding, *, stopped: bool) -> bool:
    """Whether the ledger has yet to hear of it. A stopped rollout's spec is proven no further."""
    group, ledger = finding.group, module.ledger
    revision = finding.content or module.revision(finding.revision, group)
    known = ledger.latest(group, revision)
    has_a_page = finding.content or finding.revision in module.stored
    if not has_a_page or (known and known.at >= finding.at):
        return False
    is_spec = same_revision(revision, module.revision(module.revision_id, group))
    return not (finding.passed and (ledger.is_proven(group, revision) or (stopped and is_spec)))


def new_findings(
    module: ResolvedModule,
    assignments: Mapping[str, Assignment],
    evidence: Evidence,
    now: datetime,
    *,
    stopped: bool,
) -> list[Finding]:
    """Return the verdicts of upgrades or, while there are none, what serving nodes show."""
    verdicts = (each.verdict for each in assignments.values())
    findings = [each.finding for each in verdicts if isinstance(each, Passed | Failed)]
    if (outbreak := evidence.outbreak) and outbreak.is_confirmed:
        group, spec = outbreak.group, module.revision_id
        if not module.ledger.has_failed(group, module.revision(spec, group)):
            findings.append(Finding(spec, group, False, now, outbreak.nodes[0]))
    upgrading = any(each.upgrade for each in assignments.values())
    news = [each for each in findings if is_news(module, each, stopped=stopped)]
    shown = (
        Finding(spec, group, True, now, content=evidence.lost.get((group, spec)))
        for group, spec in _served(module, evidence, upgrading)
    )
    return news or [each for each in shown if is_news(module, each, stopped=stopped)]


def _served(
    module: ResolvedModule, evidence: Evidence, upgrading: bool
) -> Iterator[tuple[Group, RevisionId]]:
    """Yield each group's revision that is good without a canary.

    After a first install, a takeover or the loss of the ledger, that is the one with which most of
    its nodes serve. Later it can only be the spec, once all of them run it.
    """
    spec, ledger, most = module.revision_id, module.ledger, dict[Group, RevisionId]()
    by_count = sorted(evidence.serving.items(), key=lambda each: (each[1], each[0][1] != spec))
    for (group, revision), _ in by_count:
        runs_everywhere = revision == spec and group not in evidence.outdated
        if runs_everywhere or not ledger.has_failed(group, module.revision(revision, group)):
            most[group] = revision
    for group, revision in most.items():
        good, resolved = ledger.good(group), module.revision(revision, group)
        is_done = revision == spec and group not in evidence.outdated and not upgrading
        if good is None or (is_done and not same_revision(good, resolved)):
            yield group, revision


def resumed(module: ResolvedModule, stop: Stop | None, number: int) -> Rollout:
    """Return the rollout so far, started afresh if there was an edit or a retry.

    `stop` is from the spec's ControllerRevision, and `number` is that one's.
    """
    assert module.module is not None
    stored, plugin = module.module.status.rollout, module.revision_id.plugin
    rollout = Rollout(
        module.revision_id.driver,
        module.attempt,
        canary_passed=_canary_passed(module),
        plugin_revision=plugin.spec_hash if plugin else "",
        has_served=bool(module.findings or (stored and stored.has_served)),
        observed_generation=module.module.metadata.generation,
    )
    if stored and stored.attempt == module.attempt:
        kept = {"failure": stored.failure, "aborted": stored.aborted}
        rollout = replace(rollout, nodes=stored.nodes, lost_canaries=stored.lost_canaries, **kept)
    if stop and (stop.number, stop.attempt) == (number, module.attempt):
        rollout = replace(rollout, failure=stop.failure, aborted=stop.aborted)
    return rollout


def concluded(
    module: ResolvedModule,
    rollout: Rollout,
    assignments: Mapping[str, Assignment],
    evidence: Evidence,
) -> Rollout:
    """Add what the nodes' verdicts, their disappearance and the administrator say."""
    assert module.module is not None
    failure, last_good = rollout.failure, _last_good(module)
    for name, assignment in sorted(assignments.items()):
        match assignment.verdict:
            case Failed(_, message, module.attempt, take_back):
                is_first = failure is None or take_back > failure.take_back
                if is_first or (failure and (failure.node, failure.take_back) == (name, take_back)):
                    failure = Failure(name, message, last_good, take_back)
    if failure is None and (outbreak := evidence.outbreak) and outbreak.is_confirmed:
        message = f"{OUTBREAK}: {join_first(outbreak.nodes)}"
        failure = Failure(outbreak.nodes[0], message, last_good)
    lost = _lost_canaries(rollout, assignments)
    if len(lost) >= MOST_LOST_CANARIES and failure is None:
        failure = Failure(lost[-1], f"{CANARIES_LOST}: {', '.join(lost)}", last_good)
    for each in rollout.nodes:
        if (
            each.rolling_back
            and _is_lost(each, assignments)
            and not (failure and failure.take_back)
        ):
            failure = Failure(each.node, "it went down, and was then removed", last_good, True)
    aborted = module.module.metadata.annotations.get(labels.ROLLOUT_ABORT) == rollout.attempt
    if aborted and failure is None:
        failure = Failure("", "it was aborted", last_good)
    return replace(
        rollout,
        failure=failure,
        aborted=rollout.aborted or aborted,
        has_served=bool(rollout.has_served or evidence.has_served or assignments),
        lost_canaries=lost,
    )


def _lost_canaries(rollout: Rollout, assignments: Mapping[str, Assignment]) -> tuple[str, ...]:
    """A driver that hangs its node may have the Node deleted before the deadline."""
    if any(isinstance(each.verdict, Passed) for each in assignments.values()):
        return ()
    gone = (e.node for e in rollout.nodes if _is_lost(e, assignments) and not e.rolling_back)
    return (*rollout.lost_canaries, *gone)[:MOST_LOST_CANARIES]


def _is_lost(listed: Upgrade, assignments: Mapping[str, Assignment]) -> bool:
    return listed.went_down and assignments.get(listed.node, Assignment()).upgrade is None


def _canary_passed(module: ResolvedModule) -> bool:
    spec, ledger = module.revision_id, module.ledger
    return any(
        each.node and ledger.is_proven(each.group, module.revision(spec, each.group))
        for each in module.findings
        if each.revision == spec
    )


def _last_good(module: ResolvedModule) -> str:
    earlier = (each for each in module.findings if each.revision != module.revision_id)
    return next((each.revision.driver for each in earlier if each.passed), "")
