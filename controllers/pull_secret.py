"""Notes in a Module's conditions that its imageRepoSecret cannot be used.

The kubelet then pulls without a login, and its error does not mention the Secret. A public image
still arrives, so this is no failure by itself.
"""

from collections.abc import Iterable
from typing import Any

from controllers.helpers.references import read_fault
from controllers.helpers.watches import module_watches
from controllers.runtime.controller import Watch
from controllers.state.caches import Caches
from controllers.state.results import NodeResults
from informers.client import Client
from informers.resource import Key
from kmm.rules.module.conditions import PULL_SECRET_UNUSABLE, Problem
from kmm.rules.module.references import PULL_SECRET, referents
from kmm.rules.text import truncate

# The manager may not watch Secrets.
UNUSABLE_POLL_SECONDS = 5.0
USABLE_POLL_SECONDS = 120.0


class PullSecretReconciler:
    def __init__(self, caches: Caches, results: NodeResults, client: Client) -> None:
        self._caches = caches
        self._results = results
        self._client = client

    def watches(self) -> Iterable[Watch[Any, Key]]:
        return module_watches(self._caches)

    def reconcile(self, key: Key) -> float | None:
        module = self._caches.resolve(key)
        secret = next((each for each in referents(module.spec) if each.field == PULL_SECRET), None)
        if module.module is None or secret is None:
            return None
        fault = truncate(read_fault(self._client, key.namespace, secret))
        notes = [Problem(PULL_SECRET_UNUSABLE, fault)] if fault else []
        self._results.found(module, "pull-secret", notes)
        return UNUSABLE_POLL_SECONDS if fault else USABLE_POLL_SECONDS
