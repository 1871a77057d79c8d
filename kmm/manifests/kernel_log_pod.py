"""The Pod that reads what a node's kernel has logged since a Module's latest load began."""

from msgspec.structs import replace

from kmm import labels
from kmm.api.core import Json, Node, Reference
from kmm.api.nmc import Entry
from kmm.manifests.pod_parts import app_labels
from kmm.manifests.settings import Settings
from kmm.manifests.worker_pod import (
    CONFIG_MOUNT,
    CONFIG_PATH,
    RECORDS,
    config_volume,
    entry_annotations,
    host_path,
    least_rights,
    pull_secrets,
    worker_container,
)
from kmm.rules import taints


def kernel_log_pod(
    entry: Entry, node: Node, name: str, secret: Reference | None, settings: Settings
) -> Json:
    """Return the Pod, without an owner. Its container "worker" reports an oops and a warning."""
    entry = replace(entry, boot_id=node.status.node_info.boot_id)
    rights = least_rights("SYSLOG", settings) | {"readOnlyRootFilesystem": True}
    worker = worker_container(["kmod", "read-log", CONFIG_PATH], entry, rights, settings)
    mounts = [CONFIG_MOUNT, {"name": "records", "mountPath": RECORDS, "readOnly": True}]
    marks = {labels.MODULE_NAME: entry.name, labels.WORKER_ACTION: "ReadLog"}
    return {
        "metadata": {
            "name": name,
            "namespace": entry.namespace,
            "labels": marks | app_labels("worker"),
            "annotations": entry_annotations(entry),
        },
        "spec": {
            "nodeName": node.metadata.name,
            "restartPolicy": "Never",
            "serviceAccountName": entry.service_account_name,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "imagePullSecrets": pull_secrets(entry.image_repo_secret, secret),
            "tolerations": [taints.EVERYTHING],
            "containers": [{**worker, "volumeMounts": mounts}],
            "volumes": [config_volume(), host_path("records", RECORDS, "DirectoryOrCreate")],
        },
    }
