"""A Module's conditions. Their size is bounded.

Ready, Progressing and Degraded are for people and scripts. Reconciling and Stalled are for kstatus,
with which Helm and Flux wait: they keep waiting while the first is true, and give up on the second.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from heapq import nsmallest

from kmm.api.module import Condition, Module
from kmm.api.rollout import Failure
from kmm.rules.images.kernels import unknown_variables
from kmm.rules.module.ledger import Group
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.states import Reason, State
from kmm.rules.text import join_first, printable, truncate

NodesByReason = Mapping[Reason, Collection[str]]

MAX_PROBLEMS = 8
MAX_DETAILS = 3
MAX_BUSY_NODES = 10
HOW_TO_FINISH = (
    "a node is upgraded once it is idle or boots, or now with upgradePolicy's drain: Evict"
)
MAX_MESSAGE = 8000
BUILD_OUTPUT_OMITTED = "an image could not be made; `kmm status` has the cause"
CHECK_FAILED = "its health check failed"
IMAGE_REFUSED = "the image would not load"
OOPSED = "the driver has crashed in the kernel"
CANARIES_LOST = "two canaries in a row went down with the new revision, and were then removed"
OUTBREAK = "nodes have broken since they passed with the new revision, and are taken back"
PULL_SECRET_UNUSABLE = "PullSecretUnusable"
MIXED_DIGESTS = "MixedDigests"
_NOTES = (PULL_SECRET_UNUSABLE, MIXED_DIGESTS)
UPDATING = "UpdatingPlugin"
NOTHING_UPGRADING = "no node is upgrading"
_ORDER = {state: rank for rank, state in enumerate(State)}
_DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"
_NEEDS_A_PERSON = (
    "InvalidSpec",
    "DeletionProtected",
    "RolloutAborted",
    "RolloutFailed",
    State.REMOVAL_HELD,
    State.NEEDS_REBOOT,
)


@dataclass(frozen=True, slots=True)
class Problem:
    """A wait or a failure."""

    reason: str
    message: str
    failed: bool = False
    holds_release: bool = True
    """Otherwise it is no edit's doing, and nothing that waits for an edit should wait for it."""


UP_TO_DATE = Problem("UpToDate", "nothing is left to do")
NOT_STALLED = Problem("NotStalled", "no failure is final")


def of_nodes(nodes: NodesByReason) -> list[Problem]:
    """Sum up the nodes that are not settled, those furthest along first."""
    by_state: dict[State, dict[str, Collection[str]]] = {}
    for (state, detail), names in nodes.items():
        if not state.settled:
            by_state.setdefault(state, {})[detail] = names
    return [
        Problem(state, _name_nodes(state, by_state[state]), state.failed)
        for state in sorted(by_state, key=_ORDER.__getitem__, reverse=True)
    ]


def _name_nodes(state: State, details: Mapping[str, Collection[str]]) -> str:
    """Each busy node has Pods of its own, and those are what an administrator needs to know."""
    if state is not State.WAITING_FOR_HOLDERS:
        return name_by_detail(details, "node")
    advice = f"; {HOW_TO_FINISH}"
    pods = {why.removesuffix(advice): names for why, names in details.items()}
    return name_by_detail(pods, "node", MAX_BUSY_NODES) + advice * (pods.keys() != details.keys())


def of_module(module: ResolvedModule, own_faults: Set[str] = frozenset()) -> list[Problem]:
    found = [Problem("InvalidSpec", truncate(each), failed=True) for each in module.problems]
    if module.module and module.module.metadata.deleting and not module.gone:
        message = "the Module is deleted, and unloads nothing until deletionProtection is false"
        found.append(Problem("DeletionProtected", message, failed=True))
    if module.frozen and not module.problems and module.plugin_sets.unidentified:
        found.append(Problem(UPDATING, "its DaemonSets are being taken over"))
    rollout = module.rollout
    if rollout is None:
        return found
    if rollout.aborted:
        message = "nodes that have this revision are taken back to the proven one"
        if rollout.failure and rollout.failure.take_back:
            message = describe_failure(rollout.failure)
        found.append(Problem("RolloutAborted", message, failed=True))
    elif failure := rollout.failure:
        found.append(Problem("RolloutFailed", describe_failure(failure), failed=True))
    for upgrade in [each for each in rollout.nodes if not each.repair][:MAX_DETAILS]:
        reason = "RollingBack" if upgrade.rolling_back else "RollingOut"
        message = f"{upgrade.node} is {upgrade.phase}: {upgrade.waiting_for}"
        holds_release = upgrade.node not in own_faults
        found.append(Problem(reason, message.removesuffix(": "), holds_release=holds_release))
    return found


def describe_failure(failure: Failure) -> str:
    if failure.message.startswith((CANARIES_LOST, OUTBREAK)):
        return failure.message
    outcomes = {CHECK_FAILED: "is rolled back", IMAGE_REFUSED: "is untouched", OOPSED: "has failed"}
    what = outcomes.get(failure.message.partition(":")[0], "missed its deadline and is rolled back")
    if failure.take_back:
        what = "failed with the earlier revision, so it keeps this one and no more are taken back"
    return f"{failure.node} {what}: {failure.message}"


def conditions(
    module: ResolvedModule,
    problems: Sequence[Problem],
    nodes: NodesByReason,
    now: str,
    own_faults: Set[str] = frozenset(),
) -> tuple[Condition, ...]:
    """`own_faults` are the nodes that have broken under a revision that works elsewhere."""
    assert module.module is not None
    broken, others = _split(nodes, own_faults)
    excused = [replace(each, holds_release=False) for each in of_nodes(broken)]
    notes = [each for each in problems if each.reason in _NOTES]
    found = [*of_module(module, own_faults), *of_nodes(others), *excused]
    found += (each for each in problems if each not in notes)
    found.sort(key=lambda each: not each.holds_release)
    failures = [each for each in found if each.failed]
    waits = [each for each in found if not each.failed]
    halt = _halt(module)
    if halt and any(
        each.reason == State.WAITING_FOR_TURN or HOW_TO_FINISH in each.message for each in waits
    ):
        waits.insert(0, halt)
    if module.gone:
        waits.insert(0, Problem("Deleting", "the Module is being removed from its nodes"))
    # A mistyped variable or Secret may well be the cause of a failure, but is none by itself.
    notes += [
        Problem("UnknownVariable", note) for note in unknown_variables(module.snapshot.container)
    ]
    notes += _unserved(nodes)
    settled = _settled(nodes, notes)
    unfinished = [each for each in failures + waits if each.holds_release]
    stall = _stall(module, [each for each in unfinished if each.failed], others, now)
    ready = not failures and not waits
    failures += notes if failures else []
    waits += notes if waits and not failures else []
    rows = {
        "Ready": (ready, failures + waits or [settled]),
        "Progressing": (bool(waits) and not halt, waits or failures[:1] or [settled]),
        "Degraded": (bool(failures), failures or [Problem("NoFailures", "nothing is failing")]),
        "Reconciling": (bool(unfinished) and not stall, unfinished[:1] or [UP_TO_DATE]),
        "Stalled": (stall is not None, [stall or NOT_STALLED]),
    }
    generation = module.module.metadata.generation
    # Reconciling starts anew with each edit, so a correction gets a whole deadline of its own.
    stored = (
        each
        for each in module.module.status.conditions
        if each.type != "Reconciling" or each.observed_generation == generation
    )
    return as_conditions(rows, stored, generation, now)


def _split(nodes: NodesByReason, some: Set[str]) -> tuple[NodesByReason, NodesByReason]:
    if not some:
        return {}, nodes
    inside = {why: part for why, names in nodes.items() if (part := some & set(names))}
    return inside, {why: rest for why, names in nodes.items() if (rest := set(names) - some)}


def _unserved(nodes: NodesByReason) -> list[Problem]:
    """Name the selected nodes that a taint keeps the Module from. That is no failure."""
    details = {why: names for (state, why), names in nodes.items() if state is State.TAINTED}
    message = f"{name_by_detail(details, 'node')}: selected, but not served"
    return [Problem(State.TAINTED, message)] if details else []


def mixed_digests(digests: Mapping[tuple[Group, str, str], Collection[str]]) -> list[Problem]:
    """Name the tags that stand for different images on the nodes of one group."""
    by_tag: dict[tuple[Group, str], dict[str, Collection[str]]] = {}
    for (group, image, digest), names in sorted(digests.items()):
        by_tag.setdefault((group, image), {})[digest] = names
    return [
        Problem(MIXED_DIGESTS, f"{image} differs between {name_by_detail(its, 'node')}")
        for (_, image), its in by_tag.items()
        if len(its) > 1
    ][:MAX_DETAILS]


def stall_deadline(module: Module) -> datetime | None:
    """Return when the failure in the stored conditions will have lasted too long."""
    since = [_true_now(module, kind) for kind in ("Degraded", "Reconciling")]
    if None in since:
        return None
    began = max(datetime.fromisoformat(each.last_transition_time) for each in since if each)
    return began + timedelta(seconds=module.spec.upgrade_policy.progress_deadline_seconds)


def as_conditions(
    rows: Mapping[str, tuple[bool, Sequence[Problem]]],
    stored: Iterable[Condition],
    generation: int,
    now: str,
) -> tuple[Condition, ...]:
    """Turn each type's truth and causes into a condition, which keeps its time while it stays."""
    before = {each.type: each for each in stored}
    result = []
    for kind, (true, causes) in rows.items():
        old = before.pop(kind, None)
        since = old.last_transition_time if old and old.status == str(true) else now
        lines = (f"{each.reason}: {each.message}" for each in causes[:MAX_PROBLEMS])
        message = printable("\n".join(lines) if len(causes) > 1 else causes[0].message)
        message = message if len(message) <= MAX_MESSAGE else message[: MAX_MESSAGE - 1] + "…"
        result.append(Condition(kind, str(true), str(causes[0].reason), message, since, generation))
    return (*result, *before.values())


def without_build_output(message: str, reason: str = "") -> str:
    """Cut the quotes of a builder's log out of a message. A build may have printed a Secret."""
    if reason == State.IMAGE_FAILED and not message.startswith(f"{reason}: "):
        return BUILD_OUTPUT_OMITTED
    return re.sub(f"({State.IMAGE_FAILED}: ).*", rf"\1{BUILD_OUTPUT_OMITTED}", message)


def stored_write_failures(stored: Iterable[Condition]) -> list[Problem]:
    """Return the failing writes that the stored conditions quote."""
    degraded = next((c for c in stored if (c.type, c.status) == ("Degraded", "True")), None)
    if degraded is None:
        return []
    several = degraded.message.startswith(f"{degraded.reason}: ")
    lines = degraded.message.split("\n") if several else [f"{degraded.reason}: {degraded.message}"]
    quoted = (line.partition(": ") for line in lines)
    return [Problem(r, message, failed=True) for r, _, message in quoted if r == State.WRITE_FAILED]


def _stall(
    module: ResolvedModule,
    failures: Sequence[Problem],
    nodes: NodesByReason,
    now: str,
) -> Problem | None:
    """Say why waiting longer is no use. A failure that may pass first gets its deadline."""
    assert module.module is not None
    if final := next((each for each in failures if each.reason in _NEEDS_A_PERSON), None):
        return final
    if not failures or _rollout_is_moving(module, nodes):
        return None
    deadline, before = stall_deadline(module.module), _true_now(module.module, "Stalled")
    was_overdue = before is not None and before.reason == _DEADLINE_EXCEEDED
    if was_overdue or (deadline and datetime.fromisoformat(now) >= deadline):
        return Problem(_DEADLINE_EXCEEDED, f"{failures[0].reason}: {failures[0].message}")
    return None


def _rollout_is_moving(module: ResolvedModule, nodes: NodesByReason) -> bool:
    """A node that is being upgraded has a deadline of its own, once its images are pulled."""
    failing = [names for (state, _), names in nodes.items() if state.failed]
    return any(
        upgrade.phase != "Pulling" or not any(name in names for names in failing)
        for name, upgrade in module.upgrades.items()
        if not upgrade.repair
    )


def _true_now(module: Module, kind: str) -> Condition | None:
    """Return a stored condition, if it is true of the present spec."""
    wanted = (kind, "True", module.metadata.generation)
    stored = module.status.conditions
    return next((c for c in stored if (c.type, c.status, c.observed_generation) == wanted), None)


def _halt(module: ResolvedModule) -> Problem | None:
    """Say why the rollout starts on no node, once none is upgrading."""
    rollout = module.rollout
    if rollout is None or any(not each.repair for each in rollout.nodes):
        return None
    if module.paused or rollout.failure:
        failed = "RolloutAborted" if rollout.aborted else "RolloutFailed"
        return Problem("Paused" if module.paused else failed, NOTHING_UPGRADING)
    if rollout.next_window:
        opening = f"{rollout.next_window:%Y-%m-%dT%H:%M:%SZ}"
        return Problem("WaitingForWindow", f"the next window opens at {opening}")
    return None


def name_by_detail(
    details: Mapping[str, Collection[str]], noun: str, most: int = MAX_DETAILS
) -> str:
    """Name the first few of those that share each of the first few details, and count the rest."""
    shown = nsmallest(most, details)
    parts = [
        f"{_name(details[each], noun)} ({truncate(each)})".removesuffix(" ()") for each in shown
    ]
    others = sum(map(len, details.values())) - sum(len(details[detail]) for detail in shown)
    return "; ".join(parts) + (f"; and {others} more {noun}s" if others else "")


def _name(names: Collection[str], noun: str) -> str:
    return f"{count_of(len(names), noun)}: {join_first(nsmallest(5, names), len(names))}"


def count_of(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _settled(nodes: NodesByReason, notes: Iterable[Problem]) -> Problem:
    ready = len(nodes.get(Reason(State.READY), ()))
    message = f"ready on {count_of(ready, 'node')}"
    for state in (State.OPTED_OUT, State.KEPT_UNTIL_REBOOT):
        if details := {why: names for (each, why), names in nodes.items() if each is state}:
            message += f"\n{state}: {name_by_detail(details, 'node')}"
    message += "".join(f"\n{note.reason}: {note.message}" for note in notes)
    return Problem("AllNodesReady" if ready else "NoEligibleNodes", message)
