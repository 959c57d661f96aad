"""What the other suites rely on when several of them run side by side."""

import socket

import pytest

from harness.differential import Case, Op
from harness.tasks import Daemon, Stock, free_addresses


def test_a_free_address_is_given_to_nobody_else_and_can_be_listened_on():
    addresses = free_addresses(50)
    ports = {int(address.split(":")[1]) for address in addresses}
    for _ in range(3000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in ports
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", min(ports)))
    with Daemon("--listen", addresses[0]) as daemon:
        assert daemon.address == addresses[0]


def test_another_listener_is_not_taken_for_stock(daemon):
    with pytest.raises(AssertionError, match="Could not start gRPC server"):
        Stock({"ps": [daemon.address]})


def test_the_oracle_answers_after_a_crash_and_says_so(oracle):
    oracle.connect()
    oracle.task.kill()
    with pytest.warns(UserWarning, match="stock died by Square"):
        assert oracle.outcome(Op("Square"), Case(3.0)) == {"output0": 9}
