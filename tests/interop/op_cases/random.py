import numpy as np

from harness.differential import Case, cases


@cases("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
def floats(op):
    tolerance = 0 if op.name == "RandomUniform" else 0.3
    for dtype in op.types("dtype"):
        for shape in (np.int32([]), [0, 2], [1], np.int64([7, 9]), [100_003]):
            yield Case(shape, dtype=dtype, seed=87654321, seed2=-3, tolerance=tolerance)
    yield Case([5], dtype=np.float32, seed=-1)
    yield Case([5], dtype=np.float32, seed2=1 << 40)
    for shape in ([-1], [[2]]):
        yield Case(shape, dtype=np.float32, seed=1)


@cases("RandomUniformInt")
def integers(op):
    for dtype in (np.int32, np.int64):
        limits = np.iinfo(dtype)
        for low, high in ((0, 10), (-7, -6), (limits.min, limits.max), (3, 3)):
            yield Case([3, 11], dtype(low), dtype(high), seed=5, seed2=6)
    yield Case([0], 3, 3, seed=5)
    yield Case([2], [0], 3, seed=5)
