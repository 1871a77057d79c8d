"""The API server is reached through a proxy when kubectl would, and never from its own Pods."""

import base64
import json
import select
import socket
import socketserver
import threading

import pytest
from kubernetes.config import incluster_config

from informers.proxy import from_environment
from informers.transport import ApiError, Transport, credentials

SERVER = "https://api.example.com"


@pytest.mark.parametrize(
    ("server", "env", "chosen"),
    [
        (SERVER, {"https_proxy": "lower"}, "upper"),
        (SERVER, {"HTTPS_PROXY": "", "https_proxy": "lower"}, "lower"),
        (SERVER, {"HTTPS_PROXY": "", "HTTP_PROXY": "plain", "ALL_PROXY": "all"}, None),
        ("http://api.example.com", {"HTTP_PROXY": "plain"}, "plain"),
        ("https://localhost:6443", {}, None),
        ("https://127.0.0.2:6443", {}, None),
        ("https://[::1]:6443", {}, None),
        ("https://10.1.2.3:6443", {"NO_PROXY": "a, 10.0.0.0/8"}, None),
        (SERVER, {"NO_PROXY": "*"}, None),
        (SERVER, {"no_proxy": "example.com"}, None),
        (SERVER, {"NO_PROXY": "*.example.com"}, None),
        (SERVER, {"NO_PROXY": ".api.example.com,ample.com"}, "upper"),
        (SERVER, {"NO_PROXY": "api.example.com:443"}, None),
        (SERVER, {"NO_PROXY": "api.example.com:6443"}, "upper"),
    ],
)
def test_the_variables_mean_what_they_mean_to_kubectl(server, env, chosen):
    assert from_environment(server, {"HTTPS_PROXY": "upper"} | env) == chosen


class Tunnel(socketserver.StreamRequestHandler):
    """An HTTP and SOCKS proxy that notes what it is asked, and leads only to the sandbox."""

    rbufsize = 0

    def handle(self):
        read, write = self.rfile.read, self.wfile.write
        if read(1) == b"\5":
            read(read(1)[0])
            write(b"\5\0")
            read(4)
            self.server.asked.append((read(read(1)[0]).decode(), None))
            read(2)
            write(b"\5\0\0\1" + bytes(6))
        else:
            request, *headers = (line.decode() for line in iter(self.rfile.readline, b"\r\n"))
            login = next((h.split()[-1] for h in headers if "Proxy-Authorization" in h), "")
            self.server.asked.append((request.split()[1], base64.b64decode(login).decode()))
            write(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            other = {upstream: self.request, self.request: upstream}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


@pytest.fixture
def tunnel(api_server):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.asked, server.target, server.daemon_threads = [], api_server.port, True
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def behind_a_proxy(api_server, tmp_path, **fields):
    """Return a kubeconfig whose server has a name that only the proxy knows."""
    config = json.loads(api_server.kubeconfig.read_text())
    hidden = {"server": "https://cluster.invalid:6443", "tls-server-name": "127.0.0.1"}
    config["clusters"][0]["cluster"] |= hidden | fields
    (tmp_path / "config").write_text(json.dumps(config))
    return str(tmp_path / "config")


@pytest.mark.parametrize(
    ("prefix", "asked"),
    [
        ("http://me:p%40ss@", ("cluster.invalid:6443", "me:p@ss")),
        ("socks5://", ("cluster.invalid", None)),
    ],
)
def test_a_proxy_url_is_asked_what_kubectl_asks_it(
    api_server, tunnel, tmp_path, monkeypatch, prefix, asked
):
    monkeypatch.setenv("NO_PROXY", "*")
    path = behind_a_proxy(api_server, tmp_path, **{"proxy-url": prefix + tunnel.address})
    theirs = json.loads(api_server.kubectl("get", "--raw=/version", f"--kubeconfig={path}"))
    assert Transport(credentials(path)).request("GET", "/version").json() == theirs
    assert tunnel.asked == [asked, asked]


def test_a_variable_needs_no_scheme_and_its_password_is_in_no_error(
    api_server, tunnel, tmp_path, monkeypatch
):
    path = behind_a_proxy(api_server, tmp_path)
    monkeypatch.setenv("NO_PROXY", "elsewhere")
    monkeypatch.setenv("HTTPS_PROXY", f"me:hunter2@{tunnel.address}")
    assert Transport(credentials(path)).request("GET", "/version").status == 200
    assert tunnel.asked == [("cluster.invalid:6443", "me:hunter2")]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        closed = f"me:hunter2@127.0.0.1:{deaf.getsockname()[1]}"
        for address in (closed, f"socks5://{closed}", f"ftp://{closed}", "http://me:hunter2"):
            monkeypatch.setenv("HTTPS_PROXY", address)
            with pytest.raises(ApiError, match="the proxy") as failure:
                Transport(credentials(path)).request("GET", "/version")
            assert "hunter2" not in str(failure.value)


def test_a_pod_goes_straight_to_its_own_cluster(api_server, tunnel, tmp_path, monkeypatch):
    api_server.kubectl("create", "serviceaccount", "proxied", "-n", "default")
    (tmp_path / "token").write_text(api_server.token("default", "proxied"))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(api_server.ca_file))
    for name in ("KUBECONFIG", "NO_PROXY", "no_proxy", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTPS_PROXY", f"http://{tunnel.address}")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api_server.port))
    assert Transport(credentials()).request("GET", "/version").status == 200
    assert tunnel.asked == []
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "cluster.invalid")
    assert credentials().proxy is None
