"""The operator's invariants, as far as a node can see them broken.

Each check yields the ways in which what is about to happen breaks one. What they need from the
cluster they read from the server: a lagging cache would accuse the innocent.
"""

from collections.abc import Iterator

from informers.client import Client
from informers.resource import Key
from kmm import labels
from kmm.api.core import DAEMON_SETS, NODES, Node
from kmm.api.module import MODULES
from kmm.api.nmc import NMCS
from kmm.sandbox.nodes.machine import Machine
from kmm.sandbox.nodes.objects import Pod
from kmm.sandbox.nodes.podrun import PodRun


def before_load(machine: Machine, module: Key, image: str) -> Iterator[str]:
    if machine.loaded.get(module, image) != image:
        yield f"3: {module} passes for loaded from {image}, but runs {machine.loaded[module]}"
    if machine.kernel.removesuffix("+") not in image:
        for kernel in machine.earlier_kernels - {machine.kernel}:
            if kernel in image:
                yield f"3: {image} is loaded on kernel {machine.kernel}"


def before_unload(client: Client, machine: Machine, unloader: Pod) -> Iterator[str]:
    module = unloader.module
    for plugin in machine.plugins():
        if plugin.pod.module == module:
            yield f"1: {module} is unloaded while {plugin.pod.metadata.name} runs"
    for holder in machine.holders(machine.drivers.get(module, "")):
        if holder.running:
            yield f"2: {module} is unloaded while claim holder {holder.pod.metadata.key} runs"
    node = client.get(NODES, Key("", machine.name))
    if node and labels.ready(*module) in node.metadata.labels:
        yield f"3: {module} is unloaded while the node is labelled ready"
    config = client.get(NMCS, Key("", machine.name))
    # A replacement that was chosen after the unloader was made is not its cause.
    if config and int(config.metadata.resource_version) < int(unloader.metadata.resource_version):
        for entry in config.spec.modules:
            image = entry.config.container_image
            if entry.key == module and image not in machine.pulled:
                yield f"5: {module} is unloaded before its replacement {image} has been pulled"


def before_plugin_start(machine: Machine, pod: Pod) -> Iterator[str]:
    for other in machine.plugins():
        if other.pod.module == pod.module:
            names = f"{other.pod.metadata.name} and {pod.metadata.name}"
            yield f"two plugin Pods of {pod.module} run at once: {names}"


def before_plugin_stop(client: Client, machine: Machine, plugin: PodRun) -> Iterator[str]:
    holders = [str(run.pod.metadata.key) for run in machine.holders(plugin.driver)]
    if holders and _operator_took_away(client, plugin.pod):
        yield f"2: the DRA driver {plugin.driver} is taken away from {', '.join(holders)}"


def after_node_change(machine: Machine, old: Node, new: Node) -> Iterator[str]:
    if new.status.node_info.boot_id != machine.boot_id:
        return
    for label in new.metadata.labels.keys() - old.metadata.labels.keys():
        namespace, _, rest = label.partition("/")[2].partition(".")
        module = Key(namespace, rest.removesuffix(".ready"))
        if (
            label == labels.ready(*module)
            and not module.name.endswith(".version")
            and module not in machine.loaded
            and int(new.metadata.resource_version) > machine.unloaded_at.get(module, 0)
            and new.status.node_info.boot_id == machine.boot_id  # It may have booted meanwhile.
        ):
            yield f"3: the node is labelled ready for {module}, which is not loaded"


def after_earlier_load(client: Client, machine: Machine, old: Node, new: Node) -> Iterator[str]:
    """A loader that finds an earlier load succeeds too, which must not pass for its own."""
    added = new.metadata.labels.keys() - old.metadata.labels.keys()
    for module in [each for each in set(machine.reported_earlier) if labels.ready(*each) in added]:
        machine.reported_earlier.discard(module)
        before = machine.loaded.get(module)
        config = client.get(NMCS, Key("", machine.name))
        for entry in config.status.modules if config else ():
            image = entry.config.container_image
            if entry.key == module and image not in (before, machine.loaded.get(module, image)):
                yield f"11: {module} passes for loaded from {image}, but runs {before}"


def _operator_took_away(client: Client, pod: Pod) -> bool:
    """Tell that from a restart, an eviction by a taint and a foreground deletion."""
    node = client.get(NODES, Key("", pod.spec.node_name))
    if not node or pod.is_evicted(node):
        return False
    module = client.get(MODULES, pod.module)
    if module and "foregroundDeletion" in module.metadata.finalizers:
        return False
    owner = pod.metadata.controller
    daemon_set = owner and client.get(DAEMON_SETS, Key(pod.metadata.namespace, owner.name))
    if not daemon_set:
        return True
    selector = daemon_set.spec.template.spec.node_selector
    stays = daemon_set.metadata.deleting or selector.items() <= node.metadata.labels.items()
    return not stays and not _is_swapped(client, pod, node)


def _is_swapped(client: Client, pod: Pod, node: Node) -> bool:
    """Whether a rollout gives the node another Pod of the same DRA driver once this has stopped."""
    have = node.metadata.labels | {labels.plugin_target(*pod.module, "dra"): ""}
    named = f"{labels.MODULE_NAME}={pod.module.name}"
    templates = (
        s.spec.template for s in client.list(DAEMON_SETS, pod.module.namespace, labels=named)
    )
    driver = pod.metadata.annotations.get(labels.DRA_DRIVER)
    return any(taint.key == labels.UPGRADING_TAINT for taint in node.spec.taints) and any(
        each.metadata.annotations.get(labels.DRA_DRIVER) == driver
        and each.spec.node_selector.items() <= have.items()
        for each in templates
    )
