"""Reading the model's objects, which are plain dicts, and how a broken rule is reported."""

import re

from kmm import labels

NAMESPACE = "ns"
GPU = (NAMESPACE, "gpu")
READY = labels.ready(*GPU)
DRIVER, RESOURCE = "gpu.example.com", "example.com/gpu"
OTHER_RESOURCE = "other.example.org/nic"
ARCH, INSTANCE_TYPE = "kubernetes.io/arch", "node.kubernetes.io/instance-type"
OVERSIZE_REGEXP = "x{1000}" * 200
"""The API server cannot measure a regexp, so it stores a spec that this makes invalid."""
STARTUP_TAINT = "example.com/starting"
REMOVAL_TAINTS = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")


class Violation(AssertionError):
    def __init__(self, rule, what):
        super().__init__(f"{rule}: {what}")
        self.rule = rule


def require(true, invariant, what):
    if not true:
        raise Violation(f"invariant {invariant}", what)


def release_of(image):
    """Return a kernel module's image without its kernel, such as gpu:v1."""
    return image and image.split("-")[0]


def labels_of(obj):
    return obj["metadata"].get("labels", {})


def owner_of(pod):
    return pod["metadata"]["ownerReferences"][0]


def is_deleting(obj):
    return "deletionTimestamp" in obj["metadata"]


def image_of(pod):
    return pod["spec"]["containers"][0]["image"]


def kernel_module_of(entry):
    """None in the Pod that reboots a node for a Module without a loader."""
    return entry["config"]["modprobe"].get("moduleName")


def taints_of(node):
    return node["spec"].get("taints", ())


def is_tainted(node):
    """Whether it has the upgrade taint."""
    return any(taint["key"] == labels.UPGRADING_TAINT for taint in taints_of(node))


def is_marked_for_removal(node):
    return is_deleting(node) or any(taint["key"] in REMOVAL_TAINTS for taint in taints_of(node))


def is_up(node):
    return condition(node, "Ready")["status"] == "True"


def has_disk_pressure(node):
    return condition(node, "DiskPressure").get("status") == "True"


def group_of(node):
    have = labels_of(node)
    return node["status"]["nodeInfo"]["kernelVersion"], have.get(ARCH), have.get(INSTANCE_TYPE)


def tolerates(tolerations, taint):
    return any(
        each.get("effect", taint["effect"]) == taint["effect"]
        and each.get("key", taint["key"]) == taint["key"]
        and (each.get("operator") == "Exists" or each.get("value") == taint.get("value"))
        for each in tolerations
    )


def condition(obj, kind):
    conditions = obj.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] == kind), {})


def rollout_of(module):
    return (module or {}).get("status", {}).get("rollout", {})


def repair_of(module, name):
    """Return the step of a repair for which the status lists the node."""
    listed = rollout_of(module).get("nodes", ())
    return next((each.get("repair") for each in listed if each["node"] == name), None)


def entries_of(config, part):
    """Return the images in a NodeModulesConfig's spec or status, by Module."""
    listed = (config or {}).get(part, {}).get("modules", ())
    return {each["name"]: each["config"]["containerImage"] for each in listed}


def has_version(spec):
    return "version" in spec.get("moduleLoader", {}).get("container", {})


def strategy_of(spec):
    """None for a Module that names neither a strategy nor a version."""
    return spec["upgradePolicy"].get("strategy", "Manual" if has_version(spec) else None)


def has_rollouts(spec):
    """Otherwise the user moves the nodes."""
    return strategy_of(spec) in ("Rolling", None)


def role_of(spec):
    return "dra" if "dra" in spec else "device-plugin" if "devicePlugin" in spec else None


def release_for(spec, kernel):
    """Return the kernel module that the spec maps a kernel to, if any."""
    for each in spec.get("moduleLoader", {}).get("container", {}).get("kernelMappings", ()):
        if re.search(each["regexp"], kernel) if "regexp" in each else each["literal"] == kernel:
            return release_of(each["containerImage"])
    return None


def revision_of(spec, node):
    """Return the kernel module and the plugin's image that a spec gives a node, or Nones."""
    plugin = spec.get("dra") or spec.get("devicePlugin")
    return release_for(spec, group_of(node)[0]), plugin and plugin["container"]["image"]


def is_selected(spec, node):
    return spec["selector"].items() <= labels_of(node).items()


def is_mapped(spec, node):
    return "moduleLoader" not in spec or release_for(spec, group_of(node)[0]) is not None


def obstacles(spec, node):
    """Return the taints that keep the Module from the node. Our own do not."""
    own = (labels.UPGRADING_TAINT, labels.QUARANTINE_TAINT, spec.get("startupTaint"))
    others = (taint for taint in taints_of(node) if taint["key"] not in own)
    return [taint for taint in others if not tolerates(spec.get("tolerations", ()), taint)]


def should_serve(spec, node):
    """Whether the spec wants the Module on the node, and nothing keeps it away."""
    free = is_up(node) and not is_deleting(node) and not obstacles(spec, node)
    return free and is_selected(spec, node) and is_mapped(spec, node)
