"""Loading and unloading, with the real modprobe."""

import os
import re
import shlex
import subprocess
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from kmm.api.nmc import ModuleConfig
from kmm.worker import firmware


class WorkerError(Exception):
    """A failure whose message is meant for the Module's status."""


class PartlyUnloaded(WorkerError):
    """The unload failed, but the main module is gone."""


@dataclass(frozen=True)
class Kmod:
    """One Module's kernel modules, whose files the init container has put under /tmp."""

    config: ModuleConfig
    firmware_path: Path | None
    root: Path

    def load(self) -> None:
        """Load the modules. A failure takes back the modules and firmware that this call added."""
        running = os.uname().release
        if self.config.kernel_version.removesuffix("+") != running.removesuffix("+"):
            raise WorkerError(
                f"refusing to load: the image was chosen for kernel {self.config.kernel_version}, "
                f"but the node runs {running}"
            )
        with self._firmware_installed():
            self._remove_in_tree()
            before = self._loaded()
            result = _run("modprobe", *self._load_args())
            if result.returncode:
                # Only what modprobe says it inserted: other workers load modules meanwhile.
                inserted = map(_module_name, re.findall(r"^insmod (\S+)", result.stdout, re.M))
                added = self._loaded() - before
                for name in reversed([name for name in inserted if name in added]):
                    _run("rmmod", "--", name)
                raise WorkerError(_complaint(result))

    def unload(self) -> None:
        """Unload whichever of the modules are loaded, then remove the firmware."""
        spec = self.config.modprobe
        if spec.raw_args.unload:
            _check(_run("modprobe", *spec.raw_args.unload))
        elif names := [
            name for name in spec.modules_loading_order or [spec.module_name] if self._has(name)
        ]:
            result = _run("modprobe", "-rvd", self._modules_dir, *spec.args.unload, "--", *names)
            if result.returncode and not self._has(spec.module_name):
                self._remove_firmware()
                raise PartlyUnloaded(_complaint(result))
            _check(result)
        self._remove_firmware()

    def _load_args(self) -> list[str]:
        spec = self.config.modprobe
        if spec.raw_args.load:
            return list(spec.raw_args.load)
        return ["-vd", self._modules_dir, *spec.args.load, "--", spec.module_name, *spec.parameters]

    def _remove_in_tree(self) -> None:
        loaded = self._loaded()
        names = [name for name in self.config.in_tree if _module_name(name) in loaded]
        index = self.root / "lib/modules" / os.uname().release / "modules.dep"
        if not names or not index.exists():
            return
        on_host = {_module_name(line.partition(":")[0]) for line in index.read_text().splitlines()}
        if names := [name for name in names if _module_name(name) in on_host]:
            _check(_run("modprobe", "-rv", "--", *names), "cannot remove the in-tree modules: ")

    def _firmware_installed(self) -> AbstractContextManager[None]:
        if not self.config.modprobe.firmware_path:
            return nullcontext()
        source = self._extracted(self.config.modprobe.firmware_path)
        if not source.is_dir():
            raise WorkerError(f"the image has no firmware in {self.config.modprobe.firmware_path}")
        if not self.firmware_path:
            raise WorkerError("the Module has firmware, but --firmware-path is not set")
        search_path = self.root / "sys/module/firmware_class/parameters/path"
        if search_path.read_text().strip() != str(self.firmware_path):
            search_path.write_text(str(self.firmware_path))
        return firmware.installed(source, self.firmware_path)

    def _remove_firmware(self) -> None:
        if not (self.config.modprobe.firmware_path and self.firmware_path):
            return
        try:
            firmware.remove(self._extracted(self.config.modprobe.firmware_path), self.firmware_path)
        except OSError as error:
            # Failing now would report a module as loaded that is not.
            print(f"warning: firmware was left on the node: {error}")

    def _has(self, name: str) -> bool:
        """Whether the module of that name, or one that has it as an alias, is loaded."""
        loaded = self._loaded()
        if _module_name(name) in loaded:
            return True
        resolved = _run("modprobe", "-qRd", self._modules_dir, "--", name).stdout.split()
        return not loaded.isdisjoint(resolved)

    def _loaded(self) -> set[str]:
        return {line.split()[0] for line in (self.root / "proc/modules").read_text().splitlines()}

    @property
    def _modules_dir(self) -> str:
        return str(self._extracted(self.config.modprobe.root))

    def _extracted(self, path_in_image: str) -> Path:
        return self.root / "tmp" / os.path.normpath(f"/{path_in_image}").lstrip("/")


def _module_name(name_or_file: str) -> str:
    """The spelling in /proc/modules."""
    return Path(name_or_file).name.partition(".ko")[0].replace("-", "_")


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    print("+", shlex.join(command), flush=True)
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    print(result.stdout + result.stderr, end="", flush=True)
    return result


def _complaint(result: subprocess.CompletedProcess[str]) -> str:
    return result.stderr.strip() or f"modprobe exited with code {result.returncode}"


def _check(result: subprocess.CompletedProcess[str], context: str = "") -> None:
    if result.returncode:
        raise WorkerError(context + _complaint(result))
