"""What makes any test on the sandbox fail at its end."""

import pytest

from informers.transport import ApiError, Transport, credentials
from tests.harness.cluster import open_cluster
from tests.harness.waiting import eventually


def test_a_refusal_a_list_of_secrets_and_a_logged_exception_each_fail_a_test(sandbox):
    def misbehave():
        with open_cluster(*sandbox) as cluster:
            as_manager = Transport(credentials(str(cluster.manager.kubeconfig)))
            with pytest.raises(ApiError):
                as_manager.request("GET", "/api/v1/secrets")
            eventually(cluster.requests)
            cluster.manager.log.write_text('{"exception": "Traceback (most recent call last)"}\n')

    with pytest.raises(AssertionError, match=r"(?s)was refused.*Secrets in bulk.*an exception"):
        misbehave()
