"""Under a strategy too, the layers give the model that local embeddings give. tests/slow has more recipes."""

import pytest
from keras_strategies import run_job


@pytest.mark.parametrize("kind", ["multi_worker", "parameter_server"])
def test_one_recipe(kind):
    run_job(kind)
