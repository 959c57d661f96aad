import itertools

import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, cases


@cases("Tile")
def tiles(op):
    for dtype in op.types():
        if dtype != tf.uint16:  # stock lists it, and has no code for it
            yield Case(op.values(dtype, (2, 3)), [2, 3])
    for shape in SHAPES:
        yield Case(op.values(tf.float32, shape), op.random.integers(1, 4, len(shape)))
    for multiples in ([1, 1], [0, 2], [301, 1], [-1, 1], [2], [[1, 1]]):
        yield Case(op.values(tf.float32, (3, 500)), multiples)
    yield Case(np.ones((4, 4)), np.int64([1 << 62, 1]), refused_with="INVALID_ARGUMENT")
    yield Case(np.ones((4, 4)), np.int64([1 << 40, 1 << 40]))


@cases("BroadcastTo")
def broadcasts(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (3, 1)), [2, 3, 4])
    for shape in SHAPES:
        yield Case(1.5, np.int64(shape))
    for shape in ([3, 1], [3, 0], [0, 3, 2], [3, 200_001], [3], [1, 4], [2, 4], [-3, 1], [[3, 1]]):
        yield Case(op.values(tf.float32, (3, 1)), shape)


@cases("Transpose", "ConjugateTranspose")
def transposes(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (19, 2, 35)), [2, 1, 0])
    for perm in itertools.permutations(range(4)):
        yield Case(op.values(tf.float32, (3, 18, 2, 17)), np.int64(perm))
    for shape in SHAPES:
        yield Case(op.values(tf.complex64, shape), op.random.permutation(len(shape)))
    yield Case(op.values(tf.complex128, (1, 700)), [1, 0])
    yield Case(op.values(tf.float32, (701, 613)), [1, 0])
    for perm in ([0, 0], [0, 2], [-3, 0], [0], [[1, 0]]):
        yield Case(op.values(tf.int32, (2, 3)), perm, refused_with="INVALID_ARGUMENT" if perm[0] == -3 else None)


@cases("Reverse", "ReverseV2")
def reversals(op):
    def reverse(value, mask):
        return Case(value, np.array(mask, bool) if op.name == "Reverse" else np.flatnonzero(mask))

    for dtype in op.types():
        yield reverse(op.values(dtype, (2, 3)), [0, 1])
    for mask in itertools.product((0, 1), repeat=3):
        yield reverse(op.values(tf.float32, (2, 3, 4)), mask)
    for shape in SHAPES:
        if op.name == "ReverseV2" or 0 not in shape:  # stock's first version refuses empty tensors
            yield reverse(op.values(tf.float32, shape), [1] * len(shape))
    for axes in ([True], [[True, False]]) if op.name == "Reverse" else ([-1], [0, -2], [2], [[0]], 0):
        yield Case(op.values(tf.float32, (2, 3)), axes)
        yield Case(1.0, axes)


@cases("ReverseSequence")
def sequence_reversals(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (3, 4)), [4, 0, 3], seq_dim=1)
    value = op.values(tf.float32, (3, 4, 5, 2))
    for batch, time in itertools.permutations(range(4), 2):
        lengths = op.random.integers(value.shape[time] + 1, size=value.shape[batch])
        yield Case(value, lengths, batch_dim=batch, seq_dim=time)
    for lengths in ([5, 0, 0], [-1, 0, 0], [1, 1], [[1, 1, 1]]):
        yield Case(value, lengths, seq_dim=1)
    for time in (0, 4, -1):
        yield Case(value, [1, 1, 1], seq_dim=time)
    yield Case(np.zeros((2, 0)), [0, 0], seq_dim=1)


@cases("Roll")
def rolls(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (3, 4)), [1, -1], [0, 1])
    for shape in SHAPES:
        yield Case(op.values(tf.float32, shape), np.int64(2), -1)
    value = op.values(tf.float32, (3, 4, 5))
    for _ in range(12):
        yield Case(value, op.random.integers(-9, 9, 3), op.random.integers(-3, 3, 3))
    for shift, axis in ((1, 3), ([1, 2], [0]), ([[1]], [[0]]), (np.int32([]), np.int32([]))):
        yield Case(value, shift, axis)


@cases("Select", "SelectV2")
def selections(op):
    def select(condition, then, otherwise, dtype=tf.float32):
        return Case(op.values(tf.bool, condition), op.values(dtype, then), op.values(dtype, otherwise))

    for dtype in op.types():
        yield select((5, 7), (5, 7), (5, 7), dtype)
        yield select((5, 7), (), (5, 1), dtype) if op.name == "SelectV2" else select((5,), (5, 7), (5, 7), dtype)
    for shape in [*SHAPES, (400_001,)]:
        yield select(shape, shape, shape)
    for shapes in itertools.product([(), (3,), (3, 1), (3, 3)], repeat=3):
        yield select(*shapes)
    for condition in (True, False):
        yield Case(condition, [np.nan, 1.0], [2.0, np.inf])
    yield select((2,), (3,), (3,))
    yield select((2,), (3, 2), (3, 2))
    yield select((3,), (3,), (2,))


@cases("Where")
def positions(op):
    for dtype in op.types():
        if dtype != tf.float16:  # stock lists it, and has no code for it
            yield Case(op.values(dtype, (5, 7), -2, 2) * op.values(tf.bool, (5, 7)).astype(dtype.as_numpy_dtype))
    for shape in SHAPES:
        yield Case(op.values(tf.bool, shape))
    yield Case(op.special_values(tf.float32))
    yield Case(np.complex64([1j, 0, 1]))


@cases("OneHot")
def one_hots(op):
    for dtype in op.types():
        yield Case([2, 0, -1, 3], 3, *(op.values(dtype, (), low, low + 1) for low in (1, 2)))
    for dtype in op.types("TI"):
        for axis in (-1, 0, 1, 2, 3, -2):
            yield Case(op.values(dtype, (2, 3)), 4, 1.0, -1.0, axis=axis)
    for shape in SHAPES:
        yield Case(op.values(tf.int64, shape), 3, True, False)
    for depth in (0, 300_001, -1, [2]):
        yield Case([1], depth, 1.0, 0.0)
    yield Case([1], 2, [1.0], 0.0)
    yield Case([1], 2, 1.0, [0.0])


@cases("Pad", "PadV2", "MirrorPad", "MirrorPadGrad")
def pads(op):
    def pad(shape, paddings, dtype=tf.float32):
        if op.name == "MirrorPadGrad" and np.shape(paddings) == (len(shape), 2):
            shape = np.int64(shape) + np.sum(paddings, 1)
        value = op.values(dtype, shape)
        if op.name.startswith("Mirror"):
            return [Case(value, paddings, mode=mode) for mode in ("REFLECT", "SYMMETRIC")]
        return [Case(value, paddings, *[op.values(dtype, (), 1, 2)] * (op.name == "PadV2"))]

    for dtype in op.types():
        yield from pad((3, 4), [[1, 2], [3, 0]], dtype)
    for shape in SHAPES[:-1]:
        yield from pad(shape, np.minimum(op.random.integers(3, size=(len(shape), 2)), np.int64(shape)[:, None]))
    for _ in range(8):
        yield from pad((3, 4, 3, 5), op.random.integers(3, size=(4, 2)))
    yield from pad((500, 401), [[499, 7], [2, 300]])
    for paddings in ([[0, 0]], [[3, 3]], [[0, 4]], [[-1, 1]], [1, 1], [[1, 1], [1, 1]], [[1, 1, 1]]):
        yield from pad((3,), paddings)
    if op.name == "PadV2":
        yield Case([1.0], [[1, 1]], [2.0])
    elif op.name == "Pad":
        yield Case([1.0], np.int64([[1 << 62, 1 << 62]]), refused_with="INVALID_ARGUMENT")
    else:
        yield Case([1.0], [[2, 2]], mode="SYMMETRIC")
