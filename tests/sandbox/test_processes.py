import socket
from contextlib import closing

import pytest

from kmm.sandbox.processes import Workspace


def test_a_reserved_port_stays_taken_while_its_server_comes_and_goes():
    with closing(Workspace()) as workspace:
        address = "127.0.0.1", workspace.reserve_port()
        for _ in range(2):
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.bind(address)
            with socket.create_server(address), socket.create_connection(address) as client:
                assert client.getpeername() == address
