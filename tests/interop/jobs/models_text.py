"""Language models."""

import numpy as np
import tensorflow.compat.v1 as tf
import tf_keras
from job_support import digests
from models_common import BATCH, batches, fit, initialise, train, write_vocabulary

WORDS = [f"w{index}" for index in range(40)]


def word2vec(cluster):
    """Skip-grams with sampled softmax and NCE; the vocabulary, the sampler and a neighbour search are on a ps."""
    with cluster.graph(), tf.variable_scope("word2vec", use_resource=True):
        centre, context = tf.placeholder(tf.string, [None]), tf.placeholder(tf.string, [None, 1])
        with tf.device(cluster.first_ps):
            vocabulary = tf.lookup.StaticVocabularyTable(
                tf.lookup.KeyValueTensorInitializer(WORDS[:36], tf.range(36, dtype=tf.int64)), 4
            )
            centre_ids, context_ids = vocabulary.lookup(centre), vocabulary.lookup(context)
        vectors = tf.get_variable("vectors", [40, 8], initializer=tf.random_uniform_initializer(-1, 1))
        with tf.variable_scope("output", partitioner=tf.fixed_size_partitioner(2)):
            weights = tf.get_variable("weights", [40, 8], initializer=tf.truncated_normal_initializer(stddev=0.3))
            biases = tf.get_variable("biases", [40], initializer=tf.zeros_initializer())
        shared = (list(weights), list(biases), context_ids, tf.nn.embedding_lookup(vectors, centre_ids), 5, 40)
        with tf.device(cluster.first_ps):
            negatives = tf.nn.fixed_unigram_candidate_sampler(
                context_ids, 1, 5, True, 40, distortion=0.75, unigrams=list(range(40, 0, -1)), seed=1
            )
        loss = tf.reduce_mean(tf.nn.sampled_softmax_loss(*shared, seed=2) + tf.nn.nce_loss(*shared, 1, negatives))
        step = tf.train.get_or_create_global_step()
        with tf.device(step.device):
            rate = tf.train.inverse_time_decay(0.5, step, 2, 0.5)
        optimizer = tf.train.GradientDescentOptimizer(rate)
        update = optimizer.minimize(loss, step, gate_gradients=optimizer.GATE_GRAPH, colocate_gradients_with_ops=True)
        with tf.colocate_with(vectors):
            unit = vectors / tf.norm(vectors, axis=1, keepdims=True)
            nearest = tf.argsort(tf.matmul(unit[:2], unit, transpose_b=True), direction="DESCENDING")[:, 1:5]
        feeds = batches(lambda r: {centre: r.choice(WORDS, BATCH), context: r.choice(WORDS, (BATCH, 1))})
        return fit(cluster, loss, update, feeds, {"nearest": nearest})


def weight_decay_step(variable, gradient, rate):
    """LAMB, written from plain ops beside the variable, as BERT's optimizers are."""
    with tf.colocate_with(variable):
        gradient = tf.convert_to_tensor(gradient)
        mean, square = (tf.Variable(tf.zeros(variable.shape), False, name=f"{variable.op.name}/{n}") for n in "mv")
        new_mean, new_square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * tf.square(gradient)
        change = new_mean / (tf.sqrt(new_square) + 1e-3) + 0.01 * variable
        size = tf.norm(variable)
        trust = tf.where(size > 0, size / (tf.norm(change) + 1e-3), 1.0)
        return [variable.assign_sub(rate * trust * change), mean.assign(new_mean), square.assign(new_square)]


def text_classifier(cluster):
    """Self-attention over words, warm-started from the embeddings of another vocabulary, with its own optimizer."""
    old_file, new_file = write_vocabulary(cluster, "old", WORDS[:30]), write_vocabulary(cluster, "new", WORDS[:9:-1])
    with cluster.graph(), cluster.session() as session:
        tf.get_variable("pretrained", [30, 8])
        initialise(session)
        tf.train.Saver().save(session, f"{cluster.directory}/pretrained")
    with cluster.graph(), cluster.session() as session:
        text, topic = tf.placeholder(tf.string, [None]), tf.placeholder(tf.int64, [None])
        lines = tf.lookup.TextFileIndex
        source = tf.lookup.TextFileInitializer(new_file, tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER)
        words = tf.sparse.to_dense(tf.strings.split(text), "")
        embeddings = tf.get_variable("embeddings", [30, 8], use_resource=True)
        positions = tf.get_variable("positions", [6, 8], use_resource=True)
        inputs = tf.nn.embedding_lookup(embeddings, tf.lookup.StaticHashTable(source, 0).lookup(words))
        inputs = tf.ensure_shape(inputs + positions[: tf.shape(words)[1]], [None, None, 8])
        query, key, value = (tf.layers.dense(inputs, 8, use_bias=False) for _ in range(3))
        attended = tf.matmul(tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 8**0.5), value)
        hidden = tf_keras.layers.LayerNormalization()(inputs + tf.nn.dropout(attended, rate=0.1, seed=3))
        logits = tf.layers.dense(tf.reduce_max(tf_keras.activations.gelu(hidden), 1), 3)
        loss = tf.losses.softmax_cross_entropy(tf.one_hot(topic, 3), logits, label_smoothing=0.1)
        accuracy, count = tf.metrics.mean_per_class_accuracy(topic, tf.argmax(logits, 1), 3)
        overlap, confuse = tf.metrics.mean_iou(topic, tf.argmax(logits, 1), 3)
        variables = tf.trainable_variables()
        gradients = tf.tuple(tf.gradients(loss, variables, colocate_gradients_with_ops=True), control_inputs=[loss])
        updates = [weight_decay_step(*pair, 0.05) for pair in zip(variables, gradients)]
        remapping = tf.train.VocabInfo(
            new_file, 30, 0, old_file, backup_initializer=tf.random_normal_initializer(seed=4)
        )
        tf.train.warm_start(cluster.directory, "embeddings", {"embeddings": remapping}, {"embeddings": "pretrained"})
        feeds = batches(
            lambda random: {
                text: np.array([" ".join(random.choice(WORDS, random.integers(2, 7))) for _ in range(BATCH)]),
                topic: random.integers(3, size=BATCH),
            }
        )
        initialise(session)
        losses = train(session, loss, [updates, count, confuse], feeds)
        return {"loss": losses, "metrics": session.run([accuracy, overlap]), "variables": digests(session)}
