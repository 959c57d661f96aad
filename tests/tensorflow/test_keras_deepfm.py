"""The DeepFM of examples/keras_deepfm.py has the losses of one with local embeddings."""

import importlib

import numpy as np
import pytest
from keras_sides import KERASES

import paramd.tensorflow
from harness.tasks import ROOT


@pytest.mark.parametrize("package", KERASES)
def test_losses(daemons, table_name, monkeypatch, package):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example, adult = map(importlib.import_module, ("keras_deepfm", "keras_adult"))
    keras = KERASES[package]
    monkeypatch.setattr(example, "keras", keras)

    def losses_of(model, examples):
        losses = []
        record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: losses.append(logs["loss"]))
        model.fit(examples.batches(), epochs=2, callbacks=[record], verbose=0)
        return losses

    clicks = example.make_clicks(2000, seed=0)
    tables = example.open_tables(daemons, list(clicks.fields), table_name)
    expected = losses_of(*adult.local_twin(tables, clicks))
    model = example.deep_fm(list(clicks.fields), paramd.tensorflow.EmbeddingCollection(tables, keras=keras))
    np.testing.assert_allclose(losses_of(model, clicks), expected, rtol=1e-4)
    assert expected[-1] < 0.9 * expected[0]
