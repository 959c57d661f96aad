"""What a Keras step with 26 embedding tables costs all tasks of a ParameterServerStrategy job, four ways in one run.

    make bench-keras ARGS="[--seconds S] [--rounds N] [--optimizer NAME]"

The model is a DLRM-sized click model: 26 tables of 100,000 rows of width 16, and three dense layers, with Adagrad. A
batch has 256 examples, with Zipf ids. One coordinator and one worker train a copy of it in each way, in turns:

    stock      keras.layers.Embedding, with all variables on a stock ps
    paramd ps  the same, with all variables on paramd
    layers     paramd.tensorflow.EmbeddingCollection, with the tables and the dense variables on paramd
    no tables  the dense layers alone, on paramd: what is left however cheap the embeddings are

Each step is the model's `train_step`, scheduled by itself. A way counts the CPU of the one ps that it uses.
"""

import argparse
import contextlib
import json
import os
import sys
import time

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tf_keras as keras

import paramd
import paramd.tensorflow
from harness.tasks import Daemon, Process, Stock, free_addresses

TABLES, ROWS, WIDTH, BATCH, BATCHES, RATE = 26, 100_000, 16, 256, 64, 0.01
OPTIMIZERS = {"adagrad": keras.optimizers.Adagrad, "legacy_adagrad": keras.optimizers.legacy.Adagrad}
WORKER = """
import json, sys, tensorflow as tf, paramd.tensorflow
server = tf.distribute.Server(json.loads(sys.argv[1]), job_name="worker", task_index=0, protocol="grpc")
print("the task is listening", flush=True)
server.join()
"""


class Worker(Process):
    """A stock task that has loaded the op library."""

    def __init__(self, cluster):
        super().__init__([sys.executable, "-c", WORKER, json.dumps(cluster)])
        self.wait_for_log("the task is listening")

    def stop(self):
        self.kill()


def local_embeddings(ids, _):
    return [keras.layers.Embedding(ROWS, WIDTH)(column) for column in ids.values()]


def no_embeddings(ids, _):
    return [tf.tile(tf.cast(tf.stack(list(ids.values()), 1), tf.float32) / ROWS, [1, WIDTH])]


def layers_on(daemon):
    def embed(ids, optimizer):
        rule = paramd.tensorflow.rule_like(optimizer)
        tables = {name: paramd.EmbeddingTable(daemon, name, WIDTH, optimizer=rule) for name in ids}
        for table in tables.values():  # As many rows as the others have
            table.pull(np.arange(ROWS))
        return list(paramd.tensorflow.EmbeddingCollection(tables)(ids).values())

    return embed


def make_batches():
    ids = (np.random.default_rng(0).zipf(1.1, (BATCHES, BATCH, TABLES)) * 7919 % ROWS).astype(np.int64)
    return tf.data.Dataset.from_tensor_slices((ids, (ids[..., :1] % 2).astype(np.float32))).repeat()


def make_step(strategy, task, embed, optimizer_class):
    def on_task(make_variable, **options):
        with tf.device(f"/job:ps/task:{task}"):
            return make_variable(**options)

    with tf.variable_creator_scope(on_task), strategy.scope():
        optimizer, ids = optimizer_class(RATE), keras.Input([TABLES], dtype=tf.int64)
        columns = {f"table{place}": column for place, column in enumerate(tf.unstack(ids, axis=1))}
        hidden = keras.layers.Concatenate()(embed(columns, optimizer))
        for units in (128, 64):
            hidden = keras.layers.Dense(units, "relu")(hidden)
        model = keras.Model(ids, keras.layers.Dense(1)(hidden))
        model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
        step = tf.function(lambda iterator: strategy.run(model.train_step, [next(iterator)]))
        step.get_concrete_function(iter(make_batches()))
    assert all(f"/task:{task}/" in variable.device for variable in [*model.variables, *optimizer.variables()])
    return step


def measure(ps, worker, run, seconds):
    """The CPU of the ps, the worker and the coordinator, and the wall time, in milliseconds a step."""

    def clocks():
        return np.array([ps.cpu_seconds(), worker.cpu_seconds(), time.process_time(), time.monotonic()])

    run(3)
    start, steps = clocks(), 0
    while time.monotonic() - start[-1] < seconds:
        run(10)
        steps += 10
    return (clocks() - start) / steps * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adagrad")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tf.get_logger().setLevel("ERROR")  # The strategy warns of each step that is traced before it is scheduled.
    *ps_addresses, worker_address, chief = free_addresses(4)
    cluster = {"ps": ps_addresses, "worker": [worker_address]}
    with contextlib.ExitStack() as stack:
        tasks = [stack.enter_context(kind.in_cluster(cluster, "ps", i)) for i, kind in enumerate((Stock, Daemon))]
        worker = stack.enter_context(Worker(cluster))
        spec = tf.train.ClusterSpec(cluster | {"chief": [chief]})
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            spec, task_type="chief", task_id=0, rpc_layer="grpc"
        )
        strategy = tf.distribute.experimental.ParameterServerStrategy(resolver)
        coordinator = tf.distribute.experimental.coordinator.ClusterCoordinator(strategy)
        iterator = iter(coordinator.create_per_worker_dataset(make_batches))

        def contender(task, embed):
            step = make_step(strategy, task, embed, OPTIMIZERS[args.optimizer])

            def run(count):
                for _ in range(count):
                    coordinator.schedule(step, [iterator])
                coordinator.join()

            return lambda: measure(tasks[task], worker, run, args.seconds)

        ways = {
            "stock": contender(0, local_embeddings),
            "paramd ps": contender(1, local_embeddings),
            "layers": contender(1, layers_on(ps_addresses[1])),
            "no tables": contender(1, no_embeddings),
        }
        rounds = np.array([[take() for take in ways.values()] for _ in range(args.rounds)])
        totals = rounds[..., :3].sum(axis=-1)
        print(f"{'ms a step':12}{'ps':>9}{'worker':>9}{'coordinator':>13}{'all':>9}{'of stock':>10}{'wall':>9}")
        for place, name in enumerate(ways):
            ps_cpu, worker_cpu, own_cpu, wall = np.median(rounds[:, place], axis=0)
            total, share = np.median(totals[:, place]), np.median(totals[:, place] / totals[:, 0])
            print(
                f"{name:12}{ps_cpu:9.2f}{worker_cpu:9.2f}{own_cpu:13.2f}{total:9.2f}{share:10.2f}{wall:9.2f}",
                flush=True,
            )
    os._exit(0)  # The coordinator's threads would wait for the tasks to come back.


if __name__ == "__main__":
    main()
