"""What happens by itself. The first actor with something to do takes the next step."""

from msgspec.structs import replace

from tests.search import clock, kubelet, manager, promises
from tests.search.world import Driver

_DEADLINE, _JOBS_END = "the deadline passes", "the jobs end"


def own_steps(state):
    """Return the words for the next step, and the state after it.

    There are several if a revision is loaded in a group for the first time, one for each thing that
    it may do. There is none when all is at rest.
    """
    planned = [manager.report(state.module, each) for each in state.machines]
    states, reports = frozenset(each for each, _ in planned), tuple(each for _, each in planned)
    if (name := promises.belies_ready(state)) and manager.says_ready(state.module, states):
        return [("the status is written", promises.says_ready_falsely(state, name))]
    if not state.rollout_lags:
        module = manager.reconcile_rollout(state.module, reports)
        if module != state.module:
            return [("the rollout is reconciled", replace(state, module=module))]
    offering = {each.kernel for each in state.machines if each.serves}
    for machine in state.machines:
        written = manager.reconcile_node(state.module, machine, machine.kernel in offering)
        if written != machine:
            return list(_after_writes(state, machine, written))
    return next(([step] for step in _when_idle(state) if step[1] != state), [])


def is_quiet(state):
    """Whether nothing happens before a deadline passes or a job ends."""
    return all(words in (_DEADLINE, _JOBS_END) for words, _ in own_steps(state))


def _after_writes(state, machine, written):
    name, kernel, words = machine.name, machine.kernel, f"{machine.name} is reconciled"
    revision = kubelet.about_to_load(written)
    if revision is None:
        after = kubelet.run(written)
        yield words, promises.after_pass(state.with_machine(name, after), machine, after)
        return
    known = state.driver(kernel, revision)
    for driver in [known] if known else Driver:
        after = kubelet.run(written, driver)
        loading = promises.before_load(
            state.with_driver(kernel, revision, driver), written, revision
        )
        loaded = promises.after_pass(loading.with_machine(name, after), machine, after)
        yield f"{words} and loads {revision}, which {driver}", loaded


def _when_idle(state):
    def with_all(change):
        return replace(state, machines=tuple(map(change, state.machines)))

    yield "minReadySeconds pass", with_all(clock.after_min_ready)
    yield "the rollout reconciler catches up", replace(state, rollout_lags=False)
    yield "all is quiet", promises.all_is_quiet(state)
    yield _DEADLINE, with_all(clock.after_deadline)
    yield _JOBS_END, with_all(lambda machine: machine.but(has_job=False))
    yield "all is at rest", promises.all_is_at_rest(state)
