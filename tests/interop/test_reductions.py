"""What reductions promise beyond agreeing with stock, and the ops that stock cannot run on a CPU."""

import numpy as np
import pytest
import tensorflow as tf

from harness.differential import Case, Op, disagreement, outcome
from harness.graphs import unique
from harness.tasks import Daemon
from harness.worker import Worker


def result(worker, name, *inputs, **attrs):
    return outcome(worker, Op(name), Case(*inputs, **attrs))["output0"]


@pytest.mark.parametrize(
    ("shape", "axes"), [((3_000_000,), [0]), ((1_000_000, 3), [0]), ((3, 1_000_000), [1]), ((1000, 3, 1000), [0, 2])]
)
def test_a_long_float32_sum_is_rounded_once(worker, shape, axes):
    values = Op("Sum").values(tf.float32, shape, 0, 1)
    exact = values.sum(tuple(axes), np.float64)
    np.testing.assert_allclose(result(worker, "Sum", values, axes), exact, rtol=2**-24 * 1.01)


def test_a_sum_does_not_depend_on_the_number_of_threads(worker):
    values = Op("Sum").values(tf.float64, (700, 3, 900))
    with Daemon.alone("--threads", "1") as single:
        for axes in ([0], [0, 2], [0, 1, 2]):
            assert np.array_equal(*(result(task, "Sum", values, axes) for task in (worker, Worker(single.address))))


@pytest.mark.parametrize("name", ["SegmentSumV2", "SegmentProdV2", "SegmentMinV2", "SegmentMaxV2"])
def test_v2_segments_are_stocks_unsorted_ones(stock, worker, name):
    op, unsorted = Op(name), Op("Unsorted" + name.removesuffix("V2"))
    for dtype in unsorted.types():
        for segments in (6, 3):
            case = Case(op.values(dtype, (4, 3)), [1, 1, 1, 3], segments)
            assert not disagreement(outcome(stock, unsorted, case), outcome(worker, op, case))
    assert outcome(worker, op, Case([1.0, 2.0], [1, 0], 2)) == "INVALID_ARGUMENT"


def test_top_k_is_stocks_v2(stock, worker):
    values = Op("TopK").values(tf.float32, (3, 9))
    for k in (0, 4, 10):
        expected = outcome(stock, Op("TopKV2"), Case(values, k))
        assert not disagreement(expected, outcome(worker, Op("TopK"), Case(values, k=k)))


def test_nan_is_not_lost(worker):
    assert np.isnan(result(worker, "CumulativeLogsumexp", [1, np.nan, 2], 0)).tolist() == [False, True, True]
    assert np.isnan(result(worker, "TopKV2", [np.inf, -np.nan, 2], 2)).tolist() == [True, False]
    assert np.isnan(result(worker, "SegmentMax", [1, np.nan, 2, 3], [0, 0, 0, 1])).tolist() == [True, False]


def test_a_gradient_without_entries_is_zero(worker):
    nothing = np.int32([])
    assert result(worker, "SparseSegmentMeanGrad", [[1.0]], nothing, nothing, 2).tolist() == [[0], [0]]


def test_a_sparse_segment_lookup_reads_a_variable(worker):
    graph, table = worker.graph(), np.arange(12, dtype=np.float32).reshape(4, 3)
    handle = graph.variable(unique("table"))
    assigned = graph.add("AssignVariableOp", handle, graph.const(table), dtype=tf.float32)
    value = graph.add("ReadVariableOp", handle, f"^{assigned}", dtype=tf.float32)
    graph.send(graph.add("SparseSegmentSum", value, graph.const([3, 0]), graph.const([0, 0]), T=tf.float32), "sum")
    assert worker.run_once(graph, fetches=["sum"])["sum"].tolist() == [(table[3] + table[0]).tolist()]
