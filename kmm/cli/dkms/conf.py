"""What a dkms.conf says about its package and its kernel modules."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kmm.cli.dkms import review
from kmm.cli.dkms.shell import Assigned, Variables, read_assignments
from kmm.rules.text import join_first

MAX_BYTES = 256 * 1024
WORD = re.compile(r"[A-Za-z0-9][-+~.:\w]{0,63}", re.A)
"""A name or a version. It rules out placeholders such as #MODULE_VERSION# and @VERSION@."""


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    load: tuple[str, ...]
    """The kernel modules to load. Each needs the next."""
    others: tuple[str, ...]
    """The other modules that it builds, as far as their names can be read."""
    variables: Variables = field(repr=False)


def read_conf(path: Path) -> bytes:
    """Return a dkms.conf as Bash needs it: without a BOM, and with plain newlines."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 1024} KiB")
    if b"\0" in content:
        raise ValueError(f"{path} is not UTF-8 text; save it as that")
    return b"".join(line + b"\n" for line in content.removeprefix(codecs.BOM_UTF8).splitlines())


def package_of(conf: bytes, name: str, version: str, load: Sequence[str]) -> Package:
    """Read what the flags do not give. Raise ValueError naming all that is still unknown."""
    script = conf.decode(errors="replace")
    try:
        variables = read_assignments(script)
    except ValueError as error:
        raise ValueError(f"dkms.conf, {error}") from None
    if (name or version) and (lost := list(review.lost_by_override(script))):
        raise _unusable(lost)
    if name:
        # Module names are often spelled $PACKAGE_NAME, and the build replaces that line too.
        renamed = re.sub(r"(?m)^([ \t]*(export )?PACKAGE_NAME=).*", rf"\g<1>{name}", script)
        variables = read_assignments(f"PACKAGE_NAME={name};{renamed}")
    name = name or _word(variables.get("PACKAGE_NAME"))
    version = version or _word(variables.get("PACKAGE_VERSION"))
    modules = _modules(variables, name)
    built = list(dict.fromkeys(each.text for each in modules if WORD.fullmatch(each.text)))
    load = load or _main_module(modules, name)
    needed = [
        ("PACKAGE_NAME", name, "--package-name NAME"),
        ("PACKAGE_VERSION", version, "--package-version VERSION"),
        ("BUILT_MODULE_NAME", load or len(modules) > 1, "--load MODULE"),
    ]
    problems = [f"{_why(variables, key)}; give {flag}" for key, got, flag in needed if not got]
    if not load and len(modules) > 1:
        problems.append(
            f"it builds {join_first(built, len(modules), 20)}, and does not say which is the"
            " driver; give --load MODULE, whose dependencies are loaded with it"
        )
    if left := review.placeholders(script, variables):
        problems.append(
            f"it is a template, with {', '.join(left)}; fill in a copy, and give that with --conf"
        )
    if problems := [*problems, *review.obstacles(variables)]:
        raise _unusable(problems)
    is_whole_list = all(WORD.fullmatch(each.text) for each in modules)
    for module in load if is_whole_list and not variables.sources_a_file else ():
        if _canonical(module) not in map(_canonical, built):
            raise ValueError(f"--load {module}: dkms.conf builds only {', '.join(built)}")
    others = (each for each in built if _canonical(each) not in map(_canonical, load))
    return Package(name, version, tuple(load), tuple(others), variables)


def _unusable(problems: Sequence[str]) -> ValueError:
    return ValueError("\n  ".join(["dkms.conf cannot be used as it is:", *problems]))


def _word(value: Assigned | None) -> str:
    return value.text if value and value.is_certain and WORD.fullmatch(value.text) else ""


def _modules(variables: Variables, package: str) -> list[Assigned]:
    """Return the names that the modules are installed under. DKMS defaults to the package's."""
    built = variables.arrays.get("BUILT_MODULE_NAME") or {"0": Assigned(package, 0)}
    renamed = variables.arrays.get("DEST_MODULE_NAME", {})
    return [
        renamed[index] if index in renamed and renamed[index].text else name
        for index, name in built.items()
    ]


def _main_module(modules: Sequence[Assigned], package: str) -> Sequence[str]:
    """Choose the only module, or the package's namesake. Any other may be a mere helper."""
    certain = list(filter(None, map(_word, modules)))
    names = {_canonical(package), re.sub("_(dkms|kmod|driver)$", "", _canonical(package))}
    return certain if len(modules) == 1 else [m for m in certain if _canonical(m) in names][:1]


def builds(package: Package, module: str) -> bool:
    return _canonical(module) in map(_canonical, (*package.load, *package.others))


def _canonical(module: str) -> str:
    return module.replace("-", "_")


def _why(variables: Variables, name: str) -> str:
    value = next(iter(variables.arrays.get(name, {}).values()), None)
    if value is None:
        return f"{name} is not set"
    if not value.is_certain:
        return f"{name} (line {value.line}) is known only by running the file"
    return f"{name} (line {value.line}) is {value.text[:64]!r}, which is a placeholder or not valid"
