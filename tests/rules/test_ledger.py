"""What the findings say of each group. The spec is new:1, and old:1 came before it."""

import pytest

from informers.resource import Meta
from kmm import labels
from kmm.api.revision import Revision
from kmm.rules.module.ledger import Page, group_of, newest_first, page_of
from tests.rules.values import (
    GROUP,
    KERNEL,
    NEW,
    OLD,
    OTHER_GROUP,
    failed,
    image_of,
    mapping,
    node,
    passed,
    rolling,
    table,
    with_ledger,
)

LEDGERS = {
    # name: (the findings, newest first; what is good; what is safe; whether the spec is proven)
    "without findings nothing is safe": ([], None, None, False),
    "what has passed last is good": ([passed(NEW), passed(OLD)], "new:1", "new:1", True),
    "a failure leaves the earlier revision good": (
        [failed(NEW), passed(OLD)],
        "old:1",
        "old:1",
        False,
    ),
    "a failure outweighs an earlier pass": (
        [failed(NEW), passed(NEW), passed(OLD)],
        "old:1",
        "old:1",
        False,
    ),
    "and a pass an earlier failure": ([passed(NEW), failed(NEW)], "new:1", "new:1", True),
    "an undone edit finds its old pass, and still has a canary": (
        [passed(OLD), passed(NEW)],
        "old:1",
        "new:1",
        False,
    ),
    "another group's pass is no proof": (
        [passed(NEW, OTHER_GROUP), passed(OLD)],
        "old:1",
        "old:1",
        False,
    ),
    "nor does its failure undo one": (
        [failed(NEW, OTHER_GROUP), passed(NEW)],
        "new:1",
        "new:1",
        True,
    ),
    "a group with no good revision borrows one": ([passed(NEW, OTHER_GROUP)], None, "new:1", False),
    "but none that has failed since": (
        [failed(NEW, OTHER_GROUP), passed(NEW, OTHER_GROUP), passed(OLD, OTHER_GROUP)],
        None,
        "old:1",
        False,
    ),
    "nor one that has failed on it": ([passed(NEW, OTHER_GROUP), failed(NEW)], None, None, False),
}


@pytest.mark.parametrize(("findings", "good", "safe", "proven"), table(LEDGERS))
def test_ledger(findings, good, safe, proven):
    ledger = with_ledger(rolling(earlier=[OLD]), *findings).ledger
    assert [each and image_of(each) for each in (ledger.good(GROUP), ledger.safe(GROUP))] == [
        good,
        safe,
    ]
    assert ledger.is_proven(GROUP, NEW.current(node())) is proven


def test_specs_that_resolve_alike_share_their_proof():
    module = mapping({KERNEL: "old:1", "7.0": "seven:1"}, proven=[OLD])
    assert module.ledger.is_proven(GROUP, module.current(node()))


def test_another_instance_type_is_another_group():
    assert group_of(node()) == GROUP
    assert group_of(node(have={"node.kubernetes.io/instance-type": "p5"})) != GROUP


def test_of_two_findings_with_the_same_time_the_failure_counts():
    assert newest_first([passed(NEW), failed(NEW)]) == (failed(NEW), passed(NEW))


def test_a_spoilt_page_counts_as_lost():
    assert page_of(Revision(Meta(annotations={labels.LEDGER: "{"}), 1, NEW.snapshot)) == Page()
