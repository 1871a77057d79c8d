"""The image builder, kaniko: which image runs it, and its command line."""

import re
from collections.abc import Iterable, Mapping

from kmm.api.core import Json
from kmm.api.loader import TLS
from kmm.manifests.pod_parts import verbatim
from kmm.rules.images.proxy import has_login
from kmm.rules.names import digest

CONTEXT = "/workspace"
"""Where the builder expects the Dockerfile."""
LOGIN_FOLDER = "/kaniko/.docker"
PROXY_SECRET = "kmm-build-proxy"
"""The Secret, in the builder's namespace, with the logins that the manager hands to builders."""
CA_FOLDER = "/run/ca-certificates"
"""Each ConfigMap with certificate authorities is a folder in it, which RUN steps can read too."""
UNPACKING_RIGHTS: Json = {"capabilities": {"add": ["SETFCAP"]}}
"""A base image may have files with capabilities. containerd grants this anyway; CRI-O does not."""

_PUBLIC_CAS = "/kaniko/ssl/certs"
_FORK = "ghcr.io/osscontainertools/kaniko"
_ARCHIVED = "gcr.io/kaniko-project/executor"
_LAST_ARCHIVED_RELEASE = (1, 24, 0)
_REFERENCE = re.compile(r"(?P<repository>.*?)(:(?P<tag>[^:/@]*))?(@.*)?", re.S)


def split_reference(image: str) -> tuple[str, str]:
    """Return an image's repository and its tag."""
    parts = _REFERENCE.fullmatch(image)
    assert parts is not None
    return parts["repository"], parts["tag"] or "latest"


def builder_image(configured: str, tag: str) -> str:
    """Apply kanikoParams.tag. The fork has no images of the archived project's releases."""
    if not tag:
        return configured
    repository, _ = split_reference(configured)
    return f"{_ARCHIVED if repository == _FORK and _is_archived(tag) else repository}:{tag}"


def _is_archived(tag: str) -> bool:
    if release := re.search(r"\bv(\d+)\.(\d+)\.(\d+)", tag):
        return tuple(map(int, release.groups())) <= _LAST_ARCHIVED_RELEASE
    return bool(re.search("[0-9a-f]{40}", tag))


def push_flags(destination: str | None, tls: TLS) -> list[str]:
    if destination is None:
        return ["--no-push"]
    switches = {"--insecure": tls.insecure, "--skip-tls-verify": tls.insecure_skip_tls_verify}
    return ["--destination", destination, *(flag for flag, on in switches.items() if on)]


def container(
    image: str, flags: list[str], pull: TLS, arguments: Mapping[str, str], proxy: Mapping[str, str]
) -> Json:
    switches = {
        "--insecure-pull": pull.insecure,
        "--skip-tls-verify-pull": pull.insecure_skip_tls_verify,
    }
    args = [*map(verbatim, flags), *(flag for flag, on in switches.items() if on)]
    env = [
        _from_proxy_secret(name, name.upper())
        if has_login(name, value)
        else {"name": name, "value": verbatim(value)}
        for name, value in proxy.items()
    ]
    for name, value in arguments.items():
        if has_login(name, value):
            env.append(_from_proxy_secret(f"KMM_ARG_{name}", _argument_key(name, value)))
            args += ["--build-arg", f"{name}=$(KMM_ARG_{name})"]
        else:
            args += ["--build-arg", verbatim(f"{name}={value}")]
    # RUN steps do not inherit the builder's environment. An argument without a value is taken from
    # it.
    overridden = {name.upper() for name in arguments}
    for name in proxy:
        args += [] if name.upper() in overridden else ["--build-arg", name]
    fields = {"name": "kaniko", "image": image, "args": args}
    return fields | {"env": env} if env else fields


def trusting(container: Json, ca_folders: Iterable[str]) -> Json:
    """Unlike --registry-certificate, this covers a registry's token server and storage too."""
    variable = {"name": "SSL_CERT_DIR", "value": ":".join([_PUBLIC_CAS, *ca_folders])}
    return container | {"env": [*container.get("env", ()), variable]}


def proxy_logins(arguments: Mapping[str, str], proxy: Mapping[str, str]) -> dict[str, str]:
    """Return what such a container needs to find in the PROXY_SECRET, by key."""
    own = {_argument_key(*each): each[1] for each in arguments.items() if has_login(*each)}
    return own | {name.upper(): value for name, value in proxy.items() if has_login(name, value)}


def _argument_key(name: str, value: str) -> str:
    """The Modules of a namespace share the Secret, and may name different proxies."""
    return f"{name}.{digest(value)}"


def _from_proxy_secret(variable: str, key: str) -> Json:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": PROXY_SECRET, "key": key}}}
