"""DevicePluginReconciler, and changes of a Module's shape. The nodes report any second plugin."""

from kmm import labels
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import (
    NEW_PLUGIN_IMAGE,
    K,
    forget,
    our_labels,
    plugins,
    steps,
    wait_counts,
    wait_deleted,
    wait_for,
    wait_steps,
)


def test_a_device_plugin_runs_on_the_selected_nodes_and_nothing_of_dra_is_written(cluster):
    node, other = cluster.add_node(), cluster.add_node(selected=False)
    init = {"image": "registry.example.com/init:v1"}
    cluster.create(build.module(devicePlugin=build.device_plugin(initContainer=init)))
    wait_counts(cluster, "devicePlugin", 1, 1, 1)
    cluster.wait_ready()

    m, (made,) = f"{cluster.namespace}.gpu", cluster.list("DaemonSet")
    pod, path = made["spec"]["template"]["spec"], "/var/lib/kubelet/device-plugins"
    (init,), (main,) = pod["initContainers"], pod["containers"]
    assert made["metadata"]["name"].startswith("gpu-device-plugin-")
    assert made["metadata"]["labels"] == {K + "module.name": "gpu", K + "role": "device-plugin"}
    assert pod["nodeSelector"] == {f"{K}{m}.device-plugin-target": ""}
    assert (init["name"], main["name"]) == ("device-plugin-init", "device-plugin")
    assert pod["volumes"] == [
        {"name": "kubelet-device-plugins", "hostPath": {"path": path, "type": "Directory"}}
    ]
    assert main["volumeMounts"] == [{"name": "kubelet-device-plugins", "mountPath": path}]
    assert not {*pod, *main} & {"hostNetwork", "env", "livenessProbe"}
    assert our_labels(cluster, node) == {
        f"{K}{m}.device-plugin-target": "",
        f"{K}{m}.device-plugin-ready": "",
    }
    assert (our_labels(cluster, other), cluster.list("nmc")) == ({}, [])

    cluster.edit(devicePlugin={"container": {"image": NEW_PLUGIN_IMAGE}})
    wait_steps(node, "plugin-start", "plugin-stop", "plugin-start")
    assert not cluster.get("Module", "gpu")["status"].keys() & {"dra", "moduleLoader"}
    cluster.delete("Module", "gpu")
    wait_deleted(cluster)
    assert not [each for each in cluster.writes() if each.target.resource == "deviceclasses"]


def test_switching_between_device_plugin_and_dra_leaves_exactly_one_plugin(cluster):
    node = cluster.add_node()
    cluster.create(build.module(moduleLoader=build.loader(), devicePlugin=build.device_plugin()))
    cluster.wait_ready()
    forget(node)

    def only(role, field, former):
        wait_counts(cluster, field, 1, 1, 1)
        eventually(lambda: former not in cluster.get("Module", "gpu")["status"])
        made = [*cluster.list("DaemonSet"), *plugins(cluster)]
        assert [each["metadata"]["labels"][labels.ROLE] for each in made] == [role, role]
        key = cluster.key()
        expected = {labels.ready(*key), labels.plugin_ready(*key, role)}
        expected.add(labels.plugin_target(*key, role))
        eventually(lambda: our_labels(cluster, node).keys() == expected)

    with cluster.faults.slow_plugin_stop():
        cluster.edit(devicePlugin=None, dra=build.dra())
        wait_for(cluster, "Progressing", "StoppingPlugin", node)
    only("dra", "dra", former="devicePlugin")
    assert steps(node) == ["plugin-stop", "plugin-start"]

    cluster.hold_device(node)
    forget(node)
    cluster.edit(devicePlugin=build.device_plugin(), dra=None)
    wait_for(cluster, "Progressing", "WaitingForHolders", "holder")
    cluster.delete("Pod", "holder")
    only("device-plugin", "devicePlugin", former="dra")
    assert steps(node) == ["holder-stop", "unprepare", "plugin-stop", "plugin-start"]
    assert cluster.list("DeviceClass") == []


def test_adding_or_removing_the_loader_never_runs_two_plugins_on_a_node(cluster):
    node = cluster.add_node(labels={labels.version_module(*cluster.key()): "1"})
    cluster.create(build.module(dra=build.dra()))
    cluster.wait_ready()
    cluster.faults.slow_plugin_stop(seconds=0.5)

    def change(loader):
        forget(node)
        cluster.edit(moduleLoader=loader)
        eventually(lambda: "plugin-start" in steps(node))
        cluster.wait_ready()
        eventually(lambda: len(cluster.list("DaemonSet")) == len(plugins(cluster)) == 1)
        return steps(node)

    for loader in (build.loader(), build.loader(version="1")):
        added = change(loader)
        assert added.count("load") == 1
        assert added[-1] == "plugin-start"
        removed = change(None)
        assert removed.count("unload") == 1
        assert removed[-1] == "plugin-start"
        assert not cluster.is_ready(node)
