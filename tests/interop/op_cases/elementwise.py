"""Element-wise maths, comparisons and logic."""

import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, cases
from op_cases.arithmetic import BROADCASTS

PAIRS = [(shape, shape) for shape in SHAPES] + BROADCASTS[:-1] + [((300, 1), (1, 301))]
LARGE = (90_001,)


def main_type(op):
    return op.types()[0]


@cases("Abs", "Sign", "Reciprocal", "Inv", "Exp", "Expm1", "Log", "Log1p", "Sigmoid", "Sin", "Cos", "Tan", "Asin",
       "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "Floor", "Ceil", "Rint", "Round", "IsNan",
       "IsInf", "IsFinite", "Invert", "PopulationCount", "Conj", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu",
       "Softplus", "Softsign")  # fmt: skip
def unary(op):
    # Stock's Round turns every integer into 0; test_elementwise.py has that case.
    for dtype in (t for t in op.types() if not (op.name == "Round" and t.is_integer)):
        yield Case(np.concatenate([op.values(dtype, (300,), -8, 8), op.values(dtype, (101,), -1, 1)]))
        if not dtype.is_complex:
            yield Case(op.special_values(dtype))
    for shape in [*SHAPES, LARGE]:
        yield Case(op.values(main_type(op), shape))


@cases("Exp", "Expm1", "Log", "Log1p", "Sigmoid", "Tanh", "Softplus", "Elu", "Selu", "Floor", "Ceil", "Rint", "Round")
def extremes_and_halves(op):
    for dtype in (np.float32, np.float64):
        magnitudes = dtype([1e-30, 0.5, 1.5, 2.5, 20, 80, 200, 1e4, 2**23 - 0.5, 1e20, 2e38])
        yield Case(np.concatenate([magnitudes, -magnitudes]))


@cases("Real", "Imag", "Angle", "ComplexAbs")
def parts_of_complex(op):
    for dtype in op.types():
        for shape in SHAPES:
            yield Case(op.values(dtype, shape), Tout=dtype.real_dtype)
        yield Case(
            np.array([0, -1, 1j, complex(np.inf, 1), complex(1, np.nan)], dtype.as_numpy_dtype), Tout=dtype.real_dtype
        )


@cases("Complex")
def complex_from_parts(op):
    for left, right in PAIRS:
        yield Case(op.values(tf.float32, left), op.values(tf.float32, right))
    yield Case(op.values(tf.float64, (3, 1)), op.values(tf.float64, (4,)), Tout=tf.complex128)
    yield Case(np.float32([1, 2]), np.float32([np.nan, np.inf]))
    yield Case(np.float32(1), np.float32(2), Tout=tf.complex128)


def without_zeros(values):
    return np.where(values == 0, np.ones_like(values), values)


@cases("Div", "FloorDiv", "TruncateDiv", "FloorMod", "Mod", "TruncateMod", "Pow", "SquaredDifference", "Xlogy",
       "Xlog1py", "Xdivy", "DivNoNan", "MulNoNan", "Atan2", "NextAfter", "BitwiseAnd", "BitwiseOr", "BitwiseXor",
       "LeftShift", "RightShift", "Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual")  # fmt: skip
def binary(op):
    for dtype in op.types():
        x, y = op.values(dtype, (300,)), op.values(dtype, (300,))
        y[::7] = x[::7]
        yield Case(x, y)
        if dtype.is_integer:  # once more, without what divisions and powers refuse
            y = (
                op.values(dtype, (300,), 1, 70)
                if op.name == "Pow"
                else without_zeros(op.values(dtype, (300,), -70, 70))
            )
            x = op.values(dtype, (300,), -120, 120)
            yield Case(x, y)
            extremes = np.append(op.special_values(dtype), np.array(-1).astype(x.dtype))
            yield Case(extremes[:, np.newaxis], without_zeros(extremes))
        elif dtype.is_floating:
            yield Case(op.special_values(dtype)[:, np.newaxis], op.special_values(dtype))
        yield Case(x[:1].reshape(()), y[:18].reshape(2, 9))
        yield Case(x[:18], y[:1].reshape(()))
    for left, right in PAIRS:
        yield Case(op.values(main_type(op), left), op.values(main_type(op), right))


@cases("Div", "FloorDiv", "TruncateDiv", "FloorMod", "Mod", "TruncateMod", "Pow")
def bad_integers_matter_only_if_used(op):
    yield Case(np.int32([]), np.int32([0]))
    yield Case(np.int32([]), np.int32(-1))
    yield Case(np.int64([4, 5]), np.int64(0))
    yield Case(np.int64([1, 1]), np.int64([2, -1]))


@cases("Xlogy", "Xlog1py", "Xdivy", "DivNoNan", "MulNoNan")
def complex_zeros(op):
    values = np.complex64([0, -1, 2j])
    x, y = (values, np.complex64(0)) if op.name.endswith("NoNan") else (np.complex64(0), values)
    yield Case(x, y)


@cases("Equal", "NotEqual")
def shapes_that_may_differ(op):
    for left, right in [((2, 3), (2,)), ((0,), (2,)), ((2, 1), (3,)), ((), ())]:
        for dtype in (tf.int32, tf.string):
            yield Case(op.values(dtype, left), op.values(dtype, right), incompatible_shape_error=False)
    yield Case(np.array([b"", b"a", b"a\0", b"ab"], object).reshape(4, 1), np.array([b"", b"a", b"a\0b"], object))


@cases("LogicalAnd", "LogicalOr")
def logical(op):
    for left, right in PAIRS:
        yield Case(op.values(tf.bool, left), op.values(tf.bool, right))


@cases("LogicalNot")
def logical_not(op):
    for shape in SHAPES:
        yield Case(op.values(tf.bool, shape))


@cases("ApproximateEqual")
def approximately_equal(op):
    for dtype in op.types():
        for shape in [*SHAPES, LARGE]:
            x = op.values(dtype, shape)
            yield Case(x, x + op.values(dtype, shape, -2e-5, 2e-5))
        yield Case(op.special_values(dtype), op.special_values(dtype))
    yield Case(np.float32([1, 1]), np.float32([1, 2]))
    yield Case(np.float32([1, 1]), np.float32(1))
    for tolerance in (0.0, 0.5, -1.0):
        case = Case(np.float32([1, 1, 1, 1]), np.float32([1, 1.25, 1.5, 2]))
        case.attrs["tolerance"] = tolerance  # the op's attr, which Case would take for its own argument
        yield case


@cases("ClipByValue")
def clip(op):
    for dtype in op.types():
        for low, high in [((), ()), ((300,), ()), ((), (300,)), ((300,), (300,))]:
            yield Case(op.values(dtype, (300,)), op.values(dtype, low, -3, 1), op.values(dtype, high, 0, 3))
    for shape in [*SHAPES, LARGE]:
        yield Case(op.values(tf.float32, shape), np.float32(-1), op.values(tf.float32, shape))
    special = op.special_values(tf.float32)
    for low, high in [(-0.5, 0.5), (np.nan, 0.5), (-0.5, np.nan), (1, -1)]:
        yield Case(special, np.float32(low), np.float32(high))
    yield Case(special, special[:1], np.float32(1))
    yield Case(np.float32(0), np.float32(1), special)


@cases("Bucketize")
def bucketize(op):
    boundaries = [-2.0, -0.5, 0.0, 1.0, 1.0, 3.0]
    for dtype in op.types():
        yield Case(op.values(dtype, (300,)), boundaries=boundaries)
        yield Case(op.special_values(dtype), boundaries=boundaries)
    for shape in [*SHAPES, LARGE]:
        yield Case(op.values(tf.float32, shape), boundaries=boundaries)
    yield Case(np.int64([2**25 - 1, 2**25 - 3]), boundaries=[2.0**25])
    yield Case(np.float64([0.1]), boundaries=[0.1])
    yield Case(np.float32([1, 2]), boundaries=[])
    yield Case(np.float32([1, 2]), boundaries=[2.0, 1.0])


@cases("AddN")
def add_n(op):
    for dtype in op.types():
        yield Case(tuple(op.values(dtype, (2500,), 0, 4) for _ in range(3)))
    for count, shape in zip([2, 3, 1, 9, 2, 20, 4, 5], [*SHAPES, LARGE], strict=True):
        yield Case(tuple(op.values(tf.float32, shape) for _ in range(count)))
    special = op.special_values(tf.float32)
    yield Case((special, special[::-1], -special))
    yield Case((special, special, special[:1]))
    yield Case((special, special[np.newaxis]))
