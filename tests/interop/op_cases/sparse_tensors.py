import itertools

import numpy as np
import tensorflow as tf

from harness.differential import Case, cases

SHAPES = [(9,), (0, 3), (3, 0, 2), (11, 4), (2, 3, 1, 2, 3)]
REFUSED = {"refused_with": "INVALID_ARGUMENT"}


def sparse(op, shape=(5, 4), dtype=tf.float32, density=0.4, shuffled=False, low=-4):
    indices = np.argwhere(op.random.random(shape) < density).astype(np.int64)
    return (
        (op.random.permutation(indices) if shuffled else indices),
        op.values(dtype, [len(indices)], low),
        np.int64(shape),
    )


def assorted(op, **options):
    """One of each type, then some of each shape."""
    for dtype in op.types():
        yield sparse(op, dtype=dtype, **options)
    for shape, density in itertools.product(SHAPES, (0, 0.3, 1)):
        yield sparse(op, shape, density=density, **options)


def malformed(op):
    """Like a [5, 4] matrix, but with parts that do not fit together."""
    indices, values, shape = sparse(op)
    yield indices.ravel(), values, shape
    yield indices, values[:-1], shape
    yield indices, values[:, None], shape
    yield indices[:, :1], values, shape
    yield indices, values, shape[None]


def out_of_bounds(op):
    for index in ([5, 0], [-1, 0], [0, 4], [1 << 62, 1 << 62]):
        yield np.int64([index]), op.values(tf.float32, [1]), np.int64([5, 4])


@cases("SparseReshape")
def reshape(op):
    for shape in SHAPES:
        indices, _, shape = sparse(op, shape)
        for target in (shape, shape[::-1], [-1], [1, -1, shape[-1]], [7, -1], [-1, -1], [-2, 1], [0, -1], []):
            yield Case(indices, shape, np.int64(target))
    yield Case(np.int64([[0, 0]]), np.int64([1, 1]), np.int64([]))
    yield Case(np.int64([[1, 1 << 39]]), np.int64([2, 1 << 40]), np.int64([-1, 1024]))
    yield Case(np.int64([[0, 0]]), np.int64([1 << 40, 1 << 40]), np.int64([-1]))
    yield Case(np.int64([[0, 0]]), np.int64([0, 2]), np.int64([2, 0]))
    yield Case(np.int64([[0]]), np.int64([2, 2]), np.int64([4]))
    yield Case(np.int64([0]), np.int64([4]), np.int64([2, 2]))


@cases("SparseReorder")
def reorder(op):
    for tensor in [*assorted(op, shuffled=True), sparse(op), *out_of_bounds(op)]:
        yield Case(*tensor)
    for tensor in malformed(op):
        yield Case(*tensor, **REFUSED)


@cases("SparseToDense")
def to_dense(op):
    for indices, values, shape in [*assorted(op), sparse(op, shuffled=True), *malformed(op), *out_of_bounds(op)]:
        yield Case(indices, shape, values, op.values(values.dtype, ()))
    for indices, values, shape in [sparse(op, shuffled=True), *out_of_bounds(op)]:
        yield Case(indices, shape, values, 0.0, validate_indices=False)
    for validate in (True, False):
        yield Case([1, 1, 3], [4], ["a", "b", "c"], "-", validate_indices=validate)
    yield Case(2, [4], 7, -1)
    yield Case([0, 2], [4], 7, -1)
    yield Case([0], [-1], 7, -1)
    yield Case([0], [1], 7, [-1])


@cases("SparseFillEmptyRows")
def fill_empty_rows(op):
    for tensor in [*assorted(op, shuffled=True), sparse(op, (300, 5), density=0.1), *out_of_bounds(op)]:
        yield Case(*tensor, op.values(tensor[1].dtype, ()))
    for tensor in malformed(op):
        yield Case(*tensor, 0.0, **REFUSED)
    yield Case(*sparse(op), [0.0])
    yield Case(np.zeros((0, 0), np.int64), np.float32([]), np.int64([]), 0.0)
    yield Case(np.zeros((0, 1), np.int64), np.float32([]), np.int64([-1]), 0.0)


@cases("SparseFillEmptyRowsGrad")
def fill_empty_rows_gradient(op):
    for dtype in op.types():
        yield Case(np.int64([4, 0, 2]), op.values(dtype, [7]))
    for places in ([], [0, 1], [2], [-1], [[0]]):
        yield Case(np.int64(places), [np.nan, 2.0])


@cases("SparseSlice")
def slices(op):
    for tensor in assorted(op):
        yield Case(*tensor, tensor[2] // 3, tensor[2] // 2 + 1)
    for start, size in (
        ([0, 0], [9, 9]),
        ([7, 1], [1, 1]),
        ([-1, 0], [3, 0]),
        ([-1, 0], [3, 2]),
        ([0, 0], [-1, 1]),
        ([0], [1]),
    ):
        yield Case(*sparse(op), np.int64(start), np.int64(size))
    for tensor in malformed(op):
        yield Case(*tensor, np.int64([0, 0]), np.int64([2, 2]), **REFUSED)


@cases("SparseSliceGrad")
def slice_gradient(op):
    for indices, values, shape in assorted(op):
        inside = (indices >= shape // 3).all(axis=1)
        yield Case(values[inside], indices, shape // 3, indices[inside] - shape // 3)
    for gradient, start, part in (([1.0], [0], [[1]]), ([1.0, 2.0], [0], [[0]]), ([1.0], [0, 0], [[0]])):
        yield Case(gradient, np.int64([[0], [2]]), np.int64(start), np.int64(part))


@cases("SparseSplit")
def split(op):
    for tensor in assorted(op):
        yield Case(np.int64(0), *tensor, num_split=2)
    for axis, parts in ((-1, 3), (0, 4), (0, 11), (0, 1), (1, 5), (2, 1)):
        yield Case(np.int64(axis), *sparse(op, (11, 4)), num_split=parts)
    for tensor in [*malformed(op), *out_of_bounds(op)]:
        yield Case(np.int64(0), *tensor, num_split=2, **REFUSED)


@cases("SparseConcat")
def concat(op):
    for first in assorted(op):
        yield Case(*zip(first, sparse(op, first[2], first[1].dtype), first), concat_dim=-1)
    for shape, axis in itertools.product(((2, 4), (5, 1), (5,)), (0, 1, 2)):
        yield Case(*zip(sparse(op), sparse(op, shape)), concat_dim=axis)
    for tensor in malformed(op):
        yield Case(*zip(sparse(op), tensor), concat_dim=0, **REFUSED)


@cases("SparseTensorDenseAdd")
def add_to_dense(op):
    for tensor in [*assorted(op, shuffled=True), *out_of_bounds(op)]:
        yield Case(*tensor, op.values(tensor[1].dtype, tensor[2]))
    for tensor in [*malformed(op), sparse(op, (4, 5))]:
        yield Case(*tensor, op.values(tf.float32, (5, 4)))
    yield Case([[1], [1], [0]], [1.0, 2.0, np.nan], [3], [4.0, 5.0, 6.0])


@cases("SparseDenseCwiseAdd", "SparseDenseCwiseMul", "SparseDenseCwiseDiv")
def with_dense(op):
    for tensor in assorted(op):
        yield Case(*tensor, op.values(tensor[1].dtype, tensor[2], low=1))
    for shape in ((), (4,), (5, 1), (5,), (1, 5, 4)):
        yield Case(*sparse(op), op.values(tf.float32, shape))
    for tensor in [*malformed(op), *out_of_bounds(op)]:
        yield Case(*tensor, op.values(tf.float32, (5, 4)))
    for last in (-1.0, 0.0):
        yield Case(*sparse(op, density=1), [1.0, np.nan, np.inf, last])
    yield Case(np.int64([[0]]), [6], np.int64([2]), [-4, 0])
    if op.name.endswith("Div"):
        yield Case(*sparse(op, dtype=tf.int32), 0, **REFUSED)


@cases("SparseAdd", "SparseAddGrad")
def add(op):
    for a in assorted(op):
        dtype = tf.as_dtype(a[1].dtype)
        b = sparse(op, a[2], dtype, density=0.6)
        if op.name == "SparseAdd":
            yield Case(*a, *b, dtype.real_dtype.as_numpy_dtype(2))
        else:
            kept = np.unique(np.concatenate([a[0], b[0]]), axis=0)[1::2]
            yield Case(op.values(dtype, [len(kept)]), a[0], b[0], kept)
    for b in [*malformed(op), sparse(op, (4, 5))] if op.name == "SparseAdd" else ():
        yield Case(*sparse(op), *b, 0.0)
    for kept in ([[0, 0]], [[0], [1]], [0]) if op.name == "SparseAddGrad" else ():
        yield Case([1.0], np.int64([[0]]), np.int64([[0]]), np.int64(kept))


@cases("SparseReduceSum", "SparseReduceSumSparse", "SparseReduceMax", "SparseReduceMaxSparse")
def reduce(op):
    for tensor in assorted(op, shuffled=True):
        yield Case(*tensor, [-1])
    for axes, keep_dims in itertools.product((1, [0, 2], [2, 1, 0], np.int32([]), [3], [[0]]), (False, True)):
        yield Case(*sparse(op, (4, 3, 5), density=0.2), axes, keep_dims=keep_dims)
    for tensor in malformed(op):
        yield Case(*tensor, [0], **REFUSED)
    if not op.name.endswith("Sparse"):
        yield Case(*next(out_of_bounds(op)), [1])


@cases("SparseTensorDenseMatMul")
def matmul(op):
    for dtype, adjoint_a, adjoint_b in itertools.product(op.types(), (False, True), (False, True)):
        a = sparse(op, (4, 5) if adjoint_a else (5, 4), dtype, shuffled=True)
        b = op.values(dtype, (37, 4) if adjoint_b else (4, 37))
        yield Case(*a, b, adjoint_a=adjoint_a, adjoint_b=adjoint_b, tolerance=4)
    for rows, inner, columns in ((0, 3, 2), (3, 0, 2), (3, 2, 0), (1, 1, 1), (301, 200, 64)):
        indices, values, shape = sparse(op, (rows, inner))
        yield Case(indices.astype(np.int32), values, shape, op.values(tf.float32, (inner, columns)), tolerance=4)
    for a in [*malformed(op), *out_of_bounds(op), sparse(op, (4, 5)), sparse(op, (4,))]:
        yield Case(*a, op.values(tf.float32, (4, 3)))
    yield Case(*sparse(op), np.full((4, 2), np.nan, np.float32))
    yield Case(*sparse(op), op.values(tf.float32, (4,)))


@cases("SparseCross", "SparseCrossV2", "SparseCrossHashed")
def cross(op):
    def variants(sparse_columns, dense_columns):
        columns = (*(tuple(column[part] for column in sparse_columns) for part in range(3)), tuple(dense_columns))
        if op.name == "SparseCrossV2":
            yield Case(*columns, "|")
        elif op.name == "SparseCrossHashed":
            yield Case(*columns, np.int64(0), False, np.int64([0, 0]))
            if all(column.dtype == object for column in dense_columns):  # stock crashes on dense numbers
                yield Case(*columns, np.int64(1000), True, np.int64([5, -6]))
        else:
            for out, internal, buckets in (
                (tf.int64, tf.int64, 0),
                (tf.int64, tf.int64, 97),
                (tf.string, tf.int64, 0),
                (tf.string, tf.string, 0),
            ):
                types = {"out_type": out, "internal_type": internal, "hashed_output": out == tf.int64}
                yield Case(*columns, num_buckets=buckets, hash_key=956888297470, **types)

    words, numbers = sparse(op, (20, 3), tf.string), sparse(op, (20, 4), tf.int64, low=-1e12)
    dense_words, dense_numbers = op.values(tf.string, (20, 2)), op.values(tf.int64, (20, 1))
    yield from variants([words, numbers], [])
    yield from variants([words, words], [dense_words])
    yield from variants([numbers], [dense_numbers, dense_words])
    yield from variants([], [dense_words, dense_numbers])
    yield from variants([words], [dense_words[:, :0]])
    yield from variants([words, sparse(op, (20, 3), tf.string, shuffled=True)], [])
    yield from variants([sparse(op, (0, 3), tf.string)], [])
    yield from variants([], [])
    yield from variants([words], [dense_words[:5]])
    yield from variants([words], [dense_words[:, 0]])
    yield from variants([sparse(op, (20,), tf.string)], [])
