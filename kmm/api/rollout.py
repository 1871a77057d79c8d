"""A Module's spec.upgradePolicy and status.rollout."""

from datetime import datetime
from typing import Literal

from informers.resource import Value
from kmm.api.nmc import Entry

Phase = Literal["Pulling", "Draining", "Reloading", "Verifying", "Done"]


class UpgradePolicy(Value, frozen=True):
    strategy: Literal["Manual", "Rolling", "OnReboot"] = "Manual"
    """Manual reloads a node as soon as its spec, or its version label, changes. Rolling drains and
    reloads a few nodes at a time, and rolls back a node that fails. OnReboot never unloads: a node
    takes the new spec when it boots."""
    max_unavailable: int | str = 1
    """How many nodes may be upgrading at once: a number, or a percentage such as 10%."""
    progress_deadline_seconds: int = 600
    """How long one node may take from its unload until it is healthy."""
    min_ready_seconds: int = 15
    """How long a node must stay healthy to count as upgraded. It should cover the time that the
    plugin takes to report its devices."""
    paused: bool = False
    """Start on no more nodes. Those already unloading finish."""
    drain: Literal["Evict", "Wait"] = "Evict"
    """Evict the Pods that use the device, or wait for them to finish."""
    resource_names: tuple[str, ...] = ()
    """The extended resources that the device plugin offers, such as example.com/gpu. Pods that
    request one use the device, and the node must offer as many after the upgrade as before."""


class Upgrade(Value, frozen=True):
    node: str
    """The node's name."""
    phase: Phase
    """Pulling, Draining, Reloading, Verifying or Done."""
    previous: Entry
    """What the node ran before, and gets back if it fails."""
    devices: int | None = None
    """How many devices it offered before."""
    rolling_back: bool = False
    """It is getting the previous driver back."""
    fenced_at: datetime | None = None
    """When its drain began or, once that is over, ended. Pods made later are not evicted."""
    started_at: datetime | None = None
    """When its reload began."""
    healthy_since: datetime | None = None
    """When it became healthy."""
    waiting_for: str = ""
    """What holds it up."""


class Failure(Value, frozen=True):
    node: str
    """The node that missed its deadline."""
    message: str
    """Why it was not healthy."""
    last_good_revision: str = ""
    """The revision that nodes get meanwhile."""


class Rollout(Value, frozen=True, omit_defaults=False):
    revision: str
    """The revision of the driver that is being rolled out."""
    attempt: str
    """Changes with each edit of the spec and each retry; that clears a failure."""
    canary_passed: bool = False
    """One node has upgraded, so the rest may go several at a time."""
    nodes: tuple[Upgrade, ...] = ()
    """The nodes that are upgrading now."""
    failure: Failure | None = None
    """What stopped the rollout."""
