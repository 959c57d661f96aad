"""All-reduce of float32 over loopback TCP: stock TensorFlow, paramd and Gloo, in turn, on as many processes.

    make bench-allreduce ARGS="[--members N] [--sizes BYTES,...] [--seconds S] [--rounds N]"

paramd-bench drives stock and paramd. A `step` is one call to each member with one all-reduce in it, so its time
includes the calls. Gloo is a library, and makes no call; `chained` is like it, with 20 all-reduces in a step, each
after the last. Figures are the median over the rounds of each round's median, in microseconds.
"""

import argparse
import json
import statistics
import subprocess
import tempfile

import results
from harness.groups import Cluster
from harness.tasks import BUILD, Daemon, Stock

CHAIN = 20


def bench(cluster: Cluster, via: str, per_step: int, sizes: list[int], seconds: float) -> list[float]:
    command = [BUILD / "bin/paramd-bench", "--workload", "allreduce", "--json", "--via", via]
    command += ["--target", ",".join(cluster.addresses), "--sizes", ",".join(map(str, sizes))]
    command += ["--seconds", str(seconds), "--scale", str(per_step)]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return [row["p50_us"] for row in report["sizes"]]


def gloo(members: int, sizes: list[int], seconds: float) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = [str(members), folder, str(seconds / 2), *map(str, sizes)]
        program = BUILD / "bin/gloo-allreduce"
        ranks = [subprocess.Popen([program, str(rank), *arguments], stdout=subprocess.PIPE) for rank in range(members)]
        outputs = [rank.communicate()[0] for rank in ranks]
    assert not any(rank.returncode for rank in ranks), "Gloo failed"
    return [float(line) for line in outputs[0].split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--members", type=int, default=4)
    parser.add_argument("--sizes", default="4096,65536,1048576,16777216")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sizes = [int(size) for size in args.sizes.split(",")]

    with Cluster([Stock] * args.members) as stock, Cluster([Daemon] * args.members) as ours:
        runs = {
            "stock step": lambda: bench(stock, "worker", 1, sizes, args.seconds),
            "paramd step, TensorFlow's protocol": lambda: bench(ours, "worker", 1, sizes, args.seconds),
            "paramd step, Star": lambda: bench(ours, "star", 1, sizes, args.seconds),
            "stock chained": lambda: bench(stock, "worker", CHAIN, sizes, args.seconds),
            "paramd chained": lambda: bench(ours, "star", CHAIN, sizes, args.seconds),
            "Gloo": lambda: gloo(args.members, sizes, args.seconds),
        }
        rounds = [{name: run() for name, run in runs.items()} for _ in range(args.rounds)]

    for index, size in enumerate(sizes):
        results.save("allreduce", str(size), ({name: figures[name][index] for name in runs} for figures in rounds))
    print(f"| {args.members} members, µs | " + " | ".join(f"{size / 1024:,g} KiB" for size in sizes) + " |")
    print("|---" * (len(sizes) + 1) + "|")
    for name in runs:
        medians = [statistics.median(figures[name][i] for figures in rounds) for i in range(len(sizes))]
        print(f"| {name} | " + " | ".join(f"{median:,.0f}" for median in medians) + " |")


if __name__ == "__main__":
    main()
