"""StarRunGraph as an op of TensorFlow."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import paramd
from harness.tasks import ROOT, free_addresses, wait_for
from paramd.tensorflow import lookup, star_run_graph
from paramd.tensorflow._ops import library

v1 = tf.compat.v1
FETCHES = {"sum": tf.float32, "difference:0": tf.TensorSpec([2], tf.float32)}
FEEDS = {"b:0": [1.0, 2.0], "a": [10.0, 20.0]}


@pytest.fixture(scope="module")
def client(daemons):
    with paramd.Client(daemons[0]) as connected:
        yield connected


def register_arithmetic(client):
    graph = paramd.Graph()
    a, b = graph.placeholder("a", np.float32), graph.placeholder("b", np.float32)
    graph.op("Sub", a, b, name="difference", T=np.float32)
    graph.op("AddV2", a, b, name="sum", T=np.float32)
    return client.register(graph, feeds=["a", "b"], fetches=["difference", "sum"])


def as_lists(fetches):
    return {name: np.asarray(value).tolist() for name, value in fetches.items()}


EXPECTED = {"sum": [11, 22], "difference:0": [9, 18]}


@pytest.mark.parametrize("by_handle", [False, True])
@pytest.mark.parametrize("path", ["star", "grpc"])
def test_feeds_and_fetches_go_by_name(daemons, path, by_handle):
    client = paramd.Client(daemons[0], path=path)
    subgraph = register_arithmetic(client)
    if by_handle:
        subgraph = client.open(subgraph.handle)
    assert as_lists(star_run_graph(subgraph, FEEDS, FETCHES)) == EXPECTED

    function = tf.function(lambda a: star_run_graph(subgraph, FEEDS | {"a": a}, FETCHES))
    concrete = function.get_concrete_function(tf.TensorSpec(None, tf.float32))
    assert as_lists(concrete(tf.constant(FEEDS["a"]))) == EXPECTED
    assert concrete.structured_outputs["difference:0"].shape == [2]
    assert "StarRunGraph" in {op.type for op in concrete.graph.get_operations()}

    with tf.Graph().as_default(), v1.Session() as session:
        a = v1.placeholder(tf.float32)
        assert as_lists(session.run(star_run_graph(subgraph, FEEDS | {"a": a}, FETCHES), {a: FEEDS["a"]})) == EXPECTED


def test_all_types_and_shapes_come_back(client):
    names = (
        "float16 bfloat16 float32 float64 complex64 complex128 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
    )
    numbers = np.arange(6).reshape(2, 3)
    feeds = {name: tf.cast(numbers, name) for name in names.split()}
    for name in ("qint8", "quint8", "qint16", "quint16", "qint32"):
        feeds[name] = tf.bitcast(feeds[name[1:]], name)
    feeds |= {
        "strings": tf.constant([[b"", b"\0\xff"], [b"a" * 22, b"b" * 23], [b"c" * 128, b"d" * 3_000_000]]),
        "string": tf.constant("scalar"),
        "no_strings": tf.zeros([0, 3], tf.string),
        "no_floats": tf.zeros([3, 0]),
        "large": tf.range(1_000_000),
    }
    with tf.Graph().as_default() as graph:
        for name, value in feeds.items():
            tf.identity(v1.placeholder(value.dtype, name=name), f"{name}_again")
    fetches = {f"{name}_again": value.dtype for name, value in feeds.items()}
    subgraph = client.register(graph.as_graph_def().SerializeToString(), feeds=list(feeds), fetches=list(fetches))
    for sent, received in zip(feeds.values(), star_run_graph(subgraph, feeds, fetches).values(), strict=True):
        assert (sent.dtype, sent.shape) == (received.dtype, received.shape)
        assert np.asarray(sent).tolist() == np.asarray(received).tolist()


def test_a_graph_without_feeds_or_fetches_still_runs(client):
    count = paramd.Variable(client, "star_count", np.float32(0))
    with tf.Graph().as_default() as graph:
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="star_count")
        tf.raw_ops.AssignAddVariableOp(resource=handle, value=1.0, name="add")
    subgraph = client.register(graph.as_graph_def().SerializeToString(), targets="add")
    assert star_run_graph(subgraph) is None

    @tf.function
    def twice():
        star_run_graph(subgraph)
        star_run_graph(subgraph)

    twice()
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(star_run_graph(subgraph))
    assert count.read() == 4


@pytest.mark.parametrize(
    "feeds, fetches, message",
    [
        ({"a": [1.0, 2.0]}, FETCHES, "'b"),
        (FEEDS | {"c": 1.0}, FETCHES, "'c"),
        (FEEDS | {"a:0": [1.0, 2.0]}, FETCHES, "'a"),
        (FEEDS | {"a": tf.constant([1, 2])}, FETCHES, "int32"),
        (FEEDS | {"a": tf.Variable(0.0).handle}, FETCHES, "numbers or strings"),
        (FEEDS, {"sum": tf.float32}, "2 fetches, and this node 1 outputs"),
        (FEEDS, {"sum": tf.float32, "product": tf.float32}, "no fetch 'product'"),
        (FEEDS, FETCHES | {"sum": tf.string}, "'sum:0' is float32, not string"),
        (FEEDS, FETCHES | {"sum": tf.TensorSpec([3], tf.float32)}, r"expected shape \[3\]"),
    ],
)
def test_a_wrong_count_name_or_type_is_an_error(client, feeds, fetches, message):
    subgraph = register_arithmetic(client)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        star_run_graph(subgraph, feeds, fetches)
    assert as_lists(star_run_graph(subgraph, FEEDS, FETCHES)) == EXPECTED


def test_the_raw_op_takes_the_attrs_of_the_daemons_op(client):
    attrs = {"target": client.target, "handle": register_arithmetic(client).handle, "Tout": [tf.float32] * 2}
    attrs |= {"feed_names": ["a", "b"], "fetch_names": ["sum", "difference"]}
    assert [output.numpy() for output in library.star_run_graph([3.0, 1.0], **attrs)] == [4, 2]
    with pytest.raises(tf.errors.InvalidArgumentError, match="1 inputs and 2 feed_names"):
        library.star_run_graph([3.0], **attrs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="2 outputs and 1 fetch_names"):
        library.star_run_graph([3.0, 1.0], **attrs | {"fetch_names": ["sum"]})


def test_a_daemon_refuses_the_node_rather_than_ignore_its_settings(client):
    subgraph = client.open(register_arithmetic(client).handle)
    with tf.Graph().as_default() as graph:
        total = star_run_graph(subgraph, FEEDS, FETCHES)["sum"]
    with pytest.raises(paramd.InvalidArgument, match="no attr"):
        client.register(graph.as_graph_def().SerializeToString(), fetches=total.name)


def test_tls_files_are_found_from_another_folder(start_daemon, tmp_path, monkeypatch):
    subprocess.run([ROOT / "deploy/install-packages", "tls-tests"], check=True)
    monkeypatch.chdir(tmp_path)
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -config /dev/null"
    command += " -subj /CN=ps -keyout ps.key -out ps.crt -addext subjectAltName=DNS:ps.test"
    subprocess.run(command.split(), check=True, capture_output=True)
    with start_daemon("--tls-cert", "ps.crt", "--tls-key", "ps.key", "--tls-ca", "ps.crt") as daemon:
        client = paramd.Client(daemon.address, tls=paramd.TLS("ps.crt", "ps.crt", "ps.key", "ps.test"))
        subgraph, table = register_arithmetic(client), paramd.EmbeddingTable(client, "items", 2)
        both = tf.function(lambda: (star_run_graph(subgraph, FEEDS, FETCHES), lookup([table], [1], True)))
        concrete = both.get_concrete_function()
        monkeypatch.chdir("/")
        fetches, (row,) = concrete()
        assert as_lists(fetches) == EXPECTED and row.numpy().tolist() == table.pull(1).tolist()


def test_a_fetch_on_a_branch_that_was_not_taken(client):
    graph = paramd.Graph()
    graph.op("Switch", graph.constant(1, np.float32), graph.placeholder("flag", bool), name="switch", T=np.float32)
    subgraph = client.register(graph, feeds="flag", fetches="switch:1")
    assert star_run_graph(subgraph, {"flag": True}, {"switch:1": tf.float32})["switch:1"] == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="not taken"):
        star_run_graph(subgraph, {"flag": False}, {"switch:1": tf.float32})


def test_many_threads(client):
    subgraph = register_arithmetic(client)
    function = tf.function(lambda a: star_run_graph(subgraph, {"a": a, "b": [1, 2]}, FETCHES)["sum"])
    concrete = function.get_concrete_function(tf.TensorSpec([], tf.float32))
    with ThreadPoolExecutor(16) as threads:
        sums = list(threads.map(lambda a: concrete(tf.constant(a, tf.float32)).numpy().tolist(), range(300)))
    assert sums == [[a + 1, a + 2] for a in range(300)]


def test_a_frozen_daemon_times_out(start_daemon):
    with start_daemon() as daemon:
        subgraph = register_arithmetic(paramd.Client(daemon.address))
        star_run_graph(subgraph, FEEDS, FETCHES)
        daemon.freeze()
        with pytest.raises(tf.errors.DeadlineExceededError):
            star_run_graph(subgraph, FEEDS, FETCHES, timeout=0.1)
        daemon.thaw()
        assert as_lists(star_run_graph(subgraph, FEEDS, FETCHES, timeout=60)) == EXPECTED


def test_a_death_and_a_restart(start_daemon):
    (address,) = free_addresses(1)
    client = paramd.Client(address, connect_timeout=0.3, lazy=True)

    def outcome(subgraph):
        try:
            return as_lists(star_run_graph(subgraph, FEEDS, FETCHES))
        except (tf.errors.UnavailableError, tf.errors.NotFoundError) as error:
            return type(error)

    with start_daemon(address=address) as daemon:
        registered = register_arithmetic(paramd.Client(address))
        registered.client, opened = client, client.open(registered.handle)  # so that the outage is short
        wait_for(lambda: outcome(registered) == outcome(opened) == EXPECTED, "the first runs")
        daemon.kill()
    assert outcome(registered) is outcome(opened) is tf.errors.UnavailableError
    with pytest.raises(tf.errors.UnavailableError, match=address):
        tf.function(lambda: star_run_graph(opened, FEEDS, FETCHES))()
    with tf.Graph().as_default(), v1.Session() as session, pytest.raises(tf.errors.UnavailableError, match=address):
        session.run(star_run_graph(registered, FEEDS, FETCHES))

    with start_daemon(address=address):
        wait_for(lambda: outcome(opened) is tf.errors.NotFoundError, "the handle to be unknown")
        assert outcome(registered) == outcome(opened) == EXPECTED
