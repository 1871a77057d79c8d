"""On whose behalf the images of a ModuleImagesConfig are made."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from controllers.helpers.watches import edited
from controllers.runtime.backoff import Failure
from controllers.runtime.controller import Watch
from controllers.state.caches import Caches
from controllers.state.results import NodeResults
from informers.resource import Key, Object, Resource
from kmm.api.hub import MANAGED_CLUSTER_MODULES
from kmm.api.images import ModuleImagesConfig
from kmm.api.module import MODULES
from kmm.rules.images import image_configs
from kmm.rules.module.conditions import Problem
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.text import truncate

CONFIG_REVIEWED = "images"
"""ModuleImagesReconciler reports under this name, once it has brought a config up to date."""


@dataclass(frozen=True)
class Requester:
    """A Module or, on a hub, a ManagedClusterModule."""

    module: Key
    """It gives MOD_NAME and MOD_NAMESPACE."""
    node_selector: dict[str, str] | None
    """None where the nodes are in another cluster. Every Pod is then placed by build.selector."""
    leaving: bool
    """It is being removed, so nothing more is made for it."""
    resource: Resource[Any]
    obj: Object | None
    """The object that gets the events."""
    config_is_inherited: bool = False
    """The config is the Go operator's, and is about to be given its images' architectures."""


class Requesters(Protocol):
    def watches(self) -> Iterable[Watch[Any, Key]]:
        """Map each change of a requester to the keys of its configs."""

    def of(self, config: ModuleImagesConfig) -> Requester | None:
        """Return None for a config that another program looks after."""

    def report(self, config: Key, failures: Sequence[Failure]) -> None:
        """Show the failed writes that the config's own status cannot show."""


@dataclass(frozen=True)
class ModuleRequesters:
    """The Modules of this cluster. A preflight's config is made on behalf of its Module."""

    caches: Caches
    results: NodeResults

    def watches(self) -> Iterable[Watch[Any, Key]]:
        return [Watch(self.caches.modules, edited)]

    def of(self, config: ModuleImagesConfig) -> Requester | None:
        owner = config.metadata.controller
        if owner and owner.kind == MANAGED_CLUSTER_MODULES.kind:
            return None
        resolved = self.caches.resolve(image_configs.module_of(config))
        leaving = resolved.module is not None and resolved.gone
        inherited = self._is_inherited(config, resolved)
        selector = resolved.spec.selector
        return Requester(resolved.key, selector, leaving, MODULES, resolved.module, inherited)

    def _is_inherited(self, config: ModuleImagesConfig, module: ResolvedModule) -> bool:
        key = config.metadata.key
        is_kept_up = key == module.key and module.module is not None and not module.problems
        if not is_kept_up or all(image.architecture for image in config.spec.images):
            return False
        reviewed = CONFIG_REVIEWED in self.results.problems(module)
        return not (reviewed and self.caches.mics.get(key) is config)

    def report(self, config: Key, failures: Sequence[Failure]) -> None:
        self.results.found(self.caches.resolve(config), "image Pods", as_problems(failures))


def as_problems(failures: Sequence[Failure]) -> list[Problem]:
    return [Problem("WriteFailed", truncate(each.message), failed=True) for each in failures]
