"""Sets in dense and sparse tensors, and the softmax of a sparse one."""

import itertools

import numpy as np
import tensorflow as tf

from harness.differential import Case, cases
from op_cases.sparse_tensors import REFUSED, SHAPES, assorted, malformed, out_of_bounds, sparse


@cases("DenseToDenseSetOperation", "DenseToSparseSetOperation", "SparseToSparseSetOperation")
def operations(op):
    def case(left, right, dtype=tf.int32, operation="union", shuffled=False):
        inputs = []
        for kind, shape in zip(op.name.split("To"), (left, right)):
            is_dense = kind.startswith("Dense")
            inputs += [op.values(dtype, shape)] if is_dense else sparse(op, shape, dtype, 0.6, shuffled)
        return Case(*inputs, set_operation=operation)

    for dtype, operation in itertools.product(op.types(), ("a-b", "b-a", "intersection", "union")):
        yield case((5, 6), (5, 4), dtype, operation)
    for shape in [*SHAPES, (3, 0)]:
        yield case(shape, (*shape[:-1], 2))
    yield case((2, 3), (3, 3))
    yield case((2, 3), (2, 1, 3))
    yield case((2, 3), (2, 3), operation="xor")
    yield case((5, 6), (5, 4), shuffled=True)


@cases("SetSize")
def sizes(op):
    for dtype in op.types():
        yield Case(*sparse(op, (5, 9), dtype, 0.7))
    for shape in SHAPES:
        yield Case(*sparse(op, shape, tf.int32))
    yield Case(*sparse(op, dtype=tf.int32, shuffled=True))
    for indices, values, shape in (*malformed(op), *out_of_bounds(op)):
        yield Case(indices, values.astype(np.int32), shape, **REFUSED)


@cases("SparseSoftmax")
def softmax(op):
    for inputs in (*assorted(op), sparse(op, shuffled=True)):
        yield Case(*inputs)
    yield Case(np.int64([[0, 0], [0, 1], [1, 0], [1, 1]]), np.float32([900, 899, np.nan, 1]), np.int64([2, 2]))
    for inputs in malformed(op):
        yield Case(*inputs, **REFUSED)
