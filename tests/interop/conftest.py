import contextlib

import pytest

from harness.tasks import Daemon, Stock
from harness.worker import Worker

# On some processors stock swaps in oneDNN's kernels, whose error codes, spare outputs and node labels are their own.
OWN_KERNELS = {"TF_ENABLE_ONEDNN_OPTS": "0"}


@pytest.fixture(scope="session")
def connect_to_stock():
    with contextlib.ExitStack() as stack:
        clients = []

        def connect():
            if not clients or not clients[-1].is_answered():
                clients.append(Worker(stack.enter_context(Stock.alone(OWN_KERNELS)).address))
            return clients[-1]

        yield connect


@pytest.fixture
def stock(connect_to_stock):
    """A client of a stock TensorFlow task that the tests share. If bad input has crashed it, another starts."""
    return connect_to_stock()


@pytest.fixture(scope="module")
def daemon():
    """A paramd with two devices, for one test file."""
    with Daemon.alone("--devices", "2", "--threads", "4") as task:
        yield task


@pytest.fixture(scope="module")
def worker(daemon):
    return Worker(daemon.address)
