"""Element-wise ops in whole jobs, and where stock TensorFlow cannot be the judge."""

import numpy as np
import pytest
import tensorflow as tf

from harness.differential import Case, Op, outcome
from harness.jobs import differences, run_job, stock_result
from harness.tasks import Daemon


@pytest.mark.parametrize(("onednn", "fused"), [("0", {"_UnaryOpsComposition"}), ("1", {"_MklSwish", "_MklFusedMish"})])
def test_graphs_that_the_optimiser_has_fused(onednn, fused):
    expected = stock_result("elementwise_job.py", onednn)
    assert fused <= set(expected["ops"])
    assert list(differences(expected["values"], run_job(Daemon, "elementwise_job.py", onednn)["values"])) == []


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_round_leaves_integers_alone(worker, dtype):
    values = dtype([np.iinfo(dtype).min, -3, 0, 7, np.iinfo(dtype).max])
    np.testing.assert_array_equal(outcome(worker, Op("Round"), Case(values))["output0"], values)


def test_broadcasts_may_alternate_over_more_than_five_axes(worker):
    op = Op("Less")
    x, y = op.values(np.float32, (2, 1) * 4), op.values(np.float32, (1, 3) * 4)
    np.testing.assert_array_equal(outcome(worker, op, Case(x, y))["output0"], x < y)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
@pytest.mark.parametrize("name", ["_MklSwish", "_MklFusedMish", "_MklLayerNorm"])
def test_onednn_ops_take_16_bit_floats(worker, name, dtype):
    """Stock runs these types only on some processors, so the measure is paramd's float32."""
    op = Op(name)
    inputs = [op.values(dtype, shape) for shape in [(9, 37), (37,), (37,)][: len(op.definition.input_arg)]]
    wide = outcome(worker, op, Case(*(array.astype(np.float32) for array in inputs)))["output0"]
    np.testing.assert_array_equal(outcome(worker, op, Case(*inputs))["output0"], wide.astype(dtype.as_numpy_dtype))


@pytest.mark.parametrize("name", ["Zeta", "Polygamma", "Igamma", "Igammac"])
def test_special_functions_end_on_huge_arguments(worker, name):
    values = np.float64([2, 3, 1e15, -1e15 - 0.5, 1e300, -1e300, np.inf, -np.inf])
    assert outcome(worker, Op(name), Case(values[:, np.newaxis], values))["output0"].shape == (8, 8)


def test_zeta_far_below_zero(worker):
    """The sum then runs over nearly all half-integers, and 1 / (n + 1/2)^2 sums to pi^2 over those."""
    result = outcome(worker, Op("Zeta"), Case(np.float64(2), np.float64(-1e15 - 0.5)))["output0"]
    assert result == pytest.approx(np.pi**2, rel=1e-12)


def test_batch_normalisation_fused_with_relu(stock, worker):
    """Stock runs this op only with oneDNN on, so the measure is its parts."""
    op = Op("_FusedBatchNormEx")
    inputs = [op.values(np.float32, (3, 2, 2, 5)), *(op.values(np.float32, [5], 0.5, 2) for _ in range(4))]
    plain = outcome(stock, Op("FusedBatchNormV3"), Case(*inputs))["output0"]
    fused = outcome(worker, op, Case(*inputs, (), activation_mode="Relu"))["output0"]
    np.testing.assert_allclose(fused, np.maximum(plain, 0), atol=1e-5)
    assert outcome(worker, op, Case(*inputs, (), activation_mode="Tanh")) == "INVALID_ARGUMENT"
