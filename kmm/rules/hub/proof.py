"""Whether the clusters have shown that the latest revision works."""

from collections.abc import Mapping, Sequence

from kmm.rules.hub.claims import Architectures
from kmm.rules.hub.cluster import Context, Standing
from kmm.rules.hub.revisions import SpecRevision
from kmm.rules.module.revisions import id_of, same_driver, snapshot_of


def canary_passed(context: Context, standings: Sequence[Standing]) -> bool:
    latest, proven = context.history.latest, context.history.proven
    if proven and proven.name == latest.name:
        return True
    turns = (each.turn for each in standings)
    if any(t and t.revision == latest.name and t.succeeded and t.upgraded_a_node for t in turns):
        return True
    # Where no node can be upgraded, the most that a cluster can show is that it stays healthy.
    nothing_to_upgrade = proven is None or not _reloads_a_node(context, proven, standings)
    return nothing_to_upgrade and any(map(serves_latest, standings))


def serves_latest(standing: Standing) -> bool:
    """Whether nodes of the cluster are healthy with all that the latest revision has for them."""
    report, turn, had = standing.report, standing.turn, standing.had
    if not (had and standing.upgraded and had.delivery.same_on_nodes(standing.upgraded)):
        return False
    # A Go spoke's counts may be those from before an edit.
    credible = standing.reachable and (report.has_conditions or turn is None)
    soaked = turn is None or turn.succeeded
    serving = report.healthy and report.serves_nodes and not standing.lacks_images
    return credible and soaked and serving


def _reloads_a_node(context: Context, old: SpecRevision, standings: Sequence[Standing]) -> bool:
    """Whether a spoke would tell the latest revision from the old one on a node that it serves."""
    both = (old, context.history.latest)
    before, after = (id_of(snapshot_of(each.snapshot.module_spec)) for each in both)
    if before.plugin != after.plugin or bool(before.driver) != bool(after.driver):
        return True
    for kernel in {each for standing in standings for each in _kernels(standing).items()}:
        was, now = (context.catalog.offer(revision, *kernel) for revision in both)
        # A node keeps its driver when its mapping goes, and has none to lose when one comes.
        if was and now and not all(map(same_driver, was.drivers, now.drivers)):
            return True
    return False


def _kernels(standing: Standing) -> Mapping[str, Architectures]:
    """A cluster whose claim is lost or full may still run any kernel that it has a mapping for."""
    mapped = standing.kept.delivery.mappings if standing.kept else {}
    return {**dict.fromkeys(mapped, ()), **standing.claimed.kernels}
