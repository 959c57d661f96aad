"""Runs every graph-mode job in one process, and prints their results as JSON. It keeps to Python 3.7."""

import argparse
import json
import os
import sys
import tempfile
import traceback

import graph_jobs
import loop_jobs
import numpy as np
import tensorflow.compat.v1 as tf
from job_support import VARIABLE_KINDS, Cluster, digests, plain
from tensorflow.python.ops import control_flow_util, lookup_ops

PATIENCE = {"operation_timeout_in_ms": 60000}  # A loop whose tasks disagree on its id would wait for ever.


def build_loops():
    """Each iteration, of the inner loops too, needs the worker and both ps tasks."""
    table = tf.get_variable("table", initializer=np.linspace(-1, 1, 18, dtype=np.float32).reshape(9, 2))
    scale = tf.get_variable("scale", initializer=[0.5, -0.8])
    shift = tf.get_variable("shift", initializer=[0.1, 0.2])
    ids = tf.placeholder_with_default([1, 7, 2], [None])

    # TensorFlow cannot place the gradient of a product with a resource that is read inside the loop.
    factors = tf.convert_to_tensor(scale)

    def scaled(row):
        with tf.device(scale.device):
            return row * factors

    def repeat(i):
        def body(j, row):
            row = scaled(row)
            shifted = row + shift
            return j + 1, tf.cond(j < 1, lambda: tf.sin(row), lambda: shifted * 2)

        return tf.while_loop(lambda j, _: j < 3, body, (0, tf.nn.embedding_lookup(table, i)))[1]

    rows = tf.map_fn(repeat, ids, tf.float32)
    states = tf.scan(lambda state, row: tf.tanh(scaled(state) + row), rows)
    loss = tf.reduce_sum(states * states)
    return loss, tf.train.GradientDescentOptimizer(0.1).minimize(loss)


def train(cluster, loss, step):
    with cluster.session(**PATIENCE) as session:
        session.run(tf.global_variables_initializer())
        return [[session.run([loss, step])[0] for _ in range(3)], digests(session)]


def loops_across_tasks(cluster):
    results = {}
    for kind, use_resource in VARIABLE_KINDS.items():
        with cluster.graph(), tf.variable_scope(kind, use_resource=use_resource):
            results[kind] = train(cluster, *build_loops())
    return results


def loops_of_an_older_graph(cluster):
    """A graph takes on the version of one that it imports, here that of 1.14, whichever TensorFlow runs it."""
    with cluster.graph():
        older = tf.GraphDef()
        older.versions.producer = 38
        tf.import_graph_def(older)
        assert tf.get_default_graph().as_graph_def().versions.producer == 38
        return train(cluster, *build_loops())


CASES = dict(graph_jobs.JOBS)
for job in (loops_across_tasks, loops_of_an_older_graph, loop_jobs.gradients_of_v1_loops):
    CASES[job.__name__] = job


def add_newer_names():
    """The jobs use public names for what older versions have only under private ones."""
    if not hasattr(tf.lookup.experimental, "MutableHashTable"):
        tf.lookup.experimental.MutableHashTable = lookup_ops.MutableHashTable
    if not hasattr(tf, "disable_control_flow_v2"):
        tf.disable_control_flow_v2 = lambda: setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--cluster", required=True, type=json.loads)
    flags = parser.parse_args()
    tf.disable_v2_behavior()
    add_newer_names()
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        cluster = Cluster(flags.cluster["ps"], flags.cluster["worker"], directory)
        for name in flags.cases:
            tf.Session.reset(cluster.target)
            tf.disable_control_flow_v2()
            try:
                results[name] = plain(CASES[name](cluster))
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                results[name] = {"failed": f"{type(error).__name__}: {str(error)[:1000]}"}
    print(json.dumps(results), flush=True)
    sys.stderr.flush()
    os._exit(0)  # A server cannot be stopped.


if __name__ == "__main__":
    main()
