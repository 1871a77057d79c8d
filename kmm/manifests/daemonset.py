"""A plugin's DaemonSet. The two roles differ by the presets here, and by nothing else."""

from dataclasses import dataclass, field

import msgspec

from informers.resource import Key
from kmm import labels
from kmm.api.core import Json
from kmm.api.module import DRA, ModuleSpec, Plugin, PluginContainer
from kmm.manifests.settings import KUBELET_ROOT_DIR
from kmm.rules import names, taints
from kmm.rules.module.plugins import DEFAULT_HEALTH_PORT

_CDI = "/var/run/cdi"

ROLLING_UPDATE: Json = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 1}}
ON_DELETE: Json = {"type": "OnDelete"}
"""The DaemonSet restarts no Pod. Under Rolling that is the rollout's job."""


@dataclass(frozen=True)
class _Presets:
    host_paths: dict[str, tuple[str, str]]
    env: list[Json] = field(default_factory=list)
    container: Json = field(default_factory=dict)
    pod: Json = field(default_factory=dict)


# The kubelet has this folder built in, whatever its --root-dir.
_DEVICE_PLUGIN_PRESETS = _Presets(
    {"kubelet-device-plugins": ("/var/lib/kubelet/device-plugins", "Directory")}
)


def _dra_presets(health_port: int, kubelet_root_dir: str) -> _Presets:
    # The kubelet dials the path that a driver registers, so it is the same inside the container.
    plugins, registry = f"{kubelet_root_dir}/plugins/", f"{kubelet_root_dir}/plugins_registry/"
    return _Presets(
        host_paths={
            "kubelet-plugins": (plugins, "DirectoryOrCreate"),
            "kubelet-plugins-registry": (registry, "Directory"),
            "cdi": (_CDI, "DirectoryOrCreate"),
        },
        env=[
            {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            {"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
            {"name": "CDI_ROOT", "value": _CDI},
            {"name": "KUBELET_REGISTRAR_DIRECTORY_PATH", "value": registry},
            {"name": "KUBELET_PLUGINS_DIRECTORY_PATH", "value": plugins},
            {"name": "HEALTHCHECK_PORT", "value": str(health_port)},
        ],
        container={
            "livenessProbe": {
                "grpc": {"port": health_port, "service": "liveness"},
                "initialDelaySeconds": 30,
                "periodSeconds": 10,
                "timeoutSeconds": 5,
                "failureThreshold": 3,
            }
        },
        pod={"hostNetwork": True},
    )


def daemon_set(
    module: Key,
    spec: ModuleSpec,
    plugin: Plugin,
    version: str,
    *,
    has_loader: bool,
    health_port: int = DEFAULT_HEALTH_PORT,
    kubelet_root_dir: str = KUBELET_ROOT_DIR,
) -> Json:
    """Return the DaemonSet of a plugin, without an owner. It selects nodes with that version."""
    role: labels.Role = "dra" if isinstance(plugin, DRA) else "device-plugin"
    presets = (
        _dra_presets(health_port, kubelet_root_dir) if role == "dra" else _DEVICE_PLUGIN_PRESETS
    )
    marks = {labels.MODULE_NAME: module.name, labels.ROLE: role}
    node_selector = {labels.plugin_target(*module, role): ""}
    # A tainted node stays ready only for its device users, who need the DRA driver back.
    further = taints.NO_SCHEDULE if has_loader and role == "dra" else taints.QUARANTINED
    tolerations = [*spec.pod_tolerations, taints.UPGRADING, further]
    if has_loader:
        node_selector[labels.ready(*module)] = ""
    schedule = labels.version_schedule_pod(*module)

    container = presets.container | _container(role, plugin.container)
    mounts = [{"name": name, "mountPath": path} for name, (path, _) in presets.host_paths.items()]
    container["env"] = [*presets.env, *plugin.container.env]
    container["volumeMounts"] = _overlay(mounts, plugin.container.volume_mounts, "mountPath")
    volumes = [
        {"name": name, "hostPath": {"path": path, "type": kind}}
        for name, (path, kind) in presets.host_paths.items()
    ]
    pod: Json = {
        "containers": [container],
        "volumes": _overlay(volumes, plugin.volumes, "name"),
        "nodeSelector": node_selector,
        "tolerations": msgspec.to_builtins(tolerations),
        "priorityClassName": "system-node-critical",
        **presets.pod,
    }
    if version:
        marks[schedule] = node_selector[schedule] = version
    else:
        # When a loader with a version is added or removed, this keeps the two DaemonSets apart.
        term = {"matchExpressions": [{"key": schedule, "operator": "DoesNotExist"}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        pod["affinity"] = {"nodeAffinity": required}
    if plugin.init_container:
        pod["initContainers"] = [_container(f"{role}-init", plugin.init_container)]
    if plugin.service_account_name:
        pod["serviceAccountName"] = plugin.service_account_name
    if plugin.automount_service_account_token is not None:
        pod["automountServiceAccountToken"] = plugin.automount_service_account_token
    if spec.image_repo_secret and spec.image_repo_secret.name:
        pod["imagePullSecrets"] = [{"name": spec.image_repo_secret.name}]

    notes = {labels.DRA_DRIVER: plugin.driver_name} if isinstance(plugin, DRA) else {}
    finalizers = [labels.NODE_LABELER_FINALIZER]
    return {
        "metadata": {
            "name": names.unique(f"{module.name}-{role}", module, version),
            "namespace": module.namespace,
            "labels": dict(marks),
        },
        "spec": {
            "selector": {"matchLabels": dict(marks)},
            "updateStrategy": ON_DELETE
            if spec.upgrade_policy.strategy == "Rolling"
            else ROLLING_UPDATE,
            "template": {
                "metadata": {"labels": marks, "annotations": notes, "finalizers": finalizers},
                "spec": pod,
            },
        },
    }


def _overlay(presets: list[Json], own: tuple[Json, ...], key: str) -> list[Json]:
    """A Pod may not have one key twice, so the Module's own entry replaces the preset."""
    taken = [each.get(key) for each in own]
    return [*(each for each in presets if each[key] not in taken), *own]


def _container(name: str, container: PluginContainer) -> Json:
    fields: Json = msgspec.to_builtins(container)
    return {"name": name, "securityContext": {"privileged": True}, **fields}
