"""The cluster and the namespace that a command is aimed at."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import urllib3
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from informers.client import Client
from informers.resource import Key, Resource
from informers.transport import ApiError, Transport, credentials
from kmm.api.module import MODULES, Module
from kmm.cli.terminal import plain

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Target:
    def __init__(
        self,
        namespace: str | None = None,
        context: str | None = None,
        kubeconfig: str | None = None,
        request_timeout: float = 0,
    ) -> None:
        self._namespace = namespace
        self._context = context
        self._kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
        settings = credentials(self._kubeconfig, context)
        if not settings.verify_ssl:  # The kubeconfig asks for it.
            warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
        self.client = Client(Transport(settings, timeout=request_timeout or 30))

    @cached_property
    def namespace(self) -> str:
        if self._namespace:
            return self._namespace
        if not (self._kubeconfig or self._context) and "KUBERNETES_SERVICE_HOST" in os.environ:
            return _OWN_NAMESPACE.read_text().strip()
        merged = KubeConfigMerger(self._kubeconfig or "~/.kube/config").config
        context = KubeConfigLoader(merged, self._context).current_context["context"]
        return str(context.get("namespace") or "default")

    def module(self, name: str) -> Module:
        if module := self.client.get(MODULES, Key(self.namespace, name)):
            return module
        with installed(MODULES), unless_forbidden():
            next(self.client.pages(MODULES, self.namespace, {"limit": 1}))
        raise click.ClickException(plain(f"no Module {name} in the namespace {self.namespace}"))


@contextmanager
def installed(resource: Resource[Any]) -> Iterator[None]:
    """A list is never "not found", unless its kind is unknown."""
    try:
        yield
    except ApiError as error:
        if error.code != 404:
            raise
        name = f"{resource.plural}.{resource.group}".removesuffix(".")
        raise click.ClickException(f"the cluster has no {name}; is KMM installed?") from None


@contextmanager
def unless_forbidden() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code != 403:
            raise
