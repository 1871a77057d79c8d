"""Reads the few parts of an ELF file that the worker needs, without copying the rest."""

import mmap
import struct
from typing import NamedTuple


class NotElf(ValueError):
    pass


class _Layout(NamedTuple):
    """The struct formats that differ between 32 and 64 bits."""

    header: str
    section: str


_LAYOUTS = {
    b"\x7fELF\x01": _Layout("18xH12xI10xHHH", "I12xIIII8x"),
    b"\x7fELF\x02": _Layout("18xH20xQ10xHHH", "I20xQQII16x"),
}


class Elf:
    def __init__(self, content: mmap.mmap) -> None:
        self._content = content
        self.byte_order = ">" if content[5:6] == b"\x02" else "<"
        try:
            self._layout = _LAYOUTS[content[:5]]
            self.machine, table, size, count, names = self._unpack(self._layout.header, 0)
            headers = [self._unpack(self._layout.section, table + n * size) for n in range(count)]
            self._spans = [(offset, offset + length) for _, offset, length, _, _ in headers]
            self._numbers = {
                self._string(names, header[0]): number for number, header in enumerate(headers)
            }
        except (LookupError, OverflowError, struct.error) as error:
            raise NotElf from error

    def section(self, name: str) -> bytes | None:
        if name not in self._numbers:
            return None
        start, end = self._spans[self._numbers[name]]
        return self._content[start:end]

    def _unpack(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(self.byte_order + layout, self._content, offset)

    def _string(self, section: int, offset: int) -> str:
        start = self._spans[section][0] + offset
        return self._content[start : self._content.find(b"\0", start)].decode(errors="replace")
