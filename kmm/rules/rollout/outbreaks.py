"""What many faults at once say, where one says nothing: the revision is bad, or no node is."""

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from kmm.rules.module.ledger import Group
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.model import NodePlan
from kmm.rules.rollout.admission import count

LEAST_NODES = 2
LEAST_SHARE = 0.2
"""Of a group's upgraded nodes. In a large fleet a few cards die during any rollout."""


class Suspicion(Enum):
    """How a faulty node bears on the spec's revision."""

    OUTDATED = auto()
    """It does not have it, so the cause may be common to all."""
    SUSPECT = auto()
    """It has passed its upgrade to it, and broken since."""
    CONFIRMED = auto()
    """And it has stayed so beyond the deadline."""


def suspicion_of(module: ResolvedModule, plan: NodePlan, *, outdated: bool) -> Suspicion | None:
    assignment = plan.decision.assignment
    if outdated:
        return Suspicion.OUTDATED
    if assignment is None or assignment.tried != "Passed":
        return None
    if assignment.unhealthy is None:
        return Suspicion.SUSPECT
    # With a retry, an administrator says that the faults so far are the nodes' own.
    return Suspicion.CONFIRMED if assignment.unhealthy.attempt == module.attempt else None


class Outbreak(NamedTuple):
    """Faults that cluster on a group's new revision."""

    group: Group
    nodes: list[str]
    is_confirmed: bool


def outbreak_in(
    group: Group, faulty: Mapping[Suspicion, Collection[str]], *, serving: int, outdated: int
) -> Outbreak | None:
    """`serving` nodes are healthy with the spec's revision, and `outdated` ones wait for it."""
    confirmed = [*faulty[Suspicion.CONFIRMED]]
    broken = [*confirmed, *faulty[Suspicion.SUSPECT]]

    def clusters(nodes: list[str]) -> bool:
        if len(nodes) < LEAST_NODES or not outdated:
            return False
        share, elsewhere = len(nodes) / (serving + len(broken)), len(faulty[Suspicion.OUTDATED])
        return share >= LEAST_SHARE and share > 2 * elsewhere / outdated

    if clusters(confirmed):
        return Outbreak(group, sorted(confirmed), is_confirmed=True)
    return Outbreak(group, sorted(broken), is_confirmed=False) if clusters(broken) else None


def max_unhealthy(module: ResolvedModule, total: int) -> int:
    """Return how many nodes may be faulty, and still be repaired."""
    policy = module.spec.repair
    return max(1, count(policy.max_unhealthy, total)) if policy else total
