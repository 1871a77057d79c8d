"""OCM's two agents in one managed cluster: claims go up to the hub, and Modules come down."""

import json
import threading
import time
import traceback
from pathlib import Path
from typing import Self

from informers.client import MERGE_PATCH, Client
from informers.resource import Key
from informers.transport import ApiError, Transport, credentials
from kmm.api.core import NAMESPACES, Json
from kmm.api.module import MODULES
from kmm.api.ocm import AGENT_FINALIZER, CLUSTER_CLAIMS, MANAGED_CLUSTERS, MANIFEST_WORKS
from kmm.sandbox.controlplane import ControlPlane
from kmm.sandbox.ocm.work_status import feedback_on, owns_objects, work_status

FEEDBACK_SECONDS = 1.0
"""OCM polls every 10 to 19 s by default. That only makes the hub wait longer."""
_RESYNC_SECONDS = 240
"""Until then, a Module that somebody edits or deletes on the spoke stays so."""
_TICK_SECONDS = 0.3
_MAX_CLAIMS = 20
_MAX_MANIFEST_BYTES = 500 * 1024
_ACCOUNT = "work-agent"


def connect(kubeconfig: Path) -> Client:
    return Client(Transport(credentials(str(kubeconfig))))


def register(hub: Client, name: str, labels: dict[str, str], claims: dict[str, str]) -> None:
    """Add an available ManagedCluster and its namespace."""
    hub.create(NAMESPACES, {"metadata": {"name": name}})
    cluster = hub.create(MANAGED_CLUSTERS, {"metadata": {"name": name, "labels": labels}})
    hub.patch(MANAGED_CLUSTERS, cluster, {"status": cluster_status(claims)}, status=True)


def cluster_status(claims: dict[str, str], available: str = "True") -> Json:
    passed_on = sorted(claims.items())[:_MAX_CLAIMS]
    return {
        "clusterClaims": [{"name": name, "value": value} for name, value in passed_on],
        "conditions": [{"type": "ManagedClusterConditionAvailable", "status": available}],
    }


def work_account(spoke: ControlPlane) -> Path:
    """Return a kubeconfig with only the rights that charts give to OCM's work agent."""
    gathered = {"matchLabels": {"open-cluster-management.io/aggregate-to-work": "true"}}
    role = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": _ACCOUNT},
        "aggregationRule": {"clusterRoleSelectors": [gathered]},
    }
    spoke.kubectl("create", "-f", "-", stdin=json.dumps(role))
    spoke.kubectl(
        "create", "clusterrolebinding", _ACCOUNT, f"--clusterrole={_ACCOUNT}", f"--user={_ACCOUNT}"
    )
    return spoke.user_kubeconfig(_ACCOUNT)


class Agent:
    """A context manager. The cluster must be registered with the hub."""

    def __init__(self, name: str, hub: Client, spoke: ControlPlane) -> None:
        self.name = name
        self.errors: list[str] = []
        """The stand-in's own failures."""
        self._hub = hub
        self._claims_reader = connect(spoke.kubeconfig)
        self._spoke = connect(work_account(spoke))
        self._applied: dict[str, tuple[Key, int]] = {}
        """By ManifestWork: its Module, and the generation that was applied."""
        self._owned: set[Key] = set()
        """The Modules that go with their ManifestWork. Only applying one changes that."""
        self._polled_at: dict[str, float] = {}
        self._resync_at: dict[str, float] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            try:
                self._copy_claims()
                self._sync_works()
            except Exception as error:
                # An object may have changed or gone meanwhile; an invalid write is our fault.
                if not isinstance(error, ApiError) or error.code in (400, 422):
                    self.errors.append(traceback.format_exc())

    def _copy_claims(self) -> None:
        found = self._claims_reader.list(CLUSTER_CLAIMS)
        status = cluster_status({each.metadata.name: each.spec.value for each in found})
        path = self._hub.path(MANAGED_CLUSTERS, "", self.name)
        if self._hub.get_json(path).get("status") != status:
            self._patch_on_hub(f"{path}/status", {"status": status})

    def _sync_works(self) -> None:
        works = self._hub.get_json(self._hub.path(MANIFEST_WORKS, self.name))["items"]
        # The real agent waits an hour before it removes what the hub no longer lists.
        for name in self._applied.keys() - {work["metadata"]["name"] for work in works}:
            self._remove(name)
        for work in works:
            metadata = work["metadata"]
            path = self._hub.path(MANIFEST_WORKS, self.name, metadata["name"])
            if "deletionTimestamp" in metadata:
                if self._remove(metadata["name"]):
                    self._patch_on_hub(path, {"metadata": {"finalizers": None}})
            elif AGENT_FINALIZER not in metadata.get("finalizers", ()):
                self._patch_on_hub(path, {"metadata": {"finalizers": [AGENT_FINALIZER]}})
            elif (status := self._status_after_applying(work)) != work.get("status"):
                self._patch_on_hub(f"{path}/status", {"status": status})

    def _status_after_applying(self, work: Json) -> Json:
        name, generation = work["metadata"]["name"], work["metadata"]["generation"]
        [manifest] = work["spec"]["workload"]["manifests"]
        module = Key(manifest["metadata"]["namespace"], manifest["metadata"]["name"])
        [before] = work.get("status", {}).get("resourceStatus", {}).get("manifests", [{}])
        feedback, refusal = before.get("statusFeedback", {}).get("values", []), ""
        exists = {"type": "Available", "status": "True"} in before.get("conditions", ())
        # Polling comes first, so that Applied is ahead of the feedback, as it is in OCM.
        if time.monotonic() > self._polled_at.get(name, 0) + FEEDBACK_SECONDS:
            self._polled_at[name] = time.monotonic()
            found = self._read(module)
            exists = found is not None
            feedback = feedback_on(work["spec"], found) if found else feedback
        resync = time.monotonic() > self._resync_at.setdefault(name, 0)
        if resync or self._applied.get(name) != (module, generation):
            self._resync_at[name] = time.monotonic() + _RESYNC_SECONDS
            if name in self._applied and self._applied[name][0] != module:
                self._remove(name)
            if not (refusal := self._apply(module, manifest)):
                self._applied[name] = (module, generation)
                (self._owned.add if owns_objects(work["spec"]) else self._owned.discard)(module)
        return work_status(generation, refusal, feedback, exists)

    def _apply(self, module: Key, manifest: Json) -> str:
        """Replace the spec and add to the annotations, as OCM's strategy Update does."""
        if len(json.dumps(manifest)) > _MAX_MANIFEST_BYTES:
            return "the manifests exceed 500 KiB"
        try:
            if found := self._read(module):
                notes = found["metadata"].setdefault("annotations", {})
                notes |= manifest["metadata"].get("annotations", {})
                body = {**found, "spec": manifest["spec"]}
                self._spoke.transport.request("PUT", self._spoke.path(MODULES, *module), body=body)
            else:
                self._spoke.create(MODULES, manifest)
        except ApiError as error:
            if error.code == 409:
                raise
            return f"Failed to apply manifest: {error}"
        return ""

    def _remove(self, work: str) -> bool:
        """Delete the ManifestWork's Module unless it is orphaned, and say whether that is done."""
        key, _ = self._applied.get(work, (None, 0))
        if key and key in self._owned and (module := self._spoke.get(MODULES, key)):
            self._spoke.delete(MODULES, module)
            return False
        self._applied.pop(work, None)
        return True

    def _read(self, module: Key) -> Json | None:
        try:
            return dict(self._spoke.get_json(self._spoke.path(MODULES, *module)))
        except ApiError as error:
            if error.code not in (403, 404):
                raise
            return None

    def _patch_on_hub(self, path: str, body: Json) -> None:
        self._hub.transport.request("PATCH", path, body=body, content_type=MERGE_PATCH)
