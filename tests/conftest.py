import pytest

from kmm.sandbox.controlplane import ControlPlane


@pytest.fixture(scope="session")
def api_server():
    """etcd and an API server alone: no CRDs, controllers or nodes."""
    with ControlPlane() as plane:
        yield plane
