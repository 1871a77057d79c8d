"""Looks for, builds and signs the images of a ModuleImagesConfig, and keeps its status.

It must run with a single worker, which is what keeps two configs from making one image twice.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from controllers.helpers.watches import COALESCE_SECONDS
from controllers.images import takeover
from controllers.images.build_inputs import InputReader, Inputs
from controllers.images.logs import LogRedactor
from controllers.images.plan import (
    ConfigSnapshot,
    Image,
    failures_to_report,
    plan_bookkeeping,
    plan_discards,
    plan_new_pods,
)
from controllers.images.pods import config_of, current_jobs, origin_of, stage_of
from controllers.images.requesters import Requester, Requesters
from controllers.runtime.controller import Watch, each
from controllers.runtime.writer import Writer
from informers.client import Client
from informers.resource import Key
from informers.store import Store
from kmm.api.core import Node, Pod
from kmm.api.images import BuiltFor, ImageState, ModuleImagesConfig
from kmm.api.preflight import PREFLIGHTS
from kmm.manifests.image_pods import Attempt, ImageRequest
from kmm.manifests.settings import Settings
from kmm.rules import pods
from kmm.rules.images import image_configs, unsigned_tags
from kmm.rules.images.jobs import Job
from kmm.rules.images.node_headers import BuildNodes, build_nodes
from kmm.rules.images.pipeline import BEING_MADE, ImageSnapshot, is_settled, next_step
from kmm.rules.images.pulls import is_absent

POLL_SECONDS = 2.0
"""No watch reports a change of the Dockerfile or a Secret, nor the end of a back-off."""
_NEW_PODS = "new Pods"


class ImageStores(NamedTuple):
    configs: Store[ModuleImagesConfig]
    pods: Store[Pod]
    """The Pods that have a Module's name as a label."""
    go_pullers: Store[Pod]
    """The Go operator's pull Pods, which lack that label."""
    nodes: Store[Node]


class ImageReconciler:
    def __init__(
        self,
        stores: ImageStores,
        requesters: Requesters,
        client: Client,
        writer: Writer,
        settings: Settings,
    ) -> None:
        self._stores = stores
        self._requesters = requesters
        self._client = client
        self._writer = writer
        self._settings = settings
        self._logs = LogRedactor()
        self._pods_of = [store.index(config_of) for store in (stores.pods, stores.go_pullers)]
        self._workers_missing = stores.pods.index(_image_not_found)
        self._configs_pushing = stores.configs.index(_pushed_images)

    def watches(self) -> Iterable[Watch[Any, Key]]:
        stores, missing = self._stores, each(_module_missing_an_image)
        return [
            Watch(stores.configs, each(self._configs_sharing_images)),
            Watch(stores.pods, missing, delay=COALESCE_SECONDS, predicate=missing),
            Watch(stores.pods, each(config_of), predicate=each(config_of)),
            Watch(stores.go_pullers, each(config_of)),
            *self._requesters.watches(),
        ]

    def _configs_sharing_images(self, config: ModuleImagesConfig) -> list[Key]:
        others = (other for name in _pushed_images(config) for other in self._configs_pushing[name])
        return [each.metadata.key for each in (config, *others)]

    def reconcile(self, key: Key) -> float | None:
        config, now = self._stores.configs.get(key), datetime.now(UTC)
        requester = self._requesters.of(config) if config else None
        if self._stores.configs.unreadable(key) or (config and requester is None):
            return None
        if config is None or requester is None or config.metadata.deleting or requester.leaving:
            return self._discard_all(key, now)
        snapshot = self._observe(config, requester, now)
        # The status quotes a Pod that cannot be created, so it is planned second.
        new_pods = self._writer.apply((key, _NEW_PODS), plan_new_pods(snapshot))
        bookkeeping = plan_bookkeeping(snapshot, new_pods, self._settings.gc_delay)
        outcome = self._writer.apply(key, bookkeeping)
        self._requesters.report(key, failures_to_report(snapshot, new_pods) + outcome.failures)
        outcome.errors += new_pods.errors
        busy = self._jobs(key) or any(image.is_to_be_made for image in snapshot.images)
        return outcome.requeue(POLL_SECONDS if busy else None, new_pods.retry_after)

    def _discard_all(self, key: Key, now: datetime) -> float | None:
        self._writer.apply((key, _NEW_PODS), [])
        outcome = self._writer.apply(key, plan_discards(key, self._jobs(key), now, gc_delay=0))
        self._requesters.report(key, outcome.failures)
        return outcome.requeue(POLL_SECONDS if self._jobs(key) else None)

    def _observe(
        self, config: ModuleImagesConfig, requester: Requester, now: datetime
    ) -> ConfigSnapshot:
        meta, jobs, states = config.metadata, self._jobs(config.metadata.key), _states(config)
        reader = InputReader(self._client, meta.namespace)
        for_preflight = meta.controller is not None and meta.controller.kind == PREFLIGHTS.kind
        images = []
        for name, spec in image_configs.by_name(config.spec, states.values()).items():
            request = ImageRequest(
                meta.namespace,
                requester.module,
                requester.node_selector,
                config.spec,
                spec,
                self._settings,
                for_preflight,
            )
            known = states.get(name) or unsigned_tags.first_state(config, spec)
            state = takeover.read_state(spec, known)
            to_make = bool(request.stages) and not is_settled(spec, state)
            inputs = reader.read(request) if to_make else Inputs()
            current = current_jobs(jobs, config, request, state, inputs)
            others = list(self._other_makers(config, name)) if to_make else []
            nodes = self._build_nodes(request) if to_make else BuildNodes()
            snapshot = ImageSnapshot(
                spec,
                replace(state, retries=1) if to_make and current.failure_was_edited else state,
                {stage: self._logs.guard(job, inputs) for stage, job in current.by_stage.items()},
                now,
                push=config.spec.push_built_image,
                missing_inputs=inputs.missing,
                no_build_node=nodes.obstacle,
                worker_cannot_pull=self._workers_missing.count((meta.key, name)) > 0,
                being_made_elsewhere=any(self._is_making(other, name, now) for other in others),
                built_elsewhere_for=_built_for(others, name),
            )
            step = next_step(snapshot)
            if step.starts_builder:
                attempt = Attempt(nodes.for_attempt(step.state.retries or 0), reader.login(request))
                request = dataclasses.replace(request, attempt=attempt)
            images.append(Image(request, inputs, snapshot, step))
        secret = reader.proxy_secret() if any(image.proxy_logins for image in images) else None
        return ConfigSnapshot(config, requester, images, jobs, now, secret)

    def _build_nodes(self, request: ImageRequest) -> BuildNodes:
        image, selector = request.image, request.node_selector
        if not (image.build and image.build.node_headers) or selector is None:
            return BuildNodes()
        return build_nodes(image, selector, request.config.tolerations, self._stores.nodes.all())

    def _jobs(self, config: Key) -> list[Job]:
        found = (pod for index in self._pods_of for pod in index[config])
        return [Job(stage_of(p), p, self._node_is_down(p)) for p in found]

    def _node_is_down(self, pod: Pod) -> bool:
        node = self._stores.nodes.get(Key("", pod.spec.node_name))
        return bool(pod.spec.node_name) and (node is None or node.up_since is None)

    def _other_makers(self, config: ModuleImagesConfig, image: str) -> Iterator[ModuleImagesConfig]:
        for other in self._configs_pushing[config.metadata.namespace, image]:
            requester = self._requesters.of(other)
            leaving = other.metadata.deleting or (requester and requester.leaving)
            if other.metadata.uid != config.metadata.uid and not leaving:
                yield other

    def _is_making(self, config: ModuleImagesConfig, image: str, now: datetime) -> bool:
        """A config whose attempt is failing, or cannot begin, holds up no other."""
        states = (state for state in config.status.images_states if state.image == image)
        if any(state.status in BEING_MADE and not state.message for state in states):
            return True
        for job in self._jobs(config.metadata.key):
            origin, going_well = origin_of(job.pod), not (job.ended or job.failure(now))
            if job.stage.makes_image and going_well and origin and origin.image == image:
                return True
        return False


def _states(config: ModuleImagesConfig) -> dict[str, ImageState]:
    """Return each image's state. A new rebuild trigger forgets whether the images exist."""
    states = (*config.status.earlier_images, *config.status.images_states)
    trigger = config.spec.image_rebuild_trigger_generation
    if trigger == config.status.image_rebuild_trigger_generation:
        return {state.image: state for state in states}
    return {
        s.image: ImageState(s.image, unsigned=s.unsigned, built_for=s.built_for) for s in states
    }


def _built_for(configs: Sequence[ModuleImagesConfig], image: str) -> BuiltFor | None:
    states = (state for config in configs for state in config.status.images_states)
    made = (s.built_for for s in states if s.image == image and s.status == "Exists")
    return next(filter(None, made), None)


def _image_not_found(pod: Pod) -> list[tuple[Key, str]]:
    """Return the Module with each image whose pull on a node was answered with "not found"."""
    absent = [c.name for c in pod.containers if c.state.waiting and is_absent(c.state.waiting)]
    if not absent:
        return []
    worker, puller = pods.as_worker(pod), pods.as_puller(pod)
    images = puller.request.images if puller else {}
    if worker:
        images = {"image-extractor": worker.entry.config.container_image}
    module = pods.module_of(pod.metadata)
    return [(module, image) for name in absent if (image := images.get(name))]


def _module_missing_an_image(pod: Pod) -> list[Key]:
    return [module for module, _ in _image_not_found(pod)]


def _pushed_images(config: ModuleImagesConfig) -> list[tuple[str, str]]:
    made = (each.image for each in config.spec.images if each.build or each.sign)
    return [(config.metadata.namespace, image) for image in made if config.spec.push_built_image]
