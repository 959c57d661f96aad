"""The ops on tables give what paramd.EmbeddingTable gives."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import paramd
import paramd.tensorflow as ptf
from harness.etcd import etcd_program
from harness.tasks import ROOT, free_addresses, wait_for
from paramd.tensorflow._ops import library, run_op


def in_session(function):
    def run(*arguments):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            return session.run(function(*map(tf.constant, arguments)))

    return run


def traced_push(*arguments):
    def push():
        ptf.push(*arguments)

    return tf.function(push, autograph=False).get_concrete_function()


MODES = {"eager": lambda function: function, "function": tf.function, "session": in_session}


def test_importing_paramd_does_not_import_tensorflow():
    program = "import sys, paramd; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-B", "-c", program], cwd=ROOT / "client/python", check=True)


@pytest.mark.parametrize("mode", MODES)
def test_lookups_and_pushes_equal_those_of_the_package(mode, new_table):
    options = [{"dim": 3, "optimizer": paramd.Adagrad(0.1)}, {"dim": 8, "shards": 1, "optimizer": paramd.Adam(0.01)}]
    ours, theirs = ([new_table(seed=1, **each) for each in options] for _ in range(2))
    random = np.random.default_rng(0)
    keys = [random.integers(-9, 9, (4, 5)), np.array([2**63 - 1, -(2**63), 0]), np.array(7)]
    gradients = [random.normal(size=(*k.shape, dim)).astype(np.float32) for k, dim in zip(keys, (3, 8, 3))]
    listed = [*ours, ours[0]]
    group = paramd.TableGroup([*theirs, theirs[0]])

    for _ in range(2):
        rows = MODES[mode](lambda *keys: ptf.lookup(listed, keys, True))(*keys)
        for actual, expected in zip(rows, group.pull(keys)):
            np.testing.assert_array_equal(actual, expected, strict=True)

        def push(*keys):
            with tf.control_dependencies([ptf.push(listed, keys, gradients, [0.5, 0.25, 0.5]) or tf.constant(0)]):
                return tf.constant(0)

        MODES[mode](push)(*keys)
        group.push(keys, gradients, learning_rates=[0.5, 0.25, 0.5])
    for actual, expected in zip(ours, theirs):
        np.testing.assert_equal(tuple(actual.export()), tuple(expected.export()))


def test_eager_calls_tell_tables_apart(new_table):
    """Their descriptions differ only in the middle, which TensorFlow's own key for a kernel leaves out."""
    tables = [new_table(1, initializer=paramd.Normal(mean, 0)) for mean in range(3)]
    for mean, table in enumerate(tables):
        ptf.push([table], [[1]], [[[1.0]]], [1.0])
        assert ptf.lookup([table], [[1]], False)[0].numpy().item() == mean - 1


def test_shapes_are_static_and_training_is_an_input(new_table):
    table = new_table(4)

    @tf.function(input_signature=[tf.TensorSpec([None, 2], tf.string), tf.TensorSpec([], tf.bool)])
    def rows_of(words, training):
        return ptf.lookup([table], [ptf.string_keys(words)], training)[0]

    assert rows_of.get_concrete_function().output_shapes.as_list() == [None, 2, 4]
    assert rows_of(tf.zeros([0, 2], tf.string), True).shape == (0, 2, 4)
    rows_of([["a", "b"]], False)
    assert table.stats().rows == 0
    rows_of([["a", "b"]], True)
    assert table.stats().rows == 2


def test_a_function_runs_its_ops_in_order_though_nothing_uses_them(new_table):
    table = new_table(1, initializer=paramd.Normal(0, 0))

    @tf.function
    def train():
        for _ in tf.range(5):
            ptf.push([table], [[1]], [[[1.0]]], [1.0])
        return ptf.lookup([table], [[1]], False)[0]

    assert [train().numpy().item() for _ in range(2)] == [-5, -10]


def test_string_keys():
    words = [bytes(range(length)) for length in (0, 1, 21, 22, 23, 24, 255)] + ["é".encode()]
    np.testing.assert_array_equal(ptf.string_keys(words), paramd.string_keys(words))


def test_a_table_keeps_its_settings(new_table, daemons):
    table = new_table(4)
    exact = ptf.lookup([table], [[1]], True)[0]
    table.wire_dtype = "bfloat16"
    np.testing.assert_array_equal(ptf.lookup([table], [[1]], True)[0], tf.cast(tf.cast(exact, tf.bfloat16), tf.float32))

    reader = paramd.EmbeddingTable.open([paramd.Client(a, path="grpc") for a in daemons], table.name, read_only=True)
    np.testing.assert_array_equal(ptf.lookup([reader], [[1, 2]], True)[0][:1], exact)
    assert table.stats().rows == 1
    with pytest.raises(tf.errors.FailedPreconditionError, match="read-only"):
        ptf.push([reader], [[1]], [exact], [1.0])


def test_bad_input_changes_nothing(new_table):
    table, other = new_table(2), new_table(2, wire_dtype="float16")
    good = np.ones((1, 2), np.float32)
    for gradients, rates, message in [
        (np.ones((2, 2), np.float32), [1.0, 1.0], "1 keys of the table .* width 2"),
        (np.ones((2, 1), np.float32), [1.0, 1.0], "rows of 1"),
        (np.float32(1), [1.0, 1.0], "width 2"),
        (good * np.nan, [1.0, 1.0], "finite"),
        (good * 1e9, [1.0, 1.0], "float16"),  # Keras would take OutOfRange for the end of the data.
        (good, [1.0], "one for each table"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            ptf.push([table, other], [[1], [1]], [good, gradients], rates)
    with pytest.raises(tf.errors.InvalidArgumentError, match="scalar"):
        ptf.lookup([table], [[1]], [True])
    with pytest.raises(ValueError, match="each of the 1 tables"):
        ptf.lookup([table], [[1], [2]], True)
    assert (table.stats().rows, table.stats().step, other.stats().step) == (0, 0, 0)


@pytest.mark.parametrize(
    "descriptions, error, message",
    [
        ([], tf.errors.InvalidArgumentError, "0 tables for 1"),
        ([b""], tf.errors.InvalidArgumentError, "describes no table"),
        ([b"table=t"], tf.errors.InvalidArgumentError, "describes no table"),
        ([b"table=t\0"], tf.errors.InvalidArgumentError, "no daemon"),
        ([b"table=t\0daemon\0"], tf.errors.InvalidArgumentError, "describes no daemon"),
        ([b"table=t\0daemon=no port\0"], tf.errors.InvalidArgumentError, "no port"),
        ([b"table=t\0format=2\0"], tf.errors.UnimplementedError, "newer paramd"),
    ],
)
def test_bad_descriptions(descriptions, error, message):
    with pytest.raises(error, match=message):
        library.paramd_lookup([[1]], True, tables=descriptions)


def test_the_first_format_of_descriptions(new_table, daemons):
    """SavedModels store it."""
    table = new_table(2, shards=1)
    description = (
        f"table={table.name}\0id={table.id}\0read_only=0\0wire_dtype=float32\0timeout_ms=0\0format=1\0"
        f"daemon={daemons[0]}\0path=0\0connect_timeout_ms=10000\0tls=0\0format=1\0"
    )
    np.testing.assert_array_equal(run_op(library.paramd_lookup, [[1]], True, tables=(description,))[0], table.pull([1]))


def test_a_table_that_was_made_again_is_another(new_table, daemons):
    table = new_table(2)
    table.delete()
    paramd.EmbeddingTable(daemons, table.name, 5)
    with pytest.raises(tf.errors.OpError, match=table.name):
        ptf.lookup([table], [[1]], True)


def test_many_threads(new_table):
    table = new_table(1, initializer=paramd.Normal(0, 0))
    push = traced_push([table], [[1, 2]], [[[1.0], [2.0]]], [1.0])
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: push(), range(200)))
    assert table.pull([1, 2]).tolist() == [[-200], [-400]]


def test_a_team_applies_the_mean(new_table, table_name):
    table = new_table(1, initializer=paramd.Normal(0, 0))

    def work(rank):
        team = paramd.Team(table_name, rank, 2, timeout=60)
        for step in range(3):  # A new function each time must not make the team begin anew.
            arguments = [table], [[7]], [[[1.0 + 2 * rank]]], [1.0], team
            traced_push(*arguments)() if (step + rank) % 2 else ptf.push(*arguments)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))
    assert (table.pull([7]).item(), table.stats().step) == (-6, 3)


def test_an_outage_is_an_error_and_the_op_goes_on_after_it(start_daemon, tmp_path):
    (address,) = free_addresses(1)
    with start_daemon("--state-dir", tmp_path, address=address):
        table = paramd.EmbeddingTable(address, "items", 2)
        rows = table.pull([1])
    table._timeout = 0.2
    lookup = tf.function(lambda: ptf.lookup([table], [[1]], False)[0])

    def succeeds():
        try:
            return (lookup().numpy() == rows).all()
        except (tf.errors.DeadlineExceededError, tf.errors.InternalError) as error:
            assert address in error.message
            return False

    assert not succeeds()
    with start_daemon("--state-dir", tmp_path, address=address):
        wait_for(succeeds, "the lookup to work again")


def test_kernels_share_a_connection_and_close_it(start_daemon):
    with start_daemon() as daemon:
        tables = [paramd.EmbeddingTable(daemon.address, name, 2) for name in "ab"]

        def sockets():
            folder = f"/proc/{daemon.process.pid}/fd"
            return sum("socket:" in os.path.realpath(f"{folder}/{name}") for name in os.listdir(folder))

        before = sockets()
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            session.run(ptf.lookup(tables[:1], [[1]], True))
            with_one = sockets()
            session.run(ptf.lookup(tables[1:], [[1]], True))
            assert sockets() == with_one > before
        del session
        gc.collect()
        wait_for(lambda: sockets() == before, "the kernels' connection to close")


def test_pushes_count_once_through_the_death_of_a_member(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(etcd_program())}:{os.environ['PATH']}")
    with paramd.start(members=3) as cluster:
        table = paramd.EmbeddingTable(cluster.addresses[:1], "items", 1, initializer=paramd.Normal(0, 0))
        keys = np.arange(100)
        push = traced_push([table], [keys], [tf.ones([100, 1])], [1.0])
        cluster.members[0].kill()  # the only one that the program named, and before the kernel has connected
        for _ in range(3):
            push()
        assert (table.pull(keys) == -3).all()
