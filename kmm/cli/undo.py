"""kmm rollout undo: put an earlier revision back into a Module's spec."""

from collections.abc import Sequence

import click

from informers.client import JSON_PATCH
from kmm import labels
from kmm.api.core import Json
from kmm.api.module import MODULES
from kmm.api.revision import Revision, Snapshot
from kmm.cli.history import Outcome, as_spec, last_proven, outcome_of, revisions_of
from kmm.cli.target import Target
from kmm.cli.terminal import show, warn
from kmm.rules.module.resolved import ResolvedModule, resolve_module

_TOOLS = {
    "Argo CD": {
        "argocd.argoproj.io/tracking-id",
        "argocd.argoproj.io/instance",
        "argocd-controller",
    },
    "Flux": {
        *("kustomize.toolkit.fluxcd.io/name", "helm.toolkit.fluxcd.io/name"),
        *("kustomize-controller", "helm-controller"),
    },
    "Helm": {"meta.helm.sh/release-name", "helm"},
}
"""The labels, annotations and field managers that each tool leaves on what it applies."""


def undo(target: Target, name: str, number: int) -> None:
    module = target.module(name)
    key, revisions = module.metadata.key, revisions_of(target, module)
    resolved = resolve_module(key, module, revisions)
    chosen = choose(resolved, revisions, number)
    if chosen.data == resolved.snapshot:
        show(f"{key} is already at revision {chosen.revision}")
        return
    path = target.client.path(MODULES, *key)
    stored = target.client.get_json(path)
    # A rollout writes the status all the time, so the guard is the generation and not the version.
    patch = [
        {"op": "test", "path": "/metadata/generation", "value": module.metadata.generation},
        {"op": "add", "path": "/spec", "value": with_revision(stored["spec"], chosen.data)},
    ]
    target.client.transport.request("PATCH", path, body=patch, content_type=JSON_PATCH)
    show(f"{key} is back at revision {chosen.revision}")

    if owner := owner_of(stored["metadata"]):
        warn(f"{owner} manages {key} and may revert this; make the same change in its source")
    if (outcome := outcome_of(resolved, chosen)[0]) in (Outcome.FAILED, Outcome.ABORTED):
        warn(f"the last rollout of revision {chosen.revision} ended as {outcome}")
    if resolved.paused:
        warn("the rollout is paused, so no node changes until `kmm rollout resume`")
    if (version := chosen.data.container.version) and resolved.strategy == "Manual":
        warn(f"a node gets it once its label {labels.version_module(*key)} is {version}")


def choose(module: ResolvedModule, revisions: Sequence[Revision], number: int) -> Revision:
    """Only a number can choose a revision that has failed or was never proven."""
    if number:
        found = next((each for each in revisions if each.revision == number), None)
        numbers = ", ".join(str(each.revision) for each in revisions) or "none"
        problem = f"has no revision {number}; it has {numbers}"
    else:
        found = last_proven(module, revisions)
        others = ", ".join(
            f"{each.revision} ({outcome_of(module, each)[0]})"
            for each in revisions
            if each.data != module.snapshot
        )
        advice = f"earlier revision that is proven; --to-revision can name one of {others}"
        problem = f"has no {advice if others else 'earlier revision'}"
    if found is None:
        raise click.ClickException(f"{module.key} {problem}")
    return found


def with_revision(spec: Json, revision: Snapshot) -> Json:
    """The loader's ServiceAccount and pull policy are no part of a revision, so they stay."""
    restored, loader = as_spec(revision), spec.get("moduleLoader", {})
    if "moduleLoader" in restored:
        container = restored["moduleLoader"]["container"]
        if policy := loader.get("container", {}).get("imagePullPolicy"):
            container["imagePullPolicy"] = policy
        restored["moduleLoader"] = loader | {"container": container}
    replaced = ("moduleLoader", "dra", "devicePlugin")
    return {name: value for name, value in spec.items() if name not in replaced} | restored


def owner_of(metadata: Json) -> str:
    """Name the tool or the object that keeps the Module's spec, if there is one."""
    have = metadata.get("labels", {})
    managers = (each.get("manager") for each in metadata.get("managedFields", ()))
    marks = {*have, *metadata.get("annotations", {}), *managers}
    tools = (tool for tool, its_marks in _TOOLS.items() if marks & its_marks)
    owners = (f"the {o['kind']} {o['name']}" for o in metadata.get("ownerReferences", ()))
    return next(tools, "") or next(owners, "") or str(have.get("app.kubernetes.io/managed-by", ""))
