"""Crowds and messages at full size. Needs 8 GB of memory. With `-s` it prints the peaks of resident memory."""

import contextlib
import socket

import numpy as np
import pytest
import tensorflow as tf

from harness.load import DOORS, bench
from harness.native import StarClient
from harness.tasks import Daemon
from harness.worker import Worker, fails_with

MIB = 1 << 20
FLOAT = {"T": tf.float32}


# Star has no buffers outside the budget, and a thousand such clients on one host use up the kernel's TCP memory.
@pytest.mark.parametrize(
    ("via", "clients", "most_mb"),
    [*((via, 256, 600) for via in DOORS), ("grpc", 1000, 950), ("worker", 1000, 950)],
)
def test_a_crowd_pushes_4_mib_at_a_budget_of_512_mib(via, clients, most_mb):
    """It lasts until each client has made a few calls, since gRPC's read buffers grow with them."""
    with Daemon.alone("--memory-budget", "512MiB") as task:
        report = bench(task.address, via, "--workload", "bulk", "--connections", clients, "--seconds", 10)
        peak = task.memory_mb("VmHWM") * MIB / 1e6
        print(f"\n{via}, {clients} clients: {report['calls']} calls, at most {peak:.0f} MB resident")
        assert report["calls"] >= clients and peak < most_mb
        bench(task.address, via, "--workload", "dense", "--seconds", "0.2")


def test_300_mb_need_no_setting():
    with Daemon.alone() as task:
        worker, x = Worker(task.address), np.arange(300 << 18, dtype=np.float32)
        graph = worker.graph()
        graph.send(graph.add("Neg", graph.receive("x"), **FLOAT), "y")
        assert np.array_equal(worker.run_once(graph, {"x": x}, ["y"])["y"], -x)


def test_a_fetch_just_under_and_just_over_2_gib():
    with Daemon.alone() as task:
        worker = Worker(task.address)
        graph = worker.graph()
        graph.send(graph.add("Fill", graph.receive("size", tf.int32), graph.const(3.0), **FLOAT), "y")
        handle, count = worker.register(graph), 1 << 29
        with fails_with("RESOURCE_EXHAUSTED", "would be 2147483", "partition the variable"):
            worker.run(handle, {"size": [count]}, ["y"])
        y = worker.run(handle, {"size": [count - 1000]}, ["y"], timeout=600)["y"]
        assert y.shape == (count - 1000,) and y[0] == y[-1] == 3


def test_a_star_client_that_never_says_hello_is_dropped():
    with Daemon.alone() as task, contextlib.closing(StarClient(task.address)) as greeted:
        with socket.create_connection(greeted.star_address, 60) as silent:
            assert silent.recv(1) == b""
        task.wait_for_log("has not said hello in 10 seconds")
        with fails_with("NOT_FOUND"):
            greeted.run("absent")
