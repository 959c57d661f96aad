"""Times servers in turn, round after round, so that the machine's noise falls on all of them alike."""

import argparse
import dataclasses
import json
import statistics
import subprocess
import time

import results
from harness.tasks import BUILD


@dataclasses.dataclass
class Sample:
    cpu_us: float
    per_second: float
    p50_us: float
    p99_us: float
    resident_mb: float


def sample_of(server, cpu_seconds, latencies):
    latencies = sorted(latencies)
    p50, p99 = (latencies[int(len(latencies) * fraction)] * 1e6 for fraction in (0.5, 0.99))
    return Sample(cpu_seconds / len(latencies) * 1e6, len(latencies) / sum(latencies), p50, p99, server.memory_mb())


def stepping(server, step):
    """A contender, which is a function from seconds to a Sample, that calls `step` over and over."""

    def run(seconds):
        for _ in range(3):
            step()
        cpu, times = server.cpu_seconds(), [time.monotonic()]
        while times[-1] - times[0] < seconds:
            step()
            times.append(time.monotonic())
        return sample_of(server, server.cpu_seconds() - cpu, (b - a for a, b in zip(times, times[1:])))

    return run


def load_command(server, seconds, *flags):
    own = ["--target", server.address, "--pid", server.process.pid, "--seconds", seconds, "--json"]
    return [BUILD / "bin/paramd-bench", *map(str, own + list(flags))]


def loading(server, *flags):
    """A contender that runs paramd-bench with these flags."""

    def run(seconds):
        with subprocess.Popen(load_command(server, seconds, *flags), stdout=subprocess.PIPE) as process:
            resident = 0
            while process.poll() is None:
                resident = max(resident, server.memory_mb())
                time.sleep(0.25)
            report = json.load(process.stdout)
        assert process.returncode == 0, report
        return Sample(*(report[key] for key in ("cpu_us_per_call", "calls_per_second", "p50_us", "p99_us")), resident)

    return run


class Comparison:
    """Measures named contenders and prints their medians. The first is what the others are compared with."""

    def __init__(self, title, contenders, options):
        self._rounds = [{name: run(options.seconds) for name, run in contenders.items()} for _ in range(options.rounds)]
        first = next(iter(contenders))
        print(f"\n{title:24}{'CPU us':>10}{'ratio':>8}{'per second':>12}{'p50 us':>10}{'p99 us':>10}{'MB':>7}")
        for name in contenders:
            cpu, rate, p50, p99, resident = (self.median(name, field.name) for field in dataclasses.fields(Sample))
            ratio = self.ratio(first, name)
            print(f"  {name:22}{cpu:10.1f}{ratio:8.2f}{rate:12.0f}{p50:10.0f}{p99:10.0f}{resident:7.0f}", flush=True)

    def save(self, part, workload):
        """Saves each contender's CPU time under its name, and its memory under "NAME MB"."""
        rounds = [
            {name: sample.cpu_us for name, sample in samples.items()}
            | {f"{name} MB": sample.resident_mb for name, sample in samples.items()}
            for samples in self._rounds
        ]
        results.save(part, workload, rounds)

    def median(self, name, field="cpu_us"):
        return statistics.median(getattr(samples[name], field) for samples in self._rounds)

    def ratio(self, over, under, field="cpu_us"):
        """The median of the ratios within each round."""
        return statistics.median(getattr(own[over], field) / getattr(own[under], field) for own in self._rounds)


def parse_options(description, names):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(names), help=" ".join(names))
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"unknown: {' '.join(sorted(unknown))}")
    return options
