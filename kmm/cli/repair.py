"""kmm repair retry"""

from datetime import UTC, datetime

import click

from informers.resource import Key
from kmm import labels
from kmm.api.core import NODES
from kmm.cli.target import Target
from kmm.cli.terminal import show
from kmm.rules.node.assignment import assignments


def retry(target: Target, name: str) -> None:
    node = target.client.get(NODES, Key("", name))
    if node is None:
        raise click.ClickException(f"no node {name}")
    tried = {key: its.repairs.tried for key, its in assignments(node).items() if its.repairs}
    if not tried:
        raise click.ClickException(f"no repair has been tried on {name}: nothing to retry")
    change = {"metadata": {"annotations": {labels.REPAIR_RETRY: datetime.now(UTC).isoformat()}}}
    target.client.patch(NODES, node, change, if_unchanged=False)
    for key, steps in sorted(tried.items()):
        show(f"{key} may try {', '.join(steps)} on {name} again")
