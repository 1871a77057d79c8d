"""The ServiceAccounts, Secrets and ConfigMaps that a Module names, and what each must be like."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from informers.resource import Resource
from kmm.api.core import CONFIG_MAPS, SECRETS, SERVICE_ACCOUNTS
from kmm.api.loader import TLS, Build, Sign
from kmm.api.module import ModuleSpec

PULL_SECRET = "imageRepoSecret"
# The kubelet passes over a pull Secret of any other type, without a word.
_PULL_SECRET_TYPES = ("kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg")


class Referent(NamedTuple):
    field: str
    resource: Resource[Any]
    name: str
    key: str = ""
    """The key that its data must have."""

    @property
    def for_builds(self) -> bool:
        return self.field != PULL_SECRET and self.resource is not SERVICE_ACCOUNTS

    @property
    def has_valid_name(self) -> bool:
        return bool(re.fullmatch(r"[a-z0-9][a-z0-9.-]*", self.name))


def referents(spec: ModuleSpec) -> list[Referent]:
    return [each for each in dict.fromkeys(_referents(spec)) if each.name]


def _referents(spec: ModuleSpec) -> Iterator[Referent]:
    for part in (spec.module_loader, spec.device_plugin, spec.dra):
        if part and part.service_account_name != "default":  # Every namespace gets that one.
            yield Referent("serviceAccountName", SERVICE_ACCOUNTS, part.service_account_name)
    if spec.image_repo_secret:
        yield Referent(PULL_SECRET, SECRETS, spec.image_repo_secret.name)
    if spec.module_loader is None:
        return
    container = spec.module_loader.container
    yield from _for_images(container.build, container.sign, container.registry_tls)
    for mapping in container.kernel_mappings:
        yield from _for_images(mapping.build, mapping.sign, mapping.registry_tls)


def _for_images(build: Build | None, sign: Sign | None, own: TLS | None) -> Iterator[Referent]:
    if build:
        dockerfile = build.dockerfile_config_map.name
        yield Referent("build.dockerfileConfigMap", CONFIG_MAPS, dockerfile, "dockerfile")
        yield from (Referent("build.secrets", SECRETS, each.name) for each in build.secrets)
    if sign:
        yield Referent("sign.keySecret", SECRETS, sign.key_secret.name, "key")
        yield Referent("sign.certSecret", SECRETS, sign.cert_secret.name, "cert")
    base = build.base_image_registry_tls if build else None
    for tls in (own, base, sign.unsigned_image_registry_tls if sign else None):
        if tls and tls.ca_config_map:
            yield Referent("caConfigMap", CONFIG_MAPS, tls.ca_config_map.name, "ca.crt")


def fault_of(referent: Referent, found: Any) -> str:
    """Say what is wrong with the object that was found, if any, and how to mend it."""
    named = f'{referent.field} names the {referent.resource.kind} "{referent.name}"'
    if found is None:
        return f"{named}, which does not exist; create it in the Module's namespace"
    if referent.field == PULL_SECRET and found.type not in _PULL_SECRET_TYPES:
        remedy = "make it with `kubectl create secret docker-registry`"
        return f"{named}, whose type is {found.type}; {remedy}"
    if referent.key and referent.key not in found.data:
        return f'{named}, which has no key "{referent.key}"; add it'
    return ""
