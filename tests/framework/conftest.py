import uuid
from contextlib import ExitStack

import freezegun
import pytest

from informers.client import Client
from informers.reflector import Reflector
from informers.store import Store
from informers.transport import Transport, credentials
from kmm.api.core import NAMESPACES
from tests.framework.support import NOTES, running

# Searching this package for clocks would import its hundreds of lazy models, and fail.
freezegun.configure(extend_ignore_list=["kubernetes"])


@pytest.fixture(scope="session")
def admin(api_server):
    """A client that the proxy's faults do not touch."""
    return Client(Transport(credentials(str(api_server.kubeconfig))))


@pytest.fixture(scope="session")
def token(api_server):
    api_server.kubectl("create", "serviceaccount", "framework")
    role = ("--clusterrole=cluster-admin", "--serviceaccount=default:framework")
    api_server.kubectl("create", "clusterrolebinding", "framework", *role)
    return api_server.token("default", "framework")


@pytest.fixture
def namespace(admin):
    return admin.create(NAMESPACES, {"metadata": {"name": f"n{uuid.uuid4().hex}"}}).metadata.name


@pytest.fixture
def account(api_server, proxy, token):
    """Credentials for the way through the proxy."""
    settings = credentials(str(api_server.kubeconfig))
    settings.host, settings.api_key = proxy.url, {"BearerToken": f"Bearer {token}"}
    return settings


@pytest.fixture
def client(account):
    return Client(Transport(account))


@pytest.fixture
def note(admin, namespace):
    """Creates a note, by default behind the back of the client under test."""

    def create(name, text="", by=admin, **metadata):
        metadata |= {"name": name, "namespace": namespace}
        return by.create(NOTES, {"metadata": metadata, "data": {"text": text}})

    return create


@pytest.fixture
def watch(client, namespace):
    """Starts a reflector, whose store hears of the client's writes."""
    with ExitStack() as stack:

        def start(resource=NOTES, labels="", namespace=namespace, **options):
            store = Store(resource, labels)
            client.stores.setdefault(resource.kind, []).append(store)
            reflector = Reflector(client, store, namespace=namespace, **options)
            stack.enter_context(running(reflector.stop, reflector.run))
            assert store.synced.wait(60)
            return reflector

        yield start
