"""What a fleet costs after its install: when all of it reboots, and when it is watched."""

import time

from informers.resource import Key
from tests.bench.kernels import kernels_condition
from tests.bench.rig import in_parallel
from tests.bench.scenarios import HEARTBEAT_SECONDS, dra_module, wait_served


def power_cut(rig, size):
    """One Module with defaults is installed, and then all its nodes reboot at once."""
    nodes, install = _install(rig, size)
    yield "install, peak memory (MiB)", rig.memory()
    key = Key(rig.namespace, "gpu")
    with rig.metered() as reboot:
        in_parallel(lambda node: node.reboot(), nodes)
        rig.wait("the drivers", lambda: all(key in node.loaded for node in nodes))
        wait_served(rig, "gpu", len(nodes))
    for what, cost in (("install", install), ("power cut", reboot)):
        yield f"{what}, time (s)", cost.seconds
        yield f"{what}, CPU a node (ms)", 1000 * cost.cpu / len(nodes)
        yield f"{what}, writes a node", cost.writes / len(nodes)


def settled(rig, size):
    """A fleet rests with repair and kernelUpdates on, and its plugins republish their devices."""
    _install(rig, size)
    without = rig.memory_at_rest()
    spec = {"repair": {"steps": ["RestartPlugin", "Reload"]}, "kernelUpdates": {"prepare": True}}
    rig.delete("Module", "gpu")
    rig.wait("the deletion", lambda: not rig.list("Module"))
    rig.create(dra_module("gpu", **spec))
    wait_served(rig, "gpu", size.nodes)
    rig.wait("the watchers", lambda: kernels_condition(rig) == "NoComingKernel")
    yield "settled, added memory (MiB)", rig.memory_at_rest() - without

    def republish(each):
        pool = {"generation": each["spec"]["pool"].get("generation", 0) + 1}
        rig.patch("ResourceSlice", each["metadata"]["name"], {"spec": {"pool": pool}})

    with rig.metered() as cost:
        in_parallel(republish, rig.list("ResourceSlice"))
        time.sleep(HEARTBEAT_SECONDS)
    yield "settled, CPU a republished node (ms)", 1000 * cost.cpu / size.nodes
    yield "settled, writes", cost.writes


def _install(rig, size):
    nodes = rig.add_nodes(f"node-{number:05}" for number in range(size.nodes))
    rig.start()
    rig.settle()
    with rig.metered() as cost:
        rig.create(dra_module("gpu"))
        wait_served(rig, "gpu", len(nodes))
    return nodes, cost
