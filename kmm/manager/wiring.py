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
from controllers.rollout import RolloutReconciler
from controllers.runtime.controller import Controller, Reconciler
from controllers.runtime.events import Recorder
from informers.cache import Cache
from informers.client import Client
from informers.resource import Key
from kmm.api.core import NAMESPACES
from kmm.api.preflight import PREFLIGHTS

_SOON = 0.3  # A node may be waiting for a build, or for its upgrade's next phase.


def controllers(
    cache: Cache, client: Client, recorder: Recorder, settings: Settings
) -> list[Controller[Any]]:
    cluster = Cluster(cache, settings)
    survey = Survey(cluster)
    preflights = cache.watch(PREFLIGHTS)
    REGISTRY.register(ModuleMetrics(cluster, survey, preflights))

    def surveying(name: str, reconciler: Reconciler[Key], delay: float) -> Controller[Key]:
        """Also run the reconciler so long after a change on a Module's nodes."""
        controller = Controller(name, reconciler)
        survey.listeners.append(partial(controller.queue.add_after, seconds=delay))
        return controller

    shared = (cluster, survey, client)
    return [
        surveying("module", ModuleReconciler(*shared, recorder), COALESCE_SECONDS),
        surveying("dra", DRAReconciler(*shared), COALESCE_SECONDS),
        surveying("device-plugin", DevicePluginReconciler(*shared), COALESCE_SECONDS),
        surveying("module-images", ModuleImagesReconciler(*shared), _SOON),
        surveying("rollout", RolloutReconciler(*shared, recorder), _SOON),
        Controller("node", NodeReconciler(*shared, recorder, settings), workers=6),
        Controller("pod-node-label", PodNodeLabelReconciler(cluster, client), workers=2),
        Controller("images", ImageReconciler(cache, cluster, client, settings)),
        Controller("preflight", PreflightReconciler(cluster, preflights, client)),
        Controller("namespace", NamespaceReconciler(cluster, cache.watch(NAMESPACES), client)),
    ]
