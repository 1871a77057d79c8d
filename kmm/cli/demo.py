"""kmm demo"""

from pathlib import Path

import click

from kmm.sandbox import SandboxError, shipped


@click.command()
@click.argument("file", required=False)
def demo(file: str | Path | None) -> None:
    """Show the life of a Module on a real control plane with simulated nodes.

    FILE holds your own Modules, and the nodes are made to fit them. Without it, the demo takes a
    Module with a DRA driver through a good upgrade and a bad one.
    """
    from kmm.cli import manifests
    from kmm.cli.terminal import plain, show, styled
    from kmm.sandbox.demo.story import tell

    found = manifests.read(file or shipped("examples", "examples") / "dra.yaml")
    try:
        tell(found.modules, found.documents, lambda text, style: show(styled(text, style)))
    except SandboxError as error:
        raise click.ClickException("\n".join(map(plain, str(error).splitlines()))) from None
