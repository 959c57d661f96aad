"""Gradients of activations, biases, softmax and losses."""

import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, cases


@cases("ReluGrad", "Relu6Grad", "LeakyReluGrad", "EluGrad", "SeluGrad", "SoftplusGrad", "SoftsignGrad",
       "ReciprocalGrad", "InvGrad", "SqrtGrad", "RsqrtGrad", "TanhGrad", "SigmoidGrad")  # fmt: skip
def gradients(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (300,), -8, 8), op.values(dtype, (300,), -8, 8))
        if not dtype.is_complex:
            special = op.special_values(dtype)
            yield Case(*np.meshgrid(special, np.append(special, np.array(6, special.dtype))))
    for left, right in [(s, s) for s in [*SHAPES, (90_001,)]] + [
        ((2, 3), (3, 2)),
        ((3,), ()),
        ((), (1,)),
        ((2,), (3,)),
    ]:
        yield Case(op.values(tf.float32, left), op.values(tf.float32, right))


@cases("LeakyRelu", "LeakyReluGrad")
def slopes(op):
    for dtype in op.types():
        for alpha in (0.0, -0.3, 2.5):
            yield Case(*(op.values(dtype, (41,)) for _ in op.definition.input_arg), alpha=alpha)


BIASED_SHAPES = [
    (5, 7),
    (3, 1),
    (2, 3, 4),
    (2, 3, 4, 5),
    (2, 3, 1, 2, 3),
    (0, 3),
    (3, 0),
    (2, 3, 0),
    (301, 601),
    (3, 300, 2),
]


def formats(op):
    return [({}, -1)] if op.name == "BiasAddV1" else [({}, -1), ({"data_format": "NCHW"}, 1)]


@cases("BiasAdd", "BiasAddV1")
def bias_add(op):
    for attrs, axis in formats(op):
        for dtype in op.types():
            yield Case(op.values(dtype, (2, 3, 3)), op.values(dtype, (3,)), **attrs)
        for shape in BIASED_SHAPES:
            yield Case(op.values(tf.float32, shape), op.values(tf.float32, (shape[axis],)), **attrs)
        for value, bias in [((3,), (3,)), ((), ()), ((2, 3), (1,)), ((2, 3), (1, 3)), ((2, 3), ()), ((2, 3, 4), (2,))]:
            yield Case(op.values(tf.float32, value), op.values(tf.float32, bias), **attrs)
    yield Case(op.special_values(tf.float32)[np.newaxis], op.special_values(tf.float32)[::-1])


@cases("BiasAddGrad")
def bias_add_grad(op):
    for attrs, _ in formats(op):
        for dtype in op.types():
            yield Case(op.values(dtype, (2, 3, 3)), **attrs)
        for shape in [*BIASED_SHAPES, (3,), ()]:
            yield Case(op.values(tf.float32, shape, -1, 2), **attrs)
    yield Case(np.stack([op.special_values(tf.float32), op.special_values(tf.float32)[::-1]]))


@cases("L2Loss")
def l2_loss(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (11,)))
        yield Case(op.special_values(dtype))
        yield Case(op.special_values(dtype)[1:])
    for shape in [*SHAPES, (16_384,), (1_100_001,)]:
        yield Case(op.values(tf.float32, shape))


MATRICES = [(1, 1), (0, 3), (5, 7), (3000, 2), (70, 1301), (2, 0)]
EXTREME_LOGITS = [[1e4, -1e4, 0], [-1e30, -1e30, -1e30], [-np.inf, 0, 1], [np.inf, 0, 1], [0, np.nan, 1], [-np.inf] * 3]


@cases("Softmax", "LogSoftmax")
def softmax(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (9, 5)))
    for shape in SHAPES + MATRICES:
        yield Case(op.values(tf.float32, shape, -30, 30))
    for dtype in (np.float32, np.float64):
        yield Case(dtype(EXTREME_LOGITS))


@cases("SoftmaxCrossEntropyWithLogits")
def dense_cross_entropy(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (9, 5)), op.values(dtype, (9, 5), 0, 1))
    broadcasts = [((4, 3), (3,)), ((1, 3), (4, 1)), ((), (2, 3)), ((3,), (3,)), ((2, 3), (3, 2)), ((2, 2, 2), (2, 2))]
    for left, right in [(shape, shape) for shape in MATRICES] + broadcasts:
        yield Case(op.values(tf.float32, left, -30, 30), op.values(tf.float32, right, 0, 1))
    for labels in ([0, 1, 0], [1, 0, 0]):
        yield Case(np.float32(EXTREME_LOGITS), np.float32(labels))


@cases("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (9, 5)), op.values(tf.int32, (9,), 0, 5))
    for rows, classes in MATRICES:
        yield Case(op.values(tf.float32, (rows, classes), -30, 30), op.values(tf.int64, (rows,), 0, classes))
    for label in (0, 1):
        yield Case(np.float32(EXTREME_LOGITS), np.full(len(EXTREME_LOGITS), label))
    for labels in ([0, 3], [-1, 0], [0], [[0], [1]], 0, [0, 2**40]):
        yield Case(op.values(tf.float32, (2, 3)), np.int64(labels))
    yield Case(op.values(tf.float32, (3,)), np.int64([0, 0, 0]))
