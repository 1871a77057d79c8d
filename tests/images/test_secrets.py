"""What a builder is given stays out of every status, event and log, and out of its Pod's spec."""

import base64
import json
import random
import string
import textwrap
from dataclasses import replace
from functools import partial
from urllib.parse import quote, quote_plus

import pytest

from kmm import labels
from kmm.manifests.builder import PROXY_SECRET, proxy_logins
from kmm.manifests.image_pods import job_pods
from kmm.rules.images.proxy import credentials, proxy_variables
from kmm.rules.secrets import hide_secrets
from kmm.sandbox.nodes.podrun import RUNNING, Exit
from tests.harness.waiting import eventually
from tests.images.support import BUILD, KEY, SIGN, Jobs, add_keys, add_recipe, degraded_by, module
from tests.images.test_rules import NOW, SETTINGS, failed, resolved
from tests.rules.values import table

PROXY = {"HTTPS_PROXY": "http://me:p%40ss$1@proxy:3128", "no_proxy": ".svc"}


def b64(text):
    return base64.b64encode(text.encode()).decode()


LOGIN = json.dumps({"auths": {"registry.example.com": {"auth": b64("robot:Zq7-pull")}}})
PRINTED = {
    "a value from a file that ends its line": ("s3cr3t\n", "-ps3cr3t failed", "-*** failed"),
    "a very short one": ("42", "pin 42 of 1428", "pin *** of 1428"),
    "lines with a prefix": ("first-line\nb c d\n", "#1 first-line\n#1 b c d", "#1 ***\n#1 ***"),
    "one word of a file": ("machine a\npassword x9y8z\n", "bad: x9y8z.", "bad: ***."),
    "the end of a value": ("0123456789abcdef", "89abcdef: denied", "***: denied"),
    "in a URL": ("a b/c&d", "GET /?t=a+b%2Fc%26d 403", "GET /?t=*** 403"),
    "in JSON": ('pä"ss\\wörd', json.dumps({"t": 'pä"ss\\wörd'}), '{"t": "***"}'),
    "in a Basic header": ("s3cr3t", f"Basic {b64('user:s3cr3t')} sent", "Basic *** sent"),
    "a registry's password": (LOGIN, "registry.example.com: Zq7-pull", "registry.example.com: ***"),
    "a registry's login": (LOGIN, LOGIN, LOGIN.replace(b64("robot:Zq7-pull"), "***")),
    "any password in a URL": ("", "https://you:other@host/a", "https://you:***@host/a"),
    "nothing else": ("0123456789abcdef", "gpu.c:12: error: no", "gpu.c:12: error: no"),
}


@pytest.mark.parametrize(("secret", "log", "quoted"), table(PRINTED))
def test_a_secret_is_hidden(secret, log, quoted):
    assert hide_secrets(log, [secret.encode()]) == quoted


FORMS = {
    "plain": (str,),
    "reflowed": (lambda text: " ".join(text.split()),),
    "base64": (lambda text: "\n".join(textwrap.wrap(b64(text), 76)),),
    "base64 after one byte": (lambda text: b64(f":{text}"),),
    "base64 after two": (lambda text: base64.urlsafe_b64encode(f"a:{text}".encode()).decode(),),
    "hex": (lambda text: text.encode().hex(" "),),
    "JSON": (lambda text: json.dumps(text)[1:-1],),
    "a path": (quote,),
    "a query": (quote_plus,),
}


@pytest.mark.parametrize("form", table(FORMS))
def test_nothing_is_left_of_a_secret_wherever_the_kubelet_cuts_the_log(form):
    chance, alphabet = random.Random(1), string.ascii_letters + string.digits + ' \n/+"%é'
    for _ in range(50):
        secret = "".join(chance.choices(alphabet, k=chance.randint(16, 200))).strip()
        printed = form(secret)
        redact = partial(hide_secrets, secrets=[secret.encode()])
        # Colours are dropped from the quote, so they can bring the log's first bytes into it.
        rest = printed[-chance.randint(1, len(printed)) :] + " " * 8 + "\x1b[0m" * 512
        for log in (printed, rest):
            quoted = replace(failed(f"{log} {'|' * 8} error"), redact=redact).failure(NOW)
            # Up to two characters of base64 belong to the prefix, or to the padding.
            assert len(quoted.removesuffix("error").replace("***", "").strip(" \n=|")) <= 2


def test_a_failed_builds_log_shows_no_form_of_the_proxys_password():
    log = f"{PROXY['HTTPS_PROXY']} p@ss$1 Basic {b64('me:p@ss$1')} t0ken"
    secrets = credentials([PROXY["HTTPS_PROXY"], "t0ken@proxy"])
    assert hide_secrets(log, secrets) == "http://me:***@proxy:3128 *** Basic *** ***"


def as_the_kubelet_resolves(container, stored):
    env = {
        each["name"]: each["value"].replace("$$", "$")
        if "value" in each
        else stored[each["valueFrom"]["secretKeyRef"]["key"]]
        for each in container["env"]
    }
    arguments = " ".join(container["args"])
    for name, value in env.items():
        arguments = arguments.replace(f"$({name})", value)
    return env, arguments.split()


def test_builders_and_their_run_steps_get_the_proxy():
    settings = replace(SETTINGS, proxy=proxy_variables(PROXY | {"HOME": "/", "HTTP_PROXY": ""}))
    for pod in job_pods(*resolved(build=BUILD, sign=SIGN), settings):
        (container,) = pod["spec"]["containers"]
        env, arguments = as_the_kubelet_resolves(container, proxy_logins({}, settings.proxy))
        assert env == PROXY | {"https_proxy": PROXY["HTTPS_PROXY"], "NO_PROXY": ".svc"}
        assert env.keys() <= set(arguments)
        assert "p%40ss" not in str(pod) + repr(settings)


def test_planted_secrets_reach_no_object_and_no_log(idle_cluster):
    cluster, jobs = idle_cluster, Jobs(idle_cluster)
    proxy, own_proxy = "http://me:Xk2%40proxy@127.0.0.1:9", "http://you:Wv5-argument@127.0.0.1:9"
    cluster.manager.env["HTTP_PROXY"] = proxy
    cluster.manager.start()
    cluster.add_node()
    add_recipe(cluster)
    add_keys(cluster)
    for name, data in (
        ("token", {"a": "Jm4-one\nJm4-two"}),
        ("pull", {".dockerconfigjson": LOGIN}),
    ):
        cluster.create({"kind": "Secret", "metadata": {"name": name}, "stringData": data})
    planted = ["Xk2%40proxy", "Xk2@proxy", "Wv5-argument", "Jm4-one", "Jm4-two", "Zq7-pull", KEY]
    planted += [b64(each) for each in planted]

    def stored():
        data = cluster.get("Secret", PROXY_SECRET)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def leaks():
        """The kubelet puts the log into the Pod's own status, so only that is not searched."""
        kinds = ("Module", "mic", "nmc", "Event", "Node", "ControllerRevision", "Pod")
        found = [each for kind in kinds for each in cluster.list(kind)]
        for each in found:
            each.pop("status" if "containers" in each.get("spec", ()) else "", None)
        # The user wrote the build argument into the Module, whose spec the manager copies.
        text = json.dumps(found).replace(f'"value": "{own_proxy}"', "", 3)
        return [each for each in planted if each in text + cluster.manager.log.read_text()]

    jobs.outcome = lambda kind, pod: Exit(1, "\n".join([*planted, f"{kind}: error 2"]))
    arguments = [{"name": "FTP_PROXY", "value": own_proxy}]
    recipe = BUILD | {"secrets": [{"name": "token"}], "buildArgs": arguments}
    cluster.create(module(build=recipe, sign=SIGN, spec={"imageRepoSecret": {"name": "pull"}}))
    eventually(lambda: "*** build: error 2" in degraded_by(cluster))
    assert leaks() == []
    (pod,) = cluster.pods(labels=labels.POD_TYPE)
    assert "Wv5" not in json.dumps(pod["spec"])
    env, arguments = as_the_kubelet_resolves(pod["spec"]["containers"][0], stored())
    assert (env["http_proxy"], f"FTP_PROXY={own_proxy}" in arguments) == (proxy, True)

    # Another Module shares the proxy's Secret, and its Pod ends after its own Secret has changed.
    jobs.outcome = lambda kind, pod: RUNNING
    cluster.create(module("nic", "registry.example.com/gpu-kmod:nic", build=recipe))
    (running,) = eventually(
        lambda: cluster.pods(labels=f"{labels.POD_TYPE},{labels.MODULE_NAME}=nic")
    )
    owners = cluster.get("Secret", PROXY_SECRET)["metadata"]["ownerReferences"]
    assert [each["name"] for each in owners] == ["gpu", "nic"]
    cluster.patch("Secret", "token", {"stringData": {"a": "rotated"}})
    ended = {"name": "kaniko", "state": {"terminated": {"exitCode": 1, "message": "Jm4-one"}}}
    eventually(
        lambda: cluster.get("Pod", running["metadata"]["name"])["status"]["phase"] == "Running"
    )
    cluster.patch(
        "Pod", running["metadata"]["name"], {"status": {"containerStatuses": [ended]}}, status=True
    )
    eventually(
        lambda: f"see the log of {running['metadata']['name']}" in degraded_by(cluster, "nic")
    )

    for name in ("gpu", "nic"):
        cluster.delete("Module", name)
    eventually(lambda: cluster.get("Secret", PROXY_SECRET) is None)
