import os

import pytest

from tests.model.history import play

HISTORIES = int(os.environ.get("HISTORIES", 1000))
BATCH = 250


@pytest.mark.parametrize("first", range(0, HISTORIES, BATCH))
def test_the_invariants_hold_at_every_step_and_it_converges(first):
    for seed in range(first, first + BATCH):
        play(seed)
