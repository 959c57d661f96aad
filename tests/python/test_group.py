"""Collectives from Python, among three daemons that paramd.start has started."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paramd
from harness.tasks import free_addresses


@pytest.fixture(scope="module")
def on_all():
    """Calls a function with each member's group and rank at once, and returns what each returned or raised."""
    settings = {"cluster": {"worker": free_addresses(3)}, "job": "worker"}
    settings["collective_leader"] = "/job:worker/replica:0/task:0"
    with contextlib.ExitStack() as stack:
        daemons = [stack.enter_context(paramd.start(task=task, **settings)) for task in range(3)]
        groups = [paramd.Group(stack.enter_context(daemon.connect()), 3, timeout=60) for daemon in daemons]
        threads = stack.enter_context(ThreadPoolExecutor(3))

        def call(function):
            futures = [threads.submit(function, group, rank) for rank, group in enumerate(groups)]
            return [future.exception() or future.result() for future in futures]

        yield call


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (100_000,)])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_results(on_all, shape, dtype):
    values = (3 * np.random.default_rng(0).integers(-9, 9, (3, *shape))).astype(dtype)
    expected = [values.sum(0), values.mean(0), values.min(0), values.max(0), values.prod(0), values, values[1]]

    def member(group, rank):
        own = values[rank]
        reduced = [group.all_reduce(own, op) for op in ("sum", "mean", "min", "max", "product")]
        group.barrier()
        return [*reduced, group.all_gather(own), group.broadcast(own, source=rank == 1)]

    for results in on_all(member):
        assert isinstance(results, list), results
        for result, wanted in zip(results, expected, strict=True):
            assert_array_equal(result, np.asarray(wanted, dtype), strict=True)


def test_in_place(on_all):
    arrays = [np.full(300_000, rank, np.float32) for rank in range(3)]
    on_all(lambda group, rank: group.all_reduce(arrays[rank], out=arrays[rank]))
    assert_array_equal(arrays, 3)


def sum_of_ranks_and_errors(group, rank):
    """Calls again until it succeeds. How many errors come first depends on who was where when the sequence ended."""
    errors = []
    while len(errors) < 10:
        try:
            return group.all_reduce(rank), errors
        except paramd.Error as error:
            errors.append(type(error))
    raise AssertionError(errors)


@pytest.mark.parametrize("late", [None, 0, 1])
def test_a_difference_is_named_and_the_group_recovers(on_all, late):
    def member(group, rank):
        time.sleep(0.2 * (rank == late))
        return group.all_reduce(np.ones(4 + (rank == 2), np.float32))

    first = on_all(member)
    assert all(isinstance(e, paramd.Error) and "[4]" in str(e) and "[5]" in str(e) for e in first), first
    assert any(isinstance(error, paramd.InvalidArgument) for error in first), first
    for error, (total, later) in zip(first, on_all(sum_of_ranks_and_errors)):
        assert total == 3 and paramd.Aborted in [type(error), *later]


def test_a_member_that_rejoins_makes_all_start_again(on_all):
    assert on_all(lambda group, _: group.barrier()) == [None] * 3
    on_all(lambda group, rank: rank == 1 and group.rejoin())
    for total, errors in on_all(sum_of_ranks_and_errors):
        assert total == 3 and paramd.Aborted in errors
