"""The writes that bring a node's NodeModulesConfig to the plans of its Modules. Pure."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from controllers.node import actions
from informers.resource import Key, Meta
from informers.writes import Create, Delete, Patch, Write
from kmm import labels
from kmm.api.core import Json
from kmm.api.nmc import NMCS, Entry, NodeModulesConfig
from kmm.rules import names
from kmm.rules.node.model import NodePlan
from kmm.rules.rollout.snapshot import NodeSnapshot


class ConfigWrites(NamedTuple):
    writes: list[Write]
    creation: Create | None = None
    """Set if the config, which owns the node's Pods, does not exist yet."""


def plan_config(
    snapshot: NodeSnapshot, plans: Mapping[Key, NodePlan], needed_as_owner: Collection[Key]
) -> ConfigWrites:
    """The entries of Modules without a plan stay as they are."""
    nmc, node = snapshot.nmc, snapshot.node.metadata
    wanted = _merged(snapshot.wanted, {key: plan.wanted for key, plan in plans.items()})
    recorded = _merged(snapshot.recorded, {key: plan.recorded for key, plan in plans.items()})
    results = [a for key, plan in plans.items() for a in actions.of_result(snapshot, key, plan)]
    if not (wanted or recorded or needed_as_owner or (nmc and snapshot.own_pods)):
        removal = [Write(Delete(NMCS, nmc, if_unchanged=True), list(plans), results)] if nmc else []
        return ConfigWrites(removal)

    marks, spec = _labels(snapshot, wanted, recorded), {"modules": list(wanted.values())}
    subjects = _differing(snapshot.wanted, wanted) or list(plans)
    writes, creation = [], None
    if nmc is None:
        owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
        metadata = {"name": node.name, "labels": marks, "ownerReferences": [owner]}
        creation = Create(NMCS, {"metadata": metadata, "spec": spec})
        writes.append(Write(creation, list(plans)))
        nmc = NodeModulesConfig(Meta(node.name))
    else:
        have = nmc.metadata.labels
        stale = (label for label in have if label not in marks and names.module_in_use(label))
        changes: Json = dict.fromkeys(stale) | {label: "" for label in marks if label not in have}
        if changes or wanted != snapshot.wanted:
            body = {"metadata": {"labels": changes}, "spec": spec}
            writes.append(Write(Patch(NMCS, nmc, body), subjects))
    if changed := _differing(snapshot.recorded, recorded):
        status = {"status": {"modules": list(recorded.values())}}
        writes.append(Write(Patch(NMCS, nmc, status, status=True), changed, results))
    return ConfigWrites(writes, creation)


def _labels(
    snapshot: NodeSnapshot, wanted: dict[Key, Entry], recorded: dict[Key, Entry]
) -> dict[str, str]:
    # The label goes only after the entry has. What stays until a reboot holds no deletion up.
    in_status = {**snapshot.recorded, **recorded}.items()
    in_use = (key for key, e in in_status if not (e.keep_loaded and snapshot.resolve(key).gone))
    configured = {labels.module_configured(*key): "" for key in wanted}
    return configured | {labels.module_in_use(*key): "" for key in (*wanted, *in_use)}


def _merged(have: dict[Key, Entry], changes: dict[Key, Entry | None]) -> dict[Key, Entry]:
    return {key: entry for key, entry in {**have, **changes}.items() if entry}


def _differing(old: dict[Key, Entry], new: dict[Key, Entry]) -> list[Key]:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]
