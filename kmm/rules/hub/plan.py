"""The hub's writes for one ManagedClusterModule. `kmm hub status` uses the same plan."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from informers.writes import Action, Write, add_finalizer, release
from kmm import labels
from kmm.api.hub import MANAGED_CLUSTER_MODULES, FleetRevision, FleetRollout, ManagedClusterModule
from kmm.api.images import ImageSpec, ModuleImagesConfig
from kmm.api.ocm import ManagedCluster, ManifestWork
from kmm.rules import names
from kmm.rules.hub import coming, image_configs, removals, rollout, turns
from kmm.rules.hub.catalog import Catalog
from kmm.rules.hub.cluster import Context, Standing, assess
from kmm.rules.hub.delivery import offers_for
from kmm.rules.hub.feedback import read_report
from kmm.rules.hub.removals import Departure
from kmm.rules.hub.results import ClusterResult, describe
from kmm.rules.hub.revisions import is_orphaning, plan_history, read_history
from kmm.rules.hub.rollout import Gate
from kmm.rules.hub.states import ClusterFinding
from kmm.rules.hub.turns import Pace
from kmm.rules.hub.works import plan_work, selector_was_edited


@dataclass(frozen=True, slots=True)
class FleetView:
    """All that the hub has observed for one ManagedClusterModule."""

    fleet: ManagedClusterModule
    namespace: str
    """The hub's own."""
    clusters: Sequence[ManagedCluster]
    """All of them, selected or not."""
    works: Mapping[str, ManifestWork]
    """By cluster."""
    revisions: Sequence[FleetRevision]
    images: ModuleImagesConfig | None
    hub_architectures: Collection[str]
    now: datetime
    unreadable_clusters: Collection[str] = ()


@dataclass(frozen=True, slots=True)
class FleetPlan:
    writes: list[Write]
    results: list[ClusterResult]
    gate: Gate
    rollout: FleetRollout | None
    seconds_until_due: float | None
    """Until a soak, a deadline or the wait for a removal ends."""
    coming: Mapping[ClusterFinding, list[str]] = field(default_factory=dict)
    """The clusters that lack an image for a coming kernel, by cause."""


def plan_fleet(view: FleetView) -> FleetPlan:
    if view.fleet.metadata.deleting:
        return _plan_deletion(view)
    fleet, selected = view.fleet, selected_clusters(view.fleet, view.clusters)
    context = _context(view, len(selected))
    assessed = [assess(context, each, view.works.get(each.metadata.name)) for each in selected]
    gate, standings, complete = rollout.roll_out(context, assessed)

    departures = _departures(view, standings)
    permission = removals.decide(fleet, departures, view.works, view.now)
    held = {each.cluster for each in departures if not each.begun} - {*permission.granted}
    departing = {each.cluster for each in departures}
    staying = [each for each in standings if each.name not in departing]

    history = context.history
    images = filter(context.catalog.can_look_for, _images(context, standings))
    guard = add_finalizer(MANAGED_CLUSTER_MODULES, fleet, labels.FLEET_FINALIZER)
    writes = [
        *(Write(request, [fleet.metadata.key]) for request in guard),
        *plan_history(fleet, view.namespace, history, set(_in_use(view, standings)), complete),
        *image_configs.plan_shared(fleet, view.namespace, view.images, images),
        *_plan_works(context, staying),
        *removals.plan_log(fleet, departures, permission.log),
        *_plan_removals(view, [each for each in departures if each.cluster not in held]),
    ]
    results = [describe(context, gate, each) for each in staying] + [
        removals.describe(fleet, each, permission.refusal if each.cluster in held else "")
        for each in departures
    ]
    proven = history.proven.name if history.proven else ""
    state = FleetRollout(history.latest.name, proven, gate.canary_passed, gate.halted)
    due = [*_turns_due(context, standings), *removals.due_times(permission.log)]
    seconds = min(((at - view.now).total_seconds() for at in due if at > view.now), default=None)
    lacking = coming.obstacles(context, staying)
    return FleetPlan(writes, results, gate, state if context.pace else None, seconds, lacking)


def _plan_deletion(view: FleetView) -> FleetPlan:
    """It reads nothing of the spec, which need not be valid."""
    fleet = view.fleet
    view = replace(view, works={}) if is_orphaning(fleet, view.revisions) else view
    cause = "the ManagedClusterModule is being deleted"
    departures = [Departure(work, cause) for work in _attached(view).values()]
    writes = list(_plan_removals(view, departures))
    if all(work.metadata.deleting for work in view.works.values()):
        done = release(MANAGED_CLUSTER_MODULES, fleet, labels.FLEET_FINALIZER)
        writes += [Write(request, [fleet.metadata.key]) for request in done]
    results = [removals.describe(fleet, each, "") for each in departures]
    return FleetPlan(writes, results, Gate(canary_passed=False), None, None)


def selected_clusters(
    fleet: ManagedClusterModule, clusters: Sequence[ManagedCluster]
) -> list[ManagedCluster]:
    matching = (c for c in clusters if names.matches(fleet.spec.selector, c.metadata.labels))
    return sorted(matching, key=lambda each: each.metadata.name)


def works_by_cluster(
    fleet: ManagedClusterModule, labelled: Iterable[ManifestWork]
) -> dict[str, ManifestWork]:
    return {w.metadata.namespace: w for w in labelled if w.metadata.name == fleet.metadata.name}


def _context(view: FleetView, clusters: int) -> Context:
    fleet, strategy = view.fleet, view.fleet.spec.rollout_strategy
    states = image_configs.known_states(fleet, view.images)
    return Context(
        fleet,
        read_history(fleet, view.revisions),
        Catalog(fleet.metadata.name, states, view.hub_architectures),
        Pace.of(strategy.progressive, clusters) if strategy.type == "Progressive" else None,
        fleet.metadata.annotations.get(labels.ROLLOUT_RETRY, ""),
        view.now,
    )


def _images(context: Context, standings: Sequence[Standing]) -> Iterator[ImageSpec]:
    """Where several entries share a name, the latest revision's comes first."""
    offers = [offer for each in standings for offer in each.offers.values()]
    offers += [offer for each in standings for offer in each.earlier_offers.values()]
    proven = context.history.proven
    for each in standings:
        # Until a spoke's rollout has passed, it gives a node on a new kernel its proven driver.
        if proven and each.kept and each.kept.delivery.revision != proven.name:
            offers += offers_for(context.catalog, proven, each.claimed, None).values()
    offers += [offer for each in standings for offer in coming.offers(context, each)]
    return (image for offer in offers if offer for image in offer.images)


def _in_use(view: FleetView, standings: Sequence[Standing]) -> Iterator[str]:
    for work in view.works.values():
        yield work.metadata.annotations.get(labels.FLEET_REVISION, "")
    for standing in standings:
        for assignment in filter(None, (standing.had, standing.kept)):
            yield assignment.delivery.revision
            if assignment.turn and not assignment.turn.received:
                yield assignment.turn.previous


def _attached(view: FleetView) -> dict[str, ManifestWork]:
    """Return the ManifestWorks whose ManagedClusters exist."""
    known = {*(each.metadata.name for each in view.clusters), *view.unreadable_clusters}
    return {cluster: work for cluster, work in sorted(view.works.items()) if cluster in known}


def _departures(view: FleetView, standings: Sequence[Standing]) -> list[Departure]:
    selected = {each.name: each for each in standings}
    departures = []
    for cluster, work in _attached(view).items():
        if standing := selected.get(cluster):
            had, kept = standing.had, standing.kept
            if had and kept and had.delivery.namespace != kept.delivery.namespace:
                cause = "its Module moves to another namespace"
                departures.append(Departure(work, cause, always_held=_may_serve(work)))
        elif cluster not in view.unreadable_clusters:
            emptied = not selected and selector_was_edited(view.fleet, work) and _may_serve(work)
            departures.append(Departure(work, "it is no longer selected", always_held=emptied))
    return departures


def _may_serve(work: ManifestWork) -> bool:
    report = read_report(work)
    return report.nodes is None or report.selects_nodes


def _plan_removals(view: FleetView, permitted: Sequence[Departure]) -> Iterator[Write]:
    for departure in permitted:
        yield from removals.plan_removal(view.fleet, departure)
    for cluster in sorted(view.works.keys() - _attached(view).keys()):
        yield from removals.plan_detached(view.fleet, view.works[cluster])


def _plan_works(context: Context, standings: Sequence[Standing]) -> Iterator[Write]:
    for each in standings:
        if each.kept and not each.leaving:
            actions = _actions(context, each)
            if write := plan_work(context.fleet, each.cluster, each.work, each.kept, actions):
                yield write


def _actions(context: Context, standing: Standing) -> list[Action]:
    had, kept = standing.had, standing.kept
    assert kept is not None
    if had == kept:
        return []
    fields = {
        "managed_cluster_module": context.fleet.metadata.name,
        "cluster": standing.name,
        "revision": kept.delivery.revision,
    }
    if had is None:
        return [Action("deliver Module", "the cluster is selected and has a served kernel", fields)]
    before, turn = had.turn, kept.turn
    if before and not turn and not standing.reachable and context.pace:
        return [Action("withdraw edit", "the cluster went silent before it fetched it", fields)]
    if had.delivery.revision != kept.delivery.revision or had.retry != kept.retry:
        reason = "it is the cluster's turn" if turn and turn.is_open else "it needs no turn"
        return [Action("update cluster", reason, fields)]
    if had.delivery != kept.delivery:
        return [Action("update mappings", "the cluster's kernels or their images changed", fields)]
    if before and turn and turn.failure and not before.failure:
        return [Action("count cluster as failed", turn.failure, fields)]
    if before and turn and turn.succeeded and not before.succeeded:
        return [Action("end turn", "the cluster is healthy", fields)]
    return []


def _turns_due(context: Context, standings: Sequence[Standing]) -> Iterator[datetime]:
    for turn in (each.turn for each in standings if each.turn and each.turn.is_open):
        if context.pace and (due := turns.due_at(turn, context.pace)):
            yield due
