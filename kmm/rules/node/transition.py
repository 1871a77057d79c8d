"""When and why a node loads or unloads a kernel module."""

from dataclasses import dataclass
from enum import StrEnum

from kmm.api.nmc import Entry
from kmm.rules.module.revisions import same_driver
from kmm.rules.node.model import ModuleOnNode
from kmm.rules.states import Reason, State, node_pressure


class Cause(StrEnum):
    """Why a kernel module has to go."""

    NOT_WANTED = "the node should no longer have it"
    DEPENDENCY_UNLOADED = "a Module that it depends on is being unloaded"
    REPLACED = "another driver replaces it"
    REPAIR = "the node is unhealthy, and a reload may repair it"


@dataclass(frozen=True, slots=True)
class Stay:
    """The kernel keeps what it has."""


@dataclass(frozen=True, slots=True)
class Load:
    entry: Entry


@dataclass(frozen=True, slots=True)
class Unload:
    """The plugin stops, its users and dependents go, and then the unloader runs."""

    entry: Entry
    cause: Cause


@dataclass(frozen=True, slots=True)
class Reboot:
    """The plugin stops, and the node boots without the kernel module."""

    entry: Entry | None
    """None for a Module that has only a plugin."""


@dataclass(frozen=True, slots=True)
class LeaveToOther:
    """The plugin stops. The kernel module stays, since another Module serves from it."""

    waiting: Reason | None = None
    """Set while the load is still ours to answer for."""


@dataclass(frozen=True, slots=True)
class Postpone:
    """No unloader could run now, so the plugin is not stopped for one."""

    reason: Reason


@dataclass(frozen=True, slots=True)
class AwaitReboot:
    """The plugin stops. After an oops any worker could hang, so none is run."""

    reason: Reason


Transition = Stay | Load | Unload | Reboot | LeaveToOther | Postpone | AwaitReboot


def plan_transition(
    node: ModuleOnNode, loaded: Entry | None, wanted: Entry | None, *, successor_can_load: bool
) -> Transition:
    """`successor_can_load`: the wanted image is on the node, and no taint bars its loader."""
    boot_id = node.node.status.node_info.boot_id
    if oops := node.assignment and node.assignment.oops_in(node.node):
        return AwaitReboot(Reason(State.NEEDS_REBOOT, f"an unload could hang after {oops.quote}"))
    if boot_id and node.assignment and node.assignment.restart.boot_id == boot_id:
        pressure = node_pressure(node.node)
        return Postpone(pressure) if pressure else Reboot(loaded or wanted)
    if loaded is None:
        return Load(wanted) if wanted else Stay()
    cause = _why_unload(node, loaded, wanted, successor_can_load)
    if cause is None:
        return Stay()
    if cause is Cause.NOT_WANTED and (heir := node.heir):
        waiting = Reason(State.WAITING_FOR_OWNER, f"the Module {heir.module} takes it over")
        return LeaveToOther(None if heir.has_it else waiting)
    if node.rival and node.rival.shares:
        return LeaveToOther() if cause is Cause.NOT_WANTED else Stay()
    if loaded.keep_loaded and not node.reloading:
        return Stay()
    if cause is Cause.REPLACED and node.pinned_by and not loaded.keep_loaded:
        return Stay()
    if pressure := node_pressure(node.node):
        return Postpone(pressure)
    return Reboot(loaded) if loaded.keep_loaded else Unload(loaded, cause)


def _why_unload(
    node: ModuleOnNode, loaded: Entry, wanted: Entry | None, successor_can_load: bool
) -> Cause | None:
    """A taint is no cause: it only withdraws the label `ready`."""
    if wanted is None:
        return Cause.NOT_WANTED
    if any(not dependency.loaded for dependency in node.missing):
        return Cause.DEPENDENCY_UNLOADED
    if successor_can_load and not same_driver(loaded, wanted):
        return Cause.REPLACED
    if node.assignment and node.assignment.restart.loaded_at == loaded.last_transition_time:
        return Cause.REPAIR
    return None
