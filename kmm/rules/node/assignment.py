"""A node's assignment: the revision that it should run, the one to go back to, and why.

It is an annotation of the Node, written in the same patch as the labels and the upgrade taint. So
it survives the loss of any other object, and always agrees with those.
"""

from datetime import datetime
from enum import StrEnum
from functools import lru_cache
from typing import Literal

import msgspec

from informers.resource import Key, Value
from kmm import labels
from kmm.api.core import Node, Toleration
from kmm.api.rollout import RepairStep
from kmm.rules import names
from kmm.rules.module.ledger import Finding
from kmm.rules.module.revisions import NOTHING, NodeRevision, same_revision


class Origin(StrEnum):
    """How a node came by its revision."""

    SPEC = "Spec"
    LEDGER = "Ledger"
    UPGRADE = "Upgrade"
    ROLLBACK = "Rollback"
    ADOPTED = "Adopted"


class Purpose(StrEnum):
    UPGRADE = "Upgrade"
    TAKE_BACK = "TakeBack"
    """The rollout has failed or was aborted, and an earlier revision is tried in its place."""
    ROLLBACK = "Rollback"
    """The node returns to what it had. Nothing is on trial, and there is no other way back."""
    REPAIR = "Repair"
    """The node keeps its revision, of which a part is stopped and started again."""

    @property
    def goes_back(self) -> bool:
        return self in (Purpose.TAKE_BACK, Purpose.ROLLBACK)


class Draining(Value, frozen=True, tag=True):
    """The node is tainted, and the users of its devices leave. It still runs what it had."""

    tainted_at: datetime
    """Pods that were made later are not evicted."""


class Reloading(Value, frozen=True, tag=True):
    """The drain is over, and the node is getting its next revision."""

    drained_at: datetime
    started_at: datetime
    """The deadline counts from here. Each pause moves it on by as long as it lasted."""
    paused_at: datetime | None = None
    drained_for_reboot: bool = False


class Verifying(Reloading, frozen=True, tag=True):
    """The node is as healthy as it was, and must stay so."""

    healthy_since: datetime | None = None
    """None until its health check has passed."""


class Baseline(Value, frozen=True):
    """How a node was before its upgrade."""

    broken: bool = False
    devices: int = 0
    """How many it offered. With fewer, it has got worse."""
    best_devices: int = 0
    """How many it must offer to prove anything."""
    dependents: tuple[Key, ...] = ()
    """The other Modules that served here, and must serve again."""
    serving: bool = False
    """It was serving when this was noted, so its count of devices is its own."""
    resources: tuple[tuple[str, int], ...] = ()
    """If the device plugin's own are unknown: how much it offered of each extended resource."""


class Oops(Value, frozen=True):
    """The revision on trial has crashed in the kernel, and only a reboot takes it out safely."""

    boot_id: str
    quote: str


class Restart(Value, frozen=True):
    """What a repair has yet to take from the node. Each part then comes back as it always does."""

    plugin_pods: tuple[str, ...] = ()
    """By UID."""
    loaded_at: str | None = None
    """The time of the load that is to be undone."""
    boot_id: str = ""


_NO_RESTART = Restart()


class NodeUpgrade(Value, frozen=True):
    """While it has one, the node has the upgrade taint and counts against the budget."""

    purpose: Purpose
    goal: NodeRevision
    fallback: NodeRevision
    """What the node gets back if the goal fails."""
    attempt: str
    began: datetime
    phase: Draining | Reloading | Verifying
    before: Baseline = Baseline()
    oops: Oops | None = None
    repair: RepairStep | None = None
    restart: Restart = _NO_RESTART


class Passed(Value, frozen=True, tag=True):
    finding: Finding


class Failed(Value, frozen=True, tag=True):
    finding: Finding
    message: str
    attempt: str
    take_back: bool = False
    retry_at: datetime | None = None
    """Set if its rollback failed too: when it may be taken back again."""


class NoVerdict(Value, frozen=True, tag=True):
    """The upgrade says nothing of the revision, so the node yields its place until later."""

    message: str
    attempt: str
    retry_at: datetime
    tries: int = 1
    yielded: bool = False
    """It only made way for other nodes, so it may have any place that they leave free."""


Verdict = Passed | Failed | NoVerdict


class Unhealthy(Value, frozen=True):
    """The node has had a fault for longer than the deadline, and has not recovered."""

    since: datetime
    attempt: str
    own_fault: bool = False
    """Its revision works on its group, so no edit is to blame."""
    quarantined: bool = False
    may_recover: bool = False
    """It has since booted or been kept from serving, so a repair waits for another deadline."""


class Repairs(Value, frozen=True):
    """They outlast a recovery, so that a node which keeps breaking runs out of them."""

    tried: tuple[RepairStep, ...]
    last_at: datetime


class StartupTaint(Value, frozen=True):
    key: str
    boot_id: str
    """The last boot that was seen. The taint returns once for each further one."""
    has_returned: bool = False
    """So it is ours to lift if the Module leaves."""


class Assignment(Value, frozen=True):
    revision: NodeRevision = NOTHING
    """What the node should run now, also after a reboot or the loss of a Pod."""
    origin: Origin = Origin.SPEC
    tried: Literal["", "Passed", "NoVerdict"] = ""
    """How the upgrade ended that gave it this revision."""
    upgrade: NodeUpgrade | None = None
    verdict: Verdict | None = None
    """On its last upgrade. It stays for as long as the rollout needs it."""
    before_boot: NodeRevision | None = None
    """What it had until a boot moved it on. It gets that back if the new one does not load."""
    selector_hash: str = ""
    """Of the selector that the node last matched. It tells an edit from a change of labels."""
    tolerations: tuple[Toleration, ...] = ()
    """The Module's, as of then."""
    boot_id: str = ""
    """The boot in which it last had its kernel module."""
    best_devices: int = 0
    """The most devices that it has offered. Written once it has offered fewer."""
    resource_names: tuple[str, ...] = ()
    """The Module's, when the node last ran the spec. Its Pods request those until its upgrade."""
    other_resources: tuple[str, ...] | None = None
    """The extended resources that it offered before the device plugin started, if we saw that."""
    unhealthy: Unhealthy | None = None
    repairs: Repairs | None = None
    startup_taint: StartupTaint | None = None

    @property
    def reloading(self) -> bool:
        return self.upgrade is not None and isinstance(self.upgrade.phase, Reloading)

    @property
    def restart(self) -> Restart:
        return self.upgrade.restart if self.upgrade and self.reloading else _NO_RESTART

    @property
    def can_be_released(self) -> bool:
        """Its upgrade has only drained it so far, and can be called off."""
        upgrade = self.upgrade
        return bool(
            upgrade
            and upgrade.purpose is not Purpose.ROLLBACK
            and isinstance(upgrade.phase, Draining)
            and same_revision(self.revision, upgrade.fallback)
        )

    @property
    def is_committed(self) -> bool:
        """Its upgrade has taken something from it, and must be seen through."""
        return self.upgrade is not None and not self.can_be_released

    def oops_in(self, node: Node) -> Oops | None:
        """Return the oops that the node's running kernel has had."""
        oops = self.upgrade.oops if self.upgrade else None
        return oops if oops and oops.boot_id == node.status.node_info.boot_id else None

    @property
    def retry_at(self) -> datetime | None:
        """Until then, it gets no other turn."""
        match self.verdict:
            case Failed(retry_at=retry_at) | NoVerdict(retry_at=retry_at, yielded=False):
                return retry_at
        return None


def assignment_of(node: Node, module: Key) -> Assignment | None:
    text = node.metadata.annotations.get(labels.node_assignment(*module))
    return _decode(text) if text else None


def assignments(node: Node) -> dict[Key, Assignment]:
    modules = filter(None, map(names.module_of_annotation, node.metadata.annotations))
    return {key: found for key in modules if (found := assignment_of(node, key))}


def encode(record: Value | None) -> str | None:
    """Return an annotation's value. None removes the annotation."""
    return None if record is None else msgspec.json.encode(record).decode()


@lru_cache(512)
def _decode(text: str) -> Assignment | None:
    """One that somebody has spoilt counts as lost, and is adopted anew."""
    try:
        return msgspec.json.decode(text, type=Assignment)
    except msgspec.DecodeError:
        return None
