"""Matrix products in a server: threads, cancellation, and the fused forms that TensorFlow's optimiser sends."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from harness.differential import Case, Op, disagreement, outcome
from harness.tasks import Daemon, wait_for
from harness.worker import Worker

FLOAT = {"T": tf.float32}


def test_the_systems_blas_is_not_loaded(daemon, worker):
    assert outcome(worker, Op("MatMul"), Case(np.ones((99, 99)), np.ones((99, 99))))["output0"].min() == 99
    libraries = {
        Path(line.split()[-1]).name for line in Path(f"/proc/{daemon.process.pid}/maps").read_text().splitlines()
    }
    assert not [name for name in libraries if "blas" in name or "lapack" in name]


def test_openblas_starts_no_threads_whatever_the_environment_says():
    """Its threads would have the program's name, as they set none of their own."""
    with Daemon.alone(env={"OPENBLAS_NUM_THREADS": "4"}) as daemon:
        names = [path.read_text() for path in Path(f"/proc/{daemon.process.pid}/task").glob("*/comm")]
    assert names.count("paramd\n") == 1


def test_products_on_many_threads_do_not_disturb_each_other():
    """A permutation that is applied many times gives exact results, which any shared work buffer would spoil."""
    size, rounds, clients = 12, 1500, 16
    with Daemon.alone("--threads", str(clients)) as daemon:
        worker = Worker(daemon.address)
        graph = worker.graph()
        shift, value = graph.const(np.roll(np.eye(size, dtype=np.float32), 1, 1)), graph.receive("x")
        for _ in range(rounds):
            value = graph.add("MatMul", value, shift, **FLOAT)
        graph.send(value, "y")
        handle = worker.register(graph)

        def client(seed):
            own, x = Worker(daemon.address), np.random.default_rng(seed).random((size, size), np.float32)
            return all(np.array_equal(own.run(handle, {"x": x}, ["y"])["y"], np.roll(x, rounds, 1)) for _ in range(15))

        with ThreadPoolExecutor(clients) as pool:
            assert all(pool.map(client, range(clients)))


def test_a_long_product_ends_with_its_step(daemon, worker):
    graph, step_id = worker.graph(), next(worker.step_ids)
    shapes = [2000, 1, 1, 10_000], [2000, 10_000, 1]  # 4e10 multiplications, in a loop without BLAS
    x, y = (graph.add("Fill", graph.const(shape), graph.const(1), T=tf.int32) for shape in shapes)
    graph.send(graph.add("BatchMatMulV2", x, y, T=tf.int32), "product", tf.int32)
    handle, before = worker.register(graph), daemon.cpu_seconds()
    run = worker.start_run(handle, fetches=["product"], step_id=step_id)
    wait_for(lambda: daemon.cpu_seconds() > before + 0.7, "the product to start")
    worker.call("CleanupGraph", step_id=step_id)
    assert run.exception().code().name in ("ABORTED", "CANCELLED")
    assert daemon.cpu_seconds() < before + 10


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.float16])
def test_onednn_fusions_equal_their_parts(worker, dtype):
    """Stock runs these only where oneDNN is on, so its separate ops are the reference."""
    op = Op("_FusedMatMul")
    x, y, bias, addend = (op.values(dtype, shape, -1, 1) for shape in ((7, 5), (5, 300), (1, 300), (7, 300)))
    product = x.astype(float) @ y.astype(float)

    def check(name, args, fused_ops, expected, **attrs):
        actual = outcome(worker, Op(name), Case(*args, fused_ops=fused_ops, **attrs))
        assert not disagreement({"output0": np.asarray(expected).astype(x.dtype)}, actual), fused_ops

    with context.eager_mode():
        activations = {"Tanh": tf.tanh, "Sigmoid": tf.sigmoid, "GeluExact": tf.nn.gelu,
                       "GeluApproximate": functools.partial(tf.nn.gelu, approximate=True)}  # fmt: skip
        for name, activation in activations.items():
            check(op.name, (x, y, (bias,)), ["BiasAdd", name], activation(product + bias))
    check(op.name, (x, y, (bias, addend)), ["BiasAdd", "Add"], product + bias + addend)
    scale = x[0, 0]
    expected = (product * float(scale) + bias)[np.newaxis]
    check("_MklFusedBatchMatMulV2", (x[np.newaxis], y.T, (scale, bias)), ["Mul", "Add"], expected, adj_y=True)
