"""The bundle of a real cluster. test_redaction.py has the rules, case by case."""

import json
import socket
import ssl
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kmm import labels
from kmm.cli.redaction.objects import Redactor
from kmm.sandbox.nodes.podrun import Exit
from tests.harness import build
from tests.harness.waiting import eventually

SECRET = "hunter2x9"


def contents(path):
    with tarfile.open(path) as archive:
        return {each.name: archive.extractfile(each).read().decode() for each in archive}


@pytest.fixture
def unused_proxy():
    """The address of a proxy that the manager only passes on to its build Pods."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{server.getsockname()[1]}"


def test_the_bundle_has_the_failure_and_no_credential(idle_cluster, admin, tmp_path, unused_proxy):
    cluster, node = idle_cluster, idle_cluster.add_node()
    cluster.manager.env["HTTPS_PROXY"] = f"http://me:{SECRET}@{unused_proxy}"
    cluster.manager.env["NO_PROXY"] = "127.0.0.1"
    cluster.manager.start()
    parameters = [f'password="x {SECRET}"', f"key={SECRET}"]
    error = f"insmod gpu.ko {' '.join(parameters)} failed: Unknown symbol in module"
    cluster.faults.fail_load(error, image=build.IMAGE)
    cluster.faults.missing_image("registry.example.com/built:v1")
    cluster.faults.stall_pull(image="*kaniko*")
    cluster.create({"kind": "Secret", "metadata": {"name": "s"}, "stringData": {"a": SECRET}})
    cluster.create(
        {"kind": "ConfigMap", "metadata": {"name": "d"}, "data": {"dockerfile": "FROM a"}}
    )
    plugin = build.device_plugin()
    plugin["container"]["env"] = [{"name": "SERVER", "value": SECRET}]
    loader = build.loader(modprobe={"moduleName": "gpu", "parameters": parameters})
    module = build.module(moduleLoader=loader, devicePlugin=plugin)
    cluster.plane.kubectl("apply", "-n", cluster.namespace, "-f", "-", stdin=json.dumps(module))
    recipe = {"dockerfileConfigMap": {"name": "d"}, "buildArgs": [{"name": "A", "value": SECRET}]}
    loader = build.loader("registry.example.com/built:v1", build=recipe)
    cluster.create(build.module("built", moduleLoader=loader))
    eventually(lambda: cluster.condition("Degraded")["reason"] == "LoadFailed")
    eventually(lambda: "HTTPS_PROXY" in json.dumps(cluster.pods()))

    path = tmp_path / "bundle.tar.gz"
    admin("support-bundle", path)
    files = contents(path)
    assert [name for name, text in files.items() if SECRET in text] == []
    for name in ("modules", "pods", "status", "events"):
        assert "Unknown symbol in module" in files[f"kmm-support/{name}.json"]
    assert node.name in files["kmm-support/nodemodulesconfigs.json"]
    assert "HTTPS_PROXY" in files["kmm-support/pods.json"]
    assert path.stat().st_mode & 0o777 == 0o600
    assert "File exists" in admin("support-bundle", path, code=1).stderr


def test_no_other_programs_last_words_are_in_the_bundle(cluster, admin, tmp_path):
    node = cluster.add_node()
    said = {name: f"Failed: the {name} saw {SECRET}" for name in ("plugin", "check", "builder")}
    cluster.faults.fail_health_check(said["check"], "*/checked:v2")
    cluster.faults.missing_image("*/built:v1")

    def fail(pod, container):
        if container.image.endswith("/plugin:v2"):
            return Exit(1, said["plugin"])
        return Exit(1, said["builder"]) if labels.POD_TYPE in pod.metadata.labels else None

    cluster.fleet.hooks.append(fail)
    recipe = {"kind": "ConfigMap", "metadata": {"name": "d"}, "data": {"dockerfile": "FROM a"}}
    cluster.create(recipe)
    policy = {"strategy": "Rolling", "minReadySeconds": 0}
    check = {"healthCheck": {"container": {"image": "example.com/check:v1"}}}
    for module in (
        build.module(
            "checked",
            moduleLoader=build.loader("example.com/checked:v1"),
            upgradePolicy=policy | check,
        ),
        build.module("served", devicePlugin=build.device_plugin("example.com/plugin:v2")),
        build.module(
            "built",
            moduleLoader=build.loader(
                "example.com/built:v1", build={"dockerfileConfigMap": {"name": "d"}}
            ),
        ),
    ):
        cluster.create(module)
    cluster.wait_ready("checked")
    cluster.edit(
        "checked", moduleLoader={"container": {"containerImage": "example.com/checked:v2"}}
    )
    for kind, words in (
        ("Module", said.values()),
        ("ControllerRevision", [said["check"]]),
        ("Event", [said["check"], said["plugin"]]),
    ):
        eventually(lambda k=kind, w=words: all(each in json.dumps(cluster.list(k)) for each in w))
    # The conditions trail status.rollout, and they are all that status.json has of it.
    eventually(lambda: said["check"] in cluster.condition("Degraded", "checked")["message"])

    admin("support-bundle", tmp_path / "bundle.tgz")
    files = contents(tmp_path / "bundle.tgz")
    # The sandbox's manager is no Pod, so the bundle lacks its log.
    log = cluster.manager.log.read_text()
    assert SECRET in log
    files["manager.log"] = Redactor([]).manager_log(log)
    assert [name for name, text in files.items() if SECRET in text or " saw " in text] == []
    needed = ["PluginFailed", "ImageFailed", "its health check failed", node.name, "checked:v2"]
    for name in ("kmm-support/modules.json", "kmm-support/status.json"):
        assert [each for each in needed[:-1] if each not in files[name]] == []
    assert [each for each in needed if each not in files["manager.log"]] == []


@pytest.fixture
def kubelet_port(idle_cluster, tmp_path):
    """Simulated nodes serve no logs. This server answers the API server's requests for them."""

    class Logs(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                f"{self.path.partition('?')[0]}: cannot log in with {SECRET}\n".encode()
            )

    pem = tmp_path / "kubelet.pem"
    pem.write_bytes(b"".join(idle_cluster.plane.authority.issue("kubelet", ())))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with HTTPServer(("127.0.0.1", 0), Logs) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_logs_are_redacted_or_left_out(idle_cluster, admin, tmp_path, kubelet_port):
    cluster = idle_cluster
    status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}},
    }
    cluster.create({"kind": "Node", "metadata": {"name": "logging"}, "status": status})
    variables = {
        "manager": {"name": "RELATED_IMAGE_SIGN", "value": "signer:1"},
        "plugin": {"name": "LOGIN", "value": SECRET},
        "worker": {"name": "A", "value": ""},
        "reader": {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "a"}}},
    }
    for name, variable in variables.items():
        pod = build.pod(name, nodeName="logging")
        marks = {"control-plane": "controller"} if name == "manager" else {labels.MODULE_NAME: "a"}
        pod["metadata"]["labels"] = marks | (
            {labels.WORKER_ACTION: "Load"} if name == "worker" else {}
        )
        pod["spec"]["containers"][0]["env"] = [variable]
        cluster.create(pod)
        restarted = {"containerStatuses": [{"name": "app", "restartCount": int(name == "manager")}]}
        cluster.patch("Pod", name, {"status": restarted}, status=True)

    def logs(name, *flags):
        admin("support-bundle", tmp_path / name, *flags)
        prefix = f"kmm-support/logs/{cluster.namespace}/"
        files = contents(tmp_path / name).items()
        return {path.removeprefix(prefix): text for path, text in files if path.startswith(prefix)}

    usual = logs("usual.tgz")
    assert usual.keys() == {"manager/app.log", "manager/app.previous.log", "worker/app.log"}
    assert usual["worker/app.log"].endswith("/worker/app: cannot log in with ***\n")
    everything = logs("all.tgz", "--all-logs")
    assert everything.keys() - usual.keys() == {"plugin/app.log", "reader/app.log"}
    assert everything["plugin/app.log"].endswith("/plugin/app: cannot log in with ***\n")
