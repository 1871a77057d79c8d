"""Builds every image from a debootstrap base, and serves them from a registry on loopback."""

import json
import os
import shlex
import socket

from kmm.sandbox.binaries import program
from kmm.sandbox.manager import NAMESPACE
from kmm.sandbox.processes import wait_for
from tests.e2e.vm import HERE, debian, run

PROJECT = HERE.parents[1]
TUTORIAL = PROJECT / "examples/tutorial"
PREFIX = "localhost/kmm-e2e-"
BASE = f"{PREFIX}base"
LARGE = [f"{PREFIX}manager:e2e", f"{PREFIX}worker:e2e", f"{PREFIX}driver", f"{PREFIX}builder"]


def base():
    """Return the name of a minimal Debian image that needs no registry."""
    if BASE not in run("buildah", "images", "--format", "{{.Name}}").split():
        container = run("buildah", "from", "scratch")
        run("buildah", "add", container, debian("base"), "/")
        run("buildah", "config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
        run("buildah", "commit", "--rm", container, BASE)
    return BASE


def _make_settings():
    flags = ["--isolation=chroot"]
    if certificates := os.environ.get("PIP_CERT"):
        flags += [f"--volume={certificates}:/run/ca.pem:ro", "--build-arg=PIP_CERT=/run/ca.pem"]
    settings = [f"IMAGE_BASE={base()}", f"IMAGE_PREFIX={PREFIX}", f"IMAGE_FLAGS={' '.join(flags)}"]
    return [*settings, "CONTAINER_TOOL=buildah", "IMAGE_TAG=e2e"]


def build_own(target):
    """Build one of the project's images with `make image`, and return its local name."""
    run("make", "-C", PROJECT, f"image-{target}", *_make_settings())
    return f"{PREFIX}{target}:e2e"


def install(plane, registry_port, *helm_flags):
    """Run `make install`. The guest knows the registry on loopback by another name."""
    # None of the user's variables, such as HELM_KUBEAPISERVER, may point Helm at another cluster.
    helm = f"env -i HOME={plane.workspace.path} KUBECONFIG={plane.kubeconfig} {program('helm')}"
    run(
        *("make", "-C", PROJECT, "install", *_make_settings()),
        "REGISTRY=registry.example.com",
        f"PUSH_REGISTRY=127.0.0.1:{registry_port}",
        "PUSH_FLAGS=--tls-verify=false",
        "CHART=kmm",
        f"NAMESPACE={NAMESPACE}",
        f"HELM={helm}",
        f"HELM_FLAGS={shlex.join(helm_flags)}",
        timeout=1800,
    )


def build_all(kernel, next_kernel):
    """Return the local name of each image, by the name that it has in the registry."""

    def module(version, kernel):
        arguments = {"VERSION": version, "KERNEL_FULL_VERSION": kernel}
        return _build(f"module:{version}-{_tag(kernel)}", TUTORIAL / "module", **arguments)

    def namesake(version, flags):
        arguments = {"VERSION": version, "KERNEL_FULL_VERSION": next_kernel, "FLAGS": flags}
        return _build(f"ifb:{version}", HERE / "namesake", **arguments)

    def variant(name, parent=BASE, **arguments):
        return _build(name, HERE, file=f"{name}.Containerfile", parent=parent, **arguments)

    # `make install` pushes these two. Built now, their layers go onto the guest's disk.
    build_own("manager")
    build_own("worker")
    good, good_for_next = module("2.0", kernel), module("2.0", next_kernel)
    for_other_flavour = module("3.0", kernel.replace("-cloud", ""))
    return {
        "library/debian:13-slim": BASE,
        "library/busybox:1.37-musl": variant("busybox"),
        "pause:1": variant("pause"),
        "builder:1": _build("builder", HERE / "builder"),
        "tiny:prebuilt": _build("tiny", HERE / "dkms", KERNEL_FULL_VERSION=kernel),
        "ifb:1": namesake("1", ""),
        "ifb:2": namesake("2", "-DREMOVABLE -DWARNS"),
        "ifb-plugin:1": _build("plugin", HERE / "device-plugin"),
        "hello-driver:1": _build("driver", TUTORIAL / "driver"),
        f"hello-module:1.0-{_tag(kernel)}": module("1.0", kernel),
        f"hello-module:2.0-{_tag(kernel)}": good,
        f"hello-module:2.0-{_tag(next_kernel)}": good_for_next,
        f"hello-module:3.0-{_tag(kernel)}": variant(
            "mislabelled", for_other_flavour, KERNEL=kernel
        ),
        f"hello-module:4.0-{_tag(kernel)}": variant("no-firmware", good),
    }


class Registry:
    """Serves `images` on loopback. It keeps them and its port when it is stopped."""

    def __init__(self, workspace, images):
        self.port, self._workspace = workspace.reserve_port(), workspace
        self._config = workspace.path / "registry.json"
        storage = {"filesystem": {"rootdirectory": str(workspace.path / "registry")}}
        http = {"addr": f"127.0.0.1:{self.port}"}
        self._config.write_text(json.dumps({"version": 0.1, "storage": storage, "http": http}))
        self.start()
        for name, local in images.items():
            run("buildah", "push", "--tls-verify=false", local, f"docker://{http['addr']}/{name}")

    def start(self):
        self._server = self._workspace.spawn("registry", ["docker-registry", "serve", self._config])
        wait_for("the registry", self.is_listening)

    def stop(self):
        self._server.terminate()
        self._server.wait()

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def serve(workspace, images):
    """Start a registry that holds `images`, and return its port."""
    return Registry(workspace, images).port


def _build(name, context, file="Containerfile", parent=BASE, **arguments):
    flags = [f"--build-arg={key}={value}" for key, value in {"BASE": parent, **arguments}.items()]
    flags += ["--layers", "--isolation=chroot", f"--file={context / file}"]
    run("buildah", "build", *flags, f"--tag={PREFIX}{name}", context)
    return PREFIX + name


def _tag(kernel):
    return kernel.replace("+", "_")
