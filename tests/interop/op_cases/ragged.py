"""Ragged tensors."""

import itertools

import numpy as np
import tensorflow as tf

from harness.differential import Case, cases

REFUSED = {"refused_with": "INVALID_ARGUMENT"}
BAD_SPLITS = [[], [0, 2, 1, 3], [0, 4], [-1, 3]]


def ragged(op, rows=5, depth=1, item=(), dtype=tf.float32, split_type=np.int64):
    """The splits of each level, and the values."""
    levels = []
    for _ in range(depth):
        levels.append(np.cumsum([0, *op.random.integers(4, size=rows)]).astype(split_type))
        rows = levels[-1][-1]
    return tuple(levels), op.values(dtype, (rows, *item))


def assorted(op, attr="T"):
    for dtype in op.types(attr):
        yield ragged(op, dtype=dtype)
    for rows, depth, item in itertools.product((0, 7), (1, 3), [(), (2, 3), (0,)]):
        yield ragged(op, rows, depth, item, split_type=np.int32)


@cases("RaggedTensorToSparse")
def to_sparse(op):
    for splits, values in assorted(op):
        yield Case(splits, values)
    for splits in [*BAD_SPLITS, [1, 3], [0, 2]]:
        yield Case((np.int64(splits),), np.float32([1, 2, 3]))


@cases("RaggedTensorToTensor")
def to_dense(op):
    def case(splits, values, shape=-1, default=(), by_ids=False, **options):
        kinds = ["ROW_SPLITS"] * len(splits)
        if by_ids:
            kinds = ["FIRST_DIM_SIZE"] + ["VALUE_ROWIDS"] * len(splits)
            ids = [np.repeat(np.arange(len(level) - 1, dtype=level.dtype), np.diff(level)) for level in splits]
            splits = (splits[0].dtype.type(len(splits[0]) - 1), *ids)
        default = op.values(values.dtype, default)
        return Case(np.int64(shape), values, default, splits, row_partition_types=kinds, **options)

    for (splits, values), by_ids in itertools.product(assorted(op), (False, True)):
        yield case(splits, values, by_ids=by_ids)
    nested = ragged(op, 6, 2, (2, 3))
    for shape in ([-1] * 5, [3, 2, 1, 2, 3], [9, 5, 6, -1, 3], [0, -1, -1, 2, 3], [6, 2], [6, 2, 2, 2, 4]):
        yield case(*nested, shape)
        yield case(*nested, shape, by_ids=True)
    for default in [(1, 3), (2, 1), (2, 3), (1, 1), (2,), (1, 2, 3)]:
        yield case(*nested, default=default)
    for splits in BAD_SPLITS:
        yield case((np.int64(splits),), np.float32([1, 2, 3]), **REFUSED)
    for kinds in (["VALUE_ROWIDS"], ["ROW_LENGTHS"], ["FIRST_DIM_SIZE"], []):
        yield Case(-1, [1.0], 0.0, (np.int64([0]),), row_partition_types=kinds, **REFUSED)


@cases("RaggedGather")
def gather(op):
    def case(splits, values, indices):
        return Case(splits, values, indices, OUTPUT_RAGGED_RANK=len(splits) + np.ndim(indices) - 1)

    for splits, values in assorted(op, "Tvalues"):
        rows = len(splits[0]) - 1
        yield case(splits, values, op.random.integers(rows or 1, size=rows + 2 if rows else 0))
    for depth, shape in itertools.product((1, 2), [(), (0,), (2, 3), (2, 0), (2, 1, 3)]):
        yield case(*ragged(op, depth=depth), op.random.integers(5, size=shape, dtype=np.int32))
    for index in (-1, 5):
        yield case(*ragged(op), [index])
    for splits in BAD_SPLITS:
        yield case((np.int64(splits),), np.float32([1, 2, 3]), [0])
    yield Case(*ragged(op), [0], OUTPUT_RAGGED_RANK=2, **REFUSED)


@cases("RaggedRange")
def ranges(op):
    for dtype in op.types():
        starts, limits = (op.values(dtype, [30], -9, 9) for _ in range(2))
        deltas = op.values(dtype, [30], 1, 3) * op.random.choice(np.int8([-1, 1]), 30)
        yield Case(starts, limits, deltas)
        yield Case(starts[0], limits, deltas[0], Tsplits=tf.int32)
    for inputs in [(0, 5, 2), (np.int32([]), 1, 1), ([0], [1, 2], 1), ([[0]], 1, 1), (0, [3, 4], [1, 0])]:
        yield Case(*inputs)
    yield Case(*np.int64([1 << 62, (1 << 62) + 5, 2]))
    yield Case(0.0, np.inf, 1.0)
    yield Case(0.0, np.nan, 1.0, **REFUSED)


@cases("RaggedFillEmptyRows")
def fill_empty_rows(op):
    def case(row_ids, rows, dtype=tf.float32):
        return Case(np.int64(row_ids), op.values(dtype, [len(row_ids)]), np.int64(rows), op.values(dtype, ()))

    for dtype in op.types():
        yield case([1, 1, 3], 6, dtype)
    for row_ids, rows in [([], 3), ([0, 1], 2), ([3, 0, 3, 1], 5), ([2], 2), ([-1], 2), ([0], 0), ([[0]], 1)]:
        yield case(row_ids, rows)


@cases("RaggedFillEmptyRowsGrad")
def fill_empty_rows_gradient(op):
    for dtype in op.types():
        yield Case(np.int64([4, 1, 2]), op.values(dtype, [6]))
    for places in ([], [6], [-1], [[0]]):
        yield Case(np.int64(places), op.values(tf.float32, [6]))
