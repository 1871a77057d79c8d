"""Labels the namespaces that hold Modules; an admission policy then refuses their deletion."""

from collections.abc import Iterable
from typing import Any

from controllers.helpers.cluster import Cluster
from controllers.helpers.writes import unless_gone
from controllers.runtime.controller import Watch, each
from informers.client import Client
from informers.resource import Key, Partial
from informers.store import Store
from kmm import labels
from kmm.api.core import NAMESPACES


class NamespaceReconciler:
    def __init__(self, cluster: Cluster, namespaces: Store[Partial], client: Client) -> None:
        self._modules = cluster.modules
        self._modules_in = cluster.modules.index(lambda module: [module.metadata.namespace])
        self._namespaces = namespaces
        self._client = client

    def watches(self) -> Iterable[Watch[Any, str]]:
        return [
            Watch(self._modules, each(lambda module: [module.metadata.namespace])),
            Watch(self._namespaces, each(lambda namespace: [namespace.metadata.name])),
        ]

    def reconcile(self, name: str) -> None:
        namespace, occupied = self._namespaces.get(Key("", name)), self._modules_in.count(name) > 0
        if namespace and occupied != (labels.CONTAINS_MODULES in namespace.metadata.labels):
            patch = {"metadata": {"labels": {labels.CONTAINS_MODULES: "" if occupied else None}}}
            with unless_gone():
                self._client.patch(NAMESPACES, namespace, patch)
