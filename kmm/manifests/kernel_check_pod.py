"""The Pod that checks a Module's image for a kernel that is not running yet."""

from kmm.api.core import Json, Reference
from kmm.api.nmc import Entry
from kmm.manifests.settings import Settings
from kmm.manifests.worker_pod import (
    CONFIG_MOUNT,
    CONFIG_PATH,
    config_volume,
    extractor,
    host_path,
    least_rights,
    one_shot_pod,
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
    spec = {
        **({"nodeName": node} if node else {"nodeSelector": node_selector or {}}),
        "tolerations": (*entry.tolerations, *taints.PRESSURE, taints.UPGRADING),
        "initContainers": [extractor("Check", entry, entry.config.kernel_version)],
        "containers": [{**worker, "volumeMounts": mounts}],
        "volumes": [
            config_volume(),
            host_path("lib-modules", "/lib/modules", "Directory"),
            host_path("usr", "/usr", "Directory"),
            {"name": "tmp", "emptyDir": {}},
        ],
    }
    return one_shot_pod("CheckKernel", entry, name, secret, spec)
