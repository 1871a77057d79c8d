"""PreflightValidation and `kmm preflight`, on the real control plane with simulated nodes."""

import json
import subprocess
import sys

from kmm.sandbox.nodes.podrun import Exit
from tests.harness import build
from tests.harness.waiting import eventually
from tests.images.support import BUILD, REPOSITORY, SIGN, Jobs, add_keys, add_recipe, module

COMING = "7.0.1-coming"


def command(cluster, *arguments):
    program = [sys.executable, "-c", "from kmm.cli.main import main; main()", "preflight"]
    return [*program, f"--kubeconfig={cluster.plane.kubeconfig}", *arguments]


def preflight(cluster, *arguments):
    return subprocess.run(
        command(cluster, *arguments), capture_output=True, text=True, timeout=120, check=False
    )


def test_the_command_tells_how_every_module_would_fare_and_touches_no_driver(cluster):
    jobs, node = Jobs(cluster), cluster.add_node()
    jobs.outcome = lambda kind, pod: Exit(2, "no headers") if "broken" in pod.module else None
    add_recipe(cluster)
    add_keys(cluster)
    expected = {
        "prebuilt": ("Success", "exists", {}),
        "unfit": ("Failure", "was built for kernel 5", {}),
        "absent": ("Failure", "does not exist", {}),
        "builds": ("Success", "neither signed nor pushed", {"build": BUILD, "sign": SIGN}),
        "broken": ("Failure", "no headers", {"build": BUILD}),
        "unmapped": ("Failure", "no kernel mapping", {"kernelMappings": [{"regexp": "^6"}]}),
    }
    cluster.faults.push(f"{REPOSITORY}:prebuilt-{COMING}")
    cluster.faults.push(f"{REPOSITORY}:unfit-{COMING}")
    cluster.faults.bad_image("gpu was built for kernel 5", f"*:unfit-{COMING}")
    for name, (_, _, how) in expected.items():
        cluster.faults.push(f"{REPOSITORY}:{name}-{node.kernel}")
        cluster.create(module(name, f"{REPOSITORY}:{name}-$KERNEL_FULL_VERSION", **how))
    cluster.create(build.module("plugin", devicePlugin=build.device_plugin()))
    expected["plugin"] = ("Success", "no kernel module", {})
    eventually(lambda: len(node.loaded) == 6)

    result = preflight(cluster, f"{COMING}+")
    rows = {line.split()[1]: line for line in result.stdout.splitlines()[1:]}
    assert rows.keys() == expected.keys(), result.stderr
    for name, (status, reason, _) in expected.items():
        assert rows[name].split()[2] == status
        assert reason in rows[name]
    assert result.returncode == 1
    assert "4 of 7 Modules would fail" in result.stderr
    assert jobs.destinations == []
    assert sum(each.what in ("load", "unload") for each in node.history) == 6
    assert cluster.list("pfv") == []
    eventually(lambda: len(cluster.list("mic")) == 6 and len(cluster.pods()) == 1)


def test_the_command_says_what_it_is_waiting_for(cluster, tmp_path):
    cluster.add_node()
    cluster.create(module())
    stalled, progress = cluster.faults.stall_pull(f"*:{COMING}"), tmp_path / "progress"
    with (
        progress.open("w") as stderr,
        subprocess.Popen(command(cluster, COMING, "--timeout=2m"), stderr=stderr) as process,
        stalled,
    ):
        waiting = f"[0/1] {cluster.key()}: looking for {REPOSITORY}:{COMING}"
        eventually(lambda: waiting in progress.read_text())
    assert process.returncode == 0
    assert f"[1/1] {cluster.key()}: Success" in progress.read_text()


def test_what_a_preflight_pushes_is_not_built_again_when_the_kernel_comes(cluster):
    jobs, node = Jobs(cluster), cluster.add_node()
    add_recipe(cluster)
    add_keys(cluster)
    cluster.faults.push(f"{REPOSITORY}:{node.kernel}")
    cluster.create(module(build=BUILD, sign=SIGN))

    result = preflight(cluster, COMING, "--push", "-o", "json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["modules"][0]["verificationStatus"] == "Success"
    node.reboot(COMING)
    eventually(lambda: node.loaded[cluster.key()] == f"{REPOSITORY}:{COMING}")
    assert jobs.kinds == ["build", "sign"]


def test_a_verdict_follows_its_module_and_holds_up_no_deletion(cluster):
    cluster.add_node()
    cluster.faults.missing_image(f"*:{COMING}")
    spec = {"kernelVersion": COMING}
    cluster.create({"kind": "PreflightValidation", "metadata": {"name": "next"}, "spec": spec})

    def verdicts():
        return [m["verificationStatus"] for m in cluster.get("pfv", "next")["status"]["modules"]]

    cluster.create(module(kernelMappings=[{"regexp": "^6"}]))
    eventually(lambda: verdicts() == ["Failure"])
    cluster.edit(moduleLoader=build.loader())
    eventually(lambda: verdicts() == ["Success"])
    cluster.edit(moduleLoader=module()["spec"]["moduleLoader"])
    eventually(lambda: verdicts() == ["Failure"])
    cluster.delete("Module", "gpu")
    eventually(lambda: cluster.get("Module", "gpu") is None and verdicts() == [])
    assert cluster.pods() == []


def test_without_a_manager_the_command_times_out_and_cleans_up(idle_cluster):
    assert preflight(idle_cluster, COMING).stdout == "The cluster has no Modules.\n"
    idle_cluster.create(module())
    result = preflight(idle_cluster, COMING, "--timeout=1s")
    assert result.returncode == 1
    assert "timed out; is the manager running?" in result.stderr
    assert idle_cluster.list("pfv") == []
    assert "no kernel release" in preflight(idle_cluster, " ").stderr


def test_a_preflight_can_be_limited_to_some_modules(cluster):
    cluster.add_node()
    cluster.create(module("ubuntu", kernelMappings=[{"regexp": "generic$"}]))
    cluster.create(module("rhel"))
    cluster.patch("Module", "rhel", {"metadata": {"labels": {"os": "rhel"}}})

    def checked(*limits):
        result = preflight(cluster, COMING, "-ojson", *limits)
        modules = json.loads(result.stdout)["modules"]
        return result.returncode, {each["name"]: each["verificationStatus"] for each in modules}

    assert checked("-l", "os=rhel") == (0, {"rhel": "Success"})
    named = ("-n", cluster.namespace, "-m", "rhel", "-m", f"{cluster.namespace}/typo")
    assert checked(*named) == (1, {"rhel": "Success", "typo": "Failure"})
    assert checked("-n", "elsewhere") == (1, {})


def test_every_revision_that_nodes_hold_is_checked(cluster):
    def loader(version):
        return build.loader(f"{REPOSITORY}:{version}-$KERNEL_FULL_VERSION")

    cluster.add_node()
    cluster.faults.missing_image(f"*:v1-{COMING}")
    cluster.create(build.module(moduleLoader=loader("v1"), upgradePolicy={"minReadySeconds": 0}))
    cluster.wait_ready()
    cluster.edit(moduleLoader=loader("v2"), upgradePolicy={"paused": True})
    eventually(lambda: cluster.condition("Progressing")["reason"] == "Paused")

    paused = preflight(cluster, COMING)
    assert paused.returncode == 1
    assert f"v1-{COMING} does not exist (of an earlier revision, which nodes" in paused.stdout
    cluster.edit(upgradePolicy={"paused": False})
    cluster.wait_ready()
    assert preflight(cluster, COMING).returncode == 0
