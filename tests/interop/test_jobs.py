"""Unmodified TensorFlow jobs give the same results on paramd as on stock ps tasks."""

import pytest

from harness.jobs import differences, run_job, stock_result
from harness.tasks import Daemon

JOBS = [
    *("linear", "mlp", "widedeep", "sync", "optimizers"),
    *("checkpoint", "pretrained", "tables", "sessions", "tensors"),
    *("control", "functions", "errors"),
]


@pytest.fixture(scope="module")
def results():
    """One process runs them all, since starting TensorFlow takes longer than a job does."""
    return stock_result("graph_jobs.py", *JOBS), run_job(Daemon, "graph_jobs.py", *JOBS)


@pytest.mark.parametrize("job", JOBS)
def test_graph_job(results, job):
    expected, actual = (result[job] for result in results)
    assert "failed" not in expected, f"stock: {expected['failed']}"
    assert "failed" not in actual, f"paramd: {actual['failed']}"
    assert list(differences(expected, actual)) == []
