"""One refusal names everything that a graph lacks."""

import re

import grpc
import pytest
import tensorflow as tf

from harness.worker import fails_with


def refusal(worker, graph):
    with pytest.raises(grpc.RpcError) as caught:
        worker.register(graph)
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    return caught.value.details()


def test_each_missing_op_and_type_is_named_once(worker):
    graph = worker.graph()
    graph.add("Frobnicate", name="first")
    graph.add("Frobnicate")
    graph.add("Sqrt", graph.const(1), T=tf.int32)
    graph.add("Sqrt", graph.const(1.0), T=tf.float32)
    graph.add("reached")
    for name, op in (("reached", "Twiddle"), ("unreached", "Swizzle")):
        graph.proto.library.function.add(signature={"name": name}, node_def=[{"name": "inner", "op": op}])
    assert refusal(worker, graph) == (
        "the graph needs 3 ops or types that this paramd has no kernel for: "
        "Frobnicate, Sqrt (attr 'T': the op has no kernel for int32), Twiddle\n\t [[{{node first}}]]"
    )


def test_a_long_list_says_how_many_more_there_are(worker):
    graph = worker.graph()
    for index in range(1000):
        graph.add(f"Frobnicate{index}", name=f"n{index}")
    text = refusal(worker, graph)
    more = re.search(r", and (\d+) more\n\t \[\[{{node n0}}]]$", text)
    assert text.count("Frobnicate") + int(more[1]) == 1000


def test_a_single_missing_op_keeps_tensorflows_words(worker):
    graph = worker.graph()
    graph.add("Frobnicate", name="only")
    with fails_with("NOT_FOUND", "Op type not registered 'Frobnicate'", "[[{{node only}}]]"):
        worker.register(graph)
