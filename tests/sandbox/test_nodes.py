"""The simulated nodes, with the test in the operator's place."""

import json

import msgspec
import pytest

from kmm import labels
from kmm.api.nmc import Entry
from kmm.api.worker_report import Fault, WorkerReport
from kmm.manifests.kernel_log_pod import kernel_log_pod
from kmm.manifests.pull_pod import pull_pod
from kmm.manifests.settings import Settings
from kmm.manifests.worker_pod import worker_pod
from kmm.rules.module.resolved import ResolvedModule
from kmm.sandbox.nodes import devices, faults
from kmm.sandbox.nodes.fleet import KERNEL
from kmm.sandbox.nodes.programs import DEVICE_RESOURCE
from tests.harness import build
from tests.harness.waiting import consistently, eventually

NEW_IMAGE = "registry.example.com/gpu-kmod:v2"
SETTINGS = Settings("worker:v1", "", "", 0, "spc_t", "/lib/firmware", 0)
TOLERANT = {"operator": "Exists"}


@pytest.fixture
def cluster(idle_cluster):
    return idle_cluster


@pytest.fixture
def node(cluster):
    return cluster.add_node(labels={"plugin": "yes"})


def config(image=build.IMAGE, kernel=KERNEL):
    return {"kernelVersion": kernel, "containerImage": image, "insecurePull": False, "modprobe": {}}


def start_worker(cluster, node, action, image=build.IMAGE, kernel=KERNEL):
    boot = {"name": "KMM_BOOT_ID", "value": node.boot_id}
    metadata = {
        "generateName": "worker-",
        "labels": {labels.MODULE_NAME: "gpu", labels.WORKER_ACTION: action},
        "annotations": {labels.WORKER_CONFIG: json.dumps(config(image, kernel))},
        "finalizers": [labels.WORKER_FINALIZER],
    }
    spec = {
        "nodeName": node.name,
        "restartPolicy": "OnFailure",
        "initContainers": [{"name": "image-extractor", "image": image}],
        "containers": [{"name": "worker", "image": "worker:v1", "env": [boot]}],
    }
    return cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec})["metadata"]["name"]


def status(cluster, name):
    return cluster.get("Pod", name)["status"]


def container(cluster, name, kind="containerStatuses"):
    return status(cluster, name)[kind][0]


def work(cluster, node, action, **arguments):
    name = start_worker(cluster, node, action, **arguments)
    eventually(lambda: status(cluster, name)["phase"] == "Succeeded")


def start_plugin(cluster, role="dra", name="plugin"):
    own = {labels.MODULE_NAME: "gpu", labels.ROLE: role, "name": name}
    template = {
        "metadata": {"labels": own, "annotations": {labels.DRA_DRIVER: build.DRIVER}},
        "spec": build.pod(nodeSelector={"plugin": "yes"})["spec"],
    }
    spec = {"selector": {"matchLabels": own}, "template": template}
    cluster.create({"kind": "DaemonSet", "metadata": {"name": name}, "spec": spec})
    eventually(lambda: cluster.get("DaemonSet", name)["status"]["numberReady"])


def start_holder(cluster):
    start_plugin(cluster)
    cluster.create({"kind": "DeviceClass", "metadata": {"name": build.DRIVER}, "spec": {}})
    cluster.hold_device()


def accused(cluster, text):
    eventually(lambda: any(text in violation for violation in cluster.fleet.violations))
    assert cluster.complaints()
    cluster.fleet.violations.clear()


def test_workers_change_the_kernel_and_a_reboot_empties_it(cluster, node):
    work(cluster, node, "Load")
    assert node.loaded == {cluster.key(): build.IMAGE}
    work(cluster, node, "Unload")
    assert not node.loaded
    work(cluster, node, "Load")
    before = node.read().status.node_info
    node.reboot("6.9.0")
    after = node.read().status.node_info
    assert not node.loaded
    assert (after.kernel_version, after.boot_id != before.boot_id) == ("6.9.0", True)

    stale = start_worker(cluster, node, "Load")
    eventually(lambda: KERNEL in container(cluster, stale)["lastState"]["terminated"]["message"])
    assert not node.loaded


def test_a_worker_from_before_a_reboot_refuses_to_run(cluster, node):
    with cluster.faults.hold_worker():
        name = start_worker(cluster, node, "Load")
        node.reboot()
    eventually(lambda: "rebooted" in container(cluster, name)["lastState"]["terminated"]["message"])
    assert not node.loaded


def test_a_failing_worker_crash_loops_with_its_message_until_it_is_cured(cluster, node):
    with cluster.faults.fail_load("Exec format error"):
        name = start_worker(cluster, node, "Load")
        eventually(
            lambda: container(cluster, name)["state"]["waiting"]["reason"] == "CrashLoopBackOff"
        )
        last = container(cluster, name)["lastState"]["terminated"]
        assert (last["exitCode"], last["message"]) == (1, "Exec format error")
    eventually(lambda: status(cluster, name)["phase"] == "Succeeded")


def test_a_missing_image_backs_off_until_it_is_pushed(cluster, node):
    cluster.faults.missing_image(build.IMAGE)
    name = start_worker(cluster, node, "Load")

    def waiting():
        return container(cluster, name, "initContainerStatuses")["state"]["waiting"]

    eventually(lambda: waiting()["reason"] == "ImagePullBackOff")
    assert "not found" in waiting()["message"]
    builder = build.pod("build", restartPolicy="Never")
    builder["metadata"]["labels"] = {labels.MODULE_NAME: "gpu"}
    builder["spec"]["containers"][0]["args"] = [f"--destination={build.IMAGE}"]
    cluster.create(builder)
    eventually(lambda: node.loaded)


def test_a_deleted_worker_reports_its_end_and_never_runs(cluster, node):
    work(cluster, node, "Load")
    with cluster.faults.hold_worker("Unload"):
        name = start_worker(cluster, node, "Unload")
        eventually(lambda: container(cluster, name))
        cluster.delete("Pod", name)
        eventually(lambda: cluster.get("Pod", name)["metadata"]["deletionGracePeriodSeconds"] == 0)
    assert status(cluster, name)["phase"] == "Failed"
    consistently(lambda: node.loaded, 0.5)


def test_a_pod_whose_selector_does_not_match_is_rejected(cluster, node):
    cluster.create(build.pod(nodeName=node.name, nodeSelector={"absent": ""}))
    eventually(lambda: status(cluster, "app")["reason"] == "NodeAffinity")


def test_a_device_plugin_offers_its_devices_while_it_runs(cluster, node):
    cluster.faults.device_count(5)
    start_plugin(cluster, "device-plugin")
    assert node.read().status.allocatable[DEVICE_RESOURCE] == "5"
    cluster.delete("DaemonSet", "plugin")
    eventually(lambda: node.read().status.allocatable[DEVICE_RESOURCE] == "0")


def test_a_node_that_is_down_is_tainted_and_runs_nothing(cluster, node):
    node.down()
    assert "node.kubernetes.io/unreachable" in {taint["key"] for taint in cluster.taints(node)}
    start_worker(cluster, node, "Load")
    consistently(lambda: not node.loaded, 0.5)
    node.up()
    eventually(lambda: node.loaded)


def test_a_holder_cannot_leave_without_its_driver_whose_removal_is_a_violation(cluster, node):
    start_holder(cluster)
    cluster.label(node, {"plugin": None})
    accused(cluster, "invariant 2: the DRA driver")
    eventually(lambda: not node.plugins())
    cluster.delete("Pod", "holder")
    eventually(lambda: container(cluster, "holder")["state"]["terminated"])
    consistently(lambda: status(cluster, "holder")["phase"] == "Running", 1)
    cluster.label(node, {"plugin": "yes"})
    eventually(lambda: not cluster.get("Pod", "holder"))


def test_restarting_a_driver_or_evicting_it_by_taint_is_no_violation(cluster, node):
    start_holder(cluster)
    cluster.patch(
        "Pod", "holder", [{"op": "add", "path": "/spec/tolerations/-", "value": TOLERANT}]
    )
    [driver] = cluster.pods(labels=labels.ROLE)
    cluster.delete("Pod", driver["metadata"]["name"])
    eventually(lambda: [h.what for h in node.history].count("plugin-start") == 2)
    cluster.taint(node, "broken", "NoExecute")
    eventually(lambda: [h.what for h in node.history].count("plugin-stop") == 2)
    assert not cluster.fleet.violations


def test_an_unload_under_a_plugin_a_holder_or_the_ready_label_is_a_violation(cluster, node):
    work(cluster, node, "Load")
    cluster.label(node, {labels.ready(*cluster.key()): ""})
    start_holder(cluster)
    name = start_worker(cluster, node, "Unload")
    eventually(
        lambda: "is in use" in container(cluster, name)["lastState"]["terminated"]["message"]
    )
    assert node.loaded
    assert [text.split("invariant ")[1][0] for text in cluster.fleet.violations] == ["1", "2", "3"]
    cluster.fleet.violations.clear()


def test_a_false_ready_label_and_a_load_over_another_image_are_violations(cluster, node):
    cluster.label(node, {labels.ready(*cluster.key()): ""})
    accused(cluster, "which is not loaded")
    work(cluster, node, "Load")
    work(cluster, node, "Load", image=NEW_IMAGE)
    accused(cluster, "passes for loaded")


def test_an_unload_before_the_replacement_is_pulled_is_a_violation(cluster, node):
    work(cluster, node, "Load")
    entry = {**cluster.key()._asdict(), "serviceAccountName": "", "config": config(NEW_IMAGE)}
    spec = {"modules": [entry]}
    cluster.create({"kind": "NodeModulesConfig", "metadata": {"name": node.name}, "spec": spec})
    work(cluster, node, "Unload")
    accused(cluster, "invariant 5")


def test_two_plugins_of_one_module_are_a_violation(cluster, node):
    start_plugin(cluster)
    start_plugin(cluster, name="twin")
    accused(cluster, "two plugin Pods")


def slice_versions(cluster):
    return [each["metadata"]["resourceVersion"] for each in cluster.list("ResourceSlice")]


def restart_plugin(cluster, node):
    [old] = node.plugins()
    cluster.delete("Pod", old.pod.metadata.name)
    eventually(lambda: [run for run in node.plugins() if run is not old and run.reported])


def test_slices_outlast_their_driver_and_come_back_when_deleted(cluster, node, monkeypatch):
    start_plugin(cluster)
    first = eventually(lambda: slice_versions(cluster))
    restart_plugin(cluster, node)
    assert slice_versions(cluster) == first

    with cluster.faults.plugin_hangs():
        restart_plugin(cluster, node)
        assert slice_versions(cluster) == first
        cluster.delete("ResourceSlice", cluster.list("ResourceSlice")[0]["metadata"]["name"])
        consistently(lambda: not slice_versions(cluster), 0.5)
    eventually(lambda: slice_versions(cluster))

    monkeypatch.setattr(devices, "WIPE_SECONDS", 0.5)
    cluster.delete("DaemonSet", "plugin")
    eventually(lambda: not slice_versions(cluster))


def test_a_node_under_pressure_admits_only_critical_pods(cluster, node):
    node.set_pressure("DiskPressure", True)
    cluster.create(build.pod(nodeName=node.name))
    cluster.create(build.pod("vip", nodeName=node.name, priorityClassName="system-node-critical"))
    eventually(lambda: status(cluster, "app")["reason"] == "Evicted")
    eventually(lambda: status(cluster, "vip")["phase"] == "Running")
    node.set_pressure("DiskPressure", False)
    work(cluster, node, "Load")


def test_each_container_reports_its_own_pull(cluster, node):
    cluster.faults.missing_image("absent:1")
    cluster.faults.image_without_shell("distroless:1")
    pod = build.pod(nodeName=node.name, restartPolicy="Never")
    pod["metadata"]["labels"] = {labels.MODULE_NAME: "gpu", labels.WORKER_ACTION: "Pull"}
    pod["spec"]["containers"] = [
        {"name": name, "image": f"{name}:1", "command": ["/bin/sh"]}
        for name in ("absent", "distroless", "present")
    ]
    cluster.create(pod)
    absent, distroless, present = eventually(lambda: status(cluster, "app")["containerStatuses"])
    assert "not found" in absent["state"]["waiting"]["message"]
    assert distroless["state"]["terminated"]["reason"] == "StartError"
    assert [bool(each["imageID"]) for each in (absent, distroless, present)] == [False, True, True]


def test_a_health_check_fails_for_the_loaded_image(cluster, node):
    def check(name):
        pod = build.pod(name, nodeName=node.name, restartPolicy="Never")
        pod["metadata"]["labels"] = {labels.MODULE_NAME: "gpu", labels.HEALTH_CHECK: ""}
        cluster.create(pod)
        return eventually(lambda: container(cluster, name)["state"]["terminated"])

    cluster.faults.fail_health_check("ECC errors", build.IMAGE)
    assert check("before")["exitCode"] == 0
    work(cluster, node, "Load")
    assert check("after").items() >= {"exitCode": 1, "message": "ECC errors"}.items()


def test_a_node_rejoins_with_its_kernel_and_pulls_a_pruned_image_again(cluster):
    node = cluster.add_node(arch="arm64")
    work(cluster, node, "Load")
    before = node.read()
    node.delete()
    node.prune_image(build.IMAGE)
    node.rejoin()
    after = node.read()
    assert after.metadata.uid != before.metadata.uid
    assert after.status.node_info == before.status.node_info
    assert after.metadata.labels["kubernetes.io/arch"] == "arm64"
    assert node.loaded
    work(cluster, node, "Unload")
    assert [h.detail for h in node.history if h.what == "pull"].count(build.IMAGE) == 2


def test_a_load_can_fail_only_beside_another_image(cluster, node):
    cluster.faults.fail_load("Unknown symbol", build.IMAGE, while_loaded="core:v2")
    node.loaded[cluster.key("core")] = "core:v2"
    name = start_worker(cluster, node, "Load")
    eventually(lambda: container(cluster, name)["lastState"]["terminated"]["exitCode"] == 1)
    node.loaded[cluster.key("core")] = "core:v1"
    eventually(lambda: cluster.key() in node.loaded)


def test_a_port_of_the_host_serves_one_pod(cluster, node):
    def start(name, port):
        pod = build.pod(name, nodeName=node.name, hostNetwork=True)
        pod["spec"]["containers"][0]["livenessProbe"] = {"grpc": {"port": port}}
        cluster.create(pod)
        return eventually(lambda: container(cluster, name))["ready"]

    assert [start("first", 51515), start("second", 51515), start("third", 51516)] == [1, 0, 1]


def test_a_reboot_worker_reboots_its_node_once(cluster, node):
    with cluster.faults.stuck_in_reboot():
        name = start_worker(cluster, node, "Reboot")
        eventually(lambda: not node.is_up)
    eventually(lambda: status(cluster, name)["phase"] == "Succeeded")
    assert [h.what for h in node.history].count("boot") == 1


def entry(cluster, image):
    fields = {**cluster.key()._asdict(), "serviceAccountName": "", "config": config(image)}
    return msgspec.convert(fields, Entry)


def report_of(cluster, pod):
    name = cluster.create({"kind": "Pod", **msgspec.to_builtins(pod)})["metadata"]["name"]
    ended = eventually(lambda: container(cluster, name)["state"]["terminated"])
    cluster.delete("Pod", name)
    eventually(lambda: not cluster.get("Pod", name))
    assert ended["exitCode"] == 0
    return WorkerReport.decode(ended["message"])


def test_the_check_tells_the_images_faults_from_the_nodes_and_cannot_foresee_an_init(cluster, node):
    def faults_found():
        module, new = ResolvedModule(cluster.key(), None), entry(cluster, NEW_IMAGE)
        report = report_of(cluster, pull_pod(module, [], node.read(), SETTINGS, new))
        return [each.fault for each in report.findings]

    work(cluster, node, "Load")
    cluster.faults.fail_load("No such device", NEW_IMAGE)
    assert faults_found() == []
    cluster.faults.unsigned_image(NEW_IMAGE)
    cluster.faults.hold_module("peermem", build.IMAGE)
    assert faults_found() == [Fault.IMAGE, Fault.NODE]


def test_after_an_oops_an_unload_hangs_until_the_reboot(cluster, node):
    def kernel_log():
        reader = kernel_log_pod(entry(cluster, build.IMAGE), node.read(), "log", None, SETTINGS)
        return report_of(cluster, reader)

    with cluster.faults.oops(), cluster.faults.kernel_warns():
        work(cluster, node, "Load")
    assert kernel_log() == WorkerReport(warning=faults.WARNING, oops=faults.OOPS)
    name = start_worker(cluster, node, "Unload")
    eventually(lambda: "running" in container(cluster, name)["state"])
    cluster.delete("Pod", name)
    consistently(lambda: node.loaded and "running" in container(cluster, name)["state"], 0.5)
    node.reboot()
    eventually(lambda: status(cluster, name)["phase"] == "Failed")
    assert kernel_log() == WorkerReport()


def test_a_private_image_is_pulled_with_the_service_accounts_secret(cluster, node):
    cluster.faults.private_image("*", secret="login")
    account = {"metadata": {"name": "plugin"}, "imagePullSecrets": [{"name": "login"}]}
    cluster.create({"kind": "ServiceAccount", **account})
    cluster.create(build.pod("without", nodeName=node.name))
    eventually(lambda: "401" in container(cluster, "without")["state"]["waiting"]["message"])
    cluster.create(build.pod("with", nodeName=node.name, serviceAccountName="plugin"))
    eventually(lambda: container(cluster, "with")["ready"])


def test_only_a_node_that_pulls_after_another_push_gets_another_digest(cluster, node):
    def digest_on(each):
        name = start_worker(cluster, each, "Load")
        return eventually(lambda: container(cluster, name, "initContainerStatuses")["imageID"])

    first = digest_on(node)
    assert first.startswith("registry.example.com/gpu-kmod@sha256:")
    cluster.faults.push_again(build.IMAGE)
    assert digest_on(node) == first != digest_on(cluster.add_node())


def test_a_loader_takes_over_an_identical_load(cluster, node):
    old = entry(cluster, build.IMAGE)
    new = msgspec.structs.replace(old, name="pool", takes_over=str(old.key))
    for each in (old, new):
        assert report_of(cluster, worker_pod("Load", each, node.read(), None, SETTINGS)).recorded
    assert node.loaded == {new.key: build.IMAGE}
    assert [h.what for h in node.history if h.what != "pull"] == ["load", "take-over"]
