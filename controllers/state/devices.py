"""How many devices each node offers, and the most that it has offered since the manager started.

The most is only a memo. A node's assignment gets it once the node offers fewer, so a healthy node
costs no write.
"""

from collections.abc import Collection, Iterable

from kubernetes.utils.quantity import parse_quantity

from informers.store import Store
from kmm.api.core import Node
from kmm.api.dra import ResourceSlice, published
from kmm.rules.module.ledger import group_of
from kmm.rules.node.model import DeviceCount


class DeviceCounts:
    def __init__(self, nodes: Store[Node], slices: Store[ResourceSlice]) -> None:
        self.slices_on = slices.index(lambda each: [(each.spec.node_name, each.spec.driver)])
        self._in_group = nodes.index(lambda node: [group_of(node)])
        self._most: dict[str, dict[str, int]] = {}
        """By node, then by DRA driver or extended resource."""
        self._dropped: set[str] = set()
        nodes.subscribe(self._after_node)
        slices.subscribe(self._after_slice)

    def count(self, node: Node, names: Iterable[str]) -> DeviceCount:
        """Sum up some DRA drivers or extended resources."""
        most, offered, best = self._most.get(node.metadata.name, {}), 0, 0
        for name in names:
            now = self._offered(node, name)
            offered, best = offered + now, max(best, most.get(name, 0))
        # The bests are not added up: one name may have taken over the devices of another.
        return DeviceCount(offered, max(best, offered))

    def best_in_group(self, node: Node, names: Collection[str], enough: int) -> int:
        """Return the most that a node of its group offers now, looking no further than `enough`."""
        best = 0
        for other in self._in_group[group_of(node)] if names else ():
            best = max(best, self.count(other, names).offered)
            if best >= enough:
                break
        return best

    def has_dropped(self, node: str) -> bool:
        """Whether a DRA driver has ever published fewer devices there than before."""
        return node in self._dropped

    def _offered(self, node: Node, name: str) -> int:
        if "/" in name:  # An extended resource has a domain before it. A DRA driver is only one.
            return int(parse_quantity(node.status.allocatable.get(name, "0")))
        return len(published(self.slices_on[node.metadata.name, name]))

    def _after_node(self, old: Node | None, new: Node | None) -> None:
        if old and (new is None or new.metadata.uid != old.metadata.uid):
            self._most.pop(old.metadata.name, None)
            self._dropped.discard(old.metadata.name)
        if new and not (old and old.status.allocatable == new.status.allocatable):
            for name in new.listed_resources:
                self._note(new.metadata.name, name, self._offered(new, name))

    def _after_slice(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        node, driver = next((s.spec.node_name, s.spec.driver) for s in (new, old) if s)
        offered = len(published(self.slices_on[node, driver]))
        if offered < self._most.get(node, {}).get(driver, 0):
            self._dropped.add(node)
        self._note(node, driver, offered)

    def _note(self, node: str, name: str, offered: int) -> None:
        if offered > self._most.get(node, {}).get(name, 0):
            self._most.setdefault(node, {})[name] = offered
