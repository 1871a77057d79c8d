"""The small world as the manager's rules are given it."""

from functools import cache, lru_cache

import msgspec
from msgspec.structs import replace

from informers.resource import Key, Meta, Owner
from kmm import labels
from kmm.api import core
from kmm.api.module import Module, ModuleSpec, ModuleStatus
from kmm.api.nmc import NMCS, NmcSpec, NmcStatus, NodeModulesConfig
from kmm.api.revision import Revision
from kmm.api.worker_report import WorkerReport
from kmm.rules import taints
from kmm.rules.module.resolved import resolve_module
from kmm.rules.module.revisions import id_of, snapshot_of
from kmm.rules.node.assignment import encode
from kmm.rules.node.model import DeviceCount
from kmm.rules.pods import PullRequest
from kmm.rules.rollout.snapshot import Modules, NodeSnapshot
from kmm.rules.rollout.users import Workload
from tests.harness import build
from tests.search.world import BOOT, NAMES, REVISIONS

KEY, RESOURCE = Key("ns", "gpu"), "example.com/gpu"
GENERATION = 2
"""It never changes. An edit makes the status's generation an earlier one instead."""
PLUGIN_SELECTOR = {labels.ready(*KEY): "", labels.plugin_target(*KEY, "device-plugin"): ""}
_OF_MODULE = {labels.MODULE_NAME: KEY.name}
_JOB = Workload(core.Pod(Meta("job", "users")), frozenset([RESOURCE]))


@cache
def spec_of(revision, paused=False):
    """The budget has room for all nodes, so that only the canary's rules protect them."""
    policy = {"strategy": "Rolling", "maxUnavailable": len(NAMES), "paused": paused}
    manifest = build.module(
        moduleLoader=build.loader(f"gpu:{revision}"),
        devicePlugin=build.device_plugin(),
        upgradePolicy=policy | {"drain": "Wait", "resourceNames": [RESOURCE]},
    )
    return msgspec.convert(manifest["spec"], ModuleSpec)


SNAPSHOTS = {revision: snapshot_of(spec_of(revision)) for revision in REVISIONS}
_DAEMON_SET = core.DaemonSet(
    Meta(
        "plugin",
        KEY.namespace,
        labels=_OF_MODULE,
        annotations={labels.PLUGIN_REVISION: encode(id_of(SNAPSHOTS["v1"]).plugin)},
    ),
    core.DaemonSetSpec(
        core.LabelSelector(), core.Template(Meta(), core.TemplateSpec(PLUGIN_SELECTOR))
    ),
)


def revisions_of(stored):
    return [
        Revision(Meta(name, annotations={labels.LEDGER: encode(page)}), number, SNAPSHOTS[name])
        for name, number, page in stored.revisions
    ]


@lru_cache(20_000)
def resolved(stored):
    annotations = {labels.ROLLOUT_RETRY: str(stored.retries)}
    annotations |= {labels.ROLLOUT_ABORT: stored.abort} if stored.abort else {}
    meta = Meta(KEY.name, KEY.namespace, generation=GENERATION, annotations=annotations)
    module = Module(
        replace(meta, finalizers=(labels.MODULE_FINALIZER,)),
        spec_of(stored.spec, stored.paused),
        ModuleStatus(rollout=stored.rollout),
    )
    return resolve_module(KEY, module, revisions_of(stored), [_DAEMON_SET])


def snapshot(stored, machine):
    """Return all that the manager could read of a node, with no cache behind."""
    module, devices = resolved(stored), DeviceCount(int(machine.serves), int(machine.has_offered))
    modules = Modules(lambda _: module, lambda _: (), lambda _: (), devices=lambda *_: devices)
    node, config, pods = _node(machine), _config(machine), _pods(machine)
    return NodeSnapshot(node, config, pods, [_JOB] * machine.has_job, modules, is_live=True)


@lru_cache(20_000)
def _node(machine):
    annotations = dict(machine.annotations)
    if machine.assignment:
        annotations[labels.node_assignment(*KEY)] = encode(machine.assignment)
    meta = Meta(
        machine.name,
        labels=build.SELECTOR | dict(machine.labels),
        annotations=annotations,
        deletion_timestamp="now" if machine.is_leaving else None,
    )
    ready = core.Readiness("Ready", str(machine.up))
    return core.Node(
        meta,
        core.NodeSpec((taints.upgrade_taint(KEY),) * machine.is_tainted),
        core.NodeStatus(core.NodeInfo(machine.kernel, BOOT), (ready,)),
    )


def _config(machine):
    wanted, recorded = ((each,) if each else () for each in (machine.wanted, machine.recorded))
    exists = wanted or recorded or machine.worker or machine.pulled
    config = NodeModulesConfig(Meta(machine.name), NmcSpec(wanted), NmcStatus(recorded))
    return config if exists else None


@lru_cache(20_000)
def _pods(machine):
    makers = {_plugin: machine.has_plugin, _worker: machine.worker, _puller: machine.pulled}
    return [make(machine) for make, exists in makers.items() if exists]


def _plugin(machine):
    owner = Owner("apps/v1", "DaemonSet", "plugin", "", controller=True)
    meta = Meta("plugin", KEY.namespace, labels=_OF_MODULE, owner_references=(owner,))
    ready = core.Readiness("Ready", str(machine.plugin_is_ready))
    return core.Pod(
        meta, core.PodSpec(machine.name), core.PodStatus("Running", conditions=(ready,))
    )


def _worker(machine):
    worker = machine.worker
    meta = _own(machine, worker.action, {labels.WORKER_ENTRY: encode(worker.entry)})
    if worker.is_cancelled or worker.is_deleted:
        finalizers = () if worker.is_deleted else (labels.WORKER_FINALIZER,)
        marks = {"deletion_timestamp": "now", "deletion_grace_period_seconds": 30}
        meta = replace(meta, finalizers=finalizers, **marks)
    phase = "Failed" if worker.is_cancelled and machine.up else "Running"
    message = "" if worker.exit_code else WorkerReport(True, worker.found).encode().decode()
    ended = None if worker.exit_code is None else core.Terminated(worker.exit_code, "", message)
    container = core.ContainerStatus("worker", core.ContainerState(terminated=ended))
    phase = "Succeeded" if worker.exit_code == 0 else phase
    status = core.PodStatus(phase, container_statuses=(container,))
    return core.Pod(meta, core.PodSpec(machine.name), status)


def _puller(machine):
    images, check = machine.pulled.images, machine.pulled.check
    request = PullRequest({each.container: each.image for each in images}, GENERATION)
    checked = {labels.WORKER_ENTRY: encode(replace(check, boot_id=BOOT))} if check else {}
    meta = _own(machine, "Pull", {labels.PULLED_IMAGES: encode(request), **checked})
    return core.Pod(meta, core.PodSpec(machine.name), core.PodStatus("Succeeded"))


def _own(machine, action, annotations):
    return Meta(
        action,
        KEY.namespace,
        labels=_OF_MODULE | {labels.WORKER_ACTION: action},
        annotations=annotations,
        owner_references=(Owner("", NMCS.kind, machine.name, "", controller=True),),
    )
