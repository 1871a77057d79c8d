"""Runs the checks, and prints what they find."""

from collections.abc import Iterator

import click

from informers.client import Client
from informers.transport import ApiError
from kmm.api.core import NODES
from kmm.api.hub import MANAGED_CLUSTER_MODULES
from kmm.api.module import MODULES, Module
from kmm.cli.doctor import installation, modules
from kmm.cli.doctor.findings import Finding, Result, as_far_as_allowed
from kmm.cli.target import Target, unless_forbidden
from kmm.cli.terminal import dump, show, styled, table

EXIT_FAILED = 3
_COLOURS = {Result.OK: "green", Result.FAIL: "red"}


def doctor(target: Target, output: str | None) -> None:
    findings = list(_findings(target))
    if output:
        dump({"findings": findings}, output)
    else:
        show(table(("RESULT", "SUBJECT", "DETAIL"), _rows(findings)))
    if any(each.result is Result.FAIL for each in findings):
        raise click.exceptions.Exit(EXIT_FAILED)


def _findings(target: Target) -> Iterator[Finding]:
    client, found = target.client, list[Module]()
    has_modules = MODULES.plural in _served(client, MODULES.api_version())
    is_hub = bool(_served(client, MANAGED_CLUSTER_MODULES.api_version()))
    if has_modules:
        yield from as_far_as_allowed("Modules", _read_modules(target, found))
    yield from installation.kubernetes(client, found)
    if is_hub:
        yield from as_far_as_allowed("Hub", installation.manager(client, "kmm.hub", "Hub"))
    if not has_modules:
        if not is_hub:
            yield Finding("CRDs", Result.FAIL, "KMM is not installed", installation.INSTALL)
        return
    yield from as_far_as_allowed("Manager", installation.manager(client, "kmm.manager", "Manager"))
    yield from as_far_as_allowed("Manager", installation.startup_taints(client, found))
    yield from as_far_as_allowed("Admission", installation.admission(client))
    yield from as_far_as_allowed("Nodes", modules.platforms(client, found))
    nodes = []
    with unless_forbidden():  # The check above has said so.
        nodes = list(client.list(NODES)) if found else []
    for module in found:
        yield from modules.check(client, module, nodes)


def _served(client: Client, api_version: str) -> list[str]:
    try:
        return [each["name"] for each in client.get_json(f"/apis/{api_version}")["resources"]]
    except ApiError as error:
        if error.code != 404:
            raise
        return []


def _read_modules(target: Target, into: list[Module]) -> Iterator[Finding]:
    with unless_forbidden():
        into += target.client.list(MODULES)
        return
    into += target.client.list(MODULES, target.namespace)
    detail = f"you may not list every namespace, so only {target.namespace} is checked"
    yield Finding("Modules", Result.UNKNOWN, detail, "name another with -n")


def _rows(findings: list[Finding]) -> Iterator[tuple[object, ...]]:
    for each in findings:
        yield styled(each.result, _COLOURS.get(each.result, "yellow")), each.subject, each.detail
        if each.remedy:
            yield styled(""), styled(""), f"Remedy: {each.remedy}"
