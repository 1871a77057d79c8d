"""What the commits d887c1c and 98b96e2 stored in mid-rollout from old:1 to new:1.

The texts are as those wrote them, less an entry's tolerations.
"""

from dataclasses import replace as with_fields

import msgspec
import pytest
from msgspec.structs import replace

from controllers.state.earlier_formats import migrate_node, migrate_revision
from informers.resource import Meta
from kmm.api.module import ModuleStatus
from kmm.api.nmc import NmcSpec, NodeModulesConfig
from kmm.api.revision import Revision
from kmm.api.rollout import Failure
from kmm.rules.module.ledger import Stop, page_of
from kmm.rules.module.resolved import resolve_module
from kmm.rules.node.assignment import assignment_of
from kmm.rules.node.node_taints import with_annotations, with_upgrade_taint
from tests.rules.values import GROUP, KEY, NEW, OLD, READY, entry, image_of, node, rolling, table

MODULE = rolling(proven=[OLD])
REVISION, UPGRADE = (f"kmm.node.kubernetes.io/{each}.ns.gpu" for each in ("revision", "upgrade"))
OLD_ENTRY = """{"name":"gpu","namespace":"ns","serviceAccountName":"default","config":{
    "kernelVersion":"6.1.0","containerImage":"old:1","insecurePull":false,
    "modprobe":{"moduleName":"gpu","dirName":"/opt"},"imagePullPolicy":"IfNotPresent"},
    "revision":"49451d1dd3"}"""
HAS_OLD = '{"revision":{"driver":"49451d1dd3"},"selectorHash":"68ef56e1c2","admitted":true}'
HAS_NEW = '{"revision":{"driver":"0b76509ddc"},"selectorHash":"68ef56e1c2","admitted":true}'
STARTED = '"startedAt":"2030-01-01T11:59:55Z"'


def migrated(on, wanted, module=MODULE):
    config = NodeModulesConfig(Meta("n"), NmcSpec((entry(wanted),)))
    return migrate_node(on, config, lambda key: module)


def in_short(on):
    """Return the node's image, and its upgrade as (purpose, phase, goal, way back, failure)."""
    assignment = assignment_of(on, KEY)
    if not (upgrade := assignment and assignment.upgrade):
        return assignment and image_of(assignment.revision), None
    images, phase = map(image_of, (upgrade.goal, upgrade.fallback)), type(upgrade.phase).__name__
    failure = assignment.verdict and assignment.verdict.message
    return image_of(assignment.revision), (upgrade.purpose, phase, *images, failure)


def record(phase, more):
    return f"""{{"phase":"{phase}","revision":{{"driver":"0b76509ddc"}},
        "previous":{{"id":{{"driver":"49451d1dd3"}},"entry":{OLD_ENTRY}}},
        "attempt":"9b4bdfb18d","taintedAt":"2030-01-01T12:00:00Z",{more}}}"""


RELOADS = ("new:1", ("Upgrade", "Reloading", "new:1", "old:1", None))
ROLLS_BACK = ("old:1", ("Rollback", "Reloading", "old:1", "old:1", "it broke"))
ANNOTATIONS = {
    # name: (the annotation revision, the annotation upgrade, what is wanted, the assignment)
    "a node that waits for its turn": (HAS_OLD, None, OLD, ("old:1", None)),
    "one that drains": (
        HAS_OLD,
        record("Draining", '"devices":2'),
        OLD,
        ("old:1", ("Upgrade", "Draining", "new:1", "old:1", None)),
    ),
    "one that reloads": (HAS_NEW, record("Reloading", STARTED), NEW, RELOADS),
    "one that is verified starts that again": (HAS_NEW, record("Verifying", STARTED), NEW, RELOADS),
    "one that is rolled back": (
        HAS_OLD,
        record("Reloading", f'"rollingBack":true,"failure":"it broke",{STARTED}'),
        OLD,
        ROLLS_BACK,
    ),
    "one that is done": (HAS_NEW, record("Done", STARTED), NEW, ("new:1", None)),
    "a spoilt annotation counts as lost": ("{", None, OLD, (None, None)),
}


@pytest.mark.parametrize(("revision", "upgrade", "wanted", "expected"), table(ANNOTATIONS))
def test_a_node_of_98b96e2(revision, upgrade, wanted, expected):
    after = migrated(with_annotations(node(READY), {REVISION: revision, UPGRADE: upgrade}), wanted)
    assert in_short(after) == expected
    assert not after.metadata.annotations.keys() & {REVISION, UPGRADE}
    assert migrated(after, wanted) is after


def test_a_proof_of_98b96e2_lets_any_group_take_the_revision():
    proof = {"kmm.node.kubernetes.io/proven": "2030-01-01T00:00:00.000000+00:00"}
    old, new = Revision(Meta(annotations=proof), 1, OLD.snapshot), Revision(Meta(), 2, NEW.snapshot)
    module = resolve_module(KEY, NEW.module, [*map(migrate_revision, (old, new))])
    assert image_of(module.ledger.safe(GROUP)) == "old:1"


def test_a_rollout_that_98b96e2_has_stopped_stays_so():
    progress = """{"number":2,"rollout":{"revision":"0b76509ddc","attempt":"9b4bdfb18d",
        "canaryPassed":false,"nodes":[],"failure":{"node":"n","message":"it broke"},"aborted":false,
        "pluginRevision":"","hasServed":true,"canary":"","nextWindow":null,"observedGeneration":2}}"""
    meta = Meta(annotations={"kmm.node.kubernetes.io/rollout-progress": progress})
    stop = page_of(migrate_revision(Revision(meta, 2, NEW.snapshot))).stop
    assert stop == Stop(2, NEW.attempt, Failure("n", "it broke"))


def status(phase, more, failure="null"):
    return f"""{{"rollout":{{"revision":"0b76509ddc","attempt":"9b4bdfb18d","canaryPassed":false,
        "nodes":[{{"node":"n","phase":"{phase}","previous":{OLD_ENTRY},
        "fencedAt":"2030-01-01T11:59:55Z",{more}}}],"failure":{failure}}}}}"""


STATUSES = {
    "a node that only drains is left to adoption": (
        status("Draining", '"devices":2'),
        OLD,
        (None, None),
    ),
    "one that reloads": (status("Reloading", STARTED), NEW, RELOADS),
    "one that is rolled back": (
        status("Reloading", f'"rollingBack":true,{STARTED}', '{"node":"n","message":"it broke"}'),
        OLD,
        ROLLS_BACK,
    ),
}


@pytest.mark.parametrize(("text", "wanted", "expected"), table(STATUSES))
def test_a_node_of_d887c1c(text, wanted, expected):
    stored = replace(MODULE.module, status=msgspec.json.decode(text, type=ModuleStatus))
    tainted = with_upgrade_taint(node(), KEY, wanted=True)
    assert in_short(migrated(tainted, wanted, with_fields(MODULE, module=stored))) == expected
