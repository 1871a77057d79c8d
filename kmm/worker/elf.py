"""Reads the few parts of an ELF file that the worker needs, without copying the rest."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

UNDEFINED, ABSOLUTE = 0, 0xFFF1
"""In place of a symbol's section."""
_WEAK = 2


class NotElf(ValueError):
    pass


class Symbol(NamedTuple):
    name: str
    weak: bool
    section: int
    value: int


class Elf:
    def __init__(self, content: mmap.mmap) -> None:
        if content[:5] not in (b"\x7fELF\x01", b"\x7fELF\x02"):
            raise NotElf
        self._content = content
        self.is_64_bit = content[4] == 2
        self.byte_order = ">" if content[5:6] == b"\x02" else "<"
        header = "18xH20xQ10xHHH" if self.is_64_bit else "18xH12xI10xHHH"
        section = "I20xQQ" if self.is_64_bit else "I12xII"
        with _parsing():
            self.machine, table, size, count, names = self._unpack(header, 0)
            sections = [self._unpack(section, table + number * size) for number in range(count)]
            self._spans = [(offset, offset + length) for _, offset, length in sections]
            self._numbers = {self._string(names, each[0]): n for n, each in enumerate(sections)}

    def section(self, name: str) -> bytes | None:
        if name not in self._numbers:
            return None
        start, end = self._spans[self._numbers[name]]
        return self._content[start:end]

    def symbols(self) -> Iterator[Symbol]:
        layout = self.byte_order + ("IBxHQ8x" if self.is_64_bit else "II4xBxH")
        with _parsing():
            strings = self._numbers[".strtab"]
            for name, *rest in struct.iter_unpack(layout, self.section(".symtab") or b""):
                info, section, value = rest if self.is_64_bit else (*rest[1:], rest[0])
                yield Symbol(self._string(strings, name), info >> 4 == _WEAK, section, value)

    def word_at(self, symbol: Symbol) -> int:
        """Return the 32 bits that a symbol of a relocatable file, such as a module, points to."""
        with _parsing():
            return self._unpack("I", self._spans[symbol.section][0] + symbol.value)[0]

    def _unpack(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(self.byte_order + layout, self._content, offset)

    def _string(self, section: int, offset: int) -> str:
        start = self._spans[section][0] + offset
        return self._content[start : self._content.find(b"\0", start)].decode(errors="replace")


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (LookupError, OverflowError, struct.error) as error:
        raise NotElf from error
