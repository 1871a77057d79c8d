"""What a load and an unload both work with: the Module's entry, and the places in the Pod."""

import os
import shutil
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from kmm.api.firmware_folders import firmware_folders
from kmm.api.nmc import Entry
from kmm.worker import modprobe
from kmm.worker.errors import WorkerError
from kmm.worker.firmware import FirmwareFolder
from kmm.worker.kernel import Kernel, module_name
from kmm.worker.node_modules import NodeModules
from kmm.worker.records import RecordFile


class Job:
    def __init__(
        self, entry: Entry, firmware_path: Path | None, root: Path, release: str = ""
    ) -> None:
        self.entry = replace(entry, takes_over="")
        """How a load came about does not tell it from another."""
        self.takes_over = entry.takes_over
        self.release = release or os.uname().release
        """The kernel to load into. Only a check may name another than the running one."""
        self.spec = entry.config.modprobe
        self.key = f"{entry.namespace}.{entry.name}"
        self.root = root
        self.kernel = Kernel(root)
        self.records = RecordFile(root / "run/kmm", self.kernel.boot_id)
        self.node_modules = NodeModules(root, self.release)
        folders = map(Path, firmware_folders(str(firmware_path)) if firmware_path else ())
        self.firmware_folders = [
            FirmwareFolder(path, self.key, self.kernel.boot_id) for path in folders if path.is_dir()
        ]
        """Those that the Pod has of the node's, the configured one first."""
        self.image = root / "tmp"
        """Where the init container has put the image's files."""
        self.kept_image = root / "run/kmm/images" / self.key
        """The few of those that the unload needs, laid out alike."""
        self.modprobe_d = root / "etc/modprobe.d"
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            print(f"warning: {message}", flush=True)
            self.warnings.append(message)

    def from_image(self, path_in_image: str) -> Path:
        return self.image / os.path.normpath(f"/{path_in_image.lstrip('/')}").lstrip("/")

    @property
    def module_tree(self) -> Path:
        return self.from_image(self.spec.root)

    @property
    def firmware_source(self) -> Path:
        return self.from_image(self.spec.firmware_path)

    @property
    def search_path(self) -> str:
        return self.search_path_file.read_text().strip()

    @property
    def search_path_file(self) -> Path:
        """The kernel's firmware_class.path. An unloader has it mounted outside /sys."""
        mounted = self.root / "host/firmware_class/path"
        in_sysfs = self.root / "sys/module/firmware_class/parameters/path"
        return mounted if mounted.exists() else in_sysfs

    @property
    def load_arguments(self) -> list[str]:
        spec = self.spec
        usual = ["-vd", str(self.module_tree), *spec.args.load, "--", spec.module_name]
        return list(spec.raw_args.load) or [*usual, *spec.parameters]

    def main_modules(self, needed: list[str]) -> tuple[str, ...]:
        """Return those of the needed files' names that the Module asks for, also by an alias."""
        asked = {module_name(word) for word in self.spec.raw_args.load or [self.spec.module_name]}
        if asked.isdisjoint(needed):
            if self.spec.raw_args.load:
                return tuple(needed[-1:])
            asked = set(
                modprobe.resolve_alias(self.module_tree, self.release, self.spec.module_name)
            )
        return tuple(name for name in needed if name in asked)

    def install_modprobe_config(self, folder: str) -> None:
        """Copy the files of the image's modprobedDir to where modprobe reads them."""
        source = self.from_image(folder)
        if not source.is_dir():
            raise WorkerError(f"modprobedDir: the image has no folder {folder}")
        files = []
        for path in sorted(source.iterdir()):
            if path.is_dir() and not path.is_symlink():
                raise WorkerError(f"modprobedDir: {folder} holds the folder {path.name}")
            if path.is_file() and not path.is_symlink():
                files.append(path)
            else:
                self.warn(f"modprobedDir: {path.name} is not a regular file, and is left out")
        if not files:
            raise WorkerError(f"modprobedDir: {folder} holds no files")
        order = self.spec.modules_loading_order
        if order and source / "softdep.conf" in files:
            raise WorkerError(
                f"modprobedDir: rename softdep.conf in {folder}; modulesLoadingOrder uses that name"
            )
        self.modprobe_d.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copy(file, self.modprobe_d)
        if order:
            lines = (f"softdep {module} pre: {needed}\n" for module, needed in pairwise(order))
            (self.modprobe_d / "softdep.conf").write_text("".join(lines))

    def install_node_options(self, lines: list[str]) -> None:
        """The file's name sorts before those of modprobedDir, so the Module's own options win."""
        (self.root / "run/modprobe.d").mkdir(parents=True, exist_ok=True)
        (self.root / "run/modprobe.d/+node.conf").write_text("\n".join([*lines, ""]))

    def keep_for_unload(self) -> None:
        """Keep the modprobe.d files, and the module index that rawArgs may point modprobe to."""
        kept: list[Path] = []
        if self.spec.modprobed_dir:
            kept += self.from_image(self.spec.modprobed_dir).iterdir()
        if self.spec.raw_args.load or self.spec.raw_args.unload:
            kept += (self.module_tree / "lib/modules" / self.release).glob("modules.*")
        shutil.rmtree(self.kept_image, ignore_errors=True)
        for file in kept:
            if file.is_file() and not file.is_symlink():
                copy = self.kept_image / file.relative_to(self.image)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)

    def restore_modprobe_config(self) -> bool:
        """Put back the files that the loader kept. Return whether there is a modprobedDir."""
        if self.kept_image.exists():
            shutil.copytree(self.kept_image, self.image, dirs_exist_ok=True)
        folder = self.spec.modprobed_dir
        if not (folder and self.from_image(folder).is_dir()):
            return False
        self.install_modprobe_config(folder)
        return True
