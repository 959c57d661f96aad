"""The two sides of a comparison: a script runs once with local embeddings, and once with layers on tables."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable

import numpy as np
import tensorflow as tf

import paramd.tensorflow

ROWS, DIM, RATE = 24, 4, 0.1

# TensorFlow 2.15 has only `keras`, which is Keras 2 there.
KERASES = {name: importlib.import_module(name) for name in ("tf_keras", "keras") if importlib.util.find_spec(name)}
KERAS_2 = next(iter(KERASES.values()))


def is_keras_3(keras):
    return hasattr(keras, "ops")


def first_rows(seed=0, rows=ROWS, dim=DIM):
    return np.random.default_rng(seed).normal(size=(rows, dim)).astype(np.float32)


def batches(count, size=12, seed=2):
    """Ids repeat within each batch, and some rows are not in it."""
    random = np.random.default_rng(seed)
    return [
        (random.integers(ROWS, size=(size, 3)), random.normal(size=(size, 1)).astype(np.float32)) for _ in range(count)
    ]


def dataset(count, size=12, seed=2):
    ids, labels = map(np.stack, zip(*batches(count, size, seed)))
    return tf.data.Dataset.from_tensor_slices((ids, labels))


@dataclasses.dataclass
class Side:
    keras: object
    new_table: Callable | None  # None on the local side
    tables: list = dataclasses.field(default_factory=list)

    def table(self, optimizer, seed=0, **options):
        rule = optimizer if dataclasses.is_dataclass(optimizer) else paramd.tensorflow.rule_like(optimizer)
        self.tables.append(self.new_table(DIM, optimizer=rule, **options))
        self.tables[-1].assign(np.arange(ROWS), first_rows(seed))
        return self.tables[-1]

    def embedding(self, optimizer, seed=0, **options):
        """`optimizer` is one of Keras, or the table's rule."""
        if self.new_table:
            return paramd.tensorflow.Embedding(self.table(optimizer, seed), keras=self.keras, **options)
        initializer = self.keras.initializers.Constant(first_rows(seed).tolist())
        return self.keras.layers.Embedding(ROWS, DIM, embeddings_initializer=initializer, **options)

    def head(self, inputs=DIM, **options):
        kernel = self.keras.initializers.Constant(first_rows(1, inputs, 1).tolist())
        return self.keras.layers.Dense(1, kernel_initializer=kernel, **options)

    def model(self, optimizer, **options):
        layers = self.keras.layers
        pooled = [self.embedding(optimizer, **options), layers.GlobalAveragePooling1D()]
        return self.keras.Sequential([self.keras.Input([3], dtype="int64"), *pooled, self.head(dtype="float32")])

    def optimizer(self, name, rate=RATE, **options):
        """A name such as "Adagrad" or "legacy.SGD"."""
        owner = self.keras.optimizers.legacy if name.startswith("legacy.") else self.keras.optimizers
        return getattr(owner, name.removeprefix("legacy."))(rate, **options)

    def fit(self, optimizer, *, rule=None, compile=None, **options):
        model = self.model(rule or optimizer)
        model.compile(optimizer, "mse", **compile or {})
        history = model.fit(dataset(4), verbose=0, **options).history
        return [*model.get_weights(), *history.values()]


def loss_of(model, ids, labels):
    return tf.reduce_mean(tf.square(tf.cast(model(ids), tf.float32) - labels))


def gradients_of(model, ids, labels):
    with tf.GradientTape() as tape:
        loss = loss_of(model, ids, labels)
    return tape.gradient(loss, model.trainable_variables)


def train(model, optimizer, data):
    for batch in data:
        optimizer.apply_gradients(zip(gradients_of(model, *batch), model.trainable_variables))
    return model.get_weights()


def assert_same(got, expected, tolerance=2e-5):
    assert len(got) == len(expected)
    for got_array, expected_array in zip(got, expected):
        assert np.isfinite(expected_array).all()
        np.testing.assert_allclose(got_array, expected_array, rtol=tolerance, atol=tolerance)


def compare(keras, new_table, script, tolerance=2e-5):
    """`script` takes a Side and returns a list of arrays. The result is the side with tables."""
    remote = Side(keras, new_table)
    assert_same(script(remote), script(Side(keras, None)), tolerance)
    return remote
