"""Loading and unloading: worker Pods, NodeModulesConfig, labels, events and counts."""

import yaml

from kmm import labels
from kmm.sandbox.nodes.fleet import KERNEL
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import (
    BY_KERNEL,
    NEW_KERNEL,
    B,
    K,
    entries,
    events,
    forget,
    our_labels,
    steps,
    uids,
    wait_counts,
    wait_deleted,
    wait_for,
    wait_steps,
    workers,
)


def test_a_load_and_an_unload_leave_the_records_that_vendors_read(cluster):
    m = f"{cluster.namespace}.gpu"
    asked = {f"{K}version-module.{m}": "1"}
    node, image = cluster.add_node(labels=asked), f"registry.example.com/gpu-kmod:{KERNEL}"
    modprobe = {
        "moduleName": "gpu",
        "parameters": ["debug=1"],
        "firmwarePath": "firmware",
        "modulesLoadingOrder": ["gpu", "mid", "core"],
    }
    loader = build.loader(BY_KERNEL, version="1", modprobe=modprobe, inTreeModulesToRemove=["old"])
    hold = cluster.faults.hold_worker()
    cluster.create(
        build.module(
            moduleLoader=loader, tolerations=[build.CORDON], imageRepoSecret={"name": "pull"}
        )
    )

    (worker,) = eventually(lambda: workers(cluster))
    nmc, wanted = cluster.get("nmc", node), entries(cluster, node, "spec")["gpu"]
    assert [o["uid"] for o in nmc["metadata"]["ownerReferences"]] == uids(cluster.list("Node"))
    assert nmc["metadata"]["labels"] == {
        f"{B}{m}.module-configured": "",
        f"{B}{m}.module-in-use": "",
    }
    assert (wanted["namespace"], wanted["version"]) == (cluster.namespace, "1")
    assert (wanted["serviceAccountName"], wanted["imageRepoSecret"]) == (
        "default",
        {"name": "pull"},
    )
    assert wanted["config"] == {
        "kernelVersion": KERNEL,
        "containerImage": image,
        "imagePullPolicy": "IfNotPresent",
        "insecurePull": False,
        "inTreeModulesToRemove": ["old"],
        "modprobe": {**modprobe, "dirName": "/opt"},
    }
    assert entries(cluster, node, "status") == {}
    assert not cluster.is_ready(node)
    wait_counts(cluster, "moduleLoader", 1, 1, 0)

    meta, spec = worker["metadata"], worker["spec"]
    assert meta["name"] == f"kmm-worker-{node}-gpu"
    assert [o["uid"] for o in meta["ownerReferences"]] == uids([nmc])
    assert meta["labels"] == {
        K + "module.name": "gpu",
        K + "worker-action": "Load",
        "app.kubernetes.io/name": "kmm",
        "app.kubernetes.io/component": "worker",
        "app.kubernetes.io/part-of": "kmm",
    }
    notes = meta["annotations"]
    assert yaml.safe_load(notes[K + "worker-config"]) == wanted["config"]
    assert yaml.safe_load(notes[K + "worker-tolerations"]) == wanted["tolerations"]
    assert notes[K + "worker-module-version"] == "1"
    assert notes[K + "modules-order"] == "softdep gpu pre: mid\nsoftdep mid pre: core\n"
    assert notes[K + "worker-hash"]
    assert (spec["nodeName"], spec["restartPolicy"]) == (node.name, "OnFailure")
    assert spec["terminationGracePeriodSeconds"] == 600
    assert spec["imagePullSecrets"] == [{"name": "pull"}]
    assert {each["key"] for each in spec["tolerations"]} >= {
        build.CORDON["key"],
        K + "upgrading",
        *(f"node.kubernetes.io/{each}-pressure" for each in ("disk", "memory", "pid")),
    }
    (extractor,), (main,) = spec["initContainers"], spec["containers"]
    assert (extractor["name"], extractor["image"]) == ("image-extractor", image)
    arguments = ["/etc/kmm-worker/config.yaml", "--firmware-path", "/lib/firmware"]
    assert (main["name"], main["args"]) == ("worker", ["kmod", "load", *arguments])
    assert main["resources"]["limits"]["memory"] == "128Mi"
    assert main["securityContext"]["privileged"] is True
    read_only = {each["mountPath"] for each in main["volumeMounts"] if each.get("readOnly")}
    assert read_only >= {"/lib/modules", "/host/lib/modules", "/etc/kmm-worker"}

    cluster.delete("Pod", meta["name"])
    eventually(lambda: uids(workers(cluster)) not in ([], [meta["uid"]]))
    hold.lift()
    wait_counts(cluster, "moduleLoader", 1, 1, 1)
    eventually(lambda: not workers(cluster))
    loaded = entries(cluster, node, "status")["gpu"]
    assert loaded.pop("lastTransitionTime")
    assert loaded.pop("firmwareFolder") == "/lib/firmware"
    assert loaded.pop("digest").startswith("sha256:")
    assert loaded == wanted | {"bootId": node.boot_id, "unloadFrom": "Record"}
    assert our_labels(cluster, node) == {
        **asked,
        f"{K}{m}.ready": "",
        f"{K}{m}.version.ready": "1",
        f"{B}version-worker-pod.{m}": "1",
        f"{B}version-schedule-pod.{m}": "1",
    }

    with cluster.faults.hold_worker():
        cluster.label(node, dict.fromkeys(build.SELECTOR))
        (unloader,) = eventually(lambda: workers(cluster, action="Unload"))
        (main,) = unloader["spec"]["containers"]
        assert main["args"] == ["kmod", "unload", *arguments]
        assert main["securityContext"] == {
            "capabilities": {"add": ["SYS_MODULE"]},
            "runAsUser": 0,
            "seLinuxOptions": {"type": "spc_t"},
        }
        assert unloader["spec"]["tolerations"] == [{"operator": "Exists"}]
        assert cluster.get("nmc", node)["metadata"]["labels"] == {f"{B}{m}.module-in-use": ""}
        assert entries(cluster, node, "spec") == {}
        assert our_labels(cluster, node) == asked
    eventually(lambda: not workers(cluster) and not entries(cluster, node, "status"))
    assert steps(node) == ["load", "unload"]
    wait_counts(cluster, "moduleLoader", 0, 0, 0)
    for reason in ("ModuleLoaded", "ModuleUnloaded"):
        (event,) = eventually(lambda reason=reason: events(cluster, node, reason))
        assert (event["type"], event["count"]) == ("Normal", 1)
        assert f"{cluster.namespace}/gpu" in event["message"]


def test_each_kernel_gets_the_image_of_the_first_mapping_that_matches(cluster):
    kernels = ("5.15.0+", "6.1.0-rpi7+rt", KERNEL, "4.18.0")
    nodes = [cluster.add_node(kernel=kernel, wait=False) for kernel in kernels]
    mappings = [
        {"literal": "5.15.0", "containerImage": "example.com/$MOD_NAME:literal-$KERNEL_VERSION"},
        {"regexp": "rpi", "containerImage": "example.com/rpi:${KERNEL_FULL_VERSION}"},
        {"regexp": r"^[56]\."},
    ]
    loader = build.loader("example.com/any:${KERNEL_XYZ}-$KERNEL_Y", kernelMappings=mappings)
    cluster.create(build.module(moduleLoader=loader, devicePlugin=build.device_plugin()))

    wait_counts(cluster, "moduleLoader", 4, 3, 3)
    wait_counts(cluster, "devicePlugin", 4, 4, 3)
    assert [node.loaded.get(cluster.key()) for node in nodes] == [
        "example.com/gpu:literal-5.15.0",
        "example.com/rpi:6.1.0-rpi7_rt",
        "example.com/any:6.8.0-8",
        None,
    ]
    wait_for(cluster, "Degraded", "NoKernelMapping", nodes[-1], "4.18.0")


def test_ready_is_absent_after_a_reboot_until_that_kernels_image_is_loaded(cluster):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader(BY_KERNEL)))
    cluster.wait_ready()

    for kernel in (KERNEL, NEW_KERNEL):
        forget(node)
        with cluster.faults.hold_worker():
            node.reboot(kernel)
            eventually(lambda: workers(cluster, action="Load"))
            assert labels.ready(*cluster.key()) not in cluster.labels(node)
            eventually(lambda: entries(cluster, node, "status") == {})
        eventually(lambda: cluster.is_ready(node) and not workers(cluster))
        assert steps(node) == ["boot", "load"]
        assert node.loaded == {cluster.key(): f"registry.example.com/gpu-kmod:{kernel}"}

    with cluster.faults.hold_worker():
        node.reboot()
        eventually(lambda: workers(cluster))
        forget(node)
        node.reboot(KERNEL)
    eventually(lambda: cluster.is_ready(node))
    assert node.loaded == {cluster.key(): f"registry.example.com/gpu-kmod:{KERNEL}"}


def test_deselection_and_deletion_stop_the_plugin_before_they_unload(cluster):
    deselected, kept = cluster.add_nodes(2)
    cluster.create(build.module(moduleLoader=build.loader(), devicePlugin=build.device_plugin()))
    cluster.wait_ready()
    life = ("load", "plugin-start", "plugin-stop", "unload")

    with cluster.faults.slow_plugin_stop():
        cluster.label(deselected, dict.fromkeys(build.SELECTOR))
        wait_for(cluster, "Progressing", "StoppingPlugin", deselected)
        assert workers(cluster, deselected, "Unload") == []
    wait_steps(deselected, *life)
    eventually(lambda: not our_labels(cluster, deselected))

    with cluster.faults.slow_plugin_stop():
        cluster.delete("Module", "gpu")
        wait_for(cluster, "Progressing", "StoppingPlugin", kept)
        assert workers(cluster, kept, "Unload") == []
        assert cluster.get("Module", "gpu")["metadata"]["finalizers"] == [K + "module-finalizer"]
    wait_deleted(cluster)
    assert steps(kept) == list(life)
    first, *_, last = (
        each.target.resource
        for each in cluster.wait_quiet(1)
        if each.target.resource not in ("events", "namespaces") and each.response.code < 300
    )
    assert first == last == "modules"


def test_a_new_node_under_an_old_name_does_not_pass_for_loaded(cluster):
    old = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader(), dra=build.dra()))
    cluster.wait_ready()
    old.delete()
    new = cluster.add_node(old.name)
    wait_steps(new, "load", "plugin-start")
    owners = cluster.get("nmc", new)["metadata"]["ownerReferences"]
    assert [each["uid"] for each in owners] == uids(cluster.list("Node"))
