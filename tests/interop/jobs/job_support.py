"""What the graph-mode jobs share: their cluster, small models, and results in a form that can be compared."""

import contextlib

import numpy as np
import tensorflow.compat.v1 as tf

SEED = 7
VARIABLE_KINDS = {"ref": False, "resource": True}


class Cluster:
    """The external ps tasks together with worker tasks served by this process."""

    def __init__(self, ps, workers, directory):
        self.spec = tf.train.ClusterSpec({"ps": ps, "worker": workers})
        self.servers = [tf.distribute.Server(self.spec, job_name="worker", task_index=i) for i in range(len(workers))]
        self.target = self.servers[0].target
        self.num_ps = len(ps)
        self.first_ps = "/job:ps/task:0"
        self.last_ps = f"/job:ps/task:{len(ps) - 1}"
        self.directory = directory

    @contextlib.contextmanager
    def graph(self, task=0):
        """A fresh seeded graph that puts variables on the ps and the rest on a worker."""
        setter = tf.train.replica_device_setter(cluster=self.spec, worker_device=f"/job:worker/task:{task}")
        with tf.Graph().as_default() as graph, tf.device(setter):
            tf.set_random_seed(SEED)
            yield graph

    def session(self, **config):
        return tf.Session(self.target, config=tf.ConfigProto(**config))


def check(condition, message):
    if not condition:
        raise SystemExit(f"check failed: {message}")


def plain(value):
    """Converts fetched values to what the json module can print."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (np.ndarray, np.generic)):
        return plain(value.tolist())
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, complex):
        return [value.real, value.imag]
    return value


def digest(value):
    """Small tensors in full; larger ones as sums that also notice reordering."""
    array = np.asarray(value)
    if array.size <= 8 or array.dtype == object:
        return plain(array)
    flat = array.astype(np.float64).ravel()
    return plain(
        {
            "shape": array.shape,
            "sum": flat.sum(),
            "abs_sum": np.abs(flat).sum(),
            "ramp_sum": (flat * np.linspace(0, 1, flat.size)).sum(),
            "head": flat[:4],
        }
    )


def global_variables_by_name():
    return {variable.op.name: variable for variable in tf.global_variables()}


def digests(session):
    values = session.run(global_variables_by_name())
    return {name: digest(value) for name, value in values.items()}


def outcome(session, fetches, feeds=None, **arguments):
    """The fetched value, or the name of the exception class that the run raised."""
    try:
        return plain(session.run(fetches, feeds, **arguments))
    except tf.errors.OpError as error:
        return type(error).__name__


def regression_batches(steps, width, seed=SEED):
    truth = np.linspace(-1, 1, width).reshape(width, 1)
    rng = np.random.RandomState(seed)
    for _ in range(steps):
        x = rng.normal(size=(32, width))
        yield x, x @ truth + 0.5 + 0.01 * rng.normal(size=(32, 1))


def linear_model(width, use_resource):
    x = tf.placeholder(tf.float32, [None, width])
    y = tf.placeholder(tf.float32, [None, 1])
    weights, bias = (
        tf.get_variable(name, shape, initializer=tf.zeros_initializer(), use_resource=use_resource)
        for name, shape in (("weights", [width, 1]), ("bias", []))
    )
    return x, y, tf.reduce_mean(tf.square(tf.matmul(x, weights) + bias - y))


def dense(inputs, units, name):
    with tf.variable_scope(name):
        kernel = tf.get_variable("kernel", [inputs.shape[-1], units])
        bias = tf.get_variable("bias", [units], initializer=tf.zeros_initializer())
    return tf.matmul(inputs, kernel) + bias
