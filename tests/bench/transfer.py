"""Latency and throughput from one scalar to 100 MB, on stock and on paramd. Run it with `make bench-transfer`."""

import json
import subprocess
import tempfile

import tensorflow as tf

from harness.tasks import BUILD, Daemon, Stock

SIZES = [4, 4_000, 100_000, 1_000_000, 10_000_000, 100_000_000]


def measure(address, via, graph_file, size):
    flags = ["--target", address, "--via", via, "--graph", graph_file, "--feed", "x", "--fetch", "y"]
    flags += ["--batch", str(size // 4), "--seconds", "2", "--json"]
    report = json.loads(subprocess.check_output([BUILD / "bin/paramd-bench", *flags]))
    return f"{report['p50_us']:,.0f} | {report['p99_us']:,.0f} | {report['megabytes_per_second']:,.1f}"


def main():
    with tf.Graph().as_default() as graph:
        tf.identity(tf.compat.v1.placeholder(tf.float32, [None], "x"), "y")
    print("| Bytes each way | Task | Protocol | p50 µs | p99 µs | MB/s |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, Stock.alone() as stock, Daemon.alone() as daemon:
        graph_file = tf.io.write_graph(graph, folder, "echo.pbtxt")
        routes = [("stock", stock, "worker"), *(("paramd", daemon, via) for via in ("worker", "grpc", "star"))]
        for size in SIZES:
            for name, task, via in routes:
                print(f"| {size:,} | {name} | {via} | {measure(task.address, via, graph_file, size)} |", flush=True)


if __name__ == "__main__":
    main()
