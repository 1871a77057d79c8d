import os
import subprocess
import sys

import pytest
import structlog

from tests.model.history import INVALID_SPECS, play

HISTORIES = int(os.environ.get("HISTORIES", 200))
BATCH = 50
RARE_SEQUENCES = (
    *(372, 625, 935, 1280, 1952, 3079, 3520, 3754, 4445, 4462),
    *(5700, 5730, 5928, 6276, 6504, 6944, 6959, 7918, 8012, 8102, 8668, 9320, 9969),
)


@pytest.mark.parametrize("first", range(0, HISTORIES, BATCH))
def test_the_invariants_hold_at_every_step_and_it_converges(first):
    with structlog.testing.capture_logs():
        for seed in range(first, first + BATCH):
            play(seed)


@pytest.mark.parametrize("seed", RARE_SEQUENCES)
def test_they_hold_through_sequences_that_only_a_long_run_meets(seed):
    with structlog.testing.capture_logs():
        play(seed, without=[INVALID_SPECS])


@pytest.mark.parametrize("seed", [2579, 5112, 6058, 7691])
def test_they_hold_through_rare_sequences_with_an_invalid_spec(seed):
    with structlog.testing.capture_logs():
        play(seed)


def test_a_seed_always_gives_the_same_history():
    command = [sys.executable, "-m", "tests.model.history", "7"]
    runs = [
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": each}, capture_output=True)
        for each in "12"
    ]
    assert b"all is quiet" in runs[0].stdout
    assert runs[0].stdout == runs[1].stdout
