"""Checks what one Module needs of its namespace and its nodes."""

from collections.abc import Iterator, Sequence

from controllers.helpers.references import read_fault
from informers.client import Client
from informers.resource import Meta, Resource, Value
from informers.transport import ApiError
from kmm.api.core import NODES, PODS, Json, Node
from kmm.api.module import Module
from kmm.cli.doctor import installation
from kmm.cli.doctor.findings import Finding, Result, as_far_as_allowed
from kmm.manager.config import Config
from kmm.manifests.daemonset import daemon_set
from kmm.manifests.settings import KUBELET_ROOT_DIR
from kmm.manifests.worker_pod import worker_pod
from kmm.rules.module.references import PULL_SECRET, Referent, referents
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import snapshot_of
from kmm.rules.names import matches
from kmm.rules.text import join_first, truncate
from kmm.rules.validation.module_rules import problems

_ENFORCE = "pod-security.kubernetes.io/enforce"
# By a phrase in the server's refusal.
_REMEDIES = {
    "violates PodSecurity": f"kubectl label namespace {{}} {_ENFORCE}=privileged --overwrite",
    "insufficient quota to match these scopes": (
        "give {} a ResourceQuota whose scopeSelector has the PriorityClass system-node-critical"
    ),
    "exceeded quota": "raise that ResourceQuota in {}",
    "failed quota": "give {} a LimitRange with defaults for those resources",
}


class _SystemInfo(Value, frozen=True):
    os_image: str = ""
    kubelet_version: str = ""


class _SystemStatus(Value, frozen=True):
    node_info: _SystemInfo = _SystemInfo()


class System(Value, frozen=True):
    """What a Node says of its platform, which the manager has no use for."""

    metadata: Meta
    status: _SystemStatus = _SystemStatus()


SYSTEMS = Resource("", ("v1",), NODES.kind, NODES.plural, System)


def check(client: Client, module: Module, nodes: Sequence[Node]) -> list[Finding]:
    subject = str(module.metadata.key)
    if invalid := [module.unreadable] if module.unreadable else problems(module):
        return [Finding(subject, Result.FAIL, truncate(invalid[0]), "correct its spec")]
    checks = [_referent(client, module, each) for each in referents(module.spec)]
    checks.append(_pods(client, module, nodes))
    found = [finding for each in checks for finding in as_far_as_allowed(subject, each)]
    fine = Finding(subject, Result.OK, "its namespace admits its Pods, and has all that it names")
    return list(dict.fromkeys(found)) or [fine]


def platforms(client: Client, modules: Sequence[Module]) -> Iterator[Finding]:
    talos, k0s = [], []
    for node in client.list(SYSTEMS) if modules else ():
        specs = [m.spec for m in modules if matches(m.spec.selector, node.metadata.labels)]
        info = node.status.node_info
        if info.os_image.startswith("Talos") and any(spec.module_loader for spec in specs):
            talos.append(node.metadata.name)
        if "+k0s" in info.kubelet_version and any(spec.dra for spec in specs):
            k0s.append(node.metadata.name)
    if talos:
        detail = f"Talos lets no Pod load a kernel module, on {join_first(talos)}"
        yield Finding("Nodes", Result.FAIL, detail, "use a system extension and no moduleLoader")
    if k0s:
        config, _ = installation.config_of(
            client, installation.deployment_of(client, "kmm.manager")
        )
        if config.kubelet_root_dir == KUBELET_ROOT_DIR:
            detail = f"k0s has its own kubelet folder by default, on {join_first(k0s)}"
            remedy = "set controller.config.kubeletRootDir to /var/lib/k0s/kubelet"
            yield Finding("Nodes", Result.WARN, detail, remedy)


def _referent(client: Client, module: Module, referent: Referent) -> Iterator[Finding]:
    if fault := read_fault(client, module.metadata.namespace, referent):
        # An image may be public, or built already.
        may_work = referent.for_builds or referent.field == PULL_SECRET
        detail, _, remedy = fault.rpartition("; ")
        result = Result.WARN if may_work else Result.FAIL
        yield Finding(str(module.metadata.key), result, detail, remedy)


def _pods(client: Client, module: Module, nodes: Sequence[Node]) -> Iterator[Finding]:
    """A dry run meets Pod Security, the quotas and every other policy, whoever has set it up."""
    key = module.metadata.key
    examples = dict(_examples(module, nodes))
    if module.spec.module_loader and "worker" not in examples:
        detail = "no node has a kernel that it maps, so its worker was not tried"
        yield Finding(str(key), Result.UNKNOWN, detail, "add such a node, or a kernel mapping")
    for what, pod in examples.items():
        meta = {name: pod["metadata"].get(name, {}) for name in ("labels", "annotations")}
        body = {"metadata": meta | {"generateName": "kmm-doctor-"}, "spec": pod["spec"]}
        try:
            path = client.path(PODS, key.namespace)
            client.transport.request("POST", path, query={"dryRun": "All"}, body=body)
        except ApiError as error:
            if error.is_outage or 'cannot create resource "pods"' in str(error):
                raise
            if "error looking up service account" in str(error) and not _is_default(pod):
                continue  # That has a finding of its own.
            known = (remedy for phrase, remedy in _REMEDIES.items() if phrase in str(error))
            remedy = next(known, "allow that Pod in {}").format(key.namespace)
            cause = str(error).partition(" is forbidden: ")[2] or str(error)
            # Pod Security goes on to list every privilege of the Pod.
            cause = cause.partition('": ')[0] + '"' if "violates PodSecurity" in cause else cause
            yield Finding(
                str(key), Result.FAIL, f"its {what} is refused: {truncate(cause)}", remedy
            )


def _is_default(pod: Json) -> bool:
    return pod["spec"].get("serviceAccountName") in (None, "", "default")


def _examples(module: Module, nodes: Sequence[Node]) -> Iterator[tuple[str, Json]]:
    key, spec = module.metadata.key, module.spec
    resolved = ResolvedModule(key, module, (snapshot_of(spec),))
    for node in nodes if spec.module_loader else ():
        if entry := resolved.entry(resolved.current(node)):
            settings = Config().settings({})
            yield "worker", worker_pod("Load", entry, node, spec.image_repo_secret, settings)
            break
    if plugin := spec.dra or spec.device_plugin:
        made = daemon_set(key, spec, plugin, spec.version, has_loader=bool(spec.module_loader))
        yield "plugin", made["spec"]["template"]
