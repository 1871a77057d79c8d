"""The life of a manager's process, whatever its controllers."""

import json
import signal
import sys
from pathlib import Path

import pytest

from controllers.runtime.election import LEASES, Elector
from controllers.runtime.events import EVENTS
from informers.resource import Key
from kmm.sandbox.processes import wait_for
from tests.framework.support import NOTES


class Toy:
    def __init__(self, plane, name, arguments, kubeconfig):
        env = {"KUBECONFIG": str(kubeconfig), "PYTHONPATH": str(Path(__file__).parents[2])}
        command = [sys.executable, "-m", "tests.framework.toy", *arguments]
        self.process = plane.workspace.spawn(name, command, env)
        self._log = plane.workspace.log(name)

    def logged(self, text):
        lines = self._log.read_text().split("\n")[:-1]
        return [line for line in map(json.loads, lines) if text in line["event"]]

    def await_log(self, text):
        return wait_for(text, lambda: self.logged(text))[0]


@pytest.fixture
def start(api_server, namespace, proxy, token):
    toys = []

    def start(*arguments):
        kubeconfig = api_server.service_account_kubeconfig("default", "framework", proxy.url)
        toys.append(
            Toy(api_server, namespace + str(len(toys)), [namespace, *arguments], kubeconfig)
        )
        return toys[-1]

    yield start
    for toy in toys:
        toy.process.kill()


@pytest.fixture
def order(note, namespace):
    return lambda name, text="": note(name, text, labels={namespace: ""})


@pytest.fixture
def lease(admin, namespace):
    return lambda: admin.get(LEASES, Key(namespace, "toy")).spec


def test_a_fault_in_a_background_task_ends_the_process_and_frees_the_lease(start, order, lease):
    order("break-the-handler")
    toy = start()
    assert toy.process.wait(60) == 1
    assert "KeyError: 'a bug'" in toy.await_log("a background task failed")["exception"]
    assert lease().holder_identity == ""


def test_a_cache_that_never_syncs_is_fatal_before_any_election(start, proxy):
    toy = start("missingthings", "1")
    assert toy.process.wait(60) == 1
    assert toy.logged("could not list missingthings")
    assert not proxy.seen(lambda request: "leases" in request.path)


def test_sigterm_keeps_the_lease_until_the_running_reconcile_has_ended(
    start, order, lease, tmp_path
):
    order("block", str(tmp_path / "go on"))
    toy = start()
    toy.await_log("reconciling")
    order("waiting")
    toy.process.terminate()
    toy.await_log("shutting down")
    before = lease()
    wait_for("a renewal", lambda: lease().renew_time != before.renew_time)
    (tmp_path / "go on").touch()
    assert toy.process.wait(60) == 0
    assert (len(toy.logged("reconciling")), lease().holder_identity) == (1, "")


def test_a_second_signal_ends_it_at_once_and_leaves_the_lease(start, order, lease, tmp_path):
    order("block", str(tmp_path / "never"))
    toy = start()
    toy.await_log("reconciling")
    toy.process.send_signal(signal.SIGINT)
    toy.await_log("shutting down")
    toy.process.terminate()
    assert toy.process.wait(60) == 1
    assert lease().holder_identity
    assert not toy.logged("did not end in time")


def test_a_standby_starts_from_its_predecessors_last_write(start, order, admin, proxy, namespace):
    predecessor = Elector(admin, Key(namespace, "toy"))
    predecessor.try_to_lead()
    note = order("a", "stale")
    toy = start()
    identity = toy.await_log("waiting for the Lease")["identity"]
    with proxy.lagging():
        admin.patch(NOTES, note, {"data": {"text": "last"}})
        predecessor.release()
        assert toy.await_log("reconciling")["text"] == "last"
    [event] = wait_for("an event", lambda: admin.get_json(admin.path(EVENTS, namespace))["items"])
    assert (event["reason"], event["message"]) == ("LeaderElection", f"{identity} became leader")


def test_a_leader_frozen_past_its_lease_writes_nothing_on_waking(
    start, order, admin, proxy, namespace, lease
):
    order("freeze")
    toy = start()
    toy.await_log("reconciling")
    successor = Elector(admin, Key(namespace, "toy"))
    wait_for("the take-over", successor.try_to_lead)
    proxy.requests.clear()
    toy.process.send_signal(signal.SIGCONT)
    assert toy.process.wait(60) == 1
    assert not proxy.seen(lambda request: request.is_write and "configmaps" in request.path)
    assert lease().holder_identity == successor.identity
