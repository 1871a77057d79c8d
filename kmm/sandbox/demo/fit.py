"""Which nodes it takes for a set of Modules to come up."""

from collections.abc import Sequence
from dataclasses import dataclass

from informers.resource import Key
from kmm import labels
from kmm.api.images import ImageSpec
from kmm.api.module import Module
from kmm.rules.images.image_configs import for_kernel
from kmm.rules.images.kernels import mapping_for
from kmm.rules.names import matches
from kmm.sandbox import SandboxError
from kmm.sandbox.demo.kernels import kernels_matching
from kmm.sandbox.demo.standins import awaited
from kmm.sandbox.nodes.fleet import KERNEL

_NODES = 3


@dataclass(frozen=True)
class Plan:
    kernel: str
    labels: dict[str, str]
    modules: tuple[Module, ...] = ()
    """Those that are to come up on the node."""


def plan_nodes(modules: Sequence[Module]) -> list[Plan]:
    """Return at least three nodes; for each Module, one for each of its first three mappings."""
    by_key = {module.metadata.key: module for module in modules}
    plans: list[Plan] = []
    builders: list[Plan] = []
    for module in modules:
        stack = _with_awaited(module, by_key, ())
        wanted = {name: value for each in stack for name, value in _labels(each).items()}
        for kernel in _kernels(stack)[:_NODES]:
            plans.append(Plan(kernel, wanted, stack))
            for image in filter(None, (image_for(each, kernel) for each in stack)):
                if image.build and not matches(image.build.selector, wanted):
                    builder = Plan(kernel, image.build.selector)
                    builders += [builder] if builder not in builders else []
    return (plans * _NODES)[: max(_NODES, len(plans))] + builders


def image_for(module: Module, kernel: str) -> ImageSpec | None:
    return for_kernel(module, kernel)


def _with_awaited(
    module: Module, by_key: dict[Key, Module], waiting: tuple[Key, ...]
) -> tuple[Module, ...]:
    key = module.metadata.key
    if key in waiting:
        raise SandboxError(f"Module {key} can never load: its selector leads back to itself")
    stack = {key: module}
    for about in awaited(module).values():
        below = _with_awaited(by_key[about.module], by_key, (*waiting, key))
        stack |= {each.metadata.key: each for each in below}
    return tuple(stack.values())


def _labels(module: Module) -> dict[str, str]:
    spec = module.spec
    wanted = {name: value for name, value in spec.selector.items() if name not in awaited(module)}
    if spec.version and spec.upgrade_policy.strategy in ("", "Manual"):
        wanted[labels.version_module(*module.metadata.key)] = spec.version
    return wanted


def _kernels(stack: Sequence[Module]) -> list[str]:
    """Return, for each mapping, a kernel that all of these Modules can load on."""
    containers = [m.spec.module_loader.container for m in stack if m.spec.module_loader]
    kernels = [] if containers else [KERNEL]
    for container in containers:
        for mapping in container.kernel_mappings:
            examples = [mapping.literal] if mapping.literal else kernels_matching(mapping.regexp)
            kernels += [
                kernel
                for kernel in examples
                if mapping_for(container, kernel.removesuffix("+")) is mapping
                and all(mapping_for(other, kernel) for other in containers)
            ][:1]
    if not kernels:
        key = stack[0].metadata.key
        raise SandboxError(f"cannot think of a kernel for Module {key}; add a `literal` mapping")
    return list(dict.fromkeys(kernels))
