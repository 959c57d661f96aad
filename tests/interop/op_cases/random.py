import itertools

import numpy as np
import tensorflow as tf

from harness.differential import SHAPES, Case, Var, cases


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


KEY, COUNTER = np.uint64([0xFEDCBA9876543210]), np.uint64([(1 << 64) - 3, 7])
STATE = np.int64([-300, 5, 1234])
STATELESS = ["RandomUniform", "RandomNormal", "TruncatedNormal", "RandomUniformInt", "RandomUniformFullInt"]
STATEFUL = ["Uniform", "StandardNormalV2", "TruncatedNormal", "UniformInt", "UniformFullInt"]


def sources(op):
    """The inputs and attrs that give an op its generator: first good ones, then others."""
    names = {arg.name: arg for arg in op.definition.input_arg}
    if "seed" in names:
        return [((seed,), {}) for seed in ([-1, 2], np.int64([1 << 40, -5]), [0, 0], [1], [[1, 2]])]
    if "key" in names:
        keys = [(KEY, COUNTER, algorithm) for algorithm in (1, 3, 2, 9, [1])]
        keys += [(KEY, np.uint64([1, 2, 3]), 1), (COUNTER, COUNTER, 1), (KEY[0], COUNTER, 1)]
        return [(inputs, {}) for inputs in keys]
    if "resource" in names:
        number = tf.as_dtype(op.definition.input_arg[1].type).as_numpy_dtype
        states = [STATE[:2], STATE[None], STATE.astype(np.int32)]
        states += [np.append(STATE, 9)] * (op.name != "RngReadAndSkip")  # on which stock crashes
        variables = [(Var(STATE), number(algorithm)) for algorithm in (1, 3, 2, 9, [1])]
        variables += [(Var(state), number(1)) for state in states] + [(Var(STATE, initialized=False), number(1))]
        return [(inputs, {}) for inputs in variables]
    return [((), {"seed": 11, "seed2": -12})]


@cases(*(f"Stateless{name}{version}" for name in STATELESS for version in ("", "V2")))
@cases(*(f"Stateful{name}" for name in STATEFUL))
def from_given_state(op):
    def case(shape, source, dtype, limits=(-7, 1000), **options):
        inputs = (*source, shape) if op.name.startswith("Stateful") else (shape, *source)
        limits = map(dtype.as_numpy_dtype, limits) if "UniformInt" in op.name else ()
        return Case(*inputs, *limits, dtype=dtype, tolerance=0.3 * ("Normal" in op.name), **options)

    (good, _), *others = sources(op)
    types = op.types("dtype")
    for dtype in types:
        yield case([7, 9], good, dtype)
    for shape in (np.int32([]), [0, 2], np.int64([20_003]), [-1], [[2]]):
        yield case(shape, good, types[0])
    for source, _ in others:
        yield case([5], source, types[0])
    if "UniformInt" in op.name:
        for shape, limits in itertools.product(([4], [0]), ((3, 3), (tf.int64.min, tf.int64.max))):
            yield case(shape, good, tf.int64, limits)
    if op.name.startswith("Stateless") and op.name.endswith("V2"):
        yield case([5], (KEY, KEY, 1), types[0], refused_with="INVALID_ARGUMENT")


@cases("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg", "StatelessRandomGetAlg")
def keys(op):
    for inputs, _ in sources(op):
        yield Case(*inputs)


@cases("RngSkip", "RngReadAndSkip")
def skips(op):
    number = np.int64 if op.name == "RngSkip" else np.uint64
    for source, _ in sources(op):
        yield Case(*source, number(3))
    for delta in (0, 1 << 60, [1]):
        yield Case(*sources(op)[0][0], number(delta))


@cases("RandomShuffle", "StatelessShuffle")
def shuffle(op):
    (good, attrs), *others = sources(op)
    for dtype in op.types():
        yield Case(op.values(dtype, (9, 2), 0, 100), *good, **attrs)
    for shape in SHAPES:
        yield Case(op.values(tf.float32, shape), *good, **attrs)
    for source, _ in others:
        yield Case(np.arange(9), *source)


# Stock's numbers from this op and the next depend on its threads once it splits the rows, so the cases are small.
@cases("Multinomial", "StatelessMultinomial")
def multinomial(op):
    (good, attrs), *others = sources(op)
    for dtype, output_dtype in itertools.product(op.types(), (tf.int32, tf.int64)):
        yield Case(op.values(dtype, (3, 5), -1, 1), 7, *good, output_dtype=output_dtype, **attrs)
    for shape, samples in (
        ((1, 1000), 500),
        ((0, 3), 2),
        ((2, 3), 0),
        ((2, 0), 1),
        ((2, 3), -1),
        ((3,), 1),
        ((2, 3), [1]),
    ):
        yield Case(op.values(tf.float32, shape), samples, *good, **attrs)
    yield Case([[np.nan, 900, np.inf, 901], [-np.inf] * 4], 9, *good, **attrs)
    for source, _ in others:
        yield Case([[0.0, 0.0]], 9, *source)


@cases("ParameterizedTruncatedNormal")
def truncated_normal(op):
    def case(shape, *parameters, dtype=tf.float32):
        return Case(shape, *(np.array(value, dtype.as_numpy_dtype) for value in parameters), seed=3, tolerance=4)

    bounds = [(-5, 5), (0.5, 2), (4, 4.5), (4, np.inf), (-np.inf, -3), (-20, -4)]
    for dtype, (low, high) in itertools.product(op.types("dtype"), bounds):
        yield case([3, 7], 1, 2, low, high, dtype=dtype)
    yield case([3, 2], [0, 5, -5], [1], [-1, 6, -9], 7)
    yield case([0], 0, 1, -1, 1)
    for parameters in (
        (0, 0, -1, 1),
        (0, 1, 1, 1),
        (0, 1, -np.inf, np.inf),
        (np.nan, 1, 0, 1),
        ([0, 0], 1, -1, 1),
        ([[0]], 1, -1, 1),
    ):
        yield case([3], *parameters)
    yield case(np.int32([]), 0, 1, -1, 1)


@cases("RandomGamma", "StatelessRandomGammaV2", "StatelessRandomGammaV3")
def gamma(op):
    (good, attrs), *others = sources(op)
    alphas = np.array([[0.2, 1, 1.5], [30, np.nan, 0]])
    for dtype in op.types("T" if op.name == "RandomGamma" else "dtype"):
        yield Case([11, 2, 3], *good, alphas.astype(dtype.as_numpy_dtype), **attrs)
    for shape, alpha in ((np.int32([]), 2.0), ([0], 2.0), ([5000], 0.5), ([3], [1.0, 2.0]), ([-1], 2.0)):
        yield Case(shape, *good, alpha, **attrs)
    for source, _ in others:
        yield Case([4], *source, 2.0)


@cases("FixedUnigramCandidateSampler", "LearnedUnigramCandidateSampler", "ThreadUnsafeUnigramCandidateSampler")
def unigram_candidates(op):
    def case(classes, range_max, weight_count=None, **attrs):
        if "Fixed" in op.name:
            attrs["unigrams"] = op.random.integers(1, 99, range_max if weight_count is None else weight_count)
        defaults = {"num_true": 2, "num_sampled": 9, "unique": True, "seed": 4}
        return Case(np.int64(classes), range_max=range_max, **defaults | attrs)

    for range_max, unique in itertools.product((16, 1000, 11, 5), (False, True)):
        yield case([[0, 3], [4, 4]], range_max, unique=unique)
    for classes in (np.zeros((0, 2)), [0, 1], [[0]], [[0, 16]], [[-1, 0]]):
        yield case(classes, 16)
    if "Fixed" in op.name:
        yield case([[0, 3]], 16, 14, num_reserved_ids=2, distortion=0.75)
        yield case([[0, 3]], 16, 45, num_reserved_ids=4, num_shards=3, shard=1)
        yield case([[0, 3]], 16, 15)
        yield case([[0, 3]], 16, 0)
        yield case([[0, 3]], 16, 6, num_reserved_ids=10, refused_with="INVALID_ARGUMENT")


@cases("AllCandidateSampler")
def all_candidates(op):
    for classes in ([[0, 3], [2, 2]], np.zeros((0, 2)), [0, 1], [[0]], [[0, 4]]):
        yield Case(np.int64(classes), num_true=2, num_sampled=4, unique=True)


@cases("UniformCandidateSampler", "LogUniformCandidateSampler")
def candidates(op):
    classes = np.int64([[0, 3], [15, 7], [1, 1]])
    for range_max, unique in itertools.product((16, 1000, 3 << 61, 5), (False, True)):
        yield Case(classes % range_max, num_true=2, num_sampled=14, unique=unique, range_max=range_max, seed=4)
    for given in (classes[:0], classes[0], classes[:, :1], classes + 10, -classes):
        yield Case(given, num_true=2, num_sampled=3, unique=True, range_max=16, seed=4)


@cases("ComputeAccidentalHits")
def accidental_hits(op):
    classes = op.random.integers(30, size=(20, 2))
    for sampled in (op.random.integers(30, size=25), np.int64([]), classes):
        yield Case(classes, sampled, num_true=2)
    yield Case(classes, classes[0], num_true=1)
