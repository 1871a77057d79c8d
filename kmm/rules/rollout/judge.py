"""What a reloaded node says of the revision that it was given. A verdict needs evidence."""

import sys
from datetime import datetime, timedelta

from msgspec import Struct

from informers.resource import Key
from kmm.api.worker_report import WorkerReport
from kmm.rules.module.conditions import IMAGE_REFUSED
from kmm.rules.module.ledger import Finding, Group
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.module.revisions import same_driver, same_revision
from kmm.rules.node import model, pulling
from kmm.rules.node.assignment import (
    Assignment,
    Failed,
    NodeUpgrade,
    NoVerdict,
    Passed,
    Purpose,
    Reloading,
    Verdict,
    Verifying,
)
from kmm.rules.node.health_check import Check, CheckState
from kmm.rules.node.model import NodePlan
from kmm.rules.states import State

MOST_DOUBLINGS = 6
"""A node that keeps giving no verdict waits twice as long each time, up to this many times."""


class UpgradingNode(Struct, frozen=True):
    """What is observed of a node that is admitted, or is being upgraded."""

    name: str
    plan: NodePlan
    group: Group = Group()
    boot_id: str = ""
    plugin_pods: tuple[str, ...] = ()
    """By UID."""
    up: bool = True
    marked_for_removal: bool = False
    taint_holder: Key | None = None
    users: str = ""
    """Who still uses the devices, and why."""
    blocked: bool = False
    """Some user is not on its way out."""
    is_free: bool = False
    """Its Pods were read just now, and a drain would wait for none."""
    evictions_due: bool = False
    devices: int | None = None
    """How many it offers, if there is a way to count them."""
    best_devices: int = 0
    """How many it would offer if it were well."""
    enough_devices: int = sys.maxsize
    resources: tuple[tuple[str, int], ...] = ()
    """How much it offers of each extended resource that may be the device plugin's."""
    best_resources: tuple[tuple[str, int], ...] = ()
    """The most that it has offered of each."""
    unobserved: str = ""
    """Why its Pods or its devices could not be read."""
    serving_dependents: tuple[Key, ...] = ()
    dependent_down: str = ""
    """Which of the dependents in its baseline does not serve, and why."""
    dependent_stuck: str = ""
    """Which dependent fails to unload, and why. Waiting will not help that."""
    check: Check = Check()
    has_tried_goal: bool = False
    """The goal's kernel module is loaded, or its loader has been started."""
    kernel_log: WorkerReport | None = None
    """None unless it has just been read."""
    watched_since: datetime | None = None
    """When this manager took over. Before that, perhaps none was there to move the node on."""


def judge(
    module: ResolvedModule, assignment: Assignment, node: UpgradingNode, now: datetime
) -> Verdict | None:
    """Return None while it is too early to say."""
    upgrade = assignment.upgrade
    assert upgrade is not None
    assert isinstance(upgrade.phase, Reloading)
    if (enough := verified_at(module, upgrade)) is not None:
        if now < enough:
            return None
        best = min(upgrade.before.best_devices, node.enough_devices)
        if node.devices is not None and node.devices < best:
            why = f"it offers {node.devices} of {best} devices, as before, which proves nothing"
            return no_verdict(module, assignment, why, now)
        # A node that began before another one failed must not pass for later news.
        return Passed(Finding(upgrade.goal.id, node.group, True, upgrade.began, node.name))

    lacks = shortfall(upgrade, node)
    check_failed = not lacks and node.check.state is CheckState.FAILED
    if not check_failed and (upgrade.phase.paused_at or now < deadline(module, upgrade, node)):
        return None
    why = lacks or node.check.message
    if excuse := _excuse(upgrade, node):
        return no_verdict(module, assignment, f"{excuse}: {why}", now)
    return failed(module, upgrade, node, why, now)


def judge_check(
    module: ResolvedModule, assignment: Assignment, node: UpgradingNode, now: datetime
) -> Failed | NoVerdict | None:
    """Judge a node that still serves by what it has found against the next image, if anything."""
    turn, findings = node.plan.turn, node.plan.findings
    if turn and turn.repair and node.plan.pull_failure:
        # Unlike a missing image of the spec's, this is no reason for other nodes to wait.
        why = f"its {turn.repair} needs an image: {node.plan.pull_failure}"
        return no_verdict(module, assignment, why, now)
    if not (turn and findings):
        return None
    if not pulling.blames_image(findings):
        why = f"the node is not fit for the image: {pulling.quote(findings)}"
        return no_verdict(module, assignment, why, now)
    finding = Finding(turn.goal.id, node.group, False, now, node.name)
    return Failed(finding, f"{IMAGE_REFUSED}: {pulling.quote(findings)}", module.attempt)


def failed(
    module: ResolvedModule, upgrade: NodeUpgrade, node: UpgradingNode, why: str, now: datetime
) -> Failed:
    # If an edit has overtaken the upgrade, its failure does not stop the new spec's rollout.
    is_current = same_revision(upgrade.goal, module.revision(module.revision_id, node.group))
    attempt = module.attempt if is_current else upgrade.attempt
    finding = Finding(upgrade.goal.id, node.group, False, now, node.name)
    return Failed(finding, why[:2000], attempt, take_back=upgrade.purpose is Purpose.TAKE_BACK)


def _excuse(upgrade: NodeUpgrade, node: UpgradingNode) -> str:
    """Say why a node that has not come up is no evidence against the revision."""
    if node.marked_for_removal:
        return "it is being removed"
    has_old_driver = node.plan.loaded and not same_driver(node.plan.loaded, upgrade.goal)
    if node.up and (
        has_old_driver or node.plan.state is State.UNLOAD_FAILED or node.dependent_stuck
    ):
        return "its old driver does not unload"
    return "it was broken before its upgrade too" if upgrade.before.broken else ""


def shortfall(upgrade: NodeUpgrade, node: UpgradingNode) -> str:
    """Say what the node lacks, the health check apart."""
    if not node.up:
        return "the node is not ready"
    if not node.plan.running:
        return node.users or node.dependent_stuck or str(node.plan.reason)
    expected = min(upgrade.before.devices, node.enough_devices)
    if node.devices is not None and (lacks := model.shortfall(node.devices, expected)):
        return lacks
    offered, had = dict(node.resources), dict(upgrade.before.resources)
    for name, amount in had.items():
        # A new plugin may offer the same devices under another of its vendor's names.
        vendor = name.partition("/")[0] + "/"
        renamed = (n for new, n in offered.items() if new not in had and new.startswith(vendor))
        left, expected = offered.get(name) or sum(renamed), min(amount, node.enough_devices)
        if lacks := model.shortfall(left, expected, name):
            return lacks
    return node.dependent_down


def verified_at(module: ResolvedModule, upgrade: NodeUpgrade) -> datetime | None:
    """Return when the node will have been healthy for long enough, if it is healthy."""
    since = upgrade.phase.healthy_since if isinstance(upgrade.phase, Verifying) else None
    return since and since + timedelta(seconds=module.policy.min_ready_seconds)


def deadline(module: ResolvedModule, upgrade: NodeUpgrade, node: UpgradingNode) -> datetime:
    assert isinstance(upgrade.phase, Reloading)
    began = upgrade.phase.started_at
    if node.watched_since and not node.plan.state.failed:
        began = max(began, node.watched_since)
    return began + timedelta(seconds=module.policy.progress_deadline_seconds)


def no_verdict(
    module: ResolvedModule, assignment: Assignment, why: str, now: datetime
) -> NoVerdict:
    earlier = assignment.verdict.tries if isinstance(assignment.verdict, NoVerdict) else 0
    seconds = module.policy.progress_deadline_seconds << min(earlier, MOST_DOUBLINGS)
    return NoVerdict(why[:2000], module.attempt, now + timedelta(seconds=seconds), earlier + 1)
