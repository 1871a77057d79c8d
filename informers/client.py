"""Typed reads and writes. A write's result is in the cache by the time the call returns.

An object that does not decode raises UnreadableError, in a list too: it never passes for absent.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from informers.resource import Key, Meta, Resource, T, Unreadable
from informers.store import Store
from informers.transport import ApiError, Transport

PAGE = 200
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_MERGE_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"


class NotServedError(ApiError):
    """The cluster serves none of a resource's versions."""

    def __init__(self, resource: Resource[Any]) -> None:
        versions = ", ".join(resource.versions)
        super().__init__(404, f"the cluster serves none of {resource.group} {versions}")


class UnreadableError(ApiError):
    """The server's answer holds an object that does not decode. A write has taken effect."""

    def __init__(self, resource: Resource[Any], obj: Unreadable[Any]) -> None:
        super().__init__(422, f"cannot read the {resource.kind} {obj.metadata.key}: {obj.error}")


class _ListMeta(msgspec.Struct, rename={"version": "resourceVersion", "token": "continue"}):
    version: str = ""
    token: str = ""


class Page(msgspec.Struct):
    metadata: _ListMeta
    items: list[msgspec.Raw] | None = None


class _Deleted(msgspec.Struct):
    kind: str
    metadata: Meta


def _readable(resource: Resource[T], obj: T | Unreadable[T]) -> T:
    if not isinstance(obj, Unreadable):
        return obj
    if obj.salvaged is None:
        raise UnreadableError(resource, obj)
    return obj.salvaged


class Client:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.stores: dict[str, list[Store[Any]]] = {}
        """By kind: the stores that get the result of each write without waiting for a watch."""
        self._versions: dict[str, list[str]] = {}

    def version(self, resource: Resource[Any], *, rediscover: bool = False) -> str:
        """Return the best of the resource's versions that the cluster serves."""
        if len(resource.versions) == 1:
            return resource.versions[0]
        if rediscover or resource.group not in self._versions:
            try:
                group = self.get_json(f"/apis/{resource.group}")
            except ApiError as error:
                if error.code != 404:
                    raise
                group = {"versions": []}
            self._versions[resource.group] = [each["version"] for each in group["versions"]]
        for version in resource.versions:
            if version in self._versions[resource.group]:
                return version
        raise NotServedError(resource)

    def path(self, resource: Resource[Any], namespace: str = "", name: str = "") -> str:
        parts = ["/apis" if resource.group else "/api"]
        parts.append(resource.api_version(self.version(resource)))
        if namespace:
            parts += ["namespaces", quote(namespace, safe="")]
        parts.append(resource.plural)
        if name:
            parts.append(quote(name, safe=""))
        return "/".join(parts)

    def get_json(self, path: str) -> Any:
        return msgspec.json.decode(self.transport.request("GET", path).data)

    def get(self, resource: Resource[T], key: Key) -> T | None:
        """Read from the server, not the cache."""
        try:
            return _readable(resource, resource.read(self._request("GET", resource, key)))
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    def pages(
        self, resource: Resource[Any], namespace: str, query: Mapping[str, Any]
    ) -> Iterator[Page]:
        query = {"limit": PAGE, **query}
        while True:
            sent = {name: value for name, value in query.items() if value}
            data = self._request("GET", resource, Key(namespace, ""), query=sent)
            page = msgspec.json.decode(data, type=Page)
            yield page
            if not page.metadata.token:
                return
            query = {**query, "continue": page.metadata.token}

    def list(
        self, resource: Resource[T], namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> Iterator[T]:
        """Read from the server, not the cache."""
        selectors = {"labelSelector": labels, "fieldSelector": fields}
        for page in self.pages(resource, namespace, selectors):
            yield from (_readable(resource, resource.read(raw)) for raw in page.items or ())

    def create(self, resource: Resource[T], body: Mapping[str, Any]) -> T:
        collection = Key(body["metadata"].get("namespace", ""), "")
        return self._write_result(resource, self._request("POST", resource, collection, body=body))

    def patch(
        self,
        resource: Resource[T],
        obj: T,
        changes: Mapping[str, Any],
        *,
        status: bool = False,
        if_unchanged: bool = True,
        strategic: bool = False,
    ) -> T:
        """Merge changes into obj. Fails with 409 if it has changed since it was read.

        Without if_unchanged, it fails only if obj was deleted and created again.
        """
        meta = obj.metadata
        guard = {"resourceVersion": meta.resource_version} if if_unchanged else {"uid": meta.uid}
        body = {**changes, "metadata": {**changes.get("metadata", {}), **guard}}
        part = "/status" if status else ""
        kind = STRATEGIC_MERGE_PATCH if strategic else MERGE_PATCH
        data = self._request("PATCH", resource, meta.key, part, body=body, content_type=kind)
        return self._write_result(resource, data)

    def replace_fields(self, resource: Resource[T], obj: T, fields: Mapping[str, Any]) -> T:
        """Set each field, named by a JSON pointer, whole. Fails with 409 if obj has changed."""
        fields = {"/metadata/resourceVersion": obj.metadata.resource_version, **fields}
        body = [{"op": "add", "path": path, "value": value} for path, value in fields.items()]
        key = obj.metadata.key
        data = self._request("PATCH", resource, key, body=body, content_type=JSON_PATCH)
        return self._write_result(resource, data)

    def delete(
        self, resource: Resource[T], obj: T, *, if_unchanged: bool = False, force: bool = False
    ) -> None:
        """Delete obj, but never a newer object of its name. One that is gone is a success."""
        meta = obj.metadata
        options: dict[str, Any] = {"preconditions": {"uid": meta.uid}}
        if if_unchanged:
            options["preconditions"]["resourceVersion"] = meta.resource_version
        if force:
            options["gracePeriodSeconds"] = 0
        try:
            data = self._request("DELETE", resource, meta.key, body=options)
        except NotServedError:
            return  # The object may still exist, so the store must not remember it as deleted.
        except ApiError as error:
            if error.code != 404:
                raise
        else:
            answer = msgspec.json.decode(data, type=_Deleted)
            if answer.kind != "Status" and answer.metadata.deleting:
                self._update_stores(resource, data)
                return
        for store in self.stores.get(resource.kind, ()):
            store.deleted_by_us(meta)

    def evict(self, resource: Resource[T], pod: T, *, dry_run: bool = False) -> None:
        """Delete a Pod if its disruption budgets allow. One that is already gone is a success."""
        meta = pod.metadata
        options = {"preconditions": {"uid": meta.uid}, "dryRun": ["All"] if dry_run else []}
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": meta.key._asdict(),
            "deleteOptions": options,
        }
        path, query = self.path(resource, *meta.key) + "/eviction", {"dryRun": "All"}
        try:
            # Here a 429 means that a disruption budget refuses, so we do not retry it.
            self.transport.request(
                "POST", path, query=query if dry_run else None, body=eviction, retries=0
            )
        except ApiError as error:
            if error.code not in (404, 409):
                raise

    def _request(
        self, method: str, resource: Resource[Any], key: Key, part: str = "", **options: Any
    ) -> bytes:
        """Send it at the served version, so that a 404 is about the object and not its path."""
        version, sent = self.version(resource), options
        if method == "POST":
            header = {"apiVersion": resource.api_version(version), "kind": resource.kind}
            sent = {"body": {**header, **options["body"]}}
        try:
            return self.transport.request(method, self.path(resource, *key) + part, **sent).data
        except ApiError as error:
            if error.code != 404 or self.version(resource, rediscover=True) == version:
                raise
        return self._request(method, resource, key, part, **options)

    def _write_result(self, resource: Resource[T], data: bytes) -> T:
        return _readable(resource, self._update_stores(resource, data))

    def _update_stores(self, resource: Resource[T], data: bytes) -> T | Unreadable[T]:
        obj = resource.read(data)
        meta = obj.metadata
        gone = meta.deleting and not meta.finalizers and not meta.deletion_grace_period_seconds
        for store in self.stores.get(resource.kind, ()):
            if gone:
                store.deleted_by_us(meta)
            else:
                store.written_by_us(
                    obj if store.resource is resource else store.resource.read(data)
                )
        return obj
