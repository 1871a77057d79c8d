"""Applies the hub's requests to plain dicts, and refuses what the API server would."""

import itertools
import json

import msgspec

from informers.writes import Create, Delete, ReplaceFields

_counter = itertools.count(1)


def plain(value):
    return json.loads(msgspec.json.encode(value))


def decode(resource, obj):
    return resource.decode(json.dumps(obj).encode())


def merge(obj, patch):
    """Apply a JSON merge patch."""
    for key, value in patch.items():
        if value is None:
            obj.pop(key, None)
        elif isinstance(value, dict):
            merge(obj.setdefault(key, {}), value)
        else:
            obj[key] = value


def as_go_encodes(data):
    text = json.dumps(data, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return text.translate({ord(each): f"\\u{ord(each):04x}" for each in "<>&\u2028\u2029"})


def create(objects, name, body):
    assert name not in objects, f"409: {name} already exists"
    obj = objects[name] = plain(body)
    version = str(next(_counter))
    obj["metadata"] |= {"uid": f"uid-{version}", "resourceVersion": version, "generation": 1}
    if "data" in body:
        obj["dataAsSent"] = msgspec.json.encode(body["data"]).decode()


def patch(objects, name, changes):
    obj, before = objects[name], plain(objects[name])
    merge(obj, changes)
    if "data" in obj:
        # The server encodes a ControllerRevision's data anew, and compares the bytes.
        assert as_go_encodes(obj["data"]) == obj["dataAsSent"], "422: data: field is immutable"
    _changed(objects, name, before)


def delete(objects, name):
    before = plain(objects[name])
    objects[name]["metadata"].setdefault("deletionTimestamp", "2030-01-01T00:00:00Z")
    _changed(objects, name, before)


def apply(objects, name, request, written):
    """`written` is what the plan has written so far. The writer knows those objects' versions."""
    key = (request.resource.kind, request.key)
    if isinstance(request, Create):
        create(objects, name, request.body)
    elif name in objects:
        seen, stored = request.obj.metadata, objects[name]["metadata"]
        assert seen.uid == stored["uid"], f"409: {name} was made anew"
        if getattr(request, "if_unchanged", True) and key not in written:
            assert seen.resource_version == stored["resourceVersion"], f"409: {name} has changed"
        if isinstance(request, Delete):
            delete(objects, name)
        elif isinstance(request, ReplaceFields):
            before = plain(objects[name])
            objects[name]["spec"] = plain(request.body["/spec"])
            _changed(objects, name, before)
        else:
            patch(objects, name, plain(request.body))
    else:
        assert isinstance(request, Delete), f"404: {name}"
    written.add(key)


def _changed(objects, name, before):
    obj = objects[name]
    metadata = obj["metadata"]
    if "deletionTimestamp" in metadata:
        added = {*metadata.get("finalizers", ())} - {*before["metadata"].get("finalizers", ())}
        assert not added, "422: no finalizer can be added to an object that is being deleted"
        if not metadata.get("finalizers"):
            del objects[name]
    if obj != before:
        metadata["resourceVersion"] = str(next(_counter))
        metadata["generation"] += obj.get("spec") != before.get("spec")
