"""What is loaded on a node now, from its record and what its worker has just done."""

from msgspec.structs import replace

from informers.resource import Key
from kmm import labels
from kmm.api.core import Node
from kmm.api.nmc import Entry
from kmm.rules.images.pulls import is_absent
from kmm.rules.module.revisions import same_driver
from kmm.rules.node.model import ModuleOnNode
from kmm.rules.pods import Worker

# A failed unloader exits with this only if the kernel module is still loaded.
STILL_LOADED = 1
_SIGNALLED = 128
_NEVER_STARTED = "ContainerStatusUnknown"


def in_this_boot(entry: Entry, node: Node, since: str | None) -> bool:
    if entry.config.kernel_version.removesuffix("+") != node.kernel:
        return False
    if entry.boot_id:
        return entry.boot_id == node.status.node_info.boot_id
    # The Go operator's workers, and its older records, name no boot: go by the time.
    return not (since and node.up_since and node.up_since > since)


def is_current(worker: Worker, node: Node) -> bool:
    return in_this_boot(worker.entry, node, worker.pod.metadata.creation_timestamp)


def rebooted(view: ModuleOnNode) -> bool:
    """Whether the node has booted since it last had the kernel module."""
    if entry := view.recorded:
        return not in_this_boot(entry, view.node, entry.last_transition_time)
    boot_id = view.assignment.boot_id if view.assignment else ""
    return boot_id not in ("", view.node.status.node_info.boot_id)


def lacks_record(view: ModuleOnNode, module: Key) -> bool:
    """Whether the node serves from a load whose record is lost. A loader will find that load."""
    worker = view.worker
    return (
        view.recorded is None
        and view.node.metadata.labels.get(labels.ready(*module)) == ""
        and not rebooted(view)
        and not (worker and worker.exit)
    )


def loaded_now(view: ModuleOnNode) -> Entry | None:
    """Return what a worker has seen in the kernel in this boot."""
    entry = _known_now(view)
    return entry if entry and entry.unload_from != "RecordIfAny" else None


def perhaps_loaded(view: ModuleOnNode) -> Entry | None:
    """Return what a killed loader may have left: the module's init goes on without it.

    The next loader looks for that. Where none will come, an unloader has to. It also brings back
    the in-tree modules that were left out between the unload and the load of an upgrade.
    """
    entry = _known_now(view)
    if entry is None and (worker := view.worker) and _was_killed(worker, view.node):
        return replace(worker.entry, unload_from="RecordIfAny")
    if entry is None and view.wanted and view.wanted.config.in_tree and not rebooted(view):
        boot_id = view.node.status.node_info.boot_id
        return replace(view.wanted, boot_id=boot_id, unload_from="RecordIfAny")
    return entry


def loaded_as(wanted: Entry, loaded: Entry) -> Entry:
    """Return the wanted entry with what is known of its load. Both are of the same driver."""
    return replace(
        wanted,
        # The users of a DRA driver that an edit has removed still hold the kernel module.
        dra_driver=wanted.dra_driver or loaded.dra_driver,
        boot_id=loaded.boot_id,
        last_transition_time=loaded.last_transition_time,
        unload_from=loaded.unload_from,
        warning=loaded.warning,
        firmware_folder=loaded.firmware_folder,
        digest=loaded.digest,
    )


def may_have_unloaded(worker: Worker) -> bool:
    """Whether an unloader that ended in failure took the module out all the same."""
    ended = worker.exit
    return (
        worker.action == "Unload"
        and worker.over
        and bool(ended and ended.exit_code != STILL_LOADED)
    )


def _known_now(view: ModuleOnNode) -> Entry | None:
    """Return the status entry, brought up to date with what the worker has done."""
    entry, worker = None if rebooted(view) else view.recorded, view.worker
    if worker and is_current(worker, view.node):
        if worker.action == "Unload" and worker.succeeded:
            return None
        if worker.action == "Load" and worker.succeeded:
            found = _found_by(worker)
            if not entry or entry.unload_from == "RecordIfAny" or not same_driver(entry, found):
                entry = found
        elif worker.action == "Unload" and entry and _must_do_without_image(worker):
            entry = replace(entry, unload_from="Kernel")
    return entry and replace(entry, boot_id=view.node.status.node_info.boot_id)


def _found_by(loader: Worker) -> Entry:
    """Return what a loader that succeeded has loaded, or the earlier load that it found."""
    entry, report = replace(loader.entry, takes_over=""), loader.report
    image_id = next((each.image_id for each in loader.pod.status.init_container_statuses), "")
    if earlier := report.earlier:
        # The node says what it has loaded, but not with which ServiceAccount or Secret.
        entry = replace(
            entry, config=earlier.config, version=earlier.version, revision=earlier.revision
        )
    return replace(
        entry,
        last_transition_time=(loader.exit and loader.exit.finished_at) or "",
        unload_from="Record" if report.recorded else "",
        warning=report.warning,
        firmware_folder=report.firmware_folder,
        # Without a repository before it, the runtime's ID is no digest that a registry knows.
        digest="" if report.earlier else image_id.partition("@")[2],
    )


def _was_killed(worker: Worker, node: Node) -> bool:
    """Whether one of our loaders has been ended by a signal, and will not run again."""
    ended = worker.exit
    return (
        worker.action == "Load"
        and worker.over
        and worker.entry.boot_id == node.status.node_info.boot_id
        and bool(ended and ended.exit_code > _SIGNALLED and ended.reason != _NEVER_STARTED)
    )


def _must_do_without_image(unloader: Worker) -> bool:
    """Whether its image is gone, and the kernel alone can say what to unload."""
    modprobe = unloader.entry.config.modprobe
    waits = (each.state.waiting for each in unloader.pod.status.init_container_statuses)
    is_gone = any(waiting and is_absent(waiting) for waiting in waits)
    return is_gone and not (modprobe.raw_args.unload or modprobe.modprobed_dir)
