"""What metrics and the profiler cost a step, in the daemon's instructions as callgrind counts them.

    make bench-observe ARGS="[--rounds N] [WORKLOAD ...]"

The workloads are those of cost.py. The baseline is a build with the hooks compiled away. `idle` is the real daemon,
which always keeps its metrics; `expensive` and `all` are the same while it records a profile. What --http adds goes by
the second and not by the step, so it is counted apart: a scrape of /metrics, and the health probe of each second.
"""

import argparse
import contextlib
import re
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import tensorflow as tf

from cost import WORKLOADS
from harness.tasks import BUILD, Process, free_addresses, task_flags
from harness.worker import Worker

# Cheap nodes are timed in one run out of 64, so these are multiples of that.
STEPS = {"chain": 512, "echo": 512}
DEFAULT_STEPS, SCRAPES = 64, 5
LEVELS = {"expensive": b"", "all": b"\x08\x01"}  # StartProfileRequest


class Counted(Process):
    def __init__(self, program, *flags):
        self.folder = tempfile.TemporaryDirectory()
        output = f"--callgrind-out-file={self.folder.name}/counts"
        super().__init__(
            ["valgrind", "--tool=callgrind", "--instr-atstart=no", output, BUILD / "bin" / program, *flags]
        )
        self.address = self.wait_for_log(r"listening on (\S+)\n")[1]

    def control(self, command):
        subprocess.run(["callgrind_control", command, str(self.process.pid)], check=True, capture_output=True)

    def count(self, action, times):
        self.control("--zero")
        for _ in range(times):
            action()
        self.control("--dump")
        (dump,) = Path(self.folder.name).glob("counts.*")
        total = int(re.search(r"^totals: (\d+)", dump.read_text(), re.MULTILINE)[1])
        dump.unlink()
        return total / times

    def stop(self):
        self.kill()
        self.folder.cleanup()


@contextlib.contextmanager
def running(name, program, *flags):
    ps_address, worker_address = free_addresses(2)
    cluster = {"ps": [ps_address], "worker": [worker_address]}
    with Counted(program, *task_flags(cluster), "--threads", "2", *flags) as ps:
        worker = tf.distribute.Server(cluster, job_name="worker", task_index=0)
        with WORKLOADS[name](ps, worker, cluster) as step:
            step()
            ps.control("--instr=on")
            for _ in range(DEFAULT_STEPS):
                step()
            yield ps, lambda: ps.count(step, STEPS.get(name, DEFAULT_STEPS))


def compare(name, rounds):
    with running(name, "paramd-unobserved") as (_, bare), running(name, "paramd") as (ps, real):
        channel = Worker(ps.address).channel

        def profiled(level):
            channel.unary_unary("/paramd.v1.Monitor/StartProfile")(LEVELS[level])
            count = real()
            channel.unary_unary("/paramd.v1.Monitor/StopProfile")(b"")
            return count

        counts = [(bare(), real(), profiled("expensive"), profiled("all")) for _ in range(rounds)]
    baseline, *others = map(statistics.median, zip(*counts, strict=True))
    spread = (max(row[0] for row in counts) - min(row[0] for row in counts)) / baseline
    changes = "".join(f"{count / baseline - 1:+11.2%}" for count in others)
    print(f"{name:8}{baseline:12,.0f}{spread:9.2%}{changes}", flush=True)


def count_http():
    with Counted("paramd", "--listen", "127.0.0.1:0", "--http", "0") as ps:
        url = ps.wait_for_log(r"status page is at (\S+)")[1] + "metrics"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        ps.control("--instr=on")
        second = ps.count(lambda: time.sleep(1), SCRAPES)
        scrape = ps.count(lambda: opener.open(url).read(), SCRAPES)
    print(f"--http: {second:,.0f} for an idle second, and {scrape:,.0f} for a scrape of an empty daemon")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["chain", "sparse"], help=" ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("workload    baseline   spread       idle  expensive        all")
    for name in args.workloads:
        compare(name, args.rounds)
    count_http()


if __name__ == "__main__":
    main()
