"""What a call of paramd-bench costs: a stock task through WorkerService, and paramd through gRPC and Star."""

import contextlib

from harness.tasks import Daemon, Stock
from measure import Comparison, Floor, loading, parse_options

WORKLOADS = ["echo", "counter", "chain", "many", "sparse", "rows", "dense", "bulk"]


def compare(name, options):
    with contextlib.ExitStack() as stack:
        stock, daemon = stack.enter_context(Stock.alone()), stack.enter_context(Daemon.alone())
        paths = {"stock": (stock, "worker"), "gRPC": (daemon, "grpc"), "Star": (daemon, "star")}
        contenders = {label: loading(task, "--workload", name, "--via", via) for label, (task, via) in paths.items()}
        if name == "echo":
            contenders["Star, 64 in flight"] = loading(daemon, "--in-flight", 64)
            contenders["bare gRPC echo"] = stack.enter_context(Floor("grpc"))
            contenders["bare TCP echo"] = stack.enter_context(Floor("tcp"))
        result = Comparison(f"native {name}", contenders, options)
    if name == "echo":
        for path, floor in [("gRPC", "gRPC"), ("Star", "TCP"), ("Star, 64 in flight", "TCP")]:
            print(f"  {path}: {result.ratio(path, f'bare {floor} echo'):.2f} times the bare {floor} echo")
    return result


if __name__ == "__main__":
    given = parse_options(__doc__, WORKLOADS)
    for workload in given.names:
        compare(workload, given)
