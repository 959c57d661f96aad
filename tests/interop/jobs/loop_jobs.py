"""Loops, branches and their gradients, placed on a ps. Takes --ps and --worker as graph_jobs.py does."""

import argparse
import json

import numpy as np
import tensorflow.compat.v1 as tf
from job_support import Cluster, plain

INPUTS = np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3)


def scan(weights, inputs):
    return tf.scan(lambda state, row: tf.tanh(state * weights + row), inputs)


def nested(weights, inputs):
    def power(row):
        return tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, tf.sin(x * weights)), (0, row))[1]

    return tf.map_fn(power, inputs)


def gradients_of_v1_loops(cluster):
    results = {}
    for model in (scan, nested):
        with cluster.graph(), tf.device(cluster.first_ps):
            weights = tf.get_variable(model.__name__, initializer=[0.5, -0.3, 0.8], use_resource=True)
            inputs = tf.placeholder(tf.float32, [None, 3])
            outputs = model(weights.read_value(), inputs)
            fetches = [outputs, *tf.gradients(outputs * outputs, [weights, inputs])]
            with cluster.session() as session:
                session.run(weights.initializer)
                results[model.__name__] = [session.run(fetches, {inputs: INPUTS[:rows]}) for rows in (5, 1)]
    return results


def control_flow_in_a_function(cluster):
    """Without optimisation, the calls, If, Case and While stay in the library as they were written."""
    with cluster.graph(), tf.device(cluster.first_ps):
        total = tf.get_variable("total", initializer=1.0, use_resource=True)
        count = tf.placeholder(tf.int32, [])

        @tf.function(autograph=False)
        def step(i):
            amount = tf.switch_case(i, [lambda: tf.constant(0.5), lambda: total * 2, lambda: -total / 4])
            tf.cond(total < 3, lambda: total.assign_add(amount), lambda: total.assign_sub(amount * amount))
            return (i + 1,)

        @tf.function(autograph=False, experimental_attributes={"_noinline": True})
        def repeat(limit):
            tf.while_loop(lambda i: i < limit, step, (0,))
            return total.read_value()

        result = repeat(count)
        results = []
        for options in ({}, {"graph_options": {"rewrite_options": {"disable_meta_optimizer": True}}}):
            with cluster.session(**options) as session:
                session.run(total.initializer)
                results.append([session.run(result, {count: n}) for n in (0, 4, 2)])
        return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--ps", "--worker"):
        parser.add_argument(flag, required=True, type=lambda text: text.split(","))
    args = parser.parse_args()
    tf.disable_v2_behavior()
    cluster = Cluster(args.ps, args.worker, None)
    print(
        json.dumps(plain({job.__name__: job(cluster) for job in (gradients_of_v1_loops, control_flow_in_a_function)}))
    )


if __name__ == "__main__":
    main()
