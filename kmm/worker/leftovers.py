"""The only code that reads what earlier releases and the Go operator have left on a node.

It fills in the node's records, so that a load and an unload need to know only today's.
"""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from kmm.api.nmc import Entry, ModuleConfig
from kmm.worker import node_config
from kmm.worker.errors import WorkerError
from kmm.worker.firmware import FirmwareFolder
from kmm.worker.job import Job
from kmm.worker.kernel import module_name
from kmm.worker.needs import find_needs
from kmm.worker.records import Load


def entry_from_config(config_file: Path) -> Entry:
    """The Go operator's Pods have no entry, only its config."""
    config = msgspec.yaml.decode(config_file.read_bytes(), type=ModuleConfig)
    return Entry(Path(config.modprobe.module_name).name, "", "", config)


def adopt_unrecorded_load(job: Job) -> None:
    """For an unloader: make up for a loader that kept no record, nor track of its firmware."""
    source = job.entry.unload_from
    absence_is_proof = source == "RecordIfAny" or (source == "Record" and job.records.exists())
    if absence_is_proof:
        return
    if job.key not in job.records.read().loads:
        _record_from_kernel(job)
    if job.spec.firmware_path and job.firmware_folders and not _folder_with_claim(job, job.key):
        _adopt_firmware(job)


def complete_records(job: Job) -> None:
    """Older records say neither which in-tree modules were removed, nor where the firmware is."""
    before = job.records.read()
    for key, load in before.loads.items():
        if key not in before.displaced:
            removed = _probably_removed(job, load)
            with job.records.edit() as records:
                if key in records.loads:
                    records.displace(key, removed)
        has_firmware = load.entry.config.modprobe.firmware_path
        if has_firmware and not load.firmware_folder and job.firmware_folders:
            # Those loaders always pointed the kernel at their folder.
            claimed = _folder_with_claim(job, key)
            folder = str(claimed.path) if claimed else job.search_path
            with job.records.edit() as records:
                if key in records.loads:
                    records.loads[key] = replace(records.loads[key], firmware_folder=folder)


def _probably_removed(job: Job, load: Load) -> list[str]:
    """Return the listed modules that the node has, unless it would not load them itself."""
    if not (listed := load.entry.config.in_tree):
        return []
    node, unwanted = job.node_modules, node_config.blacklist(job.root)
    names = {node.kernel_name(name): node.find(name) for name in listed}
    return [n for n, file in names.items() if file and unwanted.isdisjoint([n, module_name(file)])]


def _record_from_kernel(job: Job) -> None:
    """Nobody knows which dependencies that load inserted. Out-of-tree ones are taken to be ours."""
    job.restore_modprobe_config()
    asked = [module_name(name) for name in (*job.spec.modules_loading_order, job.spec.module_name)]
    try:
        needs = find_needs(job)
        main, modules, renamed = needs.main, set(needs.files), needs.renamed
    except WorkerError:  # The image is gone.
        main, modules, renamed = job.main_modules(asked), set(asked), {}
    named = {*main, *(renamed.get(name, name) for name in asked)}
    loaded = job.kernel.modules()
    for name, module in loaded.items():
        if not modules.isdisjoint(module.holders):
            modules.add(name)
    record = Load(job.entry, main, tuple(name for name in loaded if name in modules), renamed)
    with job.records.edit() as records:
        records.loads[job.key] = record
        for name in record.modules:
            if name in named or loaded[name].out_of_tree:
                records.ours[name] = job.kernel.build(name)


def _adopt_firmware(job: Job) -> None:
    if not job.firmware_source.exists():
        job.warn("firmware was left on the node: only the image says which files are its own")
        return
    searched = (each for each in job.firmware_folders if str(each.path) == job.search_path)
    try:
        with job.records.edit():
            next(searched, job.firmware_folders[0]).adopt(job.firmware_source)
    except OSError as error:
        job.warn(f"firmware was left on the node: {error}")


def _folder_with_claim(job: Job, key: str) -> FirmwareFolder | None:
    theirs = (FirmwareFolder(each.path, key, job.kernel.boot_id) for each in job.firmware_folders)
    return next((folder for folder in theirs if folder.is_claimed), None)
