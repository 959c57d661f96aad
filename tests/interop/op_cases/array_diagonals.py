import itertools

import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, cases

ALIGNMENTS = ["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"]
BANDS = [0, [1], -2, [-1, 1], [-2, 3], [1, 3], [-2, -1], [2, 2]]
BAD_BANDS = [[1, 0], 9, [-9, 0], [0, 1, 2], [[0]], np.int32([])]


def options(op):
    return [{}, *({"align": align} for align in ALIGNMENTS if op.name.endswith("V3"))]


def packed_shape(rows, columns, k):
    lower, upper = np.ravel(k)[[0, -1]]
    return (*[upper - lower + 1] * int(upper > lower), min(rows + min(upper, 0), columns - max(lower, 0)))


@cases("Diag", "DiagPart")
def whole_diagonals(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (3, 3)))
    for shape in (*SHAPES[:-1], (2, 3, 2, 3), (0, 0), (2, 2, 2)):
        yield Case(op.values(tf.float32, shape))


@cases("MatrixDiag", "MatrixDiagPart")
def main_diagonals(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (2, 3, 4)))
    for shape in SHAPES:
        yield Case(op.values(tf.float32, shape))


@cases("MatrixSetDiag")
def set_main_diagonals(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (2, 3, 4)), op.values(dtype, (2, 3)))
    for shapes in (((4, 3), (3,)), ((2, 0, 3), (2, 0)), ((3, 3), (2,)), ((2, 3, 3), (3,)), ((3,), ())):
        yield Case(*(op.values(tf.float32, shape) for shape in shapes))


@cases("MatrixDiagPartV2", "MatrixDiagPartV3")
def read_bands(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (2, 3, 4)), [-1, 2], op.values(dtype, ()))
    for k, attrs, shape in itertools.product(BANDS, options(op), ((2, 3, 4), (6, 4))):
        yield Case(op.values(tf.float32, shape), k, 9.0, **attrs)
    for k in BAD_BANDS:
        yield Case(op.values(tf.float32, (3, 4)), k, 9.0)
    for shape in SHAPES:
        yield Case(op.values(tf.float32, shape), 0, 9.0)
    yield Case(op.values(tf.float32, (300, 40, 40)), [-30, 30], 9.0)
    yield Case([[1.0]], 0, [1.0, 2.0])


@cases("MatrixSetDiagV2", "MatrixSetDiagV3")
def set_bands(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (2, 3, 4)), op.values(dtype, (2, 4, 3)), [-1, 2])
    for k, attrs, shape in itertools.product(BANDS, options(op), ((3, 4), (6, 4))):
        yield Case(op.values(tf.float32, (2, *shape)), op.values(tf.float32, (2, *packed_shape(*shape, k))), k, **attrs)
    for k in [*BAD_BANDS, [0, 1], -1]:
        yield Case(op.values(tf.float32, (3, 4)), op.values(tf.float32, (3,)), k)
    yield Case(np.zeros((2, 0, 3)), np.zeros((2, 0)), 0)


@cases("MatrixDiagV2", "MatrixDiagV3")
def new_bands(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (2, 4, 3)), [-1, 2], -1, -1, op.values(dtype, ()))
    for k, attrs in itertools.product(BANDS, options(op)):
        yield Case(op.values(tf.float32, (2, *packed_shape(3, 4, k))), k, 3, 4, 9.0, **attrs)
    for k, rows, columns in itertools.product((1, [-3, -1]), (-1, 2, 3, 5), (-1, 2, 4, -2)):
        yield Case(op.values(tf.float32, (3, 2)), k, rows, columns, 9.0)
    for k in BAD_BANDS:
        yield Case(op.values(tf.float32, (3, 4)), k, -1, -1, 9.0)
    for shape in SHAPES:
        yield Case(op.values(tf.float32, shape), 1, -1, -1, 9.0)
    yield Case(op.values(tf.float32, (6, 2)), [0, 5], -1, -1, 9.0)
    yield Case([1.0], 0, [1], 1, 0.0)
    yield Case([1.0], 0, 1, 1, [0.0, 1.0])
    yield Case([1.0, 2.0], [0, 1], -1, -1, 0.0, refused_with="INVALID_ARGUMENT")


@cases("MatrixBandPart")
def band_parts(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (2, 3, 4)), 1, 0)
    for lower, upper, shape in itertools.product((-1, 0, 1, 6), (-2, 0, 2, 6), ((2, 6, 3), (3, 6))):
        yield Case(op.values(tf.float32, shape), np.int64(lower), np.int64(upper))
    for shape in SHAPES:
        yield Case(op.values(tf.float32, shape), 0, 0)
    yield Case([[1.0]], [0, 0], 0)
