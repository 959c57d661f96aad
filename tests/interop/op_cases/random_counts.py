import numpy as np

from harness.differential import Case, Var, cases

TYPES = (np.float16, np.float32, np.float64, np.int32, np.int64)


@cases("RandomPoissonV2", "StatelessRandomPoisson")
def poisson(op):
    def case(samples, rates, dtype=np.int64):
        if op.name == "RandomPoissonV2":
            return Case(np.int32(samples), rates, dtype=dtype, seed=3, seed2=4, tolerance=0)
        return Case(np.int32([*samples, *np.shape(rates)]), [3, 4], rates, dtype=dtype, tolerance=0)

    for dtype in TYPES:
        yield case([40], np.array([[0, 1.5, 9.9], [10, 40, 900]]).astype(dtype), dtype)
    yield from (case(samples, 12.5) for samples in ([], [0], [3000], [-1]))
    yield case([3], -1.0)


def without_state(outputs):
    """Stock loses the new state if the old one is still shared, which is a matter of timing."""
    return {name: value for name, value in outputs.items() if name != "variable0"}


@cases("StatefulRandomBinomial", "StatelessRandomBinomial")
def binomial(op):
    def case(shape, counts, chances, dtype=np.int64):
        if op.name == "StatelessRandomBinomial":
            return Case(np.int32(shape), [3, 4], counts, chances, dtype=dtype, tolerance=0)
        inputs = (Var(np.int64([-300, 5, 1234])), np.int64(1), np.int32(shape), counts, chances)
        return Case(*inputs, dtype=dtype, tolerance=0, essence=without_state)

    counts, chances = np.array([[0], [7], [20], [1000]]), np.array([0, 0.01, 0.3, 0.5, 0.8, 1])
    for dtype in TYPES:
        yield case([15, 4, 6], counts.astype(dtype), chances.astype(dtype), dtype)
    yield from (case(shape, 45.0, 0.4) for shape in ([], [0], [3000], [-1]))
    yield case([2], 5.0, np.float32("nan"), np.float32)
    yield case([3], [5.0, 6.0], 0.5)
    yield case([2], [5.0, 6.0], [0.5, 0.5, 0.5])


@cases("NonDeterministicInts")
def unseeded(_):
    def described(outputs):
        return {
            name: np.array([*value.shape, value.itemsize, len(np.unique(value))]) for name, value in outputs.items()
        }

    for dtype in (np.int32, np.int64, np.uint32, np.uint64):
        yield Case(np.int64([2, 3]), dtype=dtype, essence=described)
    yield Case(np.int64([-1]))
