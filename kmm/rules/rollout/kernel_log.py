"""What a node's kernel says of the driver on trial. A Pod reads its log when the trial ends."""

from datetime import datetime, timedelta

from kmm.api.core import Node, Pod
from kmm.api.worker_report import WorkerReport
from kmm.rules import names, pods
from kmm.rules.module.resolved import ResolvedModule
from kmm.rules.node.assignment import Reloading

READING = "its kernel's log is being read"
PATIENCE = timedelta(minutes=2)
"""A log that cannot be read in this time says nothing, and holds no rollback up."""


def pod_name(module: ResolvedModule, node: Node, phase: Reloading) -> str:
    name, boot = node.metadata.name, node.status.node_info.boot_id
    identity = (name, module.key, boot, phase.drained_at)
    return names.unique(f"kmm-log-{name}-{module.key.name}", *identity)


def result_of(pod: Pod | None, now: datetime) -> WorkerReport | None:
    """Return None until the log has been read."""
    if pod is None:
        return None
    created = pod.metadata.creation_timestamp
    is_overdue = created is not None and now >= datetime.fromisoformat(created) + PATIENCE
    # A Pod that is on its way out read the log for an earlier moment.
    is_over = (pods.exit_of(pod) or pod.finished) and not pod.metadata.deleting
    return pods.report_of(pod) if is_over or is_overdue else None
