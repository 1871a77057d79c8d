"""Which controllers run, and what they share."""

from functools import partial
from typing import Any

from prometheus_client import REGISTRY

from controllers.device_plugin import DevicePluginReconciler
from controllers.dra import DRAReconciler
from controllers.helpers.cluster import Cluster
from controllers.helpers.metrics import ModuleMetrics
from controllers.helpers.settings import Settings
from controllers.helpers.survey import Survey
from controllers.helpers.wake import COALESCE_SECONDS
from controllers.images import ImageReconciler
from controllers.module import ModuleReconciler
from controllers.module_images import ModuleImagesReconciler
from controllers.namespace import NamespaceReconciler
from controllers.node import NodeReconciler
from controllers.pod_node_label import PodNodeLabelReconciler
from controllers.preflight import PreflightReconciler
from controllers.rollout import STEP_SECONDS, RolloutReconciler
from controllers.runtime.controller import Controller
from controllers.runtime.events import Recorder
from informers.cache import Cache
from informers.client import Client
from kmm.api.core import NAMESPACES
from kmm.api.preflight import PREFLIGHTS

_IMAGES_DELAY = 0.3  # Short, since a node with a new kernel may be waiting for a build.


def controllers(
    cache: Cache, client: Client, recorder: Recorder, settings: Settings
) -> list[Controller[Any]]:
    cluster = Cluster(cache, settings)
    survey = Survey(cluster)
    preflights = cache.watch(PREFLIGHTS)
    REGISTRY.register(ModuleMetrics(cluster, survey, preflights))

    # These follow the nodes' verdicts, each after its own delay.
    following = {
        Controller("module", ModuleReconciler(cluster, survey, client, recorder)): COALESCE_SECONDS,
        Controller("dra", DRAReconciler(cluster, survey, client)): COALESCE_SECONDS,
        Controller(
            "device-plugin", DevicePluginReconciler(cluster, survey, client)
        ): COALESCE_SECONDS,
        Controller("module-images", ModuleImagesReconciler(cluster, survey, client)): _IMAGES_DELAY,
        Controller("rollout", RolloutReconciler(cluster, survey, client, recorder)): 3
        * STEP_SECONDS,
    }
    for controller, delay in following.items():
        survey.listeners.append(partial(controller.queue.add_after, seconds=delay))
    return [
        *following,
        Controller("node", NodeReconciler(cluster, survey, client, recorder, settings), workers=6),
        Controller("pod-node-label", PodNodeLabelReconciler(cluster, client), workers=2),
        Controller("images", ImageReconciler(cache, cluster, client, settings)),
        Controller("preflight", PreflightReconciler(cluster, preflights, client)),
        Controller("namespace", NamespaceReconciler(cluster, cache.watch(NAMESPACES), client)),
    ]
