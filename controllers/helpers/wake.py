"""When a Module's own reconcilers run."""

from controllers.runtime.controller import itself
from informers.resource import Key
from kmm.api.module import Module

COALESCE_SECONDS = 1.0
"""Changes on a Module's nodes within this time share one write of its status."""


def edited(old: Module | None, new: Module | None) -> list[Key]:
    """Map a Module to its key, unless only its status changed."""
    if old and new and _facts(old) == _facts(new):
        return []
    return itself(old, new)


def _facts(module: Module) -> object:
    meta = module.metadata
    return meta.uid, meta.generation, meta.deleting, meta.finalizers, meta.annotations
