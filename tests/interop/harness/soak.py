"""Many steps, to see whether a daemon's memory creeps."""

import json
import subprocess

from harness.native import GrpcClient
from harness.tasks import BUILD, SANITIZED, wait_for


def run_steps(daemon, count):
    """At least `count` steps of TensorFlow's protocol, each with its clean-up."""
    command = [BUILD / "bin/paramd-bench", "--target", daemon.address, "--via", "worker", "--workload", "counter"]
    while count > 0:
        report = subprocess.check_output([*command, "--in-flight", "8", "--seconds", "0.5", "--json"], timeout=60)
        count -= json.loads(report)["calls"]


def assert_memory_is_flat(daemon, warm_up, work):
    """The daemon's own count must return to within a page of what it was after `warm_up`."""
    client = GrpcClient(daemon.address)
    warm_up()
    warm, resident = client.ask("GetStatus").memory_bytes, daemon.memory_mb()
    work()
    wait_for(lambda: client.ask("GetStatus").memory_bytes <= warm + 4096, "the memory to return", timeout=10)
    assert client.ask("GetStatus").live_steps == 0
    assert SANITIZED or daemon.memory_mb() < resident + 8  # ASan holds on to what is freed
