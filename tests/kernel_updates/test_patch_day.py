"""A patch day on the real control plane with simulated nodes. `make bench` has it on many."""

import json
import subprocess
import sys

from kmm import labels
from kmm.sandbox.nodes.podrun import Exit
from kmm.sandbox.nodes.rehearsal import PREFIX
from tests.harness import build
from tests.harness.waiting import eventually
from tests.images.support import BUILD, REPOSITORY, SIGN, Jobs, add_keys, add_recipe, module
from tests.operator.support import metric

GOOD, BAD = "6.8.0-45-generic", "6.14.0-1-generic"
ERROR = "error: implicit declaration of function del_timer"
UPDATES = {"prepare": True, "holdReboots": "72h"}


def is_held(cluster, node):
    """Ask as kured does."""
    unfinished = "status.phase!=Succeeded,status.phase!=Failed,status.phase!=Unknown"
    fields = f"spec.nodeName={node},{unfinished}"
    return bool(cluster.list("Pod", labels=labels.HOLD_REBOOT, fields=fields))


def watchers_are_updated(cluster, count):
    [watchers] = cluster.list("DaemonSet")
    status = watchers["status"]
    is_current = status.get("observedGeneration") == watchers["metadata"]["generation"]
    return is_current and status.get("updatedNumberScheduled") == count


def prepared(cluster):
    condition = cluster.condition("KernelsPrepared")
    return condition["status"], condition["reason"]


def kmm_kernels(cluster, *arguments):
    program = [sys.executable, "-c", "from kmm.cli.main import main; main()", "kernels"]
    where = [f"--kubeconfig={cluster.plane.kubeconfig}", f"--namespace={cluster.namespace}"]
    command = [*program, *where, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_a_patch_day(cluster):
    jobs, nodes = Jobs(cluster), cluster.add_nodes(4)
    first, second, unlucky, unpatched = nodes
    jobs.outcome = lambda kind, pod: Exit(2, ERROR) if BAD in str(pod.spec) else None
    add_recipe(cluster)
    add_keys(cluster)
    cluster.create(module(build=BUILD, sign=SIGN))
    cluster.wait_ready()
    assert not cluster.list("DaemonSet")
    assert not cluster.condition("KernelsPrepared")

    cluster.edit(kernelUpdates=UPDATES)
    eventually(lambda: prepared(cluster) == ("True", "NoComingKernel"))
    first.install_kernel(GOOD)
    second.install_kernel(GOOD)
    cluster.patch("Node", unlucky, {"metadata": {"annotations": {f"{PREFIX}next-kernel": BAD}}})
    eventually(lambda: "Prepared: 2 nodes" in cluster.condition("KernelsPrepared")["message"])
    eventually(lambda: ERROR in cluster.condition("KernelsPrepared")["message"])
    assert prepared(cluster) == ("False", "ImageFailed")
    assert cluster.condition("Ready")["status"] == "True"
    assert [is_held(cluster, node) for node in nodes] == [False, False, True, False]
    # One build, and one signing.
    assert sum(GOOD in image for image in jobs.destinations) == 2
    assert metric(cluster, "kmm_module_coming_kernel_nodes", kernel=BAD, state="ImageFailed") == 1
    assert metric(cluster, "kmm_module_reboot_holds", state="held") == 1

    listed = kmm_kernels(cluster, "-o", "json")
    report = json.loads(listed.stdout)
    rows = [(r["kernel"], r["running"], r["state"], len(r["nodes"])) for r in report["kernels"]]
    expected = [(BAD, False, "ImageFailed", 1), (GOOD, False, "Prepared", 2)]
    assert (listed.returncode, rows) == (3, [(unpatched.kernel, True, "Ready", 4), *expected])
    assert ERROR in report["kernels"][1]["cause"]
    assert [each["node"] for each in report["holds"]] == [unlucky.name]

    # A slip in the selector takes no driver away, so it must lift no hold either.
    cluster.edit(selector={"typo": "true"})
    eventually(lambda: "RemovalHeld" in str(cluster.condition("Ready")))
    eventually(lambda: "typo" in str(cluster.list("DaemonSet")))
    eventually(lambda: watchers_are_updated(cluster, len(nodes)))
    eventually(lambda: is_held(cluster, unlucky))
    cluster.edit(selector={"typo": None})
    cluster.wait_ready()

    cluster.edit(kernelUpdates={"holdReboots": "1s"})
    eventually(lambda: "HoldExpired" in cluster.condition("KernelsPrepared")["message"])
    assert not is_held(cluster, unlucky)
    eventually(lambda: any(e["reason"] == "RebootHoldExpired" for e in cluster.list("Event")))
    assert f"the hold has expired on {unlucky}" in kmm_kernels(cluster).stdout
    unlucky.install_kernel("")
    eventually(lambda: prepared(cluster) == ("True", "Prepared"))

    image = f"{REPOSITORY}:{GOOD}"
    second.set_pressure("DiskPressure", True)
    second.prune_image(image)
    eventually(lambda: prepared(cluster) == ("False", "WaitingForNode"))
    second.set_pressure("DiskPressure", False)
    eventually(lambda: prepared(cluster) == ("True", "Prepared") and image in second.pulled)

    writes = cluster.wait_quiet()
    cluster.manager.stop()
    cluster.manager.start()
    for node in nodes:
        node.heartbeat()
    assert cluster.wait_quiet(3) == writes

    with cluster.faults.fail_pull("connection refused"):
        for node in (first, second):
            node.reboot()
            eventually(lambda node=node: node.loaded[cluster.key()] == image)
        eventually(lambda: prepared(cluster) == ("True", "NoComingKernel"))
        cluster.wait_ready()
    assert sum(GOOD in image for image in jobs.destinations) == 2
    assert not [each for each in cluster.fleet.history() if each.what == "unload"]

    unpatched.install_kernel(GOOD)
    eventually(lambda: prepared(cluster) == ("True", "Prepared"))
    cluster.edit(kernelUpdates=None)
    eventually(lambda: not cluster.pods() and not cluster.list("DaemonSet"))
    eventually(lambda: "coming-kernels" not in str([n["metadata"] for n in cluster.list("Node")]))
    eventually(lambda: cluster.condition("Ready") and not cluster.condition("KernelsPrepared"))


def test_a_reboot_for_an_upgrade_waits_until_an_edit_has_mended_the_coming_kernels_driver(cluster):
    def loader(version):
        return build.loader(f"{REPOSITORY}:{version}-$KERNEL_FULL_VERSION")

    node = cluster.add_node()
    policy = {"strategy": "Rolling", "reload": "Reboot", "minReadySeconds": 0}
    cluster.faults.missing_image(f"*:v1-{BAD}")
    cluster.faults.bad_image("unknown symbol del_timer", f"*:v2-{BAD}")
    spec = {"kernelUpdates": {"prepare": True}, "upgradePolicy": policy}
    cluster.create(build.module(moduleLoader=loader("v1"), **spec))
    cluster.wait_ready()
    node.install_kernel(BAD)
    eventually(lambda: prepared(cluster) == ("False", "ImageFailed"))

    cluster.edit(moduleLoader=loader("v2"))
    eventually(lambda: prepared(cluster) == ("False", "CheckFailed"))
    eventually(lambda: f"it would boot {BAD}" in cluster.condition("Ready")["message"])
    assert not is_held(cluster, node)
    assert not [each for each in node.history if each.what == "boot"]

    cluster.edit(moduleLoader=loader("v3"))
    eventually(lambda: node.loaded[cluster.key()] == f"{REPOSITORY}:v3-{BAD}")
    cluster.wait_ready()
