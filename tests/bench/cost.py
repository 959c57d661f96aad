"""What a training step costs the ps task: stock TensorFlow and paramd, side by side in one run.

counter, dense, many and sparse are training steps of an unmodified TensorFlow worker. echo, chain, rows and bulk
are single WorkerService.RunGraph calls with feeds and fetches. Each round times both servers in turn.
The ratio is stock CPU time per step over paramd's. On a small machine the worker limits steps per second,
so the CPU time of the ps says more: it decides how many workers one ps can serve.
"""

import contextlib
import functools
import itertools

import numpy as np
import tensorflow as tf

from floors import FLOORS
from harness.tasks import Daemon, Stock, free_addresses
from harness.worker import Worker, message
from measure import Comparison, parse_options, stepping

v1 = tf.compat.v1
v1.logging.set_verbosity(v1.logging.ERROR)


def variable(name, shape):
    return v1.get_variable(name, shape, initializer=v1.constant_initializer(0.5), use_resource=True)


def counter():
    """One scalar update: the fixed cost of a step."""
    return variable("steps", []).assign_add(1.0).op


def dense():
    """One 4 MiB variable, Adam."""
    weights = variable("weights", [1024, 1024])
    return v1.train.AdamOptimizer().minimize(tf.nn.l2_loss(weights))


def many():
    """100 variables of 4 KiB, Adam."""
    loss = tf.add_n([tf.nn.l2_loss(variable(f"layer{i}", [32, 32])) for i in range(100)])
    return v1.train.AdamOptimizer().minimize(loss)


def sparse():
    """4,096 random rows of a 1M x 64 embedding table, Adagrad."""
    table = variable("table", [1_000_000, 64])
    ids = tf.random.uniform([4096], maxval=1_000_000, dtype=tf.int64, seed=1)
    return v1.train.AdagradOptimizer(0.1).minimize(tf.nn.l2_loss(tf.nn.embedding_lookup(table, ids)))


def echo(random):
    """One scalar in, the same out."""
    x = v1.placeholder(tf.float32)
    return lambda: {x: 1.0}, [tf.identity(x)], []


def chain(random):
    """1,000 dependent scalar additions: the executor's cost per node."""
    x = total = v1.placeholder(tf.float32)
    for _ in range(1000):
        total = total + x
    return lambda: {x: 1.0}, [total], []


def rows(random):
    """Push Adagrad gradients for 4,096 rows of a 1M x 64 table and pull 4,096 others."""
    table, accumulator = variable("rows", [1_000_000, 64]), variable("rows_accumulator", [1_000_000, 64])
    pushed, pulled, gradient = v1.placeholder(tf.int64), v1.placeholder(tf.int64), v1.placeholder(tf.float32)
    update = tf.raw_ops.ResourceSparseApplyAdagrad(
        var=table.handle, accum=accumulator.handle, lr=0.1, grad=gradient, indices=pushed
    )

    def feeds():
        ids = random.integers(1_000_000, size=(2, 4096))
        return {pushed: ids[0], pulled: ids[1], gradient: random.random((4096, 64), np.float32)}

    return feeds, [table.sparse_read(pulled)], [update]


def bulk(random):
    """4 MiB in, the same out."""
    x = v1.placeholder(tf.float32)
    return lambda: {x: random.random(1 << 20, np.float32)}, [tf.identity(x)], []


@contextlib.contextmanager
def training_steps(workload, ps, worker, cluster):
    with tf.Graph().as_default():
        with v1.device(v1.train.replica_device_setter(cluster=cluster, worker_device="/job:worker/task:0")):
            step = workload()
        session = v1.Session(worker.target)
        session.run(v1.global_variables_initializer())
    with contextlib.closing(session):
        yield session.make_callable(step)


def register(client, graph, feeds=(), fetches=(), targets=()):
    """Prunes `graph`, and rewrites its feeds and fetches as a TensorFlow master does."""
    partition, fed = client.graph(), {tensor.op.name: tensor for tensor in feeds}
    roots = [tensor.op.name for tensor in fetches] + [op.name for op in targets]
    for node in v1.graph_util.extract_sub_graph(graph.as_graph_def(), roots).node:
        if node.name in fed:
            partition.receive(fed[node.name].name, fed[node.name].dtype, name=node.name)
        else:
            node.device = client.device.name
            partition.proto.node.append(node)
    for tensor in fetches:
        partition.send(tensor.name, tensor.name, tensor.dtype)
    return client.register(partition)


@contextlib.contextmanager
def direct_calls(workload, ps, worker, cluster):
    client = Worker(ps.address)
    with tf.Graph().as_default() as graph, v1.name_scope(workload.__name__):
        feeds, fetches, targets = workload(np.random.default_rng(1))
        initialize = v1.global_variables_initializer()
    client.run(register(client, graph, targets=[initialize]))
    handle, names = register(client, graph, feeds(), fetches, targets), [tensor.name for tensor in fetches]
    requests = [client.run_fields(handle, {t.name: value for t, value in feeds().items()}, names) for _ in range(32)]
    payloads = itertools.cycle([message("RunGraphRequest", **fields).SerializeToString() for fields in requests])
    call = client.channel.unary_unary("/tensorflow.WorkerService/RunGraph")
    yield lambda: call(next(payloads), timeout=60)


WORKLOADS = {f.__name__: functools.partial(training_steps, f) for f in (counter, dense, many, sparse)} | {
    f.__name__: functools.partial(direct_calls, f) for f in (echo, chain, rows, bulk)
}


def compare(name, options):
    with contextlib.ExitStack() as stack:
        contenders = {}
        for label, kind in [("stock", Stock), ("paramd", Daemon)]:
            ps_address, worker_address = free_addresses(2)
            cluster = {"ps": [ps_address], "worker": [worker_address]}
            ps = stack.enter_context(kind.in_cluster(cluster))
            worker = tf.distribute.Server(cluster, job_name="worker", task_index=0)
            contenders[label] = stepping(ps, stack.enter_context(WORKLOADS[name](ps, worker, cluster)))
        if name in FLOORS:
            contenders["floor"] = stack.enter_context(FLOORS[name]("grpc"))
        result = Comparison(f"TensorFlow {name}", contenders, options)
    result.save("graph", name)
    if name in FLOORS:
        print(f"  paramd costs {result.ratio('paramd', 'floor'):.2f} times the floor, a bare gRPC server")


if __name__ == "__main__":
    given = parse_options(__doc__, WORKLOADS)
    for workload in given.names:
        compare(workload, given)
