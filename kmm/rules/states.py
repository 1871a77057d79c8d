"""The state of a Module on a node. docs/troubleshooting.md gives the remedy for each."""

from enum import StrEnum
from typing import NamedTuple

from kmm.api.core import Node


class State(StrEnum):
    NOT_SELECTED = "NotSelected"
    TAINTED = "Tainted"
    READY = "Ready"
    OPTED_OUT = "OptedOut"
    KEPT_UNTIL_REBOOT = "KeptUntilReboot"

    WAITING_FOR_VERSION_LABEL = "WaitingForVersionLabel"
    WAITING_FOR_DEPENDENCY = "WaitingForDependency"
    WAITING_FOR_IMAGE = "WaitingForImage"
    WAITING_FOR_HOLDERS = "WaitingForHolders"
    WAITING_FOR_DEPENDENTS = "WaitingForDependents"
    WAITING_FOR_TAINT = "WaitingForTaint"
    WAITING_FOR_TURN = "WaitingForTurn"
    WAITING_FOR_REBOOT = "WaitingForReboot"
    WAITING_FOR_OWNER = "WaitingForOwner"
    SHARED_DRIVER = "SharedDriver"
    SKIPPED = "Skipped"
    DEFERRED = "Deferred"
    NODE_DOWN = "NodeDown"
    NODE_PRESSURE = "NodePressure"
    PULLING = "Pulling"
    DRAINING = "Draining"
    STOPPING_PLUGIN = "StoppingPlugin"
    CANCELLING = "Cancelling"
    UNLOADING = "Unloading"
    REBOOTING = "Rebooting"
    LOADING = "Loading"
    LABELLING = "Labelling"
    STARTING_PLUGIN = "StartingPlugin"
    WAITING_FOR_DEVICES = "WaitingForDevices"
    VERIFYING = "Verifying"
    PAUSED = "Paused"
    REMOVAL_HELD = "RemovalHeld"

    UNHEALTHY = "Unhealthy"
    REPAIRING = "Repairing"
    QUARANTINED = "Quarantined"
    NO_KERNEL_MAPPING = "NoKernelMapping"
    IMAGE_FAILED = "ImageFailed"
    PULL_FAILED = "PullFailed"
    CHECK_FAILED = "CheckFailed"
    UNLOAD_FAILED = "UnloadFailed"
    REBOOT_FAILED = "RebootFailed"
    LOAD_FAILED = "LoadFailed"
    PLUGIN_FAILED = "PluginFailed"
    NEEDS_REBOOT = "NeedsReboot"
    REVISION_LOST = "RevisionLost"
    WRITE_FAILED = "WriteFailed"

    @property
    def failed(self) -> bool:
        return self in _ALSO_FAILED or self.endswith("Failed")

    @property
    def settled(self) -> bool:
        """Nothing more is to happen, so the node does not keep its Module from being Ready."""
        return self in _SETTLED


OWN_FAULTS = (State.UNHEALTHY, State.REPAIRING, State.QUARANTINED)
"""The node has broken under a revision that works elsewhere."""
_ALSO_FAILED = {*OWN_FAULTS, State.NO_KERNEL_MAPPING, State.NEEDS_REBOOT, State.REVISION_LOST}
_SETTLED = {
    State.NOT_SELECTED,
    State.TAINTED,
    State.READY,
    State.OPTED_OUT,
    State.KEPT_UNTIL_REBOOT,
}


class Reason(NamedTuple):
    state: State
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.state}: {self.detail}" if self.detail else self.state


PLUGIN_STOPPING = Reason(State.STOPPING_PLUGIN, "its plugin is stopping")


def node_down(node: Node) -> Reason | None:
    return Reason(State.NODE_DOWN, "the node is not ready") if node.up_since is None else None


def node_pressure(node: Node) -> Reason | None:
    """Under these conditions the kubelet rejects any Pod that is not critical, like a worker."""
    for condition in node.status.conditions:
        if condition.status == "True" and condition.type in ("DiskPressure", "PIDPressure"):
            return Reason(State.NODE_PRESSURE, f"no worker can run under {condition.type}")
    return None
