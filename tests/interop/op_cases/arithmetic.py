import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, cases

BROADCASTS = [((), (7,)), ((7,), ()), ((4, 1), (3,)), ((2, 1, 3), (2, 5, 1)), ((0, 3), (1, 3)), ((1, 1), (1,)),
              ((2, 3), (2,)), ((900, 1), (1, 701))]  # fmt: skip


@cases("Add", "AddV2", "Sub", "Mul", "RealDiv", "Minimum", "Maximum")
def binary(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (300,)), op.values(dtype, (300,)))
        yield Case(op.values(dtype, ()), op.values(dtype, (2, 9)))
        if dtype.is_floating or dtype.is_integer:
            yield Case(op.special_values(dtype)[:, np.newaxis], op.special_values(dtype))
    for left, right in [(shape, shape) for shape in SHAPES] + BROADCASTS:
        yield Case(op.values(tf.float32, left), op.values(tf.float32, right))


@cases("Neg", "Square", "Sqrt", "Rsqrt")
def unary(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (300,)))
        if not dtype.is_complex:
            yield Case(op.special_values(dtype))
    for shape in [*SHAPES, (600_001,)]:
        yield Case(op.values(tf.float32, shape))


@cases("UnsortedSegmentSum")
def unsorted_segments(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (5, 3)), [3, 0, -1, 3, 1], 4)
    data = op.values(tf.float32, (2, 3, 4))
    for ids, segments in (([[0, 1, 0], [2, 2, 2]], 3), (np.int64(1), 2), ([0, 2], 2), ([0, 1, 1], 2), ([0, 0], -1)):
        yield Case(data, ids, np.int64(segments))
    yield Case(data[:0], np.int32([]), 2)
    yield Case(op.values(tf.float32, (20_000, 40)), op.random.integers(3000, size=20_000), 3000)
