import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client import REGISTRY

from informers.client import Client
from informers.resource import Key, Partial, Resource
from informers.throttle import Throttle
from informers.transport import RETRIES, ApiError, Transport, credentials
from kmm.sandbox.processes import wait_for
from tests.framework.support import NOTES, Clock
from tests.harness.proxy import hang, lose_reply, status

EDIT = {"data": {"text": "ours"}}


def code_of(call, *arguments, **options):
    with pytest.raises(ApiError) as caught:
        call(*arguments, **options)
    return caught.value.code


def test_a_write_based_on_a_stale_read_is_refused(admin, client, note):
    stale = note("a")
    admin.patch(NOTES, stale, {"data": {"other": "theirs"}})
    assert code_of(client.patch, NOTES, stale, EDIT) == 409
    assert code_of(client.replace_fields, NOTES, stale, {"/data": {}}) == 409
    assert code_of(client.delete, NOTES, stale, if_unchanged=True) == 409
    merged = client.patch(NOTES, stale, EDIT, if_unchanged=False)
    assert merged.data == {"text": "ours", "other": "theirs"}
    assert client.replace_fields(NOTES, merged, {"/data": {"a": "b"}}).data == {"a": "b"}


def test_what_is_gone_is_deleted_and_its_namesake_is_spared(admin, client, note):
    former = note("a")
    admin.delete(NOTES, former)
    client.delete(NOTES, former)
    namesake = note("a")
    code_of(client.delete, NOTES, former)
    code_of(client.patch, NOTES, former, EDIT, if_unchanged=False)
    assert client.get(NOTES, namesake.metadata.key) == namesake


def test_a_version_that_is_no_longer_served_does_not_pass_for_a_missing_object(
    admin, client, proxy, namespace
):
    def after_an_upgrade(call, *arguments):
        before = b'{"versions": [{"version": "v1beta1"}]}'
        proxy.inject(lambda exchange: exchange.reply(200, {}, before), times=1)
        assert client.version(leases, rediscover=True) == "v1beta1"
        return call(leases, *arguments)

    leases = Resource("coordination.k8s.io", ("v1", "v1beta1"), "Lease", "leases", Partial)
    key = Key(namespace, "a")
    lease = after_an_upgrade(client.create, {"metadata": key._asdict()})
    lease = after_an_upgrade(client.patch, lease, {"metadata": {"labels": {"a": "b"}}})
    lease = after_an_upgrade(client.replace_fields, lease, {"/metadata/labels": {"c": "d"}})
    assert after_an_upgrade(client.get, key) == lease
    assert list(after_an_upgrade(client.list, namespace)) == [lease]
    after_an_upgrade(client.delete, lease)
    assert admin.get(leases, key) is None
    assert after_an_upgrade(client.get, key) is None


def test_a_name_stays_one_step_of_the_path(client, note, namespace):
    note("a")
    assert client.get(NOTES, Key(namespace, "a?watch=")) is None


@pytest.mark.parametrize("code", [429, 503])
def test_a_request_is_repeated_ten_times_when_the_server_asks(client, proxy, note, code):
    proxy.inject(status(code, retry_after=0), times=RETRIES)
    note("a", by=client)
    always = proxy.inject(status(code, retry_after=0))
    assert code_of(note, "b", by=client) == code
    assert always.hits == 11


@pytest.mark.parametrize(("fault", "code"), [(status(500), 500), (hang, 0), (lose_reply, 0)])
def test_any_other_failure_is_reported_and_not_repeated(account, proxy, note, fault, code):
    proxy.inject(fault)
    transport = Transport(account, timeout=1 if fault is hang else 60)
    assert code_of(note, "a", by=Client(transport)) == code
    assert wait_for("the request", lambda: len(proxy.requests)) == 1
    host = proxy.url.removeprefix("http://")
    labels = {"code": str(code or "<error>"), "method": "POST", "host": host}
    assert REGISTRY.get_sample_value("rest_client_requests_total", labels) == 1


def test_a_429_holds_back_every_thread_until_shutdown_frees_them(account, proxy, note):
    throttle = Throttle(1000, 1000, Clock())
    client = Client(Transport(account, throttle))
    proxy.inject(status(429, retry_after=3600), times=1)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(code_of, note, "a", by=client)
        try:
            wait_for("the pause", lambda: throttle.reserve() >= 3600)
        finally:
            client.transport.stopping.set()
    assert (first.result(), len(proxy.requests)) == (0, 1)


def test_requests_keep_to_the_rate(account, note):
    client = Client(Transport(account, Throttle(20, 1)))
    started = time.monotonic()
    for name in "abcdef":
        note(name, by=client)
    assert time.monotonic() - started >= 5 / 20


def test_a_client_that_may_not_write_still_reads(client, proxy, note):
    existing = note("a")
    client.transport.may_write = lambda: False
    assert code_of(client.patch, NOTES, existing, EDIT) == 0
    assert client.get(NOTES, existing.metadata.key) == existing
    assert [request.method for request in proxy.requests] == ["GET"]


@pytest.mark.parametrize("content", ["", "users: [{token: hunter2", "- hunter2"])
def test_a_broken_kubeconfig_is_named_and_not_quoted(tmp_path, content):
    (path := tmp_path / "config").write_text(content)
    with pytest.raises(ApiError, match=str(path)) as caught:
        credentials(str(path))
    assert "hunter2" not in str(caught.value)


def test_a_rotated_token_is_picked_up_after_one_refusal(api_server, token, tmp_path, namespace):
    def rotate(value):
        # Being past its expiry makes the loader ask the plugin again.
        status = {"token": value, "expirationTimestamp": "2020-01-01T00:00:00Z"}
        answer.write_text(json.dumps({**header, "kind": "ExecCredential", "status": status}))

    answer, header = tmp_path / "answer", {"apiVersion": "client.authentication.k8s.io/v1"}
    config = json.loads(api_server.kubeconfig.read_text())
    config["users"][0]["user"] = {"exec": {**header, "command": "cat", "args": [str(answer)]}}
    (path := tmp_path / "config").write_text(json.dumps(config))
    rotate("revoked")
    client = Client(Transport(credentials(str(path))))
    assert code_of(client.get, NOTES, Key(namespace, "a")) == 401
    rotate(token)
    assert client.get(NOTES, Key(namespace, "a")) is None
