"""A Keras model in a custom loop under ParameterServerStrategy, which is all that 2.4 offers. Prints JSON."""

import argparse
import json
import os

import numpy as np
import tensorflow as tf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cluster", required=True, type=json.loads)
cluster = parser.parse_args().cluster

worker = tf.distribute.Server(cluster, "worker", 0, protocol="grpc")
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
    tf.train.ClusterSpec(cluster), task_type="chief", task_id=0, rpc_layer="grpc"
)
strategy = tf.distribute.experimental.ParameterServerStrategy(resolver)
coordinator = tf.distribute.experimental.coordinator.ClusterCoordinator(strategy)

keras, rng = tf.keras, np.random.RandomState(5)
ids, clicks = rng.randint(0, 50, (32, 3)), rng.randint(0, 2, (32, 1)).astype(np.float32)
with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input([3], dtype=tf.int64),
            keras.layers.Embedding(50, 4, keras.initializers.RandomUniform(seed=1)),
            keras.layers.Flatten(),
            keras.layers.Dense(1, "sigmoid", kernel_initializer=keras.initializers.GlorotUniform(seed=2)),
        ]
    )
    optimizer, accuracy = keras.optimizers.Adam(0.05), keras.metrics.BinaryAccuracy()


def train(batch_ids, batch_clicks):
    with tf.GradientTape() as tape:
        predictions = model(batch_ids)
        loss = tf.reduce_mean(keras.losses.binary_crossentropy(batch_clicks, predictions))
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
    accuracy.update_state(batch_clicks, predictions)
    return loss


@tf.function
def step(iterator):
    return strategy.run(train, next(iterator))


data = coordinator.create_per_worker_dataset(
    lambda: tf.data.Dataset.from_tensor_slices((ids, clicks)).batch(8).repeat()
)
iterator = iter(data)
losses = [float(coordinator.schedule(step, (iterator,)).fetch()) for _ in range(8)]
weights = {variable.device + variable.name: variable.numpy().tolist() for variable in model.weights}
print(json.dumps({"losses": losses, "accuracy": float(accuracy.result()), "weights": weights}), flush=True)
os._exit(0)  # A server cannot be stopped.
