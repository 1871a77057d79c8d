"""Lets a Module take over another's load of the same driver, with no change in the kernel."""

import shutil
from contextlib import suppress

from msgspec.structs import replace

from kmm.api.nmc import Entry, ModuleConfig
from kmm.worker.job import Job
from kmm.worker.records import Records


def take_over(job: Job) -> None:
    """Make that load this Module's own, if there is one. The loader then finds its work done."""
    if not _giver(job, job.records.read()):
        return
    with job.records.edit() as records:
        if not (giver := _giver(job, records)):
            return
        # The files move first, so that a worker which is killed here can be run again.
        for folder in job.firmware_folders:
            folder.take_over_from(giver)
        if (kept := job.kept_image.with_name(giver)).exists():
            shutil.rmtree(job.kept_image, ignore_errors=True)
            kept.rename(job.kept_image)
        records.loads[job.key] = replace(records.loads.pop(giver), entry=job.entry)
        records.displace(job.key, records.displaced.pop(giver, ()))
        with suppress(KeyError):
            records.log_marks[job.key] = records.log_marks.pop(giver)


def may_take_over(loader: Entry, loaded: Entry) -> bool:
    """No unloader ever comes for a load that is kept, so any Module may have that."""
    is_offered = loader.takes_over == str(loaded.key) or loaded.keep_loaded
    return is_offered and _what_it_loads(loader.config) == _what_it_loads(loaded.config)


def _what_it_loads(config: ModuleConfig) -> object:
    spec = config.modprobe
    args, raw_args = replace(spec.args, unload=()), replace(spec.raw_args, unload=())
    loading = replace(spec, dir_name=spec.root, args=args, raw_args=raw_args)
    return config.kernel_version, config.container_image, config.in_tree, loading


def _giver(job: Job, records: Records) -> str | None:
    if job.key in records.loads:
        return None
    loader = replace(job.entry, takes_over=job.takes_over)
    return next((k for k, load in records.loads.items() if may_take_over(loader, load.entry)), None)
