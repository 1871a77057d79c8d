import base64
import json
import shutil

import pytest

from kmm import labels
from kmm.crds.definitions import definitions
from kmm.crds.files import files
from kmm.manager.config import CONFIG_KEY, parse
from kmm.manifests.builder import PROXY_SECRET
from kmm.sandbox.hub import hub_chart
from kmm.sandbox.manager import NAMESPACE, chart
from tests.chart.rendering import HelmError, render

DEPLOYMENT = ("Deployment", "kmm-operator-controller")
SERVICE = ("Service", "kmm-operator-controller-metrics-service")
CONFIG_MAP = ("ConfigMap", "kmm-operator-manager-config")
MONITORED = {"serviceMonitor": True, "alerts": True, "dashboard": True}


def pod(objects):
    return objects[DEPLOYMENT]["spec"]["template"]


def configured(**config):
    return render({"controller": {"config": config}, "monitoring": MONITORED})


def test_the_generated_files_are_current():
    stale = [name for name, text in files().items() if (chart() / name).read_text() != text]
    assert not stale, "run `make crds`"


def test_every_field_of_every_crd_is_described():
    def undescribed(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            if not field.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(field, f"{path}.{name}")

    for crd in definitions():
        for version in crd["spec"]["versions"]:
            # The API server allows none on metadata.
            assert list(undescribed(version["schema"]["openAPIV3Schema"], "")) == [".metadata"]


def test_each_crd_fits_in_the_annotation_of_a_client_side_kubectl_apply():
    assert max(len(json.dumps(crd)) for crd in definitions()) < 200_000


def test_the_roles_hold_no_wildcard_and_cannot_read_secrets_in_bulk():
    rules = [rule for each in render().values() for rule in each.get("rules", ())]
    assert rules
    assert "*" not in json.dumps(rules)
    on_secrets = [rule for rule in rules if "secrets" in rule.get("resources", ())]
    assert [(rule["verbs"], rule.get("resourceNames")) for rule in on_secrets] == [
        (["get"], None),
        (["create"], None),
        (["patch"], [PROXY_SECRET]),
    ]


def test_replicas_bring_a_disruption_budget_and_spread():
    budget = ("PodDisruptionBudget", DEPLOYMENT[1])
    assert budget not in render()
    objects = render({"controller": {"replicas": 2}})
    selector = {"matchLabels": pod(objects)["metadata"]["labels"]}
    assert objects[budget]["spec"]["selector"] == selector
    assert pod(objects)["spec"]["topologySpreadConstraints"][0]["labelSelector"] == selector


def test_the_manager_can_be_placed_and_its_log_level_set():
    toleration = {"key": "example.com/infra", "operator": "Exists"}
    placement = {"nodeSelector": {"infra": "true"}, "priorityClassName": "system-cluster-critical"}
    values = {**placement, "tolerations": [toleration], "logLevel": "debug"}
    plain, spec = pod(render())["spec"], pod(render({"controller": values}))["spec"]
    assert not placement.keys() & plain.keys()
    assert placement.items() <= spec.items()
    assert spec["tolerations"] == [*plain["tolerations"], toleration]
    assert {"name": "KMM_LOG_LEVEL", "value": "debug"} in spec["containers"][0]["env"]


def test_the_quota_for_critical_pods_can_be_left_out():
    without = render({"controller": {"criticalPodQuota": False}})
    assert render().keys() - without.keys() == {("ResourceQuota", "kmm-operator-critical-pods")}


def test_the_config_reaches_the_manager_and_a_change_rolls_it():
    assert CONFIG_MAP not in render()
    first, second = (configured(worker={"runAsUser": user}) for user in (1, 1000650000))
    config, problems = parse(second[CONFIG_MAP]["data"][CONFIG_KEY])
    assert (config.run_as_user, problems) == (1000650000, [])
    assert pod(first)["metadata"]["annotations"] != pod(second)["metadata"]["annotations"]


def test_ports_and_scraping_follow_the_config():
    metrics = {"bindAddress": "[::]:9001", "secureServing": False, "enableAuthnAuthz": False}
    objects = configured(healthProbeBindAddress=":9000", metrics=metrics)
    (container,) = pod(objects)["spec"]["containers"]
    assert container["livenessProbe"]["httpGet"]["port"] == 9000
    assert container["ports"][0]["containerPort"] == 9001
    endpoints = objects["ServiceMonitor", DEPLOYMENT[1]]["spec"]["endpoints"]
    assert endpoints == [{"port": "https", "honorLabels": True}]


@pytest.mark.parametrize("off", [0, "0"])
def test_what_is_turned_off_is_neither_probed_nor_exposed(off):
    objects = configured(healthProbeBindAddress=off, metrics={"bindAddress": off})
    assert SERVICE not in objects
    assert not {"ports", "livenessProbe"} & set(pod(objects)["spec"]["containers"][0])


def test_values_of_the_go_operators_chart_change_nothing():
    unused = {"webhookServer": {"replicas": 2}, "certManager": {"enabled": True}}
    assert render({**unused, "controller": {"managed": False}}) == render()


@pytest.mark.parametrize(
    ("controller", "named"),
    [({"replica": 2}, "replica"), ({"managed": "yes"}, "managed"), ({"image": ""}, "image")],
)
def test_a_wrong_value_is_refused_by_name(controller, named):
    with pytest.raises(HelmError, match=named):
        render({"controller": controller})


def test_a_vendors_chart_can_depend_on_it_even_twice(tmp_path):
    shutil.copytree(chart(), tmp_path / "charts/kmm")
    dependencies = [
        {"name": "kmm", "version": "*", "alias": alias, "condition": f"{alias}.enabled"}
        for alias in ("one", "two")
    ]
    parent = {"apiVersion": "v2", "name": "vendor", "version": "1.0.0"}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent | {"dependencies": dependencies}))
    one = {"enabled": True, "monitoring": MONITORED}
    two = one | {"namePrefix": "two-", "crds": {"enabled": False}}
    objects = render({"global": {"registry": "example.com"}, "one": one, "two": two}, tmp_path)
    alone = render({"monitoring": MONITORED})
    assert {name: objects[name] for name in alone} == alone
    assert len(objects) == 2 * len(alone) - len(definitions())


def test_the_manager_can_be_given_a_proxy_for_its_builds():
    proxy = {"name": "HTTPS_PROXY", "valueFrom": {"secretKeyRef": {"name": "proxy", "key": "url"}}}
    assert proxy in pod(render({"controller": {"env": [proxy]}}))["spec"]["containers"][0]["env"]


def test_a_proxys_password_among_the_values_goes_into_a_secret():
    def with_password(password):
        login = {"name": "https_proxy", "value": f"http://me:{password}@proxy"}
        return render({"controller": {"env": [login, *others]}})

    others = [
        {"name": "NO_PROXY", "value": ".svc"},
        {"name": "HTTP_PROXY", "value": "http://me:$(PASSWORD)@proxy"},
    ]
    objects = with_password("hunter$$2")
    assert "hunter" not in json.dumps(objects[DEPLOYMENT])
    login, *rest = pod(objects)["spec"]["containers"][0]["env"][2:5]
    source = login["valueFrom"]["secretKeyRef"]
    stored = objects["Secret", source["name"]]["data"][source["key"]]
    assert (base64.b64decode(stored), rest) == (b"http://me:hunter$2@proxy", others)
    assert pod(with_password("other")) != pod(objects)


def test_the_network_policy_follows_the_managers_ports_and_frees_only_builds():
    controller = {"config": {"healthProbeBindAddress": 0, "metrics": {"bindAddress": ":9001"}}}
    values = {"networkPolicy": {"enabled": True, "apiServerPorts": [16443]}}
    objects = render(values | {"controller": controller})
    assert "NetworkPolicy" not in {kind for kind, _ in render()}
    own = objects["NetworkPolicy", DEPLOYMENT[1]]["spec"]
    assert own["podSelector"]["matchLabels"] == pod(objects)["metadata"]["labels"]
    ports = [{each["port"] for each in own[way][0]["ports"]} for way in ("ingress", "egress")]
    assert ports == [{9001}, {16443, 53}]
    builds = objects["NetworkPolicy", "kmm-operator-builds"]["spec"]["podSelector"]
    assert builds == {"matchExpressions": [{"key": labels.RESOURCE_TYPE, "operator": "Exists"}]}


def test_the_scc_goes_to_the_manager_and_the_named_plugins_and_on_a_hub_to_one_namespace():
    assert "openshift" not in json.dumps(list(render().values()))
    objects = render({"openshift": {"scc": True, "serviceAccounts": ["drivers/gpu"]}})
    subjects = objects["ClusterRoleBinding", "kmm-operator-privileged-scc"]["subjects"]
    accounts = [(each["namespace"], each["name"]) for each in subjects]
    assert accounts == [(NAMESPACE, DEPLOYMENT[1]), ("drivers", "gpu")]
    hub = render({"openshift": {"scc": True}}, hub_chart())
    assert ("RoleBinding", "kmm-operator-hub-privileged-scc") in hub
