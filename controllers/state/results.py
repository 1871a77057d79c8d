"""Each Module's summary of its nodes, shared between the reconcilers' threads.

It is only a memo. After a restart, or an edit of the Module, a sweep over the cached nodes brings
it up to date before anybody reads it.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from heapq import nsmallest
from threading import Lock

from controllers.state.caches import Caches
from informers.resource import Key
from kmm.rules.module.conditions import MAX_DETAILS, Problem
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.names import matches
from kmm.rules.rollout.snapshot import NodeSnapshot
from kmm.rules.rollout.summary import ModuleSummary, NodeResult, Trait, concerns, result_of


@dataclass
class _Shared:
    summary: ModuleSummary = field(default_factory=ModuleSummary)
    problems: dict[str, tuple[Hashable, list[Problem]]] = field(default_factory=dict)
    """By reconciler: what it found, and the `spec_key` that it looked at."""
    node_problems: dict[str, list[Problem]] = field(default_factory=dict)
    swept_for: Hashable = None
    lock: Lock = field(default_factory=Lock)
    """Held only for moments, so that the node reconciler never waits for a sweep."""
    sweeping: Lock = field(default_factory=Lock)


class NodeResults:
    def __init__(self, caches: Caches) -> None:
        self.listeners: list[Callable[[Key], None]] = []
        """Told of each Module whose summary changes. They may only enqueue."""
        self.image_listeners: list[Callable[[Key], None]] = []
        """Told only when the images that a Module's nodes need may have changed."""
        self._caches = caches
        self._modules: dict[Key, _Shared] = {}

    @contextmanager
    def summary(self, module: ResolvedModule) -> Iterator[ModuleSummary]:
        """Lend a Module's summary, covering every node as of its present spec. Be quick."""
        shared = self._shared(module)
        with shared.sweeping:
            if module.module and shared.swept_for != module.node_key:
                self._sweep(module, shared)
                shared.swept_for = module.node_key
        with shared.lock:
            yield shared.summary

    @contextmanager
    def as_it_is(self, key: Key) -> Iterator[ModuleSummary | None]:
        """Lend a summary without bringing it up to date. A standby has none."""
        shared = self._modules.get(key)
        with shared.lock if shared else Lock():
            yield shared.summary if shared else None

    def result(self, key: Key, node: str) -> NodeResult | None:
        shared = self._modules.get(key)
        return shared.summary.results.get(node) if shared else None

    def nodes(self, key: Key) -> list[str]:
        with self.as_it_is(key) as summary:
            return list(summary.results) if summary else []

    def modules(self, node: str) -> list[Key]:
        return [key for key, each in self._modules.copy().items() if node in each.summary.results]

    def file(self, module: ResolvedModule, node: str, result: NodeResult | None) -> bool:
        """File a node's result, or none if the Module has nothing to do with the node.

        Returns False, filing nothing, if the Module has changed since it was resolved.
        """
        shared = self._shared(module)
        with shared.lock:
            if self._caches.resolve(module.key).node_key != module.node_key:
                return False
            if module.module:
                self._file(module.key, shared, node, result)
            return True

    def file_write_failure(self, key: Key, node: str, message: str) -> None:
        """Note why the node's writes fail or, with no message, that they no longer do."""
        if shared := self._modules.get(key):
            with shared.lock:
                result = shared.summary.results.get(node)
                if result and result.write_failure != message:
                    self._file(key, shared, node, result._replace(write_failure=message))

    def found(self, module: ResolvedModule, source: str, problems: list[Problem]) -> None:
        """File what one of the Module's own reconcilers has found."""
        shared = self._shared(module)
        if module.module and shared.problems.get(source) != (module.spec_key, problems):
            shared.problems[source] = (module.spec_key, problems)
            self._announce(module.key)

    def found_on_node(self, key: Key, node: str, problems: list[Problem]) -> None:
        """File what a reconciler other than the node's has found on one node."""
        shared = self._modules.get(key)
        if shared and shared.node_problems.get(node, []) != problems:
            with shared.lock:
                shared.node_problems[node] = problems
                if not problems:
                    del shared.node_problems[node]
            self._announce(key)

    def problems(self, module: ResolvedModule) -> dict[str, list[Problem]]:
        """Return, by reconciler, what has been found for the present spec."""
        shared = self._shared(module)
        filed = sorted(shared.problems.copy().items())
        current = {source: found for source, (key, found) in filed if key == module.spec_key}
        with shared.lock:
            first_nodes = nsmallest(MAX_DETAILS, shared.node_problems)
            return current | {"nodes": [p for n in first_nodes for p in shared.node_problems[n]]}

    def forget_node(self, node: str) -> None:
        for key, shared in self._modules.copy().items():
            with shared.lock:
                self._file(key, shared, node, None)

    def forget_module(self, key: Key) -> None:
        self._modules.pop(key, None)

    def _shared(self, module: ResolvedModule) -> _Shared:
        if module.module is None:
            return _Shared()
        return self._modules.get(module.key) or self._modules.setdefault(module.key, _Shared())

    def _sweep(self, module: ResolvedModule, shared: _Shared) -> None:
        """Plan the nodes that the node reconciler has not got to. Only it removes results."""
        key, results, nodes = module.key, shared.summary.results, self._caches.nodes
        for name in [each.metadata.name for each in nodes.all()]:
            # A sweep takes a while, and the Module and its nodes change meanwhile. So they are read
            # after the result that this one replaces, or an older view could overwrite a newer.
            old = results.get(name)
            if old and old.node_key == self._caches.resolve(key).node_key:
                continue
            node = nodes.get(Key("", name))
            if node is None:
                continue
            snapshot = self._caches.snapshot(node)
            if old or _may_concern(snapshot, key):
                new = _carried_over(result_of(snapshot, key), old)
                with shared.lock:
                    # The node reconciler may have filed a later result, or forgotten the node.
                    if results.get(name) is old and nodes.get(node.metadata.key):
                        self._file(key, shared, name, new)

    def _file(self, key: Key, shared: _Shared, node: str, result: NodeResult | None) -> None:
        before = shared.summary.results.get(node)
        if result and before and result.says_the_same(before):
            shared.summary.results[node] = result
        elif result or before:
            images = shared.summary.image_ids()
            shared.summary.file(node, result)
            self._announce(key)
            if images != shared.summary.image_ids():
                for listener in self.image_listeners:
                    listener(key)

    def _announce(self, key: Key) -> None:
        for listener in self.listeners:
            listener(key)


def _may_concern(snapshot: NodeSnapshot, key: Key) -> bool:
    module = snapshot.resolve(key)
    matching = matches(module.own_selector, snapshot.node.metadata.labels) and not module.gone
    return key in snapshot.traces or (matching and concerns(snapshot, key))


def _carried_over(new: NodeResult, old: NodeResult | None) -> NodeResult:
    """Keep what only the node reconciler knows."""
    if old is None or old.reconciled_state is None:
        return new._replace(traits=(*new.traits, Trait.UNVISITED))
    return new._replace(
        was_healthy=new.was_healthy or old.was_healthy,
        waiting_for=old.waiting_for,
        blocked=old.blocked,
        write_failure=old.write_failure,
        vitals=old.vitals,
        reconciled_state=old.reconciled_state,
    )
