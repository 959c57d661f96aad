"""Text features, sparse lookups, sampled losses and summaries together, in the graph that TensorFlow makes of them."""

from harness.jobs import assert_same_as_stock


def test_a_model_of_hashed_and_crossed_features_trains_as_on_stock():
    assert_same_as_stock("sparse_job.py")
