"""Runs the real modprobe, and reads its answers."""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kmm.worker.errors import WorkerError

Result = subprocess.CompletedProcess[str]


def run(*arguments: str | Path) -> Result:
    """Run a modprobe that changes the kernel, and log it."""
    print("+ modprobe", shlex.join(map(str, arguments)), flush=True)
    result = _capture(*arguments)
    print(result.stdout + result.stderr, end="", flush=True)
    return result


def complaint(result: Result) -> str:
    return result.stderr.strip() or f"modprobe exited with code {result.returncode}"


def check(result: Result, context: str = "") -> Result:
    if result.returncode:
        raise WorkerError(context + complaint(result))
    return result


def inserted_files(result: Result) -> list[Path]:
    """Return the files that a verbose modprobe named, in its order."""
    files = re.findall(r"^insmod (.+?\.ko(?:\.\w+)?)(?: |$)", result.stdout, re.MULTILINE)
    return [Path(file) for file in dict.fromkeys(files)]


def files_needed(arguments: Sequence[str]) -> tuple[list[Path], bool]:
    """Return every file that a load with these arguments needs, those already loaded included.

    Also return whether it runs an install command.
    """
    result = check(_capture("--show-depends", *arguments))
    files = inserted_files(result)
    if has_command := bool(re.search(r"^install ", result.stdout, re.MULTILINE)):
        # An install command hides the module's own file, which it usually goes on to load.
        files += inserted_files(_capture("--show-depends", "--ignore-install", *arguments))
    return list(dict.fromkeys(files)), has_command


def files_on_the_node(release: str, names: Sequence[str]) -> list[Path]:
    """Return the files of these modules in the node's own /lib/modules, and all that they need."""
    return inserted_files(_capture("--show-depends", "-aS", release, "--", *names)) if names else []


def resolve_alias(tree: Path, release: str, name: str) -> list[str]:
    return _capture("-qRd", tree, "-S", release, "--", name).stdout.split()


def config_lines(folder: Path, command: str) -> list[str]:
    """Return the lines of a modprobe.d folder that begin with a command, such as `remove`."""
    with tempfile.TemporaryDirectory() as no_modules:
        config = _capture("-c", "-C", folder, "-d", no_modules).stdout
    return [line for line in config.splitlines() if line.startswith(f"{command} ")]


def run_with_config(config: Sequence[str], *arguments: str | Path) -> Result:
    """Like `run`, with these lines in place of all modprobe.d files."""
    with tempfile.NamedTemporaryFile("w", suffix=".conf") as file:
        print(*config, sep="\n", file=file, flush=True)
        return run("-C", file.name, *arguments)


def remove_only(name: str, options: Sequence[str] = (), config: Sequence[str] = ()) -> Result:
    """Remove one module and none of its dependencies, with the user's options and commands.

    modprobe also removes each idle dependency that it knows of, so it is shown no module tree.
    The alias makes it accept the name all the same.
    """
    with tempfile.TemporaryDirectory() as no_modules:
        arguments = ("-rv", "-d", no_modules, *options, "--", name)
        return run_with_config([f"alias {name} {name}", *config], *arguments)


def _capture(*arguments: str | Path) -> Result:
    command = ["modprobe", *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")
