"""kmm kernels: each running and coming kernel, with its nodes and each Module's state there."""

from collections.abc import Iterator
from datetime import datetime

import click
from rich.text import Text

from informers.resource import Key, Value
from kmm.cli.cluster import ClusterState
from kmm.cli.report import colour, reason_on
from kmm.cli.target import Target
from kmm.cli.terminal import dump, plain, show, styled, table
from kmm.rules.coming_kernels import KernelState
from kmm.rules.kernel_updates import overview
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.states import Reason, State
from kmm.rules.text import join_first

CANNOT_SERVE = 3
_HEADERS = ("KERNEL", "STATUS", "MODULE", "STATE", "NODES")


class KernelReport(Value, frozen=True, omit_defaults=False):
    """The nodes on which one Module fares alike with one kernel."""

    kernel: str
    running: bool
    namespace: str
    name: str
    state: str
    cause: str
    nodes: list[str]


class HoldReport(Value, frozen=True, omit_defaults=False):
    namespace: str
    name: str
    node: str
    until: datetime | None
    """None once it has expired."""


def kernels(target: Target, name: str | None, everywhere: bool, output: str | None) -> None:
    if name:
        target.module(name)
    cluster = ClusterState(target, everywhere=everywhere)
    keys = sorted(module.metadata.key for module in cluster.caches.modules.all())
    keys = [
        k
        for k in keys
        if (everywhere or k.namespace == target.namespace) and name in (None, k.name)
    ]
    modules = [m for m in map(cluster.caches.resolve, keys) if m.spec.module_loader]
    reports, holds = list[KernelReport](), list[HoldReport]()
    for module in modules:
        key, found = module.key, overview.overview(module, cluster.caches.nodes.all())
        reports += _running(cluster, key)
        reports += [
            KernelReport(kernel, False, *key, state, cause, sorted(nodes))
            for (kernel, state, cause), nodes in found.nodes.items()
        ]
        ends = found.held | dict.fromkeys(found.hold_expired)
        holds += [HoldReport(*key, node, ends[node]) for node in sorted(ends)]
    reports.sort(key=lambda r: (not r.running, r.kernel, r.namespace, r.name, r.state, r.cause))
    notes = [note for module in modules if (note := _blind_spot(module))]

    if output:
        dump({"kernels": reports, "holds": holds, "notes": notes}, output)
    elif not modules:
        where = "any namespace" if everywhere else f"the namespace {target.namespace}"
        click.echo(plain(f"No Module in {where} loads a kernel module."), err=True)
    else:
        remarks = [*_causes(reports), *_holds(holds), *(styled(n, "yellow") for n in notes)]
        show(table(_HEADERS, map(_row, reports)), *([""] if remarks else []), *remarks)
    if any(not each.running and KernelState(each.state).failed for each in reports):
        raise click.exceptions.Exit(CANNOT_SERVE)


def _running(cluster: ClusterState, key: Key) -> list[KernelReport]:
    """Only a failure's cause is given. `kmm status` has what each node waits for."""
    nodes: dict[tuple[str, Reason], list[str]] = {}
    for snapshot in cluster.snapshots(key):
        reason = reason_on(snapshot, key)
        reason = reason if reason.state.failed else Reason(reason.state)
        nodes.setdefault((snapshot.node.kernel, reason), []).append(snapshot.node.metadata.name)
    return [KernelReport(k, True, *key, *reason, names) for (k, reason), names in nodes.items()]


def _blind_spot(module: ResolvedModule) -> str:
    """Say why the Module may have coming kernels that are not listed."""
    if not module.spec.prepares_kernels:
        return f"{module.key} does not look for coming kernels; set spec.kernelUpdates.prepare"
    conditions = module.module.status.conditions if module.module else ()
    stored = next((each for each in conditions if each.type == overview.CONDITION), None)
    if stored is None or overview.NOT_WATCHED in stored.reason + stored.message:
        return f"{module.key}: its kernel watcher has yet to report from some nodes"
    return ""


def _row(report: KernelReport) -> tuple[object, ...]:
    status, module = "running" if report.running else "coming", Key(report.namespace, report.name)
    nodes = f"{len(report.nodes)}: {join_first(report.nodes, most=3)}"
    return report.kernel, status, str(module), styled(report.state, _colour(report)), nodes


def _colour(report: KernelReport) -> str:
    if report.running:
        return colour(State(report.state))
    state = KernelState(report.state)
    return "red" if state.failed else "green" if state is KernelState.PREPARED else "yellow"


def _causes(reports: list[KernelReport]) -> Iterator[Text]:
    for each in reports:
        if each.cause:
            about = f"{each.namespace}/{each.name} on {each.kernel}"
            yield styled(f"{about}: {each.state}: {each.cause}")


def _holds(holds: list[HoldReport]) -> Iterator[Text]:
    for key in sorted({Key(each.namespace, each.name) for each in holds}):
        own = [each for each in holds if (each.namespace, each.name) == key]
        if ends := {each.node: each.until for each in own if each.until}:
            until = f"{min(ends.values()):%Y-%m-%dT%H:%M:%SZ}"
            yield styled(f"{key} holds the reboot of {join_first(ends)}; the first until {until}")
        if expired := [each.node for each in own if each.until is None]:
            yield styled(f"{key}: the hold has expired on {join_first(expired)}", "red")
