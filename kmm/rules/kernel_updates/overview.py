"""A Module's coming kernels, summed up over its nodes' records."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from kmm.api.core import Node
from kmm.api.images import ImageSpec
from kmm.api.module import Condition
from kmm.rules.coming_kernels import KernelState, Preparation, record_of
from kmm.rules.images.kernels import architecture_of
from kmm.rules.kernel_updates import holds
from kmm.rules.module.conditions import Problem, as_conditions, count_of, name_by_detail
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.workers import unbuilt
from kmm.rules.text import MAX_LINE, join_first, truncate

CONDITION = "KernelsPrepared"
NOT_WATCHED = "NotWatched"
NO_COMING_KERNEL = Problem("NoComingKernel", "no node has a newer kernel installed")


class Standing(NamedTuple):
    kernel: str
    state: KernelState
    cause: str


@dataclass
class Overview:
    nodes: dict[Standing, list[str]] = field(default_factory=dict)
    held: dict[str, datetime] = field(default_factory=dict)
    """By node: until when its reboot is held."""
    hold_expired: list[str] = field(default_factory=list)


def overview(module: ResolvedModule, nodes: Iterable[Node]) -> Overview:
    found, causes = Overview(), dict[tuple[Preparation, str], str]()
    for node in nodes:
        name, record = node.metadata.name, record_of(node, module.key)
        for each in record.coming(node):
            alike = (each, architecture_of(node))
            if alike not in causes:
                causes[alike] = _cause(module, *alike)
            standing = Standing(each.kernel, each.state, causes[alike])
            found.nodes.setdefault(standing, []).append(name)
        if record.hold_expired:
            found.hold_expired.append(name)
        elif end := holds.end_of_hold(record, module.spec):
            found.held[name] = end
    return found


def images(module: ResolvedModule, nodes: Iterable[Node]) -> list[ImageSpec]:
    """Return the images that the nodes' coming kernels need, each once.

    They come from the Module's own revisions, whatever a node may have written in its record.
    """
    asked = {
        (each.driver, each.kernel, architecture_of(node))
        for node in nodes
        for each in record_of(node, module.key).kernels
    }
    return [image for each in sorted(asked) if (image := module.image_for(*each))]


def findings(found: Overview, unwatched: int | None) -> list[Problem]:
    """Return the lines of the condition, the worst first. None stands for an unknown number."""
    lines = []
    for state in KernelState:
        details: dict[str, list[str]] = {}
        for standing, nodes in found.nodes.items():
            if standing.state is state:
                # A detail that is too long would lose its start, which is the kernel.
                cause = truncate(standing.cause, MAX_LINE - len(f"{standing.kernel}: …"))
                detail = f"{standing.kernel}: {cause}".removesuffix(": ")
                details.setdefault(detail, []).extend(nodes)
        if details:
            lines.append(Problem(state, name_by_detail(details, "node"), state.failed))
    if unwatched != 0:
        where = count_of(unwatched, "node") if unwatched else "its nodes"
        line = Problem(NOT_WATCHED, f"the kernel watcher has yet to report from {where}")
        lines.insert(sum(each.reason != KernelState.PREPARED for each in lines), line)
    if expired := found.hold_expired:
        message = f"{join_first(expired)} may now be rebooted into a kernel with no driver"
        lines.insert(1, Problem("HoldExpired", message, failed=True))
    if found.held:
        until = f"{min(found.held.values()):%Y-%m-%dT%H:%M:%SZ}"
        lines.insert(
            1, Problem("RebootsHeld", f"{join_first(found.held)}; the first until {until}")
        )
    return lines or [NO_COMING_KERNEL]


def with_condition(
    module: ResolvedModule, stored: Sequence[Condition], lines: Sequence[Problem], now: str
) -> tuple[Condition, ...]:
    """Add, update or remove the condition. Without lines, nothing new is known yet.

    It stands apart from Ready and Degraded, which are about what the nodes run today.
    """
    others = tuple(each for each in stored if each.type != CONDITION)
    if module.module is None or not module.spec.prepares_kernels:
        return others
    if not lines:
        return tuple(stored)
    is_true = lines[0].reason in (KernelState.PREPARED, NO_COMING_KERNEL.reason)
    status = "Unknown" if lines[0].reason == NOT_WATCHED else str(is_true)
    [new] = as_conditions({CONDITION: (is_true, lines)}, (), module.module.metadata.generation, now)
    same = (each for each in stored if (each.type, each.status) == (CONDITION, status))
    since = next((each.last_transition_time for each in same), now)
    return (*others, replace(new, status=status, last_transition_time=since))


def _cause(module: ResolvedModule, preparation: Preparation, architecture: str) -> str:
    """Why an image could not be made is in its ModuleImagesConfig alone."""
    if preparation.state is not KernelState.IMAGE_FAILED:
        return preparation.message
    image = module.image_for(preparation.driver, preparation.kernel, architecture)
    reason = unbuilt(module, image) if image else None
    return reason.detail if reason and reason.state.failed else preparation.message
