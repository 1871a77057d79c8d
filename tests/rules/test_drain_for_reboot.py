import pytest

from informers.resource import Meta, Owner
from kmm import labels
from kmm.api.core import Pod
from kmm.rules.node.model import DeviceUser
from kmm.rules.rollout.drain import DrainScope, users
from kmm.rules.rollout.users import Workload
from tests.rules.values import table

SKIP = {labels.SKIP_DRAIN: ""}


@pytest.mark.parametrize(
    ("kind", "marks", "resources", "leaves"),
    table(
        {
            "any workload leaves": ("ReplicaSet", {}, [], True),
            "a DaemonSet's Pod stays": ("DaemonSet", {}, [], False),
            "the manager stays": ("ReplicaSet", SKIP, [], False),
            "that excuses no user of the device": (
                "ReplicaSet",
                SKIP,
                ["example.com/gpu"],
                True,
            ),
        }
    ),
)
def test_who_leaves_before_a_reboot(kind, marks, resources, leaves):
    owner = Owner("apps/v1", kind, "owner", "1", controller=True)
    pod = Pod(Meta("app", annotations=marks, owner_references=(owner,)))
    using = {pod.metadata.key: DeviceUser(pod.metadata.key)} if resources else {}
    scope = DrainScope(using, whole_node=True, evict=True)
    assert bool(users([Workload(pod, frozenset(resources))], scope)) is leaves
