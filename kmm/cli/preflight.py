"""kmm preflight: make a PreflightValidation, follow it, and tell how each Module would fare."""

import time
from typing import TYPE_CHECKING

import click

from kmm.cli import options

if TYPE_CHECKING:
    from informers.client import Client
    from kmm.api.preflight import ModuleReference, PreflightValidation, Verification
    from kmm.cli.target import Target

POLL_SECONDS = 0.5
_STYLES = {"Success": "green", "Failure": "red", "InProgress": "yellow"}


@click.command()
@click.argument("kernel", type=options.release)
@click.option(
    "-m",
    "--module",
    "modules",
    multiple=True,
    metavar="[NAMESPACE/]NAME",
    help="Check only this Module. May be repeated.",
)
@click.option(
    "-l",
    "--selector",
    type=options.labels,
    metavar="KEY=VALUE",
    help="Check only Modules with these labels.",
)
@click.option("--push", is_flag=True, help="Push what is built, so that nodes find it ready.")
@click.option("--timeout", type=options.duration, default="0", help="Give up after, say, 30m.")
@options.output
@options.with_target
def preflight(
    target: "Target",
    kernel: str,
    modules: tuple[str, ...],
    selector: dict[str, str] | None,
    push: bool,
    timeout: float,
    output: str | None,
) -> None:
    """Check that every Module has an image for a coming kernel. Exits with 1 if one has not.

    Every Module of the cluster is checked, unless -m, -l or -n selects some.
    """
    from kmm.api.preflight import PREFLIGHTS, PreflightSpec
    from kmm.cli.target import installed
    from kmm.cli.terminal import dump, show, styled, table

    spec = PreflightSpec(kernel, push, _references(target, modules), selector or {})
    with installed(PREFLIGHTS):
        made = target.client.create(
            PREFLIGHTS, {"metadata": {"generateName": "kmm-"}, "spec": spec}
        )
    try:
        verdicts, complete = _follow(target.client, made, timeout)
    finally:
        target.client.delete(PREFLIGHTS, made)

    if output:
        dump({"kernelVersion": kernel, "modules": verdicts}, output)
    elif verdicts:
        results = (styled(v.verification_status, _STYLES[v.verification_status]) for v in verdicts)
        rows = (
            (each.namespace, each.name, result, each.status_reason)
            for each, result in zip(verdicts, results, strict=True)
        )
        show(table(("NAMESPACE", "MODULE", "RESULT", "REASON"), rows))
    elif complete and not (spec.modules or selector):
        show("The cluster has no Modules.")
    if not complete:
        raise click.ClickException("timed out" + ("" if verdicts else "; is the manager running?"))
    if not verdicts and (spec.modules or selector):
        raise click.ClickException("no Module is selected")
    if failed := sum(each.verification_status == "Failure" for each in verdicts):
        raise click.ClickException(f"{failed} of {len(verdicts)} Modules would fail on {kernel}")


def _references(target: "Target", modules: tuple[str, ...]) -> tuple["ModuleReference", ...]:
    from kmm.api.preflight import ModuleReference

    # Only a namespace on the command line narrows the check. The context's never does.
    given = click.get_current_context().ensure_object(dict).get("namespace")
    references = [] if modules or not given else [ModuleReference(given)]
    for text in modules:
        namespace, _, name = text.rpartition("/")
        try:
            if namespace in ("", "module", "module.kmm.sigs.x-k8s.io"):
                namespace = target.namespace
            references.append(ModuleReference(options.name(namespace), options.name(name)))
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--module") from None
    return tuple(references)


def _follow(
    client: "Client", made: "PreflightValidation", timeout: float
) -> tuple[tuple["Verification", ...], bool]:
    """Return the verdicts, and whether every Module has its last. Progress goes to stderr."""
    from kmm.api.module import MODULES
    from kmm.api.preflight import PREFLIGHTS
    from kmm.cli.terminal import plain
    from kmm.rules.module.preflight import absent_modules, covers

    name, began, told = made.metadata.name, time.monotonic(), set[str]()
    click.echo(f"Following PreflightValidation {name}", err=True)
    while True:
        current = client.get(PREFLIGHTS, made.metadata.key)
        if current is None:
            raise click.ClickException(f"PreflightValidation {name} has been deleted")
        verdicts = current.status.modules
        done = {(v.namespace, v.name) for v in verdicts if v.verification_stage == "Done"}
        for each in verdicts:
            finished = each.verification_stage == "Done"
            progress = each.verification_status if finished else each.status_reason
            if (line := f"{each.namespace}/{each.name}: {progress}") not in told:
                told.add(line)
                click.echo(plain(f"[{len(done)}/{len(verdicts)}] {line}"), err=True)
        modules = [module.metadata for module in client.list(MODULES)]
        expected = {module.key for module in modules if covers(made.spec, module)}
        if (
            len(done) == len(verdicts)
            and expected.union(absent_modules(made.spec, modules)) <= done
        ):
            return verdicts, True
        if timeout and time.monotonic() - began >= timeout:
            return verdicts, False
        time.sleep(POLL_SECONDS)
