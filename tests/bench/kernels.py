"""What it costs to watch the nodes' kernels, and to prepare new ones."""

import time

from kmm import labels
from tests.bench.rig import in_parallel
from tests.bench.scenarios import HEARTBEAT_SECONDS, wait_served
from tests.harness import build
from tests.images.support import BUILD, REPOSITORY, TEMPLATE, add_recipe

KERNELS = ("6.8.0-45-generic", "6.8.0-47-generic", "6.11.0-9-generic")


def patch_day(rig, size):
    """Every node installs one of three kernels, and boots it while the registry is down."""
    nodes = rig.add_nodes(f"node-{number:05}" for number in range(size.nodes))
    rig.fleet.faults.missing_image(f"{REPOSITORY}:*")
    rig.start()
    add_recipe(rig)
    rig.create(build.module(moduleLoader=build.loader(TEMPLATE, build=BUILD), dra=build.dra()))
    wait_served(rig, "gpu", len(nodes))
    without = rig.memory_at_rest()
    updates = {"prepare": True, "holdReboots": "72h"}
    with rig.metered() as cost:
        rig.patch("Module", "gpu", {"spec": {"kernelUpdates": updates}})
        rig.wait("the watchers", lambda: kernels_condition(rig) == "NoComingKernel")
    yield "turning kernelUpdates on, writes", cost.writes
    yield "turning kernelUpdates on, CPU (s)", cost.cpu
    yield "watching, added memory (MiB)", rig.memory_at_rest() - without

    with rig.metered() as cost:
        for number, node in enumerate(nodes):
            node.install_kernel(KERNELS[number % len(KERNELS)])
        rig.wait("the kernels", lambda: _prepared(rig) == len(nodes))
    yield "patch day, time until prepared (s)", cost.seconds
    yield "patch day, CPU a node (ms)", 1000 * cost.cpu / len(nodes)
    yield "patch day, writes a node", cost.writes / len(nodes)
    yield "patch day, reboots still held", len(rig.list("Pod", labels=labels.HOLD_REBOOT))
    with rig.metered() as cost:
        in_parallel(lambda node: node.heartbeat(), nodes)
        time.sleep(HEARTBEAT_SECONDS)
    yield "patch day, writes once settled", cost.writes

    with rig.metered() as cost, rig.fleet.faults.fail_pull("connection refused"):
        in_parallel(lambda node: node.reboot(), nodes)
        rig.wait("the drivers", lambda: all(node.loaded for node in nodes))
        wait_served(rig, "gpu", len(nodes))
    yield "patch day, reboots, time until served (s)", cost.seconds
    pushed = [each.detail for each in rig.fleet.history() if each.what == "push"]
    builds = sum(image.endswith(KERNELS) for image in pushed)
    yield "patch day, builds a kernel", builds / len({node.kernel for node in nodes})


def kernels_condition(rig):
    conditions = rig.get("Module", "gpu")["status"]["conditions"]
    found = next((each for each in conditions if each["type"] == "KernelsPrepared"), {})
    return found.get("reason")


def _prepared(rig):
    annotation = labels.coming_kernels(rig.namespace, "gpu")
    records = (node.metadata.annotations.get(annotation, "") for node in rig.watch.store.all())
    return sum('"Prepared"' in record for record in records)
