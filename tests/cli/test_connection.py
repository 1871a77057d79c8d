import socket

import pytest
import yaml

from kmm.sandbox.controlplane import ControlPlane
from tests.harness import build

COMMANDS = [("status",), ("explain", "gpu", "node-1"), ("rollout", "history", "gpu")]


def one_line(result):
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line


def save(kmm, tmp_path, config):
    path = tmp_path / "edited"
    path.write_text(yaml.safe_dump(config))
    kmm.env["KUBECONFIG"] = str(path)


def test_a_missing_or_broken_kubeconfig_is_one_line_without_its_content(kmm, tmp_path):
    assert "no usable credentials" in one_line(kmm("status", code=1))
    (tmp_path / "kubeconfig").write_text("users: [token: hunter2")
    assert "hunter2" not in one_line(kmm("status", code=1))


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_an_unreachable_cluster_is_one_line(kmm, tmp_path, listening):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen(32)
        address = f"127.0.0.1:{server.getsockname()[1]}"
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"https://{address}"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        }
        save(kmm, tmp_path, config)
        for command in COMMANDS:
            result = kmm(*command, "--context", "c", "--request-timeout", "100ms", code=1)
            assert one_line(result).startswith(f"Error: cannot reach {address}")


def test_a_cluster_without_kmm_and_a_refusal_are_one_line_each(kmm):
    with ControlPlane() as plane:
        stranger = plane.user_kubeconfig("stranger", [])
        assert "not installed" in kmm("doctor", "--kubeconfig", plane.kubeconfig, code=3).stdout
        for command in COMMANDS:
            missing = kmm(*command, "--kubeconfig", plane.kubeconfig, code=1)
            assert "no modules.kmm.sigs.x-k8s.io; is KMM installed?" in one_line(missing)
            assert "forbidden" in one_line(kmm("--kubeconfig", stranger, *command, code=1))


def test_the_namespace_is_the_flags_or_else_the_contexts(idle_cluster, kmm, tmp_path):
    idle_cluster.create(build.module(dra=build.dra()))
    config = yaml.safe_load(idle_cluster.plane.kubeconfig.read_text())
    context = config["contexts"][0]["context"] | {"namespace": idle_cluster.namespace}
    config["contexts"].append({"name": "tenant", "context": context})
    save(kmm, tmp_path, config)
    assert one_line(kmm("status", "gpu", code=1)) == "Error: no Module gpu in the namespace default"
    assert "no node matches" in kmm("status", "gpu", "--context", "tenant").stdout
    assert "kube-system" in kmm("--context", "tenant", "status", "-n", "kube-system").stderr
