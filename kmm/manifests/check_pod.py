"""The Pod that runs a Module's health check on a node."""

import msgspec

from informers.resource import Key
from kmm import labels
from kmm.api.core import Json
from kmm.api.module import ModuleSpec
from kmm.api.rollout import HealthCheck
from kmm.manifests.pod_parts import app_labels
from kmm.rules import taints


def check_pod(
    module: Key, spec: ModuleSpec, check: HealthCheck, name: str, node: str, occasion: str = ""
) -> Json:
    """Return the Pod, without an owner. It goes through the scheduler, which allocates devices."""
    container: Json = msgspec.to_builtins(check.container)
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}}
    pod: Json = {
        "restartPolicy": "Never",
        "serviceAccountName": spec.service_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": [each for each in [spec.image_repo_secret] if each and each.name],
        "affinity": {"nodeAffinity": required},
        # An upgrade that has begun is finished, also if somebody cordons the node meanwhile.
        "tolerations": (*spec.pod_tolerations, taints.NO_SCHEDULE),
    }
    if template := check.resource_claim_template_name:
        pod["resourceClaims"] = [{"name": "device", "resourceClaimTemplateName": template}]
        container["resources"] = check.container.resources | {"claims": [{"name": "device"}]}
    container |= {"name": "health-check", "terminationMessagePolicy": "FallbackToLogsOnError"}
    marks = {
        labels.MODULE_NAME: module.name,
        labels.HEALTH_CHECK: occasion,
        **app_labels("health-check"),
    }
    return {
        "metadata": {"name": name, "namespace": module.namespace, "labels": marks},
        "spec": {**pod, "containers": [container]},
    }
