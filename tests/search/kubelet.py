"""What a node does by itself: it runs its worker, and its plugin while the labels ask for that."""

from functools import cache

from kmm import labels
from tests.search.objects import KEY, PLUGIN_SELECTOR
from tests.search.world import BOOT, Driver, revision_in

_PLUGIN_READY = frozenset({(labels.plugin_ready(*KEY, "device-plugin"), "")})


def about_to_load(machine):
    """Return the revision that a loader is about to put into the kernel, if any."""
    loads = _runs_worker(machine) and machine.worker.action == "Load" and machine.driver is None
    return revision_in(machine.worker.entry) if loads else None


@cache
def run(machine, driver=None):
    """`driver` is what the revision does that is about to be loaded."""
    if machine.up and machine.worker and machine.worker.is_deleted:
        machine = machine.but(worker=None)
    if _runs_worker(machine):
        machine = _load(machine, driver) if machine.worker.action == "Load" else _unload(machine)
    if machine.up:
        machine = machine.but(has_plugin=PLUGIN_SELECTOR.items() <= machine.labels)
    if not machine.is_tainted:  # During an upgrade, the node reconciler keeps this label.
        ready = _PLUGIN_READY if machine.plugin_is_ready else frozenset()
        machine = machine.but(labels=machine.labels - _PLUGIN_READY | ready)
    return machine.but(has_offered=machine.has_offered or machine.serves)


def _runs_worker(machine):
    worker = machine.worker
    if not (machine.up and worker) or worker.is_cancelled or worker.is_deleted:
        return False
    return worker.exit_code is None and worker.entry.boot_id == BOOT


def _load(machine, driver):
    worker = machine.worker
    if machine.driver:
        found = None if machine.driver == worker.entry else machine.driver
        return machine.but(worker=worker.but(exit_code=0, found=found))
    if driver is Driver.HANGS:
        return machine.but(up=False)
    if driver is Driver.DOES_NOT_LOAD:
        return machine.but(worker=worker.but(exit_code=1))
    works = driver is Driver.WORKS
    return machine.but(worker=worker.but(exit_code=0), driver=worker.entry, driver_works=works)


def _unload(machine):
    if machine.is_stuck:
        return machine.but(worker=machine.worker.but(exit_code=1))
    return machine.but(worker=machine.worker.but(exit_code=0), driver=None, driver_works=False)
