"""What the hub asks OCM to report of a spoke's Module, and what the answer means.

OCM polls, and keeps the last answer when the ManifestWork changes or the cluster goes silent. So
the Module carries a hash of its spec, and an answer counts only if it has the hash that was sent.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from informers.resource import Key
from kmm import labels
from kmm.api.module import MODULES
from kmm.api.ocm import FeedbackRule, JsonPath, ManifestConfig, ManifestWork
from kmm.rules.hub.states import ClusterFinding, ClusterState
from kmm.rules.module.conditions import UP_TO_DATE

_PARTS = ("moduleLoader", "devicePlugin", "dra")
_COUNTS = [
    f"{part}.{count}"
    for part in _PARTS
    for count in ("nodesMatchingSelectorNumber", "desiredNumber", "availableNumber")
]
_PROGRESS = [
    "observedGeneration",
    *(f"rollout.{field}" for field in ("observedGeneration", "attempt", "canaryPassed")),
    *(f"rollout.failure.{field}" for field in ("node", "message")),
    *(f"nodeFaults.{count}" for count in ("faultyNumber", "failedNumber", "healthyNumber")),
]
_CONDITIONS = {
    "Ready": ("status", "message"),
    "Progressing": ("reason",),
    "Degraded": ("status", "reason", "message"),
    "Reconciling": ("reason",),
}


def _in_status(names: list[str]) -> tuple[JsonPath, ...]:
    return tuple(JsonPath(name, f".status.{name}") for name in names)


_RULES = (
    # These nine are all that the Go hub asks for.
    FeedbackRule("JSONPaths", _in_status(_COUNTS)),
    FeedbackRule(
        "JSONPaths",
        (
            JsonPath("generation", ".metadata.generation"),
            JsonPath("specHash", ".metadata.annotations." + labels.SPEC_HASH.replace(".", r"\.")),
            *_in_status(_PROGRESS),
            *(
                JsonPath(f"{kind}.{field}", f'.status.conditions[?(@.type=="{kind}")].{field}')
                for kind, fields in _CONDITIONS.items()
                for field in fields
            ),
        ),
    ),
)


def manifest_config(module: Key) -> ManifestConfig:
    identifier = {"group": MODULES.group, "resource": MODULES.plural, **module._asdict()}
    return ManifestConfig(identifier, _RULES)


@dataclass(frozen=True, slots=True)
class Report:
    """The last word of a cluster about its Module."""

    values: Mapping[str, Any]
    received: bool = False
    """The cluster has the Module that the ManifestWork holds now."""
    current: bool = False
    """The values describe that Module, and not an earlier one."""
    refusal: str = ""
    """Why OCM's agent cannot apply that Module."""

    @property
    def has_conditions(self) -> bool:
        """The Go operator reports only counts, which do not say which spec they are about."""
        return "observedGeneration" in self.values

    @property
    def nodes(self) -> tuple[int, int] | None:
        """How many nodes have all of the Module, and how many should."""
        counts = [
            (self.values.get(f"{part}.availableNumber", 0), self.values[f"{part}.desiredNumber"])
            for part in _PARTS
            if f"{part}.desiredNumber" in self.values
        ]
        return (min(c[0] for c in counts), max(c[1] for c in counts)) if counts else None

    @property
    def selects_nodes(self) -> bool:
        return bool(self.nodes and self.nodes[1])

    @property
    def serves_nodes(self) -> bool:
        return bool(self.nodes and self.nodes[0]) and not self.has_only_faulty_nodes

    @property
    def faulty_nodes(self) -> int:
        """How many nodes have a fault that the spoke blames on no edit."""
        return int(self.values.get("nodeFaults.faultyNumber", 0))

    @property
    def failed_nodes(self) -> int:
        """How many of those are beyond hope of recovering by themselves."""
        return int(self.values.get("nodeFaults.failedNumber", 0))

    @property
    def has_only_faulty_nodes(self) -> bool:
        """A plugin that offers no devices is available all the same, so the counts cannot tell."""
        return self.values.get("nodeFaults.healthyNumber") == 0

    @property
    def is_ready(self) -> bool:
        return self.values.get("Ready.status") == "True"

    @property
    def healthy(self) -> bool:
        """Whether the cluster has done all that it can with the Module."""
        if not self.current:
            return False
        if not self.has_conditions:
            return self.nodes is not None and self.nodes[0] >= self.nodes[1]
        # A node that no image serves would otherwise keep its cluster from ever finishing.
        # Progressing gives a failure as its reason only when nothing waits, not even for a resume.
        settled = self.values.get("Progressing.reason") == ClusterState.NO_KERNEL_MAPPING
        return self.is_ready or settled or self._holds_the_edit == UP_TO_DATE.reason

    @property
    def upgraded_a_node(self) -> bool:
        return self.current and self.values.get("rollout.canaryPassed") is True

    @property
    def rollout_failed(self) -> bool:
        return "rollout.failure.message" in self.values

    @property
    def failed_attempt(self) -> str:
        """Identifies the spoke's failed rollout. A retry changes it, though not the generation."""
        return str(self.values.get("rollout.attempt", "")) if self.rollout_failed else ""

    @property
    def failure(self) -> ClusterFinding | None:
        """What the cluster last said is wrong, whichever spec that was about."""
        values = self.values
        if self.refusal:
            return ClusterFinding(ClusterState.APPLY_FAILED, self.refusal)
        if self.rollout_failed:
            message = (
                f"{values.get('rollout.failure.node', '')}: {values['rollout.failure.message']}"
            )
            return ClusterFinding(ClusterState.ROLLOUT_FAILED, message.removeprefix(": "))
        if values.get("Degraded.status") != "True" or self.unhealthy_nodes:
            return None
        reason, message = values.get("Degraded.reason", ""), values.get("Degraded.message", "")
        if self._only_lacks_mappings:
            return ClusterFinding(ClusterState.NO_KERNEL_MAPPING, message)
        if reason == "RolloutFailed" and "rollout.attempt" in values:
            return None  # The condition trails the rollout's status, which has started afresh.
        if reason == ClusterState.NEEDS_REBOOT:
            return ClusterFinding(ClusterState.NEEDS_REBOOT, message.removeprefix(f"{reason}: "))
        return ClusterFinding(ClusterState.DEGRADED, self._degradation)

    @property
    def unhealthy_nodes(self) -> ClusterFinding | None:
        """Set if the Module is Degraded only by faults that are no edit's doing.

        A spoke lists those last, so any other failure would be the reason of Reconciling too.
        """
        is_degraded = self.values.get("Degraded.status") == "True"
        if is_degraded and self._holds_the_edit not in (None, self.values.get("Degraded.reason")):
            return ClusterFinding(ClusterState.NODES_UNHEALTHY, self._degradation)
        return None

    @property
    def progress(self) -> str:
        """What the cluster is busy with."""
        if not self.current:
            return "its report is awaited" if self.received else "OCM's agent has yet to apply it"
        if self.has_conditions:
            return str(self.values.get("Ready.message", ""))
        return (
            "{} of {} nodes have it".format(*self.nodes) if self.nodes else "no KMM reports on it"
        )

    @property
    def _holds_the_edit(self) -> str | None:
        """The first failure or wait, leaving out the nodes' own faults. None if it is not told."""
        return self.values.get("Reconciling.reason")

    @property
    def _degradation(self) -> str:
        reason = self.values.get("Degraded.reason", "")
        return f"{reason}: {self.values.get('Degraded.message', '').removeprefix(f'{reason}: ')}"

    @property
    def _only_lacks_mappings(self) -> bool:
        """A spoke gives this reason only when no node fails in a worse way."""
        return self.values.get("Degraded.reason") == ClusterState.NO_KERNEL_MAPPING


def read_report(work: ManifestWork | None) -> Report:
    if work is None or work.module is None:
        return Report({})
    manifests = work.status.resource_status.manifests
    values = {each.name: each.value for m in manifests for each in m.status_feedback.values}
    answered = values.get("specHash", "") == work.module.metadata.annotations.get(labels.SPEC_HASH)
    # OCM also keeps the answer about a Module that somebody has deleted on the spoke.
    gone = any(
        (c.type, c.status) == ("Available", "False") for m in manifests for c in m.conditions
    )
    observed = (values.get(name) for name in ("observedGeneration", "rollout.observedGeneration"))
    current = (
        answered and not gone and all(each in (None, values.get("generation")) for each in observed)
    )

    if (applied := work.applied) is None:
        return Report(values, received=answered, current=current)
    if applied.status == "True":
        return Report(values, received=True, current=current)
    causes = [c.message for each in manifests for c in each.conditions if c.type == "Applied"]
    return Report(values, refusal=next(iter(causes), applied.message) or "it was not applied")
