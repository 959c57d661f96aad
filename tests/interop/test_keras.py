"""Keras models under ParameterServerStrategy give the same results on paramd as on stock ps tasks."""

from harness.jobs import assert_cases_same_as_stock


def test_models():
    assert_cases_same_as_stock("keras_jobs.py", "ranking", "control_flow")
