"""Lets the builder find the registry login that the kubelet finds in a pull Secret.

The kubelet matches an entry's name by host, with wildcards, and by path. Kaniko looks up the bare
host, and Docker Hub only as https://index.docker.io/v1/.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import msgspec

from kmm.rules.names import digest

_HUB = "docker.io"
_HUB_ENTRY = "https://index.docker.io/v1/"


class Login(NamedTuple):
    """A copy of a pull Secret's file, with more names for its entries."""

    key: str
    """Stays the same when a password changes, so that the new copy replaces the old."""
    config: str


class _DockerConfig(msgspec.Struct):
    auths: dict[str, Any] = {}


def for_builder(secret: str, config: bytes, images: Iterable[str]) -> Login | None:
    """Return None if the Secret serves as it is. Where images share a host, the first decides."""
    try:
        entries = msgspec.json.decode(config, type=_DockerConfig).auths
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None  # The builder says what is wrong with it.
    chosen: dict[str, str] = {}
    # A Dockerfile's base images are not known here, and most are on Docker Hub.
    for host, path in (*map(_locate_image, images), (_HUB, "library/")):
        matching = [name for name in entries if _covers(name, host, path)]
        if matching:
            chosen.setdefault(host, max(matching, key=_locate_entry))
    aliases = {
        _HUB_ENTRY if host == _HUB else host: name
        for host, name in chosen.items()
        if not _builder_finds(entries, host, name)
    }
    if not aliases:
        return None
    added = {alias: entries[name] for alias, name in aliases.items()}
    whole = msgspec.json.decode(config) | {"auths": entries | added}
    return Login(f"login.{digest(secret, aliases)}", msgspec.json.encode(whole).decode())


def _builder_finds(entries: dict[str, Any], host: str, name: str) -> bool:
    if host == _HUB:
        return name == _HUB_ENTRY
    return name == host or [each for each in entries if _locate_entry(each)[0] == host] == [name]


def _covers(entry: str, host: str, path: str) -> bool:
    pattern, prefix = _locate_entry(entry)
    same_depth = pattern.count(".") == host.count(".")
    return (
        same_depth and (pattern == host or fnmatchcase(host, pattern)) and path.startswith(prefix)
    )


def _locate_entry(name: str) -> tuple[str, str]:
    host, _, path = re.sub("^https?://", "", name).partition("/")
    return _HUB if host == f"index.{_HUB}" else host, re.sub("^v[12]/", "", path)


def _locate_image(image: str) -> tuple[str, str]:
    host, slash, _ = image.partition("/")
    has_host = slash and (host == "localhost" or "." in host or ":" in host)
    return _locate_entry(image) if has_host else (_HUB, image)
