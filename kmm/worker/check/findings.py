"""What the check has against a load, and whose fault that is."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from kmm.worker.errors import WorkerError


class Fault(StrEnum):
    IMAGE = "image"
    """Any node with this kernel would refuse it."""
    NODE = "node"
    """Something on this node is in the way. It says nothing about the image."""


class Finding(NamedTuple):
    fault: Fault
    message: str


class Refused(WorkerError):
    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = tuple(findings)
        super().__init__("; ".join(finding.message for finding in self.findings))
