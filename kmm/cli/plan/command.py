"""Reads the manifest and the cluster, and prints the plan."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

import click
from msgspec.structs import replace
from rich.console import RenderableType

from controllers.helpers.references import read_fault
from informers.client import Client
from kmm.api.core import Json
from kmm.api.module import Module
from kmm.cli import manifests
from kmm.cli.cluster import ClusterState
from kmm.cli.leader import Leadership, describe_vacancy
from kmm.cli.plan import proposal
from kmm.cli.plan.forecast import Forecast
from kmm.cli.plan.model import Action, Fate, ModulePlan, NodeChange, Presence
from kmm.cli.target import Target, unless_forbidden
from kmm.cli.terminal import dump, show, styled, table, warn
from kmm.rules.module.references import referents
from kmm.rules.states import State

EXIT_OBSTACLES = 3
EXIT_CHANGES = 4
_COLOURS = {Presence.EXISTS: "green", Presence.MISSING: "red", Fate.BLOCK: "red"}


def plan(target: Target, filename: str, fail_on_change: bool, output: str | None) -> None:
    found = manifests.read(filename, target.namespace)
    documents = filter(manifests.is_module, found.documents)
    # As with kubectl, the later of two Modules with one name is the one that counts.
    by_key = {m.metadata.key: (m, d) for m, d in zip(found.modules, documents, strict=True)}
    client, cluster, now = target.client, ClusterState(target), datetime.now(UTC)
    modules: list[Module] = []
    for key, (module, document) in by_key.items():
        if cluster.scopes[cluster.caches.modules] not in ("", key.namespace):
            raise click.ClickException(f"you may not list every namespace; add -n {key.namespace}")
        stored = cluster.caches.modules.get(key)
        modules.append(proposal.as_stored(client, module, document, stored, now))
    if vacancy := Leadership(client).vacancy():
        warn(describe_vacancy(vacancy))

    applied = proposal.caches_with(client, cluster.caches, modules)
    unguarded = proposal.caches_with(
        client, cluster.caches, [*map(proposal.without_guards, modules)]
    )
    edited = frozenset(proposal.edited_dockerfiles(client, found.dockerfiles))
    plans = list(map(Forecast(client, cluster.caches, applied, unguarded, edited, now).of, by_key))
    plans = [
        _with_references(client, each, module, found.documents, target.namespace)
        for each, module in zip(plans, modules, strict=True)
    ]
    if output:
        dump({"modules": plans}, output)
    else:
        for each in plans:
            show(*([] if each is plans[0] else [""]), *_describe(each))
    if any(each.obstacles for each in plans):
        raise click.exceptions.Exit(EXIT_OBSTACLES)
    if fail_on_change and any(_would_change(node) for each in plans for node in each.nodes):
        raise click.exceptions.Exit(EXIT_CHANGES)


def _with_references(
    client: Client, plan: ModulePlan, module: Module, documents: list[Json], namespace: str
) -> ModulePlan:
    """What only a build needs is no obstacle, since its image may be there already."""
    brought = [
        (each["kind"], meta.get("namespace") or namespace, str(meta.get("name")))
        for each in documents
        if isinstance(meta := each.get("metadata"), dict)
    ]
    obstacles, warnings = list(plan.obstacles), list(plan.warnings)
    for each in referents(module.spec):
        if (each.resource.kind, plan.namespace, each.name) not in brought:
            with unless_forbidden():
                if fault := read_fault(client, plan.namespace, each):
                    (warnings if each.for_builds else obstacles).append(fault)
    return replace(plan, obstacles=tuple(obstacles), warnings=tuple(warnings))


def _would_change(node: NodeChange) -> bool:
    """A node that is tainted or has opted out may stay as it is for good."""
    left_alone = node.held_by in (State.TAINTED, State.OPTED_OUT)
    return node.action is not Action.NONE and not left_alone


def _describe(plan: ModulePlan) -> Iterator[RenderableType]:
    what = "is new" if plan.new else "changes" if plan.changes else "has the same spec"
    yield styled(f"{plan.namespace}/{plan.name} {what} (strategy {plan.strategy})", "bold")
    yield from (f"  {change}" for change in plan.changes)
    shown = [node for node in plan.nodes if node.action is not Action.NONE or node.held_by]
    if shown:
        yield ""
        yield table(("TURN", "NODE", "ACTION", "FROM", "TO", "DETAIL"), map(_row, shown))
    pods = [
        (node.node, f"{pod.namespace}/{pod.name}", _coloured(pod.fate), pod.detail)
        for node in plan.nodes
        for pod in node.pods
    ]
    if pods:
        yield from ("", table(("NODE", "POD", "FATE", "DETAIL"), pods))
    if images := [(each.image, _coloured(each.presence), each.detail) for each in plan.images]:
        yield from ("", table(("IMAGE", "PRESENCE", "DETAIL"), images))
    yield from ("", *_summary(plan))
    yield from (styled(f"Warning: {each}", "yellow") for each in plan.warnings)
    yield from (styled(f"Obstacle: {each}", "red") for each in plan.obstacles)


def _coloured(word: Fate | Presence) -> RenderableType:
    return styled(word, _COLOURS.get(word, ""))


def _row(node: NodeChange) -> tuple[object, ...]:
    hold = ": ".join(filter(None, (node.held_by, node.detail)))
    others = f"interrupts {', '.join(node.interrupts)}" if node.interrupts else ""
    detail = "; ".join(filter(None, (hold, others)))
    return node.turn or "", node.node, node.action, node.from_image, node.to_image, detail


def _summary(plan: ModulePlan) -> Iterator[str]:
    counts = Counter(node.action for node in plan.nodes)
    unchanged = counts.pop(Action.NONE, 0)
    parts = [f"{count} {action}" for action, count in counts.items()]
    yield f"Nodes: {', '.join([*parts, f'{unchanged} unchanged'])}."
    if any(node.turn for node in plan.nodes):
        yield f"Once a canary has passed, at most {plan.max_unavailable} upgrade at a time."
    if plan.next_window:
        yield f"No node takes its turn before the next window, at {plan.next_window:%FT%TZ}."
