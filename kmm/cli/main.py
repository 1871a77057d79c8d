"""The kmm command. Commands import the Kubernetes client only when they run, so help is quick."""

import click

from kmm.cli.demo import demo
from kmm.cli.sandbox import sandbox


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="kmm")
def main() -> None:
    """See and steer the kernel modules of a Kubernetes cluster."""


for command in (demo, sandbox):
    main.add_command(command)
