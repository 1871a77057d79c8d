"""What one Module asks for, worked out once for all its nodes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from threading import Lock

from cachetools import LRUCache, cached
from msgspec.structs import replace

from informers.resource import Key, Meta
from kmm import labels
from kmm.api.core import DaemonSet, Node, Toleration
from kmm.api.images import ImageSpec, ImageState
from kmm.api.module import Module, ModuleSpec
from kmm.api.nmc import Entry
from kmm.api.revision import Revision, Snapshot
from kmm.api.rollout import Rollout, Upgrade, UpgradePolicy
from kmm.rules import names, pods, taints
from kmm.rules.images.kernels import Resolved, architecture_of, resolve
from kmm.rules.lazy import lazy
from kmm.rules.module.ledger import Finding, Group, Ledger, group_of, newest_first, page_of
from kmm.rules.module.plugin_sets import PluginSets
from kmm.rules.module.revisions import (
    NodeRevision,
    PluginRevision,
    RevisionId,
    id_of,
    same_driver,
    snapshot_of,
)
from kmm.rules.pod_selector import PodSelector, parse_selector
from kmm.rules.validation import module_rules


# Every write of a Module's status makes a new ResolvedModule, with the same spec.
@cached(LRUCache(4096), lambda m: names.digest(m.metadata.key, m.spec, m.unreadable), Lock())
def _problems(module: Module) -> list[str]:
    return module_rules.problems(module)


@dataclass(frozen=True)
class ResolvedModule:
    key: Key
    module: Module | None
    """None when there is no such Module, and only what it left on nodes remains."""
    snapshots: tuple[Snapshot, ...] = ()
    """Its stored revisions, newest first."""
    daemon_sets: tuple[DaemonSet, ...] = ()
    images: tuple[ImageState, ...] = ()
    findings: tuple[Finding, ...] = ()
    """The ledger's, newest first."""
    unreadable: tuple[str, ...] = ()
    """A message for each of its ControllerRevisions and DaemonSets that cannot be decoded."""
    _by_kernel: dict[tuple[str, str, str], Resolved | None] = field(
        default_factory=dict, compare=False, init=False
    )
    _revisions: dict[tuple[RevisionId, Group], NodeRevision] = field(
        default_factory=dict, compare=False, init=False
    )

    @lazy
    def spec(self) -> ModuleSpec:
        return self.module.spec if self.module else ModuleSpec({})

    @property
    def policy(self) -> UpgradePolicy:
        return self.spec.upgrade_policy

    @lazy
    def gone(self) -> bool:
        """Nodes should lose the Module: it is deleted, and not protected from that."""
        if self.module is None:
            return True
        return self.module.metadata.deleting and not self.spec.deletion_protection

    @lazy
    def problems(self) -> list[str]:
        return [*_problems(self.module), *self.unreadable] if self.module else []

    @property
    def is_readable(self) -> bool:
        """Otherwise its selector, a DaemonSet or a failure in its ledger may be missing here."""
        return not (self.module is None or self.module.unreadable or self.unreadable)

    @lazy
    def snapshot(self) -> Snapshot:
        """The spec's revision. An invalid spec counts as empty."""
        return snapshot_of(ModuleSpec({}) if self.problems else self.spec)

    @lazy
    def revision_id(self) -> RevisionId:
        return id_of(self.snapshot)

    @lazy
    def stored(self) -> dict[RevisionId, Snapshot]:
        """The specs that are known, newest first."""
        found: dict[RevisionId, Snapshot] = {}
        for each in (self.snapshot, *self.snapshots):
            found.setdefault(id_of(each), each)
        return found

    @lazy
    def ledger(self) -> Ledger:
        return Ledger(list(self.stored), self.findings, self.revision)

    @lazy
    def ledger_to_go_by(self) -> Ledger:
        """After an abort, the spec's passes do not count, unless there is no way back."""
        rollout = self.rollout
        goes_back = rollout and rollout.aborted and rollout.failure
        if goes_back and not goes_back.take_back:
            return self.ledger.without(self.revision_id)
        return self.ledger

    @lazy
    def plugin_sets(self) -> PluginSets:
        return PluginSets(
            self.key, self.snapshot, self.snapshots, self.daemon_sets, self.rolls_plugin
        )

    @lazy
    def frozen(self) -> bool:
        """Nodes keep what they have: the spec is invalid, or not yet safe to act on."""
        if self.module is None or self.gone:
            return False
        return bool(
            self.problems
            or labels.MODULE_FINALIZER not in self.module.metadata.finalizers
            or self.snapshots[:1] != (self.snapshot,)
            or (self.rolling and self.plugin_sets.unidentified)
        )

    @property
    def restores_daemon_sets(self) -> bool:
        """An invalid spec changes none, but those that its nodes lack are made from revisions."""
        return bool(self.problems) and self.is_readable and not self.plugin_sets.unidentified

    def can_run_while_frozen(self, plugin: PluginRevision) -> bool:
        sets = self.plugin_sets
        return bool(sets.running(plugin) or (self.restores_daemon_sets and sets.spec_of(plugin)))

    @lazy
    def spec_key(self) -> Hashable:
        """Changes when the Module's own reconcilers must look at it again."""
        meta = self.module.metadata if self.module else Meta()
        return meta.uid, meta.generation, self.gone, self.frozen

    @lazy
    def node_key(self) -> Hashable:
        """Changes when every node must be planned again, and not only the upgrading ones."""
        rollout = (self.findings, self.progress, self.plugin_sets.run) if self.rolling else ()
        return self.spec_key, self.resource_names, rollout

    @lazy
    def progress(self) -> Rollout | None:
        """What the rollout says to all nodes."""
        return self.rollout and replace(
            self.rollout, nodes=(), canary_passed=False, lost_canaries=()
        )

    @lazy
    def role(self) -> labels.Role | None:
        """The role of the plugin that its nodes should run, outside a rollout."""
        running = [pods.role_of(each.metadata) for each in self.daemon_sets]
        if self.frozen and running and self.spec.role not in running:
            return running[0]
        return None if self.gone else self.spec.role

    @lazy
    def dependencies(self) -> dict[str, names.ModuleLabel]:
        """The labels in its selector that say that another Module is up."""
        parsed = {key: names.parse_label(key, value) for key, value in self.spec.selector.items()}
        return {
            key: label
            for key, label in parsed.items()
            if label and label.module != self.key and label.kind.endswith("ready")
        }

    @lazy
    def own_selector(self) -> dict[str, str]:
        """The selector, less the labels that other Modules set."""
        return {k: v for k, v in self.spec.selector.items() if k not in self.dependencies}

    @lazy
    def selector_hash(self) -> str:
        return names.digest(self.spec.selector)

    @lazy
    def rolling(self) -> bool:
        """A rollout moves its nodes, with a canary and a way back."""
        return self.strategy in ("Rolling", "Default") and not self.gone

    @lazy
    def strategy(self) -> str:
        return self.policy.strategy or ("Manual" if self.spec.version else "Default")

    @property
    def follows_version_label(self) -> bool:
        """Somebody else moves its nodes, perhaps a program that can approve nothing."""
        return self.strategy == "Manual" and bool(self.spec.version)

    @property
    def rolls_plugin(self) -> bool:
        """Otherwise an edit of the plugin alone is its DaemonSet's rolling update."""
        return self.rolling and self.strategy == "Rolling"

    @property
    def drain(self) -> str:
        """What an upgrade does about a busy node: Evict, Wait, or nothing at all."""
        return self.policy.drain or ("Evict" if self.strategy == "Rolling" else "")

    @lazy
    def resource_names(self) -> tuple[str, ...]:
        learnt = self.module.status.resource_names if self.module else ()
        return self.policy.resource_names or learnt

    @property
    def names_its_users(self) -> bool:
        return bool(self.policy.resource_names or self.pod_selector)

    @lazy
    def pod_selector(self) -> PodSelector | None:
        return None if self.problems else parse_selector(self.policy.pod_selector)

    @property
    def paused(self) -> bool:
        return self.rolling and self.policy.paused

    @property
    def stopped(self) -> bool:
        return self.rollout is not None and self.rollout.failure is not None

    @lazy
    def attempt(self) -> str:
        """Changes with each retry, and each edit but a pause or one of repair or kernelUpdates."""
        # Evict counts as unset, so that saying it aloud or leaving it out restarts nothing.
        drain = "" if self.policy.drain == "Evict" else self.policy.drain
        unpaused = replace(
            self.spec,
            upgrade_policy=replace(self.policy, paused=False, drain=drain),
            repair=None,
            kernel_updates=None,
        )
        annotations = self.module.metadata.annotations if self.module else {}
        return names.digest(unpaused, annotations.get(labels.ROLLOUT_RETRY))

    @lazy
    def rollout(self) -> Rollout | None:
        """status.rollout, unless it describes an earlier spec or attempt."""
        stored = self.module.status.rollout if self.module and self.rolling else None
        if self.module is None or stored is None:
            return None
        generation = self.module.metadata.generation
        return (
            stored
            if (stored.observed_generation, stored.attempt) == (generation, self.attempt)
            else None
        )

    @lazy
    def upgrades(self) -> dict[str, Upgrade]:
        """The nodes that the rollout has admitted, by name."""
        return {each.node: each for each in self.rollout.nodes} if self.rollout else {}

    def current(self, node: Node) -> NodeRevision:
        """Return what the spec asks for on a node."""
        return self.revision(self.revision_id, group_of(node))

    def good_while_frozen(self, group: Group) -> NodeRevision | None:
        """Return the group's good revision, if a frozen Module can give it as things stand."""
        if not (self.frozen and self.rolling and self.is_readable):
            return None
        good = self.ledger_to_go_by.good(group)
        lacks_plugin = good and good.id.plugin and not self.can_run_while_frozen(good.id.plugin)
        return None if lacks_plugin else good

    def revision(self, spec: RevisionId, group: Group) -> NodeRevision:
        """Return what a spec gives a group. If the spec is lost, that has no kernel module."""
        if (spec, group) not in self._revisions:
            snapshot = self._with_driver(spec.driver)
            found = snapshot and self._resolve(snapshot, group.kernel, group.architecture)
            version = snapshot.container.version if snapshot else ""
            self._revisions[spec, group] = NodeRevision(
                spec, found.config if found else None, version
            )
        return self._revisions[spec, group]

    def for_kernel_of(self, node: Node, revision: NodeRevision) -> NodeRevision:
        """Return the same spec's revision for the kernel that the node runs now."""
        if revision.config and revision.config.kernel_version == node.kernel:
            return revision
        found = self.revision(revision.id, group_of(node))
        # Under a rollout, another spec of that version would be an unproven one.
        namesake = (
            None if found.is_mapped or self.rolling else self.of_version(revision.version, node)
        )
        return namesake or replace(found, version=revision.version)

    def of_version(self, version: str, node: Node) -> NodeRevision | None:
        """Return the newest revision of a version that has an image for the node's kernel."""
        revisions = (self.revision(each, group_of(node)) for each in self.stored if version)
        return next((each for each in revisions if each.version == version and each.config), None)

    def entry(
        self,
        revision: NodeRevision,
        had: Entry | None = None,
        tolerations: tuple[Toleration, ...] | None = None,
    ) -> Entry | None:
        """Return a revision's kernel module as a NodeModulesConfig lists it.

        A kubelet can write its Node's annotations, so the account and the Secret never come from
        an assignment. They are the Module's or, where that has none or is invalid, those that
        the node had.
        """
        if revision.config is None:
            return None
        loader, secret = self.spec.module_loader, self.spec.image_repo_secret
        policy = (loader and loader.container.image_pull_policy) or "IfNotPresent"
        is_the_specs = revision.id.driver == self.snapshot.driver and not self.frozen
        if had and same_driver(had, revision) and not is_the_specs:
            return self.with_policy(had.without_status(), tolerations)
        if had and self.problems:
            config = replace(revision.config, image_pull_policy=had.config.image_pull_policy)
            entry = replace(had.without_status(), config=config)
            return replace(entry, version=revision.version, revision=revision.id.driver)
        entry = Entry(
            name=self.key.name,
            namespace=self.key.namespace,
            service_account_name="default",
            config=replace(revision.config, image_pull_policy=policy),
            image_repo_secret=secret if secret and secret.name else None,
            version=revision.version,
            revision=revision.id.driver,
        )
        return self._with_specs_policy(entry, tolerations) if self.module else entry

    def with_policy(self, entry: Entry, tolerations: tuple[Toleration, ...] | None = None) -> Entry:
        """Bring up to date what an entry takes from the Module, whichever revision it is of."""
        if self.module is None or self.problems:
            return entry
        return self._with_specs_policy(entry, tolerations)

    def _with_specs_policy(self, entry: Entry, tolerations: tuple[Toleration, ...] | None) -> Entry:
        spec, loader = self.spec, self.spec.module_loader
        account = (loader.service_account_name or "default") if loader else ""
        tolerations = spec.pod_tolerations if tolerations is None else tolerations
        keep_loaded = self.strategy == "OnReboot" or self.policy.reload == "Reboot"
        needs = sorted({str(each.module) for each in self.dependencies.values() if keep_loaded})
        return replace(
            entry,
            service_account_name=account or entry.service_account_name,
            tolerations=tolerations + taints.PRESSURE,
            dra_driver=spec.dra.driver_name if spec.dra else entry.dra_driver,
            keep_loaded=keep_loaded,
            needs=tuple(needs),
        )

    def image_of(self, entry: Entry, node: Node) -> ImageSpec | None:
        """Return how the entry's image is made, if its revision is still known."""
        return self.image_for(entry.revision, entry.config.kernel_version, architecture_of(node))

    def image_for(self, driver: str, kernel: str, architecture: str) -> ImageSpec | None:
        snapshot = self._with_driver(driver)
        resolved = snapshot and self._resolve(snapshot, kernel, architecture)
        return resolved.image if resolved else None

    def _with_driver(self, driver: str) -> Snapshot | None:
        return next((each for each in self.stored.values() if each.driver == driver), None)

    def _resolve(self, snapshot: Snapshot, kernel: str, architecture: str) -> Resolved | None:
        memo = (snapshot.driver, kernel, architecture)
        if memo not in self._by_kernel:
            self._by_kernel[memo] = resolve(self.key, snapshot.container, kernel, architecture)
        return self._by_kernel[memo]


def resolve_module(
    key: Key,
    module: Module | None,
    revisions: Sequence[Revision],
    daemon_sets: Sequence[DaemonSet] = (),
    images: tuple[ImageState, ...] = (),
    unreadable: tuple[str, ...] = (),
) -> ResolvedModule:
    """Put a Module together with the objects that are stored for it."""
    snapshots = tuple(each.data for each in sorted(revisions, key=lambda each: -each.revision))
    findings = newest_first(found for each in revisions for found in page_of(each).findings)
    return ResolvedModule(key, module, snapshots, tuple(daemon_sets), images, findings, unreadable)
