"""The Secret from which a namespace's builders take the logins that the manager hands on. Pure.

Each ModuleImagesConfig that has used it is one of its owners, so it goes with the last of them.
"""

import base64
from collections.abc import Mapping

from informers.resource import Key
from informers.writes import Create, Patch, Write
from kmm.api.core import SECRETS, Secret
from kmm.api.images import MICS, ModuleImagesConfig
from kmm.manifests.builder import PROXY_SECRET
from kmm.manifests.pod_parts import app_labels

_LABELS = app_labels("build-proxy")


def provide(
    stored: Secret | None, config: ModuleImagesConfig, logins: Mapping[Key, Mapping[str, str]]
) -> list[Write]:
    """Return the write that must succeed before the Pods of these subjects start, if any."""
    wanted = {key: value.encode() for each in logins.values() for key, value in each.items()}
    if not wanted:
        return []
    data = {key: base64.b64encode(value).decode() for key, value in wanted.items()}
    owner = MICS.as_owner(config) | {"controller": False, "blockOwnerDeletion": False}
    # Somebody else's Secret of that name is not overwritten: the attempt to create ours fails.
    if stored is None or not _LABELS.items() <= stored.metadata.labels.items():
        place = {"name": PROXY_SECRET, "namespace": config.metadata.namespace}
        metadata = place | {"labels": _LABELS, "ownerReferences": [owner]}
        return [Write(Create(SECRETS, {"metadata": metadata, "data": data}), list(logins))]
    owners = stored.metadata.owner_references
    others = [each for each in owners if each.uid != config.metadata.uid]
    if len(others) < len(owners) and wanted.items() <= stored.data.items():
        return []
    body = {"metadata": {"ownerReferences": [*others, owner]}, "data": data}
    return [Write(Patch(SECRETS, stored, body), list(logins))]
