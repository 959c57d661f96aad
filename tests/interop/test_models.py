"""Recommendation and language models, as users write them, train on paramd as they do on stock ps tasks."""

import concurrent.futures

import numpy as np
import pytest

from harness.jobs import differences, run_job, stock_result
from harness.tasks import Daemon

MODELS = ["deepfm", "dcn", "dlrm", "din", "two_tower", "factorisation", "word2vec", "text_classifier"]


@pytest.fixture(scope="module")
def results():
    """One process trains them all, since starting TensorFlow takes longer than a model does."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        expected = pool.submit(stock_result, "models.py", *MODELS)
        actual = run_job(Daemon, "models.py", *MODELS)
        return expected.result(), actual


@pytest.mark.parametrize("model", MODELS)
def test_model(results, model):
    expected, actual = (result[model] for result in results)
    for side, result in (("stock", expected), ("paramd", actual)):
        assert "error" not in result, f"{side}: {result['error']}"
    assert np.isfinite(expected["loss"]).all()
    assert list(differences(expected, actual)) == []
