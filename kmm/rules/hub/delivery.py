"""The Module that one cluster gets.

A cluster either is upgraded to a revision, which may reload its nodes and so takes a turn, or is
refreshed: it keeps the driver that it has, and its mappings follow its kernels at once.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from kmm.api.loader import KernelMapping
from kmm.api.module import ModuleSpec
from kmm.rules.hub.catalog import Catalog, Offer
from kmm.rules.hub.claims import Claimed
from kmm.rules.hub.revisions import SpecRevision

Offers = Mapping[str, Offer | None]
"""By kernel."""


@dataclass(frozen=True, slots=True)
class Delivery:
    revision: str
    namespace: str
    spec: ModuleSpec
    """Never paused."""

    @property
    def mappings(self) -> dict[str, KernelMapping]:
        loader = self.spec.module_loader
        return {each.literal: each for each in loader.container.kernel_mappings} if loader else {}

    @property
    def withheld(self) -> tuple[str, ...]:
        loader = self.spec.module_loader
        return loader.container.kernels_awaiting_images if loader else ()

    def with_mappings(
        self, mappings: Mapping[str, KernelMapping], withheld: Iterable[str]
    ) -> "Delivery":
        return self._with(
            kernel_mappings=tuple(mappings[kernel] for kernel in sorted(mappings)),
            kernels_awaiting_images=tuple(sorted(set(withheld) - mappings.keys())),
        )

    def same_but_for_mappings(self, other: "Delivery") -> bool:
        ours, theirs = (
            each._with(kernel_mappings=(), fallback_kernel_mappings=(), kernels_awaiting_images=())
            for each in (self, other)
        )
        return (ours.namespace, ours.spec) == (theirs.namespace, theirs.spec)

    def same_on_nodes(self, other: "Delivery") -> bool:
        return self.mappings == other.mappings and self.same_but_for_mappings(other)

    def _with(self, **fields: object) -> "Delivery":
        loader = self.spec.module_loader
        if loader is None:
            return self
        loader = replace(loader, container=replace(loader.container, **fields))
        return Delivery(self.revision, self.namespace, replace(self.spec, module_loader=loader))


def offers_for(
    catalog: Catalog, revision: SpecRevision, claimed: Claimed, have: Delivery | None
) -> Offers:
    kernels = dict(claimed.kernels)
    if claimed.full and have:
        # A kernel that is not named may only have lost its place in the claim.
        usual = next(iter(kernels.values()))
        kernels = dict.fromkeys(have.mappings, usual) | kernels
    return {kernel: catalog.offer(revision, kernel, kernels[kernel]) for kernel in kernels}


def upgrade(
    catalog: Catalog, revision: SpecRevision, offers: Offers, have: Delivery | None
) -> Delivery | None:
    """Return as much of the revision as has its images, or None if that is no Module to give."""
    spec = revision.snapshot.module_spec
    if spec.module_loader is None:
        return Delivery(revision.name, revision.snapshot.spoke_namespace, spec)
    loader = replace(spec.module_loader, container=catalog.spoke_container(revision))
    bare = Delivery(
        revision.name, revision.snapshot.spoke_namespace, replace(spec, module_loader=loader)
    )
    mappings, had = {}, have.mappings if have else {}
    for kernel, offer in offers.items():
        if offer and (offer.obstacle is None or offer.mapping == had.get(kernel)):
            mappings[kernel] = offer.mapping
        elif offer and have and kernel in had:
            if not bare.same_but_for_mappings(have):
                return None  # Nobody asked for the old image with the new parameters or plugin.
            mappings[kernel] = had[kernel]
    withheld = (kernel for kernel, offer in offers.items() if offer)
    return bare.with_mappings(mappings, withheld) if mappings else None


def refresh(have: Delivery, offers: Offers) -> Delivery:
    """Follow the cluster's kernels, given the offers of the revision that it has."""
    mappings, withheld, had = {}, [], have.mappings
    for kernel, offer in offers.items():
        old = had.get(kernel)
        if offer and not offer.obstacle and (old is None or offer.differs_by_architecture(old)):
            mappings[kernel] = offer.mapping
        elif old:
            mappings[kernel] = old
        # A node may be loading by the fallback, and should not be stopped for a mere look.
        elif offer and (kernel in have.withheld or not offer.looking):
            withheld.append(kernel)
    # A spoke refuses a Module with no mappings.
    return have.with_mappings(mappings or had, withheld)


def with_added_kernels(kept: Delivery, own: Offers, upgraded: Delivery) -> Delivery:
    """Give a cluster an edit without a turn if all it does there is to serve unserved kernels."""
    added = {
        kernel: mapping
        for kernel, mapping in upgraded.mappings.items()
        if kernel not in kept.mappings and is_unserved(own.get(kernel))
    }
    if not added:
        return kept
    extended = kept.with_mappings(kept.mappings | added, kept.withheld)
    return extended if extended.same_on_nodes(upgraded) else kept


def is_unserved(offer: Offer | None) -> bool:
    return offer is None or (offer.obstacle is not None and offer.obstacle.state.failed)
