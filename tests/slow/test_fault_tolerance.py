"""The fault-tolerance cases that ship inside TensorFlow, with two paramd tasks and two stock workers."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
from tensorflow.python.distribute.coordinator.fault_tolerance_test_base import BaseFaultToleranceTest

from harness.jobs import JOB_ENVIRONMENT, JOBS


@pytest.mark.parametrize("case", [name for name in vars(BaseFaultToleranceTest) if name.startswith("test")])
def test_case(case, tmp_path):
    command, log = [sys.executable, "-B", JOBS / "fault_tolerance_job.py", case], tmp_path / "log"
    with log.open("w") as file:
        job = subprocess.Popen(command, stdout=file, stderr=file, env=JOB_ENVIRONMENT, process_group=0)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(300)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    assert job.wait() == 0, log.read_text()[-3000:]
