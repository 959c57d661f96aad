"""Drives jobs/coordinator_job.py."""

import json
import select
import subprocess
import sys
import tempfile

from harness.jobs import JOB_ENVIRONMENT, JOBS


class Coordinator:
    def __init__(self, cluster, *flags):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - lives with the process
        command = [sys.executable, "-B", JOBS / "coordinator_job.py", *cluster.flags(), *flags]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, text=True, env=JOB_ENVIRONMENT
        )

    def __call__(self, *command, timeout=180):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        answered = select.select([self.process.stdout], [], [], timeout)[0]
        line = self.process.stdout.readline() if answered else ""
        if not line:
            self._log.seek(0)
            raise AssertionError(f"no answer to {command}:\n{self._log.read()[-3000:]}")
        return json.loads(line)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
