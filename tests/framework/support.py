"""What the framework's tests watch and write: ConfigMaps, which need no CRD."""

import threading
from contextlib import contextmanager

from informers.resource import Meta, Resource, Value


class Note(Value, frozen=True):
    metadata: Meta
    data: dict[str, str] = {}


NOTES = Resource("", ("v1",), "ConfigMap", "configmaps", Note)


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def step(self, seconds):
        self.now += seconds


def changes(store):
    """Return a list that grows by (name, old text, new text) with each change of the store."""
    heard = []

    def hear(old, new):
        texts = (note and note.data.get("text", "") for note in (old, new))
        heard.append(((old or new).metadata.name, *texts))

    store.subscribe(hear)
    return heard


@contextmanager
def running(stop, *tasks):
    """Run the tasks in threads, and fail if one raises or outlives stop()."""
    failures = []

    def guarded(task):
        try:
            task()
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=guarded, args=(task,), daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()
    assert not failures
