"""One pass of the node reconciler and one of the rollout's, by the manager's own pure plans.

Only what the reconcilers do with caches and with the API server is restated here.
"""

from functools import cache, lru_cache

from msgspec.structs import replace

from controllers.node import observe as node_observe
from controllers.node.plan import plan_work
from controllers.rollout.plan import Observation, plan_rollout
from kmm import labels
from kmm.api.core import NODES
from kmm.api.revision import REVISIONS
from kmm.manifests.settings import Settings
from kmm.rules.module.conditions import conditions
from kmm.rules.module.ledger import Page, group_of, page_of
from kmm.rules.module.revisions import same_driver
from kmm.rules.node.assignment import Assignment, assignment_of
from kmm.rules.node.model import StartPull, StartWorker, StopMode, StopPod
from kmm.rules.node.node_taints import with_annotations
from kmm.rules.rollout.admission import InFlight, RolloutNodes
from kmm.rules.rollout.node_upgrade import Readings, is_upgrading
from kmm.rules.rollout.outcome import Evidence
from kmm.rules.rollout.summary import ModuleSummary, NodeResult, Trait, result_of
from kmm.rules.states import Reason
from tests.search.clock import LONG_AGO, NOW, without_history
from tests.search.objects import KEY, resolved, revisions_of, snapshot
from tests.search.world import BOOT, Frozen, Worker

SETTINGS = Settings("worker", "", "", 0, "", "", 0)


class Report(Frozen):
    """What the rollout reconciler reads of a node."""

    name: str
    result: NodeResult = NodeResult()
    assignment: Assignment | None = None
    in_flight: InFlight | None = None
    is_tainted: bool = False
    is_busy: bool = False


@cache
def _seen_from(stored, name):
    """Leave out what a node's plan does not read, so that more states share that plan."""
    revisions = tuple(
        (revision, number, Page(tuple(replace(each, node="") for each in page.findings)))
        for revision, number, page in stored.revisions
    )
    rollout = stored.rollout if resolved(stored).rollout else None
    own = tuple(each for each in rollout.nodes if each.node == name) if rollout else ()
    return stored.but(revisions=revisions, rollout=rollout and replace(rollout, nodes=own))


@lru_cache(8)
def _snapshot(stored, machine):
    return snapshot(stored, machine)


def reconcile_node(stored, machine, group_offers):
    """Return the node once the pass's writes are made. `group_offers`: some node of it serves."""
    return _reconcile_node(_seen_from(stored, machine.name), machine, group_offers)


@cache
def _reconcile_node(stored, machine, group_offers):
    seen = _snapshot(stored, machine)
    best = int(group_offers and seen.plan(KEY).turn is not None)
    readings = {KEY: Readings(best_in_group=best)} if is_upgrading(seen, KEY) else {}
    observation = node_observe.Observation(seen.node, seen, [KEY], readings)
    work = plan_work(observation, SETTINGS, NOW, LONG_AGO)
    plan = work.plans[KEY]
    machine = machine.but(wanted=plan.wanted, recorded=plan.recorded)
    for write in work.writes:
        if write.request.resource is NODES:
            machine = _patched(machine, seen.node, write.request.body)
    for step in plan.steps:
        machine = _after_step(machine, step)
    return machine


def _patched(machine, node, body):
    metadata, name = body.get("metadata", {}), labels.node_assignment(*KEY)
    node = with_annotations(node, metadata.get("annotations", {}))
    have = dict(machine.labels) | metadata.get("labels", {})
    return machine.but(
        labels=frozenset(each for each in have.items() if each[1] is not None),
        annotations=frozenset(e for e in node.metadata.annotations.items() if e[0] != name),
        assignment=without_history(assignment_of(node, KEY)),
        is_tainted=bool(body.get("spec", {"taints": node.spec.taints})["taints"]),
    )


def _after_step(machine, step):
    match step:
        case StartWorker(action, entry):
            return machine.but(worker=Worker(action, replace(entry, boot_id=BOOT)))
        case StartPull():
            return machine.but(pulled=step)
        case StopPod(pod) if pod.metadata.name == "Pull":
            return machine.but(pulled=None)
        case StopPod(mode=StopMode.CANCEL):
            return machine.but(worker=machine.worker.but(is_cancelled=True))
        case StopPod(finished=finished):
            return machine.but(worker=None if finished else machine.worker.but(is_deleted=True))


def report(stored, machine):
    """Return the node's state, and its report."""
    return _report(_seen_from(stored, machine.name), machine)


@cache
def _report(stored, machine):
    seen, stored_assignment = _snapshot(stored, machine), machine.assignment
    found = result_of(seen, KEY)
    result = NodeResult(
        traits=tuple(each for each in found.traits if each in (Trait.ASSIGNED, Trait.HAS_SERVED)),
        serves_with=found.serves_with,
        outdated_in=found.outdated_in,
        pending=found.pending,
    )
    upgrade = stored_assignment and stored_assignment.upgrade
    is_indexed = upgrade or machine.is_tainted or (stored_assignment and stored_assignment.verdict)
    return found.reason.state, Report(machine.name).but(
        result=result,
        assignment=stored_assignment if is_indexed else None,
        in_flight=_in_flight(seen, machine) if upgrade else None,
        is_tainted=machine.is_tainted or Trait.UPGRADING in found.traits,
        is_busy=machine.has_job and found.pending is not None,
    )


def _in_flight(seen, machine):
    worker, its = machine.worker, machine.assignment
    loads = worker.entry if worker and worker.action == "Load" else seen.plan(KEY).loaded
    is_down = not (machine.up or machine.is_leaving)
    hung = is_down and its.reloading and same_driver(loads, its.revision)
    return InFlight(its, group_of(seen.node), "", machine.up, hung)


@cache
def reconcile_rollout(stored, reports):
    """Return the Module and its ControllerRevisions once the pass's writes are made."""
    summary = ModuleSummary()
    for each in reports:
        summary.file(each.name, each.result)
    assignments = {each.name: each.assignment for each in reports if each.assignment}
    nodes = RolloutNodes(
        total=summary.traits.count(Trait.ASSIGNED),
        in_flight={each.name: each.in_flight for each in reports if each.in_flight},
        tainted=[each.name for each in reports if each.is_tainted],
        deferred={name: each.retry_at for name, each in assignments.items() if each.retry_at},
        pending=summary.pending,
        busy={each.name for each in reports if each.is_busy},
    )
    serving = {revision: len(names) for revision, names in summary.serving.items()}
    evidence = Evidence(serving, set(summary.outdated), Trait.HAS_SERVED in summary.traits)
    seen = Observation(resolved(stored), revisions_of(stored), nodes, assignments, evidence)
    for write in plan_rollout(seen, NOW).writes:
        stored = _after_write(stored, write.request)
    return stored


def _after_write(stored, patch):
    if patch.status:
        rollout = patch.body["status"]["rollout"]
        return stored.but(rollout=replace(rollout, nodes=tuple(map(_as_order, rollout.nodes))))
    annotations = patch.body["metadata"]["annotations"]
    if patch.resource is not REVISIONS:
        return stored.but(abort=annotations[labels.ROLLOUT_ABORT])
    meta = replace(patch.obj.metadata, annotations=annotations)
    written = page_of(replace(patch.obj, metadata=meta))
    revisions = ((n, number, written if n == meta.name else p) for n, number, p in stored.revisions)
    return stored.but(revisions=tuple(revisions))


def _as_order(listed):
    """Drop what only describes an upgrade, so that the passes which update that are no steps."""
    phase = "Reloading" if listed.phase == "Verifying" else listed.phase
    return replace(listed, phase=phase, devices=None, started_at=None, healthy_since=None)


@cache
def says_ready(stored, states):
    """Whether the Module's status would have the condition Ready."""
    reasons = {Reason(state): ["some"] for state in states}
    found = conditions(resolved(stored), (), reasons, f"{NOW:%FT%TZ}")
    return any((each.type, each.status) == ("Ready", "True") for each in found)
