"""DRAReconciler: the DaemonSet, the DeviceClasses and status.dra."""

from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import (
    NEW_PLUGIN_IMAGE,
    K,
    names,
    plugins,
    steps,
    uids,
    wait_counts,
    wait_deleted,
    wait_for,
    wait_steps,
)

PLUGINS = "/var/lib/kubelet/plugins/"
REGISTRY = "/var/lib/kubelet/plugins_registry/"


def device_class(name, expression="true", **fields):
    return {"name": name, "selectors": [{"cel": {"expression": expression}}], **fields}


def test_the_daemon_set_has_the_presets_first_and_then_all_that_the_user_wrote(cluster):
    mount = {"name": "dev", "mountPath": "/dev"}
    volume = {"name": "dev", "hostPath": {"path": "/dev", "type": "Directory"}}
    variable = {"name": "LEVEL", "value": "3"}
    passed_on = {
        "image": build.PLUGIN_IMAGE,
        "command": ["driver"],
        "args": ["--verbose"],
        "imagePullPolicy": "Always",
        "resources": {"limits": {"memory": "64Mi"}},
    }
    dra = build.dra(
        container={**passed_on, "env": [variable], "volumeMounts": [mount]},
        initContainer={"image": "registry.example.com/init:v1"},
        volumes=[volume],
        serviceAccountName="driver",
        automountServiceAccountToken=False,
    )
    module = cluster.create(
        build.module(
            moduleLoader=build.loader(version="1"),
            dra=dra,
            tolerations=[build.CORDON],
            imageRepoSecret={"name": "pull"},
        )
    )

    (made,) = eventually(lambda: cluster.list("DaemonSet"))
    m, template = f"{cluster.namespace}.gpu", made["spec"]["template"]
    version = {f"beta.{K}version-schedule-pod.{m}": "1"}
    marks = {K + "module.name": "gpu", K + "role": "dra", **version}
    assert made["metadata"]["name"].startswith("gpu-dra-")
    assert [(o["uid"], o["controller"]) for o in made["metadata"]["ownerReferences"]] == [
        (module["metadata"]["uid"], True)
    ]
    assert made["metadata"]["labels"] == marks
    assert made["spec"]["selector"] == {"matchLabels": marks}
    assert made["spec"]["updateStrategy"]["type"] == "RollingUpdate"
    assert template["metadata"]["labels"] == marks
    assert template["metadata"]["finalizers"] == [K + "node-labeler"]

    pod = template["spec"]
    assert pod["nodeSelector"] == {f"{K}{m}.dra-target": "", f"{K}{m}.ready": "", **version}
    assert pod["hostNetwork"] is True
    assert pod["priorityClassName"] == "system-node-critical"
    assert (pod["serviceAccountName"], pod["automountServiceAccountToken"]) == ("driver", False)
    assert pod["imagePullSecrets"] == [{"name": "pull"}]
    assert pod["tolerations"] == [
        build.CORDON,
        {"key": K + "upgrading", "operator": "Exists", "effect": "NoSchedule"},
        {"operator": "Exists", "effect": "NoSchedule"},
    ]
    presets = [
        ("kubelet-plugins", PLUGINS, "DirectoryOrCreate"),
        ("kubelet-plugins-registry", REGISTRY, "Directory"),
        ("cdi", "/var/run/cdi", "DirectoryOrCreate"),
    ]
    volumes = [{"name": n, "hostPath": {"path": p, "type": t}} for n, p, t in presets]
    assert pod["volumes"] == [*volumes, volume]

    (init,), (main,) = pod["initContainers"], pod["containers"]
    assert (init["name"], main["name"]) == ("dra-init", "dra")
    assert not init.keys() & {"env", "volumeMounts", "livenessProbe"}
    assert init["securityContext"] == main["securityContext"] == {"privileged": True}
    assert passed_on.items() <= main.items()
    assert main["volumeMounts"] == [*({"name": n, "mountPath": p} for n, p, _ in presets), mount]
    assert [
        (each["name"], each.get("value") or each["valueFrom"]["fieldRef"]["fieldPath"])
        for each in main["env"]
    ] == [
        ("NODE_NAME", "spec.nodeName"),
        ("POD_UID", "metadata.uid"),
        ("CDI_ROOT", "/var/run/cdi"),
        ("KUBELET_REGISTRAR_DIRECTORY_PATH", REGISTRY),
        ("KUBELET_PLUGINS_DIRECTORY_PATH", PLUGINS),
        ("HEALTHCHECK_PORT", "51515"),
        ("LEVEL", "3"),
    ]
    assert main["livenessProbe"] == {
        "grpc": {"port": 51515, "service": "liveness"},
        "initialDelaySeconds": 30,
        "periodSeconds": 10,
        "timeoutSeconds": 5,
        "successThreshold": 1,
        "failureThreshold": 3,
    }


def test_the_daemon_set_follows_edits_recovers_from_drift_and_goes_with_spec_dra(cluster):
    node = cluster.add_node()
    cluster.create(build.module(dra=build.dra()))
    wait_counts(cluster, "dra", 1, 1, 1)
    (original,) = cluster.list("DaemonSet")
    name = original["metadata"]["name"]

    def daemon_set():
        return cluster.get("DaemonSet", name)

    cluster.edit(dra={"container": {"image": NEW_PLUGIN_IMAGE}})
    wait_steps(node, "plugin-start", "plugin-stop", "plugin-start")
    assert node.history[-1].detail == NEW_PLUGIN_IMAGE
    wanted = daemon_set()["spec"]

    drift = {"template": {"spec": {"hostNetwork": False}}, "updateStrategy": {"type": "OnDelete"}}
    cluster.patch("DaemonSet", name, {"spec": drift})
    eventually(lambda: daemon_set()["spec"] == wanted)
    cluster.patch("DaemonSet", name, {"metadata": {"labels": {K + "module.name": None}}})
    eventually(lambda: daemon_set()["metadata"]["labels"] == original["metadata"]["labels"])
    assert uids(cluster.list("DaemonSet")) == uids([original])

    before = uids(plugins(cluster))
    cluster.plane.kubectl("rollout", "restart", f"daemonset/{name}", "-n", cluster.namespace)
    eventually(lambda: uids(plugins(cluster)) not in ([], before))
    cluster.wait_ready()
    assert "kubectl.kubernetes.io/restartedAt" in plugins(cluster)[0]["metadata"]["annotations"]

    cluster.delete("DaemonSet", name, propagationPolicy="Foreground")
    eventually(lambda: uids([daemon_set()]) != uids([original]))
    assert daemon_set()["spec"] == wanted
    eventually(lambda: steps(node)[-1] == "plugin-start")

    cluster.edit(dra=None)
    eventually(lambda: "dra" not in cluster.get("Module", "gpu")["status"])
    assert cluster.list("DaemonSet") == cluster.list("DeviceClass") == []
    assert steps(node)[-1] == "plugin-stop"


def test_device_classes_are_created_patched_restored_and_deleted(cluster):
    config = [{"opaque": {"driver": build.DRIVER, "parameters": {"sharing": {"slices": 4}}}}]
    large, small = device_class("large", config=config), device_class("small")
    cluster.create(build.module(dra=build.dra(deviceClasses=[large, small])))

    def specs():
        return [{"name": c["metadata"]["name"], **c["spec"]} for c in cluster.list("DeviceClass")]

    eventually(lambda: specs() == [large, small])
    owner = {K + "module.name": "gpu", K + "module.namespace": cluster.namespace}
    assert [each["metadata"]["labels"] for each in cluster.list("DeviceClass")] == [owner, owner]

    drift = {"selectors": [{"cel": {"expression": "false"}}], "config": None}
    cluster.patch("DeviceClass", "large", {"spec": drift})
    cluster.delete("DeviceClass", "small")
    eventually(lambda: specs() == [large, small])

    edited, medium = device_class("large", "1 == 1"), device_class("medium")
    cluster.edit(dra={"deviceClasses": [edited, medium]})
    eventually(lambda: specs() == [edited, medium])

    cluster.delete("Module", "gpu")
    wait_deleted(cluster)


def test_a_class_that_is_refused_or_somebody_elses_is_reported_and_stops_nothing(cluster):
    admins = cluster.create({"kind": "DeviceClass", "metadata": {"name": "admins"}, "spec": {}})
    elsewhere = cluster.add_namespace()
    theirs = build.dra(deviceClasses=[device_class("theirs", "false")])
    cluster.create(build.module(namespace=elsewhere, dra=theirs))
    namesakes = eventually(lambda: cluster.get("DeviceClass", "theirs"))

    wanted = [
        device_class("bad-one", "not CEL ("),
        *map(device_class, ("admins", "theirs")),
        device_class("bad-two", "neither )"),
        device_class("good"),
    ]
    cluster.create(build.module(dra=build.dra(deviceClasses=wanted)))
    wait_for(cluster, "Degraded", "WriteFailed", "bad-one", "bad-two")
    wait_for(cluster, "Degraded", "DeviceClassConflict", "admins", f"{elsewhere}/gpu")
    assert names(cluster.list("DeviceClass")) == ["admins", "good", "theirs"]
    assert len(cluster.list("DaemonSet")) == 1
    assert cluster.get("DeviceClass", "theirs") == namesakes

    cluster.delete("Module", "gpu", elsewhere)
    eventually(lambda: cluster.get("DeviceClass", "theirs")["spec"] != namesakes["spec"])
    cluster.delete("Module", "gpu")
    wait_deleted(cluster)
    assert names(cluster.list("DeviceClass")) == ["admins"]
    assert cluster.get("DeviceClass", "admins") == admins
