"""The Pod that checks a Module's image for a kernel that is not running yet."""

from kmm import labels
from kmm.api.core import Json, Reference
from kmm.api.nmc import Entry
from kmm.manifests.pod_parts import app_labels
from kmm.manifests.settings import Settings
from kmm.manifests.worker_pod import (
    CONFIG_MOUNT,
    CONFIG_PATH,
    config_volume,
    entry_annotations,
    extractor,
    host_path,
    least_rights,
    pull_secrets,
    worker_container,
)
from kmm.rules import taints


def kernel_check_pod(
    entry: Entry,
    name: str,
    secret: Reference | None,
    settings: Settings,
    *,
    node: str = "",
    node_selector: dict[str, str] | None = None,
) -> Json:
    """Return the Pod, without an owner. It learns more on a node that has that kernel installed."""
    rights = least_rights("DAC_OVERRIDE", settings)
    worker = worker_container(["kmod", "check-kernel", CONFIG_PATH], entry, rights, settings)
    mounts = [
        CONFIG_MOUNT,
        {"name": "lib-modules", "mountPath": "/lib/modules", "readOnly": True},
        {"name": "lib-modules", "mountPath": "/host/lib/modules", "readOnly": True},
        {"name": "usr", "mountPath": "/host/usr", "readOnly": True},
        {"name": "tmp", "mountPath": "/tmp"},
    ]
    marks = {labels.MODULE_NAME: entry.name, labels.WORKER_ACTION: "CheckKernel"}
    return {
        "metadata": {
            "name": name,
            "namespace": entry.namespace,
            "labels": marks | app_labels("worker"),
            "annotations": entry_annotations(entry),
        },
        "spec": {
            **({"nodeName": node} if node else {"nodeSelector": node_selector or {}}),
            "restartPolicy": "Never",
            "serviceAccountName": entry.service_account_name,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "imagePullSecrets": pull_secrets(entry.image_repo_secret, secret),
            "tolerations": (*entry.tolerations, *taints.PRESSURE, taints.UPGRADING),
            "initContainers": [extractor("Check", entry, entry.config.kernel_version)],
            "containers": [{**worker, "volumeMounts": mounts}],
            "volumes": [
                config_volume(),
                host_path("lib-modules", "/lib/modules", "Directory"),
                host_path("usr", "/usr", "Directory"),
                {"name": "tmp", "emptyDir": {}},
            ],
        },
    }
