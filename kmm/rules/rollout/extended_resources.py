"""Which of a node's extended resources are a Module's device plugin's, and which somebody else's.

Nothing in the API says so. Unless the spec names them, they are learnt from what a node begins to
offer when the plugin starts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kmm import labels
from kmm.api.core import Node
from kmm.rules import pods
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.assignment import Assignment


@dataclass(frozen=True, slots=True)
class ExtendedResources:
    module: ResolvedModule
    node: Node
    assignment: Assignment | None
    neighbours: Sequence[ResolvedModule]
    """The other Modules whose plugins run on the node."""

    @property
    def has_device_plugin(self) -> bool:
        plugin = self.assignment.revision.id.plugin if self.assignment else None
        target = labels.plugin_target(*self.module.key, "device-plugin")
        is_assigned = plugin is not None and plugin.role == "device-plugin"
        have = self.node.metadata.labels
        # The Go operator's DaemonSet runs with neither an assignment nor our label.
        inherited = (each for each in self.module.daemon_sets if pods.runs_on(each, have))
        roles = (pods.role_of(each.metadata) for each in inherited)
        return is_assigned or target in have or "device-plugin" in roles

    def ours(self) -> set[str]:
        """Those that the spec names or that were learnt, and those of the node's own revision."""
        earlier = self.assignment.resource_names if self.assignment else ()
        return {*self.module.resource_names, *earlier}

    def not_ours(self) -> set[str] | None:
        """Those that are known to be somebody else's. None if that is true of all but ours."""
        if self.module.policy.resource_names or not self.has_device_plugin:
            return None
        # What the node offered earlier may be a stale count of ours, unless ours is known by now.
        before = self._offered_before if self.module.resource_names else None
        return {*(before or ()), *self._of_neighbours()}

    def in_doubt(self) -> list[str]:
        """Those that the node has, or has had, and that no other Module accounts for."""
        others = self._of_neighbours()
        return [name for name in self.node.listed_resources if name not in others]

    def only_candidate(self) -> list[str]:
        """Nothing is learnt of a plugin that ran before we came, or has lost all its devices.

        Its resource may still be the only one that is unaccounted for.
        """
        own, before = self.assignment, self._offered_before
        if not (own and self.has_device_plugin and (before is None or own.best_devices)):
            return []
        candidates = [name for name in self.in_doubt() if name not in (before or ())]
        return candidates if len(candidates) == 1 else []

    @property
    def can_tell_new(self) -> bool:
        """Whether we saw the node before its device plugin started."""
        return self._offered_before is not None

    def before_renaming(self) -> Sequence[str]:
        """Those under which an earlier plugin may still offer what the spec's has renamed."""
        if self.assignment and self.assignment.resource_names:
            return self.assignment.resource_names
        vendors = tuple(name.partition("/")[0] + "/" for name in self.module.resource_names)
        offered = (name for name in self.in_doubt() if name in self.node.extended_resources)
        return [name for name in offered if name.startswith(vendors)] or self.module.resource_names

    def new(self) -> tuple[str, ...]:
        """Those that the node has begun to offer since the device plugin started there.

        Once ours are known, that is news only in their place, as after a renaming.
        """
        before, offered = self._offered_before, self.node.extended_resources
        if before is None or any(name in offered for name in self.module.resource_names):
            return ()
        others = {*before, *self._of_neighbours()}
        return tuple(name for name in offered if name not in others)

    @property
    def _offered_before(self) -> tuple[str, ...] | None:
        return self.assignment.other_resources if self.assignment else None

    def _of_neighbours(self) -> set[str]:
        """What another Module has only learnt counts once this one has learnt something else."""
        ours, found = set(self.module.resource_names), set[str]()
        for other in self.neighbours:
            is_distinct = ours and ours.isdisjoint(other.resource_names)
            found.update(other.resource_names if is_distinct else other.policy.resource_names)
            classes = other.spec.dra.device_classes if other.spec.dra else ()
            found.update(each.extended_resource_name for each in classes)
        return found
