"""A Module's spec.upgradePolicy, spec.repair and status.rollout."""

from datetime import datetime
from typing import Literal

from informers.resource import Value
from kmm.api.core import Json
from kmm.api.nmc import Entry

Phase = Literal["Pulling", "Draining", "Reloading", "Verifying", "Done"]
RepairStep = Literal["RestartPlugin", "Reload", "Reboot"]


class Window(Value, frozen=True):
    schedule: str
    """When it opens, as a cron expression of five fields, such as "0 2 * * 1-5"."""
    duration: str
    """How long it stays open, such as 3h or 1h30m."""
    time_zone: str = ""
    """The schedule's time zone, such as Europe/Berlin. Defaults to UTC."""


class CheckContainer(Value, frozen=True):
    image: str
    """The container's image."""
    command: tuple[str, ...] = ()
    """Replaces the image's entry point."""
    args: tuple[str, ...] = ()
    """Replaces the image's arguments."""
    env: tuple[Json, ...] = ()
    """Environment variables, as in a Pod."""
    image_pull_policy: str = ""
    """Always, IfNotPresent or Never, as in a Pod."""
    resources: Json = {}
    """Requests and limits, as in a Pod. This is how it gets a device plugin's device."""
    security_context: Json | None = None
    """As in a Pod."""


class HealthCheck(Value, frozen=True):
    container: CheckContainer
    """The diagnostic. The node passes if it exits with 0."""
    resource_claim_template_name: str = ""
    """A ResourceClaimTemplate in the Module's namespace, whose devices the container gets."""


class UpgradePolicy(Value, frozen=True):
    strategy: Literal["", "Manual", "Rolling", "OnReboot"] = ""
    """Unset tries a new kernel module on a canary, then reloads nodes as they become idle, and
    rolls back a node that fails; with a version, the nodes' version labels decide. Rolling also
    drains busy nodes, and rolls out edits of the plugin. Manual reloads a node as soon as its spec,
    or its version label, changes. OnReboot never unloads: a node takes the spec when it boots."""
    max_unavailable: int | str = 1
    """How many nodes may be upgrading at once: a number, or a percentage such as 10%."""
    progress_deadline_seconds: int = 600
    """How long one node may take from its unload until it is healthy, and how long a fault may
    last before its node counts as unhealthy."""
    min_ready_seconds: int = 15
    """How long a node must stay healthy to count as upgraded. It should cover the time that the
    plugin takes to report its devices."""
    paused: bool = False
    """Start on no more nodes. Those already unloading finish."""
    drain: Literal["", "Evict", "Wait"] = ""
    """Evict the Pods that use the device, or taint their node and wait for them to finish. Unset
    means Evict under Rolling, and otherwise leaves a busy node alone."""
    resource_names: tuple[str, ...] = ()
    """The extended resources that the device plugin offers, such as example.com/gpu. Pods that
    request one use the device. Unset, they are learnt from what nodes offer once it has started."""
    max_removals: int | str | None = None
    """How many nodes may lose the driver within ten minutes through an edit or a change of their
    labels: a number, or a percentage. If more would, they keep it until that is approved. Unset
    means 10% and at least 3, or no limit where version labels decide."""
    topology_key: str = ""
    """A node label, such as the zone's. Nodes of only one of its values upgrade at a time."""
    windows: tuple[Window, ...] = ()
    """When a node's upgrade may begin. Without any, at all times."""
    drain_timeout_seconds: int | None = None
    """How long a node may take to drain before it is released and tried later. Unset means for
    ever."""
    reload: Literal["Unload", "Reboot"] = "Unload"
    """How a rollout gets the old kernel module out: by unloading it, or by rebooting the node."""
    health_check: HealthCheck | None = None
    """A diagnostic that each upgraded node must pass before it takes work again."""
    pod_selector: Json = {}
    """Further Pods that use the driver, in any namespace, such as those that open its device
    without requesting it. Give matchLabels and matchExpressions, or plain labels."""


class Repair(Value, frozen=True):
    steps: tuple[RepairStep, ...]
    """Each is tried once, in order, like an upgrade: with its users, drain, budget and pause. A
    node that is still unhealthy after the last is quarantined."""
    max_unhealthy: int | str = "20%"
    """With more unhealthy nodes than this, none is repaired: a number, or a percentage, which
    allows at least one node."""


class Upgrade(Value, frozen=True):
    node: str
    """The node's name."""
    phase: Phase
    """Pulling, Draining, Reloading, Verifying or Done."""
    previous: Entry
    """The kernel module that the node ran before and gets back if it fails, in short: its image,
    version and revision. The node's own annotation has it whole."""
    devices: int | None = None
    """How many devices it offered before."""
    rolling_back: bool = False
    """It is getting the previous driver back."""
    started_at: datetime | None = None
    """When its reload began."""
    healthy_since: datetime | None = None
    """When it became healthy."""
    waiting_for: str = ""
    """What holds it up."""
    went_down: bool = False
    """It is a canary that went down once its new load had begun, before anything marked it for
    removal."""
    repair: RepairStep | None = None
    """The node keeps its revision, and is being repaired by this step."""


class Failure(Value, frozen=True, omit_defaults=False):
    node: str
    """The node that did not become healthy. Empty if the rollout was aborted."""
    message: str
    """Why it was not healthy."""
    last_good_revision: str = ""
    """The revision that nodes get meanwhile."""
    take_back: bool = False
    """It was the earlier revision that failed, as the node was taken back to it."""


class Rollout(Value, frozen=True, omit_defaults=False):
    revision: str
    """The revision of the driver that is being rolled out."""
    attempt: str
    """Changes with each edit of the spec and each retry; that clears a failure."""
    canary_passed: bool = False
    """A node has upgraded to this revision, so the rest of its kind may go several at a time."""
    nodes: tuple[Upgrade, ...] = ()
    """The nodes that are upgrading now."""
    failure: Failure | None = None
    """What stopped the rollout."""
    aborted: bool = False
    """The nodes that have this revision are taken back to the proven one."""
    plugin_revision: str = ""
    """The revision of the plugin that is being rolled out."""
    has_served: bool = True
    """Some node has been healthy. Until then, nodes get the spec without waiting for a canary."""
    canary: str = ""
    """The node that goes on to this revision, of those that an edit found in mid-upgrade."""
    next_window: datetime | None = None
    """When the next window opens. Unset while one is open, or if there are none."""
    observed_generation: int = 0
    """The generation of the spec that this describes."""
    lost_canaries: tuple[str, ...] = ()
    """The canaries in a row that went down and were then removed. Two stop the rollout."""
    needs_canary: bool = False
    """No node is free to be the canary, so the next one that boots may be."""


class HeldRemoval(Value, frozen=True):
    message: str
    """Which nodes would lose the driver."""
    approval: str
    """The value of the annotation approve-removal that lets these nodes go, and no others."""
