"""Factorisations, inverses and linear systems."""

import itertools

import numpy as np
import tensorflow as tf

from harness.differential import Case, cases

SQUARES = [(1, 1), (0, 0), (0, 3, 3), (2, 0, 0), (37, 37), (2, 1, 3, 2, 2)]
NOT_SQUARE = [(), (3,), (2, 3)]


def adjoint(matrices):
    return np.swapaxes(matrices, -1, -2).conj()


def well_conditioned(op, dtype, shape):
    """Positive definite for Cholesky. Otherwise it is not symmetric, and its rows need pivoting."""
    size = shape[-1]
    noise = op.values(dtype, shape, -1, 1) / max(size, 1)
    if op.name == "Cholesky":
        return (noise @ adjoint(noise) + np.eye(size)).astype(noise.dtype)
    order = np.arange(size) if "Triangular" in op.name else op.random.permutation(size)
    return (noise / 2 + np.eye(size)[order]).astype(noise.dtype)


def flag_settings(op):
    flags = [attr.name for attr in op.definition.attr if attr.type == "bool"]
    return [dict(zip(flags, values)) for values in itertools.product((False, True), repeat=len(flags))]


@cases("Cholesky", "MatrixInverse", "MatrixDeterminant", "LogMatrixDeterminant")
def of_one_matrix(op):
    for dtype, attrs in itertools.product(op.types(), flag_settings(op)):
        yield Case(well_conditioned(op, dtype, (2, 5, 5)), **attrs)
    for shape in SQUARES:
        yield Case(well_conditioned(op, tf.float32, shape))
    for shape in NOT_SQUARE:
        yield Case(op.values(tf.float32, shape))
    # Where Cholesky fails, stock leaves the upper half unset.
    essence = (lambda outputs: {"lower": np.tril(outputs["output0"])}) if op.name == "Cholesky" else dict
    yield Case(np.float32([[[1, 2], [2, 4]], [[2, 9], [1, 3]]]), essence=essence)
    yield Case(np.float32([[1, 2], [2, -4]]), essence=essence)


@cases("MatrixSolve", "MatrixTriangularSolve")
def systems(op):
    def case(left, right, dtype=tf.float32, **attrs):
        return Case(well_conditioned(op, dtype, left), op.values(dtype, right), **attrs)

    for dtype, attrs in itertools.product(op.types(), flag_settings(op)):
        yield case((2, 5, 5), (2, 5, 3), dtype, **attrs)
    for shape, columns in itertools.product(SQUARES, (0, 1, 40)):
        yield case(shape, (*shape[:-1], columns))
    for left, right in [((3, 3), (4, 1)), ((2, 3, 3), (3, 3, 1)), ((3, 3), (3,)), ((2, 1, 3, 3), (4, 3, 2))]:
        yield case(left, right)
    yield Case(np.ones((2, 3), np.float32), np.ones((2, 1), np.float32))
    yield Case(np.float32([[0, 0], [1, 4]]), np.ones((2, 1), np.float32))
    yield Case(np.float32([[2, 0], [1, 4]]), np.float32([[np.nan, 1], [1, 2]]))


def projectors(*bases):
    """Vectors are fixed only up to their phase, which the product of a pair does not have."""

    def essence(outputs):
        left, right = (outputs[f"output{index}"] for index in bases)
        shapes = {"shapes": np.array([*left.shape, *right.shape])}
        if left.ndim < 2:
            return {"values": outputs["output0"]} | shapes
        count = outputs["output0"].shape[-1]
        products = left[..., :, None, :count] * right[..., None, :, :count].conj()
        return {"values": outputs["output0"], "products": products, "unit": adjoint(left) @ left} | shapes

    return essence


@cases("SelfAdjointEigV2")
def eigenpairs(op):
    def case(dtype, shape, **attrs):
        spread = well_conditioned(op, dtype, shape) + np.diag(np.arange(shape[-1]) * 4)
        return Case(spread.astype(dtype.as_numpy_dtype), essence=projectors(1, 1), tolerance=4, **attrs)

    for dtype, attrs in itertools.product(op.types(), flag_settings(op)):
        yield case(dtype, (2, 4, 4), **attrs)
    for shape in SQUARES:
        yield case(tf.float64, shape)
    for shape in NOT_SQUARE:
        yield Case(op.values(tf.float32, shape))
    yield Case(np.float32([[1, 2], [np.nan, 3]]))


@cases("Svd")
def singular_triples(op):
    for dtype, shape, attrs in itertools.product(op.types(), [(2, 5, 3), (2, 4)], flag_settings(op)):
        yield Case(op.values(dtype, shape), essence=projectors(1, 2), tolerance=4, **attrs)
    for shape, full in itertools.product([*SQUARES, (0, 3), (3, 0), (90, 4)], (False, True)):
        yield Case(op.values(tf.float64, shape), essence=projectors(1, 2), tolerance=10, full_matrices=full)
    yield Case(np.float32([1, 2]))
    yield Case(np.float32([[1, 2], [np.nan, 3]]), compute_uv=False, essence=projectors(1, 2))


@cases("SparseMatMul")
def hinted_products(op):
    for left, right, attrs in itertools.product(op.types("Ta"), op.types("Tb"), flag_settings(op)[::5]):
        yield Case(op.values(left, (5, 5)).round(), op.values(right, (5, 5)).round(), **attrs)
    for left, right in [((3, 0), (0, 2)), ((0, 3), (3, 2)), ((2, 3), (2, 3)), ((3,), (3, 1))]:
        yield Case(op.values(tf.float32, left), op.values(tf.float32, right))
