"""Keeps a Module's device-plugin DaemonSets, status.devicePlugin and status.resourceNames."""

from collections.abc import Iterator

from controllers.helpers.plugin import PluginReconciler
from controllers.helpers.status import set_status
from informers.writes import Action, Write
from kmm.rules.module.resolved import ResolvedModule


class DevicePluginReconciler(PluginReconciler):
    role = "device-plugin"
    status_field = "devicePlugin"

    def _plan_status(self, module: ResolvedModule) -> Iterator[Write]:
        """The plugin's resources are those that all its nodes began to offer when it started."""
        yield from super()._plan_status(module)
        with self._results.summary(module) as summary:
            seen = [set(names) for names in summary.new_resources]
        new = (set.intersection(*seen) or set.union(*seen)) if seen else set()
        learnt = sorted(new.union(module.resource_names))
        # Another vendor's plugin may have started at the same time, and its users are not ours.
        has_one_vendor = len({name.partition("/")[0] for name in learnt}) == 1
        if module.module and has_one_vendor and not new.issubset(module.resource_names):
            about = {"module": str(module.key), "resources": ", ".join(learnt)}
            action = Action("learn resources", "nodes began to offer them with the plugin", about)
            yield set_status(module.module, {"resourceNames": learnt}, action)
