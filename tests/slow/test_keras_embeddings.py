"""All recipes of keras_strategy_job.py, and the DeepFM example through the kill of a member."""

import importlib
import os
import re
import subprocess
import sys

import pytest

from harness.etcd import etcd_program
from harness.tasks import ROOT, environment


@pytest.mark.parametrize("kind", ["mirrored", "multi_worker", "parameter_server"])
def test_all_recipes_under_a_strategy(monkeypatch, tmp_path, kind):
    monkeypatch.syspath_prepend(ROOT / "tests/tensorflow")
    importlib.import_module("keras_strategies").run_job(kind, tmp_path, "all")


def test_the_example_trains_through_a_kill():
    path = f"{os.path.dirname(etcd_program())}:{os.environ['PATH']}"
    command = [sys.executable, "-B", ROOT / "examples/keras_deepfm.py", "--kill-member"]
    output = subprocess.check_output(
        command, env=environment(PATH=path, PYTHONPATH=str(ROOT / "client/python")), text=True
    )
    assert "Killing the member" in output
    assert float(re.search(r"AUC on the test set: ([\d.]+)", output)[1]) > 0.8
