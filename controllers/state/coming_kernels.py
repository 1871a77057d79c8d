"""The nodes that have a coming kernel, by Module, and the metrics about them."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from controllers.state.caches import Caches
from informers.resource import Key
from kmm import labels
from kmm.api.core import Node
from kmm.api.images import ImageSpec
from kmm.rules.coming_kernels import modules_on
from kmm.rules.kernel_updates import overview
from kmm.rules.kernel_updates.watchers import prepares
from kmm.rules.module.resolved import ResolvedModule


def changed_records(old: Node | None, new: Node | None) -> list[Key]:
    """Map a node's change to the Modules whose record there says something else now."""

    def meaning(node: Node | None, module: Key) -> object:
        return node and (node.kernel, node.metadata.annotations.get(labels.coming_kernels(*module)))

    modules = {module for node in (old, new) if node for module in modules_on(node)}
    return [module for module in modules if meaning(old, module) != meaning(new, module)]


class ComingKernels(Collector):
    def __init__(self, caches: Caches) -> None:
        self._caches = caches
        self.nodes_of = caches.nodes.index(modules_on)

    def images(self, module: ResolvedModule) -> list[ImageSpec]:
        return overview.images(module, self.nodes_of[module.key]) if prepares(module) else []

    def overview(self, module: ResolvedModule) -> overview.Overview:
        return overview.overview(module, self.nodes_of[module.key])

    def collect(self) -> Iterator[GaugeMetricFamily]:
        kernels = GaugeMetricFamily(
            "kmm_module_coming_kernel_nodes",
            "Nodes that have a kernel installed and not running, by the Module's state there",
            labels=["namespace", "name", "kernel", "state"],
        )
        holds = GaugeMetricFamily(
            "kmm_module_reboot_holds",
            "Nodes whose reboot is held, or was until the hold expired",
            labels=["namespace", "name", "state"],
        )
        keys = (m.metadata.key for m in self._caches.modules.all() if m.spec.prepares_kernels)
        for module in map(self._caches.resolve, keys):
            found, counts = self.overview(module), Counter[tuple[str, str]]()
            for (kernel, state, _), nodes in found.nodes.items():
                counts[kernel, state] += len(nodes)
            for standing, count in counts.items():
                kernels.add_metric([*module.key, *standing], count)
            holds.add_metric([*module.key, "held"], len(found.held))
            holds.add_metric([*module.key, "expired"], len(found.hold_expired))
        yield from (kernels, holds)
