import pytest
from freezegun import freeze_time

from controllers.runtime.election import LEASES, Elector, LeaseLostError, Timing
from informers.resource import Key
from tests.harness.proxy import lose_reply, status


@pytest.fixture
def key(namespace):
    return Key(namespace, "lease")


@pytest.fixture
def one(client, key, clock):
    """The elector that the proxy's faults touch."""
    return Elector(client, key, Timing(), clock)


@pytest.fixture
def other(admin, key, clock):
    return Elector(admin, key, Timing(), clock)


@pytest.fixture
def record(admin, key):
    return lambda: admin.get_json(admin.path(LEASES, *key))["spec"]


def test_a_renewal_is_one_request_and_moves_only_the_renew_time(one, proxy, record):
    with freeze_time("2030-01-01 10:00:00") as wall:
        one.try_to_lead()
        proxy.requests.clear()
        wall.tick(2.5)
        one.try_to_lead()
    assert len(proxy.requests) == 1
    assert record() == {
        "holderIdentity": one.identity,
        "leaseDurationSeconds": 15,
        "acquireTime": "2030-01-01T10:00:00.000000Z",
        "renewTime": "2030-01-01T10:00:02.500000Z",
        "leaseTransitions": 0,
    }


@pytest.mark.parametrize("renewed", ["2001-01-01", "2099-01-01"])
def test_a_candidate_waits_out_the_records_own_duration_whatever_its_date(
    admin, one, key, clock, record, renewed
):
    spec = {"holderIdentity": "go", "leaseDurationSeconds": 60, "leaseTransitions": 4}
    spec["renewTime"] = f"{renewed}T00:00:00.000000Z"
    admin.create(LEASES, {"metadata": key._asdict(), "spec": spec})
    for seconds, leads in ((0, False), (59, False), (1, True)):
        clock.step(seconds)
        one.try_to_lead()
        assert one.leads() == leads
    assert (record()["holderIdentity"], record()["leaseTransitions"]) == (one.identity, 5)


def test_a_lease_that_is_renewed_is_never_taken(one, other, clock):
    for _ in range(5):
        assert one.try_to_lead()
        assert not other.try_to_lead()
        clock.step(14)


def test_of_two_racers_one_wins(one, other, proxy):
    def overtaken(exchange):
        other.try_to_lead()
        exchange.forward()

    other.try_to_lead()
    other.release()
    proxy.inject(overtaken, lambda request: request.is_write)
    one.try_to_lead()
    assert (one.leads(), other.leads()) == (False, True)


def test_the_right_to_write_runs_out_10_s_after_a_renewal_was_sent(one, proxy, clock):
    def slow(exchange):
        clock.step(4)
        exchange.forward()

    proxy.inject(slow, lambda request: request.is_write)
    one.try_to_lead()
    clock.step(5.9)
    assert one.leads()
    clock.step(0.1)
    assert not one.leads()


def test_a_renewal_whose_reply_was_lost_does_not_cost_the_lease(one, proxy):
    one.try_to_lead()
    proxy.inject(lose_reply, times=1)
    assert not one.try_to_lead()
    assert one.try_to_lead()


def test_a_leader_that_cannot_renew_gives_up(client, key, clock, proxy):
    def outage(exchange):
        clock.step(0.3)
        status(500)(exchange)

    elector = Elector(client, key, Timing(lease=2, deadline=1, retry=0.01), clock)
    with pytest.raises(LeaseLostError, match="could not renew"):
        elector.run(elected=lambda _: proxy.inject(outage))
    assert 1 < clock() < 2


def test_a_released_lease_is_taken_at_once(one, other):
    one.try_to_lead()
    assert not other.try_to_lead()
    one.release()
    assert not one.leads()
    assert other.try_to_lead()


def test_a_deposed_leader_neither_releases_nor_retakes_the_lease(one, other, clock, record):
    one.try_to_lead()
    other.try_to_lead()
    clock.step(15)
    other.try_to_lead()
    one.release()
    with pytest.raises(LeaseLostError, match=other.identity):
        one.try_to_lead()
    assert record()["holderIdentity"] == other.identity


@pytest.mark.parametrize("timing", [(10, 10, 2), (15, 2.4, 2), (15, 10, 0)])
def test_unsafe_timing_is_refused(timing):
    with pytest.raises(ValueError, match="lease > deadline"):
        Timing(*timing)
