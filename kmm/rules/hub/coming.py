"""The images for the kernels that a cluster's nodes have installed and do not run yet.

The hub makes them and changes nothing in the cluster's Module, whose fallback mappings name them.
So a coming kernel takes no turn, fails no cluster and holds up no rollout.
"""

from collections.abc import Iterable, Mapping, Sequence

from kmm.rules.hub.catalog import Offer
from kmm.rules.hub.claims import read_coming
from kmm.rules.hub.cluster import Context, Standing
from kmm.rules.hub.delivery import offers_for
from kmm.rules.hub.revisions import SpecRevision
from kmm.rules.hub.states import ClusterFinding, ClusterState
from kmm.rules.module.conditions import Problem, name_by_detail

CONDITION = "ComingImagesReady"


def offers(context: Context, standing: Standing) -> list[Offer]:
    """Return those of each revision that the cluster may have by the time that a node boots."""
    history = context.history
    revisions = filter(None, (history.latest, _own(context, standing), history.proven))
    return [offer for revision in revisions for offer in _offers(context, standing, revision)]


def obstacles(context: Context, standings: Iterable[Standing]) -> dict[ClusterFinding, list[str]]:
    found: dict[ClusterFinding, list[str]] = {}
    for standing in standings:
        for offer in _offers(context, standing, _own(context, standing)):
            if offer.obstacle:
                found.setdefault(offer.obstacle, []).append(standing.name)
    return found


def findings(lacking: Mapping[ClusterFinding, Sequence[str]]) -> list[Problem]:
    lines = [
        Problem(state, name_by_detail(details, "cluster"), state.failed)
        for state in ClusterState
        if (
            details := {
                each.detail: names for each, names in lacking.items() if each.state is state
            }
        )
    ]
    return lines or [Problem("NoneMissing", "no coming kernel that has a mapping lacks its image")]


def _own(context: Context, standing: Standing) -> SpecRevision:
    history, kept = context.history, standing.kept
    return history.by_name.get(kept.delivery.revision if kept else "", history.latest)


def _offers(context: Context, standing: Standing, revision: SpecRevision) -> list[Offer]:
    if not context.fleet.spec.module_spec.prepares_kernels:
        return []
    found = offers_for(context.catalog, revision, read_coming(standing.cluster), None)
    return [offer for offer in found.values() if offer]
