"""Which controllers run, and what they share."""

from functools import partial
from typing import Any

from prometheus_client import REGISTRY

from controllers.cluster_claims import ClusterClaimsReconciler
from controllers.device_plugin import DevicePluginReconciler
from controllers.dra import DRAReconciler
from controllers.helpers.watches import COALESCE_SECONDS, status_delay
from controllers.images.module_images import ModuleImagesReconciler
from controllers.images.reconciler import ImageReconciler, ImageStores
from controllers.images.requesters import ModuleRequesters
from controllers.images.takeover import watch_go_pullers
from controllers.kernel_updates.reconciler import KernelUpdateReconciler
from controllers.kernel_updates.watchers import KernelWatcherReconciler
from controllers.module.reconciler import ModuleReconciler
from controllers.namespace import NamespaceReconciler
from controllers.node.reconciler import NodeReconciler
from controllers.pod_node_label import PodNodeLabelReconciler
from controllers.preflight import PreflightReconciler
from controllers.pull_secret import PullSecretReconciler
from controllers.rollout.reconciler import STEP_SECONDS, RolloutReconciler, step_delay
from controllers.runtime.controller import Controller, Reconciler
from controllers.runtime.events import Recorder
from controllers.runtime.writer import Writer
from controllers.state.caches import Caches
from controllers.state.coming_kernels import ComingKernels
from controllers.state.metrics import ModuleMetrics
from controllers.state.results import NodeResults
from informers.cache import Cache
from informers.client import Client
from informers.resource import Key
from kmm import labels
from kmm.api.core import NAMESPACES
from kmm.api.ocm import CLUSTER_CLAIMS
from kmm.api.preflight import PREFLIGHTS
from kmm.manifests.settings import Settings
from kmm.rules.kernel_updates.watchers import WATCHERS

_SOON = 0.3  # A node may be waiting for a build.


def controllers(
    cache: Cache, client: Client, recorder: Recorder, settings: Settings
) -> list[Controller[Any]]:
    caches = Caches(cache, settings)
    results = NodeResults(caches)
    preflights = cache.watch(PREFLIGHTS)
    REGISTRY.register(ModuleMetrics(caches, results, preflights))
    coming, watchers = ComingKernels(caches), cache.watch(WATCHERS, labels=labels.KERNEL_WATCHER)
    REGISTRY.register(coming)

    def reporting(name: str, reconciler: Reconciler[Key], workers: int = 1) -> Controller[Key]:
        """For a reconciler that writes to the status what it reads in a Module's summary."""
        controller = Controller(name, reconciler, workers, partial(status_delay, caches))
        results.listeners.append(partial(controller.enqueue, after=COALESCE_SECONDS))
        return controller

    writer = partial(Writer, client, recorder)
    shared = (caches, results, client)
    image_stores = ImageStores(caches.mics, caches.pods, watch_go_pullers(cache), caches.nodes)
    images = ImageReconciler(
        image_stores, ModuleRequesters(caches, results), client, writer(), settings
    )
    module_images = Controller(
        "module-images", ModuleImagesReconciler(*shared, writer(), settings, coming)
    )
    results.image_listeners.append(partial(module_images.enqueue, after=_SOON))
    rollout = Controller(
        "rollout",
        RolloutReconciler(*shared, writer()),
        workers=3,
        least_delay=partial(step_delay, caches),
    )
    results.listeners.append(partial(rollout.enqueue, after=STEP_SECONDS))
    kernel_watchers = KernelWatcherReconciler(caches, results, coming, watchers, writer(), settings)
    kernel_updates = KernelUpdateReconciler(caches, coming, watchers, writer(), settings)
    by_mode: Controller[Key]
    if settings.managed:
        claims = ClusterClaimsReconciler(caches.nodes, cache.watch(CLUSTER_CLAIMS), writer())
        by_mode = Controller("cluster-claims", claims)
    else:
        by_mode = Controller(
            "preflight", PreflightReconciler(caches, preflights, writer(), settings)
        )
    return [
        reporting("module", ModuleReconciler(*shared, writer()), workers=2),
        # With one worker, two DRA drivers cannot pick the same host port.
        reporting("dra", DRAReconciler(*shared, writer(), settings.kubelet_root_dir)),
        reporting("device-plugin", DevicePluginReconciler(*shared, writer())),
        Controller("pull-secret", PullSecretReconciler(*shared)),
        module_images,
        rollout,
        Controller("node", NodeReconciler(*shared, writer(), settings), workers=6),
        Controller("pod-node-label", PodNodeLabelReconciler(*shared, writer()), workers=2),
        Controller("images", images),
        Controller("kernel-watchers", kernel_watchers),
        Controller("kernel-updates", kernel_updates, workers=2),
        by_mode,
        Controller("namespace", NamespaceReconciler(caches, cache.watch(NAMESPACES), writer())),
    ]
