"""A Module's nodes as data: what `-o json` prints, and what the tables are made from."""

import re
from collections.abc import Collection
from datetime import datetime

from cachetools import TTLCache

from informers.resource import Key, Value
from informers.transport import ApiError
from kmm.api.dra import published
from kmm.api.module import Condition, Module
from kmm.api.rollout import RepairStep
from kmm.cli import health
from kmm.cli.cluster import ClusterState
from kmm.cli.failures import warn_once
from kmm.rules import pods
from kmm.rules.module.conditions import (
    MIXED_DIGESTS,
    NOTHING_UPGRADING,
    PULL_SECRET_UNUSABLE,
    Problem,
)
from kmm.rules.node.assignment import Assignment
from kmm.rules.node.model import ModuleOnNode
from kmm.rules.rollout.snapshot import NodeSnapshot
from kmm.rules.states import Reason, State

HEALTH_SECONDS = 15
_FEW_NAMESPACES = 10
COMPUTED_STATES = frozenset(State) - {State.WRITE_FAILED}
"""The states that follow from the rules. Only the manager knows that a write has failed."""
_REPORTED_PHASES = {State.DRAINING: ("Draining",), State.VERIFYING: ("Reloading", "Verifying")}
_NOTES = (PULL_SECRET_UNUSABLE, MIXED_DIGESTS)


class Devices(Value, frozen=True):
    """None stands for what the user may not read."""

    published: int | None
    tainted: int | None
    unhealthy: tuple[str, ...] | None
    best: int = 0
    """How many it must offer to be healthy. Only set while it offers fewer."""
    resources: tuple[str, ...] = ()
    """A device plugin's. Its `published` are the allocatable ones, and no more is known of them."""


class NodeReport(Value, frozen=True):
    node: str
    kernel: str
    state: State
    detail: str
    version: str
    """The version, the revision and the image are those of the loaded kernel module."""
    revision: str
    image: str
    plugin: str
    devices: Devices | None
    digest: str = ""
    loaded_at: str = ""
    fault: str = ""
    """Why it does not serve, though nothing keeps it from that."""
    unhealthy_since: datetime | None = None
    repairs: tuple[RepairStep, ...] = ()
    """Those that have been tried."""


class ModuleReport(Value, frozen=True):
    namespace: str
    name: str
    observed: bool
    """The conditions are about the latest spec."""
    conditions: tuple[Condition, ...]
    nodes: tuple[NodeReport, ...]


class Reporter:
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._health: TTLCache[tuple[str, str], dict[Key, set[str]] | None]
        self._health = TTLCache(256, HEALTH_SECONDS)

    def module(self, module: Module) -> ModuleReport:
        meta = module.metadata
        nodes = tuple(
            self.node(meta.key, snapshot) for snapshot in self._cluster.snapshots(meta.key)
        )
        return ModuleReport(*meta.key, observed(module), module.status.conditions, nodes)

    def node(self, key: Key, snapshot: NodeSnapshot) -> NodeReport:
        plan = snapshot.plan(key)
        loaded, assignment = plan.loaded, plan.decision.assignment or Assignment()
        return NodeReport(
            node=snapshot.node.metadata.name,
            kernel=snapshot.node.status.node_info.kernel_version,
            state=plan.shown.state,
            detail=reason_on(snapshot, key).detail,
            version=loaded.version if loaded else "",
            revision=loaded.revision if loaded else "",
            image=loaded.config.container_image if loaded else "",
            plugin=_plugin(snapshot.view(key)),
            devices=self._devices(key, snapshot),
            digest=loaded.digest if loaded else "",
            loaded_at=loaded.last_transition_time if loaded else "",
            fault=plan.fault,
            unhealthy_since=assignment.unhealthy.since if assignment.unhealthy else None,
            repairs=assignment.repairs.tried if assignment.repairs else (),
        )

    def _devices(self, key: Key, snapshot: NodeSnapshot) -> Devices | None:
        spec, count = snapshot.resolve(key).spec, snapshot.view(key).devices
        best = count.best if count.shortfall else 0
        if spec.dra:
            return self._dra_devices(snapshot.node.metadata.name, spec.dra.driver_name, best)
        names = snapshot.device_names(key) or snapshot.resources(key).only_candidate()
        if spec.device_plugin and names:
            return Devices(count.offered, 0, (), best, tuple(sorted(names)))
        return None

    def _dra_devices(self, node: str, driver: str, best: int) -> Devices:
        cluster, unhealthy = self._cluster, self._unhealthy(node, driver)
        if cluster.scopes[cluster.caches.slices] is None:
            return Devices(None, None, unhealthy)
        devices = published(cluster.caches.devices.slices_on[node, driver])
        tainted = sum(bool(device.taints or device.basic.taints) for device in devices)
        return Devices(len(devices), tainted, unhealthy, best)

    def _unhealthy(self, node: str, driver: str) -> tuple[str, ...] | None:
        caches = self._cluster.caches
        found: set[str] = set()
        for claim in caches.claims_on[node]:
            if driver in claim.drivers:
                by_claim = self._health_in(driver, claim.metadata.namespace)
                if by_claim is None:
                    return None
                found |= by_claim.get(claim.metadata.key, set())
        complete = self._cluster.scopes[caches.claims] == ""
        return tuple(sorted(found)) if found or complete else None

    def _health_in(self, driver: str, namespace: str) -> dict[Key, set[str]] | None:
        """No watch has the workloads' Pods, so list those of the namespaces that hold devices."""
        listed = sum(of == driver for of, _ in self._health)
        if (driver, namespace) not in self._health and listed >= _FEW_NAMESPACES:
            namespace = ""
        try:
            return self._health[driver, namespace]
        except KeyError:
            found = None
        try:
            found = health.unhealthy(self._cluster.client, driver, namespace)
        except ApiError as error:
            warn_once(f"the health of devices is unknown: {error}")
        self._health[driver, namespace] = found
        return found


def _plugin(node: ModuleOnNode) -> str:
    running = node.plugins
    if any(pod.ready for pod in running):
        return "Ready"
    if any(pod.metadata.deleting for pod in running):
        return "Stopping"
    if any(map(pods.failure_message, running)):
        return "Failing"
    return "Starting" if running else ""


def observed(module: Module) -> bool:
    return module.status.observed_generation == module.metadata.generation


def is_true(conditions: tuple[Condition, ...], kind: str) -> bool:
    return any((each.type, each.status) == (kind, "True") for each in conditions)


def reported_problems(conditions: tuple[Condition, ...]) -> list[Problem]:
    """Return each wait, failure and note that the manager lists in the condition Ready."""
    for each in conditions:
        if (each.type, each.status) == ("Ready", "False"):
            if not each.message.startswith(f"{each.reason}: "):
                return [Problem(each.reason, each.message)]
            lines = (line.partition(": ") for line in each.message.split("\n"))
            return [Problem(reason, message) for reason, _, message in lines]
        if each.type == "Ready":
            lines = (line.partition(": ") for line in each.message.split("\n"))
            return [Problem(why, note) for why, _, note in lines if why in _NOTES]
    return []


def further_problems(conditions: tuple[Condition, ...], shown: Collection[str]) -> list[Problem]:
    """Leave out those that repeat a node's upgrade, or the nodes in a state that is `shown`.

    The conditions trail the nodes by a moment, so these would give a node a second state.
    """
    return [
        each
        for each in reported_problems(conditions)
        if each.reason not in ("RollingOut", "RollingBack")
        if not (each.reason.startswith("Rollout") and each.message == NOTHING_UPGRADING)
        if each.reason not in shown or not re.match("[0-9]+ nodes?: ", each.message)
    ]


def reason_on(snapshot: NodeSnapshot, key: Key) -> Reason:
    """Return a node's state. Only the rollout knows what holds up a drain or a health check."""
    reason = snapshot.plan(key).shown
    upgrade = snapshot.resolve(key).upgrades.get(snapshot.node.metadata.name)
    if upgrade and upgrade.repair and upgrade.waiting_for and reason.state is State.REPAIRING:
        return Reason(reason.state, f"{upgrade.repair}: {upgrade.waiting_for}")
    if upgrade and upgrade.waiting_for and upgrade.phase in _REPORTED_PHASES.get(reason.state, ()):
        return Reason(reason.state, upgrade.waiting_for)
    return reason


def colour(state: State) -> str:
    if state.failed:
        return "red"
    return "green" if state is State.READY else "" if state.settled else "yellow"
