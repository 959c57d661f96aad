"""Runs a TensorFlow job against stock ps tasks and against paramd, and compares the JSON that it prints."""

import contextlib
import hashlib
import json
import math
import subprocess
import sys
from pathlib import Path

from harness.tasks import ROOT, Daemon, Stock, environment, free_addresses

JOBS = Path(__file__).parents[1] / "jobs"
JOB_ENVIRONMENT = environment(PYTHONPATH=str(JOBS.parent))  # for free_addresses


def run_job(kind, script, *arguments, ps_tasks=2):
    """`script` is in jobs/, takes --ps and --worker, and serves the worker itself."""
    *ps, worker = free_addresses(ps_tasks + 1)
    with contextlib.ExitStack() as stack:
        for index in range(ps_tasks):
            stack.enter_context(kind.in_cluster({"ps": ps, "worker": [worker]}, "ps", index))
        command = [sys.executable, "-B", JOBS / script, *arguments, "--ps", ",".join(ps), "--worker", worker]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=JOB_ENVIRONMENT)
        assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def stock_result(script, *arguments):
    """Kept in the build folder for as long as the jobs and the interpreter stay the same."""
    sources = b"".join(path.read_bytes() for path in sorted(JOBS.glob("*.py")))
    key = hashlib.sha256(sources + repr((script, arguments, sys.executable)).encode()).hexdigest()
    cached = ROOT / "build" / "stock-results" / f"{key[:20]}.json"
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        cached.write_text(json.dumps(run_job(Stock, script, *arguments)))
    return json.loads(cached.read_text())


def differences(expected, actual, path=""):
    """Floats must agree to 1e-3 relative or 1e-4 absolute, and everything else exactly."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in sorted(expected.keys() | actual.keys()):
            yield from differences(expected.get(key, "<absent>"), actual.get(key, "<absent>"), f"{path}/{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual)):
            yield from differences(*pair, f"{path}[{index}]")
    elif isinstance(expected, float) and isinstance(actual, float):
        both_nan = math.isnan(expected) and math.isnan(actual)
        if not (both_nan or math.isclose(expected, actual, rel_tol=1e-3, abs_tol=1e-4)):
            yield f"{path}: stock {expected}, paramd {actual}"
    elif expected != actual:
        yield f"{path}: stock {expected!r:.200}, paramd {actual!r:.200}"


def assert_same_as_stock(script, *arguments):
    assert list(differences(stock_result(script, *arguments), run_job(Daemon, script, *arguments))) == []


def assert_cases_same_as_stock(script, *cases):
    """For a job that reports each of its cases, or how it failed."""
    expected = stock_result(script, *cases)
    assert all(any(name.startswith(case) for name in expected) for case in cases)
    assert not {name: result for name, result in expected.items() if "failed" in result}
    assert list(differences(expected, run_job(Daemon, script, *cases))) == []
