"""What the support bundle keeps of an object, a message or a log. No cluster."""

import json
import random

import pytest

from kmm import labels
from kmm.cli.redaction.objects import Redactor
from tests.rules.values import table

SECRET = "hunter2x9"
LEAKS = {
    "any variable": ({"env": [{"name": "A", "value": SECRET}]},),
    "a proxy without a scheme": ({"env": [{"name": "http_proxy", "value": f"me:{SECRET}@p:1"}]},),
    "a number": ({"env": [{"name": "A", "value": 1}, {"name": "B", "value": [SECRET]}]},),
    "a name like ours": ({"buildArgs": [{"name": "KERNEL_REPO_PAT", "value": SECRET}]},),
    "a build argument": ({"buildArgs": [{"name": "A", "value": SECRET}]},),
    "the builder's flag": ({"args": ["--build-arg", f"A={SECRET}"]},),
    "the same in one word": ({"args": [f"--build-arg=A={SECRET}"]},),
    "a flag": ({"args": [f"--api-key=a {SECRET}"]},),
    "a flag and its value": ({"command": ["run", "--password", SECRET]},),
    "a script": ({"args": [f"curl -u me:{SECRET} x; login --token {SECRET}"]},),
    "a probe's header": ({"httpHeaders": [{"name": "X", "value": SECRET}]},),
    "a module parameter": ({"parameters": [f"license_key={SECRET}"]},),
    "a driver's parameter": ({"opaque": {"parameters": {"accessToken": SECRET}}},),
    "a URL's login": ({"url": f"https://{SECRET}@example.com/a"},),
    "a signed URL": ({"url": f"https://example.com/a?sig={SECRET}"},),
    "JSON in an annotation": ({"annotations": {"a": json.dumps({"password": SECRET})}},),
    "the last manifest": ({"annotations": {"kapp.k14s.io/original": json.dumps({"a": SECRET})}},),
    "a message that quotes a variable": (
        {
            "reason": "WriteFailed",
            "message": f"bad {SECRET}",
            "env": [{"name": "A", "value": SECRET}],
        },
    ),
    "a parameter with a space": ({"parameters": [f'password="x {SECRET}"']},),
    "one that is split there": ({"parameters": ['password="x', f'{SECRET}"']},),
    "one with a harmless name": ({"parameters": [f"key={SECRET}"]},),
    "a raw argument": ({"rawArgs": {"load": ["gpu", f"a={SECRET}"]}},),
    "a value with an = in it": ({"args": ["--login", f"{SECRET}=a"]},),
    "a value that is joined to its flag": ({"args": [f"-p{SECRET}"]},),
    "a field that we do not know": ({"spec": {"future": SECRET, "more": {"name": SECRET}}},),
    "a known name among opaque ones": ({"opaque": {"parameters": {"image": SECRET}}},),
    "a device's data": ({"status": {"devices": [{"data": {"name": SECRET}}]}},),
    "a volume's attributes": ({"volumes": [{"csi": {"volumeAttributes": {"name": SECRET}}}]},),
    "a probe's path": ({"httpGet": {"path": f"/health/{SECRET}"}},),
    "a short annotation": ({"annotations": {"example.com/a": SECRET}},),
    "a worker's config": ({"annotations": {labels.WORKER_CONFIG: f"parameters: [a={SECRET}]"}},),
    "another file of the manager's": ({"data": {"notes": SECRET}},),
}


def redacted(found, **options):
    return Redactor([found], **options).object(found)


@pytest.mark.parametrize("all_output", [False, True])
@pytest.mark.parametrize("found", table(LEAKS))
def test_no_credential_is_left_in_an_object(found, all_output):
    assert SECRET not in json.dumps(redacted(found, all_output=all_output))


def test_what_a_vendor_needs_stays():
    found = {
        "env": [{"name": "RELATED_IMAGE_WORKER", "value": "r.example.com/w@sha256:ab"}],
        "args": ["--build-arg", "KERNEL_VERSION=6.8.0", "--config=settings"],
        "buildArgs": [{"name": "DKMS_NAME", "value": "v4l2loopback"}],
        "parameters": ["max_vfs=8"],
        "volumes": [{"name": "a", "secret": {"secretName": "pull"}}],
        "taints": [{"key": "a"}],
        "reason": "LoadFailed",
        "message": "could not insert 'gpu': Key was rejected by service",
    }
    assert redacted(found) == found


def test_the_managers_settings_stay():
    found = {"data": {"controller_config.yaml": "client: {qps: 50}"}}
    assert redacted(found) == {"data": {"controller_config.yaml": {"client": {"qps": 50}}}}


def ended(message, **marks):
    status = {"containerStatuses": [{"lastState": {"terminated": {"message": message}}}]}
    return {"metadata": {"labels": marks}, "status": status}


def record(**fields):
    name = "kmm.node.kubernetes.io/any-record"
    return {"metadata": {"annotations": {name: json.dumps(fields)}}}


QUOTES = {
    "a Pod's last output": (ended,),
    "an image's state": (lambda m: {"imagesStates": [{"message": f"the build Pod failed: {m}"}]},),
    "a condition or an event": (lambda m: {"reason": "PluginFailed", "message": f"1 node: ({m})"},),
    "one of several causes": (
        lambda m: {"reason": "Loading", "message": f"Loading: b\nImageFailed: {m!r}"},
    ),
    "a reason that we do not know": (lambda m: {"reason": "Unhealthy", "message": f"probe: {m}"},),
    "a quote within words of ours": (
        lambda m: {"reason": "WaitingForTurn", "message": f"it failed: PluginFailed: {m}"},
    ),
    "a node's state": (lambda m: {"state": "Verifying", "detail": m},),
    "a broken node's fault": (lambda m: {"state": "NodeDown", "fault": f"its plugin fails: {m}"},),
    "a check at a boot": (
        lambda m: {"reason": "CheckFailed", "message": f"its health check failed: {m}"},
    ),
    "a rollout's wait": (lambda m: {"rollout": {"nodes": [{"waitingFor": m}]}},),
    "its failure": (lambda m: {"rollout": {"failure": {"message": m}}},),
    "a record": (lambda m: record(failure=m, why=m, results=[{"message": m, "other": m}]),),
    "a preflight": (lambda m: {"verificationStatus": "Failure", "statusReason": m},),
}
OUTPUTS = [SECRET, f"Failed: {SECRET}", f"a\nLoadFailed: {SECRET}", f"node-1: Pulling: {SECRET}"]


@pytest.mark.parametrize("quote", table(QUOTES))
def test_no_quote_of_another_programs_output_is_left(quote):
    for output in OUTPUTS:
        assert SECRET not in json.dumps(redacted(quote(output)))


def test_all_output_keeps_it():
    assert redacted(ended("37 ECC errors"), all_output=True) == ended("37 ECC errors")


def test_a_workers_last_output_stays():
    worker = ended("Unknown symbol in module", **{labels.WORKER_ACTION: "Load"})
    assert redacted(worker) == worker


def test_a_record_keeps_its_hashes_phases_and_times():
    kept = {"target": "ca3e549159", "step": "RollingBack", "since": "2026-01-02T03:04:05Z", "n": 2}
    plugin = {"container": {"env": [{"name": "A", "value": "ca3e549159"}]}}
    (text,) = redacted(record(a=[kept], b=plugin))["metadata"]["annotations"].values()
    assert json.loads(text) == {
        "a": [kept],
        "b": {"container": {"env": [{"name": "A", "value": "***"}]}},
    }


MESSAGES = {
    "the nodes of a plugin's failure": (
        "PluginFailed",
        "1 node: node-1 (no licence)",
        "1 node: node-1 ***",
    ),
    "a worker's error in a rollout's": (
        "RolloutFailed",
        "node-1 missed its deadline and is rolled back: LoadFailed: Exec format error",
        "node-1 missed its deadline and is rolled back: LoadFailed: Exec format error",
    ),
    "that a health check failed": (
        "RolloutFailed",
        "node-1 is rolled back: its health check failed: 37 ECC errors",
        "node-1 is rolled back: its health check failed ***",
    ),
    "the Pods that a drain waits for": (
        "RollingOut",
        "node-1 is Draining: jobs/train",
        "node-1 is Draining: jobs/train",
    ),
}


@pytest.mark.parametrize(("reason", "message", "kept"), table(MESSAGES))
def test_a_message_keeps(reason, message, kept):
    redactor = Redactor([{"metadata": {"name": "node-1"}}])
    assert redactor.object({"reason": reason, "message": message})["message"] == kept


TEXTS = {
    "any name": ("insmod a.ko key=abc: no", "insmod a.ko key=*** no"),
    "a setting": ("insmod a.ko n=8 on=true", "insmod a.ko n=8 on=true"),
    "a quoted value": ('a password="x y" b', "a password=*** b"),
    "the same in JSON": (r'["a=b","password=\"x y\"","c"]', '["a=***'),
    "a quoted word": ("modprobe 'password=x y' failed", "modprobe 'password=***' failed"),
    "a quote that was cut": ('password="x y', "password=***"),
    "a URL": ("get https://me:a@b@host/a?sig=c failed", "get https://***host/a?sig=*** failed"),
    "a value from a spec": ("bad hunter2x9, and bad …unter2x9", "bad ***, and bad …***"),
    "a short one": ("bad a b-c", "bad ***"),
    "a proxy's password": ("via p@$1, bWU6cEAkMQ==", "via ***, ***"),
    "a header": ("Authorization: Bearer abcdefghij", "Authorization: Bearer ***"),
    "an image that a value names too": ("no r.example.com/a:1", "no r.example.com/a:1"),
}


@pytest.mark.parametrize(("text", "kept"), table(TEXTS))
def test_a_trusted_text_loses_its_values(text, kept):
    values = [SECRET, "a b-c", "http://me:p%40$$1@proxy:1", "r.example.com/a:1"]
    env = [{"name": "HTTPS_PROXY", "value": each} for each in values]
    assert Redactor([{"env": env, "image": "r.example.com/a:1"}]).text(text) == kept


def test_the_managers_log_is_judged_field_by_field():
    line = {"event": "roll back", "node": "node-1", "level": "info"}
    log = json.dumps(line | {"reason": f"PluginFailed: {SECRET}", "future": SECRET})
    first, second = (
        Redactor([]).manager_log(f"2026-01-02T03:04:05.6Z {log}\n{SECRET}").split("\n", 1)
    )
    assert json.loads(first) == line | {"reason": "PluginFailed: ***", "future": "***"}
    assert second == "***\n"


def test_no_text_that_a_user_chose_gets_through_a_field_that_is_not_listed():
    chance = random.Random(1)
    fields = ["spec", "status", "data", "config", "opaque", "env", "value", "args", "rollout", "x"]
    for _ in range(2000):
        found = {chance.choice(["value", "data", "args", "x"]): chance.choice([SECRET, [SECRET]])}
        for field in chance.choices(fields, k=chance.randint(1, 5)):
            found = {field: chance.choice([found, [found]])}
        assert SECRET not in json.dumps(redacted(found))
