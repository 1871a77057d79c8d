"""What the kernel's module loader looks at in a .ko file."""

import re
import struct
from pathlib import Path

import msgspec

from kmm.worker import module_file
from kmm.worker.check.signatures import Signature, read_signature
from kmm.worker.elf import ABSOLUTE, UNDEFINED, Elf, NotElf

Versions = dict[str, int]
"""The CRC of each symbol's declaration, by which the kernel tells whether two builds agree."""


class Binary(msgspec.Struct, frozen=True):
    machine: int
    """Its architecture, as ELF numbers them."""
    vermagic: str
    imports: frozenset[str]
    """The symbols without which it does not load."""
    versions: Versions | None
    """Those that it was built against. None if it was built without any."""
    exports: dict[str, int | None]
    """With their versions, where it has them."""
    signature: Signature | None


def read_binary(file: Path) -> Binary | None:
    """Return None if it is no ELF file, or is cut short."""
    with module_file.content(file) as content:
        try:
            elf = Elf(content)
            imports, exports = _symbols(elf)
        except NotElf:
            return None
        vermagic = module_file.modinfo(elf).get("vermagic", "")
        return Binary(
            elf.machine, vermagic, imports, _versions(elf), exports, read_signature(content)
        )


def _symbols(elf: Elf) -> tuple[frozenset[str], dict[str, int | None]]:
    imports: set[str] = set()
    # The strings name the exports even if the module was stripped of its local symbols.
    strings = (elf.section("__ksymtab_strings") or b"").decode(errors="replace").split("\0")
    exports: dict[str, int | None] = dict.fromkeys(strings)
    for symbol in elf.symbols():
        if symbol.section == UNDEFINED:
            # The kernel fills in the global offset table, and PowerPC's names with a dot, itself.
            if not symbol.weak and not re.match(r"$|\.|_GLOBAL_OFFSET_TABLE_$", symbol.name):
                imports.add(symbol.name)
        elif symbol.name.startswith("__ksymtab_"):
            exports.setdefault(symbol.name.removeprefix("__ksymtab_"))
        elif symbol.name.startswith("__crc_"):
            crc = symbol.value if symbol.section == ABSOLUTE else elf.word_at(symbol)
            exports[symbol.name.removeprefix("__crc_")] = crc & 0xFFFFFFFF
    return frozenset(imports), exports


def _versions(elf: Elf) -> Versions | None:
    """Some distributions have patched this table's layout. Theirs reads as empty."""
    table = elf.section("__versions")
    if table is None:
        return None
    entry = struct.Struct(elf.byte_order + ("Q56s" if elf.is_64_bit else "I60s"))
    rows = [] if len(table) % entry.size else list(entry.iter_unpack(table))
    if not all(crc < 2**32 and re.fullmatch(rb"[\w.$]+\0+", name) for crc, name in rows):
        return {}
    return {name.rstrip(b"\0").decode(): crc for crc, name in rows}
