"""Which kernel modules a load needs, and where their files are."""

from pathlib import Path

import msgspec

from kmm.worker import modprobe, module_file
from kmm.worker.errors import WorkerError
from kmm.worker.job import Job
from kmm.worker.kernel import module_name
from kmm.worker.module_file import Description, Files


class Needs(msgspec.Struct, frozen=True):
    """Modules go by the name inside their file, as in the kernel. modprobe goes by the file's."""

    files: Files
    """What modprobe finds in the image."""
    descriptions: dict[str, Description]
    """Of those files."""
    main: tuple[str, ...]
    """Those of them that moduleName or rawArgs stand for."""
    from_node: Files
    """An image's modules.dep knows only the image's files, but most drivers need in-tree ones."""
    has_install_command: bool

    @property
    def required(self) -> list[str]:
        """Those of the files without which the load fails. modprobe goes on if a softdep does."""
        found, pending = set(), set(self.main)
        while pending:
            found |= pending
            depends = {name for each in pending for name in self.descriptions[each].depends}
            pending = (depends & self.files.keys()) - found
        return [name for name in self.files if name in found]

    @property
    def renamed(self) -> dict[str, str]:
        """The modules whose file has another name, by that name."""
        names = {module_name(file): name for name, file in self.files.items()}
        return {outside: inside for outside, inside in names.items() if outside != inside}


def find_needs(job: Job) -> Needs:
    """Ask modprobe, and unpack the files that it names."""
    modules = job.module_tree / "lib/modules" / job.release
    if not (job.spec.raw_args.load or modules.is_dir()):
        raise WorkerError(f"the image has no modules for this kernel in {_in_image(job, modules)}")
    files, descriptions, inside = {}, {}, {}
    named, has_install_command = modprobe.files_needed(["-S", job.release, *job.load_arguments])
    for file in named:
        if not (job.node_modules.folder.is_dir() or file.resolve().is_relative_to(job.image)):
            continue  # The image links to the modules of a kernel that is not installed yet.
        if not file.exists():
            raise WorkerError(f"the image lacks {_in_image(job, file)}, which modules.dep lists")
        module_file.unpack_in_place(file, job.image)
        description = module_file.describe(file)
        files[description.name], descriptions[description.name] = file, description
        inside[module_name(file)] = description.name
    main = tuple(inside[name] for name in job.main_modules(list(inside)))
    lacking = {name for each in descriptions.values() for name in each.depends} - files.keys()
    on_node = job.node_modules.with_dependencies(sorted(lacking))
    from_node = {name: file for name, file in on_node.items() if name not in files}
    return Needs(files, descriptions, main, from_node, has_install_command)


def _in_image(job: Job, file: Path) -> Path:
    return "/" / file.relative_to(job.image) if file.is_relative_to(job.image) else file
