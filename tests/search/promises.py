"""The five promises, judged as harm from what only the world knows. No rule is imported here.

The fair excuses are those of tests/model/promises.py. Each function returns the state with what the
referee has learnt, or with the harm that it has found.
"""

from msgspec.structs import replace

from tests.search.world import NAMES, Driver, Frozen


class Record(Frozen):
    served_with: str | None = None
    """The revision that the node last served with on this kernel, outside an upgrade."""
    gave_up_its_driver: bool = False
    trial: str | None = None
    """The revision, unproven for its group, that it has given up its driver for."""
    went_wrong: bool = False
    was_seen_down: bool = False
    """It was down in its trial while all was quiet, so the manager must know of that."""
    is_owed_a_driver: bool = False
    """It joined or booted when its group had a known good revision, and has not served since."""

    def with_trial(self, revision, went_wrong=False):
        return self.but(trial=revision, went_wrong=went_wrong, was_seen_down=False)


class Evidence(Frozen):
    records: tuple[Record, ...] = (Record(),) * len(NAMES)
    served: frozenset[tuple[str, str]] = frozenset()
    """The kernels and revisions with which a node has served."""
    latest: frozenset[tuple[str, str]] = frozenset()
    """For each kernel, the revision that a node has last moved to and served with."""
    known_good: frozenset[str] = frozenset()
    """The kernels on which a node has served while all was quiet, so the manager must know how."""
    failed: frozenset[tuple[str, str]] = frozenset()
    """The revisions that a canary has come back from since the last edit or retry, and the node."""
    lost_canaries: int = 0


def _record(state, name):
    return state.evidence.records[NAMES.index(name)]


def _noting(state, **changes):
    return replace(state, evidence=state.evidence.but(**changes))


def _with_record(state, name, record):
    records = zip(NAMES, state.evidence.records, strict=True)
    return _noting(state, records=tuple(record if n == name else each for n, each in records))


def _excused(state, name):
    record = _record(state, name).with_trial(None).but(gave_up_its_driver=False)
    return _with_record(state, name, record)


def _harm(state, promise, how):
    return replace(state, harm=state.harm or (promise, how))


def _is_proven(state, kernel, revision):
    """Nobody can foresee that the latest revision goes bad. An earlier one must be tried anew."""
    evidence, pair = state.evidence, (kernel, revision)
    works = state.driver(kernel, revision) is Driver.WORKS
    return pair in evidence.latest or (pair in evidence.served and works)


def _canaries(state):
    return [
        each.name
        for each in state.machines
        if (trial := _record(state, each.name).trial)
        if not (each.is_leaving or _is_proven(state, each.kernel, trial))
    ]


def _is_admitted(state, machine):
    return machine.is_tainted or machine.name in state.module.listed


# What the manager does to a node.


def after_pass(state, before, after):
    """The manager's writes have made `after` of `before`, and the kubelet has followed them."""
    name, record = before.name, _record(state, before.name)
    loses = (before.has_plugin and not after.has_plugin) or (before.driver and not after.driver)
    if loses and before.has_job:
        return _harm(state, "1: a job keeps its driver", f"{name} loses it under a job")
    if loses and before.serves:
        is_up_to_date = record.served_with == before.revision == state.module.spec
        if not after.is_tainted or (is_up_to_date and not state.module.is_stopped):
            return _harm(state, "4: a node that serves goes on", f"{name} stops for no upgrade")
        return _with_record(state, name, record.but(gave_up_its_driver=True))
    return _look_at(_if_a_boot_ended_its_upgrade(state, after), after)


def _if_a_boot_ended_its_upgrade(state, machine):
    """The node would have lost its driver in any case, since that was for another kernel."""
    record = _record(state, machine.name)
    has_ended = record.gave_up_its_driver and record.served_with is None and not machine.is_tainted
    return _excused(state, machine.name) if has_ended else state


def _look_at(state, machine):
    """Note what a node serves with."""
    record, evidence = _record(state, machine.name), state.evidence
    pair = machine.kernel, machine.revision
    is_known = pair in evidence.served
    if not machine.serves or (is_known and record == Record(machine.revision)):
        return state
    if not is_known or (record.gave_up_its_driver and machine.revision != record.served_with):
        of_others = {each for each in evidence.latest if each[0] != machine.kernel}
        state = _noting(state, latest=frozenset({*of_others, pair}))
    lost = 0 if record.trial else evidence.lost_canaries
    state = _noting(state, served=evidence.served | {pair}, lost_canaries=lost)
    if machine.is_tainted:
        return _with_record(
            state, machine.name, record.with_trial(None).but(is_owed_a_driver=False)
        )
    return _with_record(state, machine.name, Record(machine.revision))


def before_load(state, machine, revision):
    """A loader is about to put the revision into the node's kernel."""
    state = _if_a_boot_ended_its_upgrade(state, machine)
    return _judge_trial(_judge_new_node(state, machine, revision), machine, revision)


def _judge_new_node(state, machine, revision):
    # A driver that has worked in the group and gone bad since could not be foreseen, and a node
    # that has just booted may be the canary.
    has_worked = (machine.kernel, revision) in state.evidence.served
    if has_worked or machine.is_dead or _is_admitted(state, machine):
        return state
    gets = f"{machine.name} gets {revision}"
    is_faulty = state.driver(machine.kernel, revision) is not Driver.WORKS
    if is_faulty and _record(state, machine.name).is_owed_a_driver:
        how = f"{gets}, though its group has a revision that works"
        return _harm(state, "3: a new node is spared a bad driver", how)
    if state.module.is_stopped and any(failed == revision for failed, _ in state.evidence.failed):
        return _harm(state, "2: no new node gets what has failed", gets)
    return state


def _judge_trial(state, machine, revision):
    name, record, evidence = machine.name, _record(state, machine.name), state.evidence
    # A node that had no working driver loses nothing, and any may return to what it had.
    is_new = revision != record.served_with and not _is_proven(state, machine.kernel, revision)
    if not (record.gave_up_its_driver and is_new):
        if record.went_wrong and name in _canaries(state):
            state = _noting(state, failed=evidence.failed | {(record.trial, name)})
        return _with_record(state, name, record.with_trial(None))
    tries = f"{name} gives up its driver for {revision}"
    if others := [each for each in _canaries(state) if each != name and not machine.is_leaving]:
        return _harm(state, "2: one canary at a time", f"{tries}, while {others} still try theirs")
    if where := [node for failed, node in evidence.failed if failed == revision and node != name]:
        return _harm(
            state, "2: what has failed goes no further", f"{tries}, which failed on {where}"
        )
    if evidence.lost_canaries >= 2:
        return _harm(state, "2: two lost canaries are the last", tries)
    is_faulty = state.driver(machine.kernel, revision) is not Driver.WORKS
    return _with_record(state, name, record.with_trial(revision, is_faulty))


# What happens outside the manager.


def changes_course(state):
    """An abort, an edit or a retry writes off the canaries that have come to grief."""
    for machine in state.machines:
        record = _record(state, machine.name)
        if record.trial and (record.went_wrong or not machine.up):
            state = _excused(state, machine.name)
    return _noting(state, lost_canaries=0)


def tries_again(state):
    """An edit or a retry allows one more canary, and so does the loss of a failure's record."""
    return _noting(changes_course(state), failed=frozenset())


def device_dies(state, machine):
    """The node has nothing left to lose, and is no witness."""
    return _excused(state, machine.name)


def ledger_is_lost(state):
    records = tuple(each.but(is_owed_a_driver=False) for each in state.evidence.records)
    return tries_again(_noting(state, records=records, known_good=frozenset()))


def assignment_is_lost(state, machine):
    return tries_again(_excused(state, machine.name))


def node_starts(state, machine, *, has_new_kernel):
    """It has joined or booted. A canary that leaves its group gives no verdict."""
    state = state if machine.is_tainted else _excused(state, machine.name)
    record = _record(state, machine.name)
    record = record.with_trial(None).but(served_with=None) if has_new_kernel else record
    is_owed = machine.kernel in state.evidence.known_good
    return _with_record(state, machine.name, record.but(is_owed_a_driver=is_owed))


def node_goes(state, machine):
    record = _record(state, machine.name)
    if not state.module.is_stopped:  # Its failure was recorded nowhere but on its Node.
        others = frozenset(each for each in state.evidence.failed if each[1] != machine.name)
        state = _noting(state, failed=others)
    if record.trial:
        has_hung = record.was_seen_down and not machine.up and machine.name in _canaries(state)
        is_hanging = state.driver(machine.kernel, record.trial) is Driver.HANGS
        lost = state.evidence.lost_canaries + 1 if has_hung and is_hanging else 0
        state = _noting(state, lost_canaries=lost)
    return _with_record(state, machine.name, Record())


# What is judged of a whole state.


def all_is_quiet(state):
    """Neither the manager nor any node has anything to do until time passes."""
    for machine in state.machines:
        record = _record(state, machine.name)
        if record.trial and not machine.up:
            state = _with_record(state, machine.name, record.but(was_seen_down=True))
        # A node that has booted in mid-upgrade may first have to miss a deadline.
        if not record.gave_up_its_driver:
            state = _comes_to_serve(state, machine)
    # A revision is not handed on if its ControllerRevision is lost, or its rollout has stopped.
    module = state.module
    stored = {
        name for name, *_ in module.revisions if not (module.is_stopped and name == module.spec)
    }
    settled = (e for e in state.machines if e.serves and not _is_admitted(state, e))
    known_good = state.evidence.known_good | {e.kernel for e in settled if e.revision in stored}
    return _noting(state, known_good=known_good)


def all_is_at_rest(state):
    """Nothing more would happen, however long one waited."""
    for machine in state.machines:
        state = _comes_to_serve(state, machine)
    return state


def _comes_to_serve(state, machine):
    is_owed = _record(state, machine.name).is_owed_a_driver and _should_serve(machine)
    if machine.serves or not is_owed or machine.is_stuck or _is_admitted(state, machine):
        return state
    worked = (revision for kernel, revision in state.evidence.served if kernel == machine.kernel)
    if any(state.driver(machine.kernel, each) is not Driver.WORKS for each in worked):
        return state
    how = f"{machine.name} has {machine.revision} and does not serve, though its group can"
    return _harm(state, "3: a new node comes to serve", how)


def belies_ready(state):
    """Name a node for which the status must not say Ready.

    A driver that offers no devices counts only where a rollout has put it in place of one that did.
    """
    for machine in filter(_should_serve, state.machines):
        by_a_rollout = _record(state, machine.name).gave_up_its_driver
        if not machine.serves and (by_a_rollout or not machine.plugin_is_ready):
            return machine.name
    return None


def says_ready_falsely(state, name):
    return _harm(state, "5: Ready means that nodes serve", f"Ready, while {name} does not serve")


def _should_serve(machine):
    return machine.up and not (machine.is_leaving or machine.is_dead)
