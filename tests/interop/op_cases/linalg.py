import itertools

import numpy as np
import tensorflow as tf

from harness.differential import Case, cases

# m, k and n for each path: empty, tiny, vectors on either side, BLAS, several tiles and threads.
SIZES = [(0, 3, 2), (3, 0, 2), (3, 2, 0), (1, 1, 1), (2, 3, 4), (1, 70, 9), (9, 70, 1), (1, 700, 1), (37, 19, 23),
         (1030, 3, 20), (20, 3, 1030), (210, 300, 190)]  # fmt: skip


def products(op, dtype, size, batches=((), ()), flips=None, **attrs):
    m, k, n = size
    names = ("transpose_a", "transpose_b") if "Batch" not in op.name else ("adj_x", "adj_y")
    for flip_x, flip_y in flips or itertools.product((False, True), repeat=2):
        x = op.values(dtype, (*batches[0], *((k, m) if flip_x else (m, k))), -2, 2)
        y = op.values(dtype, (*batches[1], *((n, k) if flip_y else (k, n))), -2, 2)
        yield Case(x, y, tolerance=5, **dict(zip(names, (flip_x, flip_y))), **attrs)


@cases("MatMul")
def matmuls(op):
    for dtype in op.types():
        yield from products(op, dtype, (9, 5, 11))
    for dtype, size in itertools.product((tf.float32, tf.complex128), SIZES):
        yield from products(op, dtype, size)
    for size in ((1, 70, 9), (9, 70, 1)):
        yield from products(op, tf.float64, size, grad_a=True)
    special = op.special_values(tf.float32)
    for width in (1, 7):
        yield Case(np.tile(special[:, np.newaxis], (9, 2)), np.tile(special[-width:], (2, 9)))
    yield Case([[1.0, 2.0]], [[1.0, 2.0]])
    yield Case([1.0], [[1.0]])


@cases("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmuls(op):
    def output(dtype):
        return {"Tout": dtype} if op.name == "BatchMatMulV3" else {}

    for dtype in op.types("Tout" if op.name == "BatchMatMulV3" else "T"):
        yield from products(op, dtype, (9, 5, 11), ((2,), (2,)), [(False, True), (True, False)], **output(dtype))
    for batches in (((), ()), ((0,), (0,)), ((3,), ()), ((), (3,)), ((2, 1), (3,)), ((1, 3, 1), (2, 1, 2)),
                    ((2,), (3,)), ((2, 3), (1, 1)), ((1,), (0,))):  # fmt: skip
        yield from products(op, tf.float32, (4, 9, 8), batches, [(False, False), (True, True)], **output(tf.float32))
    yield from products(op, tf.float32, (110, 120, 130), ((3,), (3,)), **output(tf.float32))
    yield Case([1.0], [1.0], **output(tf.float32))
    yield Case([[[1.0, 2.0]]], [[[1.0, 2.0]]], **output(tf.float32))


@cases("BatchMatMulV3")
def mixed_matmuls(op):
    for x, y in itertools.product((tf.int8, tf.uint8), repeat=2):
        yield Case(op.values(x, (2, 3, 9), -99, 99), op.values(y, (9, 4), -99, 99), Tout=tf.int32)
    yield Case(op.values(tf.bfloat16, (3, 9)), op.values(tf.int8, (9, 4)), Tout=tf.bfloat16)
