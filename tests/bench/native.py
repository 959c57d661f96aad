"""What a call of paramd-bench costs: a stock task through WorkerService, and paramd through gRPC and Star."""

import contextlib

from floors import FLOORS
from harness.tasks import Daemon, Stock
from measure import Comparison, loading, parse_options

WORKLOADS = ["echo", "counter", "chain", "many", "sparse", "rows", "dense", "bulk"]


def compare(name, stock, daemon, options):
    with contextlib.ExitStack() as stack:
        paths = {"stock": (stock, "worker"), "gRPC": (daemon, "grpc"), "Star": (daemon, "star")}
        contenders = {label: loading(task, "--workload", name, "--via", via) for label, (task, via) in paths.items()}
        if name == "echo":
            contenders["Star, 64 in flight"] = loading(daemon, "--in-flight", 64)
        if name in FLOORS:
            contenders["floor"] = stack.enter_context(FLOORS[name]("tcp"))
        result = Comparison(f"native {name}", contenders, options)
    result.save("native", name)
    if name in FLOORS:
        print(f"  Star costs {result.ratio('Star', 'floor'):.2f} times the floor, a bare TCP server")


def main():
    options = parse_options(__doc__, WORKLOADS)
    with Stock.alone() as stock, Daemon.alone() as daemon:
        for name in options.names:
            compare(name, stock, daemon, options)


if __name__ == "__main__":
    main()
