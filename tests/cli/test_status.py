import re
import signal

import yaml

from kmm import labels
from kmm.sandbox.manager import NAMESPACE
from kmm.sandbox.nodes.fleet import KERNEL
from tests.harness import build
from tests.harness.waiting import eventually

FAILURES = ["LoadFailed", "NoKernelMapping"]
HOSTILE = "[bold red]x[/] :smile: \x1b[2J\x9b1m\x07 Exec format error"
SPELLED_OUT = r"[bold red]x[/] :smile: \x1b[2J\x9b1m\x07 Exec format error"


def reported(cluster):
    return cluster.condition("Ready").get("message", "")


def test_status_and_explain_give_each_node_the_reason_that_the_manager_gives(cluster, admin):
    good, bad, cordoned = cluster.add_nodes(3)
    odd, stranger = cluster.add_node(kernel="4.4.0+"), cluster.add_node(selected=False)
    cluster.cordon(cordoned)
    cluster.faults.fail_load(HOSTILE, node=bad.name)
    loader = build.loader(kernelMappings=[{"literal": KERNEL}])
    cluster.create(build.module(moduleLoader=loader, dra=build.dra()))
    eventually(lambda: re.findall(r"(?m)^\w+", reported(cluster)) == [*FAILURES, "Tainted"])
    eventually(lambda: cluster.is_ready(good, role="dra"))

    rows = admin.rows("status", "gpu")
    assert [(r["NODE"], r["KERNEL"], r["STATE"], r["PLUGIN"], r["DEVICES"]) for r in rows] == [
        (good.name, KERNEL, "Ready", "Ready", "2"),
        (bad.name, KERNEL, "LoadFailed", "-", "0"),
        (cordoned.name, KERNEL, "Tainted", "-", "0"),
        (odd.name, "4.4.0+", "NoKernelMapping", "-", "0"),
    ]
    (module,) = admin.json("status", "module/gpu")["modules"]
    for node in (module["nodes"][1], module["nodes"][3]):
        assert f"{node['state']}: 1 node: {node['node']} ({node['detail']})" in reported(cluster)
    assert yaml.safe_load(admin("status", "-o", "yaml").stdout) == {"modules": [module]}
    assert admin.rows("status", "-A")[0]["NAMESPACE"] == cluster.namespace

    for arguments in (("status",), ("explain", "gpu", bad.name)):
        said = admin(*arguments).stdout
        assert SPELLED_OUT in said
        assert said.replace("\n", "").isprintable()

    def obstacle(node):
        answer = admin.json("explain", "gpu", node.name)
        steps = (step["step"] for step in answer["steps"] if step["result"] != "ok")
        return answer["verdict"]["state"], next(steps, None)

    assert obstacle(good) == ("Ready", None)
    assert obstacle(bad) == ("LoadFailed", "Worker")
    assert obstacle(cordoned) == ("Tainted", "Taints")
    assert obstacle(odd) == ("NoKernelMapping", "Kernel")
    assert obstacle(stranger) == ("NotSelected", "Selector")
    assert admin("explain", "gpu", "nope", code=1).stderr == "Error: no node nope\n"


def test_what_only_the_manager_knows_is_shown_and_so_is_its_absence(idle_cluster, admin):
    cluster, node = idle_cluster, idle_cluster.add_node()
    cluster.expects_admission_refusals = True
    cluster.tolerated_errors.append("serviceaccount")
    assert admin("status").stderr == f"No Modules in the namespace {cluster.namespace}.\n"
    cluster.create(build.module(moduleLoader=build.loader() | {"serviceAccountName": "absent"}))
    assert "is it running?" in admin("status").stdout

    cluster.manager.start()
    eventually(lambda: cluster.condition("Ready")["reason"] == "WriteFailed")
    for arguments in (("status",), ("explain", "gpu", node.name)):
        said = admin(*arguments).stdout
        assert re.search('WriteFailed: .*serviceaccount "absent" not found', said)
        assert "is it running?" not in said
    assert f"start the loader of {build.IMAGE}" in said

    cluster.create(build.module("nic", dra=build.dra(serviceAccountName="lost")))
    eventually(lambda: cluster.condition("Ready", "nic")["reason"] == "PluginFailed")
    for arguments in (
        ("status", "nic"),
        ("explain", "nic", node.name),
        ("rollout", "status", "nic", "--no-watch"),
    ):
        assert 'serviceaccount "lost" not found' in admin(*arguments).stdout


def test_a_watch_prints_what_changes_until_it_is_interrupted(cluster, admin):
    steady, node = cluster.add_nodes(2)
    for each in (steady, node):
        cluster.label(each, {labels.version_module(*cluster.key()): "1.0"})
    cluster.create(build.module(moduleLoader=build.loader(version="1.0"), dra=build.dra()))
    cluster.wait_ready()
    cluster.hold_device(node)
    watch = admin.start("status", "gpu", "--watch")
    eventually(lambda: re.search(rf"{node.name} +\S+ +1\.0 +Ready", watch.said()))

    cluster.label(node, dict.fromkeys(build.SELECTOR))
    eventually(lambda: re.search(f"WaitingForHolders .* {cluster.namespace}/holder", watch.said()))
    cluster.delete("Pod", "holder")
    eventually(lambda: re.search(rf"{node.name} +\S+ +- +Removed", watch.said()))

    watch.send_signal(signal.SIGINT)
    assert watch.wait(60) == 130
    assert watch.said().count(steady.name) == watch.said().count("KERNEL") == 1
    assert "\x1b" not in watch.said()


def test_unhealthy_devices_are_counted_once_and_a_tenant_sees_its_own(cluster, admin):
    node = cluster.add_node()
    cluster.create(build.module(dra=build.dra()))
    cluster.wait_ready()
    holders = [cluster.hold_device(node, name) for name in ("one", "two")]
    assert admin.rows("status")[0]["UNHEALTHY"] == "0"
    for pod in holders:
        claim = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
        allocation = cluster.get("ResourceClaim", claim)["status"]["allocation"]
        device = {k: allocation["devices"]["results"][0][k] for k in ("driver", "pool", "device")}
        condition = {"type": "Ready", "status": str(pod is holders[1]), "reason": "Checked"}
        condition |= {"message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}
        status = {"devices": [device | {"conditions": [condition]}]}
        cluster.patch("ResourceClaim", claim, {"status": status}, status=True)
    assert admin.rows("status")[0]["UNHEALTHY"] == "1"

    admin.env["KUBECONFIG"] = str(cluster.plane.user_kubeconfig(cluster.namespace, []))
    kubectl, user = cluster.plane.kubectl, f"--user={cluster.namespace}"
    kinds = "modules,moduleimagesconfigs,pods,daemonsets,controllerrevisions,resourceclaims"
    home = f"-n={cluster.namespace}"
    kubectl("create", "role", "reader", home, "--verb=get,list", f"--resource={kinds}")
    kubectl("create", "rolebinding", "reader", home, "--role=reader", user)
    eventually(lambda: 'list resource "node' in admin("status", "gpu", code=1).stderr)
    name = cluster.namespace
    kubectl("create", "clusterrole", name, "--verb=list", "--resource=nodes,nodemodulesconfigs")
    kubectl("create", "clusterrolebinding", name, f"--clusterrole={name}", user)

    (row,) = eventually(lambda: admin.rows("status", "gpu"))
    assert (row["STATE"], row["DEVICES"], row["UNHEALTHY"]) == ("Ready", "?", "1")
    answer = admin("explain", "gpu", node.name)
    assert f"held by {name}/one, {name}/two" in answer.stdout
    assert answer.stderr.startswith("Warning: you may not read")
    edited = yaml.safe_dump(build.module(dra=build.dra(image="plugin:2")))
    planned = admin("plan", "-f", "-", stdin=edited)
    assert "1 RestartPlugin" in planned.stdout
    assert "was not tried on the API server" in planned.stderr


def test_a_failed_search_for_a_prebuilt_image_is_no_obstacle(cluster, admin):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader()))
    cluster.wait_ready()
    eventually(lambda: cluster.get("mic", "gpu"))
    cluster.manager.stop()
    state = {"image": build.IMAGE, "message": "could not ask the registry: i/o timeout"}
    cluster.patch("mic", "gpu", {"status": {"imagesStates": [state]}}, status=True)
    assert {step["result"] for step in admin.json("explain", "gpu", node.name)["steps"]} == {"ok"}


def test_a_node_is_explained_for_all_its_modules_and_a_stopped_manager_is_named(
    idle_cluster, admin
):
    cluster, node = idle_cluster, idle_cluster.add_node()
    cluster.manager.config = {"leaderElection": {"enabled": True, "resourceID": "another-name"}}
    cluster.manager.start()
    above = {labels.ready(*cluster.key()): ""}
    cluster.create(build.module("net", moduleLoader=build.loader("net:1"), selector=above))
    cluster.create(build.module("other", dra=build.dra(), selector={"a": "b"}))
    policy = {"strategy": "Rolling", "minReadySeconds": 0}
    with cluster.faults.fail_load("Invalid argument", image=build.IMAGE):
        cluster.create(build.module(moduleLoader=build.loader(), upgradePolicy=policy))
        eventually(lambda: cluster.condition("Degraded")["reason"] == "LoadFailed")
        eventually(lambda: cluster.condition("Ready", "net")["reason"] == "WaitingForDependency")
        modules = admin.json("explain", node.name)["modules"]
        states = [(each["name"], each["verdict"]["state"]) for each in modules]
        assert states == [("gpu", "LoadFailed"), ("net", "WaitingForDependency")]
        said = admin("explain", node.name).stdout
        assert f"other on {node.name} is NotSelected: it lacks a=b" in said
        assert "Lease" not in said
    cluster.wait_ready()

    cluster.faults.stall_pull(image="gpu:2")
    cluster.edit(moduleLoader=build.loader("gpu:2"))
    eventually(lambda: cluster.condition("Ready")["reason"] == "RollingOut")
    steps = admin.json("explain", "gpu", node.name)["steps"]
    assert [s["detail"] for s in steps if s["step"] == "Image"] == ["the node is to have gpu:2"]

    cluster.manager.stop()
    renewed = cluster.get("Lease", "another-name", NAMESPACE)["spec"]["renewTime"][:19] + "Z"
    assert admin.json("status")["noLeader"]["since"] == renewed
    for command in (["status"], ["explain", node.name], ["rollout", "status", "gpu", "--no-watch"]):
        notice = f"nobody holds the Lease {NAMESPACE}/another-name since {renewed}"
        assert notice in admin(*command).stdout


def test_the_dra_column_counts_down_during_a_deletion(cluster):
    busy, *_ = cluster.add_nodes(3)
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
    eventually(lambda: cluster.get("Module", "gpu")["status"]["dra"]["availableNumber"] == 3)
    cluster.hold_device(busy)
    cluster.delete("Module", "gpu")
    eventually(lambda: cluster.get("Module", "gpu")["status"]["dra"]["availableNumber"] == 1)
