"""The rules of `kmm rollout history`, `undo` and the notice about the Lease."""

from datetime import UTC, datetime

import click
import pytest

from controllers.runtime.election import Lease, LeaseSpec
from informers.resource import Meta
from kmm import labels
from kmm.api.revision import Revision
from kmm.api.rollout import Failure
from kmm.cli.history import entries_of
from kmm.cli.leader import vacancy_of
from kmm.cli.undo import choose, owner_of, with_revision
from kmm.rules.module.ledger import Finding, Page, Stop
from kmm.rules.module.resolved import resolve_module
from kmm.rules.node.assignment import encode
from tests.harness import build
from tests.rules.values import GROUP, KEY, ago, module_of, rolling, table


def revision(number, passed=None, failure=None, aborted=False):
    spec = rolling(f"gpu:{number}")
    finding = Finding(spec.revision_id, GROUP, bool(passed), ago(100 - number), "n")
    page = Page(
        () if passed is None else (finding,), failure and Stop(number, "", failure, aborted)
    )
    return Revision(Meta(annotations={labels.LEDGER: encode(page)}), number, spec.snapshot)


REVISIONS = [
    revision(1, passed=True),
    revision(2, passed=False, failure=Failure("n", "Unknown symbol")),
    revision(3, passed=True, failure=Failure("", "it was aborted"), aborted=True),
    revision(4),
    revision(5),
]


def module(revisions):
    return resolve_module(KEY, rolling("gpu:5").module, revisions)


def test_each_revision_has_its_change_and_its_outcome():
    entries = list(entries_of(module(REVISIONS), REVISIONS, None))
    outcomes = ["Proven", "Failed", "Aborted", "Superseded", "Unproven"]
    assert [each.outcome for each in entries] == outcomes
    assert "Unknown symbol" in entries[1].detail
    assert entries[1].changes == ("moduleLoader.container.containerImage: gpu:1 -> gpu:2",)


def test_undo_goes_to_the_named_revision_or_the_last_proven():
    assert choose(module(REVISIONS), REVISIONS, 2).revision == 2
    assert choose(module(REVISIONS), REVISIONS, 0).revision == 1
    with pytest.raises(click.ClickException, match="no revision 9; it has 1, 2, 3, 4, 5"):
        choose(module(REVISIONS), REVISIONS, 9)
    with pytest.raises(click.ClickException, match="no earlier revision"):
        choose(module(REVISIONS[4:]), REVISIONS[4:], 0)


TARGETS = {
    "its rollout has failed": (REVISIONS[1], "2 .Failed"),
    "it has failed as nodes were taken back to it": (revision(1, passed=False), "1 .Failed"),
    "it was aborted": (REVISIONS[2], "3 .Aborted"),
    "it was never proven": (REVISIONS[3], "4 .Superseded"),
}


@pytest.mark.parametrize(("target", "advice"), table(TARGETS))
def test_undo_refuses_a_doubtful_target_unless_it_is_named(target, advice):
    revisions = [target, REVISIONS[4]]
    with pytest.raises(click.ClickException, match=f"--to-revision can name one of {advice}"):
        choose(module(revisions), revisions, 0)
    assert choose(module(revisions), revisions, target.revision) == target


def test_undo_replaces_the_revision_whole_and_nothing_else():
    loader = build.loader("new:1", imagePullPolicy="Always", inTreeModulesToRemove=["x"])
    spec = {
        "selector": {},
        "moduleLoader": loader | {"serviceAccountName": "a"},
        "dra": build.dra(),
    }
    old = module_of(moduleLoader=build.loader(), devicePlugin=build.device_plugin()).snapshot
    restored = with_revision(spec, old)
    assert restored.keys() == {"selector", "moduleLoader", "devicePlugin"}
    container = restored["moduleLoader"]["container"]
    assert (container["containerImage"], container["imagePullPolicy"]) == (build.IMAGE, "Always")
    assert "inTreeModulesToRemove" not in container
    assert restored["moduleLoader"]["serviceAccountName"] == "a"
    assert "moduleLoader" not in with_revision(spec, module_of(dra=build.dra()).snapshot)


HELM = {"meta.helm.sh/release-name": "gpu"}
OWNERS = {
    "kubectl": ({"managedFields": [{"manager": "kubectl"}]}, ""),
    "Argo CD's annotation": ({"annotations": {"argocd.argoproj.io/tracking-id": "a"}}, "Argo CD"),
    "Argo CD's fields": ({"managedFields": [{"manager": "argocd-controller"}]}, "Argo CD"),
    "Flux through Helm": (
        {"labels": {"helm.toolkit.fluxcd.io/name": "a"}, "annotations": HELM},
        "Flux",
    ),
    "Helm": ({"annotations": HELM}, "Helm"),
    "an operator": ({"ownerReferences": [{"kind": "Driver", "name": "a"}]}, "the Driver a"),
}


@pytest.mark.parametrize(("metadata", "owner"), table(OWNERS))
def test_who_would_revert_an_undo(metadata, owner):
    assert owner_of(metadata) == owner


def lease(holder, second):
    return Lease(Meta("l", "ns"), LeaseSpec(holder, 15, 0, f"2030-01-01T00:00:{second:02}.5Z"))


LEASES = {
    "renewed in time": ([lease("a", 20)], None),
    "expired": ([lease("a", 10)], 10),
    "released": ([lease("", 29)], 29),
    "one of an earlier installation": ([lease("", 0), lease("a", 29)], None),
}


@pytest.mark.parametrize(("leases", "since"), table(LEASES))
def test_since_when_nobody_holds_the_lease(leases, since):
    vacancy = vacancy_of(leases, datetime(2030, 1, 1, 0, 0, 30, tzinfo=UTC))
    assert (vacancy and vacancy.since.second) == since
