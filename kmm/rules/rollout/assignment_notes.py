"""What an assignment remembers of its node, beside the revision."""

from msgspec.structs import replace

from kmm import labels
from kmm.rules import taints
from kmm.rules.module.revisions import same_revision
from kmm.rules.node.assignment import Assignment, StartupTaint
from kmm.rules.rollout.case import Case


def kept_current(case: Case, assignment: Assignment) -> Assignment:
    """Note what the node has been seen with, for the day when that changes."""
    module, node = case.module, case.node
    if case.is_loaded:
        boot_id = node.node.status.node_info.boot_id
        assignment = replace(assignment, boot_id=boot_id, before_boot=None)
    elif not assignment.revision.has_loader:
        assignment = replace(assignment, boot_id="")
    if module.frozen and case.own:
        return assignment
    if node.devices.offered < node.devices.best:
        assignment = replace(assignment, best_devices=node.devices.best)
    if same_revision(assignment.revision, case.spec) and assignment.upgrade is None:
        assignment = replace(assignment, resource_names=_resource_names(case, assignment))
    assignment = replace(assignment, other_resources=_other_resources(case, assignment))
    if assignment.startup_taint or module.spec.startup_taint:
        assignment = replace(assignment, startup_taint=_startup_taint(case, assignment))
    if (was := assignment.unhealthy) and not was.own_fault and was.attempt != module.attempt:
        assignment = replace(assignment, unhealthy=None)  # A correction gets its own deadline.
    if case.own and (case.selection.held or not case.selection.selected):
        return assignment
    tolerations = module.spec.pod_tolerations
    return replace(assignment, selector_hash=module.selector_hash, tolerations=tolerations)


def _startup_taint(case: Case, assignment: Assignment) -> StartupTaint | None:
    key, boot_id = case.module.spec.startup_taint, case.node.node.status.node_info.boot_id
    known = assignment.startup_taint
    if known is None or known.key != key:
        return StartupTaint(key, boot_id) if key else None
    # A boot under an upgrade's taint is noted when that is lifted, so that one follows the other.
    if known.boot_id == boot_id or taints.upgraded_by(case.node.node):
        return known
    return StartupTaint(key, boot_id, has_returned=True)


def _resource_names(case: Case, assignment: Assignment) -> tuple[str, ...]:
    """What was learnt of a plugin that the spec has dropped could not be learnt again."""
    module, have = case.module, case.node.node.metadata.labels
    still_runs = labels.plugin_target(*module.key, "device-plugin") in have
    if still_runs and not module.spec.device_plugin:
        return module.resource_names or assignment.resource_names
    return module.policy.resource_names


def _other_resources(case: Case, assignment: Assignment) -> tuple[str, ...] | None:
    """What the node offers while no device plugin of ours can run there is somebody else's."""
    module, node, plugin = case.module, case.node, assignment.revision.id.plugin
    known = assignment.other_resources
    if plugin is None or plugin.role != "device-plugin" or module.policy.resource_names:
        return known
    label = labels.plugin_target(*module.key, plugin.role)
    if assignment.revision.has_loader:
        label = labels.ready(*module.key)
    if node.plugins or label in node.node.metadata.labels:
        return known
    offered = node.node.extended_resources
    if node.assignment is None or node.assignment.revision.id.plugin is None:
        return offered
    if module.resource_names or not assignment.reloading:
        return known
    # The kubelet goes on counting a stopped plugin's devices for a while, and then lists none.
    new = [name for name in node.node.listed_resources if known is not None and name not in known]
    return tuple(name for name in offered if [name] != new)
