"""Unmodified TensorFlow jobs give the same results on paramd as on stock ps tasks."""

import pytest

from harness.jobs import assert_same_as_stock


@pytest.mark.parametrize("job", ["linear", "widedeep", "control", "optimizers", "sessions", "tensors"])
def test_graph_job(job):
    assert_same_as_stock("graph_jobs.py", job)
