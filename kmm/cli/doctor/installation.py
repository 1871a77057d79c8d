"""Checks Kubernetes, the admission policies and the manager."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from informers.client import Client, NotServedError
from informers.resource import Key
from kmm.api.core import CONFIG_MAPS, PODS, Json, Taint, Toleration
from kmm.api.dra import DEVICE_CLASSES
from kmm.api.module import Module
from kmm.cli import leader
from kmm.cli.doctor.findings import Finding, Result
from kmm.manager.config import CONFIG_KEY, Config, parse
from kmm.rules.pods import failure_message
from kmm.rules.taints import tolerates
from kmm.rules.text import join_first

INSTALL = "install or upgrade the chart: make install REGISTRY=..."
_OLDEST = (1, 30)
_ADMISSION = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
# By the end of each name, since its start is the chart's namePrefix.
_POLICIES = {
    "modules": "invalid Modules are admitted",
    "namespaces": "a namespace can be deleted under its Modules",
    "deletion-protection": "deletionProtection is not enforced",
}


def kubernetes(client: Client, modules: Sequence[Module]) -> Iterator[Finding]:
    version = client.get_json("/version")["gitVersion"]
    if tuple(map(int, re.findall("[0-9]+", version)[:2])) < _OLDEST:
        yield Finding(
            "Kubernetes", Result.FAIL, f"{version} is too old", "upgrade to 1.30 or later"
        )
        return
    try:
        dra = f"with DRA {client.version(DEVICE_CLASSES)}"
    except NotServedError:
        dra = "without DRA"
        if users := [each.metadata.key for each in modules if each.spec.dra]:
            detail = f"{version} serves no DRA, which {join_first(users)} cannot do without"
            remedy = "upgrade to 1.34, or enable DynamicResourceAllocation and resource.k8s.io"
            yield Finding("Kubernetes", Result.FAIL, detail, remedy)
            return
    yield Finding("Kubernetes", Result.OK, f"{version}, {dra}")


def admission(client: Client) -> Iterator[Finding]:
    ours = {
        each["metadata"]["name"]
        for each in client.get_json(f"{_ADMISSION}ies")["items"]
        if re.search(r"kmm\.(sigs\.x-k8s|node\.k8s)\.io", str(each["spec"]["matchConstraints"]))
    }
    bindings = (each["spec"] for each in client.get_json(f"{_ADMISSION}ybindings")["items"])
    enforced = ours & {
        each["policyName"] for each in bindings if "Deny" in each["validationActions"]
    }
    gaps = [gap for end, gap in _POLICIES.items() if not any(n.endswith(end) for n in enforced)]
    if gaps:
        yield Finding("Admission", Result.FAIL, "; ".join(gaps), INSTALL)
    else:
        yield Finding("Admission", Result.OK, "the policies are enforced")


def deployment_of(client: Client, program: str) -> Json | None:
    """Other operators' Deployments have the same label, and the hub's differs by its command."""
    found = client.get_json("/apis/apps/v1/deployments?labelSelector=control-plane%3Dcontroller")
    for deployment in found["items"]:
        container = _container(deployment)
        is_ours = "RELATED_IMAGE_SIGN" in (each["name"] for each in container.get("env", ()))
        if is_ours and container.get("command", ["kmm.manager"])[-1] == program:
            return dict(deployment)
    return None


def config_of(client: Client, deployment: Json | None) -> tuple[Config, list[str]]:
    arguments = _container(deployment).get("args", ()) if deployment else ()
    names = [each.removeprefix("--config=") for each in arguments if each.startswith("--config=")]
    if not (deployment and names):
        return Config(), []
    found = client.get(CONFIG_MAPS, Key(deployment["metadata"]["namespace"], names[-1]))
    return parse(found.data.get(CONFIG_KEY, "") if found else "")


def manager(client: Client, program: str, subject: str) -> Iterator[Finding]:
    """One that runs outside the cluster has a Lease and no Deployment."""
    leases = leader.manager_leases(client, program)
    lease, vacancy = leader.latest(leases), leader.vacancy_of(leases, leader.server_time(client))
    leads = lease is not None and vacancy is None
    if lease and leads:
        if mismatch := leader.version_mismatch(lease):
            yield Finding(subject, Result.WARN, mismatch, f"use that release's kmm, or {INSTALL}")
        else:
            detail = f"{lease.spec.holder_version} holds the Lease {lease.metadata.key}"
            yield Finding(subject, Result.OK, detail)
    deployment = deployment_of(client, program)
    if deployment is None:
        if not leads:
            yield Finding(subject, Result.FAIL, "no Deployment, and no Lease is held", INSTALL)
        return
    config, problems = config_of(client, deployment)
    for problem in problems:
        yield Finding(subject, Result.WARN, f"it ignores {problem}", "correct controller.config")
    meta, status = deployment["metadata"], deployment.get("status", {})
    named = f"-n {meta['namespace']} deployment/{meta['name']}"
    wanted, available = deployment["spec"]["replicas"], status.get("availableReplicas", 0)
    if not wanted and not leads:
        yield Finding(
            subject, Result.FAIL, "it has 0 replicas", f"kubectl scale {named} --replicas=1"
        )
    elif available < wanted or status.get("unavailableReplicas"):
        detail = "; ".join(
            [f"{available} of {wanted} replicas are up", *_causes(client, deployment)]
        )
        remedy = f"mend what `kubectl events -n {meta['namespace']} --types=Warning` reports"
        yield Finding(subject, Result.WARN if leads else Result.FAIL, detail, remedy)
    elif not config.election and not leads:
        yield Finding(subject, Result.OK, "it runs without leader election")
    elif not leads:
        yield Finding(subject, Result.FAIL, "it runs, but holds no Lease", f"kubectl logs {named}")


def startup_taints(client: Client, modules: Sequence[Module]) -> Iterator[Finding]:
    keys = {each.spec.startup_taint for each in modules} - {""}
    if not (keys and (deployment := deployment_of(client, "kmm.manager"))):
        return
    listed = deployment["spec"]["template"]["spec"].get("tolerations", ())
    tolerations = msgspec.convert(listed, list[Toleration])
    if barred := [
        k for k in keys if not any(tolerates(t, Taint(k, "NoSchedule")) for t in tolerations)
    ]:
        detail = f"it cannot start on a node with the startupTaint {join_first(barred)}"
        remedy = "add that to controller.startupTaints, or upgrade the chart, which finds it"
        yield Finding("Manager", Result.WARN, detail, remedy)


def _container(deployment: Json) -> Json:
    return dict(deployment["spec"]["template"]["spec"]["containers"][0])


def _causes(client: Client, deployment: Json) -> list[str]:
    """Quote why its Pods are not made, not scheduled or not running."""
    conditions = deployment.get("status", {}).get("conditions", ())
    causes = [each["message"] for each in conditions if each["type"] == "ReplicaFailure"]
    selector = ",".join(map("=".join, deployment["spec"]["selector"]["matchLabels"].items()))
    for pod in client.list(PODS, deployment["metadata"]["namespace"], labels=selector):
        if not pod.ready:
            causes.append(failure_message(pod) or f"a Pod is {pod.status.phase}")
    return list(dict.fromkeys(causes))
