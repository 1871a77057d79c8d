"""A list, taken now and then, of the Pods that may use a device without a ResourceClaim.

It is taken only while some node waits for such Pods, and tells when that node has become idle.
Nothing is taken from a node on its word alone: a live read of that node comes first.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from threading import Lock

from informers.client import Client
from informers.resource import Resource, Value
from informers.store import Store
from kmm.api.core import PODS, Pod, PodSpec
from kmm.rules.pod_selector import PodSelector
from kmm.rules.rollout.users import Workload

LEAST_SECONDS, MOST_SECONDS, PODS_A_SECOND = 3.0, 60.0, 100
"""The time between two lists grows with the number of Pods."""


class _Resources(Value, frozen=True):
    limits: dict[str, str] = {}


class _Container(Value, frozen=True):
    resources: _Resources = _Resources()


class _Expression(Value, frozen=True):
    key: str
    operator: str


class _Term(Value, frozen=True):
    match_expressions: tuple[_Expression, ...] = ()


class _Terms(Value, frozen=True):
    node_selector_terms: tuple[_Term, ...] = ()


class _NodeAffinity(Value, frozen=True):
    required_during_scheduling_ignored_during_execution: _Terms = _Terms()


class _Affinity(Value, frozen=True):
    node_affinity: _NodeAffinity = _NodeAffinity()


class _WorkloadSpec(PodSpec, frozen=True):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    node_selector: dict[str, str] = {}
    affinity: _Affinity = _Affinity()


class WorkloadPod(Pod, frozen=True):
    spec: _WorkloadSpec = _WorkloadSpec()

    @property
    def extended_resources(self) -> frozenset[str]:
        """An extended resource always has a limit, equal to its request."""
        containers = self.spec.containers + self.spec.init_containers
        limits = (each for container in containers for each in container.resources.limits.items())
        return frozenset(name for name, amount in limits if "/" in name and amount != "0")

    @property
    def required_labels(self) -> frozenset[str]:
        """The node labels that its selector names, or every term of its affinity does."""
        required = (
            self.spec.affinity.node_affinity.required_during_scheduling_ignored_during_execution
        )
        terms = [
            {each.key for each in term.match_expressions if each.operator in ("In", "Exists")}
            for term in required.node_selector_terms
        ]
        return frozenset(self.spec.node_selector).union(set.intersection(*terms) if terms else ())


WORKLOAD_PODS = Resource(PODS.group, PODS.versions, PODS.kind, PODS.plural, WorkloadPod)


def as_workload(pod: WorkloadPod, dra_drivers: frozenset[str] = frozenset()) -> Workload:
    owner = pod.metadata.controller
    node_labels = pod.required_labels if owner and owner.kind == "DaemonSet" else frozenset[str]()
    return Workload(pod, pod.extended_resources, dra_drivers, node_labels)


class Census:
    def __init__(self) -> None:
        self.pods = Store(WORKLOAD_PODS)
        self.pods_on = self.pods.index(lambda pod: [pod.spec.node_name])
        self._lock = Lock()
        self._due: datetime | None = None
        self._selectors: Sequence[PodSelector] = ()

    def refresh(self, client: Client, selectors: Sequence[PodSelector], now: datetime) -> datetime:
        """List the Pods if that is due, a page at a time. Return when it is due again."""
        with self._lock:
            if self._due is None or now >= self._due or selectors != self._selectors:
                kept, listed = [], 0
                unfinished = "status.phase!=Succeeded,status.phase!=Failed"
                for pod in client.list(WORKLOAD_PODS, fields=unfinished):
                    listed += 1
                    is_named = any(each.matches(pod.metadata.labels) for each in selectors)
                    if pod.spec.node_name and (pod.extended_resources or is_named):
                        kept.append(pod)
                self.pods.replace(kept, 0, rewind=True)
                seconds = min(LEAST_SECONDS + listed / PODS_A_SECOND, MOST_SECONDS)
                self._due, self._selectors = now + timedelta(seconds=seconds), selectors
            return self._due

    def discard(self) -> None:
        """Nobody waits for Pods any more, and an old list would name Pods that have gone."""
        with self._lock:
            if self._due:
                self._due = None
                self.pods.replace((), 0, rewind=True)
