"""Where an image is built from a node's own headers and compiler."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kmm.api.core import Node, Toleration
from kmm.api.images import ImageSpec
from kmm.rules import taints
from kmm.rules.coming_kernels import installed_on
from kmm.rules.images.distributions import advice, distribution_of
from kmm.rules.images.kernels import architecture_of
from kmm.rules.names import matches


class BuildNodes(NamedTuple):
    names: Sequence[str] = ()
    obstacle: str = ""
    """Why there is none."""

    def for_attempt(self, retries: int) -> str:
        """Each retry takes the next node, as one may lack the headers, the tools or the room."""
        return self.names[retries % len(self.names)] if self.names else ""


def build_nodes(
    image: ImageSpec,
    module_selector: dict[str, str],
    tolerations: Sequence[Toleration],
    nodes: Iterable[Node],
) -> BuildNodes:
    """Return the nodes that may build the image: those that run its kernel or have it installed."""
    kernel, builders = image.kernel_version, image.build.selector if image.build else {}
    if (distribution := distribution_of(kernel)) and distribution.obstacle and not builders:
        return BuildNodes(obstacle=advice(kernel))
    selected = [
        node
        for node in nodes
        if matches(builders or module_selector, node.metadata.labels)
        and image.architecture in ("", architecture_of(node))
    ]
    with_kernel = [node for node in selected if kernel in installed_on(node)]
    # A node that is set aside for builds may have the headers without the kernel.
    candidates = with_kernel or (selected if builders else [])
    usable = [
        node.metadata.name
        for node in candidates
        if node.up_since is not None and not taints.untolerated(node, tolerations)
    ]
    if usable:
        return BuildNodes(sorted(usable))
    if candidates:
        return BuildNodes(obstacle=f"each node that could build for {kernel} is down or tainted")
    return BuildNodes(
        obstacle=f"it is built from a node's headers, and no node is known to have {kernel};"
        " install it on one and set kernelUpdates.prepare, or set build.selector to a node that"
        " has its headers"
    )
