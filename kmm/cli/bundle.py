"""kmm support-bundle: one archive with what a vendor needs to see. No Secret is ever read."""

import io
import os
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import click
import msgspec

from controllers.runtime.election import LEASES
from informers.resource import Key, Partial, Resource
from informers.transport import ApiError
from kmm import __version__, labels
from kmm.api.core import CONFIG_MAPS, DAEMON_SETS, NODES, PODS, Json
from kmm.api.dra import DEVICE_CLASSES, RESOURCE_CLAIMS, RESOURCE_SLICES
from kmm.api.images import MICS
from kmm.api.module import MODULES
from kmm.api.nmc import NMCS
from kmm.api.preflight import PREFLIGHTS
from kmm.api.revision import REVISIONS
from kmm.cli.cluster import ClusterState
from kmm.cli.leader import manager_leases
from kmm.cli.redaction.objects import Redactor, is_worker
from kmm.cli.report import Reporter
from kmm.cli.target import Target, installed, unless_forbidden
from kmm.cli.terminal import plain, show, warn

MAX_PODS_WITH_LOGS = 100
MAX_LOG_LINES = 10_000
MAX_LOG_BYTES = 4 * 2**20
_EVENTS = Resource("", ("v1",), "Event", "events", Partial)
_CLUSTER_WIDE = (NODES, NMCS, PREFLIGHTS, DEVICE_CLASSES, RESOURCE_SLICES)


def write_bundle(target: Target, path: str | None, all_logs: bool) -> None:
    now = datetime.now(UTC)
    path = path or f"kmm-support-{now:%Y%m%d-%H%M%S}.tar.gz"
    with installed(MODULES):
        next(target.client.pages(MODULES, target.namespace, {"limit": 1}))
    collector = _Collector(target)
    objects = collector.objects()
    redactor = Redactor(chain.from_iterable(objects.values()), all_output=all_logs)
    about = {"kmm": __version__, "created": now, "server": target.client.get_json("/version")}
    documents = {"about": about, "status": redactor.object(collector.status())}
    files = {f"{name}.json": _as_json(each) for name, each in documents.items()}
    files |= {f"{k}.json": _as_json(list(map(redactor.object, v))) for k, v in objects.items()}
    for pod, logs in collector.logs([*objects["manager-pods"], *objects["pods"]], all_logs):
        redact = redactor.manager_log if _is_manager(pod) else redactor.text
        files |= {name: redact(text) for name, text in logs.items()}
    files["omitted.txt"] = redactor.text("".join(f"{line}\n" for line in collector.omitted))
    try:
        _archive(path, files, now)
    except OSError as error:
        raise click.ClickException(plain(f"{path}: {error.strerror}")) from None
    if collector.omitted:
        warn(f"{len(collector.omitted)} things are left out; omitted.txt says which, and why")
    show(f"Wrote {path}. It names your nodes, images and Pods, so read it before you send it.")


class _Collector:
    def __init__(self, target: Target) -> None:
        self.omitted: list[str] = []
        self._target = target
        self._client = target.client

    def objects(self) -> dict[str, list[Json]]:
        """Return the objects of each kind, whole, as the server has them."""
        found = {each.plural: self._list(each) for each in (*_CLUSTER_WIDE, MODULES, MICS)}
        for each in (PODS, DAEMON_SETS, REVISIONS):
            found[each.plural] = self._list(each, labelSelector=labels.MODULE_NAME)
        found[RESOURCE_CLAIMS.plural] = self._list(RESOURCE_CLAIMS)
        controllers = self._list(PODS, labelSelector="control-plane=controller")
        found["manager-pods"] = list(filter(_is_manager, controllers))
        configs = {key for pod in found["manager-pods"] for key in _config_maps(pod)}
        found["manager-config"] = [e for key in configs for e in self._get(CONFIG_MAPS, key)]
        found["leases"] = []
        with unless_forbidden():
            keys = [lease.metadata.key for lease in manager_leases(self._client)]
            found["leases"] = [each for key in keys for each in self._get(LEASES, key)]
        found["events"] = list(self._events(found))
        return found

    def status(self) -> Json:
        """Return what `kmm status -A -o json` prints."""
        try:
            cluster = ClusterState(self._target)
        except ApiError as error:
            self.omitted.append(f"status: {error}")
            return {}
        reports = [*map(Reporter(cluster).module, cluster.caches.modules.all())]
        return {"modules": msgspec.json.decode(msgspec.json.encode(reports))}

    def logs(self, pods: list[Json], all_logs: bool) -> list[tuple[Json, dict[str, str]]]:
        """The managers come first, and then the Pods that have restarted or are not running."""
        wanted = [pod for pod in pods if all_logs or _is_manager(pod) or is_worker(pod)]
        if others := len(pods) - len(wanted):
            self.omitted.append(f"logs of {others} Pods that run others' code, without --all-logs")
        wanted.sort(key=lambda pod: (not _is_manager(pod), not _is_in_trouble(pod)))
        if surplus := wanted[MAX_PODS_WITH_LOGS:]:
            self.omitted.append(f"logs of {len(surplus)} Pods beyond {MAX_PODS_WITH_LOGS}")
        chosen = wanted[:MAX_PODS_WITH_LOGS]
        with ThreadPoolExecutor(8) as pool:
            return list(zip(chosen, pool.map(self._logs_of, chosen), strict=True))

    def _logs_of(self, pod: Json) -> dict[str, str]:
        key, logs = _key(pod), {}
        for container in _container_statuses(pod):
            for previous in ("false", "true") if container.get("restartCount") else ("false",):
                name = f"logs/{key}/{container['name']}{'.previous' * (previous == 'true')}.log"
                query = {"container": container["name"], "previous": previous, "timestamps": "true"}
                query |= {"tailLines": MAX_LOG_LINES, "limitBytes": MAX_LOG_BYTES}
                try:
                    path = self._client.path(PODS, *key) + "/log"
                    data = self._client.transport.request("GET", path, query=query, retries=0).data
                    logs[name] = data.decode(errors="replace")
                except ApiError as error:
                    self.omitted.append(f"{name}: {error}")
        return logs

    def _events(self, found: dict[str, list[Json]]) -> Iterator[Json]:
        ours = {each["metadata"]["uid"] for objects in found.values() for each in objects}
        for event in self._list(_EVENTS):
            about = event["involvedObject"]
            # The events of a worker outlive its Pod.
            is_worker = about.get("kind") == PODS.kind and about.get("name", "").startswith("kmm-")
            if about.get("uid") in ours or about.get("kind") in ("Module", "Node") or is_worker:
                yield event

    def _list(self, resource: Resource[Any], **query: str) -> list[Json]:
        """List in every namespace or, if that is refused, in the user's own."""
        for namespace in ("",) if resource in _CLUSTER_WIDE else ("", self._target.namespace):
            try:
                pages = self._client.pages(resource, namespace, query)
                return [msgspec.json.decode(raw) for page in pages for raw in page.items or ()]
            except ApiError as error:
                self.omitted.append(f"{resource.plural}: {error}")
        return []

    def _get(self, resource: Resource[Any], key: Key) -> list[Json]:
        try:
            return [self._client.get_json(self._client.path(resource, *key))]
        except ApiError as error:
            self.omitted.append(f"{resource.kind} {key}: {error}")
            return []


def _key(obj: Json) -> Key:
    return Key(obj["metadata"].get("namespace", ""), obj["metadata"]["name"])


def _is_manager(pod: Json) -> bool:
    """Other operators' Pods have the same labels."""
    variables = (each["name"] for c in pod["spec"]["containers"] for each in c.get("env", ()))
    return "RELATED_IMAGE_SIGN" in variables


def _config_maps(manager: Json) -> list[Key]:
    arguments = (each for c in manager["spec"]["containers"] for each in c.get("args", ()))
    names = (each.removeprefix("--config=") for each in arguments if each.startswith("--config="))
    return [Key(manager["metadata"]["namespace"], name) for name in names]


def _container_statuses(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def _is_in_trouble(pod: Json) -> bool:
    restarted = any(each.get("restartCount") for each in _container_statuses(pod))
    return restarted or pod.get("status", {}).get("phase") not in ("Running", "Succeeded")


def _as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def _archive(path: str, files: dict[str, str], now: datetime) -> None:
    """Only the user may read the archive, and it replaces no file."""
    with (
        open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
        tarfile.open(fileobj=file, mode="w:gz") as archive,
    ):
        for name, text in files.items():
            content, member = text.encode(), tarfile.TarInfo(f"kmm-support/{name}")
            member.size, member.mtime = len(content), int(now.timestamp())
            archive.addfile(member, io.BytesIO(content))
