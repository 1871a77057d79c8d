"""Making an assignment from what a node runs.

It serves a node of the Go operator's, a restore and a lost annotation alike. No other rule works
out a revision from a node's entries or labels.
"""

from msgspec.structs import replace

from kmm import labels
from kmm.api.core import Toleration
from kmm.api.nmc import Entry
from kmm.rules import names, pods, taints
from kmm.rules.module.ledger import group_of
from kmm.rules.module.plugin_sets import slot_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NodeRevision, PluginRevision, RevisionId, same_driver
from kmm.rules.node import kernel_state
from kmm.rules.node.assignment import Assignment, Origin
from kmm.rules.node.model import ModuleOnNode

UNKNOWN = "unknown"
"""Stands for the hash of a spec that we do not have."""


def adopt(module: ResolvedModule, node: ModuleOnNode) -> Assignment | None:
    """Return the node's assignment, rebuilt if it is missing or the node runs something else."""
    stored, loaded = node.assignment, kernel_state.loaded_now(node)
    labelled = module.plugin_sets.selected_by(node.node.metadata.labels)
    if stored and kernel_state.rebooted(node):
        labelled = None  # The labels of an earlier boot say nothing of what runs now.
    if stored and (stored.reloading or _agrees(stored.revision, loaded, labelled)):
        return stored
    had = loaded or (None if stored else node.wanted or node.recorded)
    revision = (
        _with_entry(module, node, had, labelled) if had else _by_labels(module, node, labelled)
    )
    if revision is None:
        return stored
    assignment = stored or Assignment(tolerations=_tolerations(module, node))
    return replace(assignment, revision=revision, origin=Origin.ADOPTED, tried="")


def _agrees(assigned: NodeRevision, loaded: Entry | None, labelled: PluginRevision | None) -> bool:
    # A kernel module that cannot unload stays until the boot, though the node was told to drop it.
    lingers = loaded is not None and loaded.keep_loaded and not assigned.has_loader
    has_its_driver = loaded is None or lingers or same_driver(loaded, assigned)
    return has_its_driver and labelled in (None, assigned.id.plugin)


def _with_entry(
    module: ResolvedModule, node: ModuleOnNode, had: Entry, labelled: PluginRevision | None
) -> NodeRevision:
    alike = [each for each in _candidates(module, node) if same_driver(each, had)]
    alike.sort(key=lambda each: each.id.driver != had.revision)
    schedule = node.node.metadata.labels.get(labels.version_schedule_pod(*module.key), "")
    of_version = module.plugin_sets.of_version(had.version, schedule)
    plugin = labelled or (alike[0].id.plugin if alike else of_version or _lost_plugin(module, node))
    driver = alike[0].id.driver if alike else had.revision or UNKNOWN
    return NodeRevision(RevisionId(driver, plugin), had.config, had.version)


def _by_labels(
    module: ResolvedModule, node: ModuleOnNode, labelled: PluginRevision | None
) -> NodeRevision | None:
    """Only the labels are left. They name a plugin, which several specs may share.

    The kernel module is then a guess, which a loader corrects when it finds the earlier load.
    """
    is_ready = kernel_state.lacks_record(node, module.key)
    if not (labelled or is_ready):
        return _inherited_plugin(module, node)
    fitting = (
        each
        for each in _candidates(module, node)
        if labelled in (None, each.id.plugin) and each.is_mapped and (each.config or not is_ready)
    )
    if found := next(fitting, None):
        return found
    others = (each for each in _candidates(module, node) if each.config and is_ready)
    guess = next(others, NodeRevision())
    return replace(guess, id=RevisionId(guess.id.driver, labelled))


def _inherited_plugin(module: ResolvedModule, node: ModuleOnNode) -> NodeRevision | None:
    """A DaemonSet that has yet to say which revision it runs serves the node all the same."""
    for each in module.plugin_sets.unidentified:
        role, version = slot_of(each)
        if role and pods.runs_on(each, node.node.metadata.labels):
            return NodeRevision(RevisionId("", PluginRevision(role, version, UNKNOWN)))
    return None


def _candidates(module: ResolvedModule, node: ModuleOnNode) -> list[NodeRevision]:
    """Return what each known spec gives the node, the likeliest first."""
    group = group_of(node.node)
    revisions = [module.revision(spec, group) for spec in module.stored]
    return sorted(revisions, key=lambda each: not module.ledger.has_passed(group, each))


def _lost_plugin(module: ResolvedModule, node: ModuleOnNode) -> PluginRevision | None:
    have = node.node.metadata.labels
    roles = (role for role in names.ROLES if labels.plugin_target(*module.key, role) in have)
    return next((PluginRevision(role, "", UNKNOWN) for role in roles), None)


def _tolerations(module: ResolvedModule, node: ModuleOnNode) -> tuple[Toleration, ...]:
    """Return what the node's kernel module tolerates or, if it has none, its plugin."""
    running = (each for each in module.daemon_sets if pods.runs_on(each, node.node.metadata.labels))
    of_plugin = next((each.spec.template.spec.tolerations for each in running), None)
    had = node.wanted or node.recorded
    given = had.tolerations if had else of_plugin or module.spec.pod_tolerations
    ours = (*taints.ALWAYS_TOLERATED, taints.NO_SCHEDULE)
    return tuple(each for each in given if each not in ours or each in module.spec.tolerations)
