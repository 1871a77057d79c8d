"""The model's objects, and the few rules by which the API server changes them.

It stands where the transport does, so that all above it is the manager's own code. It remembers
every change, which lets the caches lag, and it can lose a reply or end the manager after any write.
"""

import itertools
from types import SimpleNamespace

import msgspec

from informers.selector import matcher
from informers.transport import ApiError

TEMPLATE_GENERATION = "deprecated.daemonset.template.generation"


class Crash(BaseException):
    """The manager ends here."""


def plain(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def merged(old, patch):
    if not isinstance(patch, dict):
        return patch
    base = old if isinstance(old, dict) else {}
    changed = {name: merged(base.get(name), value) for name, value in patch.items()}
    return {name: value for name, value in (base | changed).items() if value is not None}


def _replaced(obj, path, value):
    return obj | {path[0]: _replaced(obj.get(path[0], {}), path[1:], value)} if path else value


def _with_other_conditions(obj, patch):
    """A strategic merge patch merges conditions by their type."""
    by_type = {each["type"]: each for each in obj["status"]["conditions"]}
    for each in patch["status"]["conditions"]:
        by_type[each["type"]] = by_type.get(each["type"], {}) | each
    return patch | {"status": {"conditions": list(by_type.values())}}


class Storage:
    def __init__(self, clock):
        self.objects = {}
        """By plural, then by name. Objects are never changed in place."""
        self.changes = {}
        """By plural: each (object, whether it was deleted)."""
        self.version = 0
        self.before_write = lambda plural, old, new: None
        """Sees each write of the manager's."""
        self.refuses_eviction = lambda pod: False
        self.mishap = None
        """(n, error): the manager's n-th write from now succeeds, and then raises the error."""
        self.failing_read = 0
        """Unless 0, the manager's n-th read from now fails."""
        self._clock = clock
        self._uids = itertools.count(1)
        self._by_manager = False

    def __getitem__(self, plural):
        return self.objects.setdefault(plural, {})

    def create(self, plural, body):
        meta = body["metadata"]
        if meta["name"] in self[plural]:
            raise ApiError(409, "it exists")
        born = {
            "uid": f"u{next(self._uids)}",
            "creationTimestamp": self.timestamp(),
            "generation": 1,
        }
        if plural == "daemonsets":
            born["annotations"] = {TEMPLATE_GENERATION: "1"}
        return self._store(plural, merged(merged({"kind": plural}, body), {"metadata": born}))

    def patch(self, plural, name, patch):
        return self._update(plural, name, merged(self[plural][name], patch))

    def delete(self, plural, name, force=False):
        old = self[plural][name]
        running = old.get("status", {}).get("phase") not in ("Succeeded", "Failed")
        graceful = plural == "pods" and running and old["spec"].get("nodeName") and not force
        grace = min(30 * bool(graceful), old["metadata"].get("deletionGracePeriodSeconds", 30))
        marks = {"deletionGracePeriodSeconds": grace}
        if "deletionTimestamp" not in old["metadata"]:
            generation = old["metadata"]["generation"] + 1
            marks |= {"deletionTimestamp": self.timestamp(), "generation": generation}
        return self.patch(plural, name, {"metadata": marks})

    def request(self, method, path, *, query=None, body=None, content_type="", **_):
        if path == "/apis/resource.k8s.io":
            return SimpleNamespace(data=b'{"versions": [{"version": "v1"}]}')
        parts = path.split("/")[3 if path.startswith("/api/") else 4 :]
        plural, name, part = (*parts[2 * (parts[0] == "namespaces" and len(parts) > 2) :], "", "")[
            :3
        ]
        if name and name not in self[plural]:
            raise ApiError(404, "not found")
        if method == "GET":
            self._count_read()
            answer = self[plural][name] if name else self._list(plural, query)
        else:
            if "strategic" in content_type:
                body = _with_other_conditions(self[plural][name], body)
            answer = self._write(method, plural, name, part, query, plain(body))
        return SimpleNamespace(data=msgspec.json.encode(answer))

    def _count_read(self):
        left, self.failing_read = self.failing_read, max(self.failing_read - 1, 0)
        if left == 1:
            raise ApiError(500, "etcdserver: request timed out")

    def _list(self, plural, query):
        selects = matcher(query.get("labelSelector", ""))
        field, _, value = query.get("fieldSelector", "").partition("=")
        found = [o for o in self[plural].values() if selects(o["metadata"].get("labels", {}))]
        if field in ("spec.nodeName", "metadata.name"):
            section, key = field.split(".")
            found = [each for each in found if each[section].get(key) == value]
        return {"metadata": {"resourceVersion": str(self.version)}, "items": found}

    def _write(self, method, plural, name, part, query, body):
        if part == "eviction" and self.refuses_eviction(self[plural][name]):
            raise ApiError(429, "it would violate a disruption budget")
        if query and query.get("dryRun"):
            return {}
        self._by_manager = True
        try:
            answer = self._apply(method, plural, name, part, body)
        finally:
            self._by_manager = False
        if self.mishap:
            left, error = self.mishap
            self.mishap = (left - 1, error) if left > 1 else None
            if left == 1:
                raise error
        return answer

    def _apply(self, method, plural, name, part, body):
        if not name:
            return self.create(plural, body)
        old = self[plural][name]
        if isinstance(body, list):
            new = old
            for operation in body:
                new = _replaced(new, operation["path"].split("/")[1:], operation["value"])
            guard = new["metadata"]
        elif method == "PATCH":
            new, guard = merged(old, body), body["metadata"]
        else:
            new, guard = None, body.get("deleteOptions", body)["preconditions"]
        if any(
            guard.get(key, old["metadata"][key]) != old["metadata"][key]
            for key in ("uid", "resourceVersion")
        ):
            raise ApiError(409, "it has changed")
        if new is None:
            return self.delete(plural, name, force=body.get("gracePeriodSeconds") == 0)
        return self._update(plural, name, new)

    def _update(self, plural, name, new):
        old = self[plural][name]
        if new == old:
            return old
        if plural == "daemonsets":
            is_edited = new["spec"]["template"] != old["spec"]["template"]
            number = int(old["metadata"]["annotations"][TEMPLATE_GENERATION]) + is_edited
            new = merged(new, {"metadata": {"annotations": {TEMPLATE_GENERATION: str(number)}}})
        if new.get("spec") != old.get("spec"):
            new = merged(new, {"metadata": {"generation": old["metadata"]["generation"] + 1}})
        return self._store(plural, new)

    def _store(self, plural, obj):
        meta = obj["metadata"]
        waits = meta.get("finalizers") or meta.get("deletionGracePeriodSeconds")
        gone = "deletionTimestamp" in meta and not waits
        if self._by_manager:
            self.before_write(plural, self[plural].get(meta["name"]), None if gone else obj)
        self.version += 1
        obj = obj | {"metadata": meta | {"resourceVersion": str(self.version)}}
        self[plural][meta["name"]] = obj
        if gone:
            del self[plural][meta["name"]]
        self.changes.setdefault(plural, []).append((obj, gone))
        return obj

    def timestamp(self):
        return f"{self._clock():%Y-%m-%dT%H:%M:%SZ}"
