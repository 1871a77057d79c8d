"""Creates and updates a plugin's DaemonSet.

The server's defaults hide whether a spec is still ours, so an annotation records what we wrote and
the generation that gave: anybody else's edit moves the generation on.
"""

from controllers.helpers.writes import refused
from informers.client import Client
from informers.resource import Key
from informers.transport import ApiError
from kmm import labels
from kmm.api.core import DAEMON_SETS, PODS, DaemonSet, Json
from kmm.rules import names

_RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"


def is_as_written(existing: DaemonSet, desired: Json, owner: Json) -> bool:
    meta = existing.metadata
    return (
        names.matches(_stamp(desired, owner, meta.generation), meta.annotations)
        and names.matches(desired["metadata"]["labels"], meta.labels)
        and meta.controller is not None
    )


def create(client: Client, desired: Json, owner: Json) -> DaemonSet:
    meta = desired["metadata"] | {
        "ownerReferences": [owner],
        "annotations": _stamp(desired, owner, 1),
    }
    try:
        return client.create(DAEMON_SETS, desired | {"metadata": meta})
    except ApiError as error:
        if error.code != 409:
            raise
        # One of ours that has lost a label is in no cache.
        namesake = client.get(DAEMON_SETS, Key(meta["namespace"], meta["name"]))
        controller = namesake.metadata.controller if namesake else None
        if not (namesake and controller and controller.uid == owner["uid"]):
            raise
        return update(client, namesake, desired, owner)


def update(client: Client, existing: DaemonSet, desired: Json, owner: Json) -> DaemonSet:
    old, template = existing.metadata, desired["spec"]["template"]
    notes = existing.spec.template.metadata.annotations
    restarted = {_RESTARTED_AT: notes[_RESTARTED_AT]} if _RESTARTED_AT in notes else {}
    pod_meta = template["metadata"] | {
        # The selector cannot change, and may hold an older release's labels.
        "labels": template["metadata"]["labels"] | existing.spec.selector.match_labels,
        "annotations": template["metadata"]["annotations"] | restarted,
    }
    others = [each for each in old.owner_references if not each.controller]
    fields = {
        "/metadata/labels": old.labels | desired["metadata"]["labels"],
        "/metadata/annotations": old.annotations | _stamp(desired, owner, old.generation + 1),
        "/metadata/ownerReferences": [*others, owner],
        "/spec/template": template | {"metadata": pod_meta},
        "/spec/updateStrategy": desired["spec"]["updateStrategy"],
    }
    new = client.replace_fields(DAEMON_SETS, existing, fields)
    if new.metadata.generation == old.generation:
        stamp = _stamp(desired, owner, old.generation)
        new = client.patch(DAEMON_SETS, new, {"metadata": {"annotations": stamp}})
    return new


def pod_refusal(client: Client, desired: Json) -> str:
    """Ask, by a dry run, why the server would refuse the Pods: a DaemonSet's status never says."""
    meta, template = desired["metadata"], desired["spec"]["template"]
    pod = template | {"metadata": template["metadata"] | {"name": meta["name"]}}
    path = client.path(PODS, meta["namespace"])
    try:
        client.transport.request("POST", path, query={"dryRun": "All"}, body=pod)
    except ApiError as error:
        if not refused(error):
            raise
        return str(error)
    return ""


def _stamp(desired: Json, owner: Json, generation: int) -> dict[str, str]:
    return {labels.APPLIED: f"{names.digest(desired, owner)}/{generation}"}
