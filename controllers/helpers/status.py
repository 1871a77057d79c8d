"""What the Module's reconcilers have in common when they report."""

from typing import Any

from controllers.runtime.writer import Outcome
from informers.writes import Action, Patch, Write
from kmm.api.module import MODULES, Module
from kmm.rules.module.conditions import Problem
from kmm.rules.states import State
from kmm.rules.text import truncate


def set_status(module: Module, fields: dict[str, Any], *actions: Action) -> Write:
    """Write some top-level fields of the status. Each has one writer, so nothing can be lost."""
    patch = Patch(MODULES, module, {"status": fields}, status=True, if_unchanged=False)
    return Write(patch, [module.metadata.key], actions, independent=True)


def problems_of(outcome: Outcome) -> list[Problem]:
    """Quote the writes that keep failing. One that has just begun to keeps the Module unready."""
    if outcome.failures:
        messages = (truncate(each.message) for each in outcome.failures)
        return [Problem(State.WRITE_FAILED, message, failed=True) for message in messages]
    # A conflict is routine: a cache was behind.
    errors = (error for error in outcome.errors if error.code != 409)
    return [Problem("Retrying", truncate(str(error))) for error in errors]
