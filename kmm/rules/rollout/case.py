"""What the checks of `assign` go by, for one Module on one node."""

from msgspec import Struct
from msgspec.structs import replace

from kmm.rules.module.ledger import Group, group_of
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import NOTHING, NodeRevision, same_driver, same_revision
from kmm.rules.node import kernel_state
from kmm.rules.node.assignment import Assignment, Origin
from kmm.rules.node.model import Decision, ModuleOnNode, Selection
from kmm.rules.rollout.adopt import adopt
from kmm.rules.rollout.selection import select
from kmm.rules.states import Reason


class Case(Struct, frozen=True):
    module: ResolvedModule
    node: ModuleOnNode
    selection: Selection
    group: Group
    spec: NodeRevision
    """What the spec asks for on this node."""
    own: Assignment | None
    """What the node has been given, resolved for the kernel that it runs now."""
    has_new_kernel: bool

    @property
    def is_loaded(self) -> bool:
        return kernel_state.loaded_now(self.node) is not None

    def keep(self, reason: Reason | None = None) -> Decision:
        return Decision(self.own, reason)

    def give(self, revision: NodeRevision, origin: Origin) -> Decision:
        if follows_in_place(self, revision) or same_revision(revision, self.spec):
            revision, origin = self.spec, Origin.SPEC
        own = self.own or Assignment(revision, origin)
        if same_revision(own.revision, revision) and own.origin is not Origin.ADOPTED:
            return Decision(replace(own, revision=revision))
        return Decision(replace(own, revision=revision, origin=origin, tried=""))


def gather(module: ResolvedModule, node: ModuleOnNode) -> Case:
    own = adopt(module, node)
    upgrade = own.upgrade if own and (module.rolling or own.oops_in(node.node)) else None
    revisions = (own.revision if own else NOTHING, upgrade.goal if upgrade else NOTHING)
    has_new_kernel = any(
        r.config and r.config.kernel_version != node.node.kernel for r in revisions
    )
    if own:
        # Nothing that an upgrade knows of its goal or its way back holds on another kernel.
        known = upgrade.fallback if upgrade and has_new_kernel else own.revision
        revision = module.for_kernel_of(node.node, known)
        # A revision with no image names no kernel, but only another kernel can give it one.
        has_new_kernel |= revision.is_mapped and not known.is_mapped
        own = replace(own, revision=revision, upgrade=upgrade)
        own = replace(own, upgrade=None, before_boot=None) if has_new_kernel else own
    selection, spec = select(module, node, own), module.current(node.node)
    return Case(module, node, selection, group_of(node.node), spec, own, has_new_kernel)


def has_the_specs_driver(case: Case, revision: NodeRevision) -> bool:
    return same_driver(revision, case.spec) and revision.has_loader == case.spec.has_loader


def follows_in_place(case: Case, revision: NodeRevision) -> bool:
    """Whether the spec's plugin takes the place of the revision's without a turn."""
    module, old, new = case.module, revision.id.plugin, case.spec.id.plugin
    if module.rolls_plugin or module.stopped or not has_the_specs_driver(case, revision):
        return False
    if old and new and old.role == new.role:
        return module.plugin_sets.running(old) is None
    return not module.paused
