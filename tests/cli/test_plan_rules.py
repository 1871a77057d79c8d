"""What `kmm plan` makes of the manager's plan for one node, and of what is known of an image."""

import json

import pytest
from msgspec.structs import replace

from informers.resource import Meta
from kmm import labels
from kmm.api.core import NodeSpec, Reference, Taint
from kmm.api.images import ImageSpec, ImageState
from kmm.api.loader import Build
from kmm.api.nmc import NmcSpec, NmcStatus, NodeModulesConfig
from kmm.api.rollout import Rollout
from kmm.cli.plan.images import KnownImages
from kmm.cli.plan.nodes import change_on, turns
from kmm.cli.plan.proposal import applied_annotations, keeps_pause
from kmm.rules.rollout.admission import RolloutNodes
from kmm.rules.rollout.pending import Pending, PendingNodes, Urgency
from kmm.rules.rollout.removals import NO_LIMIT
from tests.harness import build
from tests.rules import values
from tests.rules.values import (
    GROUP,
    KEY,
    OTHER_GROUP,
    READY,
    module_of,
    rolling,
    table,
    with_loader,
    with_rollout,
)

V1, V2 = build.IMAGE, "new:1"
OLD, VERSIONED = with_loader(), with_loader(version="1")
ASKED = labels.version_module(*KEY)


def edit(image=V1, **spec):
    """As `kmm plan` passes it on, without its guard."""
    policy = {"strategy": "Manual", "maxRemovals": NO_LIMIT} | spec.pop("upgradePolicy", {})
    return module_of(earlier=[OLD], moduleLoader=build.loader(image), upgradePolicy=policy, **spec)


def roll(**policy):
    return with_rollout(rolling(V2, proven=[OLD], **policy))


def node(more=None, taint=None):
    found = values.node(READY)
    meta = replace(found.metadata, labels=found.metadata.labels | (more or {}))
    taints = (Taint(taint, "NoSchedule"),) if taint else ()
    return replace(found, metadata=meta, spec=NodeSpec(taints))


ON_REBOOT = {"upgradePolicy": {"strategy": "OnReboot"}}
TOLERANT = edit(tolerations=[{"key": "hot", "operator": "Exists"}])
CHANGES = {
    "the same spec": (OLD, OLD, node(), ("None", V1, "")),
    "a new image": (OLD, edit(V2), node(), ("Reload", V2, "")),
    "new parameters": (
        OLD,
        with_loader(modprobe={"moduleName": "gpu", "parameters": ["a=1"]}),
        node(),
        ("Reload", V1, ""),
    ),
    "a new plugin": (OLD, edit(dra=build.dra()), node(), ("StartPlugin", V1, "")),
    "another selector": (OLD, edit(selector={"a": "b"}), node(), ("Unload", "", "")),
    "no loader any more": (OLD, module_of(dra=build.dra()), node(), ("Unload", "", "")),
    "a lost mapping unloads nothing": (
        OLD,
        with_loader(kernelMappings=[{"literal": "1"}]),
        node(),
        ("None", "", "NoKernelMapping"),
    ),
    "a lost toleration": (TOLERANT, OLD, node(taint="hot"), ("Withdraw", V1, "")),
    "a version that the label does not ask for": (
        VERSIONED,
        with_loader([VERSIONED], image=V2, version="2"),
        node({ASKED: "1"}),
        ("Reload", V2, "WaitingForVersionLabel"),
    ),
    "one that it does": (
        VERSIONED,
        with_loader([VERSIONED], image=V2, version="2"),
        node({ASKED: "2"}),
        ("Reload", V2, ""),
    ),
    "OnReboot": (OLD, edit(V2, **ON_REBOOT), node(), ("Reload", V2, "WaitingForReboot")),
    "OnReboot, deselected": (
        OLD,
        edit(selector={"a": "b"}, **ON_REBOOT),
        node(),
        ("Unload", "", "KeptUntilReboot"),
    ),
    "a rollout": (OLD, roll(), node(), ("Reload", V2, "")),
    "a rollout by reboot": (OLD, roll(reload="Reboot"), node(), ("Reboot", V2, "")),
    "a rollout that passes the node over": (
        OLD,
        roll(),
        node(taint="x"),
        ("Reload", V2, "Skipped"),
    ),
    "a node that has opted out": (
        OLD,
        roll(),
        node({labels.skip_upgrade(*KEY): ""}),
        ("Reload", V2, "OptedOut"),
    ),
}


@pytest.mark.parametrize(("old", "new", "on", "expected"), table(CHANGES))
def test_the_change_on_a_node_that_has_the_driver(old, new, on, expected):
    wanted, loaded = NmcSpec((values.entry(old),)), NmcStatus((values.loaded(old),))
    config = NodeModulesConfig(Meta("n"), wanted, loaded)
    change = change_on(values.snapshot(on, config, old), values.snapshot(on, config, new), KEY)
    assert (change.action, change.to_image, change.held_by) == expected
    assert change.from_image == V1


@pytest.mark.parametrize(
    ("group_of_a", "order"),
    table({"one group": (GROUP, "cdba"), "each group has a canary": (OTHER_GROUP, "cadb")}),
)
def test_the_canary_is_an_idle_node_and_then_the_zones_follow_each_other(group_of_a, order):
    zones = {"a": "2", "b": "1", "c": "2", "d": "1"}
    pending = {name: Pending(Urgency.UPGRADE, zone, canary=True) for name, zone in zones.items()}
    nodes = RolloutNodes(pending=PendingNodes(pending), busy={"a", "b"})
    groups = dict.fromkeys(zones, GROUP) | {"a": group_of_a}
    assert list(turns(Rollout("", ""), nodes, groups)) == list(order)


OWNS_PAUSE = {"fieldsV1": {"f:spec": {"f:upgradePolicy": {"f:paused": {}}}}}
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
PAUSES = {
    "set by kmm rollout pause": (
        {},
        {"managedFields": [OWNS_PAUSE | {"operation": "Update"}]},
        True,
    ),
    "cleared by the manifest": ({"spec": {"upgradePolicy": {"paused": False}}}, {}, False),
    "set by the last manifest": (
        {},
        {"annotations": {LAST_APPLIED: '{"spec": {"upgradePolicy": {"paused": true}}}'}},
        False,
    ),
    "set by a server-side apply": (
        {},
        {"managedFields": [OWNS_PAUSE | {"operation": "Apply"}]},
        False,
    ),
}


@pytest.mark.parametrize(("document", "metadata", "stays"), table(PAUSES))
def test_whether_a_pause_outlasts_the_manifest(document, metadata, stays):
    assert keeps_pause(document, metadata) is stays


RETRY = labels.ROLLOUT_RETRY
OWNS_RETRY = {"fieldsV1": {"f:metadata": {"f:annotations": {f"f:{RETRY}": {}}}}}
RETRIES = {
    # name: (the manifest's annotations, who has set the stored retry, the retry afterwards)
    "a manifest's new retry counts": ({RETRY: "new"}, {}, "new"),
    "one that kmm rollout retry has set stays": (
        {},
        {"managedFields": [OWNS_RETRY | {"operation": "Update"}]},
        "stored",
    ),
    "one that the last manifest had goes": (
        {},
        {
            "annotations": {
                LAST_APPLIED: json.dumps({"metadata": {"annotations": {RETRY: "stored"}}})
            }
        },
        None,
    ),
    "also after a server-side apply": (
        {},
        {"managedFields": [OWNS_RETRY | {"operation": "Apply"}]},
        None,
    ),
}


@pytest.mark.parametrize(("manifest", "metadata", "retry"), table(RETRIES))
def test_which_annotations_a_manifest_leaves(manifest, metadata, retry):
    annotations = {RETRY: "stored"} | metadata.get("annotations", {})
    applied = applied_annotations(manifest, metadata | {"annotations": annotations})
    assert applied.get(RETRY) == retry


PREBUILT, BUILT = ImageSpec("i", "1"), ImageSpec("i", "1", Build(Reference("dockerfile")))
IMAGES = {
    "nobody has asked": ([PREBUILT], None, "", "Unchecked", ""),
    "the manager has found it": ([PREBUILT], ImageState("i", "Exists"), "", "Exists", ""),
    "a node runs it": ([PREBUILT], None, "i", "Exists", ""),
    "the registry did not answer": ([PREBUILT], ImageState("i", None, "EOF"), "", "Unchecked", ""),
    "the registry lacks it": (
        [PREBUILT],
        ImageState("i", "DoesNotExist"),
        "i",
        "Missing",
        "missing",
    ),
    "it will be built": ([BUILT], ImageState("i", "NeedsBuilding"), "", "Missing", ""),
    "its build fails": ([BUILT], ImageState("i", "NeedsBuilding", "gcc"), "", "Missing", "gcc"),
    "the edit changes the build that fails": (
        [replace(BUILT, build=Build(Reference("repaired")))],
        ImageState("i", "NeedsBuilding", "gcc"),
        "",
        "Missing",
        "",
    ),
    "two kernels share a built tag": (
        [BUILT, replace(BUILT, kernel_version="2")],
        None,
        "",
        "Unchecked",
        "KERNEL_FULL_VERSION",
    ),
}


@pytest.mark.parametrize(("needed", "state", "running", "presence", "obstacle"), table(IMAGES))
def test_what_is_known_of_an_image(needed, state, running, presence, obstacle):
    known = KnownImages({"i": state} if state else {}, frozenset([running]), [BUILT])
    assert known.describe(needed[0]).presence == presence
    assert [obstacle in each for each in known.obstacles(needed)] == ([True] if obstacle else [])
