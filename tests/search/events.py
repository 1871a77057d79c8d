"""What can happen from outside. Each function yields the words for an event, and the next state."""

from functools import cache

from msgspec.structs import replace

from kmm.cli.history import last_proven
from kmm.rules.module.ledger import Page
from tests.search import clock, kubelet, promises
from tests.search.objects import GENERATION, resolved, revisions_of
from tests.search.world import EARLIER_BOOT, KERNELS, NAMES, REVISIONS, Driver, Machine


def all_events(state):
    for events in (by_users, to_drivers, to_nodes, losses, delays):
        yield from events(state)


def by_users(state):
    """`kmm rollout` refuses a retry before a failure, and an abort with no way back."""
    module = state.module
    for revision in REVISIONS:
        if revision != module.spec:
            yield f"the spec is edited to {revision}", edit(state, revision)
    paused = _edited(module, paused=not module.paused)
    yield (
        "the rollout is " + ("paused" if paused.paused else "resumed"),
        replace(state, module=paused),
    )
    if module.is_stopped:
        retried = replace(state, module=module.but(retries=module.retries + 1))
        yield "the rollout is retried", promises.tries_again(retried)
    if (aborted := _aborted(module)) != module:
        yield "the rollout is aborted", promises.changes_course(replace(state, module=aborted))


def edit(state, revision):
    return promises.tries_again(replace(state, module=_with_spec(state.module, revision)))


@cache
def _with_spec(module, revision):
    """The spec's ControllerRevision is recorded at once, since nothing moves until it is."""
    others = [each for each in module.revisions if each[0] != revision]
    page = next((page for name, _, page in module.revisions if name == revision), Page())
    number = max(number for _, number, _ in module.revisions) + 1
    return _edited(module, spec=revision, revisions=(*others, (revision, number, page)))


@cache
def _edited(module, **changes):
    stale = module.rollout and replace(module.rollout, observed_generation=GENERATION - 1)
    return module.but(rollout=stale, **changes)


@cache
def _aborted(module):
    has_way_back = last_proven(resolved(module), revisions_of(module))
    return module.but(abort=resolved(module).attempt) if has_way_back else module


def to_drivers(state):
    """A node that has the driver loaded goes on serving."""
    for revision in REVISIONS:
        works_on = [each for each in KERNELS if state.driver(each, revision) is Driver.WORKS]
        gone_bad = state
        for kernel in works_on:
            gone_bad = gone_bad.with_driver(kernel, revision, Driver.DOES_NOT_LOAD)
        if works_on:
            yield f"{revision} no longer loads", gone_bad


def to_nodes(state):
    for name in sorted(set(NAMES) - {each.name for each in state.machines})[:1]:
        for kernel in KERNELS:
            machine = Machine(name, kernel)
            joined = state.with_machine(name, machine)
            yield (
                f"{name} joins with kernel {kernel}",
                promises.node_starts(joined, machine, has_new_kernel=True),
            )
    for machine in _one_of_each_kind(state):
        name = machine.name
        yield f"{name} is deleted", promises.node_goes(state, machine).with_machine(name, None)
        for kernel in KERNELS:
            booted = _booted(machine, kernel)
            moves = kernel != machine.kernel
            after = promises.node_starts(
                state.with_machine(name, booted), booted, has_new_kernel=moves
            )
            yield f"{name} boots kernel {kernel}", after
        for words, changed in _mishaps(machine):
            yield words, state.with_machine(name, changed)
        if not machine.is_dead:
            dead = state.with_machine(name, machine.but(is_dead=True))
            yield f"{name}'s device dies", promises.device_dies(dead, machine)


def _one_of_each_kind(state):
    """Of nodes that differ only in name, the first stands for all."""
    listed, records = state.module.listed, dict(zip(NAMES, state.evidence.records, strict=True))
    kinds = {}
    for each in state.machines:
        kinds.setdefault((_nameless(each), records[each.name], each.name in listed), each)
    return kinds.values()


@cache
def _nameless(machine):
    return machine.but(name="")


@cache
def _mishaps(machine):
    takes_jobs = machine.serves and not machine.is_tainted
    changes = {
        "goes down": {"up": False, "has_job": False},
        "is being deleted, behind a finalizer": {"is_leaving": True},
        "gets a job": {"has_job": machine.has_job or takes_jobs},
        "has a driver that will not unload": {"is_stuck": machine.driver is not None},
    }
    changed = ((words, machine.but(**each)) for words, each in changes.items())
    return [
        (f"{machine.name} {words}", kubelet.run(each)) for words, each in changed if each != machine
    ]


@cache
def _booted(machine, kernel):
    def earlier(record):
        return replace(record, boot_id=EARLIER_BOOT) if record and record.boot_id else record

    worker = machine.worker and machine.worker.but(entry=earlier(machine.worker.entry))
    stored = {"recorded": earlier(machine.recorded), "assignment": earlier(machine.assignment)}
    gone = {"driver": None, "driver_works": False, "is_stuck": False, "has_job": False}
    return kubelet.run(machine.but(kernel=kernel, up=True, worker=worker, **stored, **gone))


def losses(state):
    module = state.module
    if module.rollout:
        yield (
            "the status is lost",
            promises.tries_again(replace(state, module=module.but(rollout=None))),
        )
    afresh = replace(state, module=module.but(revisions=((module.spec, 1, Page()),)))
    yield (
        "the ControllerRevisions are lost, and the ledger with them",
        promises.ledger_is_lost(afresh),
    )
    for machine in _one_of_each_kind(state):
        name = machine.name
        if machine.assignment:
            lost = state.with_machine(name, machine.but(assignment=None))
            yield f"{name} loses its assignment", promises.assignment_is_lost(lost, machine)
        # The garbage collector takes the Pods that it owns.
        bare = machine.but(wanted=None, recorded=None, worker=None, pulled=None)
        if bare != machine:
            yield f"{name} loses its NodeModulesConfig", state.with_machine(name, bare)


def delays(state):
    """When all is quiet, deadlines pass in any case. Here one passes in the middle of the work."""
    late = tuple(map(clock.after_deadline, state.machines))
    if late != state.machines:
        yield "the deadline passes early", replace(state, machines=late)
    if not state.rollout_lags:
        yield "the rollout reconciler falls behind", replace(state, rollout_lags=True)
