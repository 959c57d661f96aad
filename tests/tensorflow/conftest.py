"""Tests of paramd.tensorflow. They share one process, since importing TensorFlow takes longer than most of them."""

import contextlib
import zlib

import pytest
from keras_sides import KERASES, Side, compare

import paramd
from harness.tasks import Daemon


@pytest.fixture(scope="session")
def start_daemon():
    return lambda *flags, address="127.0.0.1:0": Daemon("--listen", address, *flags)


@pytest.fixture(scope="session")
def daemons(start_daemon):
    """The addresses of two daemons."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(start_daemon("--threads", "3")).address for _ in range(2)]


@pytest.fixture
def table_name(request):
    """A name picks a table's first rows, so it depends on no other test."""
    return f"table{zlib.crc32(request.node.nodeid.encode())}"


@pytest.fixture
def new_table(daemons, table_name):
    """Makes tables, which are deleted after the test."""
    tables = []

    def make(dim, shards=2, **options):
        tables.append(paramd.EmbeddingTable(daemons[:shards], f"{table_name}_{len(tables)}", dim, **options))
        return tables[-1]

    yield make
    for table in tables:
        paramd.delete_table(table.clients, table.name)


@pytest.fixture(params=KERASES)
def keras(request):
    return KERASES[request.param]


@pytest.fixture
def agree(keras, new_table):
    return lambda script, **options: compare(keras, new_table, script, **options)


@pytest.fixture
def side(keras, new_table):
    return Side(keras, new_table)
