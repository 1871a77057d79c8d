"""What a worker that succeeded tells the manager, as its container's termination message."""

from enum import StrEnum

import msgspec
from msgspec.structs import replace

from informers.resource import Value
from kmm.api.loader import Modprobe
from kmm.api.nmc import Entry

MAX_BYTES = 4096
"""The kubelet keeps no more of a termination message."""
_WARNING_CHARACTERS = 400
_QUOTE_CHARACTERS = 800
_MOST_FINDINGS = 4


class Fault(StrEnum):
    IMAGE = "image"
    """Any node with this kernel would refuse it."""
    NODE = "node"
    """Something on this node is in the way. It says nothing about the image."""


class Finding(Value, frozen=True):
    """One reason why a load would fail."""

    fault: Fault
    message: str


class WorkerReport(Value, frozen=True):
    recorded: bool = False
    """The node has a record of the load, so the unload needs no image."""
    earlier: Entry | None = None
    """An earlier load of this Module that is still in the kernel. The loader changed nothing."""
    warning: str = ""
    firmware_folder: str = ""
    """Where on the node the load has put its firmware."""
    findings: tuple[Finding, ...] = ()
    """What the check has against the image on this node."""
    oops: str = ""
    """The kernel's lines about an oops or BUG in the Module's own code."""

    def encode(self) -> bytes:
        """Return JSON that fits a termination message. Cut short, it would read as no report."""
        characters = _QUOTE_CHARACTERS
        report = self._shortened(characters)
        if report.earlier and len(msgspec.json.encode(report)) > MAX_BYTES:
            report = replace(report, earlier=_abridged(report.earlier), warning="")
        # In JSON a character takes up to six bytes.
        while len(message := msgspec.json.encode(report)) > MAX_BYTES and characters > 1:
            characters //= 2
            report = report._shortened(characters)
        return message

    def _shortened(self, characters: int) -> "WorkerReport":
        # The image's faults come first, since they decide for the whole group.
        kept = sorted(self.findings, key=lambda each: each.fault is Fault.NODE)[:_MOST_FINDINGS]
        return replace(
            self,
            warning=self.warning[: min(characters, _WARNING_CHARACTERS)],
            findings=tuple(replace(each, message=each.message[:characters]) for each in kept),
            oops=self.oops[:characters],
        )

    @classmethod
    def decode(cls, message: str) -> "WorkerReport":
        """The workers of earlier releases and of the Go operator report nothing."""
        try:
            return msgspec.json.decode(message, type=cls)
        except msgspec.DecodeError:
            return cls()


def _abridged(entry: Entry) -> Entry:
    """Keep what names the build and what the unloader's Pod depends on.

    Without a moduleName it equals no Module's spec, so the node is reloaded.
    """
    full = entry.config.modprobe
    modprobe = Modprobe(firmware_path=full.firmware_path, modprobed_dir=full.modprobed_dir)
    config = replace(entry.config, modprobe=modprobe, in_tree_modules_to_remove=())
    return replace(entry, config=config, tolerations=())
