"""A wide and deep click model as a tf.estimator, for TensorFlow 1.14 to 2.15. Nothing in it knows of paramd.

Each task finds its part in TF_CONFIG. Start paramd where you would have started this script as a ps:

    cluster='"cluster": {"ps": ["localhost:2222"], "chief": ["localhost:2223"]}'
    TF_CONFIG='{'$cluster', "task": {"type": "ps", "index": 0}}' paramd &
    TF_CONFIG='{'$cluster', "task": {"type": "chief", "index": 0}}' python estimator.py /tmp/model

The ps tasks write the checkpoints, so they must see the model's folder too.
"""

import argparse
import json
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

USERS, ITEMS = 200, 50


def clicks(seed: int) -> Any:
    """Made-up examples, in which users click on cheap items of the kind that they like."""
    rng, count = np.random.RandomState(seed), 4096
    users, items = rng.randint(USERS, size=count), rng.randint(ITEMS, size=count)
    prices = rng.uniform(size=count).astype(np.float32)
    clicked = (users % 2 == items % 2) & (prices < 0.8)
    features = {"user": [f"user-{user}" for user in users], "item": items, "price": prices}
    return tf.data.Dataset.from_tensor_slices((features, clicked.astype(np.int32))).batch(128)


def build_estimator(model_dir: str) -> Any:
    columns = tf.feature_column
    user = columns.categorical_column_with_hash_bucket("user", 10 * USERS)
    item = columns.categorical_column_with_identity("item", ITEMS)
    price = columns.numeric_column("price")
    return tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=[item, columns.bucketized_column(price, [0.2, 0.4, 0.6, 0.8])],
        dnn_feature_columns=[columns.embedding_column(user, 8), columns.embedding_column(item, 8), price],
        dnn_hidden_units=[32],
        dnn_activation_fn=tf.square,  # It multiplies features, and has no kink at which rounding could part two runs.
        dnn_optimizer=lambda: tf.train.AdamOptimizer(0.02),
        loss_reduction=tf.losses.Reduction.SUM_OVER_BATCH_SIZE,
        config=tf.estimator.RunConfig(model_dir, tf_random_seed=1),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_dir")
    parser.add_argument("--steps", type=int, default=200)
    flags = parser.parse_args()

    estimator = build_estimator(flags.model_dir)
    training = tf.estimator.TrainSpec(lambda: clicks(seed=1).repeat(), max_steps=flags.steps)
    tf.estimator.train_and_evaluate(estimator, training, tf.estimator.EvalSpec(lambda: clicks(seed=2)))
    if estimator.config.is_chief:
        metrics = estimator.evaluate(lambda: clicks(seed=2))
        print(json.dumps({name: float(metrics[name]) for name in ("global_step", "average_loss", "auc")}))


if __name__ == "__main__":
    main()
