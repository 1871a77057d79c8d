"""A kubelet with another root folder, and a pull Secret that is not there."""

import json

from tests.harness import build
from tests.harness.waiting import eventually

ROOT = "/var/lib/k0s/kubelet"


def test_only_dra_follows_the_kubelets_root_and_an_unusable_pull_secret_is_named(idle_cluster):
    cluster = idle_cluster
    cluster.manager.config = {"kubeletRootDir": f"{ROOT}/"}
    cluster.manager.start()
    cluster.add_node()
    cluster.create(build.module(dra=build.dra(), imageRepoSecret={"name": "pull"}))
    cluster.create(build.module("nic", devicePlugin=build.device_plugin()))
    cluster.wait_ready()
    cluster.wait_ready("nic")
    dra, plugin = (each["spec"]["template"]["spec"] for each in cluster.list("DaemonSet"))
    on_node = [each["hostPath"]["path"] for each in dra["volumes"]]
    assert on_node == [f"{ROOT}/plugins/", f"{ROOT}/plugins_registry/", "/var/run/cdi"]
    assert on_node == [each["mountPath"] for each in dra["containers"][0]["volumeMounts"]]
    assert "/var/lib/kubelet" not in json.dumps(dra)
    assert plugin["volumes"][0]["hostPath"]["path"] == "/var/lib/kubelet/device-plugins"

    def message():
        return cluster.condition("Ready")["message"]

    eventually(lambda: 'names the Secret "pull", which does not exist' in message())
    assert cluster.condition("Degraded")["status"] == "False"
    login = {"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": "{}"}}
    cluster.create({"kind": "Secret", "metadata": {"name": "pull"}, **login})
    eventually(lambda: message() == "ready on 1 node")
