"""What a ParameterServerStrategy step costs the ps: stock TensorFlow and paramd, side by side in one run.

    make bench-strategy ARGS="[--seconds S] [--rounds N] [OPTIMIZER ...]"

The model has a 1M x 64 embedding and three dense layers, and a batch looks up 256 x 16 rows. One coordinator and
one stock worker train a copy of it on each ps in turn.
"""

import argparse
import contextlib
import os
import time

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tf_keras as keras

import results
from harness.tasks import Daemon, Stock, free_addresses

ROWS, WIDTH, BATCH, IDS = 1_000_000, 64, 256, 16
OPTIMIZERS = {
    "adagrad": keras.optimizers.Adagrad,
    "sgd": keras.optimizers.SGD,
    "adam": keras.optimizers.Adam,
    "legacy_adagrad": keras.optimizers.legacy.Adagrad,
    "legacy_adam": keras.optimizers.legacy.Adam,
}


def make_step(strategy, task, optimizer_class):
    def on_task(make_variable, **options):
        with tf.device(f"/job:ps/task:{task}"):
            return make_variable(**options)

    with tf.variable_creator_scope(on_task), strategy.scope():
        hidden = [keras.layers.Dense(units, "relu") for units in (128, 64)]
        pooled = [keras.layers.Embedding(ROWS, WIDTH), keras.layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input([IDS], dtype=tf.int64), *pooled, *hidden, keras.layers.Dense(1)])
        optimizer = optimizer_class(0.01)

    def replica_step():
        ids = tf.random.uniform([BATCH, IDS], 0, ROWS, tf.int64)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(ids) - tf.cast(ids[:, :1] % 2, tf.float32)))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

    step = tf.function(lambda: strategy.run(replica_step))
    with tf.variable_creator_scope(on_task), strategy.scope():
        step.get_concrete_function()
    slots = optimizer.variables
    assert all(f"/task:{task}/" in v.device for v in [*model.weights, *(slots() if callable(slots) else slots)])
    return step


def measure(ps, coordinator, step, seconds):
    """Returns the ps's CPU microseconds, and the wall microseconds, per step."""

    def run(count):
        for _ in range(count):
            coordinator.schedule(step)
        coordinator.join()

    run(3)
    cpu, start, steps = ps.cpu_seconds(), time.monotonic(), 0
    while time.monotonic() - start < seconds:
        run(5)
        steps += 5
    return (ps.cpu_seconds() - cpu) / steps * 1e6, (time.monotonic() - start) / steps * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("optimizers", nargs="*", default=list(OPTIMIZERS), help=" ".join(OPTIMIZERS))
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    *ps_addresses, worker, chief = free_addresses(4)
    cluster = {"ps": ps_addresses, "worker": [worker]}
    with contextlib.ExitStack() as stack:
        tasks = [stack.enter_context(kind.in_cluster(cluster, "ps", i)) for i, kind in enumerate((Stock, Daemon))]
        stack.enter_context(Stock(cluster, "worker"))
        spec = tf.train.ClusterSpec(cluster | {"chief": [chief]})
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            spec, task_type="chief", task_id=0, rpc_layer="grpc"
        )
        strategy = tf.distribute.experimental.ParameterServerStrategy(resolver)
        coordinator = tf.distribute.experimental.coordinator.ClusterCoordinator(strategy)
        print(f"{'':16}{'ps CPU, us a step':>20}{'':8}{'wall, us a step':>20}")
        print(f"{'optimizer':16}{'stock':>10}{'paramd':>10}{'share':>8}{'stock':>10}{'paramd':>10}")
        for name in args.optimizers:
            steps = [make_step(strategy, task, OPTIMIZERS[name]) for task in range(2)]
            rounds = np.array(
                [
                    [measure(ps, coordinator, step, args.seconds) for ps, step in zip(tasks, steps)]
                    for _ in range(args.rounds)
                ]
            )
            results.save("strategy", name, ({"stock": stock, "paramd": ours} for stock, ours in rounds[:, :, 0]))
            (cpu, wall), share = np.median(rounds, axis=0).T, np.median(rounds[:, 1, 0] / rounds[:, 0, 0])
            print(f"{name:16}{cpu[0]:10.0f}{cpu[1]:10.0f}{share:8.0%}{wall[0]:10.0f}{wall[1]:10.0f}", flush=True)
    os._exit(0)  # the coordinator's threads would wait for the tasks to come back


if __name__ == "__main__":
    main()
