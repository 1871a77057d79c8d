"""kmm hub status, pause, resume, retry and approve"""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import click
from rich.text import Text

from informers.resource import Key, Resource, T, Value
from informers.transport import ApiError
from kmm import labels
from kmm.api.core import NODES
from kmm.api.hub import FLEET_REVISIONS, MANAGED_CLUSTER_MODULES, FleetRollout, ManagedClusterModule
from kmm.api.images import MICS
from kmm.api.module import Condition
from kmm.api.ocm import MANAGED_CLUSTERS, MANIFEST_WORKS
from kmm.cli.leader import Leadership, describe_vacancy
from kmm.cli.target import Target, unless_forbidden
from kmm.cli.terminal import dump, plain, show, styled, table, warn
from kmm.rules.hub import image_configs, removals
from kmm.rules.hub.plan import FleetPlan, FleetView, plan_fleet, works_by_cluster
from kmm.rules.hub.results import ClusterResult
from kmm.rules.hub.states import ClusterState
from kmm.rules.images.kernels import architecture_of
from kmm.rules.text import join_first, truncate
from kmm.rules.validation import hub_rules

_UNOBSERVED = "the hub has yet to report on the latest spec; if that lasts, is it running?"


class ClusterRow(Value, frozen=True, omit_defaults=False):
    cluster: str
    revision: str
    state: ClusterState
    available_nodes: int | None
    desired_nodes: int | None
    kernels: tuple[str, ...]
    detail: str


class FleetReport(Value, frozen=True, omit_defaults=False):
    name: str
    observed: bool
    """Whether the conditions describe the latest spec."""
    conditions: tuple[Condition, ...]
    rollout: FleetRollout | None
    clusters: tuple[ClusterRow, ...]


def status(target: Target, name: str | None, output: str | None) -> None:
    fleets = [_get(target, name)] if name else _list(target, MANAGED_CLUSTER_MODULES)
    if vacancy := Leadership(target.client, "kmm.hub").vacancy():
        warn(describe_vacancy(vacancy))
    reports = [_report(target, fleet) for fleet in fleets]
    if output:
        dump({"managedClusterModules": reports}, output)
    elif not reports:
        click.echo("No ManagedClusterModules.", err=True)
    for index, report in enumerate(() if output else reports):
        headers = ("CLUSTER", "REVISION", "STATE", "NODES", "KERNELS", "DETAIL")
        if index:
            show("")
        if report.clusters:
            show(table(headers, map(_cells, report.clusters)), "")
        show(*_summary(report))


def set_paused(target: Target, name: str, paused: bool) -> None:
    fleet = _get(target, name)
    if paused:
        _require_rollouts(fleet)
    if fleet.spec.module_spec.upgrade_policy.paused == paused:
        show(f"{name} is {'already' if paused else 'not'} paused")
        return
    # Resuming removes the field, which leaves the spec as the user's manifest has it.
    change = {"spec": {"moduleSpec": {"upgradePolicy": {"paused": paused or None}}}}
    target.client.patch(MANAGED_CLUSTER_MODULES, fleet, change, if_unchanged=False)
    show(f"{name} {'paused' if paused else 'resumed'}")


def retry(target: Target, name: str) -> None:
    fleet = _get(target, name)
    _require_rollouts(fleet)
    plan = _valid_plan(target, fleet)
    rolled_back = (each.name for each in plan.results if each.state is ClusterState.ROLLOUT_FAILED)
    failed = {*plan.gate.failed, *rolled_back}
    if not (failed or plan.gate.silent):
        raise click.ClickException(f"the rollout of {name} has not failed: nothing to retry")
    change = {"metadata": {"annotations": {labels.ROLLOUT_RETRY: datetime.now(UTC).isoformat()}}}
    target.client.patch(MANAGED_CLUSTER_MODULES, fleet, change, if_unchanged=False)
    what = [f"tries {join_first(failed)} again"] if failed else []
    what += [f"goes on without {join_first(plan.gate.silent)}"] if plan.gate.silent else []
    paused = fleet.spec.module_spec.upgrade_policy.paused
    show(f"{name} {' and '.join(what)}" + (" once resumed" if paused else ""))


def approve(target: Target, name: str) -> None:
    fleet = _get(target, name)
    results = _valid_plan(target, fleet).results
    held = [each.name for each in results if each.state is ClusterState.REMOVAL_HELD]
    if not held:
        raise click.ClickException(f"{name} holds no cluster's removal: nothing to approve")
    approval = removals.approval_of({*held, *removals.approved_clusters(fleet)})
    change = {"metadata": {"annotations": {labels.APPROVE_REMOVAL: approval}}}
    target.client.patch(MANAGED_CLUSTER_MODULES, fleet, change, if_unchanged=False)
    show(f"{name} is removed from {', '.join(held)}")


def _valid_plan(target: Target, fleet: ManagedClusterModule) -> FleetPlan:
    if plan := _plan(target, fleet):
        return plan
    problem = hub_rules.problems(fleet)[0]
    raise click.ClickException(plain(f"{fleet.metadata.name} is invalid: {problem}"))


def _require_rollouts(fleet: ManagedClusterModule) -> None:
    """An unset strategy rolls an edit out, unless the nodes' version labels decide."""
    spec = fleet.spec.module_spec
    strategy = spec.upgrade_policy.strategy or ("Manual" if spec.version else "Rolling")
    if strategy != "Rolling":
        message = f"the upgrade strategy of {fleet.metadata.name} is {strategy}, not Rolling"
        raise click.ClickException(message)


def _get(target: Target, name: str) -> ManagedClusterModule:
    if fleet := target.client.get(MANAGED_CLUSTER_MODULES, Key("", name)):
        return fleet
    with unless_forbidden():
        _list(target, MANAGED_CLUSTER_MODULES)
    raise click.ClickException(f"no ManagedClusterModule {name}")


def _list(target: Target, resource: Resource[T], selector: str = "") -> list[T]:
    try:
        return list(target.client.list(resource, labels=selector))
    except ApiError as error:
        if error.code != 404:
            raise
        raise click.ClickException(_not_installed(resource)) from None


def _not_installed(resource: Resource[Any]) -> str:
    of_ocm = resource in (MANAGED_CLUSTERS, MANIFEST_WORKS)
    product = "Open Cluster Management's hub" if of_ocm else "the chart kmm-hub"
    return f"the cluster has no {resource.plural}.{resource.group}; is {product} installed?"


def _plan(target: Target, fleet: ManagedClusterModule) -> FleetPlan | None:
    """Work out what the hub would, from the same objects. The writes are not sent."""
    if hub_rules.problems(fleet):
        return None
    ours = f"{labels.MANAGED_CLUSTER_MODULE}={fleet.metadata.name}"
    configs = _list(target, MICS, f"{ours},{labels.MODULE_NAME}")
    shared = (each for each in configs if each.metadata.name == image_configs.shared_name(fleet))
    architectures = set()
    with unless_forbidden():
        architectures = {architecture_of(node) for node in target.client.list(NODES)}
    view = FleetView(
        fleet,
        "",
        _list(target, MANAGED_CLUSTERS),
        works_by_cluster(fleet, _list(target, MANIFEST_WORKS, ours)),
        _list(target, FLEET_REVISIONS, ours),
        next(shared, None),
        architectures,
        datetime.now(UTC),
    )
    return plan_fleet(view)


def _report(target: Target, fleet: ManagedClusterModule) -> FleetReport:
    plan, reported = _plan(target, fleet), fleet.status
    rows = tuple(map(_row, plan.results)) if plan else ()
    observed = reported.observed_generation == fleet.metadata.generation
    rollout = plan.rollout if plan else None
    return FleetReport(fleet.metadata.name, observed, reported.conditions, rollout, rows)


def _row(result: ClusterResult) -> ClusterRow:
    (_, detail), *others = result.findings
    more = (f"{state}: {text}".removesuffix(": ") for state, text in others)
    text = "; ".join(truncate(part) for part in (detail, *more) if part)
    available, desired = result.nodes or (None, None)
    return ClusterRow(
        result.name, result.revision, result.state, available, desired, result.kernels, text
    )


def _cells(row: ClusterRow) -> tuple[object, ...]:
    colour = "red" if row.state.failed else "green" if row.state.settled else "yellow"
    nodes = "" if row.desired_nodes is None else f"{row.available_nodes}/{row.desired_nodes}"
    kernels = join_first(row.kernels, most=2)
    return row.cluster, row.revision, styled(row.state, colour), nodes, kernels, row.detail


def _summary(report: FleetReport) -> Iterator[Text]:
    flags = " ".join(f"{each.type}={each.status}" for each in report.conditions)
    yield styled(f"{report.name}: {flags or 'no conditions yet'}", "bold")
    if not report.observed:
        yield styled(f"  {_UNOBSERVED}", "yellow")
    if (rollout := report.rollout) and rollout.revision != rollout.proven_revision:
        canary = "has passed" if rollout.canary_passed else "has not passed"
        proven = rollout.proven_revision or "none"
        yield styled(f"  revision {rollout.revision}: its canary {canary}; last proven: {proven}")
    # The rows have said the rest.
    for ready in (each for each in report.conditions if each.type == "Ready"):
        lines = ready.message.splitlines()
        for line in lines if len(lines) > 1 else [f"{ready.reason}: {ready.message}"]:
            if line.partition(":")[0] not in tuple(ClusterState):
                yield styled(f"  {line}")
