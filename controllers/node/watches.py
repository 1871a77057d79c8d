"""Which nodes a change concerns, and how soon.

Each Module has a lane in the queue, so that a small one never waits behind another's thousand
nodes. What gives a node its driver back, after a reboot or in an upgrade, goes before all that.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from controllers.runtime.controller import Watch, each, in_lane
from controllers.state.caches import Caches
from controllers.state.results import NodeResults
from informers.resource import Key, Meta, Object
from kmm import labels
from kmm.api.core import DaemonSet, Node, Pod
from kmm.api.dra import ResourceClaim, ResourceSlice
from kmm.api.images import ModuleImagesConfig
from kmm.api.module import Module
from kmm.api.nmc import NodeModulesConfig
from kmm.api.revision import Revision
from kmm.api.rollout import Rollout
from kmm.rules import names, pods, taints
from kmm.rules.module.ledger import page_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.assignment import assignments
from kmm.rules.node.workers import WORKING
from kmm.rules.rollout import admission
from kmm.rules.rollout.summary import Trait
from kmm.rules.states import State
from workqueue.lanes import BULK, Priority


def _name(obj: Object) -> list[str]:
    return [obj.metadata.name]


def _itself(meta: Meta) -> list[str]:
    return [meta.name]


def _node_of(pod: Pod) -> list[str]:
    return [name] if (name := pods.node_of(pod)) else []


def _module_of(obj: Object) -> Key:
    return pods.module_of(obj.metadata)


def _key(obj: Object) -> Key:
    return obj.metadata.key


@dataclass(frozen=True)
class NodeWatches:
    _caches: Caches
    _results: NodeResults

    def watches(self) -> Iterable[Watch[Any, str]]:
        caches = self._caches
        of_its_module: dict[str, Any] = {
            "priority": in_lane(_module_of),
            "unreadable": lambda meta: self._nodes(pods.module_of(meta)),
        }
        return [
            Watch(caches.nodes, each(_name), priority=self._node_priority, unreadable=_itself),
            Watch(caches.nmcs, each(_name), priority=self._config_priority, unreadable=_itself),
            Watch(caches.claims, each(lambda claim: claim.nodes), priority=self._claim_priority),
            Watch(
                caches.pods, each(_node_of), priority=self._pod_priority, predicate=self._may_matter
            ),
            Watch(caches.census.pods, _after_census),
            Watch(caches.slices, self._after_slice),
            Watch(caches.modules, self._after_edit, priority=in_lane(_key)),
            Watch(caches.revisions, self._after_revision, **of_its_module),
            Watch(caches.daemon_sets, self._after_daemon_set, **of_its_module),
            Watch(caches.mics, self._after_images, priority=in_lane(_key)),
        ]

    def _may_matter(self, old: Pod | None, new: Pod | None) -> bool:
        """Most changes of a Pod only tell that it is starting or stopping, and change no plan."""
        if old and new:
            return pods.outcome_of(old) != pods.outcome_of(new)
        return new is None or not self._is_just_as_planned(new)

    def _is_just_as_planned(self, pod: Pod) -> bool:
        """Whether it is the Pod that the node's last plan has made, and has yet to start."""
        if pod.containers or pod.finished or pod.metadata.deleting:
            return False
        result = self._results.result(_module_of(pod), pods.node_of(pod))
        state = result.reconciled_state if result else None
        if worker := pods.as_worker(pod):
            return state is WORKING[worker.action]
        return state is State.PULLING and pods.as_puller(pod) is not None

    def _node_priority(self, old: Node | None, new: Node | None) -> Priority:
        if old is None or new is None:
            return BULK
        changed = old.metadata.labels.items() ^ new.metadata.labels.items()
        parsed = filter(None, (names.parse_label(*label) for label in changed))
        lane = next((label.module for label in parsed), None) or taints.upgraded_by(new)
        booted = old.status.node_info.boot_id != new.status.node_info.boot_id
        return Priority(lane, booted or self._is_recovering(new.metadata.name, lane))

    def _config_priority(
        self, old: NodeModulesConfig | None, new: NodeModulesConfig | None
    ) -> Priority:
        before, after = ({*n.spec.modules, *n.status.modules} if n else set() for n in (old, new))
        return Priority(next((entry.key for entry in before ^ after), None))

    def _pod_priority(self, old: Pod | None, new: Pod | None) -> Priority:
        pod = new or old
        assert pod is not None
        module = _module_of(pod)
        return Priority(module, self._is_recovering(pods.node_of(pod), module))

    def _claim_priority(self, old: ResourceClaim | None, new: ResourceClaim | None) -> Priority:
        nodes = (self._caches.nodes.get(Key("", name)) for name in (old.nodes if old else ()))
        return Priority(urgent=any(node and taints.upgraded_by(node) for node in nodes))

    def _is_recovering(self, name: str, module: Key | None) -> bool:
        """Whether the node has had the Module's driver, and is on its way to having it again."""
        result = self._results.result(module, name) if module else None
        if result is None or not result.was_healthy:
            return False
        return Trait.ASSIGNED in result.traits and not result.reason.state.settled

    def _nodes(self, key: Key) -> set[str]:
        # A Module that is gone has an empty selector: what it has left may be anywhere.
        selector, nodes = self._caches.resolve(key).own_selector, self._caches.nodes.all()
        selected = (n.metadata.name for n in nodes if names.matches(selector, n.metadata.labels))
        return {*selected, *self._results.nodes(key)}

    def _after_slice(self, old: ResourceSlice | None, new: ResourceSlice | None) -> list[str]:
        """Devices that appear for the first time change no plan. An upgrade polls for its own."""
        spec = next(each.spec for each in (new, old) if each)
        node = self._caches.nodes.get(Key("", spec.node_name))
        changed = not (old and new) or len(old.spec.devices or ()) != len(new.spec.devices or ())
        if node and changed and not taints.upgraded_by(node):
            has_had_more = any(each.best_devices for each in assignments(node).values())
            if has_had_more or self._caches.devices.has_dropped(spec.node_name):
                return [spec.node_name]
        return []

    def _after_edit(self, old: Module | None, new: Module | None) -> set[str]:
        if old and new and _for_all_nodes(old) == _for_all_nodes(new):
            return _with_new_orders(old.status.rollout, new.status.rollout)
        return {node for module in (new or old,) if module for node in self._nodes(_key(module))}

    def _after_revision(self, old: Revision | None, new: Revision | None) -> Iterable[str]:
        if old and new and (old.revision, old.metadata.uid) == (new.revision, new.metadata.uid):
            same = page_of(old).findings == page_of(new).findings
            if same or not self._caches.resolve(_module_of(new)).rolling:
                return ()
        return each(lambda revision: self._nodes(_module_of(revision)))(old, new)

    def _after_daemon_set(self, old: DaemonSet | None, new: DaemonSet | None) -> Iterable[str]:
        if old and new and old.metadata.uid == new.metadata.uid and old.spec == new.spec:
            revisions = {s.metadata.annotations.get(labels.PLUGIN_REVISION) for s in (old, new)}
            if len(revisions) == 1:
                return ()
        return each(lambda daemon_set: self._nodes(_module_of(daemon_set)))(old, new)

    def _after_images(
        self, old: ModuleImagesConfig | None, new: ModuleImagesConfig | None
    ) -> Iterable[str]:
        mics = [mic for mic in (old, new) if mic]
        made_here = any(image.build or image.sign for mic in mics for image in mic.spec.images)
        of_module = self._caches.modules.get(_key(mics[0]))  # Others are a preflight's.
        return self._nodes(_key(mics[0])) if made_here and of_module else ()


def _after_census(old: Pod | None, new: Pod | None) -> list[str]:
    """Only that a user comes or goes matters."""
    return [pod.spec.node_name for pod in (old, new) if pod and not (old and new)]


def _for_all_nodes(module: Module) -> object:
    meta = module.metadata
    progress = ResolvedModule(meta.key, module).progress
    spec = (meta.uid, meta.generation, meta.deleting, meta.finalizers, module.unreadable)
    return spec, progress, module.status.resource_names, meta.annotations.get(labels.ACCEPT_DEVICES)


def _with_new_orders(old: Rollout | None, new: Rollout | None) -> set[str]:
    before, after = (admission.orders(each) if each else set() for each in (old, new))
    # A node that has lost its upgrade stays listed, and is admitted a second time.
    return {node for node, *_ in before ^ after} | (_may_begin(new) - _may_begin(old))


def _may_begin(rollout: Rollout | None) -> set[str]:
    listed = rollout.nodes if rollout else ()
    return {each.node for each in listed if each.phase in ("Pulling", "Draining")}
