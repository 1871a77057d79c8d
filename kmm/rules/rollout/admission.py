"""Which nodes a rollout works on: the canary, the budget, the zones and the windows."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from dataclasses import replace as with_fields
from datetime import datetime, timedelta
from heapq import merge
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from informers.resource import Key
from kmm.api import rollout as api
from kmm.api.loader import Modprobe
from kmm.api.nmc import Entry, ModuleConfig
from kmm.api.rollout import Rollout, Upgrade, UpgradePolicy
from kmm.rules.module.ledger import Group
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NodeRevision, same_revision
from kmm.rules.node.assignment import Assignment, Draining, Purpose, Reloading, Verifying
from kmm.rules.rollout.pending import Pending, PendingNodes, Urgency
from kmm.rules.text import truncate

MAX_AT_ONCE = 100
"""Whatever maxUnavailable says, so that the Module's status stays small."""
PATIENCE = timedelta(seconds=30)
"""How long a drain may be blocked before its node makes way for one whose Pods can be evicted."""
LARGE = 20
"""A rollout with more nodes than this at once sums up more of what it reports."""

_LISTED_AS: dict[type, api.Phase] = {
    Draining: "Draining",
    Reloading: "Reloading",
    Verifying: "Verifying",
}
_PURPOSES = {Urgency.TAKE_BACK: Purpose.TAKE_BACK, Urgency.REPAIR: Purpose.REPAIR}


class Budget(NamedTuple):
    """A rolling Module's budget, which holds also when another's upgrade interrupts it."""

    most: int
    unavailable: frozenset[str]


class InFlight(NamedTuple):
    """A node that is being upgraded."""

    assignment: Assignment
    group: Group = Group()
    zone: str = ""
    up: bool = True
    down_with_new_load: bool = False
    """It is down, its new load had begun, and nothing has marked it for removal."""
    blocked_since: datetime | None = None
    """It has only been drained so far, and waits for a Pod that is not on its way out."""


@dataclass(frozen=True)
class RolloutNodes:
    """A Module's nodes, as its rollout sees them."""

    total: int = 0
    in_flight: Mapping[str, InFlight] = field(default_factory=dict)
    tainted: Collection[str] = ()
    """The nodes that have this Module's upgrade taint, or are just getting it."""
    deferred: Mapping[str, datetime] = field(default_factory=dict)
    """The nodes that have had a turn in vain, with when they may have another."""
    yielded: Mapping[str, datetime] = field(default_factory=dict)
    """Those that made way for others, with when they may ask another to do the same."""
    pending: PendingNodes = field(default_factory=PendingNodes)
    awaiting_boot: bool = False
    """Some node needs a canary's proof, and can only move when it boots."""
    waiting_for: Mapping[str, str] = field(default_factory=dict)
    busy: Set[str] = frozenset()
    """The nodes whose devices are in use."""
    budgets: Mapping[Key, Budget] = field(default_factory=dict)
    too_many_unhealthy: bool = False
    """The cause is then probably not on the nodes, so none is repaired."""
    in_doubt: bool = False
    """Upgraded nodes are failing, and their deadline will tell whether the revision is to blame."""


def count(number_or_share: int | str, total: int) -> int:
    """Resolve a number, or a percentage such as "10%", which rounds down."""
    if isinstance(number_or_share, int):
        return number_or_share
    return total * int(number_or_share.removesuffix("%")) // 100


def max_unavailable(policy: UpgradePolicy, total: int) -> int:
    return max(1, min(count(policy.max_unavailable, total), MAX_AT_ONCE))


def admit(
    module: ResolvedModule,
    rollout: Rollout,
    nodes: RolloutNodes,
    *,
    window_open: bool,
    now: datetime,
) -> Rollout:
    """Fill in the nodes that are upgrading, and those that may begin."""
    listed = _fill(module, rollout, nodes, window_open, now)
    for name in _yielding(module, rollout, nodes, listed, window_open, now):
        listed[name] = replace(listed[name], phase="Done", waiting_for="it yields its place")
    # A node that has booted waits for this answer without its driver, so a refusal must end that.
    is_refused = any(each.has_booted for each in nodes.pending.kinds())
    is_moving = window_open and not (module.paused or rollout.failure)
    return replace(
        rollout,
        nodes=tuple(sorted(listed.values(), key=lambda each: each.node)[:MAX_AT_ONCE]),
        canary=_overtaken_canary(module, rollout, nodes),
        needs_canary=is_moving
        and nodes.awaiting_boot
        and not (listed or nodes.tainted or is_refused),
    )


def _yielding(
    module: ResolvedModule,
    rollout: Rollout,
    nodes: RolloutNodes,
    listed: Collection[str],
    window_open: bool,
    now: datetime,
) -> list[str]:
    """Name the nodes whose blocked drains keep out a node that would get further."""
    blocked = {n: each.blocked_since for n, each in nodes.in_flight.items() if each.blocked_since}
    if not blocked:
        return []
    may_evict = module.drain == "Evict" and now >= min(blocked.values()) + PATIENCE
    hopeful = {
        name: each
        for name, each in nodes.pending.items()
        if name not in blocked and nodes.yielded.get(name, now) <= now
        if name not in nodes.busy or may_evict
    }
    without_them = with_fields(
        nodes,
        in_flight={name: each for name, each in nodes.in_flight.items() if name not in blocked},
        tainted=[name for name in nodes.tainted if name not in blocked],
        pending=PendingNodes(hopeful),
    )
    kept_out = _fill(module, rollout, without_them, window_open, now).keys() - listed
    zones = {nodes.pending[name].zone for name in kept_out}
    has_other_zone = zones - {nodes.in_flight[name].zone for name in blocked}
    return sorted(blocked)[: None if has_other_zone else len(kept_out)]


def _fill(
    module: ResolvedModule, rollout: Rollout, nodes: RolloutNodes, window_open: bool, now: datetime
) -> dict[str, Upgrade]:
    budget = max_unavailable(module.policy, nodes.total)
    listed = {each.node: each for each in _under_way(module, rollout, nodes, budget)}
    taken = {*listed, *nodes.tainted}
    if own := nodes.budgets.get(module.key):
        # Where another Module's upgrade takes this one out, that uses up its budget too.
        elsewhere = own.unavailable - taken - {each.node for each in rollout.nodes}
        budget = min(budget, own.most - len(elsewhere))
    zones = {each.zone for each in nodes.in_flight.values()}
    others = {key: set(each.unavailable) for key, each in nodes.budgets.items()}
    # A node that has lost its assignment in mid-upgrade may have been the canary.
    at_risk = {
        n for n in taken if n not in nodes.in_flight or is_canary(module, nodes.in_flight[n])
    }

    def may_join(name: str) -> bool:
        pending, retry_at = nodes.pending[name], nodes.deferred.get(name)
        if name in listed or (retry_at and now < retry_at) or (pending.canary and at_risk - {name}):
            return False
        may_start = _may_start(module, rollout, nodes, pending, window_open)
        if len(taken | {name}) > budget or not may_start:
            return False
        interrupted = others.keys() & pending.interrupts
        has_room = all(len(others[k] | {name}) <= nodes.budgets[k].most for k in interrupted)
        return has_room and zones <= {pending.zone}

    for name in queue(rollout, nodes, may_join) if len(listed) < budget else ():
        pending = nodes.pending[name]
        listed[name] = Upgrade(
            name,
            "Pulling",
            _in_short(module.key, pending.fallback),
            rolling_back=pending.urgency is Urgency.TAKE_BACK,
            waiting_for=nodes.waiting_for.get(name, ""),
            repair=pending.repair,
        )
        taken.add(name)
        zones.add(pending.zone)
        at_risk.update([name] * pending.canary)
        for key in others.keys() & pending.interrupts:
            others[key].add(name)
        if len(listed) >= budget:
            break
    return listed


def is_canary(module: ResolvedModule, node: InFlight) -> bool:
    """Whether it is trying a revision that is unproven for its group, or recovering from one."""
    upgrade = node.assignment.upgrade
    assert upgrade is not None
    is_proven = module.ledger.is_proven(node.group, upgrade.goal)
    return upgrade.purpose is Purpose.ROLLBACK or not (is_proven or upgrade.repair)


def is_large(rollout: Rollout | None) -> bool:
    return rollout is not None and len(rollout.nodes) > LARGE


def orders(rollout: Rollout) -> set[tuple[str, bool, bool, bool, str | None]]:
    """Return what is acted on in status.rollout.nodes. The rest of an entry only describes."""
    return {
        (e.node, e.phase == "Done", e.rolling_back, e.went_down, e.repair) for e in rollout.nodes
    }


def can_wait(stored: Rollout, new: Rollout, nodes: RolloutNodes) -> bool:
    """Whether a new status may share its write with the next.

    In a large rollout some node finishes at every moment. Their places are given out together,
    once a quarter of them is free. Whatever stops a node or turns it back is written at once.
    """
    if replace(stored, nodes=()) != replace(new, nodes=()):
        return False
    before, after = orders(stored), orders(new)
    left = [node for node, *_ in before - after]
    if any(node in nodes.pending or node in nodes.in_flight for node in left):
        return False
    return len(after - before) <= len(left) < len(before) / 4 or before == after


def queue(
    rollout: Rollout, nodes: RolloutNodes, may_join: Callable[[str], bool] = lambda name: True
) -> Iterator[str]:
    """Yield the pending nodes that may join, in the order of their turns.

    A few nodes have a part in some rollout already. The others differ from the rest of their batch
    only by name and by being busy, so where one of them may not join, none is looked at.
    """
    admitted = {each.node for each in rollout.nodes if each.phase == "Pulling"}

    def rank(name: str) -> tuple[bool, Urgency, bool, bool, float, Urgency, str, bool, str]:
        pending, retry_at = nodes.pending[name], nodes.deferred.get(name) or nodes.yielded.get(name)
        return (
            name in nodes.yielded,
            min(pending.urgency, Urgency.BROKEN),
            pending.urgency is Urgency.POOR_WITNESS,
            name not in admitted,
            retry_at.timestamp() if retry_at else 0,
            pending.urgency,
            # A canary is an idle node of any zone. After the canaries, the zones follow each other.
            "" if pending.canary else pending.zone,
            name in nodes.busy,
            name,
        )

    unavailable = (each.unavailable for each in nodes.budgets.values())
    involved = admitted.union(
        nodes.in_flight, nodes.deferred, nodes.yielded, nodes.tainted, *unavailable
    )
    first = sorted((name for name in involved if name in nodes.pending), key=rank)

    def idle_first(batch: Sequence[str]) -> Iterator[str]:
        for is_busy in (False, True):
            yield from (n for n in batch if n not in involved and (n in nodes.busy) == is_busy)

    others = (takewhile(may_join, idle_first(each)) for each in nodes.pending.batches())
    return filter(may_join, merge(first, *others, key=rank))


def _under_way(
    module: ResolvedModule, rollout: Rollout, nodes: RolloutNodes, budget: int
) -> Iterator[Upgrade]:
    """List the nodes that are being upgraded. One that is only draining may still be called off."""
    was_down = {each.node for each in rollout.nodes if each.went_down}
    kept, has_canary = 0, False
    for name, node in sorted(
        nodes.in_flight.items(), key=lambda each: (each[1].assignment.can_be_released, each[0])
    ):
        upgrade, canary = node.assignment.upgrade, is_canary(module, node)
        assert upgrade is not None
        is_halted = _is_halted(module, rollout, nodes, upgrade.purpose)
        has_no_place = is_halted or kept >= budget or (canary and has_canary)
        called_off = bool(node.assignment.can_be_released and has_no_place)
        kept, has_canary = kept + (not called_off), has_canary or (canary and not called_off)
        phase, waiting_for = upgrade.phase, truncate(nodes.waiting_for.get(name, ""))
        is_down = node.down_with_new_load or (name in was_down and not node.up)
        is_on_trial = (canary and _has_spec(module, node)) or upgrade.purpose is Purpose.TAKE_BACK
        yield Upgrade(
            node=name,
            phase="Done" if called_off else _LISTED_AS[type(phase)],
            previous=_in_short(module.key, upgrade.fallback),
            devices=upgrade.before.devices or None,
            rolling_back=upgrade.purpose.goes_back,
            started_at=_in_seconds(phase.started_at if isinstance(phase, Reloading) else None),
            healthy_since=_in_seconds(
                phase.healthy_since if isinstance(phase, Verifying) else None
            ),
            waiting_for="its upgrade is called off" if called_off else waiting_for,
            went_down=is_down and is_on_trial,
            repair=upgrade.repair,
        )


def _overtaken_canary(module: ResolvedModule, rollout: Rollout, nodes: RolloutNodes) -> str:
    """Of the nodes that an edit found in mid-upgrade, name the one that goes on to the new spec."""
    overtaken = []
    for name, node in sorted(nodes.in_flight.items()):
        upgrade, spec = node.assignment.upgrade, module.revision(module.revision_id, node.group)
        assert upgrade is not None
        if _has_spec(module, node):
            return ""
        is_committed = not (node.assignment.can_be_released or upgrade.repair)
        is_stale = upgrade.attempt != module.attempt and is_committed
        if is_stale and node.up and spec.is_mapped and not same_revision(upgrade.fallback, spec):
            overtaken.append((not is_canary(module, node), name))
    return min(overtaken)[1] if overtaken and not rollout.failure else ""


def _has_spec(module: ResolvedModule, node: InFlight) -> bool:
    upgrade, spec = node.assignment.upgrade, module.revision(module.revision_id, node.group)
    is_forward = upgrade is not None and upgrade.purpose is Purpose.UPGRADE
    return bool(upgrade and is_forward and same_revision(upgrade.goal, spec))


def _is_halted(
    module: ResolvedModule, rollout: Rollout, nodes: RolloutNodes, purpose: Purpose
) -> bool:
    if purpose.goes_back:
        return rollout.failure is None or rollout.failure.take_back
    if purpose is Purpose.REPAIR:
        return module.paused or nodes.too_many_unhealthy
    return module.paused or rollout.failure is not None


def _may_start(
    module: ResolvedModule, rollout: Rollout, nodes: RolloutNodes, node: Pending, window_open: bool
) -> bool:
    purpose = _PURPOSES.get(node.urgency, Purpose.UPGRADE)
    if _is_halted(module, rollout, nodes, purpose):
        return False
    gets_another_revision = purpose is Purpose.UPGRADE and node.urgency is not Urgency.UNVERIFIED
    return not gets_another_revision or (window_open and not nodes.in_doubt)


def _in_short(module: Key, revision: NodeRevision) -> Entry:
    """Leave out what can be large, such as the parameters."""
    full = revision.config or ModuleConfig("", "", False, Modprobe())
    modprobe = Modprobe(full.modprobe.module_name)
    config = ModuleConfig(full.kernel_version, full.container_image, full.insecure_pull, modprobe)
    names = {"version": revision.version, "revision": revision.id.driver}
    return replace(Entry(module.name, module.namespace, "", config), **names)


def _in_seconds(time: datetime | None) -> datetime | None:
    return time and time.replace(microsecond=0)
