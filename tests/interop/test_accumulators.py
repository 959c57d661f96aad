"""Conditional accumulators against stock TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

from harness.differential import SHAPES, Op
from harness.sequences import Call, Resource, compare
from harness.tasks import wait_for

FORMS = {
    "ConditionalAccumulator": (
        "AccumulatorApplyGradient",
        "AccumulatorTakeGradient",
        "AccumulatorSetGlobalStep",
        "AccumulatorNumAccumulated",
    ),
    "ResourceConditionalAccumulator": (
        "ResourceAccumulatorApplyGradient",
        "ResourceAccumulatorTakeGradient",
        "ResourceAccumulatorSetGlobalStep",
        "ResourceAccumulatorNumAccumulated",
    ),
}
SPARSE = "SparseConditionalAccumulator"
TYPES = [(tf.float32, "MEAN"), (tf.float32, "SUM"), (tf.float64, "MEAN"), (tf.float16, "MEAN")]
LATE = np.int64(1000)


def apply_sparse(indices, values, shape=None, step=LATE):
    arguments = (np.int64(indices), values, np.int64(shape or []))
    return Call("SparseAccumulatorApplyGradient", np.int64(step), *arguments, has_known_shape=shape is not None)


def take_sparse(required, dtype=tf.float32):
    return Call("SparseAccumulatorTakeGradient", required, dtype=dtype)


@pytest.mark.parametrize(("dtype", "reduction"), TYPES)
@pytest.mark.parametrize("form", FORMS)
def test_dense_sums_and_stale_gradients(form, dtype, reduction, stock, worker):
    op, (apply, take, set_step, count) = Op(form), FORMS[form]
    calls = [Call(set_step, np.int64(5))]
    for step, shape in enumerate([*SHAPES, (150_001,)], 5):
        gradients = [Call(apply, np.int64(step + lead), op.values(dtype, shape)) for lead in (0, -1, 2, 0)]
        calls += [[*gradients, Call(count)], Call(take, 2, dtype=dtype)]
    special = Call(apply, LATE, op.special_values(dtype))
    calls += [[special, Call(take, 1, dtype=dtype)], [special, special, Call(take, 1, dtype=dtype)], Call(count)]
    assert compare((stock, worker), calls, form, dtype=dtype, shape=None, reduction_type=reduction) == len(calls)


@pytest.mark.parametrize("form", FORMS)
def test_wrong_dense_calls(form, stock, worker):
    apply, take, set_step, count = FORMS[form]
    good = np.ones((2, 3), np.float32)
    calls = [Call(apply, LATE, wrong) for wrong in (good.T, good[0], good, good[:1])]
    calls += [Call(apply, np.int64(-1), good.T), Call(set_step, np.int64([1]))]
    calls += [Call(take, n, dtype=tf.float32) for n in (0, -1)] + [Call(count)]
    assert compare((stock, worker), calls, form, dtype=tf.float32, shape=[None, 3]) == 3
    accumulator = Resource(worker, form, dtype=tf.float32, shape=[None, 3])
    for fatal_to_stock in (Call(apply, np.int64([1, 2]), good), Call(take, [1], dtype=tf.float32)):
        assert accumulator.outcome(fatal_to_stock) == "INVALID_ARGUMENT"


@pytest.mark.parametrize(("dtype", "reduction"), TYPES)
def test_sparse_sums(dtype, reduction, stock, worker):
    op, calls = Op(SPARSE), []
    for step, (row, order) in enumerate(
        [((), sorted), ((3,), sorted), ((2, 1, 3), list), ((0,), sorted), ((5,), list)]
    ):
        lists = [order(op.random.integers(0, 9, n)) for n in (4, 0, 7, 5, 3)]
        leads = (0, 0, 1, -1, 0)
        gradients = [apply_sparse(i, op.values(dtype, (len(i), *row)), step=step + d) for i, d in zip(lists, leads)]
        calls += [[*gradients, Call("AccumulatorNumAccumulated")], take_sparse(3, dtype)]
    assert compare((stock, worker), calls, SPARSE, dtype=dtype, shape=None, reduction_type=reduction) == len(calls)


@pytest.mark.parametrize("shape", [[6, 2], [None, 2], [6], [], [6, None]])
def test_sparse_shapes(shape, stock, worker):
    rows = np.ones((2, 2), np.float32)
    calls = [apply_sparse([0, 1], rows[0]), apply_sparse([0, 1], rows[:, :1]), apply_sparse([[0, 1]], rows)]
    calls += [apply_sparse([0], rows), apply_sparse([0], 1.0), apply_sparse([0, 1], rows), take_sparse(1)]
    calls += [apply_sparse(indices, rows) for indices in ([1, 6], [-1, 5])]
    calls += [apply_sparse([2, 3], rows, claimed) for claimed in ([6, 2], [7, 2], [6], [6, 2, 1])]
    calls += [apply_sparse([0, 1], rows[..., None]), take_sparse(0), take_sparse(1)]
    assert compare((stock, worker), calls, SPARSE, dtype=tf.float32, shape=shape) >= 5


def test_an_op_of_the_wrong_form_or_type_is_refused(worker):
    """Stock crashes on some of these."""
    dense, sparse = (Resource(worker, op, dtype=tf.float32, shape=None) for op in ("ConditionalAccumulator", SPARSE))
    assert dense.outcome(apply_sparse([0], [1.0])) == dense.outcome(take_sparse(1)) == "INVALID_ARGUMENT"
    assert dense.outcome(Call("AccumulatorApplyGradient", LATE, np.float64(1))) == "INVALID_ARGUMENT"
    assert dense.outcome(Call("AccumulatorTakeGradient", 1, dtype=tf.float64)) == "INVALID_ARGUMENT"
    assert sparse.outcome(Call("AccumulatorApplyGradient", LATE, 1.0)) == "INVALID_ARGUMENT"
    assert sparse.outcome(Call("AccumulatorTakeGradient", 1, dtype=tf.float32)) == "INVALID_ARGUMENT"


def test_summing_leaves_a_shared_gradient_alone(worker):
    form = "ResourceConditionalAccumulator"
    apply, take, _, _ = FORMS[form]
    accumulator, graph = Resource(worker, form, dtype=tf.float32, shape=None), worker.graph()
    graph.add(apply, accumulator.add_to(graph), graph.const(LATE), graph.const([1.0, 2.0]), dtype=tf.float32)
    handle, taker = worker.register(graph), accumulator.start(Call(take, 3, dtype=tf.float32))
    for _ in range(3):
        worker.run(handle)
    assert taker.values() == [[1.0, 2.0]]


@pytest.mark.parametrize("form", FORMS)
def test_a_cancelled_take_leaves_the_gradients(form, worker):
    apply, take, _, count = FORMS[form]
    accumulator = Resource(worker, form, dtype=tf.float32, shape=[])
    cancelled = accumulator.start(Call(apply, LATE, 1.0), Call(take, 9, dtype=tf.float32))
    wait_for(lambda: accumulator.run(Call(count)) == [1], "the first gradient")
    patient = accumulator.start(Call(take, 2, dtype=tf.float32))
    cancelled.future.cancel()
    accumulator.run(Call(apply, LATE, 5.0))
    assert patient.values() == [3.0]
