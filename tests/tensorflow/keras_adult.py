"""Trains the DeepFM of examples/keras_deepfm.py on UCI Adult: with local embeddings, and through the kill of a member.

    PYTHONPATH=client/python:examples $(deploy/python-env tf) tests/tensorflow/keras_adult.py FOLDER

FOLDER has adult.data.gz and adult.test.gz, and etcd must be on the PATH. TF_USE_LEGACY_KERAS=1 picks tf_keras. Both
sides start from the same rows and see the same batches. It fails if the AUCs on the test file differ by over 0.001.
"""

import math
import sys
from pathlib import Path

import keras_deepfm as example
import numpy as np

import paramd
import paramd.tensorflow


def local_twin(tables, *parts):
    """A DeepFM whose local embeddings start from the tables' rows, and the parts with numbers in place of words."""
    keras, fields = example.keras, list(parts[0].fields)
    vocabularies = {field: np.unique(np.concatenate([part.fields[field] for part in parts])) for field in fields}

    def embed_one(name, ids):
        words = vocabularies[name.rpartition("_")[0]]
        rows = tables[name].pull(paramd.string_keys(words), training=False)
        layer = keras.layers.Embedding(*rows.shape)
        result = layer(ids)
        layer.set_weights([rows])
        return result

    def numbered(part):
        return part._replace(fields={name: np.searchsorted(vocabularies[name], part.fields[name]) for name in fields})

    model = example.deep_fm(fields, lambda ids: {name: embed_one(name, ids[name]) for name in ids}, "int64")
    return model, *map(numbered, parts)


def auc_after_training(model, training, testing, callbacks=None):
    model.fit(training.batches(), epochs=example.EPOCHS, callbacks=callbacks, verbose=2)
    return model.evaluate(testing.batches(), verbose=0, return_dict=True)["auc"]


def main(data):
    training, testing = (example.read_adult(data / f"adult.{part}.gz") for part in ("data", "test"))
    fields, steps = list(training.fields), len(training.batches())
    with paramd.start(members=3) as cluster:
        tables = example.open_tables(cluster.addresses, fields)
        expected = auc_after_training(*local_twin(tables, training, testing))
        model = example.deep_fm(fields, paramd.tensorflow.EmbeddingCollection(tables, keras=example.keras))
        got = auc_after_training(model, training, testing, [example.killing(cluster.members[0], steps * 3 // 2)])
    print(f"AUC on the test file: local embeddings {expected:.5f}, paramd through a kill {got:.5f}")
    return int(not math.isclose(got, expected, abs_tol=0.001))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
