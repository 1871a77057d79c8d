"""Which controllers run on a hub, and what they share."""

import os
from functools import partial
from typing import Any

from prometheus_client import REGISTRY

from controllers.hub.caches import HubCaches
from controllers.hub.images import ClusterImagesReconciler, FleetRequesters
from controllers.hub.metrics import FleetMetrics
from controllers.hub.reconciler import FleetReconciler, InstallationCheck
from controllers.images.reconciler import ImageReconciler, ImageStores
from controllers.images.takeover import watch_go_pullers
from controllers.runtime.controller import Controller
from controllers.runtime.events import Recorder
from controllers.runtime.writer import Writer
from informers.cache import Cache
from informers.client import Client
from kmm import labels
from kmm.api.core import PODS
from kmm.manager.config import own_namespace
from kmm.manifests.settings import Settings


def controllers(
    cache: Cache, client: Client, recorder: Recorder, settings: Settings
) -> list[Controller[Any]]:
    namespace = own_namespace(os.environ)
    caches = HubCaches(cache, namespace)
    metrics = FleetMetrics(caches.fleets)
    REGISTRY.register(metrics)

    writer = partial(Writer, client, recorder)
    fleets = Controller("hub", FleetReconciler(caches, metrics, writer()), workers=2)
    caches.failures.listeners.append(fleets.enqueue)
    pods = cache.watch(PODS, labels=labels.MODULE_NAME, namespace=namespace)
    go_pullers = watch_go_pullers(cache, namespace)
    stores = ImageStores(caches.shared_configs, pods, go_pullers, caches.nodes)
    images = ImageReconciler(stores, FleetRequesters(caches), client, writer(), settings)
    check = Controller("installation", InstallationCheck(caches))
    check.enqueue("ocm")
    return [
        check,
        fleets,
        Controller("images", images),
        Controller("cluster-images", ClusterImagesReconciler(caches, writer())),
    ]
