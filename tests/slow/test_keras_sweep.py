"""More Keras models, a small case for each part of Keras, and the manual's example."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.jobs import assert_cases_same_as_stock
from harness.tasks import PARAMD, ROOT, environment, free_addresses

GROUPS = [
    ("optimizer_current",),
    ("optimizer_legacy", "optimizer_ema"),
    ("constraint", "precision", "initializer", "metric"),
    ("layer", "sampled_softmax", "feature_columns"),
    ("preprocessing", "callback", "saver", "checkpoint", "exact_evaluation", "variable_methods", "generator"),
]


def test_models():
    assert_cases_same_as_stock("keras_jobs.py", "images", "sequences", "resumed")


@pytest.mark.parametrize("group", GROUPS, ids="-".join)
def test_cases(group):
    assert_cases_same_as_stock("keras_sweep.py", *group)


def test_other_uses_of_a_ps():
    assert_cases_same_as_stock("strategy_cases.py")


def test_the_example_in_the_manual_learns(tmp_path):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/start-tensorflow.md").read_text(), re.DOTALL))
    (tmp_path / "train.py").write_text(blocks["python"])
    addresses = iter(free_addresses(4))
    script = re.sub(r"127\.0\.0\.1:\d+", lambda _: next(addresses), blocks["sh"])
    env = environment(PATH=f"{PARAMD.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    with (tmp_path / "log").open("w") as log:
        shell = subprocess.Popen(["sh", "-ec", script], cwd=tmp_path, env=env, stdout=log, stderr=log, process_group=0)
    try:
        code = shell.wait(300)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    output = (tmp_path / "log").read_text()
    assert code == 0, output[-3000:]
    assert float(re.findall(r"accuracy: ([\d.]+)", output)[-1]) > 0.9
    assert (tmp_path / "model" / "saved_model.pb").exists()
