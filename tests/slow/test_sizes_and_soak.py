"""Tensors up to the end of TensorFlow's protocol, and a long run."""

import numpy as np
import tensorflow as tf

from harness.soak import assert_memory_is_flat, run_steps
from harness.tasks import Daemon
from harness.worker import Worker, fails_with


def test_100_000_steps_leave_nothing_behind():
    with Daemon.alone() as daemon:
        assert_memory_is_flat(daemon, lambda: run_steps(daemon, 1000), lambda: run_steps(daemon, 100_000))


def test_300_mb_go_in_and_come_back_with_no_setting():
    x = np.arange(75_000_000, dtype=np.int32)
    with Daemon.alone() as daemon:
        worker = Worker(daemon.address)
        graph = worker.graph()
        graph.send(graph.add("Neg", graph.receive("x", tf.int32), T=tf.int32), "y", tf.int32)
        assert np.array_equal(worker.run_once(graph, {"x": x}, ["y"])["y"], -x)


def test_a_fetch_just_under_2_gib_arrives_and_one_just_over_is_refused_with_its_size():
    with Daemon.alone() as daemon:
        worker = Worker(daemon.address)

        def fetch(size, step_id):
            graph = worker.graph()
            key = graph.send(graph.add("Fill", graph.const([size // 4]), graph.const(7), T=tf.int32), "y", tf.int32)
            worker.run(worker.register(graph), step_id=step_id)
            return worker.call("RecvTensor", timeout=300, step_id=step_id, rendezvous_key=key).tensor.tensor_content

        with fails_with("RESOURCE_EXHAUSTED", "would be 21474836", "stops at 2147483647"):
            fetch(1 << 31, 1)
        values = np.frombuffer(fetch((1 << 31) - 1024, 2), np.int32)
        assert (values.size, values.min(), values.max()) == ((1 << 29) - 256, 7, 7)
