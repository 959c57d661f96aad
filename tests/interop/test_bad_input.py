"""Bad input gets its code and a message with the node and the cause. The daemon and its variables stay."""

import random

import grpc
import pytest
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from harness.worker import fails_with, message

FLOAT = {"T": tf.float32}
INVALID = "INVALID_ARGUMENT"


@pytest.fixture(autouse=True)
def keeps_serving(worker):
    write, read = worker.graph(), worker.graph()
    write.add("AssignVariableOp", write.variable("kept"), write.const(7.0), dtype=tf.float32)
    read.send(read.add("ReadVariableOp", read.variable("kept"), dtype=tf.float32), "value")
    worker.run_once(write)
    yield
    assert worker.run_once(read, fetches=["value"]) == {"value": 7}


def shaped(shape, **fields):
    proto = tf.make_tensor_proto(1.0)
    proto.tensor_shape.dim.extend(type(proto.tensor_shape).Dim(size=size) for size in shape)
    proto.MergeFrom(type(proto)(**fields))
    return proto


def entered(g, frame):
    return g.add("Enter", g.const(1.0), frame_name=frame, **FLOAT)


# Each adds a node called "bad" to the graph `g`.
BAD_GRAPHS = {
    "unknown op": (lambda g: g.add("Frobnicate", name="bad"), "NOT_FOUND", "Frobnicate"),
    "cycle": (lambda g: [g.add("Neg", "bad", **FLOAT), g.add("Neg", "bad", name="bad", **FLOAT)], INVALID, "cycle"),
    "control cycle": (lambda g: g.add("NoOp", "^bad", name="bad"), INVALID, "cycle"),
    "missing input": (lambda g: g.add("Neg", "absent", name="bad", **FLOAT), INVALID, "'absent' is not in the graph"),
    "missing output": (lambda g: g.add("Neg", g.const(1.0) + ":3", name="bad", **FLOAT), INVALID, "has 1 outputs"),
    "too few inputs": (lambda g: g.add("Mul", g.const(1.0), name="bad", **FLOAT), INVALID, "the op takes 2"),
    "wrong type": (lambda g: g.add("Neg", g.const(1), name="bad", **FLOAT), INVALID, "int32, but 'x' takes float32"),
    "no kernel": (lambda g: g.add("Sqrt", g.const(1), name="bad", T=tf.int32), "NOT_FOUND", "no kernel for int32"),
    "value for ref": (
        lambda g: g.add("Assign", g.const(1.0), g.const(1.0), name="bad", **FLOAT),
        INVALID,
        "ref variable",
    ),
    "same name": (lambda g: [g.add("NoOp", name="bad") for _ in range(2)], INVALID, "two nodes"),
    "missing attr": (lambda g: g.add("Neg", g.const(1.0), name="bad"), INVALID, "'T' is missing"),
    "unknown attr": (lambda g: g.add("NoOp", name="bad", colour=AttrValue(i=1)), INVALID, "no attr 'colour'"),
    "attr of wrong kind": (lambda g: g.add("Neg", g.const(1.0), name="bad", T=AttrValue(s=b"x")), INVALID, "one type"),
    "huge count": (lambda g: g.add("Merge", name="bad", N=1 << 40, **FLOAT), INVALID, "limit"),
    "other device": (lambda g: g.add("NoOp", name="bad", device="/job:ps/device:CPU:9"), INVALID, "no device"),
    "other task": (lambda g: g.add("NoOp", name="bad", device="/job:worker/task:0"), INVALID, "no device"),
    "huge constant": (
        lambda g: g.add("Const", name="bad", dtype=tf.float32, value=shaped([1 << 40])),
        "RESOURCE_EXHAUSTED",
        "1099511627776",
    ),
    "overflowing shape": (
        lambda g: g.add("Const", name="bad", dtype=tf.float32, value=shaped([1 << 40] * 2)),
        INVALID,
        "too many",
    ),
    "negative size": (lambda g: g.add("Const", name="bad", dtype=tf.float32, value=shaped([-2])), INVALID, "negative"),
    "short content": (
        lambda g: g.add("Const", name="bad", dtype=tf.float32, value=shaped([2], tensor_content=b"1234")),
        INVALID,
        "4 bytes",
    ),
    "two frames": (
        lambda g: g.add("Mul", entered(g, "a"), entered(g, "b"), name="bad", **FLOAT),
        INVALID,
        "different frames",
    ),
    "exit from no loop": (lambda g: g.add("Exit", g.const(1.0), name="bad", **FLOAT), INVALID, "outside any loop"),
    "huge fill": (
        lambda g: g.add("Fill", g.const([1 << 20] * 2), g.const(1.0), name="bad", **FLOAT),
        "RESOURCE_EXHAUSTED",
        "bytes",
    ),
    "argument": (lambda g: g.add("_Arg", name="bad", index=0, **FLOAT), INVALID, "0 arguments"),
    "result": (lambda g: g.add("_Retval", g.const(1.0), name="bad", index=0, **FLOAT), INVALID, "0 results"),
    "placeholder": (lambda g: g.add("Placeholder", name="bad", dtype=tf.float32), INVALID, "must feed"),
    "placeholder v2": (lambda g: g.add("PlaceholderV2", name="bad", dtype=tf.float32, shape=[2]), INVALID, "must feed"),
    "wrong shape": (
        lambda g: g.add("AssignAddVariableOp", g.variable("kept"), g.const([1.0]), name="bad", dtype=tf.float32),
        INVALID,
        "shape [1]",
    ),
    "wrong variable type": (
        lambda g: g.add("AssignVariableOp", g.variable("kept"), g.const(1), name="bad", dtype=tf.int32),
        INVALID,
        "holds float32",
    ),
}


@pytest.mark.parametrize("case", BAD_GRAPHS)
def test_bad_graph(worker, case):
    build, code, cause = BAD_GRAPHS[case]
    graph = worker.graph()
    build(graph)
    with fails_with(code, cause, "[[{{node bad}}]]"):
        worker.run_once(graph)


def field(number, payload):
    size, header = len(payload), bytearray([number << 3 | 2])
    while size > 127:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes(header) + bytes([size]) + payload


def test_attrs_nested_10000_deep(worker):
    value = b""
    for _ in range(10_000):
        value = field(10, field(2, field(1, b"f") + field(2, value)))
    node = field(1, b"deep") + field(2, b"NoOp") + field(5, field(1, b"_nested") + field(2, value))
    with fails_with(INVALID, "'deep'", "'_nested'", "nested more than 100 deep"):
        worker.method("RegisterGraph")(field(2, field(1, node)))


METHODS = ["GetStatus", "CreateWorkerSession", "DeleteWorkerSession", "RegisterGraph", "DeregisterGraph", "RunGraph",
           "CleanupGraph", "CleanupAll", "RecvTensor", "MarkRecvFinished"]  # fmt: skip


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("payload", [b"\xff" * 11, b"\x0a\x05ab", b"\x00"])
def test_malformed_message(worker, method, payload):
    with fails_with(INVALID, "malformed"):
        worker.method(method)(payload)


def test_bad_feeds_and_fetches(worker):
    graph = worker.graph()
    graph.send(graph.receive("x", name="fed"), "y")
    handle = worker.register(graph)
    with fails_with(INVALID, "int32", "[[{{node fed}}]]"):
        worker.run(handle, {"x": 1}, ["y"])
    with fails_with("RESOURCE_EXHAUSTED", ";x;"):
        worker.run(handle, {"x": shaped([1 << 40])}, ["y"])
    with fails_with("NOT_FOUND", ";absent;"):
        worker.run(handle, {"x": 1.0}, ["absent"])
    with fails_with(INVALID, "Invalid rendezvous key"):
        worker.call("RunGraph", graph_handle=handle, recv_key=["y"])
    with fails_with(INVALID, "Invalid rendezvous key"):
        worker.call("RecvTensor", rendezvous_key="y")


def test_a_long_name_leaves_the_cause_readable(worker):
    graph = worker.graph()
    graph.add("Neg", "é" * 50_000, name="é" * 50_001, **FLOAT)
    with fails_with(INVALID, "its input", "more bytes)", "[[{{node é"):
        worker.register(graph)


def test_damaged_graphs_are_refused_or_run(worker):
    graph = worker.graph()
    switch = graph.add("Switch", graph.const([[1.0, 2.0]]), graph.const(True), **FLOAT)
    graph.add(
        "GatherV2",
        f"{switch}:1",
        graph.const([0]),
        graph.const(1),
        Tparams=tf.float32,
        Tindices=tf.int32,
        Taxis=tf.int32,
    )
    for node in graph.proto.node:
        node.device = ""
    intact, generator, outcomes = field(2, graph.proto.SerializeToString(deterministic=True)), random.Random(1), set()
    for _ in range(1500):
        damaged = bytearray(intact)
        damaged[generator.randrange(len(damaged))] = generator.choice([0, 1, 2, 7, 9, 127, 255])
        try:
            handle = worker.method("RegisterGraph")(bytes(damaged)).graph_handle
            worker.method("RunGraph")(message("RunGraphRequest", graph_handle=handle).SerializeToString(), timeout=30)
            outcomes.add("OK")
        except grpc.RpcError as error:
            outcomes.add(error.code().name)
    assert {"OK", INVALID} <= outcomes <= {"OK", INVALID, "NOT_FOUND", "UNIMPLEMENTED"}


def test_a_chain_of_100000_nodes_runs(worker):
    graph = worker.graph()
    total = one = graph.const(1.0)
    for index in range(100_000):
        total = graph.proto.node.add(
            name=f"n{index}", op="AddV2", input=[total, one], attr={"T": AttrValue(type=1)}
        ).name
    graph.send(total, "total")
    handle = worker.register(graph)
    assert [worker.run(handle, fetches=["total"])["total"] for _ in range(3)] == [100_001] * 3
