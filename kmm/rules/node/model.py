"""What the rules are told about a Module on a node, and what they answer."""

import sys
from collections.abc import Iterable, Mapping
from enum import Enum, auto

from msgspec import Struct

from informers.resource import Key
from kmm.api.core import Node, Pod, Taint
from kmm.api.images import ImageSpec
from kmm.api.nmc import Entry
from kmm.api.rollout import RepairStep
from kmm.api.worker_report import Finding
from kmm.rules.module.plugin_sets import Slot
from kmm.rules.module.revisions import NOTHING, NodeRevision
from kmm.rules.node.assignment import Assignment, NodeUpgrade, Purpose
from kmm.rules.pods import Action, Image, Puller, Worker
from kmm.rules.states import Reason, State
from kmm.rules.text import join_first

UNCERTAIN = "it may use the device plugin; upgradePolicy.resourceNames makes that exact"


class DeviceUser(Struct, frozen=True):
    """A Pod on the node that uses the Module's devices."""

    pod: Key
    running: bool = True
    """The cache has claims and not their Pods, so only a live read can make this false."""
    certain: bool = True
    """Otherwise it requests an extended resource that may or may not be the device plugin's."""
    follows_label: bool = False
    """Its DaemonSet selects the Module's labels, so it goes when they do."""


def name_users(users: Iterable[DeviceUser]) -> str:
    found = list(users)
    is_guess = not all(each.certain for each in found)
    return join_first(each.pod for each in found) + f" ({UNCERTAIN})" * is_guess


class Dependency(Struct, frozen=True):
    """Another Module, named by a label of the selector, that this node wants and lacks."""

    label: str
    module: Key
    loaded: bool
    """It is loaded and stays so: only its label was withdrawn."""


class Rival(Struct, frozen=True):
    """Another Module with the same kernel module or DRA driver on this node."""

    module: Key
    driver: str
    """Such as "the kernel module gpu"."""
    shares: bool = False
    """Both Modules were found with it here, and both go on serving from it."""


class Heir(Struct, frozen=True):
    """Another Module that keeps the very same kernel module loaded when this one leaves."""

    module: Key
    has_it: bool
    """Its own loader has found the load, so it is that Module's to unload."""


class DeviceCount(Struct, frozen=True):
    """How many of the Module's devices a node offers, as far as the caches know."""

    offered: int = 0
    best: int = 0
    enough: int = sys.maxsize
    """An administrator accepts this many, however many it has had."""

    @property
    def shortfall(self) -> str:
        return shortfall(self.offered, self.best)


def shortfall(offered: int, expected: int, what: str = "devices") -> str:
    return f"it offers {offered} of the {expected} {what} that it had" if offered < expected else ""


class ModuleOnNode(Struct, frozen=True):
    """One Module on one node, as observed."""

    node: Node
    wanted: Entry | None = None
    """Its entry in the NodeModulesConfig's spec."""
    recorded: Entry | None = None
    """Its entry in the NodeModulesConfig's status, which may be of an earlier boot."""
    worker: Worker | None = None
    pullers: Mapping[str, Puller] = {}
    """By `PullRequest.account`."""
    surplus: tuple[Pod, ...] = ()
    """Its workers that cannot be read, or that come after the first."""
    startup_checks: tuple[Pod, ...] = ()
    """Its health checks for the startup taint. An upgrade looks after its own."""
    plugins: tuple[Pod, ...] = ()
    """Its plugin Pods that have not finished."""
    users: tuple[DeviceUser, ...] = ()
    is_live: bool = False
    """Its Pods were read just now. Otherwise there may be more users, or fewer."""
    blocking_upgrade: tuple[DeviceUser, ...] = ()
    """The users of its devices and of its dependents', whom a reload would have to wait for."""
    missing: tuple[Dependency, ...] = ()
    dependents: tuple[Key, ...] = ()
    """Modules that select this one's labels and are still loaded or running here."""
    pinned_by: tuple[Key, ...] = ()
    """Those of them, and of their own dependents, that only a reboot unloads."""
    rival: Rival | None = None
    heir: Heir | None = None
    inherits_from: Key | None = None
    """It is that Module's heir, and nothing but the load is left of that one here."""
    assignment: Assignment | None = None
    devices: DeviceCount = DeviceCount()
    has_successor: bool = False
    """Another Module selects the node, and waits for the same driver."""
    moves_at_boot: bool = False
    """A rollout cannot reload it while it serves, so its boots are the only chance."""

    @property
    def upgrade(self) -> NodeUpgrade | None:
        return self.assignment.upgrade if self.assignment else None

    @property
    def reloading(self) -> bool:
        return self.assignment is not None and self.assignment.reloading


class StartWorker(Struct, frozen=True):
    action: Action
    entry: Entry
    why: str


class StartPull(Struct, frozen=True):
    images: tuple[Image, ...]
    check: Entry | None = None
    account: str = ""


class StartCheck(Struct, frozen=True):
    name: str


class StopMode(Enum):
    DELETE = auto()
    """Its result is recorded, or does not count."""
    CANCEL = auto()
    """Stop it, but keep the Pod until we have seen how it ended."""
    ABANDON = auto()
    """Wait no longer for it to stop. It may hang in the kernel, and the node is to reboot."""
    RETRY = auto()
    """Delete it after a pause, since the kubelet rejected it and may do so again."""
    RECHECK = auto()
    """Delete it after a long pause, since the obstacle that it has found may go."""


class StopPod(Struct, frozen=True):
    pod: Pod
    mode: StopMode
    why: str
    finished: bool = False
    """Its work is over, so its name can be freed without waiting for the kubelet."""


Step = StartWorker | StartPull | StartCheck | StopPod


class Selection(Struct, frozen=True):
    """Whether a Module should be on a node, and which taints keep it from working there."""

    selected: bool = False
    unmatched: dict[str, str] = {}
    """The labels of the selector that the node lacks."""
    taints: list[Taint] = []
    """The taints that the Module does not tolerate."""
    blocking: list[Taint] = []
    """Those of them that withdraw `ready` now."""
    held: Reason | None = None
    """Why the node keeps the driver, though the spec no longer gives it one."""
    by_edit: bool = False
    """It was an edit that took the node out, and no change of its labels."""

    @property
    def eligible(self) -> bool:
        return self.selected and not self.taints

    @property
    def lacking(self) -> str:
        pairs = (f"{key}={value}" for key, value in self.unmatched.items())
        return f"it lacks {join_first(pairs)}" if self.unmatched else ""


class Turn(Struct, frozen=True):
    """What a rollout has yet to do on a node."""

    goal: NodeRevision
    fallback: NodeRevision
    purpose: Purpose = Purpose.UPGRADE
    repair: RepairStep | None = None


class Decision(Struct, frozen=True):
    """What `assign` answers."""

    assignment: Assignment | None = None
    """None if the node should have nothing."""
    reason: Reason | None = None
    """Why the node does not simply run the spec."""
    turn: Turn | None = None
    """Set if a rollout could start on it now."""
    holds_load: bool = False
    """It has just booted, and loads nothing until it knows whether it is the canary."""
    selection: Selection = Selection()

    @property
    def revision(self) -> NodeRevision:
        return self.assignment.revision if self.assignment else NOTHING


class NodePlan(Struct, frozen=True):
    """What should be true of a Module on a node now, and why."""

    reason: Reason = Reason(State.NOT_SELECTED)
    wanted: Entry | None = None
    """What the NodeModulesConfig's spec should say."""
    recorded: Entry | None = None
    """What its status should say."""
    labels: dict[str, str | None] = {}
    """Changes to the node's labels; None removes one."""
    steps: tuple[Step, ...] = ()
    """To take once the NodeModulesConfig and the Node are written."""
    needs_live_read: bool = False
    """It disturbs something, or depends on Pods that no cache has."""

    decision: Decision = Decision()
    awaits_dependency: bool = False
    """Only the labels of Modules that are on their way here keep it from being selected."""
    loaded: Entry | None = None
    """What is loaded in this boot."""
    leaving: bool = False
    """What is loaded is on its way out."""
    starts_plugin: bool = False
    """The label changes let a plugin start, and none is running."""
    running: bool = False
    """It runs what it should, is labelled so, and its plugin is ready."""
    fault: str = ""
    """Why it does not serve, though nothing keeps it from that."""
    healthy: bool = False
    """It serves all its devices, if only from an earlier revision, and has no check to pass."""
    health: Reason | None = None
    """What its health adds to `reason`, which only says what is being done."""
    polls: bool = False
    """It waits for containers to stop, which no cache tells."""
    kept: Slot | None = None
    """The DaemonSet that should have left the node, and stays for the users of its devices."""
    pulled: bool = False
    """The images that its next step needs are on the node, and have passed the check."""
    pull_failure: str = ""
    findings: tuple[Finding, ...] = ()
    """What the check has against them."""
    images: tuple[ImageSpec, ...] = ()
    """The images that the node needs to exist."""

    @property
    def shown(self) -> Reason:
        """What the status says."""
        return self.health or self.reason

    @property
    def selected(self) -> bool:
        return self.decision.selection.selected

    @property
    def eligible(self) -> bool:
        return self.decision.selection.eligible

    @property
    def revision(self) -> NodeRevision:
        return self.decision.revision

    @property
    def turn(self) -> Turn | None:
        return self.decision.turn

    @property
    def state(self) -> State:
        return self.reason.state

    @property
    def detail(self) -> str:
        return self.reason.detail
