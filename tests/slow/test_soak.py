"""A long run."""

from harness.soak import assert_memory_is_flat, run_steps
from harness.tasks import Daemon


def test_100_000_steps_leave_nothing_behind():
    with Daemon.alone() as daemon:
        assert_memory_is_flat(daemon, lambda: run_steps(daemon, 1000), lambda: run_steps(daemon, 100_000))
