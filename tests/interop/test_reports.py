"""What the ops that watch a model say: their error messages, log lines and summaries."""

import re
import time

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.summary_pb2 import Summary

from harness.worker import fails_with


def assertion_message(task, data, summarize):
    graph = task.graph()
    types = [tf.as_dtype(value.dtype) for value in data]
    graph.add("Assert", graph.const(False), *map(graph.const, data), T=types, summarize=summarize)
    with pytest.raises(grpc.RpcError) as caught:
        task.run_once(graph)
    return re.search(r"assertion failed: .*", caught.value.details())[0].split("[[{{")[0].strip()


@pytest.mark.parametrize("summarize", [-1, 1, 3, 4, 7])
def test_a_failed_assertion_shows_its_data_as_stock_does(stock, worker, summarize):
    data = [np.array(b"x > 0\n", object), np.arange(12).reshape(3, 2, 2), np.float32([0.1, 2]), np.zeros((2, 0))]
    data += [np.ones((2, 2), bool), np.ones((2, 2), np.complex64)]
    assert assertion_message(worker, data, summarize) == assertion_message(stock, data, summarize)


@pytest.mark.parametrize(("op", "found"), [("CheckNumerics", "Inf and NaN"), ("CheckNumericsV2", "-Inf and NaN")])
def test_a_numerics_check_says_what_it_found(worker, op, found):
    graph = worker.graph()
    graph.add(op, graph.const([np.nan, *[0.0] * 300_000, -np.inf]), T=tf.float32, message="the loss")
    with fails_with("INVALID_ARGUMENT", "the loss", f"had {found} values"):
        worker.run_once(graph)


def test_print_logs_only_its_first_calls(daemon, worker):
    graph = worker.graph()
    fed = graph.receive("x", tf.int32)
    graph.add("Print", fed, fed, T=tf.int32, U=[tf.int32], message="seen ", first_n=2, summarize=2)
    handle = worker.register(graph)
    for step in range(4):
        worker.run(handle, {"x": [step, 8, 9]})
    assert re.findall(r"info: seen (.*)", daemon.log()) == ["[0 8...]", "[1 8...]"]


def test_printed_text_is_logged_whole_and_cannot_forge_a_line(daemon, worker):
    graph = worker.graph()
    graph.add("PrintV2", graph.const("one\ntwo\x1b\n" + "z" * 5000), output_stream="log(warning)", end="!")
    worker.run_once(graph)
    lines = re.findall(r"Z warning: (.*)", daemon.log())
    assert lines[:2] == ["one", r"two\x1b"] and "".join(lines[2:]) == "z" * 5000 + "!"


def test_timestamp_is_the_time_of_each_run(worker):
    graph = worker.graph()
    graph.send(graph.add("Timestamp"), "now", tf.float64)
    handle = worker.register(graph)
    times = [time.time(), *(worker.run(handle, fetches=["now"])["now"].item() for _ in range(2)), time.time()]
    assert times == sorted(set(times))


def test_a_tensor_summary_carries_the_name_of_its_node(stock, worker):
    def summaries(task):
        graph, names = task.graph(), ["first", "second"]
        for name in names:
            graph.send(graph.add("TensorSummary", graph.const([1.0, 2.0]), name=name, T=tf.float32), name, tf.string)
        return {name: Summary.FromString(text.item()) for name, text in task.run_once(graph, fetches=names).items()}

    assert summaries(worker) == summaries(stock)
