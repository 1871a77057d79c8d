"""An exhaustive search of the manager's pure functions on the small world of world.py.

Depth counts outside events: what users do, what befalls nodes and drivers, losses and delays.
Each of them can come after every step that the manager takes. Those steps cost no depth, and nor
does a bad revision: each one is tried as working, not loading, offering no devices and hanging the
node, in each group by itself.

The manager's steps come in one order, which steps.py gives. A pass is one step, with all its writes
and what the kubelet does about them. Stale caches and crashes in mid-pass are left to tests/model.

The search is breadth-first, so each harm is reported with the fewest events that lead to it.
"""

from collections import deque
from dataclasses import dataclass, field
from sys import intern
from typing import NamedTuple

from msgspec.structs import replace

from kmm.rules.module.ledger import Page
from tests.search import clock, events, promises
from tests.search.steps import own_steps
from tests.search.world import Driver, Machine, State, StoredModule


def installed(**kernels):
    """Return the state in which some nodes, each with its kernel, have come to rest on v1."""
    machines = tuple(Machine(name, kernel) for name, kernel in kernels.items())
    drivers = frozenset((kernel, "v1", Driver.WORKS) for kernel in kernels.values())
    module = StoredModule("v1", (("v1", 1, Page()),))
    state = State(module, machines, drivers, promises.Evidence())
    while steps := own_steps(state):
        ((_, state),) = steps
        state = clock.ranked(state)
    assert not state.harm
    assert all(each.serves for each in state.machines)
    return state


class Step(NamedTuple):
    """How a state was first reached."""

    parent: State | None
    words: str
    is_event: bool = False


@dataclass
class Search:
    reached: dict[State, Step] = field(default_factory=dict)
    harmful: list[State] = field(default_factory=list)

    def start(self, state):
        words = ", ".join(f"{each.name} has kernel {each.kernel}" for each in state.machines)
        return self._explore([(Step(None, words), state)])

    def deepen(self, states, outside=events.all_events):
        """Try each event in each of the states, and return the states that are new."""
        return self._explore(
            (Step(state, intern(words), True), after)
            for state in states
            for words, after in outside(state)
        )

    def _explore(self, seeds):
        found = []
        for seed in seeds:
            queue, of_this_seed = deque([seed]), set()
            while queue:
                step, state = queue.popleft()
                state = clock.ranked(state)
                if state in of_this_seed and self._goes_in_circles(step, state):
                    state = replace(state, harm=("to come to rest", "the manager writes for ever"))
                if self.reached.setdefault(state, step) is not step:
                    continue
                of_this_seed.add(state)
                (self.harmful if state.harm else found).append(state)
                following = () if state.harm else own_steps(state)
                queue.extend((Step(state, intern(words)), after) for words, after in following)
        return found

    def _goes_in_circles(self, step, state):
        """Whether passes alone have led back to the state. Merging would hide that."""
        while "reconciled" in step.words:
            if step.parent == state:
                return True
            step = self.reached[step.parent]
        return False

    def path(self, state):
        steps = []
        while state:
            steps.append((self.reached[state], state))
            state = self.reached[state].parent
        return steps[::-1]

    def trace(self, state):
        lines = (
            f"{'*' if step.is_event else ' '} {step.words:60} {_in_short(after)}"
            for step, after in self.path(state)
        )
        return "\n".join([*lines, "This breaks promise {}: {}.".format(*state.harm)])

    def traces(self):
        """Return the shortest trace for each way in which a promise is broken."""
        first = {each.harm[0]: each for each in reversed(self.harmful)}
        return [self.trace(each) for each in first.values()]


def _in_short(state):
    def node(machine):
        upgrade = machine.assignment and machine.assignment.upgrade
        phase = upgrade and f"{upgrade.purpose}/{type(upgrade.phase).__name__}"
        serves = "serves" if machine.serves else "" if machine.up else "down"
        return " ".join(filter(None, (f"{machine.name}:", machine.revision, serves, phase)))

    return " | ".join([*map(node, state.machines), *["stopped"] * state.module.is_stopped])
