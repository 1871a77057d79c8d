"""What the check has against a load, and whose fault that is."""

from collections.abc import Iterable

from kmm.api.worker_report import Finding
from kmm.worker.errors import WorkerError


class Refused(WorkerError):
    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = tuple(findings)
        super().__init__("; ".join(finding.message for finding in self.findings))
