"""What the rollout reconciler knows of a Module's nodes. It reads only the caches."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from controllers.rollout.plan import Observation
from controllers.state.caches import Caches
from controllers.state.earlier_formats import migrate_revision
from controllers.state.results import NodeResults
from informers.resource import Key
from kmm.api.core import Node
from kmm.rules import taints
from kmm.rules.module.ledger import group_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver
from kmm.rules.node.assignment import Assignment, Draining, NoVerdict, assignment_of
from kmm.rules.rollout.admission import Budget, InFlight, RolloutNodes, max_unavailable
from kmm.rules.rollout.outbreaks import Outbreak, Suspicion, max_unhealthy, outbreak_in
from kmm.rules.rollout.outcome import Evidence
from kmm.rules.rollout.summary import ModuleSummary, Trait
from kmm.rules.rollout.turns import is_marked_for_removal
from kmm.rules.states import State

Promised = Mapping[Key, Collection[str]]
"""By Module: the nodes that it has admitted in a status that is still being written."""


def observe(
    caches: Caches,
    results: NodeResults,
    module: ResolvedModule,
    promised: Promised | None = None,
) -> Observation:
    key = module.key
    # The assignments come from the Nodes themselves, since a summary can be a moment behind them.
    nodes = {node.metadata.name: node for node in caches.nodes_in_rollout[key]}
    assignments = {n: found for n, node in nodes.items() if (found := assignment_of(node, key))}
    with results.summary(module) as summary:
        traits, listed = summary.traits, (*assignments, *module.upgrades)
        waiting_for = {n: summary.results[n].waiting_for for n in listed if n in summary.results}
        pending, held = summary.pending.copy(), set(traits.get(Trait.REMOVAL_HELD, ()))
        total, awaiting_boot = traits.count(Trait.ASSIGNED), Trait.AWAITS_BOOT in traits
        assigned = set(traits.get(Trait.ASSIGNED, ())) if held else set()
        beginning = set(traits.get(Trait.UPGRADING, ()))
        serving = {revision: len(names) for revision, names in summary.serving.items()}
        blocked = {n for n in assignments if n in summary.results and summary.results[n].blocked}
        by_edit = Trait.DESELECTED_BY_EDIT in traits
        outbreak = _outbreak(module, summary) if module.rolling else None
        has_served = Trait.HAS_SERVED in traits
        evidence = Evidence(serving, set(summary.outdated), has_served, outbreak=outbreak)
        faulty = traits.count(Trait.FAULTY) if Trait.UNHEALTHY in traits else 0
        samples = {
            k: min(names) for k, names in summary.serving.items() if k[1] not in module.stored
        }
    sampled = {k: caches.nodes.get(Key("", name)) for k, name in samples.items()}
    lost = {k: caches.snapshot(node).plan(key).revision for k, node in sampled.items() if node}
    evidence = replace(evidence, lost={k: each for k, each in lost.items() if each.id == k[1]})
    upgrading = {name: each for name, each in assignments.items() if each.upgrade}
    verdicts = {name: each.verdict for name, each in assignments.items()}
    yielded = {n: v.retry_at for n, v in verdicts.items() if isinstance(v, NoVerdict) and v.yielded}
    in_rollout = RolloutNodes(
        total=total,
        in_flight={
            n: _in_flight(caches, module, nodes[n], each, n in blocked)
            for n, each in upgrading.items()
        },
        tainted=beginning | {n for n, node in nodes.items() if taints.upgraded_by(node) == key},
        deferred={name: each.retry_at for name, each in assignments.items() if each.retry_at},
        pending=pending,
        awaiting_boot=awaiting_boot,
        waiting_for=waiting_for,
        busy=_busy(caches, module) if pending else set(),
        yielded=yielded,
        budgets=_budgets(caches, results, promised or {}) if pending else {},
        too_many_unhealthy=bool(module.spec.repair) and faulty > max_unhealthy(module, total),
        in_doubt=outbreak is not None,
    )
    migrating = any(caches.migrated(node) is not node for node in nodes.values())
    nodes |= {name: node for name in held if (node := caches.nodes.get(Key("", name)))}
    revisions = [*map(migrate_revision, caches.revisions_of[key])]
    return Observation(
        module,
        revisions,
        in_rollout,
        assignments,
        evidence,
        nodes,
        held,
        assigned,
        by_edit,
        migrating,
    )


def _outbreak(module: ResolvedModule, summary: ModuleSummary) -> Outbreak | None:
    found = []
    for group in sorted({g for g, its in summary.faults if its is not Suspicion.OUTDATED}):
        faulty = {each: summary.faults.get((group, each), ()) for each in Suspicion}
        # A node that has opted out keeps no rollout under way.
        outdated = (summary.results[name].reason for name in summary.outdated.get(group, ()))
        waiting = sum(each.state is not State.OPTED_OUT for each in outdated)
        serving = summary.serving.count((group, module.revision_id))
        found.append(outbreak_in(group, faulty, serving=serving, outdated=waiting))
    return max(filter(None, found), key=lambda each: each.is_confirmed, default=None)


def _in_flight(
    caches: Caches, module: ResolvedModule, node: Node, its: Assignment, blocked: bool
) -> InFlight:
    zone, up = node.metadata.labels.get(module.policy.topology_key, ""), node.up_since is not None
    hung = False
    if not (up or is_marked_for_removal(node) or node.spec.unschedulable) and its.reloading:
        snapshot = caches.snapshot(node)
        worker, loaded = snapshot.view(module.key).worker, snapshot.plan(module.key).loaded
        hung = same_driver(
            worker.entry if worker and worker.action == "Load" else loaded, its.revision
        )
    phase = its.upgrade.phase if its.upgrade and blocked and its.can_be_released else None
    blocked_since = phase.tainted_at if isinstance(phase, Draining) else None
    return InFlight(its, group_of(node), zone, up, hung, blocked_since)


def _busy(caches: Caches, module: ResolvedModule) -> set[str]:
    """Name the nodes with users, as far as that is known without a look at each."""
    dra, resources, selector = module.spec.dra, module.resource_names, module.pod_selector
    is_unknown = module.spec.device_plugin is not None and not resources
    using = {
        pod.spec.node_name
        for pod in caches.census.pods.all()
        if pod.extended_resources.intersection(resources)
        or (is_unknown and pod.extended_resources)
        or (selector and selector.matches(pod.metadata.labels))
    }
    return using | (caches.nodes_using(dra.driver_name) if dra else set())


def _budgets(caches: Caches, results: NodeResults, promised: Promised) -> dict[Key, Budget]:
    """Return the budgets of all rolling Modules.

    A Module is unavailable where it is upgraded itself, and where another's upgrade takes it out.
    """
    keys = (each.metadata.key for each in caches.modules.all())
    rolling = [module for module in map(caches.resolve, keys) if module.rolling]
    if len(rolling) == 1:
        return {}
    unavailable: dict[Key, set[str]] = {module.key: set() for module in rolling}
    for module in rolling:
        admitted = {*module.upgrades, *promised.get(module.key, ())}
        for name, interrupted in _interruptions(caches, results, module.key, admitted).items():
            for key in unavailable.keys() & {module.key, *interrupted}:
                unavailable[key].add(name)
    budgets = {}
    for module in rolling:
        with results.as_it_is(module.key) as summary:
            total = summary.traits.count(Trait.ASSIGNED) if summary else 0
        most = max_unavailable(module.policy, total)
        budgets[module.key] = Budget(most, frozenset(unavailable[module.key]))
    return budgets


def _interruptions(
    caches: Caches, results: NodeResults, key: Key, admitted: Collection[str]
) -> dict[str, Collection[Key]]:
    """By admitted node: the other Modules that this one's upgrade takes out of service there."""
    found: dict[str, Collection[Key]] = {}
    for name in admitted:
        result = results.result(key, name)
        found[name] = result.pending.interrupts if result and result.pending else ()
    for node in caches.nodes_in_rollout[key]:
        if (assignment := assignment_of(node, key)) and assignment.upgrade:
            found[node.metadata.name] = assignment.upgrade.before.dependents
    return found
