"""One seeded history: anything in any order, then no more faults, then it must be right.

python -m tests.model.history 17            prints that history
python -m tests.model.history 0 --count 500 says which rules the histories break, and where
"""

import argparse
import random
from collections import defaultdict
from datetime import timedelta

import structlog

from informers.transport import ApiError
from kmm import labels
from tests.model.cluster import SELECTOR, Cluster
from tests.model.events import TROUBLES, Events
from tests.model.kube_controllers import collect_garbage, run_controllers
from tests.model.objects import (
    GPU,
    Violation,
    condition,
    is_marked_for_removal,
    is_tainted,
    obstacles,
    require,
)
from tests.model.storage import Crash

MAX_ROUNDS = 400
INVALID_SPECS = "invalid-specs"
MISHAPS = (ApiError(0, "the reply is lost"), Crash(), *[None] * 6)


class History(Cluster):
    def __init__(self, seed, without=(), traced=False):
        super().__init__(traced)
        self.random = random.Random(seed)
        self.events = Events(self, without)
        # With a generator of their own, they leave a seed's other events as they are.
        self.mistakes = random.Random(f"mistakes {seed}")
        self.has_invalid_specs = self.mistakes.random() < 0.3 and INVALID_SPECS not in without

    def play(self):
        chance, events = self.random.random, self.events
        events.set_up()
        if chance() < 0.8:
            self.settle()
        if "jobs" in events.troubles:
            self.trace.note("start_jobs", events.start_jobs())
        for _ in range(events.length):
            if chance() < events.density:
                self._happen(events.choose())
                if self.has_invalid_specs and self.mistakes.random() < 0.2:
                    self._happen(events.invalid_edit)
            elif chance() < 0.3:
                for _ in range(self.random.choice(events.rounds)):
                    self.round()
            elif chance() < events.patience:
                self.settle()
            for _ in range(self.random.randrange(5)):
                self.step()
        self.heal()
        self.referee.invariants.outcome_is_right()

    def _happen(self, event):
        events, invariants = self.events, self.referee.invariants
        if event in events.losses and self.random.random() < 0.5:
            # Only where nothing else happens can a disturbance be laid to the loss.
            self.settle()
            self.allow_anything()
            self.trace.note(event.__name__, event())
            self.settle()
            return
        held = event in events.edits and not invariants.may_stop_plugins
        invariants.may_stop_plugins |= not held
        invariants.may_unload |= not held and event != events.cordon
        if event not in events.losses:
            self.referee.seen.something_happens()
        self.trace.note(event.__name__, event())

    def allow_anything(self):
        """Something is about to happen for which a node may be disturbed."""
        invariants = self.referee.invariants
        invariants.may_unload = invariants.may_stop_plugins = True

    def step(self):
        """One actor does one thing."""
        world, name = self.world, self.events.some_node()
        world.now += timedelta(seconds=0.5)
        actor = self.random.choice(
            ("manager", "manager", "manager", "kubelet", "kubelet", "others")
        )
        if actor == "others":
            collect_garbage(world)
            run_controllers(world, name)
        elif actor == "kubelet" and (on_node := world.pods_on(name)):
            self.kubelet.withdraw_devices(name)
            self.kubelet.run_pod(self.random.choice(on_node))
        elif actor == "manager":
            self._reconcile_once()
        self.trace.look()

    def _reconcile_once(self):
        """The manager's caches lag, and its reads and writes can go wrong."""
        self.manager.hear(self.random.randint)
        if not (due := self.manager.due()):
            return
        mishap = self.random.choice(MISHAPS)
        self.storage.mishap = mishap and (self.random.randint(1, 3), mishap)
        reads_fail = "failing-reads" in self.events.troubles and self.random.random() < 0.2
        self.storage.failing_read = self.random.randint(1, 3) if reads_fail else 0
        try:
            self.manager.run(self.random.choice(due))
        except Crash:
            self.trace.note("the manager crashes")
            self.restart_manager()
        self.storage.mishap, self.storage.failing_read = None, 0

    def settle(self, patience=65):
        """Go on until nothing happens for so many seconds, which outlasts any back-off."""

        def gives_up(waits):
            return waits > 12 and self._an_upgrade_is_held_up()

        require(self.run_until_quiet(patience, MAX_ROUNDS, gives_up), 8, "it never goes quiet")
        self.trace.note("all is quiet")
        self.referee.all_is_quiet()
        self.referee.invariants.take_stock()

    def _an_upgrade_is_held_up(self):
        """Its deadline may then be moved on about once a minute, and each time that is a write."""
        spec = self.module["spec"] if self.module else {}
        return any(
            is_tainted(node) and (f"job-{name}" in self.world["pods"] or obstacles(spec, node))
            for name, node in self.world["nodes"].items()
        )

    def heal(self):
        world = self.world
        self.referee.seen.something_happens()
        for faults in (world.missing_images, world.broken_images, world.busy_nodes):
            faults.clear()
        world.dead_nodes.clear()
        world.unfit_nodes.clear()
        for release in list(world.defects):
            world.mend(release)
        for name in list(world["nodes"]):
            self._heal_node(name)
        policy = {"paused": None, "windows": None, "maxRemovals": None}
        self.edit(**self.events.corrected(), selector=SELECTOR, upgradePolicy=policy)
        self.trace.note("heal")
        # A rollout that has failed stays stopped until somebody retries it, and a node that was
        # deferred waits for as long as its deadline.
        for patience in (130, 130, 700):
            self.allow_anything()
            if self.module:
                self.command(labels.ROLLOUT_RETRY)
                self.command(labels.APPROVE_REMOVAL)
            self.settle(patience)
            if not self.module or condition(self.module, "Ready").get("status") == "True":
                break

    def _heal_node(self, name):
        world = self.world
        if is_marked_for_removal(world["nodes"][name]):
            self.remove(name)
            return
        if world.machines[name].hung_at or world.machines[name].has_oopsed:
            self.boot(name)
        world.end_user(name)
        world.set_up(name, True)
        world.set_cordon(name, False)
        if condition(world["nodes"][name], "DiskPressure"):
            world.set_disk_pressure(name, False)
        if self.events.follows_version_labels:
            self.label(name, labels.version_module(*GPU), self.events.release)


def play(seed, without=()):
    try:
        History(seed, without).play()
    except Exception as error:
        arguments = " ".join([str(seed), *(["--without", *without] if without else [])])
        error.add_note(f"to read it: python -m tests.model.history {arguments}")
        raise


def _tell(seed, without):
    history = History(seed, without, traced=True)
    try:
        history.play()
    finally:
        history.trace.look()
        print(*history.trace.lines, sep="\n", flush=True)


def _survey(seeds, without):
    broken = defaultdict(list)
    for seed in seeds:
        try:
            play(seed, without)
        except Violation as violation:
            broken[violation.rule].append(seed)
    for rule, where in sorted(broken.items()):
        print(f"{len(where):5} {rule}: seeds", *where[:8])
    print(f"{sum(map(len, broken.values())):5} of {len(seeds)} histories fail")


def main():
    parser = argparse.ArgumentParser(description="Print a history, or sum many up.")
    parser.add_argument("seed", type=int)
    parser.add_argument("--count", type=int, help="play so many, from that seed on")
    parser.add_argument("--without", nargs="+", default=(), choices=[*TROUBLES, INVALID_SPECS])
    args = parser.parse_args()
    with structlog.testing.capture_logs():
        try:
            if args.count:
                _survey(range(args.seed, args.seed + args.count), args.without)
            else:
                _tell(args.seed, args.without)
        except Violation as violation:
            raise SystemExit(str(violation)) from None


if __name__ == "__main__":
    main()
