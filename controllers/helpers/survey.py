"""The latest verdict on each Module's nodes, kept summed up.

It is how a node's event costs the same in any cluster: the node reconciler files one report, and
the Module's reconcilers read totals. It is only a memo, rebuilt from the caches after a restart.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import RLock
from typing import Generic, NamedTuple, TypeVar

from controllers.helpers.cluster import Cluster
from informers.resource import Key
from kmm import labels
from kmm.api.images import ImageSpec
from kmm.rules import taints
from kmm.rules.conditions import Finding
from kmm.rules.intent import Intent, same_driver
from kmm.rules.names import matches
from kmm.rules.site import Site
from kmm.rules.verdict import Reason, State, Verdict

G = TypeVar("G", bound=Hashable)


class Report(NamedTuple):
    stamp: Hashable
    reason: Reason
    marks: tuple[str, ...]
    """Of: eligible, wanted, available, fenced, pending, skipped."""
    versions: tuple[str, ...]
    """The versions that the node runs or is asked to."""
    served: tuple[str, ...]
    """The version that it has loaded."""
    revisions: tuple[str, ...]
    images: tuple[ImageSpec, ...]
    acted_on: State = State.NOT_SELECTED
    """The state that the node reconciler last filed. A sweep may be ahead of it."""


class Groups(dict[G, set[str]], Generic[G]):
    """Node names by some property; a group with no nodes is absent."""

    def count(self, group: G) -> int:
        return len(self.get(group, ()))

    def move(self, node: str, old: tuple[G, ...], new: tuple[G, ...]) -> None:
        for group in set(old).difference(new):
            self[group].remove(node)
            if not self[group]:
                del self[group]
        for group in new:
            self.setdefault(group, set()).add(node)


_NO_REPORT = Report(None, (State.NOT_SELECTED, ""), (), (), (), (), ())


@dataclass
class Tally:
    """One Module's nodes."""

    reports: dict[str, Report] = field(default_factory=dict)
    reasons: Groups[Reason] = field(default_factory=Groups)
    marks: Groups[str] = field(default_factory=Groups)
    versions: Groups[str] = field(default_factory=Groups)
    served: Groups[str] = field(default_factory=Groups)
    revisions: Groups[str] = field(default_factory=Groups)
    image_users: Groups[tuple[str, str]] = field(default_factory=Groups)
    findings: dict[str, tuple[Hashable, list[Finding]]] = field(default_factory=dict)
    """What the Module's other reconcilers found, each with the stamp that it is about."""
    swept: Hashable = None

    def images(self) -> list[ImageSpec]:
        """Return each image that the nodes need, once for each kernel that it is for."""
        return [
            next(
                each for each in self.reports[next(iter(nodes))].images if _image_id(each) == image
            )
            for image, nodes in sorted(self.image_users.items())
        ]

    def file(self, node: str, new: Report | None) -> None:
        old = self.reports.pop(node, None)
        if new:
            self.reports[node] = new
        self.reasons.move(node, (old.reason,) if old else (), (new.reason,) if new else ())
        old, new = old or _NO_REPORT, new or _NO_REPORT
        self.marks.move(node, old.marks, new.marks)
        self.versions.move(node, old.versions, new.versions)
        self.served.move(node, old.served, new.served)
        self.revisions.move(node, old.revisions, new.revisions)
        self.image_users.move(node, *(tuple(map(_image_id, r.images)) for r in (old, new)))


def _image_id(image: ImageSpec) -> tuple[str, str]:
    return image.image, image.kernel_version


class Survey:
    def __init__(self, cluster: Cluster) -> None:
        self.listeners: list[Callable[[Key], None]] = []
        """Told of each Module whose tally changes. They may only enqueue."""
        self._cluster = cluster
        self._lock = RLock()
        self._tallies: dict[Key, Tally] = {}

    @contextmanager
    def tally(self, intent: Intent) -> Iterator[Tally]:
        """Lend a Module's tally, covering every node as of its present spec. Do no I/O inside."""
        with self._lock:
            tally = self._tallies.setdefault(intent.key, Tally()) if intent.module else Tally()
            if intent.module and tally.swept != intent.stamp:
                self._sweep(intent, tally)
            yield tally

    @contextmanager
    def known(self) -> Iterator[dict[Key, Tally]]:
        """Lend the tallies as they are."""
        with self._lock:
            yield self._tallies

    def report(self, site: Site, key: Key, verdict: Verdict | None, error: str | None) -> bool:
        """File a node's verdict, or none if the Module has nothing to do with the node.

        An error is why acting on it failed; None keeps the last. Returns False, filing nothing,
        if the Module has changed since the verdict was reached.
        """
        intent, node = site.intent(key), site.node.metadata.name
        with self._lock:
            if self._cluster.intent(key).stamp != intent.stamp:
                return False
            if intent.module is None:
                return True
            tally = self._tallies.setdefault(key, Tally())
            old, new = tally.reports.get(node), _report(site, key, verdict) if verdict else None
            if new and error:
                new = new._replace(reason=(State.WRITE_FAILED, error))
            elif new and old and error is None and old.reason[0] is State.WRITE_FAILED:
                new = new._replace(reason=old.reason)
            self._file(key, tally, node, new and new._replace(acted_on=new.reason[0]))
            return True

    def acted_on(self, key: Key, node: str) -> State:
        with self._lock:
            tally = self._tallies.get(key)
            return (tally.reports.get(node, _NO_REPORT) if tally else _NO_REPORT).acted_on

    def nodes(self, key: Key) -> list[str]:
        with self._lock:
            return list(self._tallies[key].reports) if key in self._tallies else []

    def modules(self, node: str) -> list[Key]:
        with self._lock:
            return [key for key, tally in self._tallies.items() if node in tally.reports]

    def found(self, intent: Intent, source: str, findings: list[Finding]) -> None:
        with self._lock:
            tally = self._tallies.setdefault(intent.key, Tally()) if intent.module else None
            if tally and tally.findings.get(source) != (intent.spec_stamp, findings):
                tally.findings[source] = (intent.spec_stamp, findings)
                self._announce(intent.key)

    def forget_node(self, node: str) -> None:
        with self._lock:
            for key, tally in self._tallies.items():
                self._file(key, tally, node, None)

    def forget_module(self, key: Key) -> None:
        with self._lock:
            self._tallies.pop(key, None)

    def _sweep(self, intent: Intent, tally: Tally) -> None:
        """Report on the nodes that the node reconciler has not got to. Only it removes reports."""
        key = intent.key
        for node in self._cluster.nodes.all():
            name, site = node.metadata.name, self._cluster.site(node)
            old = tally.reports.get(name)
            if old and old.stamp == intent.stamp:
                continue
            now = site.intent(key)
            selected = not now.gone and matches(now.spec.selector, node.metadata.labels)
            if old or selected or key in site.traces():
                new = _report(site, key, site.verdict(key))
                self._file(key, tally, name, new._replace(acted_on=(old or _NO_REPORT).acted_on))
        tally.swept = intent.stamp

    def _file(self, key: Key, tally: Tally, node: str, report: Report | None) -> None:
        if tally.reports.get(node) != report:
            tally.file(node, report)
            self._announce(key)

    def _announce(self, key: Key) -> None:
        for listener in self.listeners:
            listener(key)


def _report(site: Site, key: Key, verdict: Verdict) -> Report:
    intent, wanted, loaded = site.intent(key), verdict.wanted, verdict.loaded
    marks = {
        "eligible": verdict.eligible,
        "wanted": wanted,
        "available": wanted and loaded and same_driver(wanted, loaded),
        "fenced": taints.fenced_by(site.node) == key,
        verdict.turn: verdict.turn,
    }
    entries = [entry for entry in (wanted, loaded) if entry]
    asked = site.node.metadata.labels.get(labels.version_module(*key))
    return Report(
        stamp=intent.stamp,
        reason=(verdict.state, verdict.detail),
        marks=tuple(mark for mark, true in marks.items() if true),
        versions=tuple(filter(None, (asked, *(entry.version for entry in entries)))),
        served=(loaded.version,) if loaded and wanted and not verdict.leaving else (),
        revisions=tuple(entry.revision for entry in entries),
        images=verdict.images,
    )
