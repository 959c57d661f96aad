"""Under a strategy too, the layers give the model that local embeddings give. tests/slow has the other strategies."""

from keras_strategies import run_job


def test_parameter_server_strategy(tmp_path):
    run_job("parameter_server", tmp_path)
