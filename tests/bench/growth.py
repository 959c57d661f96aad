"""How paramd's cost changes with more clients, larger graphs and tables, more threads, and large neighbours."""

import argparse
import contextlib
import subprocess
import tempfile

import tensorflow as tf

from harness.tasks import Daemon, Stock
from measure import Comparison, load_command, loading, parse_options

v1 = tf.compat.v1


def clients(options):
    for via in ("star", "worker"):
        with Daemon.alone() as daemon:
            flags = ["--via", via, "--workload", "counter", "--connections"]
            Comparison(
                f"counter via {via}", {f"{n} clients": loading(daemon, *flags, n) for n in (1, 8, 64, 512)}, options
            )


def sizes(options):
    larger = {"chain": ["--scale", 10], "many": ["--scale", 10], "rows": ["--rows", 10_000_000]}
    for name, flags in larger.items():
        with Daemon.alone() as daemon:
            contenders = {
                "usual": loading(daemon, "--workload", name),
                "ten times": loading(daemon, "--workload", name, *flags),
            }
            Comparison(f"size of {name}", contenders, options)


def threads(options):
    with tf.Graph().as_default() as graph:
        weights = v1.get_variable("weights", [1024, 1024], use_resource=True)
        tf.reduce_sum(tf.tanh(weights @ weights), name="total")
        v1.variables_initializer([weights], "init")
    with contextlib.ExitStack() as stack:
        path = tf.io.write_graph(graph, stack.enter_context(tempfile.TemporaryDirectory()), "graph.pbtxt")
        daemons = {f"--threads {n}": stack.enter_context(Daemon.alone("--threads", str(n))) for n in (1, 2)}
        flags = ["--graph", path, "--init", "init", "--fetch", "total"]
        Comparison("1024 x 1024 product", {label: loading(own, *flags) for label, own in daemons.items()}, options)


def beside_large_calls(server, via):
    def run(seconds):
        flags = ["--via", via, "--workload", "bulk", "--connections", 2]
        with subprocess.Popen(load_command(server, 1000, *flags), stdout=subprocess.DEVNULL) as large:
            try:
                return loading(server, "--via", via, "--rate", 500, "--warmup", 0.5)(seconds)
            finally:
                large.terminate()

    return run


def neighbours(options):
    """The CPU column includes the large calls."""
    with Stock.alone() as stock, Daemon.alone() as daemon:
        paths = {"stock": (stock, "worker"), "WorkerService": (daemon, "worker"), "Star": (daemon, "star")}
        contenders = {label: beside_large_calls(*path) for label, path in paths.items()}
        longer = argparse.Namespace(seconds=2 * options.seconds, rounds=options.rounds)
        result = Comparison("echo beside bulk", contenders, longer)
    for label in ("WorkerService", "Star"):
        print(f"  {label}: p99 is {result.ratio(label, 'stock', 'p99_us'):.2f} times stock's")


SECTIONS = {section.__name__: section for section in (clients, sizes, threads, neighbours)}

if __name__ == "__main__":
    given = parse_options(__doc__, SECTIONS)
    for section in given.names:
        SECTIONS[section](given)
