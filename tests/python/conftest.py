"""Tests of the Python package, and through it of libparamd and the embedding ops. They run without TensorFlow."""

import contextlib
import os
import zlib

import pytest

import paramd
from harness.etcd import etcd_program
from harness.tasks import Daemon

# Under ASan this process has the runtime preloaded, and Python's own leaks are not looked for. The daemons' are.
DAEMON_ENVIRONMENT = {"LD_PRELOAD": "", "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":detect_leaks=1"}


@pytest.fixture(scope="session")
def start_daemon():
    return lambda *flags, address="127.0.0.1:0": Daemon("--listen", address, *flags, env=DAEMON_ENVIRONMENT)


@pytest.fixture(scope="session")
def clients(start_daemon):
    """Of three daemons; the last is reached over gRPC."""
    with contextlib.ExitStack() as stack:
        daemons = [stack.enter_context(start_daemon("--threads", "3")) for _ in range(3)]
        paths = ["star", "star", "grpc"]
        yield [stack.enter_context(paramd.Client(d.address, path=path)) for d, path in zip(daemons, paths)]


@pytest.fixture
def etcd_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(etcd_program())}:{os.environ['PATH']}")


@pytest.fixture
def client(clients):
    return clients[0]


@pytest.fixture
def daemons(clients):
    """For the PyTorch tests: a client on each path. The other tests run without importing PyTorch."""
    import torch

    torch.set_num_threads(1)
    return clients[1:]


@pytest.fixture
def side(daemons):
    from torch_sides import Remote

    return Remote(daemons)


@pytest.fixture
def new_table(clients, request):
    """Makes tables, which are deleted after the test. A name picks the first rows, so it depends on no other test."""
    tables, prefix = [], f"table{zlib.crc32(request.node.nodeid.encode())}"

    def make(dim, shards=2, **options):
        tables.append(paramd.EmbeddingTable(clients[:shards], f"{prefix}_{len(tables)}", dim, **options))
        return tables[-1]

    yield make
    for table in tables:
        paramd.delete_table(table.clients, table.name)
