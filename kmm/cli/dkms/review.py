"""What in a dkms.conf will stop or limit a build, or has no effect on the nodes."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from kmm.cli.dkms.shell import UNKNOWN, Assigned, Variables, tokens

_PLACEHOLDER = re.compile(
    r"@[A-Za-z_]\w*@"
    r"|(?<!#)#[A-Z][A-Z0-9_]+#"
    r"|\{\{ *[\w.]+ *\}\}"
    r"|(?:(?<![\w${])|(?<=-j))__(?!KERNEL__)[A-Z][A-Z0-9_]*\b"
)
_LOOKS_LIKE_A_COMMENT = re.compile(r"\s*(#[A-Z][A-Z0-9_]+#)\s*")
_LIMITS = {
    "BUILD_EXCLUSIVE_KERNEL": "a kernel whose name does not match",
    "BUILD_EXCLUSIVE_KERNEL_MIN": "a kernel before",
    "BUILD_EXCLUSIVE_KERNEL_MAX": "a kernel after",
    "OBSOLETE_BY": "a kernel after",
    "BUILD_EXCLUSIVE_ARCH": "an architecture that does not match",
    "BUILD_EXCLUSIVE_CONFIG": "a kernel whose configuration does not meet",
}
_ONLY_MODULES = "runs in the build, but only the kernel modules reach the nodes"
_NO_MODPROBE_D = "is dropped; give parameters with --parameter, and the rest in modprobedDir"
_DROPPED = {
    "PRE_INSTALL": "is not run",
    "POST_INSTALL": "is not run",
    "POST_REMOVE": "is not run",
    "POST_ADD": _ONLY_MODULES,
    "POST_BUILD": _ONLY_MODULES,
    "REMAKE_INITRD": "is dropped: the driver is loaded after the kubelet has started",
    "MODULES_CONF": _NO_MODPROBE_D,
    "MODULES_CONF_ALIAS_TYPE": _NO_MODPROBE_D,
    "MODULES_CONF_OBSOLETES": "is dropped; name the modules that it replaces with --remove-in-tree",
}
_SCRIPTS = ("POST_ADD", "PRE_BUILD", "POST_BUILD")
_OTHER_TOOLS = re.compile(
    r"(?<![-\w./=])(autoconf|autoreconf|bc|bison|cargo|cmake|flex|git|meson|ninja|python3?|spatch)(?![-\w./=])"
)


def placeholders(script: str, variables: Variables) -> list[str]:
    """Name what the vendor's packaging would have filled in, besides the name and the version."""
    lines = script.split("\n")
    found = [
        (line + word.count("\n", 0, match.start()), match[0])
        for line, word in tokens(script)
        if not word.startswith(("PACKAGE_NAME=", "PACKAGE_VERSION="))
        # A sed command may be what fills in another file's.
        and not re.search(r"\bsed\b", lines[line - 1])
        for match in _PLACEHOLDER.finditer(word)
        if match[0] not in variables.arrays
    ]
    comments = enumerate(map(_LOOKS_LIKE_A_COMMENT.fullmatch, lines), 1)
    found += [(line, match[1]) for line, match in comments if match]
    return [f"{text[:64]} (line {line})" for line, text in sorted(set(found))]


def lost_by_override(script: str) -> Iterator[str]:
    """The build replaces each whole line that sets the name or the version, and only that line."""
    words: dict[int, list[str]] = {}
    for line, word in tokens(script):
        if word not in ("\n", ";", "export"):
            words.setdefault(line, []).append(word)
    for line, (first, *more) in words.items():
        name = first.partition("=")[0]
        if name in ("PACKAGE_NAME", "PACKAGE_VERSION") and (more or "\n" in first):
            yield f"{name} (line {line}) must have one line to itself, for a flag to replace it"


def obstacles(variables: Variables) -> Iterator[str]:
    """Yield what makes DKMS refuse every build."""
    for value in _values(variables, "BUILD_DEPENDS"):
        if not value.conditional:
            yield _needs_other_package(value)
    for name in ("BUILT_MODULE_NAME", "DEST_MODULE_NAME"):
        for value in _values(variables, name):
            if value.text.endswith((".ko", ".o")):
                yield f"{name} (line {value.line}) ends in .ko or .o, which DKMS refuses"


def warnings(script: str, variables: Variables, packages: Collection[str]) -> Iterator[str]:
    """The packages are those that the user has added to the builds."""
    for value in _values(variables, "BUILD_DEPENDS"):
        yield f"under some condition, {_needs_other_package(value)}"
    for name, limit in _LIMITS.items():
        for value in _values(variables, name):
            where = "under some condition, " if value.conditional else ""
            yield f"{name} (line {value.line}): {where}the build fails for {limit} {_shown(value)}"
    for name, effect in _DROPPED.items():
        for value in _values(variables, name)[:1]:
            if not re.fullmatch("no?|(/bin/)?true|:", value.text, re.I):
                yield f"{name} (line {value.line}) {effect}"
    for name in ("MAKE", *_SCRIPTS):
        for value in _values(variables, name):
            for tool in sorted(set(_OTHER_TOOLS.findall(value.text)).difference(packages)):
                yield f"{name} (line {value.line}) runs {tool}; add it with --extra-package"
    for line in sorted({line for line, word in tokens(script) if re.search(r"uname +-r", word)}):
        yield (
            f"line {line} asks `uname -r`, which is the builder's kernel and not always the one to"
            " build for; $kernelver is"
        )
    if variables.sources_a_file:
        yield "it runs another file or an eval, and what those set has not been checked"


def missing_files(variables: Variables, source: Path) -> Iterator[str]:
    """Yield each patch and script that the build will look for in vain."""
    for value in _values(variables, "PATCH"):
        if value.is_certain and not os.path.isfile(f"{source}/patches/{value.text}"):
            yield f"PATCH (line {value.line}): the source has no patches/{_shown(value)}"
    for name in _SCRIPTS:
        for value in _values(variables, name):
            program = value.text.partition(" ")[0]
            if UNKNOWN not in program and not os.access(f"{source}/{program}", os.X_OK):
                yield (
                    f"{name} (line {value.line}): DKMS skips {program[:64]}, which is not an"
                    " executable file of the source"
                )


def points_to_parent(variables: Variables, source: Path) -> bool:
    """Whether a module's folder is beside the source, and not in it."""
    folders = (each.text for each in _values(variables, "BUILT_MODULE_LOCATION") if each.is_certain)
    return any(
        os.path.isdir(f"{source}/../{each}") and not os.path.exists(f"{source}/{each}")
        for each in folders
        if not each.strip("./").startswith("build")
    )


def _values(variables: Variables, name: str) -> list[Assigned]:
    return [value for value in variables.arrays.get(name, {}).values() if value.text]


def _needs_other_package(value: Assigned) -> str:
    return (
        f"BUILD_DEPENDS (line {value.line}) needs the DKMS package {_shown(value)}, and a build"
        " holds only one; put both sources under one dkms.conf"
    )


def _shown(value: Assigned) -> str:
    return "that the file computes" if UNKNOWN in value.text else value.text[:80]
