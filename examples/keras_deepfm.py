"""Trains a DeepFM with Keras, on string features whose embeddings are on paramd daemons.

    pip install . tensorflow && python examples/keras_deepfm.py [--adult FOLDER] [--kill-member]

The clicks are made up, unless FOLDER has adult.data.gz and adult.test.gz of the UCI Adult data set. No vocabulary is
needed: a string gets its rows when training first meets it. With --kill-member the tables are on a replicated cluster
of three, which needs etcd on the PATH, and one member is killed in the middle of the second epoch.
"""

import argparse
import gzip
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

import paramd
import paramd.tensorflow

keras = tf.keras

DIM, BATCH, EPOCHS, RATE = 8, 256, 3, 0.1
ADULT_SAMPLING_WEIGHT = 2  # the column that says nothing about a person

Tensors = dict[str, Any]


class Examples(NamedTuple):
    fields: dict[str, NDArray[Any]]
    labels: NDArray[np.float32]

    def batches(self) -> Any:
        return tf.data.Dataset.from_tensor_slices((self.fields, self.labels[:, None])).batch(BATCH)


def make_clicks(count: int, seed: int) -> Examples:
    """Each word has a hidden appetite for clicks, and those of the user and the ad also multiply."""
    random = np.random.default_rng(seed)
    numbers = random.zipf(1.5, (4, count))
    appetites = np.sin(numbers * [[1.0], [1.7], [2.3], [3.1]])
    clicked = random.random(count) < 1 / (1 + np.exp(-appetites.sum(axis=0) - 2 * appetites[0] * appetites[1]))
    return Examples(dict(zip(("user", "ad", "site", "device"), numbers.astype(str))), clicked.astype(np.float32))


def read_adult(path: Path) -> Examples:
    """Every field, numbers too, is taken as a string."""
    with gzip.open(path, "rt") as file:
        *columns, incomes = np.array([line.strip().split(", ") for line in file if line.count(",") == 14]).T
    fields = {f"column{place}": column for place, column in enumerate(columns) if place != ADULT_SAMPLING_WEIGHT}
    return Examples(fields, np.char.startswith(incomes, ">").astype(np.float32))


def make_optimizer() -> Any:
    return keras.optimizers.Adagrad(RATE, initial_accumulator_value=0.01)


def open_tables(daemons: list[str], fields: list[str], prefix: str = "deepfm") -> dict[str, paramd.EmbeddingTable]:
    """Each field has a table of factors, and one of linear weights."""
    rule = paramd.tensorflow.rule_like(make_optimizer())
    return {
        f"{field}_{part}": paramd.EmbeddingTable(daemons, f"{prefix}_{field}_{part}", dim, optimizer=rule)
        for field in fields
        for part, dim in (("factors", DIM), ("linear", 1))
    }


def pairwise_products(factors: tf.Tensor) -> tf.Tensor:
    """The sum of the dot products of all pairs of fields."""
    twice = tf.square(tf.reduce_sum(factors, axis=1)) - tf.reduce_sum(tf.square(factors), axis=1)
    return 0.5 * tf.reduce_sum(twice, axis=1, keepdims=True)


def deep_fm(fields: list[str], embed: Callable[[Tensors], Tensors], dtype: str = "string") -> Any:
    """`embed` takes ids and gives rows, by the names of `open_tables`."""
    layers = keras.layers
    inputs = {field: keras.Input([], dtype=dtype, name=field) for field in fields}
    rows = embed({f"{field}_{part}": inputs[field] for field in fields for part in ("factors", "linear")})

    deep = layers.Concatenate()([rows[f"{field}_factors"] for field in fields])
    pairs = layers.Lambda(pairwise_products, output_shape=(1,))(layers.Reshape([len(fields), DIM])(deep))
    for seed, (units, activation) in enumerate([(64, "relu"), (32, "relu"), (1, None)]):
        deep = layers.Dense(units, activation, kernel_initializer=keras.initializers.GlorotUniform(seed))(deep)
    logit = layers.Add()([deep, pairs, *(rows[f"{field}_linear"] for field in fields)])

    model = keras.Model(inputs, logit)
    auc = keras.metrics.AUC(from_logits=True, num_thresholds=2000, name="auc")
    model.compile(make_optimizer(), keras.losses.BinaryCrossentropy(from_logits=True), metrics=[auc])
    return model


def killing(member: Any, step: int) -> Any:
    """A callback that kills a member of the cluster before that step of the training."""
    steps_left = iter(range(step, -1, -1))

    def before_step(batch: int, logs: object = None) -> None:
        if next(steps_left, None) == 0:
            print(f"Killing the member at {member.address}", flush=True)
            member.kill()

    return keras.callbacks.LambdaCallback(on_train_batch_begin=before_step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--adult", type=Path, metavar="FOLDER")
    parser.add_argument("--kill-member", action="store_true")
    options = parser.parse_args()
    if options.adult:
        training, testing = (read_adult(options.adult / f"adult.{part}.gz") for part in ("data", "test"))
    else:
        training, testing = make_clicks(20_000, seed=0), make_clicks(5_000, seed=1)

    callbacks = []
    if options.kill_member:
        cluster = paramd.start(members=3)
        daemons = list(cluster.addresses)
        callbacks.append(killing(cluster.members[0], step=len(training.batches()) * 3 // 2))
    else:
        daemons = [paramd.start().address for _ in range(2)]

    tables = open_tables(daemons, list(training.fields))
    model = deep_fm(list(training.fields), paramd.tensorflow.EmbeddingCollection(tables, keras=keras))
    model.fit(training.batches(), epochs=EPOCHS, callbacks=callbacks, verbose=2)
    auc = model.evaluate(testing.batches(), verbose=0, return_dict=True)["auc"]
    print(f"AUC on the test set: {auc:.5f}, with {sum(table.stats().rows for table in tables.values())} rows")


if __name__ == "__main__":
    main()
