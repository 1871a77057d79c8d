"""The Pod that gets images onto one node ahead of an upgrade, and checks the driver's there."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from informers.resource import Key
from kmm import labels
from kmm.api.core import Json, Node
from kmm.api.nmc import Entry
from kmm.manifests.pod_parts import SMALL, app_labels
from kmm.manifests.settings import Settings
from kmm.manifests.worker_pod import entry_annotations, kmod_containers, pull_secrets, worker_name
from kmm.rules import names, taints
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.pods import WORKER_IMAGE, Image, PullRequest


def pull_pod(
    module: ResolvedModule,
    images: Sequence[Image],
    node: Node,
    settings: Settings,
    check: Entry | None = None,
    leaving: Sequence[Key] = (),
    account: str = "",
) -> Json:
    """Return the Pod, without an owner. Each image has a container that ends at once.

    With `check`, the container "worker" reports why that entry would not load once the Module
    itself and the `leaving` ones are unloaded. `account` replaces the Module's ServiceAccount.
    """
    spec = module.spec
    generation = module.module.metadata.generation if module.module else 0
    checker: Json = {"containers": []}
    annotations: dict[str, str] = {}
    by_container: dict[str, str] = {}
    if check:
        check = replace(check, boot_id=node.status.node_info.boot_id)
        flags = [f"--leaving={key.namespace}.{key.name}" for key in leaving]
        flags += ["--after-reboot"] if module.policy.reload == "Reboot" else []
        checker = kmod_containers("Check", check, node, settings, flags)
        annotations = entry_annotations(check)
        by_container = {"image-extractor": check.config.container_image, "worker": WORKER_IMAGE}
        opened = ("image-puller", check.config.container_image)
        images = [i for i in images if i.image != WORKER_IMAGE and (i.container, i.image) != opened]
    by_container |= {each.container: each.image for each in images}
    request = PullRequest(by_container, generation, settings.worker_image, module.attempt, account)
    annotations[labels.PULLED_IMAGES] = msgspec.json.encode(request).decode()
    secrets = pull_secrets(spec.image_repo_secret, check.image_repo_secret if check else None)
    name = worker_name("Pull", node.metadata.name, module.key)
    return {
        "metadata": {
            "name": names.unique(name, node.metadata.name, account) if account else name,
            "namespace": module.key.namespace,
            "labels": {
                labels.MODULE_NAME: module.key.name,
                labels.WORKER_ACTION: "Pull",
                **app_labels("worker"),
            },
            "annotations": annotations,
        },
        "spec": {
            "nodeName": node.metadata.name,
            "restartPolicy": "Never",
            "serviceAccountName": account or spec.service_account,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "imagePullSecrets": secrets,
            "tolerations": (*spec.pod_tolerations, *taints.PRESSURE, taints.UPGRADING),
            **checker,
            "containers": [*checker["containers"], *(_container(i, settings) for i in images)],
        },
    }


def _container(image: Image, settings: Settings) -> Json:
    return {
        "name": image.container,
        "image": image.image or settings.worker_image,
        **({"imagePullPolicy": image.pull_policy} if image.pull_policy else {}),
        "command": ["/bin/sh", "-c", "exit 0"],
        "resources": SMALL,
    }
