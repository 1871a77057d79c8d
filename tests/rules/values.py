"""The values that the rules' tests are made of."""

from dataclasses import replace as with_fields
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from msgspec.structs import replace

from informers.resource import Key, Meta
from kmm import labels
from kmm.api.core import Node, NodeInfo, NodeSpec, NodeStatus, Pod, PodStatus, Readiness, Taint
from kmm.api.module import Module, ModuleSpec, ModuleStatus
from kmm.api.rollout import Rollout
from kmm.rules.module.ledger import Finding, Group
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import snapshot_of
from kmm.rules.node.assignment import (
    Assignment,
    Baseline,
    Draining,
    NodeUpgrade,
    Purpose,
    Reloading,
    Verifying,
)
from kmm.rules.node.model import ModuleOnNode
from kmm.rules.pods import Worker
from kmm.rules.rollout.snapshot import Modules, NodeSnapshot
from tests.harness import build
from tests.model import kubelet

KEY, KERNEL, READY = Key("ns", "gpu"), "6.1.0", labels.ready("ns", "gpu")
GROUP, OTHER_GROUP = Group(KERNEL, "amd64"), Group("7.0", "amd64")
NOW = datetime(2030, 1, 1, 12, tzinfo=UTC)


def ago(seconds):
    return NOW - timedelta(seconds=seconds)


def table(rows):
    """Each row's name is the rule that it shows."""
    return [pytest.param(*row, id=name) for name, row in rows.items()]


def module_of(name="gpu", earlier=(), proven=(), annotations=None, **fields):
    """`earlier` and `proven` are Modules whose specs this one had before, newest first."""
    spec = msgspec.convert(build.module(name, **fields)["spec"], ModuleSpec)
    meta = Meta(name, "ns", generation=2, finalizers=(labels.MODULE_FINALIZER,))
    module = Module(replace(meta, annotations=annotations or {}), spec)
    snapshots = (snapshot_of(spec), *(each.snapshot for each in (*earlier, *proven)))
    return with_ledger(ResolvedModule(meta.key, module, snapshots), *map(passed, proven))


def passed(module, group=GROUP):
    return Finding(module.revision_id, group, True, NOW, "canary")


def failed(module, group=GROUP):
    return Finding(module.revision_id, group, False, NOW, "canary")


def with_ledger(module, *findings):
    """The findings come newest first, and are dated so."""
    dated = (replace(each, at=ago(3600 + age)) for age, each in enumerate(findings))
    return with_fields(module, findings=tuple(dated))


def with_loader(earlier=(), **container):
    return module_of(
        earlier=earlier,
        moduleLoader=build.loader(**container),
        upgradePolicy={"strategy": "Manual"},
    )


def rolling(image="new:1", proven=(), spec=None, annotations=None, earlier=(), **policy):
    fields = {
        "moduleLoader": build.loader(image),
        "upgradePolicy": {"strategy": "Rolling", **policy},
    }
    return module_of("gpu", earlier, proven, annotations, **fields | (spec or {}))


def mapping(images, **fields):
    """A rolling Module with an image for each of some kernels."""
    mappings = [{"literal": kernel, "containerImage": image} for kernel, image in images.items()]
    return rolling(spec={"moduleLoader": build.loader(kernelMappings=mappings)}, **fields)


def with_rollout(module, **fields):
    """Return the Module with a status.rollout that is about its present spec."""
    plugin = module.revision_id.plugin
    rollout = Rollout(
        module.revision_id.driver,
        module.attempt,
        plugin_revision=plugin.spec_hash if plugin else "",
        observed_generation=module.module.metadata.generation,
    )
    stored = replace(module.module, status=ModuleStatus(rollout=replace(rollout, **fields)))
    return with_fields(module, module=stored)


def node(*more_labels, kernel=KERNEL, pressure=None, taint=None, up=True, have=None):
    conditions = (
        Readiness("Ready", str(up), "2030-02"),
        *([Readiness(pressure, "True")] if pressure else []),
    )
    have = build.SELECTOR | dict.fromkeys(more_labels, "") | (have or {})
    meta = Meta("n", labels=have | {"kubernetes.io/arch": GROUP.architecture})
    spec = NodeSpec((Taint(taint, "NoSchedule"),) if taint else ())
    return Node(meta, spec, NodeStatus(NodeInfo(kernel + "+", "boot"), conditions))


def entry(module):
    return module.entry(module.current(node()))


def loaded(module):
    return replace(entry(module), boot_id="boot")


OLD, NEW = rolling("old:1"), rolling("new:1")


def assigned(module, **fields):
    """What a node has stored once it has loaded the Module's driver."""
    seen_with = {"selector_hash": module.selector_hash, "tolerations": module.spec.pod_tolerations}
    return Assignment(module.current(node()), **{"boot_id": "boot", **seen_with, **fields})


def serving(module, on=None, **more):
    parts = {"assignment": assigned(module), **more}
    return ModuleOnNode(on or node(READY), entry(module), loaded(module), **parts)


def failing(module, on=None, **more):
    """Its loader has failed."""
    worker = Worker(Pod(Meta(), status=exited(1)), "Load", loaded(module))
    parts = {"assignment": assigned(module, boot_id=""), **more}
    return ModuleOnNode(on or node(), entry(module), worker=worker, **parts)


def booted(module, kernel=KERNEL, **more):
    """It served in its last boot."""
    parts = {"assignment": assigned(module, boot_id="earlier"), **more}
    record = replace(loaded(module), boot_id="earlier")
    return ModuleOnNode(node(READY, kernel=kernel), entry(module), record, **parts)


def draining(seconds=0):
    return Draining(ago(seconds))


def reloading(seconds, paused=None):
    return Reloading(ago(seconds), ago(seconds), None if paused is None else ago(paused))


def verifying(seconds, healthy=None):
    healthy_since = None if healthy is None else ago(healthy)
    return Verifying(ago(seconds), ago(seconds), healthy_since=healthy_since)


def upgrading(phase, goal=NEW, fallback=OLD, purpose=Purpose.UPGRADE, before=None, **fields):
    """The assignment of a node in a phase of its upgrade. It has the goal once it is drained."""
    revisions = (each.current(node()) for each in (goal, fallback))
    upgrade = NodeUpgrade(purpose, *revisions, NEW.attempt, ago(700), phase, before or Baseline())
    runs = fallback if isinstance(phase, Draining) else goal
    return replace(assigned(runs, upgrade=upgrade), **fields)


def image_of(revision):
    return revision.config and revision.config.container_image


def exited(code):
    status = {name: value for name, value in kubelet.exited(code).items() if value is not None}
    return msgspec.convert(status, PodStatus)


def snapshot(on, config, *modules):
    by_key = {each.key: each for each in modules}

    def dependents_of(key):
        return [m.key for m in modules if any(d.module == key for d in m.dependencies.values())]

    return NodeSnapshot(on, config, [], [], Modules(by_key.get, dependents_of, lambda _: by_key))
