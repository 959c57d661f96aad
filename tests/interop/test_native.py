"""paramd.v1. Every test of a run goes over both gRPC and Star."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from harness.graphs import Graph, unique
from harness.native import GrpcClient, StarClient, chunks
from harness.tasks import Daemon, free_addresses, wait_for
from harness.worker import Worker, fails_with, message

v1 = tf.compat.v1
FLOAT = {"T": tf.float32}
INVALID = "INVALID_ARGUMENT"
step_ids = itertools.count(-5)


@pytest.fixture(params=[GrpcClient, StarClient], ids=["grpc", "star"])
def connect(request):
    return request.param


@pytest.fixture
def client(connect, daemon):
    own = connect(daemon.address)
    yield own
    wait_for(lambda: own.ask("GetStatus").live_steps == 0, "every step to be dropped")


@pytest.fixture
def admin(daemon):
    return GrpcClient(daemon.address)


def new_graph():
    """Its nodes are unplaced."""
    return Graph(message("DeviceAttributes"))


def placeholder(graph, name, dtype=tf.float32, shape=None):
    return graph.add("Placeholder", name=name, dtype=dtype, shape=shape)


def echo(client, dtype=tf.float32):
    graph = new_graph()
    graph.add("Identity", placeholder(graph, "x", dtype), name="y", T=dtype)
    return client.register(graph, ["x"], ["y"])


def sender(client, edge="edge", **devices):
    graph = new_graph()
    graph.add("_Send", placeholder(graph, "x"), name="send", tensor_name=edge, **FLOAT, **devices)
    return client.register(graph, ["x"], targets=["send"])


def receiver(client, **devices):
    graph = new_graph()
    graph.const(7.0, name="quick")
    graph.add("_Recv", name="slow", tensor_name="edge", tensor_type=tf.float32, **devices)
    return client.register(graph, fetches=["quick", "slow"])


def adder(client):
    """A graph that adds x to a new variable of 0, and a function that reads the variable."""
    graph = new_graph()
    variable = graph.variable(unique("total"))
    graph.add("AssignVariableOp", variable, graph.const([0.0, 0.0]), name="init", dtype=tf.float32)
    graph.add("AssignAddVariableOp", variable, placeholder(graph, "x", shape=[2]), name="add", dtype=tf.float32)
    graph.add("AssignAddVariableOp", variable, graph.const([1.0, 1.0]), name="count", dtype=tf.float32)
    graph.add("ReadVariableOp", variable, name="value", dtype=tf.float32)
    client.run(client.register(graph, targets=["init"]))
    read = client.register(graph, fetches=["value"])
    return client.register(graph, ["x"], targets=["add", "count"]), lambda: list(client.run(read)["value:0"])


# ---- Registering ----


def test_the_handle_depends_only_on_the_pruned_graph(admin):
    def build(factor, extra):
        with tf.Graph().as_default() as graph:
            tf.multiply(v1.placeholder(tf.float32, name="x"), factor, name="y")
            if extra:
                tf.nn.conv2d(v1.placeholder(tf.float32), v1.placeholder(tf.float32), 1, "SAME")
        return graph.as_graph_def()

    handle, shuffled = admin.register(build(2.0, False), ["x"], ["y"]), build(2.0, True)
    shuffled.node.reverse()
    assert admin.register(shuffled, ["x:0"], ["y:0"]) == handle != admin.register(build(3.0, False), ["x"], ["y"])
    with Daemon.alone() as other:
        assert GrpcClient(other.address).register(shuffled, ["x"], ["y"]) == handle


@pytest.mark.parametrize("op", ["Placeholder", "PlaceholderV2"])
def test_a_placeholder_gives_its_feed(client, op):
    graph = new_graph()
    graph.add("Neg", graph.add(op, name="x", dtype=tf.float32, shape=[2]), name="y", **FLOAT)
    handle = client.register(graph, feeds=["x"], fetches=["y"])
    assert client.run(handle, {"x": np.float32([1, -2])})["y:0"].tolist() == [-1, 2]


def test_bad_registrations_are_named(admin):
    graph = new_graph()
    graph.add("Neg", placeholder(graph, "x"), name="y", **FLOAT)
    graph.add("Neg", "y", name="far", device="/job:worker/task:3", **FLOAT)
    for feeds, fetches, targets, code, cause in [
        (["x"], ["absent"], [], "NOT_FOUND", "the fetch 'absent'"),
        (["absent"], ["y"], [], "NOT_FOUND", "the feed 'absent'"),
        (["x"], [], ["absent"], "NOT_FOUND", "the target 'absent'"),
        (["x"], ["y:1"], [], INVALID, "only 1 outputs"),
        (["x", "x:0"], ["y"], [], INVALID, "'x:0' is listed twice"),
        ([], ["y"], [], INVALID, "placeholder 'x'"),
        (["x"], [], [], INVALID, "at least one fetch or target"),
        (["x"], ["far"], [], INVALID, "node 'far': it is placed on /job:worker/task:3"),
    ]:
        with fails_with(code, cause):
            admin.register(graph, feeds, fetches, targets)
    with fails_with(INVALID, "malformed"):
        admin.ask("RegisterGraph", graph_def=b'node { name: "x" }', fetches=["x"])
    assert admin.run(admin.register(graph, ["x"], ["far"], clear_devices=True), {"x": 2.0}) == {"far:0": 2}


def test_graphs_are_listed_and_deregistered(client):
    graph = new_graph()
    graph.add("Shape", placeholder(graph, "ids", tf.int64, [None, 3]), name="shape", T=tf.int64)
    handle = client.register(graph, ["ids"], ["shape"])
    client.run(handle, {"ids": np.zeros((2, 3), np.int64)})
    info = next(g for g in client.ask("ListGraphs").graphs if g.handle == handle)
    assert (info.feeds[0].name, info.feeds[0].dtype, info.feeds[0].shape) == (
        "ids:0",
        tf.int64.as_datatype_enum,
        [-1, 3],
    )
    assert (info.fetches[0].name, info.fetches[0].has_shape, info.runs) == ("shape:0", False, 1)
    client.ask("DeregisterGraph", handle=handle)
    with fails_with("NOT_FOUND", "unknown graph handle", handle):
        client.run(handle)
    with fails_with("NOT_FOUND", handle):
        client.ask("DeregisterGraph", handle=handle)


def test_variables_are_those_of_tensorflow_sessions(client, worker):
    name, partition, graph = unique("shared"), worker.graph(), new_graph()
    partition.add("AssignVariableOp", partition.variable(name), partition.const([[1.0, 2.0]]), dtype=tf.float32)
    worker.run_once(partition)
    graph.add("ReadVariableOp", graph.variable(name), name="value", dtype=tf.float32)
    assert client.run(client.register(graph, fetches=["value"]))["value:0"].tolist() == [[1, 2]]


# ---- Running ----


@pytest.mark.parametrize("piece", [7, 1 << 20])
def test_values_come_back_as_they_went(client, piece):
    values = [np.float32(1.5), np.zeros((0, 3)), np.arange(24, dtype=np.int16).reshape(2, 3, 4), np.complex128([1j])]
    values += [np.array([True, False]), np.array([[b"", b"\0\xff"], [b"x" * 100, b"y"]], object), np.array([], object)]
    for value in values + [np.arange(1_300_001, dtype=np.float32)] * (piece > 7):
        result = client.run(echo(client, tf.as_dtype(value.dtype)), {"x:0": value}, piece=piece)["y:0"]
        assert result.dtype == value.dtype and np.array_equal(result, value)


def test_any_tensor_can_be_fed_and_chunks_may_interleave(client):
    graph = new_graph()
    graph.add("IteratorGetNext", name="batch", output_types=[tf.int32, tf.float32], output_shapes=[None, None])
    graph.add("Neg", placeholder(graph, "unfed"), name="middle", **FLOAT)
    graph.add("Sub", "batch:1", "middle", name="out", **FLOAT)
    handle = client.register(graph, ["batch:1", "middle"], ["out", "middle"])
    mixed = itertools.chain(*zip(chunks("middle", [1.0, 2.0], 3), chunks("batch:1", [5.0, 5.0], 3)))
    result = client.start_chunks({"handle": handle}, list(mixed)).result()
    assert {name: list(value) for name, value in result.items()} == {"out:0": [4, 3], "middle:0": [1, 2]}


def test_dead_flags_go_both_ways(client):
    graph = new_graph()
    graph.add("Switch", placeholder(graph, "x"), graph.const(True), name="switch", **FLOAT)
    graph.add("Merge", "x", placeholder(graph, "other"), name="merge", N=2, **FLOAT)
    handle = client.register(graph, ["x", "other"], ["switch:0", "switch:1", "merge"])
    assert client.run(handle, {"x": 1.0, "other": None}) == {"switch:0": None, "switch:1": 1, "merge:0": 1}
    assert client.run(handle, {"x": None, "other": 2.0}) == {"switch:0": None, "switch:1": None, "merge:0": 2}


GOOD = chunks("x", [1.0, 2.0])
BAD_REQUESTS = {
    "unknown feed": ({}, GOOD + chunks("z", 1.0), ["the feed 'z'", "feeds: x:0"]),
    "repeated feed": ({}, GOOD + chunks("x:0", [1.0, 2.0]), ["the feed 'x:0'", "twice"]),
    "missing feed": ({}, [], ["the feed 'x:0' is missing", "float32", "[2]"]),
    "wrong type": ({}, chunks("x", [1, 2]), ["the feed 'x'", "int32", "takes float32"]),
    "wrong shape": ({}, chunks("x", [1.0]), ["the feed 'x'", "[1]", "takes [2]"]),
    "too short": ({}, chunks("x", [1.0, 2.0], 5)[:1], ["the feed 'x:0'", "5 bytes", "needs 8"]),
    "too long": ({}, GOOD + [{"name": "x", "data": b"1"}], ["the feed 'x'", "9 bytes", "needs 8"]),
    "no type": ({}, [{"name": "x", "data": bytes(8)}], ["the feed 'x'", "no dtype"]),
    "negative size": ({}, [GOOD[0] | {"shape": [-2]}], ["the feed 'x'", "negative"]),
    "dead with content": ({}, [GOOD[0] | {"dead": True}], ["the feed 'x'", "dead"]),
    "no graphs": ({"step": {"id": 1}}, GOOD, ["graph count is 0", "at least 1"]),
    "negative count": ({"step": {"id": 1, "graph_count": -1}}, GOOD, ["graph count is -1"]),
    "no handle": ({"handle": ""}, GOOD, ["no graph handle"]),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_runs_nothing(client, case):
    (handle, read), (head, feed_chunks, fragments) = adder(client), BAD_REQUESTS[case]
    with fails_with(INVALID, *fragments):
        client.start_chunks({"handle": handle} | head, feed_chunks).result()
    client.run(handle, {"x": [1.0, 2.0]})
    assert read() == [2, 3]


def test_a_feed_that_can_never_fit_is_refused_from_its_first_chunk(client):
    with fails_with("RESOURCE_EXHAUSTED", "the feed 'x'"):
        client.start_chunks({"handle": echo(client)}, [GOOD[0] | {"shape": [1 << 40]}]).result()


def test_a_kernels_error_names_its_node(client):
    graph = new_graph()
    graph.add("Mul", placeholder(graph, "x"), graph.const([1.0, 2.0]), name="product", **FLOAT)
    with fails_with(INVALID, "Incompatible shapes", "[[{{node product}}]]"):
        client.run(client.register(graph, ["x"], ["product"]), {"x": [1.0, 2.0, 3.0]})


def test_a_slow_reader_holds_up_nobody_else(connect, daemon, client):
    graph = new_graph()
    graph.add("Fill", graph.const([16 << 20]), graph.const(1.0), name="large", **FLOAT)
    handle, slow = client.register(graph, fetches=["large"]), connect(daemon.address)
    unread = [slow.start(handle) for _ in range(2)]
    for value in range(50):
        assert client.run(echo(client), {"x": float(value)}) == {"y:0": value}
    assert [call.result()["large:0"].sum() for call in unread] == [16 << 20] * 2


# ---- Steps ----


def test_a_quick_fetch_arrives_while_another_is_blocked(client):
    step = (next(step_ids), 2)
    fetches = iter(client.start(receiver(client), step=step))
    assert next(fetches) == ("quick:0", 7)
    with fails_with(INVALID, "the graph count is 3", "gave 2"):
        client.run(sender(client), {"x": 1.0}, step=(step[0], 3))
    client.run(sender(client), {"x": 5.0}, step=step)
    assert list(fetches) == [("slow:0", 5)]


def test_a_fetch_between_two_waits_arrives_before_the_second_ends(client, admin):
    graph = new_graph()
    graph.const(7.0, name="quick")
    for edge in ("first", "edge"):
        graph.add("_Recv", name=edge, tensor_name=edge, tensor_type=tf.float32)
    step = (next(step_ids), 3)
    fetches = iter(client.start(client.register(graph, fetches=["quick", "first", "edge"]), step=step))
    assert next(fetches) == ("quick:0", 7)
    # From another connection, whose thread then goes on with the run.
    admin.run(sender(admin, edge="first"), {"x": 1.0}, step=step)
    assert next(fetches) == ("first:0", 1)
    admin.run(sender(admin), {"x": 2.0}, step=step)
    assert list(fetches) == [("edge:0", 2)]


def test_a_steps_rendezvous_lasts_until_its_last_subgraph(client):
    step = (next(step_ids), 2)
    for value in (1.0, 2.0):
        client.run(sender(client), {"x": value}, step=step)
        assert client.run(receiver(client), step=step)["slow:0"] == value
    client.run(sender(client), {"x": 3.0}, step=(step[0], 1))
    assert client.ask("GetStatus").live_steps == 0


def test_cancelling_one_subgraph_fails_those_that_come_later(client):
    step = (next(step_ids), 3)
    first, second = (client.start(receiver(client), step=step) for _ in range(2))
    for call in (first, second):
        assert next(iter(call))[0] == "quick:0"
    first.cancel()
    for call in (first, second):
        with fails_with("CANCELLED"):
            call.result()
    with fails_with("CANCELLED"):
        client.run(sender(client), {"x": 1.0}, step=step)


def test_an_incomplete_step_ends_at_the_time_limit_and_sigterm_ends_the_rest(connect):
    with Daemon.alone("--step-timeout", "1") as daemon:
        client = connect(daemon.address)
        client.run(sender(client), {"x": 1.0}, step=(1, 2))
        with fails_with("DEADLINE_EXCEEDED", "only 1 of the 2 subgraphs of step 2"):
            client.run(receiver(client), step=(2, 2))
        wait_for(lambda: client.ask("GetStatus").live_steps == 0, "both steps to be dropped")
        blocked = client.start(receiver(client))
        next(iter(blocked))
    with fails_with("UNAVAILABLE", "shutting down"):
        blocked.result()


def test_an_edge_between_daemons_outlives_a_restart_of_its_sender(connect):
    cluster, devices = {"ps": free_addresses(2)}, {"send_device": "/job:ps/task:1", "recv_device": "/job:ps/task:0"}
    with Daemon.in_cluster(cluster) as near:
        client = connect(near.address)
        handle = receiver(client, **devices)
        for value in (1.0, 2.0):
            with Daemon.in_cluster(cluster, "ps", 1) as far:
                other, step = connect(far.address), (next(step_ids), 1)
                other.run(sender(other, **devices), {"x": value}, step=step)
                assert client.run(handle, step=step)["slow:0"] == value


# ---- StarRunGraph ----


@pytest.fixture(scope="module")
def remote():
    with Daemon.alone() as task:
        yield task.address, GrpcClient(task.address)


def star_run_graph(graph, target, handle, feeds, fetches, dtype=tf.float32, count=None, changes=None):
    """`feeds` maps the remote names to local tensors."""
    number = dtype.as_datatype_enum
    attrs = {
        "target": {"s": target.encode()},
        "handle": {"s": handle.encode()},
        "Tin": {"list": {"type": [number] * len(feeds)}},
        "Tout": {"list": {"type": [number] * len(fetches)}},
        "feed_names": {"list": {"s": [name.encode() for name in feeds]}},
        "fetch_names": {"list": {"s": [name.encode() for name in fetches]}},
    } | ({"graph_count": {"i": count}} if count else {})
    return graph.add(
        "StarRunGraph",
        *feeds.values(),
        **{name: AttrValue(**value) for name, value in (attrs | (changes or {})).items()},
    )


def test_star_run_graph_matches_by_name_and_runs_with_dead_inputs(client, remote):
    address, other = remote
    far, graph = new_graph(), new_graph()
    far.add("Merge", placeholder(far, "a"), placeholder(far, "b"), name="either", N=2, **FLOAT)
    far.add("Neg", "a", name="negated", **FLOAT)
    handle = other.register(far, ["a", "b"], ["either", "negated"])
    switch = graph.add("Switch", graph.const(3.0), placeholder(graph, "flag", tf.bool), **FLOAT)
    node = star_run_graph(graph, address, handle, {"b:0": switch, "a": f"{switch}:1"}, ["negated", "either:0"])
    outer = client.register(graph, ["flag"], [node, f"{node}:1"])
    assert client.run(outer, {"flag": True}) == {f"{node}:0": -3, f"{node}:1": 3}
    assert client.run(outer, {"flag": False}) == {f"{node}:0": None, f"{node}:1": 3}


@pytest.mark.parametrize("own_daemon", [False, True])
def test_star_run_graph_passes_on_its_step(client, daemon, remote, own_daemon):
    address, other = (daemon.address, client) if own_daemon else remote
    graph = new_graph()
    received = star_run_graph(graph, address, receiver(other), {}, ["slow", "quick"], count=2)
    sent = star_run_graph(graph, address, sender(other), {"x": graph.const(4.0)}, [], count=2)
    texts = star_run_graph(
        graph, address, echo(other, tf.string), {"x": graph.const(["a", "bc"], f"^{received}")}, ["y"], tf.string
    )
    result = client.run(client.register(graph, fetches=[received, texts], targets=[sent]))
    assert (result[f"{received}:0"], list(result[f"{texts}:0"])) == (4, [b"a", b"bc"])


def test_star_run_graph_errors(client, remote):
    address, other = remote
    for handle, feed, fetches, changes, code, cause in [
        (echo(other), "x", ["y", "z"], {}, INVALID, "has 1 fetches, and this node 2 outputs"),
        (echo(other), "x", ["z"], {}, INVALID, "no fetch 'z'"),
        (echo(other), "w", ["y"], {}, INVALID, "the feed 'w'"),
        (echo(other), "x", ["y"], {"feed_names": {"list": {}}}, INVALID, "1 inputs and 0 feed_names"),
        (echo(other), "x", ["y"], {"Tout": {"list": {"type": [3]}}}, INVALID, "declares int32"),
        (echo(other), "x", ["y"], {"target": {"s": b"no port"}}, INVALID, "bad address"),
        ("absent", "x", ["y"], {}, "NOT_FOUND", f"{address}: unknown graph handle"),
    ]:
        graph = new_graph()
        node = star_run_graph(graph, address, handle, {feed: graph.const(1.0)}, fetches, changes=changes)
        with fails_with(code, cause, node):
            client.run(client.register(graph, fetches=[node]))


def test_cancelling_a_step_cancels_its_remote_run(client, remote):
    address, other = remote
    graph = new_graph()
    node = star_run_graph(graph, address, receiver(other), {}, ["slow", "quick"])
    call = client.start(client.register(graph, fetches=[node]))
    wait_for(lambda: other.ask("GetStatus").live_steps == 1, "the remote run to start")
    call.cancel()
    wait_for(lambda: other.ask("GetStatus").live_steps == 0, "the remote run to end")


def test_star_run_graph_in_a_tensorflow_partition(remote):
    address, other = remote
    with Daemon.alone() as daemon:
        worker = Worker(daemon.address)
        graph = worker.graph()
        graph.send(star_run_graph(graph, address, echo(other), {"x": graph.const(2.0)}, ["y"]), "out")
        assert worker.run_once(graph, fetches=["out"]) == {"out": 2}


@pytest.mark.parametrize("op", ["Placeholder", "PlaceholderV2"])
def test_an_old_graphs_empty_placeholder_shape_means_what_it_does_to_tensorflow(client, op):
    for producer in (22, 21, None):
        graph = new_graph()
        graph.add("Neg", graph.add(op, name="x", dtype=tf.float32, shape=[]), name="y", **FLOAT)
        graph.proto.ClearField("versions")
        if producer:
            graph.proto.versions.producer = producer
        with tf.Graph().as_default():
            (imported,) = tf.import_graph_def(graph.proto, return_elements=["x:0"])
        handle = client.register(graph, ["x"], ["y"])
        assert client.run(handle, {"x": 1.0}) == {"y:0": -1}
        if imported.shape.rank is None:
            assert client.run(handle, {"x": [1.0, 2.0]})["y:0"].tolist() == [-1, -2]
        else:
            with fails_with(INVALID, "the feed 'x'", "takes []"):
                client.run(handle, {"x": [1.0, 2.0]})
