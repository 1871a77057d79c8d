"""The kmm command. Each command imports its work only when it runs, so that help is quick."""

from typing import TYPE_CHECKING

import click

from kmm.cli import options
from kmm.cli.demo import demo
from kmm.cli.hub import hub
from kmm.cli.init import init
from kmm.cli.preflight import preflight
from kmm.cli.sandbox import sandbox

if TYPE_CHECKING:
    from kmm.cli.target import Target

_module = click.argument("module", type=options.name)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@options.connection
@click.version_option(package_name="kmm")
def main() -> None:
    """See and steer the kernel modules of a Kubernetes cluster."""


@main.command()
@click.argument("module", type=options.name, required=False)
@click.option("-A", "--all-namespaces", is_flag=True, help="Show the Modules of every namespace.")
@click.option("-w", "--watch", is_flag=True, help="Go on to print each change.")
@click.option(
    "-o",
    "--output",
    type=click.Choice(["json", "yaml", "wide"]),
    help="Print data instead of text. wide adds each node's image, its digest and its time.",
)
@options.with_target
def status(
    target: "Target", module: str | None, all_namespaces: bool, watch: bool, output: str | None
) -> None:
    """Show the nodes of one Module, or of all: kernel, version, state, plugin and devices."""
    from kmm.cli.status import status

    if module and all_namespaces:
        raise click.UsageError("a Module's name needs one namespace; use -n instead of -A")
    status(target, module, all_namespaces, watch, output)


@main.command()
@click.argument("module", type=options.name, required=False)
@click.option("-A", "--all-namespaces", is_flag=True, help="Show the Modules of every namespace.")
@options.output
@options.with_target
def kernels(target: "Target", module: str | None, all_namespaces: bool, output: str | None) -> None:
    """List each running and coming kernel, with its nodes and each Module's state there.

    Exits with 3 if a Module has failed to prepare a coming kernel.
    """
    from kmm.cli.kernels import kernels

    if module and all_namespaces:
        raise click.UsageError("a Module's name needs one namespace; use -n instead of -A")
    kernels(target, module, all_namespaces, output)


@main.command()
@click.argument("names", metavar="[MODULE] NODE", type=options.name, nargs=-1, required=True)
@options.output
@options.with_target
def explain(target: "Target", names: tuple[str, ...], output: str | None) -> None:
    """Say, step by step, why a node has or lacks the driver of one Module, or of each."""
    from kmm.cli.explain import explain

    if len(names) > 2:
        raise click.UsageError("give a node, or a Module and a node")
    explain(target, names[0] if len(names) == 2 else None, names[-1], output)


@main.command()
@click.option("-f", "--filename", metavar="FILE", required=True, help="Modules; - for stdin.")
@click.option("--fail-on-change", is_flag=True, help="Exit with 4 if any node would change.")
@options.output
@options.with_target
def plan(target: "Target", filename: str, fail_on_change: bool, output: str | None) -> None:
    """Show what applying a manifest would do to each node and its Pods. Changes nothing.

    Exits with 3 if it finds an obstacle, such as a kernel without a mapping, an image that is
    known to be missing, or a Pod that cannot be evicted.
    """
    from kmm.cli.plan.command import plan

    plan(target, filename, fail_on_change, output)


@main.command()
@options.output
@options.with_target
def doctor(target: "Target", output: str | None) -> None:
    """Say whether KMM and each Module can work in this cluster. Exits with 3 if not."""
    from kmm.cli.doctor.command import doctor

    doctor(target, output)


@main.command("support-bundle")
@click.argument("file", required=False)
@click.option("--all-logs", is_flag=True, help="Add the output of plugins, checks and builds.")
@options.with_target
def support_bundle(target: "Target", file: str | None, all_logs: bool) -> None:
    """Write KMM's objects, events and logs to FILE, a .tar.gz archive, without credentials."""
    from kmm.cli.bundle import write_bundle

    write_bundle(target, file, all_logs)


@main.command()
@click.option("-f", "--filename", metavar="FILE", required=True, help="Modules; - for stdin.")
@click.option("--kernel", type=options.release, help="A node's kernel, as `uname -r` prints it.")
@click.option(
    "--arch", type=options.name, help="Its architecture. Default: the kernel's, or amd64."
)
@click.option("-n", "--namespace", type=options.name, help="For Modules that name none.")
@options.output
@click.pass_context
def render(
    context: click.Context,
    filename: str,
    kernel: str | None,
    arch: str | None,
    namespace: str | None,
    output: str | None,
) -> None:
    """Show the image that a kernel gets and the objects that are made. Needs no cluster."""
    from kmm.cli.render import render

    namespace = namespace or context.ensure_object(dict).get("namespace", "default")
    render(filename, kernel, arch, namespace, output or "yaml")


@main.group()
@options.connection
def rollout() -> None:
    """Follow and steer the upgrade of a Module."""


@rollout.command("status")
@_module
@click.option("-w", "--watch/--no-watch", default=True, help="Follow it to its end (the default).")
@click.option("--timeout", type=options.duration, default="0", help="Give up after, say, 10m.")
@options.output
@options.with_target
def rollout_status(
    target: "Target", module: str, watch: bool, timeout: float, output: str | None
) -> None:
    """Wait until every node runs the spec. Exits with 1 on a failure or a time-out."""
    from kmm.cli.progress import follow

    follow(target, module, watch, timeout, output)


@rollout.command()
@_module
@options.with_target
def pause(target: "Target", module: str) -> None:
    """Start on no more nodes. Those that are already reloading finish."""
    from kmm.cli.rollout import set_paused

    set_paused(target, module, True)


@rollout.command()
@_module
@options.with_target
def resume(target: "Target", module: str) -> None:
    """Go on with a paused rollout."""
    from kmm.cli.rollout import set_paused

    set_paused(target, module, False)


@rollout.command()
@_module
@options.with_target
def retry(target: "Target", module: str) -> None:
    """Start a failed or aborted rollout afresh, with the same spec."""
    from kmm.cli.rollout import retry

    retry(target, module)


@rollout.command()
@_module
@options.with_target
def approve(target: "Target", module: str) -> None:
    """Let the nodes that maxRemovals holds back lose the driver."""
    from kmm.cli.rollout import approve

    approve(target, module)


@rollout.command()
@_module
@options.with_target
def abort(target: "Target", module: str) -> None:
    """Take the upgraded nodes back to the proven revision, and leave the spec as it is."""
    from kmm.cli.rollout import abort

    abort(target, module)


@rollout.command()
@_module
@click.option(
    "--to-revision",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Its number in the history. Default: the last other one that was proven.",
)
@options.with_target
def undo(target: "Target", module: str, to_revision: int) -> None:
    """Put an earlier revision's kernel module and plugin back into the spec."""
    from kmm.cli.undo import undo

    undo(target, module, to_revision)


@rollout.command()
@_module
@options.output
@options.with_target
def history(target: "Target", module: str, output: str | None) -> None:
    """List a Module's revisions: when each was made, what it changed, and how it fared."""
    from kmm.cli.history import history

    history(target, module, output)


@main.group()
@options.connection
def repair() -> None:
    """Steer the repair of broken nodes."""


@repair.command("retry")
@click.argument("node", type=options.name)
@options.with_target
def repair_retry(target: "Target", node: str) -> None:
    """Forget the repairs that were tried on a node, and lift its quarantine."""
    from kmm.cli.repair import retry

    retry(target, node)


for command in (demo, hub, init, preflight, sandbox):
    main.add_command(command)
