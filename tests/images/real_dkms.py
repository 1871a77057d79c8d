"""`make test-dkms`: drivers from Debian's archive, from `kmm init` into a real kernel.

kubectl applies what `kmm init` prints. Buildah runs the manager's build and sign Pods against
Debian's headers, and our worker loads the result in the VM. Its name keeps it from `make test`.
"""

import functools
import hashlib
import shutil
import ssl
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from kmm.sandbox.binaries import program
from tests.e2e import images
from tests.e2e.vm import debian, run
from tests.harness.waiting import eventually
from tests.images.real_builder import PATIENCE, SIGNER, outcome, start
from tests.images.support import degraded_by
from tests.kernel.node import booted_node
from tests.kernel.vm import kernel_release

pytestmark = pytest.mark.timeout(3600)

KMM = (sys.executable, "-c", "from kmm.cli.main import main; main()")


@pytest.fixture(scope="module")
def vm_node():
    with booted_node() as node:
        yield node


def counts(cluster):
    return cluster.get("Module", "driver")["status"]["moduleLoader"]


def download(package, target):
    """Unpack a package of the VM's Debian release, and return its DKMS source folder."""
    target.mkdir()
    container = run("buildah", "from", images.base())
    script = f"cd /tmp; apt-get update -qq; apt-get download {package}; dpkg-deb -x *.deb /target"
    try:
        shell = ("buildah", "run", "--isolation=chroot", f"--volume={target}:/target", container)
        run(*shell, "sh", "-ec", script)
    finally:
        run("buildah", "rm", container)
    (conf,) = target.glob("usr/src/*/dkms.conf")
    return conf.parent


@pytest.fixture
def embedded():
    return lambda source, registry: []


class Intranet(SimpleHTTPRequestHandler):
    """Serves a folder, and mirrors Debian's archive under /mirror."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if not self.path.startswith("/mirror/"):
            return super().do_GET()
        self.server.mirrored.append(self.path)
        archive = "http://deb.debian.org" + self.path.removeprefix("/mirror")
        try:
            with urllib.request.urlopen(archive, timeout=120) as answer:
                content = answer.read()
        except urllib.error.HTTPError as error:
            return self.send_error(error.code)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content)


@pytest.fixture
def by_url(tmp_path):
    """The archive is as a vendor's might be: with CRLF, and a placeholder for the version.

    It and the packages come from a server with a private CA.
    """
    handler = functools.partial(Intranet, directory=tmp_path / "www")
    (tmp_path / "www").mkdir()
    key, certificate = tmp_path / "intranet.key", tmp_path / "intranet.crt"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=ca -addext subjectAltName=IP:127.0.0.1"
    run("openssl", *request.split(), "-keyout", key, "-out", certificate)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    def flags(source, registry):
        lines = (source / "dkms.conf").read_text().splitlines()
        lines = ["PACKAGE_VERSION=@V@" if "PACKAGE_VERSION=" in line else line for line in lines]
        (source / "dkms.conf").write_bytes("\r\n".join(lines).encode())
        archive = tmp_path / "www/source.tar.gz"
        run("tar", "-czf", archive, "-C", source.parent, source.name)
        return [
            f"--source-url=https://127.0.0.1:{server.server_port}/{archive.name}",
            f"--package-mirror=https://127.0.0.1:{server.server_port}/mirror",
            f"--ca-certificate={certificate}",
            "--extra-package=debian=bc",
            f"--source-sha256={hashlib.sha256(archive.read_bytes()).hexdigest()}",
            "--package-version=9.9",
        ]

    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket, server.mirrored = tls.wrap_socket(server.socket, server_side=True), []
        threading.Thread(target=server.serve_forever).start()
        yield flags
        server.shutdown()
    for package in ("/bc_", "/linux-headers-"):
        assert any(package in path for path in server.mirrored)


@pytest.fixture
def in_image():
    def flags(source, registry):
        container, image = run("buildah", "from", "scratch"), f"{registry.host}/source:1"
        run("buildah", "add", container, source, f"/usr/src/{source.name}")
        run("buildah", "commit", "--rm", "--tls-verify=false", container, f"docker://{image}")
        return [f"--source-image={image}"]

    return flags


@pytest.mark.parametrize(
    ("package", "delivery", "modules"),
    [
        # It needs the kernel's own videodev.
        ("v4l2loopback-dkms", "embedded", {"v4l2loopback"}),
        # It builds three modules, in folders of their own, and one needs another.
        ("jool-dkms", "in_image", {"jool", "jool_common"}),
        ("dm-writeboost-dkms", "by_url", {"dm_writeboost"}),
    ],
)
def test_a_driver_is_built_signed_and_loaded(
    idle_cluster, vm_node, tmp_path, request, package, delivery, modules
):
    cluster, source = idle_cluster, download(package, tmp_path / "package")
    registry, _ = start(cluster, tmp_path)
    flags = request.getfixturevalue(delivery)(source, registry)
    apply_init(cluster, registry, source, f"--base-image=debian={registry.host}/base:1", *flags)
    node = cluster.add_node(kernel=kernel_release(), labels={"a": "b"})
    # Until it counts the node, the Module is ready for want of nodes.
    eventually(lambda: counts(cluster)["nodesMatchingSelectorNumber"] == 1)
    assert outcome(cluster, "driver") == "Ready"
    load_and_unload(cluster, node, vm_node, tmp_path, modules)


@pytest.fixture
def root_with_dkms():
    """The files of a Debian node on which DKMS would work."""
    container = run("buildah", "from", images.base())
    packages = f"dkms linux-headers-{kernel_release()}"
    script = f"apt-get update -qq; apt-get install -qy --no-install-recommends {packages}"
    try:
        run("buildah", "run", "--isolation=chroot", container, "sh", "-ec", script)
        yield Path(run("buildah", "mount", container))
    finally:
        run("buildah", "rm", container)


def test_a_driver_is_built_from_a_nodes_own_headers(
    idle_cluster, vm_node, root_with_dkms, tmp_path
):
    """The base image is BusyBox alone, so the build has no means to install a package."""
    cluster, source = idle_cluster, download("v4l2loopback-dkms", tmp_path / "package")
    registry, builder = start(cluster, tmp_path)
    busybox = push_busybox(registry, tmp_path / "busybox")
    # The conf is in a subfolder, and lacks a line that only an installation needs.
    lines = (source / "dkms.conf").read_text().splitlines(keepends=True)
    conf = source / "packaging/dkms.conf"
    conf.parent.mkdir()
    conf.write_text("".join(line for line in lines if "DEST_MODULE_LOCATION" not in line))
    (source / "dkms.conf").unlink()
    flags = ("--node-headers=only", f"--base-image=node={busybox}", f"--conf={conf}")
    apply_init(cluster, registry, source, *flags)

    bare, equipped = (f"{cluster.namespace}-{name}" for name in ("bare", "equipped"))
    builder.node_roots = {bare: debian("base"), equipped: root_with_dkms}
    node = cluster.add_node(bare, kernel_release(), {"a": "b"})
    failure = eventually(lambda: degraded_by(cluster, "driver"), PATIENCE)
    assert f"the node lacks the headers of {kernel_release()}" in failure
    assert "gcc, depmod, dkms, make, xz" in failure
    assert f"on node {bare}" in failure
    cluster.add_node(equipped, kernel_release(), {"a": "b"})
    eventually(lambda: counts(cluster).get("availableNumber") == 2, PATIENCE)
    load_and_unload(cluster, node, vm_node, tmp_path, {"v4l2loopback"})


def push_busybox(registry, root):
    (root / "bin").mkdir(parents=True)
    shutil.copy(debian("kernel") / "usr/bin/busybox", root / "bin")
    run("chroot", root, "/bin/busybox", "--install", "-s", "/bin")
    container, image = run("buildah", "from", "scratch"), f"{registry.host}/busybox:1"
    run("buildah", "add", container, root, "/")
    run("buildah", "commit", "--rm", "--tls-verify=false", container, f"docker://{image}")
    return image


def apply_init(cluster, registry, source, *flags):
    manifests = run(
        *(*KMM, "init", f"--dkms={source}", f"--image={registry.host}/driver", "--selector=a=b"),
        *("--name=driver", "--sign-key=signing", *flags),
    )
    kubectl = [program("kubectl"), f"--kubeconfig={cluster.plane.kubeconfig}"]
    apply = [*kubectl, "apply", "-n", cluster.namespace, "-f-"]
    subprocess.run(apply, input=manifests, text=True, check=True)
    # The test's registry has no TLS, and its clean-up deletes the Module.
    insecure = {"insecure": True}
    container = {"registryTLS": insecure, "build": {"baseImageRegistryTLS": insecure}}
    cluster.edit("driver", moduleLoader={"container": container}, deletionProtection=False)


def load_and_unload(cluster, node, vm_node, tmp_path, modules):
    """Give the VM's worker the image that the simulated node has got."""
    (entry,) = cluster.get("nmc", node.name)["status"]["modules"]
    image, modprobe = entry["config"]["containerImage"], entry["config"]["modprobe"]
    pulled = run("buildah", "from", "--quiet", "--pull-always", "--tls-verify=false", image)
    try:
        # The VM keeps an image in memory, so it gets only the part that the worker copies.
        shutil.copytree(f"{run('buildah', 'mount', pulled)}/opt", tmp_path / "image/opt")
    finally:
        run("buildah", "rm", pulled)
        run("buildah", "rmi", image)
    files = (tmp_path / "image").rglob("*.ko*")
    assert {run("modinfo", "-F", "signer", file) for file in files} == {SIGNER}

    vm_node.add_image(image, tmp_path / "image")
    before = vm_node.loaded()
    assert vm_node.load(image, **modprobe).code == 0
    for module in modules:
        assert "O" in vm_node.sh(f"cat /sys/module/{module}/taint")
    assert vm_node.unload(image, **modprobe).code == 0
    assert vm_node.loaded() == before
