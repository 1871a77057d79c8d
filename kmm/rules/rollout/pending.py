"""The nodes that wait for their turn in a rollout."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from informers.resource import Key
from kmm.api.rollout import RepairStep
from kmm.rules.module.revisions import NOTHING, NodeRevision


class Urgency(IntEnum):
    """Which nodes a rollout admits first."""

    TAKE_BACK = auto()
    UNVERIFIED = auto()
    REPAIR = auto()
    BROKEN = auto()
    """It has no working driver, and so nothing to lose."""
    UPGRADE = auto()
    POOR_WITNESS = auto()
    """It is unhealthy, or would be a canary and lacks devices, so it could prove nothing."""


class Pending(NamedTuple):
    """A node that a rollout could admit now."""

    urgency: Urgency
    zone: str = ""
    """Its value of the topologyKey."""
    fallback: NodeRevision = NOTHING
    interrupts: tuple[Key, ...] = ()
    """The other Modules that its upgrade takes out of service."""
    canary: bool = False
    """Its goal is unproven for its group."""
    has_booted: bool = False
    """It loads nothing until it is admitted or refused."""
    repair: RepairStep | None = None


class PendingNodes(Mapping[str, Pending]):
    """By name, and also in batches, so that a rollout need not rank thousands to admit a few."""

    def __init__(self, nodes: Mapping[str, Pending] | None = None) -> None:
        self._by_name: dict[str, Pending] = {}
        self._batches: dict[Pending, list[str]] = {}
        for name, pending in (nodes or {}).items():
            self.file(name, pending)

    def __getitem__(self, name: str) -> Pending:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def batches(self) -> Iterable[Sequence[str]]:
        """The nodes of a batch are sorted, and differ only in what they would go back to."""
        return self._batches.values()

    def kinds(self) -> Iterable[Pending]:
        return self._batches.keys()

    def file(self, name: str, pending: Pending | None) -> None:
        if before := self._by_name.pop(name, None):
            batch = _batch_of(before)
            names = self._batches[batch]
            del names[bisect_left(names, name)]
            if not names:
                del self._batches[batch]
        if pending:
            self._by_name[name] = pending
            insort(self._batches.setdefault(_batch_of(pending), []), name)

    def copy(self) -> "PendingNodes":
        copied = PendingNodes()
        copied._by_name = self._by_name.copy()
        copied._batches = {batch: names.copy() for batch, names in self._batches.items()}
        return copied


def _batch_of(pending: Pending) -> Pending:
    return pending._replace(fallback=NOTHING)
