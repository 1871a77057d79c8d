"""What a worker that succeeded tells the manager, as its container's termination message."""

import msgspec
from msgspec.structs import replace

from informers.resource import Value
from kmm.api.loader import Modprobe
from kmm.api.nmc import Entry

MAX_BYTES = 4096
"""The kubelet keeps no more of a termination message."""
_WARNING_CHARACTERS = 400


class WorkerReport(Value, frozen=True):
    recorded: bool = False
    """The node has a record of the load, so the unload needs no image."""
    earlier: Entry | None = None
    """An earlier load of this Module that is still in the kernel. The loader changed nothing."""
    warning: str = ""
    firmware_folder: str = ""
    """Where on the node the load has put its firmware."""

    def encode(self) -> bytes:
        report = replace(self, warning=self.warning[:_WARNING_CHARACTERS])
        whole = msgspec.json.encode(report)
        if len(whole) <= MAX_BYTES or report.earlier is None:
            return whole
        return msgspec.json.encode(replace(report, earlier=_abridged(report.earlier), warning=""))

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
