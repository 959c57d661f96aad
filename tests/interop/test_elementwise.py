"""Element-wise ops where stock TensorFlow cannot be the judge."""

import numpy as np
import pytest

from harness.differential import Case, Op, outcome


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_round_leaves_integers_alone(worker, dtype):
    values = dtype([np.iinfo(dtype).min, -3, 0, 7, np.iinfo(dtype).max])
    np.testing.assert_array_equal(outcome(worker, Op("Round"), Case(values))["output0"], values)


def test_broadcasts_may_alternate_over_more_than_five_axes(worker):
    op = Op("Less")
    x, y = op.values(np.float32, (2, 1) * 4), op.values(np.float32, (1, 3) * 4)
    np.testing.assert_array_equal(outcome(worker, op, Case(x, y))["output0"], x < y)
