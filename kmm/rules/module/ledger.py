"""Which revisions have passed or failed on which kind of node.

Each ControllerRevision holds one page of the ledger, in an annotation: that spec's latest pass
and latest failure in each group. Findings are looked up by what the spec resolves to, so two specs
that give a group the same revision share their proof there.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import msgspec

from informers.resource import Value
from kmm import labels
from kmm.api.core import Node
from kmm.api.revision import Revision
from kmm.api.rollout import Failure
from kmm.rules.images.kernels import architecture_of
from kmm.rules.module.revisions import NodeRevision, RevisionId, same_revision


class Group(Value, frozen=True, order=True):
    """Nodes on which a revision behaves alike."""

    kernel: str = ""
    architecture: str = ""
    instance_type: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.kernel, self.architecture, self.instance_type)))


def group_of(node: Node) -> Group:
    instance_type = node.metadata.labels.get("node.kubernetes.io/instance-type", "")
    return Group(node.kernel, architecture_of(node), instance_type)


class Finding(Value, frozen=True):
    revision: RevisionId
    group: Group
    passed: bool
    at: datetime
    node: str = ""
    """The node whose upgrade showed it. Empty if the group's nodes simply serve with it."""
    content: NodeRevision | None = None
    """What the nodes run, if the spec is lost. The finding is then on the newest spec's page."""


class Stop(Value, frozen=True):
    """Why the spec's rollout has stopped. With this copy, a wiped status restarts nothing."""

    number: int
    """The ControllerRevision's number. Applying the spec again later gives it a new one."""
    attempt: str
    failure: Failure
    aborted: bool = False


class Page(Value, frozen=True):
    findings: tuple[Finding, ...] = ()
    stop: Stop | None = None


def page_of(revision: Revision) -> Page:
    """One that somebody has spoilt counts as lost, and is rebuilt from the nodes."""
    try:
        return msgspec.json.decode(revision.metadata.annotations.get(labels.LEDGER, ""), type=Page)
    except msgspec.DecodeError:
        return Page()


class _Line(NamedTuple):
    revision: NodeRevision
    finding: Finding


@dataclass(frozen=True)
class Ledger:
    specs: Sequence[RevisionId]
    """Newest first."""
    findings: Sequence[Finding]
    """Newest first."""
    resolve: Callable[[RevisionId, Group], NodeRevision]
    _lines: dict[Group, list[_Line]] = field(default_factory=dict, init=False)
    _safe: dict[Group, NodeRevision | None] = field(default_factory=dict, init=False)

    def latest(self, group: Group, revision: NodeRevision) -> Finding | None:
        lines = self._lines_of(group)
        return next(
            (each.finding for each in lines if same_revision(each.revision, revision)), None
        )

    def latest_anywhere(self, spec: RevisionId) -> Finding | None:
        return next((each for each in self.findings if self._is_about(each, spec)), None)

    def has_passed(self, group: Group, revision: NodeRevision) -> bool:
        finding = self.latest(group, revision)
        return finding is not None and finding.passed

    def has_failed(self, group: Group, revision: NodeRevision) -> bool:
        finding = self.latest(group, revision)
        return finding is not None and not finding.passed

    def has_ever_passed(self, group: Group, revision: NodeRevision) -> bool:
        lines = self._lines_of(group)
        return any(each.finding.passed and same_revision(each.revision, revision) for each in lines)

    def is_proven(self, group: Group, revision: NodeRevision) -> bool:
        """Whether several nodes may take it at once, because its pass is the group's latest news.

        An older pass is not enough for that: the image may have gone bad since.
        """
        return any(
            each.finding.passed and same_revision(each.revision, revision)
            for each in self._lines_of(group)[:1]
        )

    def good(
        self, group: Group, fits: Callable[[NodeRevision], bool] = lambda _: True
    ) -> NodeRevision | None:
        """Return the revision that passed last on the group, and has not failed there since."""
        revisions = (each.revision for each in self._lines_of(group) if fits(each.revision))
        return next((each for each in revisions if self.has_passed(group, each)), None)

    def safe(self, group: Group) -> NodeRevision | None:
        """Return what a node with nothing to lose may take without a canary, if anything."""
        if group not in self._safe:
            self._safe[group] = self._choose(group)
        return self._safe[group]

    def without(self, revision: RevisionId) -> "Ledger":
        """Return the ledger as it would be had that spec never been applied."""
        return Ledger(
            [each for each in self.specs if each != revision],
            [each for each in self.findings if each.revision != revision],
            self.resolve,
        )

    def _choose(self, group: Group) -> NodeRevision | None:
        specs = self.specs
        newest = self.resolve(specs[0], group) if specs else None
        if newest and self.has_passed(group, newest):
            return newest
        if good := self.good(group):
            return good
        borrowed = next((self.resolve(s, group) for s in specs if self._is_good_somewhere(s)), None)
        usable = borrowed and borrowed.is_mapped and not self.has_failed(group, borrowed)
        return borrowed if usable else None

    def _is_good_somewhere(self, spec: RevisionId) -> bool:
        latest = self.latest_anywhere(spec)
        return latest is not None and latest.passed

    def _is_about(self, finding: Finding, spec: RevisionId) -> bool:
        found, asked = (self.resolve(each, finding.group) for each in (finding.revision, spec))
        return finding.revision == spec or (asked.is_mapped and same_revision(found, asked))

    def _lines_of(self, group: Group) -> list[_Line]:
        if group not in self._lines:
            ours = (each for each in self.findings if each.group == group)
            self._lines[group] = [
                _Line(each.content or self.resolve(each.revision, group), each) for each in ours
            ]
        return self._lines[group]


def newest_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Of two findings with the same time, a failure counts."""
    return tuple(sorted(findings, key=lambda each: (each.at, not each.passed), reverse=True))
