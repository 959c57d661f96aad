import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, Var, cases


@cases("Identity", "Snapshot", "StopGradient", "PreventGradient", "Shape", "Size", "ZerosLike")
def one_input(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (2, 3)))
    for shape in SHAPES:
        yield Case(op.values(tf.float32, shape))
    if op.name in ("Shape", "Size"):
        yield Case([1.0], out_type=tf.int64)


@cases("IdentityN")
def several_inputs(op):
    yield Case(([1.0], ["a", ""], np.int64(3)))


@cases("RefIdentity")
def ref_identity(op):
    yield Case(Var([1.0, 2.0]))


@cases("PlaceholderWithDefault")
def placeholder_with_default(op):
    yield Case([1.0, 2.0], shape=[None])


@cases("Const")
def constants(op):
    for dtype in op.types("dtype"):
        yield Case(value=op.values(dtype, (2, 3)), dtype=dtype)
        for given in (0, 1, 2):  # typed values, of which the last is repeated
            proto = tf.make_tensor_proto(op.values(dtype, (1,)), dtype)
            for _ in range(1, given):
                proto.MergeFrom(tf.make_tensor_proto(op.values(dtype, (1,)), dtype))
            proto = proto if given else type(proto)(dtype=proto.dtype)
            proto.tensor_shape.CopyFrom(tf.TensorShape([2, 2]).as_proto())
            yield Case(value=proto, dtype=dtype)
    yield Case(value=tf.make_tensor_proto(0.5, shape=[4100, 1024]), dtype=tf.float32)
    yield Case(value=[1.0], dtype=tf.int32)


@cases("Fill")
def fills(op):
    for dtype in op.types():
        yield Case([2, 3], op.values(dtype, ()))
    for dims in (np.int32([]), np.int64([0, 4]), [1_200_003], [-1], [[1]], 3):
        yield Case(dims, 1.5)
    yield Case([2], [1.0, 2.0])


@cases("Reshape")
def reshapes(op):
    for shape in ([6], [-1, 2], np.int64([1, -1, 3, 1]), [4], [-1, -1], [-1, 4], [-2, -3], [0, -1], [[6]]):
        yield Case(op.values(tf.string, (2, 3)), shape)
    for shape in ([0], [-1, 3], [0, -1], [-1]):
        yield Case(np.zeros((0, 3)), shape)
    yield Case([1.0], np.int32([]))


@cases("Pack")
def packs(op):
    for dtype in op.types():
        yield Case(tuple(op.values(dtype, (2, 3)) for _ in range(3)), axis=1)
    for shape in SHAPES:
        for axis in (0, -1, 2):
            yield Case((op.values(tf.float32, shape), op.values(tf.float32, shape)), axis=axis)
    yield Case(([1.0],))
    yield Case(([1.0], [1.0, 2.0]))


@cases("ConcatV2")
def concatenations(op):
    for dtype in op.types():
        yield Case(tuple(op.values(dtype, (2, width, 2)) for width in (3, 0, 1)), 1)
    for axis in (0, -1, np.int64(1), 2, -3):
        yield Case((op.values(tf.float32, (2, 2)), op.values(tf.float32, (2, 3))), axis)
    yield Case((1.0, 2.0), 0)
    yield Case(([1.0], [[2.0]]), 0)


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
    yield Case(tensor, [0], [1], [0])
    yield Case(tensor, [0, 0], [1], [1])
    yield Case(tensor, [0, 0], [1, 1], [1, 1], ellipsis_mask=3)


@cases("Unique")
def uniques(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (9,))[op.random.integers(9, size=40)])
    yield Case(op.random.integers(-3000, 3000, 20_000) << 32, out_idx=tf.int64)
    for x in (np.int64([]), np.float32([0.0, np.nan, -0.0, np.nan, 1]), [[1]], 1):
        yield Case(x)
