"""The hub's real plan, applied to plain dicts. Tests say what each cluster reports, and when."""

import copy
from datetime import UTC, datetime, timedelta

from kmm import labels
from kmm.api.hub import FLEET_REVISIONS, MANAGED_CLUSTER_MODULES
from kmm.api.images import MICS
from kmm.api.module import MODULES
from kmm.api.ocm import AGENT_FINALIZER, MANAGED_CLUSTERS, MANIFEST_WORKS
from kmm.rules.hub.plan import FleetView, plan_fleet
from kmm.rules.hub.status import fleet_status
from kmm.rules.validation import hub_rules, module_rules
from kmm.sandbox.ocm.agent import cluster_status
from kmm.sandbox.ocm.work_status import feedback_on, owns_objects, work_status
from tests.hub import manifests, server
from tests.hub.manifests import K1, SELECTOR
from tests.hub.server import decode, merge


class World:
    def __init__(self, clusters="abc", strategy=None, **module_spec):
        self.fleets = {}
        server.create(self.fleets, "gpu", manifests.fleet(strategy=strategy, **module_spec))
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.clusters, self.works, self.revisions, self.configs = {}, {}, {}, {}
        self.modules = {}
        """By cluster: its Module, as the agent has applied it."""
        self.owned = set()
        """The clusters whose Module goes with its ManifestWork."""
        self.image_states = {}
        """An image that is not listed here exists, once the hub has asked for it."""
        self.hub_architectures = {"amd64"}
        for name in clusters:
            self.join(name)

    @property
    def fleet(self):
        return self.fleets["gpu"]

    def restore(self, stored):
        self.fleets, self.modules = {}, stored["modules"]
        self.owned = set(self.modules)
        stored["fleets"] = {"gpu": stored["fleet"]}
        for kind in ("fleets", "clusters", "works", "revisions", "configs"):
            for name, obj in stored[kind].items():
                server.create(getattr(self, kind), name, obj)
                getattr(self, kind)[name]["metadata"] |= obj["metadata"]

    def join(self, name, *kernels, **options):
        server.create(self.clusters, name, {"metadata": {"name": name, "labels": SELECTOR}})
        self.claim(name, *(kernels or [K1]), **options)

    def claim(self, name, *kernels, architectures="* amd64"):
        claims = {
            labels.KERNELS_CLAIM: "\n".join(kernels),
            labels.ARCHITECTURES_CLAIM: architectures,
        }
        self.clusters[name]["status"] = cluster_status({k: v for k, v in claims.items() if v})

    def set_reachable(self, name, reachable):
        self.clusters[name]["status"]["conditions"][0]["status"] = (
            "True" if reachable else "Unknown"
        )

    def edit(self, **module_spec):
        merge(self.fleet["spec"]["moduleSpec"], copy.deepcopy(module_spec))
        self.fleet["metadata"]["generation"] += 1
        return self.run()

    def upgrade_to(self, version, **container):
        return self.edit(moduleLoader=manifests.loader(version, **container))

    def retry(self):
        notes = self.fleet["metadata"].setdefault("annotations", {})
        notes[labels.ROLLOUT_RETRY] = notes.get(labels.ROLLOUT_RETRY, "") + "again"
        return self.run()

    def wait(self, **duration):
        self.now += timedelta(**duration)
        return self.run()

    def install(self):
        self.run()
        for name in list(self.works):
            self.report(name)
        return self

    def fetch(self, name, refusal=""):
        """The agent applies the ManifestWork. Its feedback stays as it was."""
        work, old = self.works[name], self.modules.get(name)
        server.patch(self.works, name, {"metadata": {"finalizers": [AGENT_FINALIZER]}})
        if not refusal:
            (self.owned.add if owns_objects(work["spec"]) else self.owned.discard)(name)
            module = self.modules[name] = copy.deepcopy(self.manifest(name))
            generation = (
                old["metadata"]["generation"] + (old["spec"] != module["spec"]) if old else 1
            )
            module["metadata"]["generation"] = generation
            module["status"] = old["status"] if old else {}
        [before] = work.get("status", {}).get("resourceStatus", {}).get("manifests", [{}])
        feedback = before.get("statusFeedback", {}).get("values", [])
        work["status"] = work_status(
            work["metadata"]["generation"], refusal, feedback, name in self.modules
        )

    def let_agents_work(self, *silent):
        """Each agent applies its ManifestWork, or cleans up after one that is deleted or lost."""
        for _ in range(3):
            self.run()
            for name in sorted({*self.works, *self.modules} - {*silent}):
                if name in self.works and "deletionTimestamp" not in self.works[name]["metadata"]:
                    self.fetch(name)
                    continue
                if name in self.owned:
                    self.modules.pop(name, None)
                if name in self.works:
                    server.patch(self.works, name, {"metadata": {"finalizers": None}})
        self.run()
        return "".join(sorted(self.modules))

    def poll(self, name):
        work = self.works[name]
        feedback = feedback_on(work["spec"], self.modules[name])
        work["status"] = work_status(work["metadata"]["generation"], "", feedback)
        return self.run()

    def report(self, name, status=None, **options):
        """The cluster fetches its Module, acts on it and is polled."""
        self.fetch(name)
        module = self.modules[name]
        generation = module["metadata"]["generation"]
        module["status"] = status or manifests.module_status(generation, **options)
        return self.poll(name)

    def succeed(self, name):
        return self.report(name, upgraded=True)

    def manifest(self, name):
        [manifest] = self.works[name]["spec"]["workload"]["manifests"]
        return manifest

    def container(self, name):
        return self.manifest(name)["spec"]["moduleLoader"]["container"]

    def images(self, name):
        return {m["literal"]: m["containerImage"] for m in self.container(name)["kernelMappings"]}

    def having(self, version):
        """Return the names of the clusters with an image of the version, as one word."""
        has = (n for n in self.works if any(i.endswith(version) for i in self.images(n).values()))
        return "".join(sorted(has))

    def wanted_images(self):
        return [
            each for config in self.configs.values() for each in config["spec"].get("images", ())
        ]

    def state(self, name):
        return next(each.state for each in self.plan.results if each.name == name)

    def condition(self, kind):
        return next(each for each in self.status.conditions if each.type == kind)

    def view(self):
        return FleetView(
            decode(MANAGED_CLUSTER_MODULES, self.fleet),
            "hub",
            [decode(MANAGED_CLUSTERS, each) for each in self.clusters.values()],
            {name: decode(MANIFEST_WORKS, each) for name, each in self.works.items()},
            [decode(FLEET_REVISIONS, each) for each in self.revisions.values()],
            next((decode(MICS, each) for each in self.configs.values()), None),
            self.hub_architectures,
            self.now,
        )

    def run(self):
        """Reconcile until nothing is left to write. Return the clusters that were written to."""
        written = set()
        for _ in range(10):
            if not self.fleets:
                return written
            for config in self.configs.values():
                names = {each["image"] for each in config["spec"].get("images", ())}
                states = [
                    {"image": n, **self.image_states.get(n, {"status": "Exists"})} for n in names
                ]
                config["status"] = {"imagesStates": states}
            view = self.view()
            assert hub_rules.problems(view.fleet) == []
            self.plan = plan_fleet(view)
            self.status = fleet_status(view.fleet, self.plan, view.works.values(), [], "now")
            if not self.plan.writes:
                return written
            sent = set()
            for write in self.plan.writes:
                written |= self._apply(write.request, sent)
        raise AssertionError(f"the hub keeps writing: {self.plan.writes}")

    def _apply(self, request, sent):
        if request.resource is not MANIFEST_WORKS:
            kinds = {MICS.kind: self.configs, FLEET_REVISIONS.kind: self.revisions}
            objects = kinds.get(request.resource.kind, self.fleets)
            server.apply(objects, request.key.name, request, sent)
            return set()
        cluster = request.key.namespace
        server.apply(self.works, cluster, request, sent)
        if cluster in self.works:
            assert module_rules.problems(decode(MODULES, self.manifest(cluster))) == []
        return {cluster}
