"""A real registry on loopback, and buildah in the place of the kubelet and kaniko."""

import base64
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import urllib3

from kmm import labels
from kmm.sandbox.nodes.podrun import RUNNING, Exit
from tests.e2e import images
from tests.e2e.vm import run
from tests.harness.waiting import eventually
from tests.images.support import degraded_by

PATIENCE = 1500
SIGNER = "KMM test signer"
MANIFEST = {"Accept": "application/vnd.oci.image.manifest.v1+json"}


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
    """Plays the kubelet and kaniko for check, build and sign Pods, from the Pod's spec alone."""

    def __init__(self, cluster, registry, scratch):
        self.kinds = []
        self.node_roots = {}
        """The folder that holds a node's files, by its name. Other nodes' host paths are empty."""
        self._cluster, self._registry, self._scratch = cluster, registry, scratch
        self._pool, self._runs = ThreadPoolExecutor(1), {}

    def __call__(self, pod, container):
        if container.name != "kaniko":
            return None
        if pod.metadata.uid not in self._runs:
            self.kinds.append(pod.metadata.labels.get(labels.POD_TYPE, "check"))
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
        if node_root := self.node_roots.get(pod["spec"]["nodeName"]):
            host = {v["name"]: v["hostPath"] for v in pod["spec"]["volumes"] if "hostPath" in v}
            for mount in (each for each in container["volumeMounts"] if each["name"] in host):
                source = node_root / host[mount["name"]]["path"].lstrip("/")
                mounts[mount["mountPath"]] = source.resolve(strict=True)
        return self._run(container, mounts, f"localhost/kmm-{root.name}")

    def _run(self, container, mounts, local):
        flags = [f"--volume={folder}:{path}:ro" for path, folder in mounts.items()]
        destination, pushing = None, []
        args = iter(arg.replace("$$", "$") for arg in container["args"])
        for arg in args:
            if arg == "--destination":
                destination = next(args)
            elif arg == "--build-arg":
                flags += [arg, next(args)]
            elif arg == "--digest-file":
                next(args)
            elif arg != "--no-push":
                {"--insecure-pull": flags, "--insecure": pushing}[arg].append("--tls-verify=false")
        build = ["build", "--isolation=chroot", "--pull=always", *flags, "-t", local]
        push = [["push", *pushing, local, f"docker://{destination}"]] if destination else []
        digest = ["images", "--format={{.Digest}}", local]
        for command in ([*build, mounts["/workspace"]], *push, digest):
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            result = subprocess.run(["buildah", *command], check=False, **output)
            if result.returncode:
                return Exit(result.returncode, result.stdout[-2048:])
        run("buildah", "rmi", local)
        if destination is None:
            return Exit(0, result.stdout)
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


def add_secret(cluster, name, files):
    data = {key: base64.b64encode(Path(path).read_bytes()).decode() for key, path in files.items()}
    cluster.create({"kind": "Secret", "metadata": {"name": name}, "data": data})


def start(cluster, scratch):
    """Start the manager with a real registry and builder, and add the Secret `signing`."""
    registry = Registry(cluster.plane.workspace)
    builder = Builder(cluster, registry, scratch)
    cluster.fleet.hooks.append(builder)
    cluster.faults.missing_image(f"{registry.host}/*")
    cluster.manager.env["RELATED_IMAGE_SIGN"] = f"{registry.host}/signer:1"
    cluster.manager.start()
    key, cert = scratch / "key.pem", scratch / "cert.der"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={SIGNER}"]
    run("openssl", *request, "-keyout", key, "-outform", "DER", "-out", cert)
    add_secret(cluster, "signing", {"key": key, "cert": cert})
    return registry, builder


def outcome(cluster, name):
    """Wait until the Module is ready or failing, and return "Ready" or the failure."""

    def known():
        ready = cluster.condition("Ready", name)["reason"] == "AllNodesReady"
        return "Ready" if ready else degraded_by(cluster, name)

    return eventually(known, PATIENCE)
