"""Failures whose message is meant for the Module's status."""


class WorkerError(Exception):
    exit_code = 1


class PartlyUnloaded(WorkerError):
    """The unload failed, but the main module or one that is built on it is gone."""

    exit_code = 3


class Oopsed(WorkerError):
    """The Module's own code has oopsed. An unload might hang."""


class InTreeBusy(WorkerError):
    """A module of inTreeModulesToRemove would not go."""
