"""`make test-build`: the manager's own Pods, run by buildah against a real registry.

Only the nodes are simulated, and buildah stands in for kaniko. Its name keeps it from `make test`.
"""

import base64
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import urllib3

from kmm import labels
from kmm.sandbox.nodes.podrun import RUNNING, Exit
from tests.e2e import images
from tests.e2e.vm import run
from tests.harness.waiting import eventually
from tests.images.support import BUILD, degraded_by, module

pytestmark = pytest.mark.timeout(3600)

PATIENCE = 1500
SIGNER = "KMM test signer"
MANIFEST = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
# Each character that means something to a shell, a Dockerfile, a glob or the kubelet.
AWKWARD = "/opt/a b'c\"d$(id)`id`;/[x]*?\\e"
NOTE = "two words $(HOME) $HOME 'a' \"b\" ; `id` \\n"

COMPILE = """\
FROM {base} AS build
RUN apt-get update -q && apt-get install -qy --no-install-recommends gcc kmod make
ARG KERNEL_FULL_VERSION
RUN apt-get install -qy --no-install-recommends "linux-headers-$KERNEL_FULL_VERSION"
RUN mkdir /src && cp /run/secrets/source/* /src \\
 && make -C "/usr/src/linux-headers-$KERNEL_FULL_VERSION" M=/src HELLO_VERSION=1 modules \\
 && install -D -m 644 -t "/opt/lib/modules/$KERNEL_FULL_VERSION" /src/*.ko

FROM {base}
COPY --from=build /opt/lib/modules /opt/lib/modules
ARG NOTE
ARG AWKWARD
RUN printf %s "$NOTE" > /opt/note && mkdir -p "$AWKWARD" && cp /opt/lib/modules/*/*.ko "$AWKWARD" \\
 && ln -s /run/secrets/key/key /opt/link.ko
"""


class Registry:
    def __init__(self, workspace):
        base = images.base()
        settings = [
            "CONTAINER_TOOL=buildah",
            f"IMAGE_BASE={base}",
            "IMAGE_FLAGS=--isolation=chroot",
        ]
        names = [f"IMAGE_PREFIX={images.PREFIX}", "IMAGE_TAG=build"]
        run("make", "-C", images.PROJECT, "image-signer", *settings, *names)
        held = {"base:1": base, "signer:1": f"{images.PREFIX}signer:build"}
        self.host = f"127.0.0.1:{images.serve(workspace, held)}"

    def get(self, image, path=""):
        repository, tag = image.removeprefix(f"{self.host}/").split(":")
        url = f"http://{self.host}/v2/{repository}/{path or f'manifests/{tag}'}"
        return urllib3.request("GET", url, headers=MANIFEST, timeout=120)

    def has(self, image):
        return self.get(image).status == 200

    def files(self, image, scratch):
        """Yield each file's path and bytes, layer by layer, less the base's."""
        for layer in self.get(image).json()["layers"][1:]:
            (scratch / "layer").write_bytes(self.get(image, f"blobs/{layer['digest']}").data)
            with tarfile.open(scratch / "layer") as tar:
                for member in filter(tarfile.TarInfo.isfile, tar):
                    yield "/" + member.name, tar.extractfile(member).read()


class Builder:
    """Plays the kubelet and kaniko for build and sign Pods, from nothing but the Pod's spec."""

    def __init__(self, cluster, registry, scratch):
        self.kinds = []
        self._cluster, self._registry, self._scratch = cluster, registry, scratch
        self._pool, self._runs = ThreadPoolExecutor(1), {}

    def __call__(self, pod, container):
        if labels.POD_TYPE not in pod.metadata.labels:
            return None
        if pod.metadata.uid not in self._runs:
            self.kinds.append(pod.metadata.labels[labels.POD_TYPE])
            whole = self._cluster.get("Pod", pod.metadata.name)
            self._runs[pod.metadata.uid] = self._pool.submit(self._build, whole)
        started = self._runs[pod.metadata.uid]
        return started.result() if started.done() else RUNNING

    def _build(self, pod):
        root = self._scratch / pod["metadata"]["uid"]
        [container] = pod["spec"]["containers"]
        for volume in pod["spec"]["volumes"]:
            (root / volume["name"]).mkdir(parents=True)
            for name, content in self._contents(pod, volume).items():
                (root / volume["name"] / name).write_bytes(content)
        mounts = {m["mountPath"]: root / m["name"] for m in container["volumeMounts"]}
        flags = [f"--volume={folder}:{path}:ro" for path, folder in mounts.items()]
        pushing, args = [], iter(arg.replace("$$", "$") for arg in container["args"])
        for arg in args:
            if arg == "--destination":
                destination = next(args)
            elif arg == "--build-arg":
                flags += [arg, next(args)]
            else:
                {"--insecure-pull": flags, "--insecure": pushing}[arg].append("--tls-verify=false")
        local = f"localhost/kmm-{root.name}"
        commands = (
            [
                "build",
                "--isolation=chroot",
                "--pull=always",
                *flags,
                "-t",
                local,
                mounts["/workspace"],
            ],
            ["push", *pushing, local, f"docker://{destination}"],
            ["rmi", local],
        )
        for command in commands:
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            result = subprocess.run(["buildah", *command], check=False, **output)
            if result.returncode:
                return Exit(result.returncode, result.stdout[-2048:])
        assert self._registry.has(destination)
        self._cluster.faults.push(destination)
        return Exit()

    def _contents(self, pod, volume):
        if source := volume.get("configMap"):
            data = self._cluster.get("ConfigMap", source["name"])["data"]
            return {item["path"]: data[item["key"]].encode() for item in source["items"]}
        if source := volume.get("secret"):
            data = self._cluster.get("Secret", source["secretName"])["data"]
            items = source.get("items") or [{"key": key, "path": key} for key in data]
            return {item["path"]: base64.b64decode(data[item["key"]]) for item in items}
        notes, items = pod["metadata"]["annotations"], volume.get("downwardAPI", {"items": []})
        return {
            item["path"]: notes[item["fieldRef"]["fieldPath"].split("'")[1]].encode()
            for item in items["items"]
        }


def debian_kernel():
    container = run("buildah", "from", images.base())
    script = "apt-get update -qq && apt-cache depends linux-headers-cloud-amd64"
    try:
        listing = run("buildah", "run", "--isolation=chroot", container, "sh", "-c", script)
    finally:
        run("buildah", "rm", container)
    return listing.split("Depends: linux-headers-")[1].split()[0]


def add_secret(cluster, name, files):
    data = {key: base64.b64encode(Path(path).read_bytes()).decode() for key, path in files.items()}
    cluster.create({"kind": "Secret", "metadata": {"name": name}, "data": data})


def test_a_module_is_compiled_signed_and_pushed(idle_cluster, tmp_path):
    cluster, kernel = idle_cluster, debian_kernel()
    registry = Registry(cluster.plane.workspace)
    builder = Builder(cluster, registry, tmp_path)
    cluster.fleet.hooks.append(builder)
    cluster.faults.missing_image(f"{registry.host}/*")
    cluster.manager.env["RELATED_IMAGE_SIGN"] = f"{registry.host}/signer:1"
    cluster.manager.start()
    node = cluster.add_node(kernel=kernel)

    key, cert = tmp_path / "key.pem", tmp_path / "cert.der"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={SIGNER}"]
    run("openssl", *request, "-keyout", key, "-outform", "DER", "-out", cert)
    add_secret(cluster, "signing", {"key": key, "cert": cert})
    sources = ("Kbuild", "hello.c", "hello_core.c", "hello_core.h")
    add_secret(cluster, "source", {name: images.TUTORIAL / "module" / name for name in sources})
    # As an editor on Windows would save it.
    dockerfile = COMPILE.format(base=f"{registry.host}/base:1").replace("\n", "\r\n")
    recipe = {"metadata": {"name": "recipe"}, "data": {"dockerfile": dockerfile}}
    cluster.create({"kind": "ConfigMap", **recipe})

    insecure, keys = {"insecure": True}, {"name": "signing"}

    def create(name, files, folder="/opt", how=None, **sign):
        sign |= {"keySecret": keys, "certSecret": keys, "filesToSign": files}
        modprobe = {"moduleName": "hello", "dirName": folder}
        image = f"{registry.host}/{name}:1"
        fields = {"sign": sign, "modprobe": modprobe, "registryTLS": insecure, **(how or {})}
        cluster.create(module(name, image, **fields))
        return image

    def outcome(name):
        ready = cluster.condition("Ready", name)["status"] == "True"
        return "Ready" if ready else degraded_by(cluster, name)

    def signers(image):
        found = {}
        for path, content in registry.files(image, tmp_path):
            assert key.read_bytes()[40:90] not in content, path
            if path.endswith(".ko"):
                (tmp_path / "pulled.ko").write_bytes(content)
                found[path] = run("modinfo", "-F", "signer", tmp_path / "pulled.ko")
        return found

    build = {
        **BUILD,
        "buildArgs": [{"name": "NOTE", "value": NOTE}, {"name": "AWKWARD", "value": AWKWARD}],
        "secrets": [{"name": "source"}],
        "baseImageRegistryTLS": insecure,
    }
    # The second entry names a file of the first again.
    files = ["/opt/lib/modules/*/hello*.ko", f"/opt/lib/modules/{kernel}/hello.ko"]
    built = create("built", files, how={"build": build})
    assert eventually(lambda: outcome("built"), PATIENCE) == "Ready"
    assert (builder.kinds, node.loaded[cluster.key("built")]) == (["build", "sign"], built)
    folder = f"/opt/lib/modules/{kernel}"
    assert signers(built) == {
        f"{folder}/hello.ko": SIGNER,
        f"{folder}/hello_core.ko": SIGNER,
        f"{AWKWARD}/hello.ko": "",
        f"{AWKWARD}/hello_core.ko": "",
    }
    final = dict(registry.files(built, tmp_path))
    assert final[f"{folder}/hello.ko"].count(b"~Module signature appended~") == 1
    assert final["/opt/note"].decode() == NOTE

    [tag] = set(registry.get(built, "tags/list").json()["tags"]) - {"1"}
    unsigned = {"unsignedImage": f"{registry.host}/built:{tag}"}
    assert set(signers(unsigned["unsignedImage"]).values()) == {""}
    unsigned["unsignedImageRegistryTLS"] = insecure

    awkward = create("awkward", [f"{AWKWARD}/hello_*.ko"], AWKWARD, **unsigned)
    assert eventually(lambda: outcome("awkward"), PATIENCE) == "Ready"
    assert [path for path, by in signers(awkward).items() if by] == [f"{AWKWARD}/hello_core.ko"]

    for name, entry, complaint in (
        ("typo", "/opt/helo*.ko", "/opt/helo*.ko matches no file"),
        ("link", "/opt/link.ko", "/opt/link.ko is a link that leads out of /opt"),
    ):
        image = create(name, [files[0], entry], **unsigned)
        assert complaint in eventually(lambda name=name: outcome(name), PATIENCE)
        assert not registry.has(image)
        cluster.delete("Module", name)
