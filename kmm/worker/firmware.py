"""Copies an image's firmware to the node, and takes it away again."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def installed(source: Path, target: Path) -> Iterator[None]:
    """Copy `source` into `target`. If that or the block fails, leave `target` as it was."""
    with (
        tempfile.TemporaryDirectory(dir=target, prefix=".kmm-") as replaced,
        ExitStack() as undo,
    ):
        for number, (original, copy) in enumerate(_pairs(source, target)):
            if _is_folder(original):
                if not copy.is_dir():
                    copy.mkdir()
                    undo.callback(_remove_if_empty, copy)
                continue
            if _is_folder(copy):
                raise IsADirectoryError(f"the firmware file {copy} is a folder on the node")
            # Moved aside, not overwritten: it may be a link to another driver's firmware.
            with suppress(FileNotFoundError):
                undo.callback(shutil.move, shutil.move(copy, Path(replaced, str(number))), copy)
            undo.callback(copy.unlink, missing_ok=True)
            shutil.copy(original, copy, follow_symlinks=False)
        yield
        undo.pop_all()


def remove(source: Path, target: Path) -> None:
    """Remove from `target` the files that `source` has, and the folders that this empties."""
    for original, copy in reversed(_pairs(source, target)):
        if _is_folder(original):
            _remove_if_empty(copy)
        else:
            copy.unlink(missing_ok=True)


def _pairs(source: Path, target: Path) -> list[tuple[Path, Path]]:
    """Pair each path under `source` with its place under `target`, parents first."""
    return [(path, target / path.relative_to(source)) for path in sorted(source.rglob("*"))]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
