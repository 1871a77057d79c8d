"""Reads kubeconfig files as kubectl does, where the Python client's own loader differs."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException
from kubernetes.config.kube_config import ConfigNode, KubeConfigLoader

from informers import proxy

_SECTIONS = ("clusters", "contexts", "users")


class Credentials(Configuration):
    """The client's settings, and those parts of a kubeconfig that it has no place for."""

    namespace = ""
    impersonation: tuple[tuple[str, str], ...] = ()
    """Headers for every request. A name may repeat."""


def load(paths: str, context: str | None) -> Credentials:
    """Read a list of files in the form of $KUBECONFIG."""
    merged = _merge(paths)
    loader = KubeConfigLoader(merged, context, config_base_path=None)
    settings = Credentials()
    loader.load_and_set(settings)
    chosen = loader.current_context["context"]
    settings.namespace = str(chosen.get("namespace") or "")
    for entry in merged.value["users"]:
        if entry["name"] == chosen.get("user"):
            settings.impersonation = tuple(_impersonation(entry.value["user"]))
    own_proxy = getattr(loader, "proxy", None)  # NO_PROXY does not apply to a proxy-url.
    proxy.use(settings, own_proxy or proxy.from_environment(settings.host, os.environ))
    return settings


def _merge(paths: str) -> ConfigNode:
    """The first file to set a value wins. A file that is missing or empty sets none."""
    files = [Path(path).expanduser() for path in paths.split(os.pathsep) if path]
    documents = {file: yaml.safe_load(file.read_bytes()) for file in files if file.exists()}
    if not any(documents.values()):
        raise ConfigException("no configuration found")
    current_context = None
    sections: dict[str, dict[str, ConfigNode]] = {section: {} for section in _SECTIONS}
    for file, document in documents.items():
        if not document:
            continue
        current_context = current_context or document.get("current-context") or None
        for section, entries in sections.items():
            for entry in document.get(section) or ():
                # A node keeps its file, because the paths in it are relative to that file.
                node = ConfigNode(f"{section}[{entry['name']}]", entry, str(file))
                entries.setdefault(entry["name"], node)
    lists = {section: list(entries.values()) for section, entries in sections.items()}
    return ConfigNode("the kubeconfig", {"current-context": current_context, **lists})


def _impersonation(user: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    fields = {
        "User": [user.get("as")],
        "Uid": [user.get("as-uid")],
        "Group": user.get("as-groups"),
    }
    for key, values in (user.get("as-user-extra") or {}).items():
        fields[f"Extra-{quote(key, safe='')}"] = values
    for name, values in fields.items():
        for value in filter(None, values or ()):
            if not user.get("as"):
                raise ConfigException("as-uid, as-groups and as-user-extra need a user in `as`")
            # The server reads a header as UTF-8, and Python writes it as Latin-1.
            yield f"Impersonate-{name}", value.encode().decode("latin-1")
