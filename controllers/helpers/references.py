"""Reads an object that a Module names. Such objects are never listed or watched."""

from informers.client import Client
from informers.resource import Key
from kmm.rules.module.references import Referent, fault_of


def read_fault(client: Client, namespace: str, referent: Referent) -> str:
    """Return what is wrong with it, or nothing."""
    key = Key(namespace, referent.name)
    found = client.get(referent.resource, key) if referent.has_valid_name else None
    return fault_of(referent, found)
