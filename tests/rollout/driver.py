"""A rolling Module, as its administrator handles and sees it."""

import time
from functools import partial

from kmm import labels
from tests.harness import build
from tests.harness.waiting import eventually
from tests.operator.support import backdate_reload, metric, samples

RESOURCE = "example.com/gpu"
TIMEOUT = 150


class Driver:
    """Its releases are tags of one image: "v1", "v2" and so on."""

    def __init__(self, cluster, watch, name):
        self.cluster, self.watch, self.name = cluster, watch, name
        self.key = cluster.key(name)
        self.versioned = False
        self.began = time.monotonic()
        self.budget = 1
        """The most nodes that it may disturb at once; the fixture checks that."""

    def image(self, tag):
        return f"registry.example.com/{self.name}-kmod:{tag}"

    def install(self, budget=1, versioned=False, spec=None, wait=True, **policy):
        self.budget, self.versioned = budget, versioned
        usual = {"strategy": "Rolling", "maxUnavailable": budget or 1, "minReadySeconds": 0}
        policy = usual | policy
        plugin = {"dra": build.dra(f"{self.name}.example.com")}
        if "resourceNames" in policy:
            plugin = {"devicePlugin": build.device_plugin()}
        loader = build.loader(**self._container("v1"))
        fields = {"moduleLoader": loader, "upgradePolicy": policy, **plugin, **(spec or {})}
        self.cluster.create(build.module(self.name, **fields))
        if wait:
            self.wait_ready()
            self._wait_until_devices_are_counted()

    def _wait_until_devices_are_counted(self):
        """Till then a node would make a poor canary, and the nodes would not go in their order."""
        for kind in ("ResourceSlice", "Node"):
            versions = (each["metadata"]["resourceVersion"] for each in self.cluster.list(kind))
            newest = max(map(int, versions), default=0)
            heard = partial(metric, self.cluster, "informer_resource_version", kind=kind)
            eventually(lambda heard=heard, newest=newest: heard() >= newest)

    def release(self, tag, **policy):
        loader = {"container": self._container(tag)}
        self.cluster.edit(self.name, moduleLoader=loader, upgradePolicy=policy)

    def release_plugin(self, tag, **policy):
        field = "dra" if "dra" in self.read()["spec"] else "devicePlugin"
        self.cluster.edit(
            self.name,
            upgradePolicy=policy,
            **{field: {"container": {"image": self.plugin_image(tag)}}},
        )

    def plugin_image(self, tag):
        return build.PLUGIN_IMAGE.replace(":v1", f":{tag}")

    def plugin_starts(self, node):
        return [each.detail.rpartition(":")[2] for each in self.happened(node, "plugin-start")]

    def annotate(self, annotation, value):
        self.cluster.patch("Module", self.name, {"metadata": {"annotations": {annotation: value}}})

    def set_policy(self, **policy):
        self.cluster.edit(self.name, upgradePolicy=policy)

    def retry(self):
        self.annotate(labels.ROLLOUT_RETRY, self.read()["metadata"]["resourceVersion"])

    def read(self):
        return self.cluster.get("Module", self.name)

    def upgrades(self):
        return {each["node"]: each for each in self.read()["status"]["rollout"]["nodes"]}

    def tags(self, nodes):
        """Return what each node's kernel has loaded."""
        return [node.loaded.get(self.key, "").rpartition(":")[2] for node in nodes]

    def happened(self, node, *kinds):
        return [h for h in node.history if h.subject == self.key and h.what in kinds]

    def loads(self, node):
        return [each.detail.rpartition(":")[2] for each in self.happened(node, "load")]

    def tainted(self):
        value = ".".join(self.key)
        taint = {"key": labels.UPGRADING_TAINT, "value": value, "effect": "NoSchedule"}
        nodes = self.cluster.list("Node")
        return [n["metadata"]["name"] for n in nodes if taint in n["spec"].get("taints", ())]

    def wait_metrics(self, **expected):
        """Wait until these are the rollout's gauges that are not zero."""

        def shown():
            assert expected == {
                sample.labels.get("state", sample.name): sample.value
                for sample in samples(self.cluster)
                if sample.name.startswith("kmm_rollout_") and sample.value
            }
            return True

        eventually(shown)

    def wait_at(self, node, phase, *texts):
        """Wait until the status shows the node in that phase, waiting for that."""

        def there():
            upgrade = self.upgrades()[node.name]
            assert upgrade["phase"] == phase, upgrade
            assert all(text in upgrade.get("waitingFor", "") for text in texts), upgrade
            return upgrade

        return eventually(there, TIMEOUT)

    def expire(self, node, *texts):
        """Have the node miss its deadline, and leave its rollback all the time it needs."""
        self.wait_at(node, "Reloading", *texts)
        eventually(lambda: backdate_reload(self.cluster, node, self.name))

    def run_out_of_patience(self, node, *texts):
        """Like expire, for a node that only waits. A new manager gives it the whole deadline.

        However slow the machine, a rollback takes less than all before it since `began` did.
        """
        self.wait_at(node, "Reloading", *texts)
        self.set_policy(progressDeadlineSeconds=int(time.monotonic() - self.began) + 2)
        self.expire(node)

    def wait_condition(self, kind, status, *texts):
        def shown():
            condition = self.cluster.condition(kind, self.name)
            assert condition["status"] == status, condition
            said = f"{condition['reason']}: {condition['message']}"
            assert all(text in said for text in texts), said
            return condition

        return eventually(shown, TIMEOUT)

    def wait_ready(self):
        self.cluster.wait_ready(self.name, TIMEOUT)

    def wait_until(self, nodes, tags):
        """Wait until the nodes run these releases, and nothing is upgrading or tainted."""

        def there():
            status = self.read()["status"]
            assert self.tags(nodes) == tags, (self.tags(nodes), status)
            assert not self.read()["status"].get("rollout", {}).get("nodes"), status
            return not self.tainted()

        eventually(there, TIMEOUT)

    def wait_done(self, nodes, tag):
        self.wait_until(nodes, [tag] * len(nodes))
        self.wait_ready()

    def wait_failed(self, *texts):
        """Wait until a node has missed its deadline and its rollback is over."""
        self.wait_condition("Degraded", "True", "RolloutFailed", *texts)
        eventually(lambda: not self.upgrades() and not self.tainted(), TIMEOUT)

    def _container(self, tag):
        return {"containerImage": self.image(tag)} | ({"version": tag} if self.versioned else {})
