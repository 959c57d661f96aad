"""Models that match users with items, and score the items where they lie."""

import tensorflow.compat.v1 as tf
from job_support import digests
from models_common import BATCH, batches, fit, initialise, train

ITEMS = 24


def sparse_batch(random, width):
    """Up to three ids a row, with some rows empty."""
    indices = [[row, column] for row in range(BATCH) for column in range(random.integers(4))]
    return tf.SparseTensorValue(indices, random.integers(-1, width, len(indices)), [BATCH, 3])


def two_tower(cluster):
    """In-batch softmax, with the item tower, its gradients and a top-k search on a ps."""
    with cluster.graph(), tf.variable_scope("towers", use_resource=True):
        tags, item = tf.sparse_placeholder(tf.int64, [None, None]), tf.placeholder(tf.int64, [None])
        tag_table = tf.get_variable("tags", [30, 8], partitioner=tf.variable_axis_size_partitioner(512))
        user = tf.layers.dense(tf.nn.safe_embedding_lookup_sparse(tag_table, tags, default_id=0), 6, tf.tanh)
        user = tf.nn.l2_normalize(user, 1)
        with tf.device(cluster.last_ps):
            items = tf.get_variable("items", [ITEMS, 8], initializer=tf.random_normal_initializer())
            hidden = tf.layers.dense(items, 8, use_bias=False)[:, tf.newaxis, tf.newaxis]
            hidden = tf.layers.batch_normalization(hidden, momentum=0.7, training=True, fused=True)
            catalogue = tf.nn.l2_normalize(tf.layers.dense(tf.nn.relu(hidden)[:, 0, 0], 6), 1)
            scores = tf.matmul(user, catalogue, transpose_b=True)
            best = tf.nn.top_k(scores, 3)
            chosen = tf.gather(catalogue, item)
            seen = tf.get_variable("seen", [ITEMS], initializer=tf.ones_initializer(), trainable=False)
        log_frequency = tf.log(tf.gather(seen, item) / tf.reduce_sum(seen))
        logits = 5 * tf.matmul(user, chosen, transpose_b=True) - log_frequency
        loss = tf.losses.sparse_softmax_cross_entropy(tf.range(tf.size(item)), logits)
        recall, count_recall = tf.metrics.recall_at_k(item, scores, 5)
        precision, count_precision = tf.metrics.average_precision_at_k(item, scores, 5)
        optimizer = tf.train.ProximalAdagradOptimizer(0.1, l1_regularization_strength=1e-3)
        with tf.control_dependencies([loss, count_recall, count_precision, *tf.get_collection("update_ops")]):
            update = optimizer.minimize(loss, gate_gradients=optimizer.GATE_GRAPH, colocate_gradients_with_ops=True)
            count = tf.scatter_add(seen, item, tf.ones_like(item, tf.float32))
        feeds = batches(lambda random: {tags: sparse_batch(random, 30), item: random.integers(ITEMS, size=BATCH)})
        report = {"recall": recall, "precision": precision, "best": best.indices, "scores": best.values}
        return fit(cluster, loss, [update, count], feeds, report)


def factorisation_graph(shards):
    user, item, rating = (tf.placeholder(dtype, [None]) for dtype in (tf.int32, tf.int32, tf.float64))
    with tf.variable_scope("factors", dtype=tf.float64, use_resource=True):
        users = tf.get_variable("users", [20, 4], partitioner=tf.fixed_size_partitioner(shards))
        items = tf.get_variable("items", [ITEMS, 4], initializer=tf.uniform_unit_scaling_initializer(dtype=tf.float64))
        bias = tf.get_variable("bias", [ITEMS], initializer=tf.constant_initializer(3))
        scale = tf.get_variable("scale", initializer=tf.ones([4], tf.float64), constraint=lambda s: s / tf.norm(s) * 2)
    products = tf.nn.embedding_lookup(users, user, "div") * tf.nn.embedding_lookup(items, item)
    predicted = tf.tensordot(products, scale, 1) + tf.nn.embedding_lookup(bias, item)
    with tf.colocate_with(items):
        gravity = tf.linalg.trace(tf.matmul(items, items, transpose_a=True)) / ITEMS
    feeds = batches(
        lambda random: {
            user: random.integers(20, size=BATCH),
            item: random.integers(ITEMS, size=BATCH),
            rating: random.integers(1, 6, BATCH),
        }
    )
    return tf.reduce_mean(tf.squared_difference(predicted, rating)) + 0.1 * gravity, feeds


def factorisation(cluster):
    """Doubles and a constraint; then a warm start into other partitions, with another optimizer."""
    with cluster.graph(), cluster.session() as session:
        loss, feeds = factorisation_graph(shards=2)
        update = tf.train.AdadeltaOptimizer(1.0, epsilon=1e-3).minimize(loss, colocate_gradients_with_ops=True)
        initialise(session)
        first = {"loss": train(session, loss, update, feeds), "variables": digests(session)}
        tf.train.Saver(sharded=True).save(session, f"{cluster.directory}/factors")
    tf.Session.reset(cluster.target)
    with cluster.graph():
        loss, feeds = factorisation_graph(shards=3)
        tf.train.warm_start(cluster.directory, "factors/(users|items)")
        step = tf.train.get_or_create_global_step()
        with tf.device(step.device):
            rate = tf.train.polynomial_decay(0.05, step, 4, power=0.5, cycle=True)
        update = tf.train.AdamOptimizer(rate).minimize(loss, step)
        return {"first": first} | fit(cluster, loss, update, feeds, {"rate": rate})
