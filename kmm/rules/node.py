"""The heart: given a Module and a node, what should be true there, the next step, and why.

The reconciler takes the step, the status shows the reason and `kmm explain` prints it.
"""

from msgspec.structs import replace

from kmm import labels
from kmm.api.nmc import Entry
from kmm.rules import kernel_state, pods, taints
from kmm.rules.choice import Choice, choose
from kmm.rules.intent import Intent, loads_alike, same_driver
from kmm.rules.node_labels import label_changes, serves_here
from kmm.rules.pods import Action, Worker
from kmm.rules.verdict import Reason, Start, State, Stop, Verdict, View, some

_WORKING = {"Load": State.LOADING, "Unload": State.UNLOADING, "Pull": State.PULLING}
_FAILING = {"Load": State.LOAD_FAILED, "Unload": State.UNLOAD_FAILED, "Pull": State.PULL_FAILED}


def decide(intent: Intent, view: View) -> Verdict:
    return _Decision(intent, view).verdict


class _Decision:
    def __init__(self, intent: Intent, view: View) -> None:
        self.intent, self.view, self.node = intent, view, view.node
        self.verdict = Verdict()
        self.worker = next((each for each in view.workers if each.action != "Pull"), None)
        self.puller = next((each for each in view.workers if each.action == "Pull"), None)
        self.plugins = [pod for pod in view.plugins if not pod.finished]
        self.rebooted = kernel_state.rebooted(view)
        self._select()
        self._choose()
        self._weigh_change()
        self._label()
        pulling = self._pull()
        working = self._work()
        self._record()
        reason = self._held_back() or working or pulling or self._plugin() or self._at_rest()
        self.verdict.state, self.verdict.detail = reason

    def _select(self) -> None:
        intent, view, verdict = self.intent, self.view, self.verdict
        have = self.node.metadata.labels
        present = view.wanted is not None or serves_here(intent.key, have)
        # A dependency that is merely down for now does not deselect a node that we are on.
        excused = {each.label for each in view.missing} if present else ()
        self.unmatched = [
            f"{key}={value}"
            for key, value in intent.spec.selector.items()
            if have.get(key) != value and key not in excused
        ]
        verdict.selected = not intent.gone and (present if intent.frozen else not self.unmatched)

        unsure = intent.problems and view.wanted
        tolerations = view.wanted.tolerations if unsure and view.wanted else intent.spec.tolerations
        self.taints = taints.untolerated(self.node, tolerations)
        verdict.eligible = verdict.selected and not self.taints
        upgrade = intent.upgrades.get(self.node.metadata.name)
        verdict.fence = bool(upgrade and upgrade.phase in ("Draining", "Reloading", "Verifying"))
        # Holders need their driver, and an upgrade that has begun is finished.
        self.blocking = self.taints
        if view.holders:
            self.blocking = [taint for taint in self.taints if taints.evicts_plugins(taint)]
        elif upgrade and upgrade.phase in ("Reloading", "Verifying"):
            self.blocking = [taint for taint in self.taints if taint.effect == "NoExecute"]

    def _choose(self) -> None:
        intent, view, verdict = self.intent, self.view, self.verdict
        loaded = kernel_state.loaded_now(view, self.worker)
        welcome = verdict.selected and (not self.taints or view.wanted or view.recorded)
        self.choice = choose(intent, view, loaded) if welcome else Choice()
        verdict.wanted = wanted = self.choice.entry
        if loaded and wanted and same_driver(loaded, wanted):
            if self.worker and kernel_state.may_have_unloaded(self.worker):
                loaded = None
            else:
                when = loaded.last_transition_time
                loaded = replace(wanted, boot_id=loaded.boot_id, last_transition_time=when)
        verdict.loaded = loaded and intent.with_policy(loaded)
        self.has_loader = bool(wanted or loaded) if intent.frozen else intent.snapshot is not None
        self.differs = bool(loaded and wanted and not same_driver(loaded, wanted))
        state = self.choice.reason[0] if self.choice.reason else None
        if state in (State.SKIPPED, State.OPTED_OUT):
            verdict.turn = "skipped"
        elif state is State.WAITING_FOR_TURN and loaded:
            verdict.turn = "pending"
        needed = (intent.image_of(each) for each in (wanted, self.choice.upcoming) if each)
        verdict.images = tuple(filter(None, needed))

    def _weigh_change(self) -> None:
        """Decide whether what is loaded must go, which it does only once its successor can come."""
        verdict, loaded, wanted = self.verdict, self.verdict.loaded, self.verdict.wanted
        self.successor = None
        if loaded is None or loaded.keep_loaded:
            return
        successor = wanted if self.differs else self.choice.upcoming
        if successor:
            image = successor.config.container_image
            puller, worker = self.puller, self.worker
            verdict.pulled = (
                image == loaded.config.container_image
                or bool(
                    puller and puller.succeeded and puller.entry.config.container_image == image
                )
                # The Go operator's unloader is let finish.
                or bool(worker and worker.action == "Unload" and not worker.entry.boot_id)
            )
            if image != loaded.config.container_image:
                self.successor = successor
        replaceable = self.differs and verdict.pulled and not self.blocking
        undermined = any(not each.loaded for each in self.view.missing)
        verdict.leaving = wanted is None or replaceable or undermined

    def _label(self) -> None:
        intent, view, verdict = self.intent, self.view, self.verdict
        worker = self.worker
        busy = worker is not None and not worker.over and kernel_state.is_current(worker, self.node)
        steady = verdict.selected and not verdict.leaving and not busy
        self.ready = steady and bool(verdict.loaded and verdict.wanted) and not self.blocking
        version = verdict.loaded.version if self.ready and verdict.loaded else ""
        supported = steady and all(each.loaded for each in view.missing)
        self.may_run = intent.role is not None and (self.ready if self.has_loader else supported)
        self.strangers = [
            pod
            for pod in self.plugins
            if not self.may_run
            or (pods.role_of(pod.metadata), pods.version_of(pod.metadata)) != (intent.role, version)
        ]
        changes = label_changes(
            intent,
            view,
            verdict,
            ready=self.ready,
            serving=self.may_run and not self.strangers,
            announced=self.has_loader and verdict.eligible and not self.ready,
            rebooted=self.rebooted,
        )
        verdict.labels, self.held = changes.labels, changes.held
        verdict.confirm = changes.stops_driver or (view.wanted is not None and not verdict.wanted)

    def _pull(self) -> Reason | None:
        """Get the successor's image onto the node. The finished Pod is the proof, so it stays."""
        successor, puller = self.successor, self.puller
        obstacle = self._obstacle(successor) if successor and not self.verdict.pulled else None
        if puller is None:
            if successor is None or self.verdict.pulled:
                return None
            return obstacle or self._start("Pull", successor)
        stale = successor is None or not same_driver(puller.entry, successor)
        image = puller.entry.config.container_image
        if successor and puller.succeeded and image == successor.config.container_image:
            return None
        if stale or self._unbuilt(puller.entry) or self._corrected(puller, successor):
            self._stop(Stop(puller, "drop"))
            return obstacle or ((State.PULLING, image) if successor else None)
        return self._watch(puller)

    def _work(self) -> Reason | None:
        verdict, worker = self.verdict, self.worker
        job: Start | None = None
        if verdict.leaving and verdict.loaded:
            job = Start("Unload", self._unloader_entry(verdict.loaded))
        elif verdict.wanted and not verdict.loaded:
            job = Start("Load", verdict.wanted)
        if worker is None:
            if job is None:
                return None
            wait = self._users() if job.action == "Unload" else self._before_load(job.entry)
            return wait or self._node_down() or self._start(job.action, job.entry)

        void = not kernel_state.is_current(worker, self.node)
        leaving = worker.pod.metadata.deleting
        needed = (
            job is not None
            and job.action == worker.action
            and same_driver(job.entry, worker.entry)
            and not self._corrected(worker, job.entry)
            and not (job.action == "Load" and self._unbuilt(job.entry))
        )
        if void or worker.succeeded or (worker.over and (leaving or not needed)):
            self._stop(Stop(worker, "drop"))
            return (_WORKING[job.action], job.entry.config.container_image) if job else None
        if needed and not leaving:
            return self._watch(worker)
        self._stop(Stop(worker, "cancel"))
        return self._node_down() or (State.CANCELLING, f"its {worker.action.lower()}er is stopping")

    def _record(self) -> None:
        verdict, view = self.verdict, self.view
        verdict.recorded = verdict.loaded
        # The old record is the only sign of a reboot: it stays until that has been acted on.
        loading = any(isinstance(step, Start) for step in verdict.steps)
        labelled = labels.ready(*self.intent.key) in self.node.metadata.labels
        if self.rebooted and not verdict.loaded and (loading or labelled):
            verdict.recorded = view.recorded

    def _start(self, action: Action, entry: Entry) -> Reason:
        self.verdict.steps.append(Start(action, entry))
        if action == "Unload" or (action == "Load" and entry.config.in_tree and not self.rebooted):
            self.verdict.confirm = True
        return _WORKING[action], entry.config.container_image

    def _stop(self, step: Stop) -> None:
        meta = step.worker.pod.metadata
        releases = step.how != "cancel" and labels.WORKER_FINALIZER in meta.finalizers
        if releases or pods.awaits_deletion(meta):
            self.verdict.steps.append(step)

    def _watch(self, worker: Worker) -> Reason:
        if worker.over:
            self._stop(Stop(worker, "retry"))
        if trouble := pods.trouble(worker.pod):
            return _FAILING[worker.action], trouble
        return self._node_down() or (_WORKING[worker.action], worker.entry.config.container_image)

    def _corrected(self, worker: Worker, entry: Entry | None) -> bool:
        """Whether a failing worker would be made differently now."""
        if entry is None or not pods.trouble(worker.pod):
            return False
        return worker.outdated or replace(worker.entry, boot_id="") != entry

    def _unloader_entry(self, loaded: Entry) -> Entry:
        config, loader = loaded.config, self.intent.spec.module_loader
        if loader and not self.intent.problems:
            # An unloader that fails for its arguments is mended by correcting the Module.
            modprobe = loader.container.modprobe
            if loads_alike(modprobe, config.modprobe):
                config = replace(config, modprobe=modprobe)
        return replace(loaded, config=config, boot_id="", last_transition_time="")

    def _before_load(self, entry: Entry) -> Reason | None:
        if self.view.missing:
            return State.WAITING_FOR_DEPENDENCY, some(each.module for each in self.view.missing)
        # Removing an in-tree module is an unload too. A new boot waits for nobody.
        disturbs = entry.config.in_tree and not self.rebooted
        return self._obstacle(entry) or (self._users(unloading=False) if disturbs else None)

    def _obstacle(self, entry: Entry) -> Reason | None:
        if down := self._node_down():
            return down
        if self.blocking:
            return State.TAINTED, taints.describe(self.blocking[0])
        return self._unbuilt(entry)

    def _unbuilt(self, entry: Entry) -> Reason | None:
        """Wait for an image that the cluster has to make. A prebuilt one is simply tried."""
        image = self.intent.image_of(entry)
        if image is None or not (image.build or image.sign):
            return None
        state = next((each for each in self.intent.images if each.image == image.image), None)
        if state and state.status == "Exists":
            return None
        if state and state.message:
            return State.IMAGE_FAILED, f"{image.image}: {state.message}"
        return (
            State.WAITING_FOR_IMAGE,
            f"{image.image} {(state and state.status) or 'is being looked for'}",
        )

    def _node_down(self) -> Reason | None:
        return (State.NODE_DOWN, "the node is not ready") if self.node.up_since is None else None

    def _users(self, *, unloading: bool = True) -> Reason | None:
        """Name whoever still depends on what is in the kernel."""
        view = self.view
        withdrawing = labels.ready(*self.intent.key) in self.node.metadata.labels or any(
            value is None for value in self.verdict.labels.values()
        )
        if self.plugins or self.held or withdrawing:
            return self._node_down() or (State.STOPPING_PLUGIN, "its plugin is stopping")
        if running := [each.pod for each in view.holders if each.running]:
            self.verdict.confirm = True
            return State.WAITING_FOR_HOLDERS, some(running)
        if unloading and view.dependents:
            return State.WAITING_FOR_DEPENDENTS, some(view.dependents)
        return None

    def _held_back(self) -> Reason | None:
        excused = self.has_loader and self.taints and not self.blocking and self.ready
        if self.view.holders and (self.held or excused):
            return State.WAITING_FOR_HOLDERS, some(each.pod for each in self.view.holders)
        return None

    def _plugin(self) -> Reason | None:
        intent, verdict = self.intent, self.verdict
        if self.strangers:
            return self._node_down() or (State.STOPPING_PLUGIN, "its plugin is stopping")
        if self.may_run and intent.role:
            labelled = labels.plugin_ready(*intent.key, intent.role) in self.node.metadata.labels
            if not (labelled and any(pod.ready for pod in self.plugins)):
                if self.taints:
                    return State.TAINTED, taints.describe(self.taints[0])
                if trouble := next(filter(None, map(pods.trouble, self.plugins)), ""):
                    return State.PLUGIN_FAILED, trouble
                return self._node_down() or (State.STARTING_PLUGIN, "its plugin is not ready")
        verdict.healthy = self.ready and not self.differs and not verdict.labels
        return None

    def _at_rest(self) -> Reason:
        verdict, loaded = self.verdict, self.verdict.loaded
        if loaded and not verdict.wanted:
            return State.KEPT_UNTIL_REBOOT, loaded.config.container_image
        if not verdict.selected:
            return State.NOT_SELECTED, f"it lacks {some(self.unmatched)}" if self.unmatched else ""
        if self.taints and not verdict.turn:
            return State.TAINTED, taints.describe(self.taints[0])
        if self.choice.reason:
            return self.choice.reason
        if loaded and self.differs:
            return State.WAITING_FOR_REBOOT, f"it runs {loaded.config.container_image}"
        if not self.may_run and not self.ready and self.view.missing:
            return State.WAITING_FOR_DEPENDENCY, some(each.module for each in self.view.missing)
        return State.LABELLING if verdict.labels else State.READY, ""
