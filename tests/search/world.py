"""The small world: one rolling Module with a device plugin, and three nodes in two groups.

All of it is frozen values, so that two states that are alike are equal. A node has one device.
The three revisions differ in their kernel module, and share their plugin.
"""

from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from kmm.api.nmc import Entry
from kmm.api.rollout import Rollout
from kmm.rules.module.ledger import Page
from kmm.rules.node.assignment import Assignment
from kmm.rules.node.model import StartPull

NAMES, KERNELS, REVISIONS = ("a", "b", "c"), ("6.1", "7.0"), ("v1", "v2", "v3")
BOOT, EARLIER_BOOT = "this", "earlier"
_shared = {}


def revision_in(entry):
    return entry.config.container_image.removeprefix("gpu:")


class Frozen(Struct, frozen=True, cache_hash=True, gc=False):
    def but(self, **changes):
        """Equal values share one object, which saves memory and most comparisons."""
        changed = replace(self, **changes)
        return _shared.setdefault(changed, changed)


class Driver(StrEnum):
    """What a revision does in a group. That is decided when a node first loads it there."""

    WORKS = "works"
    DOES_NOT_LOAD = "does not load"
    OFFERS_NOTHING = "offers no devices"
    HANGS = "hangs the node"


class Worker(Frozen):
    action: str
    entry: Entry
    exit_code: int | None = None
    """After a failure the kubelet runs it again, with the same result."""
    found: Entry | None = None
    """The earlier load that a loader found."""
    is_cancelled: bool = False
    is_deleted: bool = False


class Machine(Frozen):
    """A node, with all that is stored for it."""

    name: str
    kernel: str
    up: bool = True
    is_leaving: bool = False
    """Its Node is being deleted behind a finalizer."""
    driver: Entry | None = None
    """What is really in its kernel."""
    driver_works: bool = False
    is_dead: bool = False
    """Its device is, with any driver."""
    is_stuck: bool = False
    """Its driver will not unload before the next boot."""
    has_job: bool = False
    has_plugin: bool = False
    has_offered: bool = False
    """The manager has seen it offer its device."""
    worker: Worker | None = None
    pulled: StartPull | None = None
    labels: frozenset[tuple[str, str]] = frozenset()
    annotations: frozenset[tuple[str, str]] = frozenset()
    is_tainted: bool = False
    assignment: Assignment | None = None
    wanted: Entry | None = None
    recorded: Entry | None = None

    @property
    def revision(self):
        return self.driver and revision_in(self.driver)

    @property
    def plugin_is_ready(self):
        return self.up and self.has_plugin and self.driver is not None

    @property
    def serves(self):
        return self.plugin_is_ready and self.driver_works and not self.is_dead


class StoredModule(Frozen):
    spec: str
    revisions: tuple[tuple[str, int, Page], ...]
    """Its ControllerRevisions, each with its number and its page of the ledger."""
    paused: bool = False
    retries: int = 0
    abort: str | None = None
    rollout: Rollout | None = None

    @property
    def is_stopped(self):
        return bool(self.rollout and self.rollout.failure)

    @property
    def listed(self):
        return {each.node for each in self.rollout.nodes} if self.rollout else set()


class State(Struct, frozen=True, cache_hash=True, gc=False):
    module: StoredModule
    machines: tuple[Machine, ...]
    """Those that exist, by name."""
    drivers: frozenset[tuple[str, str, Driver]]
    """By kernel and revision. Only the world and the referee know this."""
    evidence: Frozen
    rollout_lags: bool = False
    harm: tuple[str, str] | None = None
    """The promise that was broken on the way here, and how."""

    def with_machine(self, name, machine):
        """None removes the node."""
        others = [each for each in self.machines if each.name != name] + [machine] * bool(machine)
        return replace(self, machines=tuple(sorted(others, key=lambda each: each.name)))

    def driver(self, kernel, revision):
        return next((how for k, r, how in self.drivers if (k, r) == (kernel, revision)), None)

    def with_driver(self, kernel, revision, how):
        others = {each for each in self.drivers if each[:2] != (kernel, revision)}
        drivers = frozenset({*others, (kernel, revision, how)})
        return replace(self, drivers=_shared.setdefault(drivers, drivers))
