"""Undoes what a Module's load did, and nothing else."""

import shutil
from collections.abc import Collection, Sequence

from kmm.worker import firmware_setup, in_tree, modprobe
from kmm.worker.errors import PartlyUnloaded, WorkerError
from kmm.worker.job import Job
from kmm.worker.records import Load


def unload(job: Job) -> None:
    if record := job.records.read().loads.get(job.key):
        _unload(job, record)
    if not job.entry.upgrading and (problem := in_tree.bring_back(job)):
        job.warn(problem)


def undo_load(job: Job) -> None:
    """Take back as much as possible of a load that did not last."""
    record = job.records.read().loads.get(job.key)
    if record:
        remover = _Remover(job, record)
        if not remover.remove_main():
            remover.remove_dependencies()
    firmware_setup.remove(job, record)
    _forget(job)


def _unload(job: Job, record: Load) -> None:
    # The manager passes on corrected arguments. An abridged entry has none, nor a module's name.
    is_abridged = not (job.spec.module_name or job.spec.raw_args.unload)
    spec = record.entry.config.modprobe if is_abridged else job.spec
    has_config = job.restore_modprobe_config()
    commands = modprobe.config_lines(job.modprobe_d, "remove") if has_config else []
    remover = _Remover(job, record, spec.args.unload, commands)
    job.kernel.wait_until_settled(record.modules)

    if spec.raw_args.unload and (not record.main or remover.still_ours(record.main)):
        modprobe.check(modprobe.run(*spec.raw_args.unload))
    if failure := remover.remove_main():
        is_partial = job.records.read().has_lost_a_module(record, job.kernel)
        raise PartlyUnloaded(failure) if is_partial else WorkerError(failure)
    failures = remover.remove_dependencies()
    firmware_setup.remove(job, record)
    _report_dependencies(job, failures, record.kernel_names(spec.modules_loading_order))
    _forget(job)


class _Remover:
    """Removes those of a load's modules that no other Module needs, one at a time."""

    def __init__(
        self, job: Job, record: Load, options: Sequence[str] = (), commands: Sequence[str] = ()
    ) -> None:
        self._job, self._record, self._options = job, record, options
        # The user's commands know a module by its file's name.
        self._config = [f"alias {outside} {inside}" for outside, inside in record.renamed.items()]
        for line in commands:
            _, name, command = line.split(" ", 2)
            self._config.append(f"remove {record.renamed.get(name, name)} {command}")

    def still_ours(self, names: Collection[str]) -> set[str]:
        kernel, records = self._job.kernel, self._job.records.read()
        return {name for name in kernel.modules() if name in names and records.owns(name, kernel)}

    def remove_main(self) -> str:
        """Return why that failed, if it did.

        The main modules go before all that does not hold them, since they are the likeliest to be
        busy, and the driver then stays whole.
        """
        pending = self._with_holders(self._removable() & set(self._record.main))
        while name := self._job.kernel.next_to_remove(pending):
            if failure := self._remove(name):
                return failure
            pending.remove(name)
        return ""

    def remove_dependencies(self) -> dict[str, str]:
        """Return why each of those that stay could not be removed."""
        failures: dict[str, str] = {}
        kernel = self._job.kernel
        while name := kernel.next_to_remove(self._removable() - failures.keys()):
            module = kernel.modules().get(name)
            if module and module.holders:
                failures[name] = f"it is held by {', '.join(module.holders)}"
            elif failure := self._remove(name):
                failures[name] = failure
        return failures

    def _removable(self) -> set[str]:
        records, record = self._job.records.read(), self._record

        def is_shared(name: str) -> bool:
            others = records.users_of(name, besides=self._job.key)
            return any(name not in record.main or name in records.loads[k].main for k in others)

        return {name for name in self.still_ours(record.modules) if not is_shared(name)}

    def _with_holders(self, main: set[str]) -> set[str]:
        """Add the modules that are built on these, unless one is not ours to remove."""
        stack = set(main)
        for name, module in reversed(self._job.kernel.modules().items()):
            if name in stack:
                stack.update(module.holders)
        return stack if stack <= self._removable() else main

    def _remove(self, name: str) -> str:
        result = modprobe.remove_only(name, self._options, self._config)
        if name not in self._job.kernel.modules():
            return ""
        succeeded = f"modprobe succeeded, but {name} is still loaded"
        return modprobe.complaint(result) if result.returncode else succeeded


def _report_dependencies(job: Job, failures: dict[str, str], listed: Collection[str]) -> None:
    """Fail for a busy module that the user has listed, unless another driver is built on it."""
    loaded = job.kernel.modules()
    for name, failure in failures.items():
        if name in listed and name in loaded and not loaded[name].holders:
            raise PartlyUnloaded(failure)
        job.warn(f"{name} stays loaded: {failure}")


def _forget(job: Job) -> None:
    with job.records.edit() as records:
        loaded = job.kernel.modules()
        if record := records.loads.pop(job.key, None):
            for name in record.modules:
                if name not in loaded and not records.users_of(name, besides=job.key):
                    records.ours.pop(name, None)
    shutil.rmtree(job.kept_image, ignore_errors=True)
