"""The DaemonSet that tells which kernels a Module's nodes have installed.

Its Pods have no credentials. A container reports by ending, since the kubelet then copies its
termination message into the Pod's status. The init container does that once in each boot, and the
main container whenever the list changes, after which the kubelet starts it again.
"""

from kmm import labels
from kmm.api.core import Json
from kmm.manifests.pod_parts import app_labels, verbatim
from kmm.manifests.settings import Settings
from kmm.manifests.worker_pod import host_path, pull_secrets
from kmm.rules import names, taints
from kmm.rules.module.resolved import ResolvedModule

ROLE = "kernel-watcher"
POLL_SECONDS = 10

# It is a shell script because BusyBox takes one MiB where Python would take ten.
#
# A removed kernel leaves its folder behind, with depmod's files, DKMS's modules or its headers.
# Only an installed one has modules.builtin, and it has modules.dep once it is ready to boot. Ubuntu
# packages those apart from the kernel's image, so that must be there too, unless the node names its
# images in a way that is unknown here.
#
# A report is the kernels and a serial number, which tells the later of two containers' reports.
_SCRIPT = """\
mode=$1 host=$2 saved=$3 message=$4 pause=$5
scan() {
  with_modules= with_image=
  for folder in "$host"/lib/modules/[0-9]*; do
    kernel=${folder##*/}
    case $kernel in *[!A-Za-z0-9._+~-]*) continue ;; esac
    [ -e "$folder/modules.builtin" ] && [ -e "$folder/modules.dep" ] || continue
    with_modules="$with_modules$kernel "
    for image in "$folder"/vmlinu[xz]* "$folder"/[Ii]mage "$host"/boot/vmlinu[xz]-"$kernel" \\
        "$host"/boot/[Ii]mage-"$kernel" "$host/boot/kernel-$kernel"; do
      if [ -e "$image" ]; then with_image="$with_image$kernel "; break; fi
    done
  done
  found=${with_image:-$with_modules}
}
report='#0'
if [ -s "$saved" ]; then read -r report < "$saved"; fi
echo "$report" > "$message"
trap 'exit 0' TERM
scan
while [ "$mode" = watch ] && [ "$found" = "${report%#*}" ]; do
  sleep "$pause" & wait
  scan
done
report="$found#$((${report##*#} + 1))"
echo "$report" > "$message"
echo "$report" > "$saved"
echo "installed: $found"
"""


def kernel_watcher(module: ResolvedModule, settings: Settings) -> Json:
    """Return the DaemonSet, without an owner."""
    key, spec = module.key, module.spec
    # With the Module's label, its Pods would pass for a plugin's, and be cached whole.
    selector = {labels.KERNEL_WATCHER: key.name}
    pod = {
        **_placement(module),
        "tolerations": (*spec.pod_tolerations, taints.UPGRADING, taints.QUARANTINED),
        "serviceAccountName": spec.service_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": pull_secrets(spec.image_repo_secret),
        "terminationGracePeriodSeconds": 5,
        "initContainers": [_container("report", settings)],
        "containers": [_container("watch", settings)],
        "volumes": [
            host_path("lib-modules", "/lib/modules", "Directory"),
            host_path("boot", "/boot", "DirectoryOrCreate"),
            {"name": "state", "emptyDir": {}},
        ],
    }
    own_labels = {labels.MODULE_NAME: key.name, labels.ROLE: ROLE}
    return {
        "metadata": {
            "name": watcher_name(key.name),
            "namespace": key.namespace,
            "labels": own_labels | app_labels(ROLE),
        },
        "spec": {
            "selector": {"matchLabels": selector},
            # A Pod may be holding a reboot, so its successor comes before it goes.
            "updateStrategy": {
                "type": "RollingUpdate",
                "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"},
            },
            "template": {
                "metadata": {"labels": selector | app_labels(ROLE), "annotations": {}},
                "spec": pod,
            },
        },
    }


def watcher_name(module: str) -> str:
    return names.unique(f"{module}-kernels", ROLE, module)


def _placement(module: ResolvedModule) -> Json:
    """A node whose removal is held keeps its driver, so it keeps its watcher and its hold too."""
    selected = [
        {"key": key, "operator": "In", "values": [value]}
        for key, value in sorted(module.own_selector.items())
    ]
    if not selected:
        return {}
    has_driver = [{"key": labels.ready(*module.key), "operator": "Exists"}]
    either = {"nodeSelectorTerms": [{"matchExpressions": each} for each in (selected, has_driver)]}
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": either}}
    }


def _container(mode: str, settings: Settings) -> Json:
    arguments = [mode, "/host", "/state/report", "/dev/termination-log", str(POLL_SECONDS)]
    return {
        "name": mode,
        "image": settings.worker_image,
        "command": ["/bin/sh", "-c"],
        "args": [verbatim(_SCRIPT), "sh", *arguments],
        # The container runtime needs more than the script does, while it starts the container.
        "resources": {"requests": {"cpu": "1m", "memory": "4Mi"}, "limits": {"memory": "32Mi"}},
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65532,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
            # SELinux lets no ordinary container list the node's /lib/modules.
            "seLinuxOptions": {"type": settings.se_linux_type},
        },
        "volumeMounts": [
            {"name": "lib-modules", "mountPath": "/host/lib/modules", "readOnly": True},
            {"name": "boot", "mountPath": "/host/boot", "readOnly": True},
            {"name": "state", "mountPath": "/state"},
        ],
    }
