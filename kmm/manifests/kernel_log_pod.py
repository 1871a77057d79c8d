"""The Pod that reads what a node's kernel has logged since a Module's latest load began."""

from msgspec.structs import replace

from kmm.api.core import Json, Node, Reference
from kmm.api.nmc import Entry
from kmm.manifests.settings import Settings
from kmm.manifests.worker_pod import (
    CONFIG_MOUNT,
    CONFIG_PATH,
    RECORDS,
    config_volume,
    host_path,
    least_rights,
    one_shot_pod,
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
    spec = {
        "nodeName": node.metadata.name,
        "tolerations": [taints.EVERYTHING],
        "containers": [{**worker, "volumeMounts": mounts}],
        "volumes": [config_volume(), host_path("records", RECORDS, "DirectoryOrCreate")],
    }
    return one_shot_pod("ReadLog", entry, name, secret, spec)
