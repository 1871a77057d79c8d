"""What can be said of one cluster. Each state is also a reason in the conditions."""

from enum import StrEnum
from typing import NamedTuple


class ClusterState(StrEnum):
    """In the order in which they are reported: failures, then waits, then what needs no action."""

    ROLLOUT_FAILED = "RolloutFailed"
    DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"
    NO_NODES_LEFT = "NoNodesLeft"
    REMOVAL_HELD = "RemovalHeld"
    NEEDS_REBOOT = "NeedsReboot"
    APPLY_FAILED = "ApplyFailed"
    DEGRADED = "ClusterDegraded"
    IMAGE_FAILED = "ImageFailed"
    UNKNOWN_ARCHITECTURE = "UnknownArchitecture"
    NO_KERNEL_MAPPING = "NoKernelMapping"

    UPGRADING = "Upgrading"
    SOAKING = "Soaking"
    APPLYING = "Applying"
    WAITING_FOR_IMAGE = "WaitingForImage"
    REMOVING = "Removing"
    WAITING_FOR_TURN = "WaitingForTurn"

    NO_CANARY = "NoCanary"
    UNREACHABLE = "Unreachable"
    NO_CLAIM = "NoKernelClaim"
    CLAIM_FULL = "KernelClaimFull"

    NODES_UNHEALTHY = "NodesUnhealthy"
    """A failure that is no edit's doing. It comes late, so that it hides no cluster's progress."""

    READY = "Ready"
    ARCHITECTURE_ASSUMED = "ArchitectureAssumed"

    @property
    def rank(self) -> int:
        return _RANKS[self]

    @property
    def failed(self) -> bool:
        return self.rank < ClusterState.UPGRADING.rank or self is ClusterState.NODES_UNHEALTHY

    @property
    def progressing(self) -> bool:
        """Whether it is a wait that ends by itself."""
        return not self.failed and self.rank < ClusterState.NO_CANARY.rank

    @property
    def settled(self) -> bool:
        return self.rank >= ClusterState.READY.rank


_RANKS = {state: rank for rank, state in enumerate(ClusterState)}


class ClusterFinding(NamedTuple):
    state: ClusterState
    detail: str = ""
