"""The five promises to users, judged as harm. Each check has its fair excuses beside it.

1. No job loses its driver by our hand.
2. A bad edit costs one node.
3. A node that joins or boots gets a driver that works, if its group has one.
4. Losing our own records disturbs nobody.
5. The status says no more than is true.

The second and third do not bind where the user moves the nodes, nor a plugin that its DaemonSet
updates in place.

A check returns the harm that it finds, or None. The tuples at the end say when each is made.
"""

from kmm import labels
from tests.model.evidence import ANY_PLUGIN
from tests.model.objects import (
    OVERSIZE_REGEXP,
    Violation,
    condition,
    group_of,
    has_rollouts,
    has_version,
    is_mapped,
    is_selected,
    is_tainted,
    is_up,
    labels_of,
    obstacles,
    repair_of,
    revision_of,
    role_of,
    rollout_of,
    should_serve,
    strategy_of,
)

OF_ROLLOUTS = (2, 3)
REPLACED_PLUGIN = "plugin, for one that its DaemonSet starts in its place,"


def allows_evictions(spec):
    """A Module that says Rolling, and not `drain: Wait`, has asked for them."""
    unset = "Evict" if strategy_of(spec) == "Rolling" else None
    return spec["upgradePolicy"].get("drain", unset) == "Evict"


def judge(checks, seen, *about):
    for check in checks:
        if harm := check(seen, *about):
            raise Violation(f"promise {check.promise}, {check.__name__}", harm)


def promise(number):
    def mark(check):
        check.promise = number
        return check

    return mark


def _is_removal(seen, name):
    node, spec = seen.world["nodes"][name], seen.spec
    if spec is None or not is_selected(spec, node):
        return True
    return any(taint["effect"] == "NoExecute" for taint in obstacles(spec, node))


def _may_own_the_driver(seen):
    """A second Module with the same kernel module can have been on a node first."""
    return "twin" not in seen.world["modules"]


@promise(1)
def a_job_keeps_its_driver(seen, name, what):
    if not seen.world.machines[name].user or _is_moved_past_an_unknown_user(seen, name):
        return None
    # Its successor must then come, which `a_job_gets_a_plugin_back` sees to.
    if what == REPLACED_PLUGIN or (what == "plugin" and _may_be_swapped(seen, name)):
        return None
    return f"{name} loses its {what} under a running job"


def _is_moved_past_an_unknown_user(seen, name):
    """A version label waits only for users that are known for certain."""
    if seen.spec is None:
        return False
    spec, status = seen.module["spec"], seen.module.get("status", {})
    is_named = spec["upgradePolicy"].get("resourceNames") or status.get("resourceNames")
    is_unknown = seen.world.machines[name].user == "device-plugin" and not is_named
    return is_unknown and has_version(spec) and strategy_of(spec) == "Manual"


def _may_be_swapped(seen, name):
    """An upgrade may give a node another plugin of the same kind, while its job runs on."""
    role, running = seen.world.machines[name].user, seen.world.revision_on(name)[1]
    alike = (spec for spec in seen.specs if role_of(spec) == role)
    node = seen.world["nodes"][name]
    is_restarted = "RestartPlugin" in seen.nodes[name].repairs
    has_another = any(revision_of(spec, node)[1] != running for spec in alike)
    return is_tainted(node) and (is_restarted or has_another)


@promise(1)
def a_job_gets_a_plugin_back(seen, name):
    world, node = seen.world, seen.world["nodes"][name]
    role = world.machines[name].user
    if not seen.nodes[name].job_lost_its_plugin or not is_up(node):
        return None
    if any(labels_of(pod)[labels.ROLE] == role for pod in world.plugins(name)):
        return None
    if _is_moved_past_an_unknown_user(seen, name):
        return None
    return f"the job on {name} is left without a plugin"


@promise(1)
def nobody_is_evicted_unasked(seen, name):
    spec = seen.spec
    if not _is_removal(seen, name) and allows_evictions(spec):
        # Only a reboot needs the Pods gone that have none of the Module's devices.
        is_spared = seen.world.has_others_job(name) and "reload" not in spec["upgradePolicy"]
        return is_spared and f"the job on {name} is evicted, though its device is another vendor's"
    return f"the job on {name} is evicted"


@promise(1)
def a_node_that_works_is_not_repaired(seen, name, step):
    if any(each.startswith("check of") for each in seen.world.failed[name]):
        return None
    return seen.nodes[name].is_steady and f"{name} gets a {step}, though it has served throughout"


@promise(1)
def each_repair_is_tried_once(seen, name, step):
    return step in seen.nodes[name].repairs and f"{name} gets another {step}"


@promise(2)
def a_plugin_runs_on_its_own_driver(seen, name, revision):
    # What is lost may have to be guessed.
    if revision[1] == ANY_PLUGIN or seen.ever_lost or seen.was_specified(revision, name):
        return None
    return f"{name} runs {revision}, which no spec has asked for"


@promise(2)
def one_canary_at_a_time(seen, name, revision):
    # A node that had no working driver loses nothing, and a proven one that has gone bad since
    # could not be foreseen.
    if not seen.is_a_trial(name, revision):
        return None
    # A canary that is marked for removal no longer counts. Nor does one that had come to grief
    # before the user's last edit or retry, or whose own records were lost.
    others = [each for each in seen.canaries() if each != name]
    return others and f"{name} gives up its driver for {revision}, while {others} still try theirs"


@promise(2)
def what_has_failed_goes_no_further(seen, name, revision):
    attempt, where = seen.failed.get(revision, (None, None))
    # An edit or a retry allows one more canary, and so does the loss of the failure's record.
    if attempt != seen.attempt or where == name or not seen.is_a_trial(name, revision):
        return None
    return f"{name} gives up its driver for {revision}, which has failed on {where}"


@promise(2)
def two_lost_canaries_are_the_last(seen, name, revision):
    # One may be chance. Nodes that were marked for removal do not count.
    if len(seen.lost_canaries) < 2 or not seen.is_a_trial(name, revision):
        return None
    return f"{name} tries {revision} after {seen.lost_canaries} hung and were deleted"


@promise(2)
def a_failed_take_back_is_the_last(seen, name, revision):
    abort, record = seen.abort, seen.nodes[name]
    # Once a node has passed with the old revision, the others may follow within the budget.
    if not abort or abort.passed or abort.attempt != seen.attempt:
        return None
    # Nodes that the abort found half-way turn back at once, and any may return to what it ran.
    if name in abort.under_way or not record.gave_up_its_driver:
        return None
    if record.served_with and revision[0] == record.served_with[0]:
        return None
    if abort.failed_on in (None, name):
        return None
    return f"{name} is taken back to {revision}, which has failed on {abort.failed_on}"


@promise(2)
def a_failure_stops_the_rollout(seen, name):
    failure = seen.failure
    if not failure or failure.attempt != seen.attempt or seen.abort or name in failure.under_way:
        return None
    # A node may be repaired, or taken back from the revision that has failed.
    if repair_of(seen.module, name) or not seen.serves_fully(name):
        return None
    if seen.world.revision_on(name) == seen.in_spec(name):
        return None
    return f"{name} is upgraded after the rollout has failed"


@promise(2)
def no_new_node_gets_what_has_failed(seen, name, release):
    attempt, where = seen.failed.get((release, ANY_PLUGIN), (None, None))
    # The manager may not have come to its verdict yet.
    if attempt != seen.attempt or where == name or not seen.failure:
        return None
    # It may work in this node's group, or be in its kernel already.
    if seen.is_proven((release, ANY_PLUGIN), name) or seen.world.machines[name].driver == release:
        return None
    return f"{name} is given {release}, which has failed on {where}"


@promise(3)
def a_new_node_is_spared_a_bad_driver(seen, name, revision):
    # A node that has just booted may be the canary.
    if not seen.nodes[name].is_owed_a_driver or seen.is_admitted(name):
        return None
    # A driver that has worked in its group, and has gone bad since, could not be foreseen.
    if seen.is_proven(revision, name):
        return None
    faulty = seen.world.is_faulty(revision, group_of(seen.world["nodes"][name]))
    return faulty and f"{name} gets {revision}, though its group has a revision that works"


@promise(3)
def a_new_node_comes_to_serve(seen, name):
    world, node = seen.world, seen.world["nodes"][name]
    if not seen.nodes[name].is_owed_a_driver or not _may_own_the_driver(seen):
        return None
    # It may be the canary, have dead devices, or be kept from the Module.
    if seen.is_admitted(name) or name in world.dead_nodes or not should_serve(seen.spec, node):
        return None
    # What has worked in its group may have gone bad since.
    group = group_of(node)
    if any(world.is_faulty(revision, group) for revision in seen.proven[group]):
        return None
    # A spec with neither a kernel module nor a plugin may be the good one.
    if any(spec.keys().isdisjoint(("moduleLoader", "dra", "devicePlugin")) for spec in seen.specs):
        return None
    # A plugin that is updated in place has no canary.
    if strategy_of(seen.spec) is None and world.revision_on(name)[1] in world.broken_images:
        return None
    # A bad driver that will not unload, or a load that hangs, can only go with a boot.
    if name in world.busy_nodes or world.machines[name].stuck:
        return None
    return f"{name} has {world.revision_on(name)} and does not serve, though its group can"


@promise(4)
def a_loss_takes_nothing_from_a_node(seen, name, what):
    # Anything else that has happened meanwhile may be the cause, and so may an unfinished rollout.
    if not seen.lost or not seen.nodes[name].was_settled:
        return None
    return f"{name} loses its {what} after the loss of {sorted(seen.lost)}"


@promise(4)
def a_node_serves_again_after_a_loss(seen, name):
    record = seen.nodes[name]
    if not seen.lost or not record.was_settled or seen.serves(name) or seen.is_admitted(name):
        return None
    # A revision that is in no DaemonSet, no ControllerRevision and no valid spec is gone for good.
    # The status must then say that it is lost, or that the spec is invalid.
    ready = condition(seen.module, "Ready")
    says_lost = not seen.was_at_rest and "lost" in ready.get("message", "").lower()
    says_invalid = OVERSIZE_REGEXP in str(seen.spec) and ready.get("reason") == "InvalidSpec"
    if {"daemonsets", "controllerrevisions"} <= seen.ever_lost and (says_lost or says_invalid):
        return None
    return f"{name} no longer serves after the loss of {sorted(seen.lost)}"


@promise(5)
def ready_means_that_nodes_serve(seen, name, module):
    node, spec = seen.world["nodes"][name], module["spec"]
    if condition(module, "Ready").get("status") != "True" or revision_of(spec, node) == (
        None,
        None,
    ):
        return None
    if not should_serve(spec, node) or seen.serves_fully(name):
        return None
    # A node that was never seen with more devices may simply have no more.
    runs_the_spec = seen.world.revision_on(name) == revision_of(spec, node)
    only_lacks_devices = runs_the_spec and seen.world.machines[name].ready
    by_a_rollout = has_rollouts(spec) and name in seen.canaries()
    if only_lacks_devices and not (by_a_rollout or seen.is_known_to_lack_devices(name)):
        return None
    devices = seen.world.devices_on(name)
    return f"Ready, while {name} has {seen.world.revision_on(name)} and offers {devices} devices"


@promise(5)
def ready_is_not_claimed_for_a_failing_node(seen, name, module):
    # Of a node that has only just stopped serving, the manager may not have heard.
    return seen.nodes[name].was_failing and ready_means_that_nodes_serve(seen, name, module)


@promise(5)
def a_failure_is_the_revisions_own(seen, name, module):
    failure, record = rollout_of(module).get("failure", {}), seen.nodes[name]
    if seen.failure or failure.get("node") != name or not record.upgrade:
        return None
    upgrade, node = record.upgrade, seen.world["nodes"][name]
    # Whatever else is wrong with the node, the revision has really failed there.
    if upgrade.met_a_fault or not is_mapped(module["spec"], node):
        return None
    if record.was_leaving and not is_up(node):
        return f"{name} fails the rollout by going down, though it was being removed"
    if upgrade.was_dead and name in seen.world.dead_nodes and is_up(node):
        return f"{name} fails the rollout, though its devices were dead before"
    if upgrade.unload_refused and not upgrade.unloaded and name in seen.world.busy_nodes:
        return is_up(node) and f"{name} fails the rollout, though it never got the new driver"
    return None


WHEN_SERVICE_IS_TAKEN = (a_loss_takes_nothing_from_a_node, a_job_keeps_its_driver)
WHEN_A_JOB_IS_EVICTED = (nobody_is_evicted_unasked,)
WHEN_AN_UPGRADE_BEGINS = (a_failure_stops_the_rollout,)
WHEN_A_REPAIR_BEGINS = (a_node_that_works_is_not_repaired, each_repair_is_tried_once)
WHEN_A_DRIVER_IS_ASSIGNED = (no_new_node_gets_what_has_failed,)
WHEN_A_PLUGIN_STARTS = (a_plugin_runs_on_its_own_driver,)
WHEN_A_REVISION_IS_TRIED = (
    one_canary_at_a_time,
    what_has_failed_goes_no_further,
    two_lost_canaries_are_the_last,
    a_failed_take_back_is_the_last,
    a_new_node_is_spared_a_bad_driver,
)
WHEN_THE_STATUS_IS_WRITTEN = (
    ready_is_not_claimed_for_a_failing_node,
    a_failure_is_the_revisions_own,
)
WHEN_ALL_IS_QUIET = (a_node_serves_again_after_a_loss, a_new_node_comes_to_serve)
OF_QUIET_JOBS = (a_job_gets_a_plugin_back,)
OF_A_QUIET_STATUS = (ready_means_that_nodes_serve,)
