"""kmm hub"""

from typing import TYPE_CHECKING

import click

from kmm.cli import options

if TYPE_CHECKING:
    from kmm.cli.target import Target


def _name(text: str) -> str:
    """Accept the kind before the name, as `kubectl get -o name` prints it."""
    kind, _, bare = text.rpartition("/")
    return options.name(bare if kind.startswith(("managedclustermodule", "mcm")) else text)


_fleet = click.argument("name", type=_name)


@click.group()
@options.connection
def hub() -> None:
    """Follow and steer the ManagedClusterModules of a hub cluster."""


@hub.command()
@click.argument("name", type=_name, required=False)
@options.output
@options.with_target
def status(target: "Target", name: str | None, output: str | None) -> None:
    """Show each cluster of one ManagedClusterModule, or of all: revision, state and nodes."""
    from kmm.cli.fleet import status

    status(target, name, output)


@hub.command()
@_fleet
@options.with_target
def pause(target: "Target", name: str) -> None:
    """Start on no more clusters, and on no more nodes in any cluster."""
    from kmm.cli.fleet import set_paused

    set_paused(target, name, True)


@hub.command()
@_fleet
@options.with_target
def resume(target: "Target", name: str) -> None:
    """Go on with a paused rollout."""
    from kmm.cli.fleet import set_paused

    set_paused(target, name, False)


@hub.command()
@_fleet
@options.with_target
def retry(target: "Target", name: str) -> None:
    """Try the failed clusters again, and go on without those that went silent in their turn."""
    from kmm.cli.fleet import retry

    retry(target, name)


@hub.command()
@_fleet
@options.with_target
def approve(target: "Target", name: str) -> None:
    """Let the clusters whose removal is held now lose the Module."""
    from kmm.cli.fleet import approve

    approve(target, name)
