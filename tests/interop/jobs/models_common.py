"""What the models of models.py share: made-up data, a training loop and checkpoint summaries."""

import os

import numpy as np
import tensorflow.compat.v1 as tf
from job_support import SEED, digest, digests

BATCH = 16
STEPS = 6


def batches(make, steps=STEPS):
    """`make` turns a generator of random numbers into one step's feeds."""
    random = np.random.default_rng(SEED)
    return [make(random) for _ in range(steps)]


def initialise(session):
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer(), tf.tables_initializer()])


def train(session, loss, updates, feeds):
    return [session.run([loss, updates], feed)[0] for feed in feeds]


def fit(cluster, loss, updates, feeds, report):
    """Trains in a new session. `report` is fetched afterwards, with the last feeds."""
    with cluster.session() as session:
        initialise(session)
        losses = train(session, loss, updates, feeds)
        reported = {name: digest(value) for name, value in session.run(report, feeds[-1]).items()}
        return {"loss": losses, "report": reported, "variables": digests(session)}


def checkpoint_digests(directory):
    reader = tf.train.load_checkpoint(directory)
    # TensorFlow saves the slots of each partition under a name of their own, so none of those is whole.
    names = [name for name in reader.get_variable_to_shape_map() if "/part_" not in name]
    return {name: digest(reader.get_tensor(name)) for name in names}


def write_vocabulary(cluster, name, words):
    path = os.path.join(cluster.directory, name)
    with open(path, "w") as file:
        file.writelines(f"{word}\n" for word in words)
    return path
