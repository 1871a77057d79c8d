"""Why a node has its revision. The rows are in the order of `CHECKS`, whose first answer stands.

Unless a row says otherwise, the strategy is Rolling, the spec asks for new:1, and old:1 has passed.
"""

import pytest
from msgspec.structs import replace

from informers.resource import Key
from kmm import labels
from kmm.api.rollout import Failure
from kmm.rules.node.assignment import Assignment, Oops
from kmm.rules.node.model import Dependency, ModuleOnNode, Rival
from kmm.rules.rollout import assign as checks
from kmm.rules.rollout.assign import CHECKS, assign
from kmm.rules.rollout.case import gather
from kmm.rules.rollout.snapshot import plan_node
from kmm.rules.states import State
from tests.harness import build
from tests.rules.values import (
    KERNEL,
    KEY,
    NEW,
    OLD,
    OTHER_GROUP,
    READY,
    booted,
    draining,
    failed,
    failing,
    image_of,
    mapping,
    node,
    passed,
    reloading,
    rolling,
    serving,
    table,
    upgrading,
    with_ledger,
    with_loader,
    with_rollout,
)

OLDEST = rolling("oldest:1")
JOINS, JOINS_ON_7 = ModuleOnNode(node()), ModuleOnNode(node(kernel="7.0"))
RIVAL = Rival(Key("ns", "other"), "the kernel module gpu")
OPTS_OUT, VERSION = labels.skip_upgrade(*KEY), labels.version_module(*KEY)


def trying(**fields):
    return with_rollout(rolling(proven=[OLD], earlier=[OLDEST], **fields))


def found(*findings, **rollout):
    """The Module with these findings in its ledger, newest first."""
    return with_rollout(with_ledger(trying(), *findings), **rollout)


def moved_on_from(module, on_node):
    before_boot = module.current(on_node.node)
    assignment = Assignment(NEW.current(on_node.node), before_boot=before_boot)
    return replace(on_node, assignment=assignment)


def oopsed(on_node):
    oops = Oops(on_node.node.status.node_info.boot_id, "BUG")
    upgrade = replace(on_node.upgrade, oops=oops)
    return replace(on_node, assignment=replace(on_node.assignment, upgrade=upgrade))


WITH_PLUGIN = rolling("old:1", spec={"dra": build.dra()})
NEW_PLUGIN = {"dra": build.dra(image="plugin:2")}
ELSEWHERE = {"selector": {"other": "nodes"}}
NOT_MAPPED = with_rollout(mapping({"7.0": "new:1"}, proven=[OLD]))
PROVEN = found(passed(NEW), passed(OLD))
FAILED = found(failed(NEW), passed(OLD), failure=Failure("canary", "it broke"))
ABORTED = found(passed(NEW), passed(OLD), failure=Failure("", "it was aborted"), aborted=True)
FIRST_SPEC = with_rollout(NEW, has_served=False)
MANUAL = with_loader([OLD], image="new:1")
V1 = with_loader(image="old:1", version="1")
V2 = with_loader([V1], image="new:1", version="2")
MAPS_ONE, MAPS_TWO = mapping({KERNEL: "old:1"}), mapping({KERNEL: "old:1", "7.0": "seven:1"})
EDITS_7 = with_rollout(
    with_ledger(
        mapping({KERNEL: "old:1", "7.0": "seven:2"}, earlier=[MAPS_TWO]),
        passed(MAPS_TWO),
        passed(MAPS_TWO, OTHER_GROUP),
    )
)

ASSIGNMENTS = {
    # the check that answers: {name: (the Module, the node, the image that it should run)}
    checks.has_oopsed: {
        "after an oops not even the selector takes anything from a node": (
            trying(spec=ELSEWHERE, maxRemovals="100%"),
            oopsed(serving(OLD, assignment=upgrading(reloading(1)))),
            "new:1",
        ),
    },
    checks.joins_or_boots_while_frozen: {
        "a new node gets what has passed, though the spec is invalid": (
            trying(maxUnavailable="many"),
            JOINS,
            "old:1",
        ),
    },
    checks.is_not_selected: {
        "an invalid spec gives nothing to a group that has no good revision": (
            trying(maxUnavailable="many"),
            JOINS_ON_7,
            None,
        ),
        "nor to a node that its selector leaves out": (
            trying(spec=ELSEWHERE, maxUnavailable="many"),
            JOINS,
            None,
        ),
        "a node that the selector leaves out has nothing": (
            trying(spec=ELSEWHERE, maxRemovals="100%"),
            serving(OLD),
            None,
        ),
        "even in mid-upgrade": (
            trying(spec=ELSEWHERE, maxRemovals="100%"),
            serving(OLD, assignment=upgrading(reloading(1))),
            None,
        ),
    },
    checks.is_frozen: {
        "an invalid spec changes nothing": (
            mapping({KERNEL: ""}, maxUnavailable="many"),
            serving(OLD),
            "old:1",
        ),
    },
    checks.is_held_for_removal: {
        "a pause holds an edit of the selector": (
            trying(spec=ELSEWHERE, paused=True),
            serving(OLD),
            "old:1",
        ),
        "and so does maxRemovals": (trying(spec=ELSEWHERE, maxRemovals=1), serving(OLD), "old:1"),
    },
    checks.is_kept_off_by_a_taint: {
        "a taint keeps the driver off a new node": (
            trying(),
            ModuleOnNode(node(taint="repair")),
            None,
        ),
    },
    checks.is_upgrading: {
        "a drained node has the goal of its upgrade": (
            trying(),
            serving(OLD, assignment=upgrading(reloading(1))),
            "new:1",
        ),
    },
    checks.has_another_owner: {
        "a node gets no kernel module that another Module has there": (
            trying(),
            replace(JOINS, rival=RIVAL),
            None,
        ),
        "but keeps one that it has": (trying(), serving(OLD, rival=RIVAL), "old:1"),
    },
    checks.waits_for_its_version_label: {
        "a node whose label names the old version keeps that": (
            V2,
            serving(V1, node(READY, have={VERSION: "1"})),
            "old:1",
        ),
        "one without the label has nothing": (V2, serving(V1), None),
    },
    checks.has_no_mapping: {
        "a node keeps its driver when its mapping is lost": (NOT_MAPPED, serving(OLD), "old:1"),
        "and one that joins then gets its group's good one": (NOT_MAPPED, JOINS, "old:1"),
    },
    checks.would_lose_its_plugin: {
        "a node keeps its kernel module when the plugin is dropped": (
            with_rollout(rolling("old:1", proven=[WITH_PLUGIN])),
            serving(WITH_PLUGIN),
            "old:1",
        ),
    },
    checks.is_moved_by_its_administrator: {
        "under Manual a node gets the spec at once": (MANUAL, serving(OLD), "new:1"),
        "or as soon as its label names the spec's version": (
            V2,
            serving(V1, node(READY, have={VERSION: "2"})),
            "new:1",
        ),
    },
    checks.has_opted_out: {
        "a node that has opted out keeps even a driver that fails": (
            trying(),
            failing(OLDEST, node(OPTS_OUT)),
            "oldest:1",
        ),
    },
    checks.is_new_to_its_group: {
        "a node that joins gets its group's good revision": (trying(), JOINS, "old:1"),
        "also before the rollout has seen the edit": (rolling(proven=[OLD]), JOINS, "old:1"),
        "and while the spec has passed only in another group": (
            found(passed(NEW, OTHER_GROUP), passed(OLD)),
            JOINS,
            "old:1",
        ),
        "it gets the spec once that has passed in its own": (PROVEN, JOINS, "new:1"),
        "unless the rollout is aborted": (ABORTED, JOINS, "old:1"),
        "a new group takes the newest spec that is good somewhere": (PROVEN, JOINS_ON_7, "new:1"),
        "so a mapping for a new kernel needs no canary": (
            with_rollout(mapping({KERNEL: "old:1", "7.0": "seven:1"}, proven=[MAPS_ONE])),
            JOINS_ON_7,
            "seven:1",
        ),
        "unless the same edit changes the driver": (
            with_rollout(mapping({KERNEL: "new:1", "7.0": "seven:1"}, proven=[MAPS_ONE])),
            JOINS_ON_7,
            None,
        ),
        "a node that boots another kernel gets what is good there": (
            EDITS_7,
            booted(EDITS_7, "7.0"),
            "seven:1",
        ),
        "a Module that has never served gives the spec": (FIRST_SPEC, JOINS, "new:1"),
        "one that has lost its ledger gives nothing": (with_rollout(NEW), JOINS, None),
    },
    checks.has_nothing_to_lose: {
        "a first spec that fails is replaced at once": (FIRST_SPEC, failing(OLD), "new:1"),
        "a node that cannot load its own revision takes the good one": (
            trying(),
            failing(OLDEST),
            "old:1",
        ),
        "but never the unproven one": (trying(), failing(OLD), "old:1"),
        "a node does not load what has failed again after a boot": (FAILED, booted(NEW), "old:1"),
        "one that a boot has moved on goes back if that does not load": (
            PROVEN,
            moved_on_from(OLD, failing(NEW)),
            "old:1",
        ),
    },
    checks.moves_at_its_boot: {
        "a node that cannot be reloaded takes the proven spec when it boots": (
            PROVEN,
            booted(OLD, moves_at_boot=True),
            "new:1",
        ),
        "and gives it back then after an abort": (
            ABORTED,
            booted(NEW, moves_at_boot=True),
            "old:1",
        ),
    },
    checks.runs_the_spec: {
        "a node that runs the spec keeps it": (PROVEN, serving(NEW), "new:1"),
        "an edit of another kernel's mapping needs no turn": (EDITS_7, serving(MAPS_TWO), "old:1"),
    },
    checks.has_its_plugin_updated_in_place: {
        "with no strategy, an edit of the plugin alone needs no turn": (
            with_rollout(rolling("old:1", proven=[WITH_PLUGIN], spec=NEW_PLUGIN, strategy="")),
            serving(WITH_PLUGIN),
            "old:1",
        ),
    },
    checks.waits_for_its_turn: {
        "any other node keeps its own": (trying(), serving(OLDEST), "oldest:1"),
        "also when the spec has passed": (PROVEN, serving(OLD), "old:1"),
        "and through a boot": (PROVEN, booted(OLD), "old:1"),
        "and until its drain is over": (
            trying(),
            serving(OLD, assignment=upgrading(draining())),
            "old:1",
        ),
        "a pause keeps even a driver that fails": (
            trying(paused=True),
            failing(OLDEST),
            "oldest:1",
        ),
    },
}
ROWS = {name: (check, *row) for check, rows in ASSIGNMENTS.items() for name, row in rows.items()}


@pytest.mark.parametrize(("check", "module", "on_node", "image"), table(ROWS))
def test_assign(check, module, on_node, image):
    case = gather(module, on_node)
    assert next(each for each in CHECKS if each(case)) is check
    assert image_of(assign(module, on_node).revision) == image


def test_the_table_has_every_check_in_its_order():
    assert tuple(ASSIGNMENTS) == CHECKS


def test_an_edit_of_another_kernels_mapping_starts_nothing_here():
    plan = plan_node(EDITS_7, serving(MAPS_TWO))
    assert (plan.state, plan.turn, plan.steps) == (State.READY, None, ())


def test_a_pause_also_holds_an_edit_that_adds_a_dependency():
    needed = labels.ready("ns", "core")
    module = trying(paused=True, spec={"selector": build.SELECTOR | {needed: ""}})
    unloaded = Dependency(needed, Key("ns", "core"), loaded=False)
    plan = plan_node(module, serving(OLD, missing=(unloaded,)))
    assert (plan.state, plan.leaving, plan.labels) == (State.PAUSED, False, {})
