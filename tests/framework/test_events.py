import pytest
from freezegun import freeze_time

from controllers.runtime.events import BURST, CAPACITY, EVENTS, REFILL_SECONDS, Recorder
from informers.resource import Key
from kmm.api.core import NAMESPACES
from kmm.sandbox.processes import wait_for
from tests.framework.support import NOTES, running
from tests.harness.proxy import status


@pytest.fixture
def recorder(client, clock):
    return Recorder(client, now=clock)


@pytest.fixture
def events(admin, namespace):
    return lambda where=namespace: admin.get_json(admin.path(EVENTS, where))["items"]


@pytest.fixture
def flush(recorder, note, events):
    """Waits until all that was recorded has been handled, and returns the Events."""
    marker, flushes = note("marker"), []

    def wait():
        flushes.append(mark := str(len(flushes)))
        recorder.record(NOTES, marker, "Normal", "Marker", mark)
        wait_for("the marker", lambda: any(event["message"] == mark for event in events()))
        return [event for event in events() if event["reason"] != "Marker"]

    return wait


def test_a_repeat_is_counted_on_the_first_event(recorder, note, flush):
    about = note("a")
    for moment in ("2030-01-01 10:00:00", "2030-01-01 10:05:00"):
        with freeze_time(moment):
            recorder.record(NOTES, about, "Warning", "Failed", "it broke")
    with running(recorder.stop, recorder.run):
        [event] = flush()
    assert event["involvedObject"]["uid"] == about.metadata.uid
    assert (event["type"], event["message"], event["count"]) == ("Warning", "it broke", 2)
    assert event["firstTimestamp"] == "2030-01-01T10:00:00Z"
    assert event["lastTimestamp"] == "2030-01-01T10:05:00Z"


def test_a_repeat_of_an_expired_event_makes_it_anew(admin, recorder, note, flush, namespace):
    about = note("a" * 235 + "." + "b" * 17)  # The longest name, with a dot where it is cut.
    with running(recorder.stop, recorder.run):
        recorder.record(NOTES, about, "Normal", "Loaded", "done")
        [first] = flush()
        admin.delete(EVENTS, admin.get(EVENTS, Key(namespace, first["metadata"]["name"])))
        recorder.record(NOTES, about, "Normal", "Loaded", "done")
        assert [event["count"] for event in flush()] == [2]


def test_a_cluster_scoped_objects_event_goes_to_default(admin, recorder, namespace, flush, events):
    recorder.record(NAMESPACES, admin.get(NAMESPACES, Key("", namespace)), "Normal", "Seen", "")
    with running(recorder.stop, recorder.run):
        flush()
    assert namespace in [event["involvedObject"]["name"] for event in events("default")]


def test_a_flood_is_cut_to_25_and_then_one_in_five_minutes(recorder, clock, note, flush):
    about = note("a")
    with running(recorder.stop, recorder.run):
        for passed in (BURST, BURST + 1):
            for number in range(40):
                recorder.record(NOTES, about, "Normal", "Chatty", f"{passed} {number}")
            assert len(flush()) == passed
            clock.step(REFILL_SECONDS)
        recorder.record(NOTES, about, "Warning", "Urgent", "another type has its own allowance")
        assert len(flush()) == BURST + 2


def test_overflow_and_rejections_are_dropped(recorder, proxy, note, flush, events):
    first, last, extra = note("first"), note("last"), note("extra")
    proxy.inject(status(403), times=BURST)
    for about in [*[first] * (CAPACITY - 1), last, extra]:
        recorder.record(NOTES, about, "Normal", "Seen", "seen")
    with running(recorder.stop, recorder.run):
        wait_for("room in the queue", events)
        assert [event["involvedObject"]["name"] for event in flush()] == ["last"]
