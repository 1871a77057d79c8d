"""Scenarios about rolling upgrades, and about what must be quick while the manager is busy."""

import time
from statistics import median

from informers.resource import Key
from kmm import labels
from kmm.sandbox import SandboxError
from tests.bench.scenarios import dra_module, loader, wait_served
from tests.harness import build

ROLLING = {"strategy": "Rolling", "maxUnavailable": "10%", "minReadySeconds": 0}
SAMPLES = 3


class Taints:
    """Notes when each node gets and loses the upgrade taint."""

    def __init__(self, rig):
        self.since, self.lifted_at, self.seconds = {}, {}, []
        rig.watch.store.subscribe(self._note)

    def _note(self, _, node):
        name, now = node.metadata.name, time.monotonic()
        if any(taint.key == labels.UPGRADING_TAINT for taint in node.spec.taints):
            self.since.setdefault(name, now)
        elif name in self.since:
            self.seconds.append(now - self.since.pop(name))
            self.lifted_at[name] = now


def upgrade(rig, size):
    """One Module is installed, and then its kernel module is upgraded on 10% at a time."""
    nodes = rig.add_nodes(f"node-{number:05}" for number in range(size.nodes))
    taints = Taints(rig)
    rig.start()
    rig.settle()
    with rig.metered() as install:
        rig.create(dra_module("gpu", upgradePolicy=ROLLING))
        wait_served(rig, "gpu", len(nodes))
    with rig.metered() as rolling:
        _upgrade(rig, "gpu", "v2", nodes, taints)
    for what, cost in (("install", install), ("upgrade", rolling)):
        yield f"{what}, time (s)", cost.seconds
        yield f"{what}, CPU a node (ms)", 1000 * cost.cpu / len(nodes)
        yield f"{what}, writes a node", cost.writes / len(nodes)
    for kind, count in rolling.writes_by_kind.most_common():
        yield f"upgrade, writes a node: {kind}", count / len(nodes)
    yield "upgrade, median time that a node is tainted (s)", median(taints.seconds)
    yield "upgrade, peak memory (MiB)", rig.memory()


def scale(rig, size):
    """The CPU a node of that upgrade, from its first 600 nodes alone. N must be 700 or more."""
    if size.nodes < 700:
        raise SandboxError("scale needs N=700 or more")
    nodes = rig.add_nodes(f"node-{number:05}" for number in range(size.nodes))
    taints = Taints(rig)
    rig.start()
    rig.create(dra_module("gpu", upgradePolicy=ROLLING))
    wait_served(rig, "gpu", len(nodes))
    rig.settle()

    def cpu_until(count):
        rig.wait(f"{count} nodes to be upgraded", lambda: len(taints.lifted_at) >= count)
        return rig.cpu(), len(taints.lifted_at)

    before = rig.cpu()
    rig.patch("Module", "gpu", {"spec": {"moduleLoader": loader("gpu", "v2")}})
    (early_cpu, early), (late_cpu, late) = cpu_until(200), cpu_until(600)
    each_further = (late_cpu - early_cpu) / (late - early)
    # The edit has every node planned anew. That is paid once, and shared by the whole fleet.
    whole = early_cpu - before + each_further * (len(nodes) - early)
    yield "upgrade, CPU of each further node (ms)", 1000 * each_further
    yield "upgrade, CPU a node with the edit's share (ms)", 1000 * whole / len(nodes)
    yield "upgrade, peak memory (MiB)", rig.memory()


def urgent(rig, size):
    """A node reboots, or ends its upgrade: alone, and during another Module's install."""
    nodes = rig.add_nodes(f"node-{number:05}" for number in range(size.nodes))
    node, taints = rig.fleet.add_node("apart"), Taints(rig)
    rig.start()
    only_there = {"kubernetes.io/hostname": node.name}
    rig.create(dra_module("nic", selector=only_there, upgradePolicy=ROLLING))
    wait_served(rig, "nic", 1)

    def reboot(_):
        node.reboot()
        rig.wait("the load", lambda: node.loaded)
        wait_served(rig, "nic", 1)
        return _last(node, "load") - _last(node, "boot")

    def lift_taint(version):
        _upgrade(rig, "nic", version, [node], taints)
        return taints.lifted_at[node.name] - _last(node, "plugin-start")

    cases = {"reboot until loaded": reboot, "new plugin until the taint is lifted": lift_taint}
    for what, measure in cases.items():
        alone, busy, progress = [], [], []
        for sample in range(SAMPLES):
            rig.settle()
            alone.append(measure(f"alone-{sample}"))
            rig.settle()
            # It has no plugin, since several DRA drivers on a node would compete for a port.
            large = f"{measure.__name__.replace('_', '-')}-{sample}"
            rig.create(build.module(large, moduleLoader=loader(large)))
            rig.wait("the install to begin", lambda name=large: _has_begun(rig, name))
            busy.append(measure(f"busy-{sample}"))
            progress.append(100 * rig.serving(large) / len(nodes))
            rig.wait("the install", lambda name=large: rig.serving(name) == len(nodes))
        yield f"{what}, alone (s)", median(alone)
        yield f"{what}, during an install (s)", median(busy)
        yield f"{what}, during an install / alone", median(busy) / median(alone)
        yield f"{what}, that install's progress by then (%)", median(progress)


def _has_begun(rig, name):
    key = Key(rig.namespace, name)
    return any(key in node.loaded for node in rig.fleet.nodes.values())


def _last(node, what):
    return max(each.time for each in node.history if each.what == what)


def _upgrade(rig, name, version, nodes, taints):
    key, edited, began = Key(rig.namespace, name), loader(name, version), time.monotonic()
    image = edited["container"]["kernelMappings"][0]["containerImage"]
    rig.patch("Module", name, {"spec": {"moduleLoader": edited}})

    def is_done(node):
        return node.loaded.get(key) == image and taints.lifted_at.get(node.name, 0) > began

    rig.wait(f"{name} to be upgraded", lambda: all(map(is_done, nodes)))
