import numpy as np
import tensorflow as tf

from harness.differential import Case, Var, cases

SCATTERS = [
    kind + update
    for kind in ("ScatterNd", "ResourceScatterNd", "TensorScatter")
    for update in ("Update", "Add", "Sub", "Min", "Max")
]
POLICIES = ["", "DEFAULT", "ERROR", "IGNORE", "ignore"]


def random_indices(op, batch, sizes):
    return op.random.integers(sizes, size=(*batch, len(sizes)))


@cases("GatherNd", "ResourceGatherNd")
def gathers(op):
    def gather(params, indices, **attrs):
        if op.name == "GatherNd":
            return Case(params, indices, **attrs)
        return Case(Var(params), indices, dtype=params.dtype)

    for dtype in op.types("Tparams" if op.name == "GatherNd" else "dtype"):
        yield gather(op.values(dtype, (3, 4, 2)), [[2, 3], [0, 1], [2, 3]])
    params = op.values(tf.float32, (3, 4, 5))
    for depth in range(4):
        for batch in ((), (0,), (7,), (2, 3)):
            yield gather(params, random_indices(op, batch, params.shape[:depth]))
    yield gather(op.values(tf.float32, (50, 3, 16)), random_indices(op, (20_000,), (50, 3)))
    for indices in ([[3]], [[0, -1]], [[0, 4]], [0, 0, 0, 0], 0):
        yield gather(params, indices)
    yield gather(np.float32(1), np.int32([]))
    yield gather(np.zeros((3, 0), np.float32), [[1]])
    if op.name == "GatherNd":
        yield gather(params, np.int16([[1, 2]]))
        for policy in POLICIES:
            for values in (params, op.values(tf.string, (3, 4))):
                yield gather(
                    values, [[3, 0], [1, 1], [2, 3], [0, 4], [-1, 0], [0, 0], [9, 9]], bad_indices_policy=policy
                )


@cases(*SCATTERS, "ScatterNd", "ScatterNdNonAliasingAdd")
def scatters(op):
    def scatter(shape, indices, updates_shape, dtype=tf.float32, initialized=True, **attrs):
        updates = op.values(dtype, updates_shape)
        if op.name == "ScatterNd":
            return Case(indices, updates, np.array(shape, getattr(indices, "dtype", np.int32)), tolerance=2, **attrs)
        target = op.values(dtype, shape)
        is_variable = op.definition.input_arg[0].name == "ref"
        return Case(Var(target, initialized) if is_variable else target, indices, updates, tolerance=2, **attrs)

    for dtype in op.types():
        yield scatter((3, 4, 5), [[2, 3], [0, 1], [2, 3]], (3, 5), dtype)
    shape = (3, 4, 5)
    for depth in range(4):
        for batch in ((0,), (7,), (2, 3)):
            yield scatter(shape, random_indices(op, batch, shape[:depth]), batch + shape[depth:])
    yield scatter((900, 5, 80), random_indices(op, (4000,), (900, 5)), (4000, 80))
    for indices, updates_shape in (([1], (1, 4, 5)), ([1, 2], (5,)), (1, (4, 5)), ([[0, 0, 0, 0]], (1,))):
        yield scatter(shape, indices, updates_shape)
    for updates_shape in ((1, 4), (2, 5), ()):
        yield scatter(shape, [[1, 2]], updates_shape)
    for indices in ([[0, 4]], [[-1, 0]]):
        yield scatter(shape, indices, (1, 5))
    yield scatter((0, 2), np.zeros((0, 1), np.int32), (0, 2))
    yield scatter((2, 0), [[1]], (1, 0))
    yield scatter((), [[0]], (1,))
    yield scatter((2,), [[0]], (1,), initialized=False)
    for policy in POLICIES:
        yield scatter(shape, [[3, 0], [1, 1], [0, -1], [2, 3]], (4, 5), bad_indices_policy=policy)
    if op.name == "ScatterNd":
        yield Case([[0]], [1.0], [-1])
        yield Case([[0]], [1.0], [[2]])


@cases("DynamicPartition")
def partitions(op):
    for dtype in op.types():
        yield Case(op.values(dtype, (5, 2)), [2, 0, 2, 2, 0], num_partitions=4)
    for shape, rank in (((), 0), ((3, 2), 0), ((0, 2), 1), ((3, 0), 1), ((37,), 1), ((2, 3, 4), 2), ((9001, 40), 1)):
        yield Case(
            op.values(tf.float32, shape), op.random.integers(3, size=shape[:rank], dtype=np.int32), num_partitions=3
        )
    for parts in ([0, 2], [-1, 0], [0], [[0, 1]]):
        yield Case([1.0, 2.0], parts, num_partitions=2)


@cases("DynamicStitch", "ParallelDynamicStitch")
def stitches(op):
    def stitch(indices, row, dtype=tf.float32):
        indices = tuple(map(np.int32, indices))
        return Case(indices, tuple(op.values(dtype, part.shape + row) for part in indices))

    for dtype in op.types():
        yield stitch((4, [5, 0], [], [[1, 6], [3, 2]]), (2,), dtype)
    for row in ((), (0,), (2, 3)):
        yield stitch(([2, 0], [1]), row)
    yield stitch(np.split(op.random.permutation(9000), 3), (40,))
    yield stitch(([], []), (2,))
    yield stitch(([0, 3],), (2,), tf.string)
    yield stitch(([0, -1],), ())
    if op.name == "DynamicStitch":
        yield stitch(([0, 1, 2, 1], [2]), (2,))
    yield Case(([0, 1],), ([1.0],))
    yield Case(([0], [1]), ([1.0], [[2.0]]))
