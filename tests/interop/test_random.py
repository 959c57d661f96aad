"""What one call of a random op cannot show: how streams move on, and that threads change nothing."""

import numpy as np
import pytest
import tensorflow as tf

from harness.graphs import unique
from harness.tasks import Daemon
from harness.worker import Worker, fails_with, fetched

SAMPLER = {"num_true": 1, "num_sampled": 9, "unique": True, "range_max": 50}
INDEX = {"T": tf.int32}


def runs(task, op, inputs, dtype, attrs, count):
    graph = task.graph()
    graph.send(graph.add(op, *map(graph.const, inputs), seed=7, seed2=8, **attrs), "drawn", dtype)
    handle = task.register(graph)
    return np.array([task.run(handle, fetches=["drawn"])["drawn"] for _ in range(count)])


@pytest.mark.parametrize(
    ("op", "inputs", "dtype", "attrs"),
    [
        ("RandomUniform", [[5]], tf.float32, INDEX | {"dtype": tf.float32}),
        ("RandomShuffle", [list(range(9))], tf.int32, INDEX),
        ("RandomShuffle", [list(range(10))], tf.int32, INDEX),
        ("Multinomial", [[[0.0, 0.5, 1.0]] * 2, 5], tf.int64, {"T": tf.float32}),
        ("RandomGamma", [[3], [0.5, 2.0]], tf.float32, {"S": tf.int32, "T": tf.float32}),
        ("ParameterizedTruncatedNormal", [[5], 0.0, 1.0, -1.0, 1.0], tf.float32, INDEX | {"dtype": tf.float32}),
        (
            "ParameterizedTruncatedNormal",
            [[2, 3], [0.0, 1.0], 1.0, -1.0, 1.0],
            tf.float32,
            INDEX | {"dtype": tf.float32},
        ),
        ("UniformCandidateSampler", [np.int64([[1]])], tf.int64, SAMPLER),
        ("LogUniformCandidateSampler", [np.int64([[1]])], tf.int64, SAMPLER),
        ("FixedUnigramCandidateSampler", [np.int64([[1]])], tf.int64, SAMPLER | {"unigrams": range(50)}),
        ("LearnedUnigramCandidateSampler", [np.int64([[1], [49], [7]] * 20)], tf.int64, SAMPLER),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_later_runs_draw_what_stock_draws(stock, worker, op, inputs, dtype, attrs):
    expected, actual = (runs(task, op, inputs, dtype, attrs, 3) for task in (stock, worker))
    assert (actual[0] != actual[1]).any()
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_unigram_weights_from_a_file(stock, worker, tmp_path):
    path = tmp_path / "counts.csv"
    attrs = SAMPLER | {"vocab_file": str(path), "num_reserved_ids": 2, "distortion": 0.75}
    arguments = ("FixedUnigramCandidateSampler", [np.int64([[1]])], tf.int64, attrs, 3)
    path.write_text("".join(f"word,{index},{index * 1.5}\r\n" for index in range(48)) + "\n")
    np.testing.assert_array_equal(runs(worker, *arguments), runs(stock, *arguments))
    path.write_text("word,many\n" * 48)
    with fails_with("INVALID_ARGUMENT", "word,many"):
        runs(worker, *arguments)


def test_a_large_multinomial_follows_its_logits_whatever_the_threads(worker):
    chances = np.float32([0.1, 0.2, 0.7])
    arguments = ("Multinomial", [np.tile(np.log(chances), (1001, 1)), 333], tf.int64, {"T": tf.float32}, 1)
    drawn = runs(worker, *arguments)
    np.testing.assert_allclose(np.bincount(drawn.ravel()) / drawn.size, chances, atol=0.005)
    with Daemon.alone("--threads", "1") as single:
        np.testing.assert_array_equal(runs(Worker(single.address), *arguments), drawn)


def test_concurrent_draws_from_one_variable_never_overlap(worker):
    name, setup, graph = unique("generator"), worker.graph(), worker.graph()
    setup.add("AssignVariableOp", setup.variable(name, tf.int64), setup.const(np.int64([0, 0, 5])), dtype=tf.int64)
    worker.run_once(setup)
    state = graph.add("RngReadAndSkip", graph.variable(name, tf.int64), graph.const(1), graph.const(np.uint64(1)))
    graph.send(state, "state", tf.int64)
    handle = worker.register(graph)
    calls = [worker.start_run(handle, fetches=["state"]) for _ in range(100)]
    assert sorted(fetched(call.result())["state"][0] for call in calls) == list(range(0, 100 * 256, 256))
