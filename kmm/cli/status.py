"""kmm status"""

from collections.abc import Iterator

import click
from rich.text import Text

from informers.resource import Key
from kmm.cli.cluster import ClusterState
from kmm.cli.leader import Leadership, describe_vacancy
from kmm.cli.report import (
    COMPUTED_STATES,
    ModuleReport,
    NodeReport,
    Reporter,
    colour,
    further_problems,
)
from kmm.cli.target import Target
from kmm.cli.terminal import dump, plain, show, styled, table
from kmm.rules.states import State
from kmm.rules.text import join_first

MAX_CAUSES = 20
UNOBSERVED = "the manager has yet to report on the latest spec; if that lasts, is it running?"
_LAST = ("IMAGE", "DIGEST", "SINCE", "DETAIL")

Row = dict[str, Text]


def status(
    target: Target, name: str | None, everywhere: bool, watch: bool, output: str | None
) -> None:
    if name:
        target.module(name)
    wide, output = output == "wide", None if output == "wide" else output
    cluster, leadership = ClusterState(target, everywhere=everywhere), Leadership(target.client)
    reporter = Reporter(cluster)
    printer = _Printer(everywhere, bool(name), watch, wide, cluster.sees_all)
    last, last_vacancy = None, None
    for _ in cluster.follow():
        modules = sorted(cluster.caches.modules.all(), key=lambda module: module.metadata.key)
        reports = [
            reporter.module(module)
            for module in modules
            if everywhere or module.metadata.namespace == target.namespace
            if name in (None, module.metadata.name)
        ]
        vacancy = leadership.vacancy()
        if output and (reports != last or vacancy != last_vacancy):
            dump({"modules": reports} | ({"noLeader": vacancy} if vacancy else {}), output)
        elif not reports and last is None:
            where = "any namespace" if everywhere else f"the namespace {target.namespace}"
            click.echo(plain(f"No Modules in {where}."), err=True)
        elif reports != last:
            printer.print(reports)
        if not output and vacancy != last_vacancy:
            notice = describe_vacancy(vacancy) if vacancy else "a manager holds the Lease again"
            show(styled(f"Note: {notice}", "yellow"))
        if not watch:
            return
        last, last_vacancy = reports, vacancy


class _Printer:
    """Prints all at first and then, like kubectl's watch, what has changed."""

    def __init__(
        self, everywhere: bool, named: bool, watch: bool, wide: bool, sees_all: bool
    ) -> None:
        self._wide = wide
        self._sees_all = sees_all
        self._everywhere = everywhere
        self._named = named
        self._watch = watch
        self._rows: dict[tuple[Key, str], Row] = {}
        self._summaries: dict[Key, list[Text]] = {}
        self._widths: dict[str, int] = {}

    def print(self, reports: list[ModuleReport]) -> None:
        keys = [Key(report.namespace, report.name) for report in reports]
        rows = {
            (key, node.node): self._row(key, node)
            for key, report in zip(keys, reports, strict=True)
            for node in report.nodes
        }
        changed = [row for at, row in rows.items() if row != self._rows.get(at)]
        for at in sorted(self._rows.keys() - rows.keys()):
            kept = ("NAMESPACE", "MODULE", "NODE", "KERNEL")
            left = {header: cell for header, cell in self._rows[at].items() if header in kept}
            changed.append(left | {"STATE": Text("Removed")})
        if changed:
            self._table(changed)
        summaries = {k: list(self._summary(r)) for k, r in zip(keys, reports, strict=True)}
        for key, lines in summaries.items():
            fresh = [line for line in lines if line not in self._summaries.get(key, ())]
            if fresh and not self._named and fresh[0] is not lines[0]:
                fresh.insert(0, lines[0])  # It names the Module.
            show(*([] if self._watch or not rows else [""]), *fresh)
        for key in sorted(self._summaries.keys() - summaries.keys()):
            show(f"{key}: deleted")
        self._rows, self._summaries = rows, summaries

    def _row(self, key: Key, node: NodeReport) -> Row:
        row = {"NAMESPACE": styled(key.namespace)} if self._everywhere else {}
        row |= {} if self._named else {"MODULE": styled(key.name)}
        row |= {
            "NODE": styled(node.node),
            "KERNEL": styled(node.kernel or "-"),
            "VERSION": styled(node.version or node.revision or "-"),
            "STATE": styled(node.state, colour(node.state)),
            "PLUGIN": styled(node.plugin or "-"),
        }
        if devices := node.devices:
            unhealthy = None if devices.unhealthy is None else len(devices.unhealthy)
            row["DEVICES"] = _count(devices.published, "")
            row["DEVICES"].stylize("red" if devices.best else "")
            if not devices.resources:
                row["TAINTED"] = _count(devices.tainted, "yellow")
                row["UNHEALTHY"] = _count(unhealthy, "red")
        if self._wide:
            row["IMAGE"] = styled(node.image or "-")
            row["DIGEST"] = styled(node.digest or "-")
            row["SINCE"] = styled(node.loaded_at or "-")
        return row | ({"DETAIL": styled(node.detail)} if self._watch else {})

    def _table(self, rows: list[Row]) -> None:
        seen = dict.fromkeys([*self._widths, *(header for row in rows for header in row)])
        headers = sorted(seen, key=lambda header: _LAST.index(header) if header in _LAST else -1)
        grid = table(headers, ([row.get(header, "") for header in headers] for row in rows))
        grid.show_header = seen.keys() != self._widths.keys()
        # Leave room for the rows to come.
        room = {"VERSION": 10, "STATE": max(map(len, State)), "PLUGIN": 8} if self._watch else {}
        for header, column in zip(headers, grid.columns, strict=True):
            widest = max(row[header].cell_len if header in row else 1 for row in rows)
            before = self._widths.get(header, room.get(header, 0))
            column.width = self._widths[header] = max(widest, before, len(header))
        show(grid)

    def _summary(self, report: ModuleReport) -> Iterator[Text]:
        flags = " ".join(
            f"{each.type}={each.status}"
            for each in report.conditions
            if each.type != "Reconciling" and (each.type, each.status) != ("Stalled", "False")
        )
        yield styled(f"{report.namespace}/{report.name}: {flags or 'no conditions yet'}", "bold")
        if not report.observed:
            yield styled(f"  {UNOBSERVED}", "yellow")
        if not report.nodes:
            yield styled("  no node matches its selector")
        if not self._watch:
            yield from _causes(report.nodes)
        # A user who cannot read every namespace learns of some waits only from the conditions.
        trusts_rows = self._sees_all or self._watch
        shown = COMPUTED_STATES if trusts_rows else {node.state for node in report.nodes}
        for problem in further_problems(report.conditions, shown):
            yield styled(f"  {problem.reason}: {problem.message}")


def _count(number: int | None, alarm: str) -> Text:
    return styled("?" if number is None else number, alarm if number else "")


def _causes(nodes: tuple[NodeReport, ...]) -> Iterator[Text]:
    groups: dict[tuple[State, str], list[str]] = {}
    for node in nodes:
        if node.detail:
            groups.setdefault((node.state, node.detail), []).append(node.node)
    worst_first = sorted(groups, key=lambda cause: (not cause[0].failed, cause[0].settled, cause))
    for state, detail in worst_first[:MAX_CAUSES]:
        where = styled(f" on {join_first(groups[state, detail])}: {detail}")
        yield Text.assemble("  ", styled(state, colour(state)), where)
    if len(groups) > MAX_CAUSES:
        yield styled(f"  and {len(groups) - MAX_CAUSES} more causes; -o yaml has them all")
