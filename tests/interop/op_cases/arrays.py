import itertools

import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, Var, cases


@cases("Identity", "Snapshot", "StopGradient", "PreventGradient", "Shape", "Size", "ZerosLike")
@cases("Rank", "OnesLike", "DeepCopy", "GuaranteeConst")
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


@cases("Empty")
def empties(op):
    for dtype in op.types("dtype"):
        yield Case([2, 3], dtype=dtype, init=True)
    yield Case([2, 0], dtype=tf.float32)
    for shape in (np.int32([]), [-1], [[1]], 3):
        yield Case(shape, dtype=tf.float32, init=True)


@cases("ShapeN")
def several_shapes(op):
    for out_type in (tf.int32, tf.int64):
        yield Case(tuple(op.values(tf.string, shape) for shape in SHAPES), out_type=out_type)


@cases("ExpandDims")
def expansions(op):
    for shape in SHAPES:
        yield Case(op.values(tf.string, shape), -1)
    for dim in (0, 2, np.int64(-3), [1], [[1]], 3, -4, [0, 1], np.int32([])):
        yield Case(op.values(tf.float32, (2, 3)), dim)


@cases("Squeeze")
def squeezes(op):
    for shape in SHAPES:
        yield Case(op.values(tf.string, shape))
    for axes in ([0], [-1, 2], [2, 2, -2], [1], [4], [-5]):
        yield Case(op.values(tf.float32, (1, 3, 1, 1)), squeeze_dims=axes)


@cases("EnsureShape")
def ensured_shapes(op):
    for shape in (None, [2, 3], [None, 3], [2], [3, None], []):
        yield Case(op.values(tf.float32, (2, 3)), shape=shape)


@cases("Bitcast")
def bitcasts(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (3, 2)), type=tf.uint8)
        yield Case(op.values(tf.uint8, (3, dtype.size), 0, 60), type=dtype)
    for shape in SHAPES:
        yield Case(op.values(tf.float32, shape), type=tf.int32)
        yield Case(op.values(tf.float32, shape), type=tf.int64)
    yield Case(["a"], type=tf.int64)
    yield Case([1], type=tf.string)


@cases("BroadcastArgs", "BroadcastGradientArgs")
def broadcast_shapes(op):
    shapes = [[], [1], [3], [0], [1, 1], [2, 1], [1, 3], [2, 3], [4, 1, 1]]
    for first, second in itertools.product(shapes, shapes):
        yield Case(np.int32(first), np.int32(second))
    yield Case(np.int64([1 << 40, 1]), np.int64([5]))
    yield Case([[1]], [1])
    yield Case([1], 1)


@cases("Range")
def ranges(op):
    for dtype in op.types("Tidx"):
        for bounds in ((0, 5, 1), (3, 18, 4), (5, -4, -3), (2, 2, 1), (0, 5, 0), (0, 5, -1), (5, 0, 1)):
            yield Case(*np.array(bounds, dtype.as_numpy_dtype))
        if dtype.is_floating:
            for bounds in (
                (0, 1, 0.1),
                (-3.3, 70, 0.07),
                (0, np.inf, 1),
                (np.nan, 1, 1),
                (0, 1, np.nan),
                (0, 1, np.inf),
            ):
                yield Case(*np.array(bounds, dtype.as_numpy_dtype), tolerance=0 if dtype.size == 2 else 0.1)
    yield Case(0, 700_001, 1)
    yield Case(0.0, 70_000.0, 0.1, tolerance=0)
    yield Case(*np.int64([1 << 60, (1 << 60) + 9, 2]))
    yield Case([0], [4], [1])
    yield Case([0, 1], 4, 1)
    yield Case(*np.int64([-(1 << 63), (1 << 63) - 1, 1]), refused_with="INVALID_ARGUMENT")


@cases("LinSpace")
def lin_spaces(op):
    for dtype in (np.float32, np.float64):
        for num in (1, 2, np.int64(37), 0, -1, [3]):
            yield Case(dtype(-1.3), dtype(7.1), num, tolerance=0.1)
    yield Case(np.nan, 1.0, 3)
    yield Case([0.0], 1.0, 3)


@cases("InvertPermutation")
def inverse_permutations(op):
    for x in (op.random.permutation(37), [2, 0, 1], np.int32([]), [0, 0], [0, 2], [-1, 0], [[0]], 0):
        yield Case(x)


@cases("UnravelIndex")
def unravelled_indices(op):
    yield Case(op.random.integers(1 << 40, size=9), np.int64([1 << 20, 1 << 10, 1 << 10]))
    for indices in (7, [0, 23, 11], [24], np.int32([]), [[1]]):
        yield Case(indices, [2, 3, 4])
    for dims in ([2, 0], [-2, -3], [[6]], 6, [1 << 20, 1 << 20]):
        yield Case([1], dims)
    yield Case([-1], [2, 3], refused_with="INVALID_ARGUMENT")


@cases("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2")
def uniques(op):
    no_axis = [np.int64([])] * op.name.endswith("V2")
    for dtype in op.types():
        yield Case(op.values(dtype, (9,))[op.random.integers(9, size=40)], *no_axis)
    yield Case(op.random.integers(-3000, 3000, 20_000) << 32, *no_axis, out_idx=tf.int64)
    for x in (np.int64([]), np.float32([0.0, np.nan, -0.0, np.nan, 1]), [[1]], 1):
        yield Case(x, *no_axis)


@cases("UniqueV2", "UniqueWithCountsV2")
def unique_slices(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (2, 4, 3))[:, op.random.integers(4, size=11)], [1])
    for axis in ([0], [-1], [2], [0, 1], 0):
        yield Case(op.random.integers(2, size=(30, 3)), axis)
    yield Case(np.float32([[0, 1], [np.nan, 1], [-0.0, 1], [np.nan, 1]]), [0])
    for axis in (0, 1):
        yield Case(np.zeros((3, 0)), [axis])


@cases("ListDiff")
def list_differences(op):
    for dtype in op.types():
        values = op.values(dtype, (9,))
        yield Case(values[op.random.integers(9, size=30)], values[:3])
    yield Case(op.random.integers(3000, size=5000), op.random.integers(3000, size=2000), out_idx=tf.int64)
    yield Case([0.0, np.nan, 1.0], [-0.0, np.nan])
    for x, y in itertools.product((np.int32([]), [1, 1], [[1]], 1), repeat=2):
        yield Case(x, y)
