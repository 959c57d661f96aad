"""Trains a small model on hashed and crossed text features, with all of its ops on a ps task."""

import argparse
import json

import tensorflow as tf

tf1 = tf.compat.v1


def build():
    words = tf1.placeholder(tf.string, [None])
    cities = tf1.placeholder(tf.string, [None, 1])
    labels = tf1.placeholder(tf.int64, [None, 1])
    tokens = tf1.string_split(tf.strings.regex_replace(tf.strings.lower(words), "[[:punct:]]", ""))
    ids = tokens.with_values(tf.strings.to_hash_bucket_fast(tokens.values, 50))
    crosses = tf.sparse.cross_hashed([tokens, cities], num_buckets=30)

    table = tf1.get_variable("table", initializer=tf.random.stateless_truncated_normal([50, 4], [1, 2]))
    wide = tf1.get_variable("wide", initializer=tf.random.stateless_uniform([30, 4], [3, 4]))
    classes = tf1.get_variable("classes", initializer=tf.random.stateless_normal([20, 4], [5, 6]))
    counts = tf.SparseTensor(
        tf.stack([crosses.indices[:, 0], crosses.values], 1),
        tf.ones_like(crosses.values, tf.float32),
        tf.stack([crosses.dense_shape[0], 30]),
    )
    hidden = tf.nn.safe_embedding_lookup_sparse(table, ids, combiner="sqrtn")
    hidden += tf.sparse.sparse_dense_matmul(tf.sparse.reorder(counts), wide)
    loss = tf.reduce_mean(tf.nn.sampled_softmax_loss(classes, tf.zeros(20), labels, hidden, 5, 20, seed=7))
    loss = tf.debugging.check_numerics(loss, "loss")
    summary = tf1.summary.merge([tf1.summary.scalar("loss", loss), tf1.summary.histogram("hidden", hidden)])
    feeds = {
        words: ["The cat, the hat!", "", "A dog.", "cat and dog"],
        cities: [["oslo"], ["rome"], ["lima"], ["oslo"]],
        labels: [[0], [3], [1], [19]],
    }
    return feeds, summary, tf1.train.AdagradOptimizer(0.1).minimize(loss)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--ps")
    parser.add_argument("--worker")
    flags = parser.parse_args()
    tf1.disable_eager_execution()
    server = tf.distribute.Server({"ps": flags.ps.split(","), "worker": [flags.worker]}, "worker", 0)
    with tf.device("/job:ps/task:0"):
        feeds, summary, train = build()
    steps = []
    with tf1.Session(server.target) as session:
        session.run(tf1.global_variables_initializer())
        for _ in range(5):
            loss, hidden = tf1.Summary.FromString(session.run(summary, feeds)).value
            steps.append([loss.simple_value, hidden.histo.num, hidden.histo.sum_squares])
            session.run(train, feeds)
    print(json.dumps(steps))


if __name__ == "__main__":
    main()
