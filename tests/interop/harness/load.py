"""paramd-bench and paramctl as child processes."""

import json
import subprocess

from harness.tasks import BUILD

DOORS = ["star", "grpc", "worker"]


def bench_command(address, via, *flags):
    flags = ["--target", address, "--via", via, "--warmup", "0", "--json", *flags]
    return [BUILD / "bin" / "paramd-bench", *map(str, flags)]


def bench(address, via, *flags):
    """The report of a run in which every call succeeded."""
    done = subprocess.run(bench_command(address, via, *flags), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["calls"] > 0 and report["errors"] == 0
    return report


def paramctl(address, *arguments):
    """The exit code, and what was printed as JSON."""
    command = [BUILD / "bin" / "paramctl", *map(str, arguments), "--target", address, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "Sanitizer" not in done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout)
