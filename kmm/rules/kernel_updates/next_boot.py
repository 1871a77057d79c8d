"""Which revision a node would get if it booted another kernel. `assign` is asked, as it will be."""

from typing import NamedTuple

from msgspec.structs import replace

from kmm.api.core import NodeInfo, NodeSpec
from kmm.rules import coming_kernels
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NodeRevision, same_driver
from kmm.rules.node.assignment import Purpose
from kmm.rules.node.model import ModuleOnNode
from kmm.rules.rollout.assign import assign
from kmm.rules.states import Reason


class NextBoot(NamedTuple):
    revisions: tuple[NodeRevision, ...]
    """The one that it gets at once, and then the one that a rollout would go on to give it."""
    reason: Reason | None
    """Why it would not simply run the spec."""


def next_boot(module: ResolvedModule, node: ModuleOnNode, kernel: str) -> NextBoot:
    decision = assign(module, _booted(node, kernel))
    revisions, turn = [decision.revision], decision.turn
    moves_on = turn and turn.purpose is Purpose.UPGRADE and not (module.paused or module.stopped)
    if turn and moves_on and not same_driver(turn.goal, decision.revision):
        revisions.append(turn.goal)
    return NextBoot(tuple(each for each in revisions if each.config), decision.reason)


def _booted(node: ModuleOnNode, kernel: str) -> ModuleOnNode:
    """Return the node as it is once it is back: uncordoned, with nothing loaded or running."""
    old = node.node
    # Its records are about a reboot, and would make a rollout wait for one that is over.
    records = set(coming_kernels.annotations_on(old))
    annotations = {k: text for k, text in old.metadata.annotations.items() if k not in records}
    booted = replace(
        old,
        metadata=replace(old.metadata, annotations=annotations),
        spec=NodeSpec(),
        status=replace(old.status, node_info=NodeInfo(kernel, "next boot"), conditions=()),
    )
    return replace(node, node=booted, worker=None, plugins=(), users=(), blocking_upgrade=())
