"""upgradePolicy.maxRemovals: how many nodes may lose the driver without somebody's approval."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec

from informers.resource import Key, Value
from kmm import labels
from kmm.api.core import Node
from kmm.api.module import Module
from kmm.api.rollout import HeldRemoval
from kmm.rules import names
from kmm.rules.module.conditions import count_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.rollout.admission import count
from kmm.rules.text import join_first

NO_LIMIT = "100%"
PERIOD = timedelta(minutes=10)
SETTLING = timedelta(seconds=2)
"""Labels that one command removes vanish one by one. The first must not slip through alone."""


class Removal(Value, frozen=True):
    """Permission for a node to lose the driver, in an annotation of the Node."""

    at: datetime
    approved: bool = False
    """An administrator gave it, so it does not count against maxRemovals."""


def permit_of(node: Node, module: Key) -> Removal | None:
    try:
        text = node.metadata.annotations.get(labels.node_removal(*module), "")
        return msgspec.json.decode(text, type=Removal)
    except msgspec.DecodeError:
        return None


class RemovalPlan(NamedTuple):
    permits: dict[str, Removal | None]
    """Changes to the nodes' annotations; None removes one that has expired."""
    held: HeldRemoval | None = None
    timer: datetime | None = None


def allowance(max_removals: int | str | None, total: int) -> int:
    return max(count("10%", total), 3) if max_removals is None else count(max_removals, total)


def plan_removals(
    module: ResolvedModule,
    held: Collection[str],
    held_since: datetime,
    permitted: Mapping[str, Removal],
    assigned: Collection[str],
    now: datetime,
    *,
    by_edit: bool = False,
) -> RemovalPlan:
    """`held_since` is when the held nodes last changed; `assigned` still have the driver."""
    assert module.module is not None
    recent = {name: each for name, each in permitted.items() if now < each.at + PERIOD}
    # A node that has yet to act on its permit keeps it.
    expired = {name: None for name in permitted if name not in recent and name not in assigned}
    plan = RemovalPlan(
        dict(expired), timer=min((e.at + PERIOD for e in recent.values()), default=None)
    )
    waiting, limit = [name for name in held if name not in permitted], module.policy.max_removals
    if not waiting:
        return plan
    if approved := _approved(module.module, waiting):
        return plan._replace(permits=plan.permits | dict.fromkeys(approved, Removal(now, True)))

    counted = sum(not each.approved for each in recent.values())
    total = len({*assigned, *held, *recent})
    allowed = allowance(limit, total)
    why = ""
    if len(waiting) + counted > allowed:
        why = f"after {counted} in the last ten minutes, and maxRemovals allows {allowed}"
    elif limit is None and by_edit and set(assigned) <= set(held):
        why = "which leaves the Module no node"
    if why:
        message = (
            f"{count_of(len(waiting), 'node')} would lose the driver ({join_first(waiting)}),"
            f" {why}; undo the change, or run kmm rollout approve {module.key.name}"
        )
        named = (names.digest(name) for name in sorted(waiting))
        approval = " ".join((str(module.module.metadata.generation), *named))
        return plan._replace(held=HeldRemoval(message, approval))
    if now < held_since + SETTLING:
        return plan._replace(timer=held_since + SETTLING)
    return plan._replace(permits=plan.permits | dict.fromkeys(waiting, Removal(now)))


def _approved(module: Module, waiting: Collection[str]) -> list[str]:
    """An approval names a generation and nodes. The generation alone means the status's nodes."""
    approval, held = (
        module.metadata.annotations.get(labels.APPROVE_REMOVAL, ""),
        module.status.held_removal,
    )
    if held and held.approval.startswith(f"{approval} "):
        approval = approval if " " in approval else held.approval
    generation, _, rest = approval.partition(" ")
    named = set(rest.split()) if generation == str(module.metadata.generation) else ()
    return [name for name in waiting if names.digest(name) in named]
