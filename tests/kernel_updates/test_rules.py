"""What is done about a node's coming kernel. The node runs 6.1.0, and has installed 7.0."""

from dataclasses import replace as with_fields
from datetime import timedelta

import msgspec
import pytest
from msgspec.structs import replace

from informers.resource import Key, Meta
from kmm import labels
from kmm.api.core import NodeSpec, Pod, PodSpec, PodStatus, Readiness
from kmm.api.images import ImageState
from kmm.api.rollout import Failure
from kmm.api.worker_report import Fault, Finding, WorkerReport
from kmm.rules.coming_kernels import KernelRecord, KernelState, Preparation, record_of
from kmm.rules.kernel_updates import overview
from kmm.rules.kernel_updates.node_plan import plan_kernels
from kmm.rules.kernel_updates.preparation import RETRY_SECONDS, Preparer
from kmm.rules.node.assignment import Purpose, encode
from kmm.rules.node.model import ModuleOnNode
from kmm.rules.rollout.assign import assign
from kmm.rules.states import State
from tests.harness import build
from tests.rules import values
from tests.rules.values import KERNEL, KEY, NOW, READY, ago, node, serving, table, with_rollout

COMING = "7.0"
UPDATES = {"prepare": True, "holdReboots": "72h"}
BUILT = {"build": {"dockerfileConfigMap": {"name": "recipe"}}}
EXISTS, BROKEN = {"status": "Exists"}, {"status": "NeedsBuilding", "message": "no member 'x'"}


def module(name="old", proven=None, loader=(), updates=UPDATES, rollout=(), **policy):
    """It has passed, unless another has."""
    fields = {"moduleLoader": build.loader(f"{name}:$KERNEL_VERSION", **dict(loader))}
    made = values.rolling(
        spec=fields | {"kernelUpdates": updates}, earlier=filter(None, [proven]), **policy
    )
    return with_rollout(values.with_ledger(made, values.passed(proven or made)), **dict(rollout))


def having(resolved, **states):
    images = (ImageState(f"{name}:{COMING}", **state) for name, state in states.items())
    return with_fields(resolved, images=tuple(images))


def with_record(view, record, key=KEY):
    notes = {labels.coming_kernels(*key): encode(record)}
    metadata = replace(view.node.metadata, annotations=notes)
    return replace(view, node=replace(view.node, metadata=metadata))


def serving_the_oldest(resolved):
    container = resolved.snapshots[-1].container
    return serving(
        values.rolling(spec={"moduleLoader": {"container": msgspec.to_builtins(container)}})
    )


def plan(resolved, view=None, pods=(), installed=(KERNEL, COMING), now=NOW, managed=False):
    return plan_kernels(Preparer(resolved, view or serving(OLD), pods, now, managed), installed)


OLD, OLD_BUILT = having(module(), old=EXISTS), module(loader=BUILT)
ONLY_6 = {"kernelMappings": [{"regexp": "^6"}]}
CONTENT = plan(OLD).record.kernels[0].content


@pytest.mark.parametrize(
    ("resolved", "state", "image"),
    table(
        {
            "an image that exists is pulled": (OLD, "Pulling", "old:7.0"),
            "it is looked for first": (module(), "WaitingForImage", "old:7.0"),
            "no node asks for a missing one": (
                having(module(), old={"status": "DoesNotExist"}),
                "ImageFailed",
                "old:7.0",
            ),
            "a node may reach a registry that another cannot": (
                having(module(), old={"message": "could not ask the registry"}),
                "Pulling",
                "old:7.0",
            ),
            "a build is awaited": (
                having(OLD_BUILT, old={"status": "NeedsBuilding"}),
                "WaitingForImage",
                "old:7.0",
            ),
            "a build fails": (having(OLD_BUILT, old=BROKEN), "ImageFailed", "old:7.0"),
            "no mapping matches": (module(loader=ONLY_6), "NoKernelMapping", ""),
            "an unproven edit is not what the node gets": (
                having(module("new", OLD), old=EXISTS, new=EXISTS),
                "Pulling",
                "old:7.0",
            ),
            "a proven one is": (
                values.with_ledger(
                    new := having(module("new", OLD), new=EXISTS), values.passed(new)
                ),
                "Pulling",
                "new:7.0",
            ),
            "under OnReboot it is the spec": (
                having(module("new", OLD, strategy="OnReboot"), new=EXISTS),
                "Pulling",
                "new:7.0",
            ),
            "an edit that mends the build need not wait for its canary": (
                having(module("new", OLD_BUILT, BUILT), old=BROKEN, new=EXISTS),
                "Pulling",
                "new:7.0",
            ),
            "unless the rollout is paused": (
                having(module("new", OLD_BUILT, BUILT, paused=True), old=BROKEN, new=EXISTS),
                "ImageFailed",
                "old:7.0",
            ),
            "only a paused edit has a mapping": (
                having(module("new", module(loader=ONLY_6), paused=True), new=EXISTS),
                "NoRevision",
                "",
            ),
        }
    ),
)
def test_which_image_is_prepared_and_what_it_waits_for(resolved, state, image):
    planned = plan(resolved, serving_the_oldest(resolved))
    [found] = planned.record.kernels
    assert (found.kernel, found.state, found.image) == (COMING, state, image)
    assert [entry.config.container_image for _, entry in planned.start] == [image] * (
        state == "Pulling"
    )
    assert planned.record.held_since == NOW


def test_a_spoke_waits_for_its_hub():
    missing = having(module(), old={"status": "DoesNotExist"})
    assert plan(missing, managed=True).record.kernels[0].state == "WaitingForImage"


def pod(phase, init, worker=None, **status):
    containers = {
        "initContainerStatuses": [{"name": "image-extractor", **init}] if init else [],
        "containerStatuses": [{"name": "worker", **worker}] if worker else [],
    }
    meta = Meta("p", labels={labels.PREPARES_KERNEL: CONTENT}, creation_timestamp=f"{ago(9)}")
    status = msgspec.convert({"phase": phase, **containers, **status}, PodStatus)
    return Pod(meta, PodSpec("n", "default"), status)


def ended(code=0, message=""):
    state = {"exitCode": code, "message": message, "finishedAt": "2030-01-01T11:59:59Z"}
    return {"imageID": "sha256:1", "state": {"terminated": state}}


def waiting(reason, message=""):
    return {"state": {"waiting": {"reason": reason, "message": message}}}


FINDING = WorkerReport(findings=(Finding(Fault.IMAGE, "unknown symbol x"),)).encode().decode()
PASSED = pod("Succeeded", ended(), ended(0, "{}"))
REFUSED = pod("Pending", waiting("ErrImagePull", "403"))


def after(*pods, view=None):
    """Return the node with the record that these Pods have led to."""
    view = view or serving(OLD)
    return with_record(view, plan(OLD, view, pods).record)


@pytest.mark.parametrize(
    ("found", "state", "message"),
    table(
        {
            "it starts": (pod("Pending", waiting("PodInitializing")), "Pulling", ""),
            "it passes": (PASSED, "Prepared", ""),
            "it finds a fault": (
                pod("Succeeded", ended(), ended(0, FINDING)),
                "CheckFailed",
                "symbol",
            ),
            "the image has no shell": (
                pod("Failed", ended(128, "no /bin/sh")),
                "CheckFailed",
                "sh",
            ),
            "the pull is refused": (REFUSED, "PullFailed", "403"),
            "the kubelet rejects it": (pod("Failed", {}, reason="OutOfpods"), "PullFailed", "pods"),
        }
    ),
)
def test_what_the_pod_shows_stands_and_the_pod_stays(found, state, message):
    planned = plan(OLD, pods=[found])
    assert (planned.record.kernels[0].state, planned.keep, planned.start) == (state, [found], [])
    assert message in planned.record.kernels[0].message
    assert (planned.record.held_since is None) == (state == "Prepared")


@pytest.mark.parametrize("cause", ["", ": ErrImagePull: 403"])
def test_the_kubelets_back_off_changes_no_record(cause):
    backing_off = pod("Pending", waiting("ImagePullBackOff", f'Back-off pulling image "a"{cause}'))
    view = after(REFUSED)
    assert plan(OLD, view, [backing_off]).record == record_of(view.node, KEY)


def test_a_rejected_pod_is_replaced_later_and_a_refused_pull_when_a_secret_is_added():
    rejected = pod("Failed", {}, reason="OutOfpods")
    assert plan(OLD, pods=[rejected], now=NOW + timedelta(seconds=RETRY_SECONDS)).keep == []
    spec = msgspec.convert(
        msgspec.to_builtins(OLD.spec) | {"imageRepoSecret": {"name": "s"}}, type(OLD.spec)
    )
    with_secret = with_fields(OLD, module=replace(OLD.module, spec=spec))
    assert (plan(with_secret, pods=[REFUSED]).keep, plan(with_secret, pods=[PASSED]).keep) == (
        [],
        [PASSED],
    )


@pytest.mark.parametrize(("cordoned", "starts"), [(False, 1), (True, 0)])
def test_a_deleted_pod_holds_no_reboot_and_comes_back_unless_the_node_is_drained(cordoned, starts):
    view = after(PASSED)
    planned = plan(OLD, replace(view, node=replace(view.node, spec=NodeSpec((), cordoned))))
    assert (planned.record, len(planned.start)) == (record_of(view.node, KEY), starts)


def test_a_pull_that_a_drain_has_ended_says_so_until_the_node_is_uncordoned():
    def next_pass(view, cordoned):
        view = replace(view, node=replace(view.node, spec=NodeSpec((), cordoned)))
        planned = plan(OLD, view)
        return (
            with_record(view, planned.record),
            planned.record.kernels[0].state,
            len(planned.start),
        )

    view, seen = after(), []
    for cordoned in (True, True, False):
        view, *outcome = next_pass(view, cordoned)
        seen.append(outcome)
    assert seen == [["WaitingForNode", 0], ["WaitingForNode", 0], ["Pulling", 1]]


@pytest.mark.parametrize(
    ("status", "since", "state"),
    [
        ("True", "11:00", "WaitingForNode"),
        ("False", "12:00", "WaitingForNode"),
        ("False", "11:00", "Prepared"),
    ],
)
def test_disk_pressure_may_have_cost_the_image(status, since, state):
    view, pressure = after(PASSED), Readiness("DiskPressure", status, f"2030-01-01T{since}:00Z")
    view = replace(
        view, node=replace(view.node, status=replace(view.node.status, conditions=(pressure,)))
    )
    planned = plan(OLD, view, [PASSED])
    assert (planned.record.kernels[0].state, bool(planned.keep)) == (state, state == "Prepared")


def test_a_booted_kernels_image_is_kept_until_it_has_loaded():
    record = record_of(after(PASSED).node, KEY)
    booted = with_record(values.booted(OLD, COMING), record)
    assert plan(OLD, booted, [PASSED])[:2] == (record, [PASSED])
    assert [each.image for each in overview.images(OLD, [booted.node])] == ["old:7.0"]
    assert overview.overview(OLD, [booted.node]).nodes == {}
    loaded = replace(booted, assignment=replace(booted.assignment, boot_id="boot"))
    assert plan(OLD, loaded, [PASSED])[:2] == (KernelRecord(), ())


def test_a_hold_expires_and_no_further_kernel_prolongs_it():
    view = after(REFUSED)
    assert plan(OLD, view, [REFUSED], now=NOW + timedelta(hours=71)).retry_after == 3600
    late = plan(OLD, view, installed=(COMING, "7.1"), now=NOW + timedelta(hours=72))
    assert (late.record.held_since, late.record.hold_expired, late.retry_after) == (NOW, True, None)
    longer = having(module(updates=UPDATES | {"holdReboots": "96h"}), old=EXISTS)
    again = plan(longer, with_record(view, late.record), now=NOW + timedelta(hours=73))
    assert (again.record.held_since, again.record.hold_expired) == (NOW, False)


@pytest.mark.parametrize("start", [NOW + timedelta(days=1), NOW.replace(9999, 12, 31)])
def test_a_start_in_the_future_prolongs_no_hold(start):
    view = with_record(serving(OLD), replace(plan(OLD).record, held_since=start))
    assert plan(OLD, view).retry_after == 72 * 3600


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        ("7.0.4-1.azl3", "Azure Linux: add a mapping"),
        ("7.0.0-9-generic", "Ubuntu: add a mapping"),
        ("7.0.0-9-powerpc64le", "Debian: add a mapping"),
        ("7.0.4-0-lts", "Alpine: it has no DKMS"),
        ("7.0.4-1-lts", ""),
        ("7.0.4-2-cachyos", ""),
    ],
)
def test_a_kernel_without_a_mapping_has_its_distribution_named_if_that_is_certain(kernel, named):
    resolved = module(loader=ONLY_6)
    [coming] = plan(resolved, serving(resolved), installed=[kernel]).record.kernels
    running = assign(resolved, ModuleOnNode(node(kernel=kernel))).reason
    assert coming.message == running.detail
    unmapped, _, advice = running.detail.partition("; it is a kernel of ")
    assert unmapped == f"no kernel mapping matches {kernel}"
    assert advice.startswith(named) if named else not advice


@pytest.mark.parametrize(
    ("resolved", "view", "installed", "is_held"),
    table(
        {
            "a watcher that restarts lifts no hold": (OLD, after(REFUSED), None, True),
            "removing the kernel does": (OLD, after(REFUSED), [KERNEL], False),
            "so does unsetting it": (
                module(updates={"prepare": True}),
                after(REFUSED),
                None,
                False,
            ),
            "and turning it all off": (module(updates=None), after(REFUSED), None, False),
            "only the newest kernel counts": (OLD, after(PASSED), ["6.5", COMING], False),
            "another flavour is not booted by itself": (OLD, None, [f"{KERNEL}-rt"], False),
            "a node without the driver has nothing to lose": (
                module(loader={"kernelMappings": [{"literal": "5.0"}]}),
                ModuleOnNode(node()),
                [COMING],
                False,
            ),
        }
    ),
)
def test_who_is_held(resolved, view, installed, is_held):
    assert (
        bool(plan(resolved, view, [PASSED] * (not is_held), installed).record.held_since) == is_held
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{",
        "[]",
        '{"kernels":[{"kernel":"7.0; rm","state":"Pulling"}]}',
        '{"heldSince":"2030-01-01T00:00:00"}',
    ],
)
def test_a_spoilt_record_is_rebuilt(text):
    view = serving(OLD)
    metadata = replace(view.node.metadata, annotations={labels.coming_kernels(*KEY): text})
    assert plan(OLD, replace(view, node=replace(view.node, metadata=metadata))) == plan(OLD)


def test_a_builds_log_is_in_the_condition_and_not_on_the_node():
    broken = having(OLD_BUILT, old=BROKEN)
    view = with_record(serving(broken), plan(broken, serving(broken)).record)
    assert "member" not in str(view.node)
    lines = overview.findings(overview.overview(broken, [view.node]), 0)
    [condition] = overview.with_condition(broken, (), lines, "now")
    assert (condition.status, condition.reason) == ("False", "ImageFailed")
    assert condition.message.splitlines() == [
        "ImageFailed: 1 node: n (7.0: old:7.0: no member 'x')",
        "RebootsHeld: n; the first until 2030-01-04T12:00:00Z",
    ]
    assert overview.with_condition(module(updates=None), [condition], lines, "now") == ()


@pytest.mark.parametrize(("unwatched", "status"), [(None, "Unknown"), (2, "Unknown"), (0, "True")])
def test_the_condition_is_true_only_if_every_node_has_reported(unwatched, status):
    lines = overview.findings(overview.overview(OLD, [after(PASSED).node]), unwatched)
    assert overview.with_condition(OLD, (), lines, "now")[0].status == status


ABORTED = {"aborted": True, "failure": Failure("", "aborted")}


@pytest.mark.parametrize(
    ("resolved", "runs", "state", "purpose"),
    table(
        {
            "a reboot waits": (module("new", OLD, reload="Reboot"), OLD, "ImageFailed", None),
            "also for a build": (module("new", OLD, reload="Reboot"), OLD, "WaitingForImage", None),
            "until it is prepared": (
                module("new", OLD, reload="Reboot"),
                OLD,
                "Prepared",
                Purpose.UPGRADE,
            ),
            "an unload does not": (module("new", OLD), OLD, "ImageFailed", Purpose.UPGRADE),
            "nor does the way back": (
                module("new", OLD, reload="Reboot", rollout=ABORTED),
                module("new"),
                "ImageFailed",
                Purpose.TAKE_BACK,
            ),
        }
    ),
)
def test_a_rollout_reboots_no_node_into_a_kernel_that_any_module_lacks(
    resolved, runs, state, purpose
):
    record = KernelRecord((Preparation(COMING, KernelState(state)),), has_driver=True)
    decision = assign(
        resolved, with_record(serving(runs, node(READY)), record, Key("other", "nic"))
    )
    assert (decision.turn and decision.turn.purpose) == purpose
    if purpose is None:
        assert decision.reason.state is State.SKIPPED
        assert "7.0, for which the Module other/nic has no driver" in decision.reason.detail


def test_editing_the_field_is_no_new_attempt_and_no_new_revision():
    on, off = module(), module(updates=None)
    assert (on.attempt, on.revision_id) == (off.attempt, off.revision_id)
    assert b"kernelUpdates" not in msgspec.json.encode(off.spec)


def test_a_long_cause_leaves_room_for_its_kernel():
    standing = overview.Standing("6.14.0", KernelState.IMAGE_FAILED, "make " * 300 + "the error")
    [line] = overview.findings(overview.Overview({standing: ["a"]}), 0)
    assert line.message.startswith("1 node: a (6.14.0: …")
    assert line.message.endswith("the error)")
