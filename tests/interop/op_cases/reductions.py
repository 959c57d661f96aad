import itertools

import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, cases

# Shapes and axes that take each path: runs, columns, several tiles, chunks, several passes, and threads.
LARGE = [((700_001,), [0]), ((3000, 131), [1]), ((3000, 131), [0]), ((3, 70_001), [1]), ((5, 2100), [0]),
         ((70, 90, 33), [1]), ((70, 90, 33), [0, 2]), ((50_001, 3), [0]), ((2, 600, 1100), [1])]  # fmt: skip


def terms(op, dtype, shape):
    """Values whose result depends on every one of them, and neither overflows nor settles at once."""
    if op.name in ("All", "Any"):
        return (op.random.random(shape) < 0.7 / max(*shape, 1, 1)) == (op.name == "Any")
    if op.name == "Prod" and dtype.is_floating:
        return op.values(dtype, shape, 0.999, 1.001) if np.prod(shape) > 999 else op.values(dtype, shape, -2, 2)
    return op.values(dtype, shape)


@cases("Sum", "Mean", "Prod", "Min", "Max", "EuclideanNorm", "All", "Any")
def reductions(op):
    logical = op.name in ("All", "Any")
    for dtype in [tf.bool] if logical else op.types():
        for axes in ([0], [1], [0, 2], [-1]):
            yield Case(terms(op, dtype, (2, 3, 4)), axes, tolerance=4)
        yield Case(terms(op, dtype, (0, 2)), [0])
        if op.name != "EuclideanNorm" or not dtype.is_integer:
            yield Case(terms(op, dtype, (2, 37)), [1], tolerance=8)
        if dtype.is_floating or (dtype.is_integer and op.name != "EuclideanNorm"):
            pairs = np.array(list(itertools.product(op.special_values(dtype), repeat=2)))
            yield Case(pairs, [1])
            yield Case(pairs.T, [0])
    dtype = tf.bool if logical else tf.float32
    for shape in SHAPES:
        for axes in (np.int32([]), np.arange(len(shape)), 0, [-1]):
            yield Case(terms(op, dtype, shape), axes, keep_dims=len(shape) == 2)
    for axes in itertools.combinations(range(5), 3):
        yield Case(terms(op, dtype, (2, 3, 2, 4, 3)), list(axes), keep_dims=True)
    for axes in ([2], [-3], [0, 0], [1, -1], [[0], [1]]):
        yield Case(terms(op, dtype, (2, 3)), axes)
    for shape, axes in LARGE:
        yield Case(terms(op, tf.bool if logical else tf.float64, shape), axes, tolerance=10)
    if op.name in ("Min", "Max"):
        yield Case(np.where(np.eye(40, 50), np.float32(np.nan), op.values(dtype, (40, 50)))[::-1].T, [1])
    if op.name in ("Sum", "Mean"):
        yield Case(op.values(tf.int16, (3, 70_001)), [1])
        yield Case(op.values(tf.float32, (3000, 131), 0, 1), [0])
