"""Every label, annotation, finalizer and taint name that KMM reads or writes. Public.

>>> ready("drivers", "gpu")
'kmm.node.kubernetes.io/drivers.gpu.ready'
"""

from typing import Literal

Role = Literal["dra", "device-plugin"]

_K = "kmm.node.kubernetes.io/"
_B = "beta.kmm.node.kubernetes.io/"

# Labels of the objects that a Module causes.
MODULE_NAME = _K + "module.name"
MODULE_NAMESPACE = _K + "module.namespace"
ROLE = _K + "role"
WORKER_ACTION = _K + "worker-action"
IMAGE_OWNER = _K + "image-owner"
RESOURCE_TYPE = _K + "resource-type"
POD_TYPE = _K + "pod-type"
TARGET_KERNEL = _K + "target-kernel"
MANAGED_CLUSTER_MODULE = _K + "managedclustermodule.name"
MANAGED_CLUSTER = _K + "managedcluster.name"
HEALTH_CHECK = _K + "health-check"
LEASE_OF = _K + "lease-of"
KERNEL_WATCHER = _K + "kernel-watcher"
PREPARES_KERNEL = _K + "prepares-kernel"
HOLD_REBOOT = _K + "hold-reboot"
"""On a node's kernel watcher while kured should not reboot the node."""
CONTAINS_MODULES = "kmm.node.k8s.io/contains-modules"

# Annotations.
WORKER_CONFIG = _K + "worker-config"
WORKER_TOLERATIONS = _K + "worker-tolerations"
WORKER_MODULE_VERSION = _K + "worker-module-version"
WORKER_HASH = _K + "worker-hash"
WORKER_ENTRY = _K + "worker-entry"
MODULES_ORDER = _K + "modules-order"
DRA_DRIVER = _K + "dra-driver"
APPLIED = _K + "applied"
OUTCOME_REPORTED = _K + "outcome-reported"
SKIP_DRAIN = _K + "skip-drain"
ROLLOUT_RETRY = _K + "rollout-retry"
FLEET_REVISION = _K + "fleet-revision"
FLEET_TURN = _K + "fleet-turn"
FLEET_SELECTOR = _K + "fleet-selector"
FLEET_REMOVALS = _K + "fleet-removals"
SPEC_HASH = _K + "spec-hash"
ROLLOUT_ABORT = _K + "rollout-abort"
ACCEPT_DEVICES = _K + "accept-devices"
REPAIR_RETRY = _K + "repair-retry"
APPROVE_REMOVAL = _K + "approve-removal"
LEDGER = _K + "ledger"
PLUGIN_REVISION = _K + "plugin-revision"
HEALTH_PORT = _K + "health-port"
PULLED_IMAGES = _K + "images"
REPLACED_ANNOTATIONS = _K + "replaced-annotations"

# What the second stored format kept on a ControllerRevision, in place of LEDGER.
ROLLOUT_PROGRESS = _K + "rollout-progress"
PROVEN = _K + "proven"

# Annotations with which a node asks the autoscalers not to delete it.
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"

# A spoke's ClusterClaims. OCM passes on only the first 20 by name, and the kernels matter more.
KERNELS_CLAIM = "kernel-versions.kmm.node.kubernetes.io"
ARCHITECTURES_CLAIM = "node-architectures.kmm.node.kubernetes.io"
COMING_KERNELS_CLAIM = "upcoming-kernels.kmm.node.kubernetes.io"

# Finalizers.
MODULE_FINALIZER = _K + "module-finalizer"
NODE_LABELER_FINALIZER = _K + "node-labeler"
WORKER_FINALIZER = _K + "nodemodulesconfig-reconciler"
GC_DELAY_FINALIZER = _K + "gc-delay"
JOB_EVENT_FINALIZER = _K + "job-event-finalizer"
FLEET_FINALIZER = _K + "fleet-finalizer"

UPGRADING_TAINT = _K + "upgrading"
QUARANTINE_TAINT = _K + "quarantined"

# The Node's condition while a Module is unhealthy there.
PROBLEM_CONDITION = "KernelModuleProblem"


def ready(namespace: str, name: str) -> str:
    """On a node: the kernel module is loaded in this boot, and plugins may run."""
    return f"{_K}{namespace}.{name}.ready"


def version_ready(namespace: str, name: str) -> str:
    """On a node, along with ready. Its value is the loaded version."""
    return f"{_K}{namespace}.{name}.version.ready"


def plugin_ready(namespace: str, name: str, role: Role) -> str:
    """On a node: a ready plugin Pod of that role is there."""
    return f"{_K}{namespace}.{name}.{role}-ready"


def plugin_target(namespace: str, name: str, role: Role) -> str:
    """On a node: the plugin of that role should run there, or may not stop yet."""
    return f"{_K}{namespace}.{name}.{role}-target"


def version_module(namespace: str, name: str) -> str:
    """On a node, set by its administrator. Its value is the version that the node should run."""
    return f"{_K}version-module.{namespace}.{name}"


def skip_upgrade(namespace: str, name: str) -> str:
    """On a node, set by its administrator: a rolling upgrade leaves the node alone."""
    return f"{_K}skip-upgrade.{namespace}.{name}"


def version_worker_pod(namespace: str, name: str) -> str:
    """On a node. Its value is the version cleared for loading."""
    return f"{_B}version-worker-pod.{namespace}.{name}"


def version_schedule_pod(namespace: str, name: str) -> str:
    """On a node, a DaemonSet and its Pods. Its value is the version cleared for plugin Pods."""
    return f"{_B}version-schedule-pod.{namespace}.{name}"


def version_device_plugin(namespace: str, name: str) -> str:
    """What older releases of the Go operator called version_schedule_pod."""
    return f"{_B}version-device-plugin.{namespace}.{name}"


def node_assignment(namespace: str, name: str) -> str:
    """An annotation on a node: which revision it should run, and how far its upgrade has come."""
    return f"{_K}assignment.{namespace}.{name}"


def node_revision(namespace: str, name: str) -> str:
    """An annotation of the second stored format, which node_assignment replaces."""
    return f"{_K}revision.{namespace}.{name}"


def node_upgrade(namespace: str, name: str) -> str:
    """An annotation of the second stored format, which node_assignment replaces."""
    return f"{_K}upgrade.{namespace}.{name}"


def node_removal(namespace: str, name: str) -> str:
    """An annotation on a node: maxRemovals, or an approval, has let it lose the driver."""
    return f"{_K}removal.{namespace}.{name}"


def coming_kernels(namespace: str, name: str) -> str:
    """An annotation on a node: the kernels that it may boot next, and whether each has a driver."""
    return f"{_K}coming-kernels.{namespace}.{name}"


def module_configured(namespace: str, name: str) -> str:
    """On a NodeModulesConfig: the Module is in its spec."""
    return f"{_B}{namespace}.{name}.module-configured"


def module_in_use(namespace: str, name: str) -> str:
    """On a NodeModulesConfig: the Module is in its spec or its status."""
    return f"{_B}{namespace}.{name}.module-in-use"
