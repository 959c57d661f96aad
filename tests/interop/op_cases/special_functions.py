"""Error, gamma, beta and Bessel functions."""

import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, cases
from op_cases.arithmetic import BROADCASTS

BESSELS = [f"Bessel{kind}" for kind in ("I0", "I1", "I0e", "I1e", "J0", "J1", "K0", "K1", "K0e", "K1e", "Y0", "Y1")]


@cases("Erf", "Erfc", "Erfinv", "Ndtri", "Lgamma", "Digamma", *BESSELS)
def unary(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (301,), -1, 1))
        yield Case(op.values(dtype, (301,), -8, 50))
        special = op.special_values(dtype)
        # Y1 of 0 is minus infinity, but stock has NaN in all types except float64.
        yield Case(special[special != 0] if op.name == "BesselY1" and dtype != tf.float64 else special)
    yield Case(np.float64([1e-300, 1e-20, 1e-10, 1e-8, 1e-3, 1 - 2**-40, 600, 1e6]))
    for shape in SHAPES:
        yield Case(op.values(tf.float32, shape, 0, 1))


@cases("Polygamma", "Zeta", "Igamma", "Igammac")
def binary(op):
    def first(dtype, shape, high=9):
        values = op.values(dtype, shape, -1, high)
        return np.floor(values) if op.name == "Polygamma" else values

    for dtype in op.types():
        yield Case(first(dtype, (300,)), op.values(dtype, (300,), 0.1, 12))
        edges = np.array([np.nan, -2.25, -1, 0, 0.5, 1, 2, 3], dtype.as_numpy_dtype)
        yield Case(edges[:, np.newaxis], np.append(edges, edges.dtype.type(np.inf)))
    yield Case(first(tf.float64, (300,), 60), op.values(tf.float64, (300,), 0.5, 60))
    for left, right in [(shape, shape) for shape in SHAPES] + BROADCASTS[:-1]:
        yield Case(first(tf.float32, left), op.values(tf.float32, right, 0.1, 12))


@cases("IgammaGradA", "RandomGammaGrad")
def gamma_slopes(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (300,), 0.05, 9), op.values(dtype, (300,), 0.01, 12), tolerance=10)
        edges = np.array([np.nan, -1, 0, 0.5, 1, 2, 3, 7], dtype.as_numpy_dtype)
        yield Case(edges[1:, np.newaxis], edges, tolerance=10)
    yield Case(op.values(tf.float64, (300,), 20, 60), op.values(tf.float64, (300,), 20, 60), tolerance=10)
    for left, right in [(shape, shape) for shape in SHAPES] + BROADCASTS[:-1]:
        yield Case(op.values(tf.float32, left, 0.1, 4), op.values(tf.float32, right, 0.1, 4), tolerance=10)


@cases("Betainc")
def incomplete_beta(op):
    def case(dtype, a, b, x, high=8):
        return Case(op.values(dtype, a, 0.1, high), op.values(dtype, b, 0.1, high), op.values(dtype, x, 0, 1))

    for dtype in op.types():
        yield case(dtype, (300,), (300,), (300,))
        edges = np.array([np.nan, -1, 0, 0.5, 1, 2], dtype.as_numpy_dtype)
        yield Case(*np.meshgrid(edges, edges, edges))
    yield case(tf.float64, (300,), (300,), (300,), high=200)
    mixed = [((), (), (3,)), ((3,), (), ()), ((), (2, 2), (2, 2)), ((3,), (), (1,)), ((), (3,), (2,)), ((1,), (3,), ())]
    for shapes in [(shape,) * 3 for shape in SHAPES] + mixed:
        yield case(tf.float32, *shapes)
