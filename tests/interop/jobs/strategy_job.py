"""What the ParameterServerStrategy jobs share. A job runs some of its cases, and prints their results as JSON."""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import traceback

# Up to 2.15, tf.keras is Keras 2 by itself.
if importlib.util.find_spec("tf_keras"):
    os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf

from harness.tasks import free_addresses

keras = tf.keras
VOCABULARY, BATCH, BATCHES = 53, 8, 4


def connect(ps, workers):
    cluster = tf.train.ClusterSpec({"chief": free_addresses(1), "ps": ps, "worker": workers})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        cluster, task_type="chief", task_id=0, rpc_layer="grpc"
    )
    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(min_shard_bytes=512, max_shards=len(ps))
    return tf.distribute.experimental.ParameterServerStrategy(resolver, variable_partitioner=partitioner)


def coordinator_of(strategy):
    return tf.distribute.experimental.coordinator.ClusterCoordinator(strategy)


def summarize(value):
    """An array's type, shape and two sums, the second of which changes if elements move."""
    array = np.asarray(value)
    if array.dtype.kind in "OS":
        return sorted(text.decode() for text in array.ravel().tolist())
    flat = array.astype(np.float64).ravel()
    weighted = flat * (np.arange(flat.size) % 7 + 1)
    return [array.dtype.name, list(array.shape), float(np.abs(flat).mean()), float(weighted.mean())]


def summarize_variables(variables):
    shards = [shard for variable in variables for shard in getattr(variable, "variables", [variable])]
    return [[shard.device, summarize(shard.numpy())] for shard in shards]


def random_data(**specs):
    """Seeded arrays. A spec is a shape, for floats, or a limit and a shape, for whole numbers."""
    rng, count = np.random.RandomState(5), BATCH * BATCHES
    return {
        name: rng.randint(0, spec[0], (count, *spec[1]), np.int64)
        if spec and isinstance(spec[-1], tuple)
        else rng.uniform(0.1, 1, (count, *spec)).astype(np.float32)
        for name, spec in specs.items()
    }


def batches(*arrays):
    return keras.utils.experimental.DatasetCreator(
        lambda _: tf.data.Dataset.from_tensor_slices(arrays).batch(BATCH).repeat()
    )


def fit(model, data, epochs=1, **options):
    history = model.fit(data, epochs=epochs, steps_per_epoch=BATCHES, verbose=0, **options).history
    slots = model.optimizer.variables
    return {
        "history": {name: [summarize(value)[2] for value in values] for name, values in history.items()},
        "weights": summarize_variables(w for w in model.weights if hasattr(w, "dtype") and hasattr(w, "assign")),
        "optimizer": summarize_variables(slots() if callable(slots) else slots),
    }


def main(cases):
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=[""], help="the starts of their names")
    parser.add_argument("--ps", type=lambda text: text.split(","))
    parser.add_argument("--worker")
    flags = parser.parse_args()
    _worker = tf.distribute.Server({"ps": flags.ps, "worker": [flags.worker]}, "worker", 0, protocol="grpc")
    strategy, results = connect(flags.ps, [flags.worker]), {}
    for name in (name for name in cases if name.startswith(tuple(flags.cases))):
        keras.utils.set_random_seed(11)
        with tempfile.TemporaryDirectory() as directory:
            try:
                results[name] = json.loads(json.dumps(cases[name](strategy, directory)))
            except Exception as error:
                traceback.print_exc()
                results[name] = {"failed": f"{type(error).__name__}: {str(error)[-1500:]}"}
    print(json.dumps(results), flush=True)
    sys.stderr.flush()
    # A server cannot be stopped, and the coordinator's threads race with its destruction.
    os._exit(0)
