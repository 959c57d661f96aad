"""The ops that TensorFlow's graph optimiser makes from element-wise ones."""

import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, cases

COMPOSABLE = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Exp Expm1 Floor Inv Log Log1p Neg Reciprocal Relu
Relu6 Rint Round Rsqrt Selu Sigmoid Sin Sinh Sqrt Square Tan Tanh"""


@cases("_UnaryOpsComposition")
def compositions(op):
    for name in COMPOSABLE.split():
        yield Case(op.values(tf.float32, (37,), -2, 2), op_names=["Neg", name])
    for dtype in op.types():
        yield Case(op.values(dtype, (2500,)), op_names=["Abs", "Neg", "Exp", "Log1p"])
        yield Case(op.special_values(dtype), op_names=["Square", "Sqrt"])
    for shape in [*SHAPES, (90_001,)]:
        yield Case(op.values(tf.float32, shape), op_names=["Tanh", "Square", "Sigmoid"])
    for names in (["Exp"], [], ["Exp", "IsNan"], ["Add"]):
        yield Case(np.float32([1]), op_names=names)


@cases("_MklSwish", "_MklFusedMish")
def fused_activations(op):
    yield Case(np.float32([np.nan, 0, 200, -200, 1e30]))
    for shape in [*SHAPES, (90_001,)]:
        yield Case(op.values(tf.float32, shape, -30, 30))


@cases("_MklLayerNorm")
def layer_norm(op):
    for shape in [(5, 7), (2, 3, 37), (1, 1), (300, 301)]:
        inputs = [op.values(tf.float32, size) for size in (shape, shape[-1:], shape[-1:])]
        yield Case(*inputs)
        yield Case(*inputs, epsilon=0.5)
    for shapes in [((3,), (3,), (3,)), ((2, 3), (3,), (2,)), ((2, 3), (1, 3), (1, 3))]:
        yield Case(*(op.values(tf.float32, shape) for shape in shapes))
    yield Case(*(op.values(tf.float32, shape) for shape in ((2, 3), (2,), (2,))), refused_with="INVALID_ARGUMENT")


@cases("_TensorToHashBucketFast")
def hashed_integers(op):
    for dtype in (tf.int8, tf.int16, tf.int32, tf.int64):  # stock lists the unsigned types, but refuses them
        yield Case(op.special_values(dtype), num_buckets=1 << 40)
    for shape in [(), (0,), (3, 5)]:
        yield Case(op.values(tf.int64, shape, -1e12, 1e12), num_buckets=7)
