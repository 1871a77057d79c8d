"""A manager of ConfigMaps, each of which names a way for its reconcile to go wrong."""

import os
import signal
import sys
import time
from dataclasses import replace

import structlog

from controllers.runtime.controller import Controller, Watch, itself
from controllers.runtime.election import Elector
from controllers.runtime.events import Recorder
from controllers.runtime.manager import Manager
from informers.cache import Cache
from informers.client import Client
from informers.resource import Key
from informers.transport import Transport, credentials
from kmm.manager import logs
from tests.framework.support import NOTES

log = structlog.get_logger()


class Toy:
    def __init__(self, client, notes):
        self._client, self._notes = client, notes

    def watches(self):
        return [Watch(self._notes, self._keys)]

    def _keys(self, old, new):
        if new and new.metadata.name == "break-the-handler":
            raise KeyError("a bug")
        return itself(old, new)

    def reconcile(self, key):
        note = self._notes.get(key)
        log.info("reconciling", text=note.data.get("text"))
        if key.name == "freeze":
            # Aimed at this thread: sent to the process, it could land after the write has begun.
            signal.raise_signal(signal.SIGSTOP)
            self._client.patch(NOTES, note, {"data": {"text": "written after waking"}})
        while key.name == "block" and not os.path.exists(note.data["text"]):
            time.sleep(0.05)


def main(namespace, plural="configmaps", sync_seconds=120):
    logs.configure()
    client = Client(Transport(credentials()))
    cache = Cache(client)
    notes = cache.watch(replace(NOTES, plural=plural), labels=namespace)
    controllers = [Controller("toy", Toy(client, notes))]
    elector = Elector(Client(Transport(credentials())), Key(namespace, "toy"))
    return Manager(
        client.transport, cache, Recorder(client), controllers, elector, float(sync_seconds)
    ).run()


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
