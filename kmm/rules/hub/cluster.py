"""Where one selected cluster stands, before any cluster is given a turn."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

import msgspec

from kmm.api.hub import ManagedClusterModule
from kmm.api.ocm import ManagedCluster, ManifestWork
from kmm.rules.hub import delivery, turns
from kmm.rules.hub.catalog import Catalog, Offer
from kmm.rules.hub.claims import Claimed, read_claims
from kmm.rules.hub.delivery import Delivery, Offers
from kmm.rules.hub.feedback import Report, read_report
from kmm.rules.hub.revisions import History, SpecRevision
from kmm.rules.hub.turns import ClusterTurn, Pace
from kmm.rules.hub.works import ClusterAssignment, read_assignment


@dataclass(frozen=True, slots=True)
class Context:
    """What is the same for all the clusters of one ManagedClusterModule."""

    fleet: ManagedClusterModule
    history: History
    catalog: Catalog
    pace: Pace | None
    """None under the strategy All."""
    retry: str
    now: datetime

    @property
    def paused(self) -> bool:
        return self.fleet.spec.module_spec.upgrade_policy.paused


@dataclass(frozen=True, slots=True)
class Standing:
    cluster: ManagedCluster
    claimed: Claimed
    work: ManifestWork | None
    report: Report
    had: ClusterAssignment | None
    """What its ManifestWork holds."""
    kept: ClusterAssignment | None
    """What it gets without a turn."""
    upgraded: Delivery | None = None
    """What it gets with a turn, if the latest revision has anything for it yet."""
    offers: Offers = field(default_factory=dict)
    """Those of the latest revision."""
    earlier_offers: Offers = field(default_factory=dict)
    """Those of its own revision, for the kernels that it has no mapping for."""

    @property
    def name(self) -> str:
        return self.cluster.metadata.name

    @property
    def reachable(self) -> bool:
        return self.cluster.reachable

    @property
    def leaving(self) -> bool:
        """OCM is removing the cluster or its ManifestWork, which then takes no writes."""
        return self.cluster.metadata.deleting or bool(self.work and self.work.metadata.deleting)

    @property
    def turn(self) -> ClusterTurn | None:
        return self.kept.turn if self.kept else None

    @property
    def outdated(self) -> bool:
        """Whether a turn would change what its nodes get."""
        if self.upgraded is None:
            return False
        return self.kept is None or not self.kept.delivery.same_on_nodes(self.upgraded)

    @property
    def lacks_images(self) -> bool:
        """Whether some of the latest revision cannot be given to it yet."""
        have = self.upgraded.mappings if self.upgraded else {}
        lacking = (o.mapping != have.get(kernel) for kernel, o in self.offers.items() if o)
        return self.upgraded is None or any(lacking)

    @property
    def all_offers(self) -> Iterator[Offer]:
        return filter(None, (*self.offers.values(), *self.earlier_offers.values()))


def assess(context: Context, cluster: ManagedCluster, work: ManifestWork | None) -> Standing:
    claimed, report, had = read_claims(cluster), read_report(work), read_assignment(work)
    standing = Standing(cluster, claimed, work, report, had, kept=had)
    if had:
        turn = _follow_turn(context, had.turn, report, cluster.reachable)
        standing = replace(standing, kept=_take_back(context, standing, replace(had, turn=turn)))
    if not claimed.kernels:
        return standing

    latest, have = context.history.latest, standing.kept.delivery if standing.kept else None
    offers = delivery.offers_for(context.catalog, latest, claimed, have)
    upgraded = delivery.upgrade(context.catalog, latest, offers, have)
    standing = replace(standing, offers=offers, upgraded=upgraded)
    return _follow_kernels(context, standing, standing.kept) if standing.kept else standing


def start_with(context: Context, standing: Standing, revision: SpecRevision) -> Standing:
    """Give a new cluster an earlier revision, because the latest is not proven."""
    offers = delivery.offers_for(context.catalog, revision, standing.claimed, None)
    first = delivery.upgrade(context.catalog, revision, offers, None)
    if first and standing.upgraded:
        first = delivery.with_added_kernels(first, offers, standing.upgraded)
    return replace(
        standing, kept=ClusterAssignment(first) if first else None, earlier_offers=offers
    )


def _follow_turn(
    context: Context, turn: ClusterTurn | None, report: Report, reachable: bool
) -> ClusterTurn | None:
    history = context.history
    if turn is None or context.pace is None:
        return None
    if turn.succeeded and history.proven and turn.revision == history.proven.name:
        return turn  # That rollout is over, and what goes wrong now is no part of it.
    turn = msgspec.structs.replace(turn, received=turn.received or report.received)
    heard = report if reachable else None
    return turns.advance(turn, heard, context.pace, context.paused, context.now)


def _take_back(context: Context, standing: Standing, kept: ClusterAssignment) -> ClusterAssignment:
    """Withdraw an edit that a silent cluster never fetched, or it would start it out of turn."""
    turn = kept.turn
    if standing.reachable or turn is None or turn.received or turn.finished:
        return kept
    previous = context.history.by_name.get(turn.previous)
    if previous is None:
        return kept
    offers = delivery.offers_for(context.catalog, previous, standing.claimed, kept.delivery)
    # The cluster runs these images, though the hub has stopped looking after them.
    trusted = {k: offer and replace(offer, obstacle=None) for k, offer in offers.items()}
    before = delivery.upgrade(context.catalog, previous, trusted, None)
    return ClusterAssignment(before, None, kept.retry) if before else kept


def _follow_kernels(context: Context, standing: Standing, kept: ClusterAssignment) -> Standing:
    history, have = context.history, kept.delivery
    own = history.by_name.get(have.revision) or history.proven or history.latest
    offers = delivery.offers_for(context.catalog, own, standing.claimed, have)
    refreshed = delivery.refresh(have, offers)
    if standing.upgraded:
        refreshed = delivery.with_added_kernels(refreshed, offers, standing.upgraded)
    unmapped = {k: o for k, o in offers.items() if o and _awaits(o, have, k)}
    return replace(standing, kept=replace(kept, delivery=refreshed), earlier_offers=unmapped)


def _awaits(offer: Offer, have: Delivery, kernel: str) -> bool:
    old = have.mappings.get(kernel)
    return old is None or (old != offer.mapping and offer.differs_by_architecture(old))
