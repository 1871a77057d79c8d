"""Takes the Pods of one node through their lives, and reports their status."""

import time
from collections.abc import Iterable

from informers.resource import Key
from informers.transport import ApiError
from kmm import labels
from kmm.api.core import NODES, Node
from kmm.api.dra import RESOURCE_CLAIMS
from kmm.sandbox.nodes import checker, invariants
from kmm.sandbox.nodes.devices import DevicePublisher
from kmm.sandbox.nodes.machine import Machine
from kmm.sandbox.nodes.objects import PODS, Pod
from kmm.sandbox.nodes.podrun import SIGTERM, ContainerRun, Exit, PodRun, image_id
from kmm.sandbox.nodes.programs import Programs

_TICK_SECONDS = 0.3


class Kubelet:
    def __init__(self, programs: Programs, machine: Machine, node: Node) -> None:
        self._programs = programs
        self._client = programs.client
        self._faults = programs.faults
        self._machine = machine
        self.devices = DevicePublisher(self._client, self._faults, machine, node)

    def sync(self, node: Node, pods: Iterable[Pod]) -> float | None:
        """Take each Pod as far as it can go now. Return the seconds until there is more to do."""
        runs = self._machine.runs
        present = {pod.metadata.uid: pod for pod in pods}
        for uid, pod in present.items():
            if uid in runs:
                runs[uid].pod = pod
            elif not pod.finished:
                runs[uid] = PodRun(pod)

        checker.follow_drivers(self._faults, self._machine)
        # Stops come before starts, and a claim holder's before its driver's.
        for uid, run in sorted(runs.items(), key=lambda item: bool(item[1].pod.role)):
            if uid not in present or run.pod.metadata.deleting:
                self._stop(run, gracefully=uid in present)
            if uid not in present:
                del runs[uid]
        for run in runs.values():
            if not run.finished and not run.pod.metadata.deleting:
                self._start(run, node)
            if run.finished:
                self._unprepare(run)

        self.devices.publish()
        for uid, pod in present.items():
            self._report(pod, runs.get(uid))
        settled = all(map(self._is_settled, runs.values()))
        return self.devices.seconds_to_next_wipe() if settled else _TICK_SECONDS

    def report_unreachable(self) -> None:
        """Mark the Pods unready, as the node controller does when it loses a node."""
        for run in self._machine.runs.values():
            if run.ready:
                self._write_status(run, {"conditions": [{"type": "Ready", "status": "False"}]})

    def _is_settled(self, run: PodRun) -> bool:
        if run.finished:
            return not run.prepared_by and run.reported.get("phase") == run.phase()
        ends_by_itself = self._programs.hooks or run.pod.metadata.deleting
        return all(container.running for container in run.main) and not ends_by_itself

    def _start(self, run: PodRun, node: Node) -> None:
        pod = run.pod
        if not self._admit(run, node) or not self._prepare(run):
            return
        started = any(c.running or c.last_exit for c in run.containers)
        if pod.action and not started and self._faults.find("hold", node.metadata.name, pod.action):
            return
        for container in run.init:
            self._advance(run, container)
            if not container.succeeded:
                return
        was_running = run.running
        for container in run.main:
            self._advance(run, container)
            if container.stalled:
                break  # A kubelet pulls and starts a Pod's containers one after the other.
        if run.prepared_by and run.running != was_running:
            what = "holder-start" if run.running else "holder-stop"
            self._machine.record(what, pod.metadata.key, pod.image)

    def _admit(self, run: PodRun, node: Node) -> bool:
        pod = run.pod
        if not run.admitted and self._machine.pressure and not pod.is_critical:
            conditions = " ".join(sorted(self._machine.pressure))
            run.reject("Evicted", f"The node had condition: [{conditions}]. ")
            return False
        if not run.admitted and (not pod.is_selected(node) or pod.is_evicted(node)):
            node = self._client.get(NODES, node.metadata.key) or node
            if not pod.is_selected(node) or pod.is_evicted(node):
                reason = "TaintToleration" if pod.is_selected(node) else "NodeAffinity"
                run.reject(reason, f"Predicate {reason} failed")
                return False
        run.admitted = True
        return True

    def _prepare(self, run: PodRun) -> bool:
        """Have the drivers prepare the Pod's claims, once in each boot."""
        pod = run.pod
        if not pod.claims or run.prepared_in_boot == self._machine.boot_id:
            return True
        self._client.version(RESOURCE_CLAIMS, rediscover=True)
        keys = (Key(pod.metadata.namespace, name) for name in pod.claims)
        claims = [self._client.get(RESOURCE_CLAIMS, key) for key in keys]
        drivers = frozenset(driver for claim in claims if claim for driver in claim.drivers)
        if not all(claim and claim.drivers for claim in claims):
            return False
        if not self._machine.serves(drivers):
            return False
        run.prepared_by, run.prepared_in_boot = drivers, self._machine.boot_id
        return True

    def _unprepare(self, run: PodRun) -> None:
        if run.prepared_by and self._machine.serves(run.prepared_by):
            run.prepared_by = frozenset()
            self._machine.record("unprepare", run.pod.metadata.key)

    def _advance(self, run: PodRun, container: ContainerRun) -> None:
        if not run.is_over(container) and (container.pulled or self._pull(run, container)):
            container.run(self._programs.outcome(self._machine, run, container))

    def _pull(self, run: PodRun, container: ContainerRun) -> bool:
        machine, image = self._machine, container.spec.image
        policy = container.spec.image_pull_policy
        if policy == "Never" and image not in machine.pulled:
            message = f'Container image "{image}" is not present with pull policy of Never'
            container.wait("ErrImageNeverPull", message)
            return False
        if policy == "Always" or image not in machine.pulled:
            container.pulling_since = container.pulling_since or time.monotonic()
            stall = self._faults.find("stall", machine.name, image)
            stalls_until = container.pulling_since + (stall.number if stall else 0)
            container.stalled = time.monotonic() < stalls_until
            if container.stalled:
                return False
            secrets = [each.name for each in run.pod.spec.image_pull_secrets]
            if error := self._faults.pull_error(machine.name, image, secrets):
                container.fail_pull(error)
                return False
            pushed_again = self._faults.find("retag", "", image)
            machine.image_ids[image] = image_id(image, pushed_again.message if pushed_again else "")
        container.image_id = machine.image_ids.get(image, container.image_id)
        if image not in machine.pulled:
            machine.pulled.add(image)
            machine.record("pull", run.pod.module, image)
        # Another Pod may have brought the image while this pull was stalled.
        container.pulled, container.stalled = True, False
        return True

    def _stop(self, run: PodRun, *, gracefully: bool) -> None:
        machine, pod = self._machine, run.pod
        if pod.action == "Unload" and run.running and machine.has_oopsed(pod.module):
            return  # No signal ends a process that hangs in the kernel.
        if pod.role and not run.stopped:
            self._faults.treat(machine.name, "RestartPlugin")
        if pod.role and run.running:
            if run.stopping_since is None:
                findings = invariants.before_plugin_stop(self._client, machine, run)
                self._programs.accuse(machine, findings)
                run.stopping_since = time.monotonic()
            slow = self._faults.find("slow-stop", machine.name, pod.image)
            if gracefully and slow and time.monotonic() < run.stopping_since + slow.number:
                return
            machine.record("plugin-stop", pod.module, pod.image)
        elif run.prepared_by and run.running:
            machine.record("holder-stop", pod.metadata.key, pod.image)
        run.stop(Exit() if pod.spec.restart_policy == "Always" else SIGTERM)
        self._unprepare(run)

    def _report(self, pod: Pod, run: PodRun | None) -> None:
        if run and (status := run.status()) != run.reported:
            # A check of the registry says that an image is absent by failing.
            answers = status["phase"] == "Failed" and labels.IMAGE_OWNER in pod.metadata.labels
            has_exited = status["phase"] == "Succeeded" or (answers and not run.rejection)
            if has_exited and pod.spec.restart_policy != "Always":
                # A kubelet reports the exit first, and the phase once it has cleaned up.
                if (exited := status | {"phase": "Running"}) != run.reported:
                    self._write_status(run, exited)
                    return
                if self._faults.find("clean-up", self._machine.name, pod.image):
                    return
            self._write_status(run, status)
        over = run is None or run.phase() in ("Succeeded", "Failed")
        if over and pod.metadata.deletion_grace_period_seconds:
            self._client.delete(PODS, pod, force=True)

    def _write_status(self, run: PodRun, status: dict[str, object]) -> None:
        meta = run.pod.metadata
        try:
            # A strategic merge keeps the conditions of the scheduler and of evictions.
            self._client.transport.request(
                "PATCH",
                self._client.path(PODS, *meta.key) + "/status",
                body={"metadata": {"uid": meta.uid}, "status": status},
                content_type="application/strategic-merge-patch+json",
            )
        except ApiError as error:
            if error.code != 404 and "metadata.uid" not in str(error):
                raise
        run.reported = status
