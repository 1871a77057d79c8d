"""Chooses the folder for a Module's firmware, and sees to it that the kernel looks there.

The kernel looks in firmware_class.path, then in /lib/firmware/updates, then in /lib/firmware. So
pointing the path at /lib/firmware would hide the node's updates from every other driver.
"""

import os

from kmm.api.firmware_folders import is_kernels_own
from kmm.worker.errors import WorkerError
from kmm.worker.firmware import FirmwareFolder
from kmm.worker.job import Job
from kmm.worker.records import Load, Records


def choose_folder(job: Job) -> FirmwareFolder:
    """Return the configured folder, or the spare one if that would not do. Change nothing."""
    if not job.firmware_folders:
        raise WorkerError("the Module has firmware, but --firmware-path is not set")
    folder = job.firmware_folders[0]
    if not (os.access(folder.path, os.W_OK) and _is_found_first(job, folder)):
        folder = job.firmware_folders[-1]
    if not os.access(folder.path, os.W_OK):
        raise WorkerError(
            f"the firmware folder {folder.path} cannot be written; set worker.firmwareHostPath"
        )
    folder.check(job.firmware_source)
    return folder


def install(job: Job, folder: FirmwareFolder) -> None:
    if not _is_found_first(job, folder):
        _point_kernel_at(job, str(folder.path))
    with job.records.edit():
        for each in job.firmware_folders:
            each.release()
        for clash in folder.install(job.firmware_source):
            job.warn(clash)


def remove(job: Job, record: Load | None) -> None:
    """Give the node its own files back, and the kernel the path that it had."""
    written = record.firmware_folder if record else ""
    if written and written not in (str(folder.path) for folder in job.firmware_folders):
        job.warn(f"firmware was left in {written}: the worker was given another folder")
    if not job.firmware_folders:
        return
    try:
        with job.records.edit() as records:
            for folder in job.firmware_folders:
                folder.release()
            _give_up_path(job, records, written)
    except OSError as error:
        # Failing now would report a module as loaded that is not.
        job.warn(f"firmware was left on the node: {error}")


def _is_found_first(job: Job, folder: FirmwareFolder) -> bool:
    """Whether the kernel, as it is, would take the image's files from this folder."""
    if not is_kernels_own(str(folder.path)):
        return False
    release, source = os.uname().release, job.firmware_source
    earlier = [folder.path / name for name in (f"updates/{release}", "updates", release)]
    earlier += [each.path for each in job.firmware_folders[1:] if str(each.path) == job.search_path]
    names = [file.relative_to(source) for file in source.rglob("*") if not file.is_dir()]
    return not any((place / name).exists() for place in earlier for name in names)


def _point_kernel_at(job: Job, wanted: str) -> None:
    with job.records.edit() as records:
        before = job.search_path
        if before == wanted:
            return
        if records.firmware_path_before is None or before not in _folders_of_others(job, records):
            records.firmware_path_before = before
    job.search_path_file.write_text(wanted)
    if before and not is_kernels_own(before):
        job.warn(
            f"firmware_class.path was {before} and is now {wanted}, so another driver may not "
            "find its firmware; set worker.firmwareHostPath to the folder that both use"
        )


def _give_up_path(job: Job, records: Records, written: str) -> None:
    others = _folders_of_others(job, records)
    if records.firmware_path_before is None or not written or written in others:
        return
    waiting = [folder for folder in others if not is_kernels_own(folder)]
    if job.search_path == written:
        # An empty write would not reach the kernel.
        job.search_path_file.write_text([records.firmware_path_before, *waiting][-1] or "\0")
    if not others:
        records.firmware_path_before = None


def _folders_of_others(job: Job, records: Records) -> list[str]:
    others = (load for key, load in records.loads.items() if key != job.key)
    return [load.firmware_folder for load in others if load.firmware_folder]
