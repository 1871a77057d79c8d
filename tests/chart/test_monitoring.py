"""The ServiceMonitor's settings, the alerts and the dashboard, in a real Prometheus."""

import json
import re
import time

import pytest

from kmm.sandbox.manager import ACCOUNT, NAMESPACE
from tests.chart.prometheus import remembering, running
from tests.chart.rendering import render
from tests.harness import build
from tests.harness.proxy import Proxy
from tests.harness.waiting import eventually

JOB = "kmm-operator-controller-metrics-service"
RULES = ("PrometheusRule", "kmm-operator-alerts")


@pytest.fixture(scope="module")
def objects():
    return render({"monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True}})


def series(metric, values, **labels):
    """One value a minute for 90 minutes; None is no sample."""
    pairs = ",".join(f'{k}="{v}"' for k, v in {"job": JOB, "name": "gpu", **labels}.items())
    return f"{metric}{{{pairs}}}", [values] * 90 if isinstance(values, int) else list(values)


def managers(*leading):
    metric = "leader_election_master_status"
    return [series("up", 1), *(series(metric, v, pod=str(n)) for n, v in enumerate(leading))]


def rollout(upgrading=1, updated=3, paused=0, failed=0, aborted=0):
    return [
        *managers(1),
        series("kmm_rollout_nodes", upgrading, state="upgrading"),
        series("kmm_rollout_nodes", updated, state="updated"),
        series("kmm_rollout_paused", paused),
        series("kmm_rollout_failed", failed),
        series("kmm_rollout_aborted", aborted),
    ]


def held(state, values, ready=0):
    return [
        *managers(1),
        series("kmm_module_held_nodes", values, state=state),
        series("kmm_module_condition", ready, condition="Ready"),
    ]


def degraded(values):
    return [*managers(1), series("kmm_module_condition", values, condition="Degraded")]


def unhealthy(values):
    return [*managers(1), series("kmm_module_unhealthy_nodes", values)]


def errors(values):
    return [*managers(1), series("controller_runtime_reconcile_errors_total", values)]


def coming(state, values, expired=0):
    return [
        *managers(1),
        series("kmm_module_coming_kernel_nodes", values, kernel="7.0", state=state),
        series("kmm_module_reboot_holds", expired, state="expired"),
    ]


UNSERVED = "KMMComingKernelUnserved"
PASTS = {
    "no node finishes for an hour": (rollout(), ["KMMRolloutStalled"]),
    "a long rollout that moves": (rollout(updated=range(90)), []),
    "a young rollout": (rollout(upgrading=[None] * 60 + [1] * 30), []),
    "a finished rollout": (rollout(upgrading=0), []),
    "a paused rollout": (rollout(paused=1), []),
    "a failed rollout": (rollout(failed=1), ["KMMRolloutFailed"]),
    "an aborted rollout": (rollout(failed=1, aborted=1), []),
    "a held removal": (held("RemovalHeld", [0] * 85 + [14] * 5), ["KMMRemovalHeld"]),
    "a removal that was let through": (held("RemovalHeld", [0] * 89 + [1]), []),
    "a node that never drains": (held("Deferred", ([1] * 5 + [0] * 5) * 9), ["KMMDrainTimedOut"]),
    "one that did in the end": (held("Deferred", [1] * 60 + [0] * 30, [0] * 70 + [1] * 20), []),
    "nodes that stay cordoned": (held("Skipped", 2), ["KMMNodesSkipped"]),
    "two Modules with one driver": (held("WaitingForOwner", 2), ["KMMDriverConflict"]),
    "nodes that wait for a reboot": (held("WaitingForReboot", 2), []),
    "a coming kernel fails": (coming("ImageFailed", [None] * 80 + [3] * 10), [UNSERVED]),
    "it has no mapping": (coming("NoKernelMapping", [None] * 80 + [3] * 10), [UNSERVED]),
    "it is being built": (coming("WaitingForImage", [None] * 50 + [3] * 40), []),
    "it still is after an hour": (coming("WaitingForImage", 3), [UNSERVED]),
    "it is prepared": (coming("Prepared", 3), []),
    "a hold runs out": (
        coming("PullFailed", 1, [0] * 89 + [1]),
        [UNSERVED, "KMMRebootHoldExpired"],
    ),
    "a node that stays broken": (unhealthy([0] * 80 + [1] * 10), ["KMMNodesUnhealthy"]),
    "one that was soon repaired": (unhealthy([0] * 85 + [1] * 3 + [0] * 2), []),
    "a quarantined node": (held("Quarantined", [0] * 87 + [1] * 3), ["KMMNodesQuarantined"]),
    "an oops": (held("NeedsReboot", [0] * 87 + [1] * 3), ["KMMNodeNeedsReboot"]),
    "no manager": ([series("up", 0)], ["KMMManagerDown"]),
    "no leader": (managers(0, 0), ["KMMManagerDown"]),
    "a leader and a standby": (managers(0, 1), []),
    "a Module that stays degraded": (degraded(1), ["KMMModuleDegraded"]),
    "a Module that just failed": (degraded([0] * 85 + [1] * 5), []),
    "steady errors": (errors(range(90)), ["KMMReconcileErrors"]),
    "one error": (errors([0] * 75 + [1] * 15), []),
}


@pytest.fixture(scope="module")
def history(objects):
    """A Prometheus that has each past in a stretch of its own, and when each of them ends."""
    ends = {name: int(time.time()) - 3 * 3600 * n for n, name in enumerate(PASTS, 1)}
    samples = [
        (ends[name] - 60 * age, selector, value)
        for name, (past, _) in PASTS.items()
        for selector, values in past
        for age, value in enumerate(reversed(values))
        if value is not None
    ]
    with remembering(samples, objects[RULES]["spec"]) as prometheus:
        yield prometheus, ends


@pytest.mark.parametrize("past", PASTS)
def test_what_would_fire_after_90_minutes(history, past):
    prometheus, ends = history
    now, (_, alerts) = ends[past], PASTS[past]

    def has_held_long_enough(rule):
        window = {"start": now - rule["duration"], "end": now, "step": 60}
        found = prometheus("query_range", query=rule["query"], **window)["result"]
        return any(len(each["values"]) > rule["duration"] / 60 for each in found)

    (group,) = prometheus("rules")["groups"]
    assert [rule["name"] for rule in group["rules"] if has_held_long_enough(rule)] == alerts


@pytest.fixture
def proxy(idle_cluster):
    with Proxy(idle_cluster.plane) as proxy:
        yield proxy


@pytest.fixture
def prometheus(idle_cluster, proxy, objects):
    """It scrapes the manager as the ServiceMonitor says: over TLS, with a token."""
    cluster, plane = idle_cluster, idle_cluster.plane
    secure = {"secureServing": True, "enableAuthnAuthz": True}
    cluster.manager.config = {"metrics": secure, "leaderElection": {"enabled": True}}
    plane.kubectl(
        *("create", "clusterrolebinding", cluster.namespace),
        "--clusterrole=kmm-operator-metrics-reader",
        f"--serviceaccount={cluster.namespace}:default",
    )
    cluster.manager.kubeconfig = plane.service_account_kubeconfig(NAMESPACE, ACCOUNT, proxy.url)
    cluster.manager.start()
    (endpoint,) = objects["ServiceMonitor", "kmm-operator-controller"]["spec"]["endpoints"]
    assert endpoint["bearerTokenFile"]
    scrape = {
        "job_name": JOB,
        "scheme": endpoint["scheme"],
        "honor_labels": endpoint["honorLabels"],
        "tls_config": {"insecure_skip_verify": endpoint["tlsConfig"]["insecureSkipVerify"]},
        "authorization": {"credentials": plane.token(cluster.namespace, "default")},
        "static_configs": [
            {"targets": [cluster.manager.metrics_address], "labels": {"namespace": "operator"}}
        ],
    }
    intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    with running({"global": intervals, "scrape_configs": [scrape]}, objects[RULES]["spec"]) as it:
        yield it


def test_prometheus_scrapes_loads_the_rules_and_answers_the_whole_dashboard(
    idle_cluster, proxy, prometheus, objects
):
    cluster = idle_cluster
    node = cluster.add_node()
    policy = {"strategy": "Rolling", "minReadySeconds": 0}
    with cluster.faults.fail_load("Invalid argument"):
        cluster.create(build.module(moduleLoader=build.loader(), upgradePolicy=policy))
        eventually(lambda: cluster.condition("Degraded")["status"] == "True")
    cluster.wait_ready()
    cluster.edit(kernelUpdates={"prepare": True})
    cluster.faults.bad_image("wrong vermagic")
    node.install_kernel("7.0")
    eventually(lambda: cluster.condition("KernelsPrepared")["reason"] == "CheckFailed")
    proxy.cut_watches()

    def answer(query):
        query = query.replace("$namespace", cluster.namespace).replace("$__rate_interval", "1m")
        assert prometheus("query", query=query)["result"], f"no data for {query}"
        return True

    dashboard = json.loads(objects["ConfigMap", "kmm-operator-dashboard"]["data"]["kmm.json"])
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert targets
    eventually(lambda: all(answer(target["expr"]) for target in targets))

    def loaded_rules():
        (group,) = prometheus("rules")["groups"]
        return all(rule["health"] == "ok" for rule in group["rules"]) and group["rules"]

    queries = " ".join(rule["query"] for rule in eventually(loaded_rules))
    for selector in re.findall(r"\b(?:kmm|leader|controller)_\w+(?:\{.*?\})?", queries):
        answer(selector)
