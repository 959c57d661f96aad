import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, Var, cases


@cases("Pack")
def packs(op):
    for dtype in op.types():
        yield Case(tuple(op.values(dtype, (2, 3)) for _ in range(3)), axis=1)
    for shape in SHAPES:
        for axis in (0, -1, 2):
            yield Case((op.values(tf.float32, shape), op.values(tf.float32, shape)), axis=axis)
    yield Case(([1.0],))
    yield Case(([1.0], [1.0, 2.0]))


@cases("Concat", "ConcatV2")
def concatenations(op):
    def concat(values, axis):
        return Case(np.int32(axis), values) if op.name == "Concat" else Case(values, axis)

    for dtype in op.types():
        yield concat(tuple(op.values(dtype, (2, width, 2)) for width in (3, 0, 1)), 1)
    for axis in (0, -1, np.int64(1), 2, -3):
        yield concat((op.values(tf.float32, (2, 2)), op.values(tf.float32, (2, 3))), axis)
    yield concat(tuple(op.values(tf.float32, (3, width)) for width in (100_003, 0, 7, 70_001)), 1)
    yield concat((np.zeros((0, 2)), np.zeros((0, 3))), 1)
    yield concat((1.0, 2.0), 0)
    yield concat(([1.0], [[2.0]]), 0)


@cases("ConcatOffset")
def concat_offsets(op):
    for axis in (1, -2, 0, 3, [1]):
        yield Case(axis, ([2, 2, 7], [2, 0, 7], [2, 5, 7]))
    yield Case(0, (np.int64([1 << 40]), np.int64([3])))
    yield Case(0, ([1, 2], [1]))
    yield Case(0, ([1], [[1]]))


@cases("Unpack")
def unpackings(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (2, 3, 2)), num=3, axis=1)
    for shape in [*SHAPES[2:], (3, 2001)]:
        for axis in (0, -1) if shape[-1] < 100 else (0,):
            yield Case(op.values(tf.float32, shape), num=shape[axis], axis=axis)
    yield Case([1.0, 2.0], num=3)
    yield Case([1.0, 2.0], num=2, axis=1)
    yield Case(1.0, num=1)


@cases("Split")
def even_splits(op):
    for dtype in op.types():
        yield Case(1, op.values(dtype, (2, 6, 2)), num_split=3)
    for axis in (0, -1, 2, -3, [0]):
        for count in (1, 2, 3):
            yield Case(axis, op.values(tf.float32, (4, 1500)), num_split=count)
    yield Case(0, np.zeros((0, 3)), num_split=2)
    yield Case(0, 1.0, num_split=1)


@cases("SplitV")
def uneven_splits(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (2, 6, 2)), [1, 0, 5], 1, num_split=3)
    value = op.values(tf.float32, (6, 700))
    for sizes in ([6], np.int8([2, -1, 1]), np.int64([6, -1]), [5], [2, 3], [7, -1], [-1, -1], [8, -2], [[3, 3]]):
        yield Case(value, sizes, 0, num_split=np.size(sizes))
    for axis in (-1, [1], 2, [1, 1]):
        yield Case(value, [1, -1], axis, num_split=2)
    yield Case(value, [3, 3], 0, num_split=3)
    yield Case(value, np.int64([(1 << 63) - 1, (1 << 63) - 1, 8]), 0, num_split=3, refused_with="INVALID_ARGUMENT")


@cases("Slice")
def slices(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (4, 5)), [1, 2], [2, -1])
    for shape in SHAPES:
        yield Case(op.values(tf.float32, shape), np.int64(shape) // 2, np.full(len(shape), -1))
    value = op.values(tf.float32, (6, 700))
    for begin, size in (([1, 0], [3, 700]), ([6, 0], [0, 1]), ([7, 0], [0, 1]), ([-1, 0], [1, 1]), ([2, 0], [5, 1]),
                        ([0, 0], [-2, 1]), ([7, 0], [-1, 1]), ([0], [1]), ([0, 0], [1])):  # fmt: skip
        yield Case(value, begin, size)
    yield Case(value, np.int64([2, 0]), np.int64([(1 << 63) - 1, 1]), refused_with="INVALID_ARGUMENT")


def random_subscript(op):
    entries = int(op.random.integers(5))
    masks = {name: int(op.random.integers(1 << entries) & op.random.integers(1 << entries))
             for name in ("begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask")}  # fmt: skip
    masks["ellipsis_mask"] = (1 << int(op.random.integers(6))) % (1 << entries)
    bounds = op.random.integers(-6, 7, (2, entries))
    return (*bounds, op.random.choice([1, 1, 1, 2, -1, -3], entries)), masks


@cases("StridedSlice")
def strided_slices(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (4, 5)), [3, 1], [0, 5], [-2, 2])
    tensor = op.values(tf.float32, (4, 5, 3))
    for _ in range(150):
        subscript, masks = random_subscript(op)
        yield Case(tensor, *subscript, **masks)
    yield Case(op.values(tf.float32, (6, 700)), [1], [4], [1])
    yield Case(tensor, [0], [1], [0])
    yield Case(tensor, [0, 0], [1], [1])
    yield Case(tensor, [0, 0], [1, 1], [1, 1], ellipsis_mask=3)


def encoded(subscript):
    """The inputs and masks for a NumPy subscript."""
    bounds, masks = (
        [],
        dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0),
    )
    for i, entry in enumerate(subscript):
        if isinstance(entry, slice):
            bounds.append((entry.start or 0, entry.stop or 0, entry.step or 1))
            masks["begin_mask"] |= (entry.start is None) << i
            masks["end_mask"] |= (entry.stop is None) << i
        else:
            bounds.append((entry, entry + 1, 1) if isinstance(entry, int) else (0, 0, 1))
            masks[{None: "new_axis_mask", ...: "ellipsis_mask"}.get(entry, "shrink_axis_mask")] |= 1 << i
    return np.int32(bounds).reshape(-1, 3).T, masks


@cases("StridedSliceGrad", "StridedSliceAssign", "ResourceStridedSliceAssign", "TensorStridedSliceUpdate")
def written_slices(op):
    def write(shape, subscript, value_shape=None, dtype=tf.float32, initialized=True):
        target = op.values(dtype, shape)
        value = op.values(dtype, np.empty(shape)[subscript].shape if value_shape is None else value_shape)
        if op.name == "StridedSliceGrad":
            target = np.int32(shape)
        bounds, masks = encoded(subscript)
        return Case(Var(target, initialized) if "Assign" in op.name else target, *bounds, value, **masks)

    at = np.s_
    for dtype in op.types():
        yield write((4, 5), at[3:0:-2, 1::2], dtype=dtype)
    for subscript in (
        at[1,],
        at[-1, 2, 0],
        at[..., 1],
        at[None, ::-1, None, 2],
        at[:, 3:1],
        at[1:3,],
        at[:,],
        at[::3, ..., ::-2],
    ):
        yield write((4, 5, 3), subscript)
    yield write((), at[...,])
    yield write((700, 1001), at[::2, 1:])
    for value_shape in ((), (3,), (5, 1), (2, 1, 3), (1, 1, 2, 5, 3), (2,), (2, 2, 5, 3), (0,)):
        yield write((4, 5, 3), at[1:3,], value_shape)
    yield write((4, 5, 3), at[1:1,], (7,))
    yield write((4,), at[4,], ())
    yield write((4,), at[1, 1], ())
    yield write((4,), at[1,], initialized=False)
    if op.name == "StridedSliceGrad":
        yield Case([-1], [0], [1], [1], [1.0])
        yield Case([[2]], [0], [1], [1], [1.0])
    if op.name.startswith("Resource"):
        yield Case(Var([1.0]), [0], [1], [1], [1], refused_with="INVALID_ARGUMENT")
