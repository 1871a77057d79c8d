"""What the node rules make of a worker's report, and of a loader that was killed."""

import pytest
from msgspec.structs import replace

from informers.resource import Meta
from kmm.api.core import ContainerState, ContainerStatus, Pod, PodStatus, Reference, Terminated
from kmm.api.worker_report import WorkerReport
from kmm.rules.node import kernel_state
from kmm.rules.node.model import ModuleOnNode
from kmm.rules.pods import Worker
from kmm.rules.rollout.snapshot import plan_node
from tests.harness import build
from tests.rules.values import loaded, module_of, node, table, with_loader

MODULE = with_loader()
UNSELECTED = module_of(moduleLoader=build.loader(), selector={"other": "nodes"})


def after_loader(phase, code, message="", reason=""):
    ended = ContainerState(terminated=Terminated(code, reason, message))
    status = PodStatus(phase, container_statuses=(ContainerStatus("worker", ended),))
    return ModuleOnNode(node(), worker=Worker(Pod(Meta(), status=status), "Load", loaded(MODULE)))


def test_a_loader_that_says_nothing_counts_and_its_unload_takes_the_image():
    assert kernel_state.loaded_now(after_loader("Succeeded", 0)) == loaded(MODULE)


def test_a_report_names_the_build_but_no_account_secret_or_other_module():
    old = replace(loaded(with_loader(image="old:1")), version="1", revision="abc")
    claimed = replace(old, name="x", service_account_name="x", image_repo_secret=Reference("x"))
    view = after_loader("Succeeded", 0, WorkerReport(True, claimed).encode().decode())
    assert kernel_state.loaded_now(view) == replace(old, unload_from="Record")


@pytest.mark.parametrize(
    ("module", "ending", "unloads"),
    table(
        {
            "killed, with no loader to come": (UNSELECTED, ("Failed", 137), True),
            "the next loader will look": (MODULE, ("Failed", 137), False),
            "the kubelet may still restart it": (UNSELECTED, ("Running", 137), False),
            "it failed, and has cleaned up": (UNSELECTED, ("Failed", 1), False),
            "it never started": (UNSELECTED, ("Failed", 137, "", "ContainerStatusUnknown"), False),
        }
    ),
)
def test_whether_an_unloader_follows_a_loader(module, ending, unloads):
    recorded = plan_node(module, after_loader(*ending)).recorded
    assert (recorded and recorded.unload_from) == ("RecordIfAny" if unloads else None)


def test_what_is_only_perhaps_loaded_gets_a_loader_when_it_is_wanted_again():
    view = ModuleOnNode(node(), recorded=replace(loaded(MODULE), unload_from="RecordIfAny"))
    plan = plan_node(MODULE, view)
    assert (plan.recorded, [step.action for step in plan.steps]) == (None, ["Load"])
