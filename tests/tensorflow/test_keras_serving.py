"""Keras models on tables, exported for serving."""

import importlib
import importlib.util

import numpy as np
import pytest
import tensorflow as tf

import paramd
import paramd.tensorflow as ptf

# TensorFlow 2.15 has only Keras 2, under the name keras.
KERAS_2 = "tf_keras" if importlib.util.find_spec("tf_keras") else "keras"
INPUTS = {
    "item": np.array([[1], [2**40], [3], [1]]),
    "words": tf.constant([["a", "b"], ["c", ""], ["a", "a"], ["d", "b"]]),
}
LABELS = np.array([1.0, 0.0, 0.0, 1.0], np.float32)
SIGNATURE = [
    {"item": tf.TensorSpec([None, 1], tf.int64, "item"), "words": tf.TensorSpec([None, 2], tf.string, "words")}
]


def new_model(keras, new_table):
    tables = {name: new_table(3, optimizer=paramd.SGD(0.1), seed=1) for name in INPUTS}
    inputs = {name: keras.Input(spec.shape[1:], dtype=spec.dtype.name) for name, spec in SIGNATURE[0].items()}
    rows = ptf.EmbeddingCollection(tables, combiner="sum", keras=keras)(inputs)
    known = keras.layers.StringLookup(vocabulary=["a"], output_mode="multi_hot")(inputs["words"])
    joined = keras.layers.Concatenate()([*rows.values(), known])
    model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(joined))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.mark.parametrize("package", sorted({KERAS_2, "keras"}))
def test_an_export_scores_as_the_model(package, new_table, daemons, tmp_path):
    is_mirrored = package == KERAS_2  # Its variables are then of another class.
    with (tf.distribute.MirroredStrategy(["CPU:0"]) if is_mirrored else tf.distribute.get_strategy()).scope():
        model = new_model(importlib.import_module(package), new_table)
    inputs = tf.nest.map_structure(tf.constant, INPUTS)
    model.fit(tf.data.Dataset.from_tensors((INPUTS, LABELS)), verbose=0)
    expected = model(inputs)

    for name, followers in {"plain": None, "live": daemons}.items():
        ptf.export(model, tmp_path / name, SIGNATURE, followers=followers)
        loaded = tf.saved_model.load(tmp_path / name)
        (scores,) = loaded.signatures["serving_default"](**inputs).values()
        np.testing.assert_allclose(scores, expected, rtol=1e-6)
