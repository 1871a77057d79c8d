"""The Pods that load and unload a kernel module on one node, or reboot the node."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import msgspec
import msgspec.yaml
from msgspec.structs import replace

from informers.resource import Key
from kmm import labels
from kmm.api.core import Json, Node, Reference
from kmm.api.firmware_folders import firmware_folders
from kmm.api.nmc import Entry
from kmm.manifests.pod_parts import SMALL, app_labels, verbatim
from kmm.manifests.settings import Settings
from kmm.rules import names, taints
from kmm.rules.pods import Action

CONFIG_PATH = "/etc/kmm-worker/config.yaml"
CONFIG_MOUNT: Json = {"name": "config", "mountPath": "/etc/kmm-worker", "readOnly": True}
RECORDS = "/run/kmm"
_FIRMWARE_CLASS = "/sys/module/firmware_class/parameters"
_FIRMWARE_VOLUMES = ("lib-firmware", "spare-firmware")

# Users' paths come as arguments, so they stay text. The image may have only sh, mkdir and cp.
# A kernel's name may end in a plus sign, which the image may spell or leave out.
# What the image lacks is for the worker to report, which may have in-tree modules to bring back.
_EXTRACT = """\
set -e
from="/$1/lib/modules/$2"
if [ -d "$from+" ] && { [ "$2" != "$3" ] || [ ! -d "$from" ]; }; then from="$from+"; fi
copy() { if [ -d "$1" ]; then mkdir -p "/tmp/$2"; cp -R "$1/." "/tmp/$2"; fi; }
copy "$from" "$1/lib/modules/$3"
if [ -n "$4" ]; then copy "/$4" "$4"; fi
if [ -n "$5" ]; then copy "/$5" "$5"; fi
"""
# The node's modprobe.d folders. The first two come with their parents: a Pod cannot start if a
# folder is missing and cannot be made, and their files may be links to elsewhere in there.
_NODE_CONFIG = {
    "etc": ("/etc", "Directory"),
    "usr": ("/usr", "Directory"),
    "run-modprobe-d": ("/run/modprobe.d", "DirectoryOrCreate"),
}
# Whether the kernel is locked down, and which keys it trusts. A container is not shown either.
_NODE_SECURITY = {
    "security": ("/sys/kernel/security", "Directory"),
    "keys": ("/proc/keys", "File"),
}
# Killing modprobe does not stop a module's init, and nobody would learn that it loaded.
_GRACE_SECONDS = 600


def fingerprint(entry: Entry, secret: Reference | None, settings: Settings) -> str:
    host = (settings.run_as_user, settings.se_linux_type, settings.firmware_host_path)
    return names.digest(replace(entry, boot_id=""), secret, settings.worker_image, host)


def worker_name(action: Action, node: str, module: Key, *, taken: bool = False) -> str:
    """The plain name is ambiguous (node a-b and Module c, or a and b-c), so it may be taken."""
    kind = "worker" if action in ("Load", "Unload") else action.lower()
    name = f"kmm-{kind}-{node}-{module.name}"
    return names.unique(name, node, module) if taken or len(name) > names.MAX_NAME else name


def worker_pod(
    action: Action, entry: Entry, node: Node, secret: Reference | None, settings: Settings
) -> dict[str, Any]:
    """Return the Pod, without an owner. The secret is the Module's, which may be newer."""
    entry = replace(entry, boot_id=node.status.node_info.boot_id)
    tolerations = (*entry.tolerations, taints.UPGRADING)
    annotations = {
        **entry_annotations(entry),
        labels.WORKER_HASH: fingerprint(entry, secret, settings),
        labels.WORKER_TOLERATIONS: _yaml(entry.tolerations),
        labels.WORKER_MODULE_VERSION: entry.version,
    }
    if action == "Reboot":
        containers = _reboot(entry, settings)
    else:
        containers = kmod_containers(action, entry, node, settings)
        containers["terminationGracePeriodSeconds"] = _GRACE_SECONDS
    return {
        "metadata": {
            "name": worker_name(action, node.metadata.name, entry.key),
            "namespace": entry.namespace,
            "labels": {
                labels.MODULE_NAME: entry.name,
                labels.WORKER_ACTION: action,
                **app_labels("worker"),
            },
            "annotations": annotations,
            # An unload that nobody recorded would leave a node that passes for loaded.
            "finalizers": [labels.WORKER_FINALIZER] if action == "Unload" else [],
        },
        "spec": {
            "nodeName": node.metadata.name,
            "restartPolicy": "OnFailure",
            "serviceAccountName": entry.service_account_name,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "imagePullSecrets": pull_secrets(entry.image_repo_secret, secret),
            "tolerations": [taints.EVERYTHING] if action in ("Unload", "Reboot") else tolerations,
            **containers,
        },
    }


def one_shot_pod(
    action: str, entry: Entry, name: str, secret: Reference | None, spec: Json
) -> Json:
    """Return a worker that only looks, and runs once whatever it finds. It has no owner yet."""
    marks = {labels.MODULE_NAME: entry.name, labels.WORKER_ACTION: action}
    return {
        "metadata": {
            "name": name,
            "namespace": entry.namespace,
            "labels": marks | app_labels("worker"),
            "annotations": entry_annotations(entry),
        },
        "spec": {
            "restartPolicy": "Never",
            "serviceAccountName": entry.service_account_name,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "imagePullSecrets": pull_secrets(entry.image_repo_secret, secret),
            **spec,
        },
    }


def entry_annotations(entry: Entry) -> dict[str, str]:
    """Return the annotations that become the files in which a worker finds its task."""
    annotations = {
        labels.WORKER_ENTRY: msgspec.json.encode(entry).decode(),
        labels.WORKER_CONFIG: _yaml(entry.config),
    }
    if order := entry.config.modprobe.modules_loading_order:
        lines = (f"softdep {module} pre: {needed}\n" for module, needed in pairwise(order))
        annotations[labels.MODULES_ORDER] = "".join(lines)
    return annotations


def pull_secrets(*secrets: Reference | None) -> list[Reference]:
    return list(dict.fromkeys(each for each in secrets if each and each.name))


@lru_cache(256)
def _yaml(value: object) -> str:
    return msgspec.yaml.encode(value).decode()


def extractor(action: str, entry: Entry, kernel: str) -> Json:
    # An unloader needs what was loaded, not what the tag means today.
    policy = entry.config.image_pull_policy
    if not policy or (action == "Unload" and policy == "Always"):
        policy = "IfNotPresent"
    modprobe = entry.config.modprobe
    arguments = (
        modprobe.root.strip("/"),
        kernel.removesuffix("+"),
        kernel,
        modprobe.firmware_path.strip("/"),
        modprobe.modprobed_dir.strip("/"),
    )
    return {
        "name": "image-extractor",
        "image": entry.config.container_image,
        "imagePullPolicy": policy,
        "command": ["/bin/sh", "-c"],
        "args": [_EXTRACT, "sh", *map(verbatim, arguments)],
        "resources": SMALL,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    }


def _annotation_files(name: str, annotations: dict[str, str]) -> Json:
    items = [
        {"path": path, "fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}}
        for path, annotation in annotations.items()
    ]
    return {"name": name, "downwardAPI": {"items": items}}


def host_path(name: str, path: str, kind: str) -> Json:
    return {"name": name, "hostPath": {"path": path, "type": kind}}


def worker_container(
    arguments: list[str], entry: Entry, security: Json, settings: Settings
) -> Json:
    return {
        "name": "worker",
        "image": settings.worker_image,
        "args": arguments,
        # The kubelet starts it again after a reboot, and it must then do nothing.
        "env": [{"name": "KMM_BOOT_ID", "value": verbatim(entry.boot_id)}],
        "resources": SMALL,
        "securityContext": security,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _reboot(entry: Entry, settings: Settings) -> Json:
    security = {
        "capabilities": {"drop": ["ALL"], "add": ["KILL"]},
        "runAsUser": settings.run_as_user,
        "seLinuxOptions": {"type": settings.se_linux_type},
        # The runtime's default profile forbids a signal to a process outside the container.
        "appArmorProfile": {"type": "Unconfined"},
    }
    return {
        "hostPID": True,
        "containers": [worker_container(["reboot"], entry, security, settings)],
    }


def config_volume() -> Json:
    files = {"config.yaml": labels.WORKER_CONFIG, "entry.json": labels.WORKER_ENTRY}
    return _annotation_files("config", files)


def kmod_containers(
    action: str, entry: Entry, node: Node, settings: Settings, flags: Sequence[str] = ()
) -> Json:
    """Return the containers and volumes of a Pod that runs `kmod load`, `unload` or `check`."""
    modprobe, only_looks = entry.config.modprobe, action == "Check"
    volumes: list[Json] = [
        config_volume(),
        host_path("lib-modules", "/lib/modules", "Directory"),
        host_path("records", RECORDS, "DirectoryOrCreate"),
        {"name": "tmp", "emptyDir": {}},
    ]
    mounts: list[Json] = [
        CONFIG_MOUNT,
        {"name": "lib-modules", "mountPath": "/lib/modules", "readOnly": True},
        {"name": "lib-modules", "mountPath": "/host/lib/modules", "readOnly": True},
        {"name": "records", "mountPath": RECORDS, **({"readOnly": True} if only_looks else {})},
        {"name": "tmp", "mountPath": "/tmp"},
    ]
    checks_signatures = only_looks or (action == "Load" and entry.config.in_tree)
    for name, (path, kind) in (
        _NODE_CONFIG | (_NODE_SECURITY if checks_signatures else {})
    ).items():
        volumes.append(host_path(name, path, kind))
        mounts.append({"name": name, "mountPath": f"/host{path}", "readOnly": True})
    arguments = ["kmod", action.lower(), CONFIG_PATH, *flags]
    # With a modprobedDir the worker fills /etc/modprobe.d itself, the order included.
    if modprobe.modules_loading_order and not modprobe.modprobed_dir:
        volumes.append(_annotation_files("modules-order", {"softdep.conf": labels.MODULES_ORDER}))
        mounts.append({"name": "modules-order", "mountPath": "/etc/modprobe.d", "readOnly": True})
    if modprobe.firmware_path:
        folder = entry.firmware_folder or settings.firmware_host_path
        for name, path in zip(_FIRMWARE_VOLUMES, firmware_folders(folder), strict=False):
            volumes.append(host_path(name, path, "DirectoryOrCreate"))
            mounts.append({"name": name, "mountPath": path})
        arguments += ["--firmware-path", verbatim(folder)]
    if modprobe.firmware_path and not only_looks:
        # containerd makes even a privileged container's /sys read-only. The unloader, which puts
        # firmware_class.path back, gets it outside /sys and so needs no privilege.
        path = _FIRMWARE_CLASS if action == "Load" else "/host/firmware_class"
        volumes.append(host_path("firmware-class", _FIRMWARE_CLASS, "Directory"))
        mounts.append({"name": "firmware-class", "mountPath": path})
    worker = worker_container(arguments, entry, _modprobe_rights(action, entry, settings), settings)
    spec = {
        "containers": [{**worker, "volumeMounts": mounts}],
        "volumes": volumes,
    }
    if action != "Unload" or not entry.unload_from:
        spec["initContainers"] = [extractor(action, entry, node.status.node_info.kernel_version)]
    return spec


def least_rights(capability: str, settings: Settings) -> Json:
    return {
        "capabilities": {"drop": ["ALL"], "add": [capability]},
        "allowPrivilegeEscalation": False,
        "runAsUser": settings.run_as_user,
        "seLinuxOptions": {"type": settings.se_linux_type},
    }


def _modprobe_rights(action: str, entry: Entry, settings: Settings) -> Json:
    modprobe = entry.config.modprobe
    if action == "Check":
        # The copies of the image's files belong to the image's user.
        return least_rights("DAC_OVERRIDE", settings)
    # The commands in a modprobe.d file create device nodes and the like.
    if modprobe.modprobed_dir or (modprobe.firmware_path and action == "Load"):
        return {"privileged": True, "runAsUser": settings.run_as_user}
    return {
        # A loader reads the kernel's log, to quote why a load has failed.
        "capabilities": {"add": ["SYS_MODULE", *(["SYSLOG"] if action == "Load" else [])]},
        "runAsUser": settings.run_as_user,
        "seLinuxOptions": {"type": settings.se_linux_type},
    }
