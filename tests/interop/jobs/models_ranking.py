"""Click-through models."""

import tensorflow.compat.v1 as tf
import tf_keras
from job_support import digest
from models_common import BATCH, batches, checkpoint_digests, fit, train, write_vocabulary

columns = tf.feature_column


def deepfm(cluster):
    """Feature columns, partitioned variables, FTRL with Adagrad, metrics and summaries, in a monitored session."""
    cities = ["lima", "oslo", "pune", "kobe", "graz"]
    with cluster.graph(), tf.variable_scope("deepfm", partitioner=tf.fixed_size_partitioner(2), use_resource=True):
        features = {name: tf.placeholder(tf.string, [None, None]) for name in ("query", "city", "device")}
        features["age"] = tf.placeholder(tf.float32, [None, 1])
        clicked = tf.placeholder(tf.float32, [None, 1])
        age = columns.numeric_column("age", normalizer_fn=lambda years: years / 50)
        city_file = write_vocabulary(cluster, "cities", cities[:4])
        fields = [
            columns.categorical_column_with_hash_bucket("query", 50),
            columns.categorical_column_with_vocabulary_file("city", city_file, num_oov_buckets=2),
            columns.categorical_column_with_vocabulary_list("device", ["phone", "desk"], default_value=0),
            columns.bucketized_column(age, [0.5, 0.8, 1.1]),
        ]
        first_order = columns.linear_model(features, [*fields, columns.crossed_column(fields[1:], 31)])
        embedded = [columns.embedding_column(field, 4, combiner="sqrtn", max_norm=0.9) for field in fields]
        flat = columns.input_layer(features, embedded)
        stacked = tf.reshape(flat, [-1, len(fields), 4])
        pairs = tf.square(tf.reduce_sum(stacked, 1)) - tf.reduce_sum(tf.square(stacked), 1)
        with tf.variable_scope("deep", partitioner=tf.min_max_variable_partitioner(2, min_slice_size=256)):
            hidden = tf.layers.dense(flat, 12, tf.nn.relu, kernel_regularizer=tf_keras.regularizers.l2(1e-3))
            logits = first_order + tf.reduce_sum(pairs, 1, keepdims=True) / 2 + tf.layers.dense(hidden, 1)
        loss = tf.losses.sigmoid_cross_entropy(clicked, logits) + tf.losses.get_regularization_loss()
        wide = tf.trainable_variables(".*linear_model")
        deep = [variable for variable in tf.trainable_variables() if variable not in wide]
        with tf.control_dependencies([loss]):
            gradients = tf.tuple(tf.gradients(loss, wide + deep))
        ftrl = tf.train.FtrlOptimizer(0.2, l1_regularization_strength=0.01, l2_shrinkage_regularization_strength=0.01)
        with tf.variable_scope("counters") as scope:
            scope.set_partitioner(None)
            step = tf.train.get_or_create_global_step()
            chance = tf.sigmoid(logits)
            metrics = {
                "auc": tf.metrics.auc(clicked, chance, num_thresholds=20),
                "precision": tf.metrics.precision(clicked, chance > 0.5),
                "recall": tf.metrics.recall_at_thresholds(clicked, chance, [0.3, 0.6]),
            }
        updates = [
            ftrl.apply_gradients(zip(gradients, wide)),
            tf.train.AdagradOptimizer(0.1).apply_gradients(zip(gradients[len(wide) :], deep), step),
            [update for _, update in metrics.values()],
        ]
        for variable in deep[-2:]:
            with tf.colocate_with(variable):
                tf.summary.histogram(variable.op.name, variable)
                tf.summary.scalar(f"{variable.op.name}/zeros", tf.nn.zero_fraction(variable))
        summaries = tf.summary.merge_all()
        feeds = batches(
            lambda random: {
                features["query"]: random.choice(["", "red", "shoe", "hat", "cheap", "wool"], (BATCH, 3)),
                features["city"]: random.choice(cities, (BATCH, 1)),
                features["device"]: random.choice(["phone", "desk", "watch"], (BATCH, 1)),
                features["age"]: random.uniform(15, 70, (BATCH, 1)),
                clicked: random.integers(2, size=(BATCH, 1)),
            }
        )
        with tf.train.MonitoredTrainingSession(
            cluster.target, checkpoint_dir=cluster.directory, save_checkpoint_steps=4, save_summaries_steps=0
        ) as session:
            losses = train(session, loss, updates, feeds)
            measured, serialised = session.run([{name: value for name, (value, _) in metrics.items()}, summaries])
    summary = {v.tag: [v.simple_value, v.histo.num, v.histo.sum] for v in tf.Summary.FromString(serialised).value}
    return {"loss": losses, "metrics": measured, "summary": summary, "saved": checkpoint_digests(cluster.directory)}


def dcn(cluster):
    """Ref variables, batch normalisation, clipping by global norm, a decaying rate and moving averages."""
    with cluster.graph():
        ids, counts = tf.placeholder(tf.int64, [None, 3]), tf.placeholder(tf.float32, [None, 4])
        clicked, training = tf.placeholder(tf.float32, [None]), tf.placeholder_with_default(True, [])
        table = tf.get_variable("table", [40, 4], initializer=tf.variance_scaling_initializer(mode="fan_out"))
        first = crossed = tf.concat([tf.layers.flatten(tf.nn.embedding_lookup(table, ids)), tf.log1p(counts)], 1)
        for depth in range(2):
            kernel = tf.get_variable(f"cross{depth}", [16, 16], initializer=tf.orthogonal_initializer(0.3))
            tf.losses.add_loss(1e-3 * tf.nn.l2_loss(kernel), tf.GraphKeys.REGULARIZATION_LOSSES)
            crossed = first * tf.matmul(crossed, kernel) + crossed
        deep = tf.layers.dense(first, 8, use_bias=False, kernel_initializer=tf.initializers.he_normal(3))
        deep = tf.nn.elu(tf.layers.batch_normalization(deep, momentum=0.8, training=training))
        logits = tf.squeeze(tf.layers.dense(tf.concat([crossed, deep], 1), 1), 1)
        tf.losses.log_loss(clicked, tf.sigmoid(logits))
        loss, step = tf.losses.get_total_loss(), tf.train.get_or_create_global_step()
        with tf.device(step.device):
            rate = tf.train.exponential_decay(0.1, step, 2, 0.7, staircase=True)
        with tf.control_dependencies([loss, *tf.get_collection(tf.GraphKeys.UPDATE_OPS)]):
            gradients, norm = tf.clip_by_global_norm(tf.gradients(loss, tf.trainable_variables()), 0.5)
        optimizer = tf.train.MomentumOptimizer(rate, 0.9, use_nesterov=True)
        update = optimizer.apply_gradients(zip(gradients, tf.trainable_variables()), step)
        averages = tf.train.ExponentialMovingAverage(0.9, num_updates=step)
        average = averages.apply(tf.trainable_variables())
        feeds = batches(
            lambda random: {
                ids: random.integers(40, size=(BATCH, 3)),
                counts: random.poisson(2, (BATCH, 4)),
                clicked: random.integers(2, size=BATCH),
            }
        )
        with cluster.session() as session:
            session.run(tf.global_variables_initializer())
            history = []
            for feed in feeds:
                history += train(session, [loss, norm], update, [feed])
                session.run(average)
            path = tf.train.Saver(sharded=True).save(session, f"{cluster.directory}/dcn", step)
            tf.train.Saver(averages.variables_to_restore()).restore(session, path)
            averaged = digest(session.run(logits, feeds[0] | {training: False}))
    return {"loss": history, "averaged": averaged, "saved": checkpoint_digests(cluster.directory)}


class Dlrm(tf_keras.Model):
    def __init__(self):
        super().__init__()
        layers, initializers = tf_keras.layers, tf_keras.initializers
        self.bottom = layers.Dense(
            4,
            "swish",
            kernel_initializer=initializers.Orthogonal(seed=1),
            kernel_constraint=tf_keras.constraints.MaxNorm(0.9),
            bias_constraint=tf_keras.constraints.NonNeg(),
        )
        penalty = tf_keras.regularizers.L1L2(1e-4, 1e-3)
        self.tables = [layers.Embedding(20, 4, initializers.LecunNormal(seed), penalty) for seed in (2, 3, 4)]
        self.top = [
            layers.Dense(8, kernel_initializer=initializers.HeUniform(5)),
            layers.LayerNormalization(),
            layers.PReLU(),
            layers.Dense(1, kernel_initializer=initializers.GlorotNormal(6)),
        ]

    def call(self, inputs):
        numbers, ids = inputs
        bottom = self.bottom(numbers)
        stacked = tf.stack([bottom, *(table(ids[:, field]) for field, table in enumerate(self.tables))], 1)
        dots = tf.linalg.band_part(tf.matmul(stacked, stacked, transpose_b=True), 0, -1)
        hidden = tf.concat([bottom, tf.reshape(dots, [-1, 16])], 1)
        for layer in self.top:
            hidden = layer(hidden)
        return hidden


def dlrm(cluster):
    """tf_keras layers with constraints and regularisers, and a legacy optimizer with a schedule and loss scaling."""
    with cluster.graph():
        numbers, ids = tf.placeholder(tf.float32, [None, 5]), tf.placeholder(tf.int32, [None, 3])
        clicked, model = tf.placeholder(tf.float32, [None, 1]), Dlrm()
        logits = model((numbers, ids))
        loss = tf_keras.losses.BinaryCrossentropy(from_logits=True)(clicked, logits) + tf.add_n(model.losses)
        rate = tf_keras.optimizers.schedules.CosineDecayRestarts(0.02, 4)
        optimizer = tf_keras.mixed_precision.LossScaleOptimizer(
            tf_keras.optimizers.legacy.Adam(rate, epsilon=1e-3, amsgrad=True, clipnorm=1.0), dynamic_growth_steps=2
        )
        auc = tf_keras.metrics.AUC(20, from_logits=True)
        with tf.control_dependencies([loss]):
            updates = [optimizer.get_updates(loss, model.trainable_weights), auc.update_state(clicked, logits)]
        for variable in auc.variables:
            tf.add_to_collection(tf.GraphKeys.LOCAL_VARIABLES, variable)
        feeds = batches(
            lambda random: {
                numbers: random.normal(size=(BATCH, 5)),
                ids: random.integers(20, size=(BATCH, 3)),
                clicked: random.integers(2, size=(BATCH, 1)),
            }
        )
        return fit(cluster, loss, updates, feeds, {"auc": auc.result(), "scale": optimizer.loss_scale})


def din(cluster):
    """A GRU over a user's history with attention, whose gradients are colocated with their ops."""
    with cluster.graph(), tf.variable_scope("din", use_resource=True):
        history, lengths = tf.placeholder(tf.int32, [None, 5]), tf.placeholder(tf.int32, [None])
        candidate, clicked = tf.placeholder(tf.int32, [None]), tf.placeholder(tf.float32, [None])
        items = tf.get_variable("items", [31, 6], partitioner=tf.fixed_size_partitioner(3))
        seen, offered = (tf.nn.embedding_lookup(items, ids, "div", max_norm=0.6) for ids in (history, candidate))
        states, last = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(6), seen, lengths, dtype=tf.float32)
        scores = tf.einsum("btd,bd->bt", states, offered)
        weights = tf.nn.softmax(tf.where(tf.sequence_mask(lengths, 5), scores, tf.fill(tf.shape(scores), -1e9)))
        interest = tf.reduce_sum(states * weights[..., tf.newaxis], 1)
        logits = tf.layers.dense(tf.concat([interest, last, interest * offered], 1), 1)[:, 0]
        loss = tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(clicked, logits, 2.0))
        step = tf.train.get_or_create_global_step()
        with tf.device(step.device):
            rate = tf.train.piecewise_constant(step, [2, 4], [0.03, 0.02, 0.01])
        optimizer = tf.train.experimental.MixedPrecisionLossScaleOptimizer(
            tf.train.RMSPropOptimizer(rate, momentum=0.5, centered=True),
            tf.train.experimental.DynamicLossScale(256, increment_period=2),
        )
        update = optimizer.minimize(loss, step, gate_gradients=optimizer.GATE_GRAPH, colocate_gradients_with_ops=True)
        feeds = batches(
            lambda random: {
                history: random.integers(31, size=(BATCH, 5)),
                lengths: random.integers(1, 6, BATCH),
                candidate: random.integers(31, size=BATCH),
                clicked: random.integers(2, size=BATCH),
            }
        )
        return fit(cluster, loss, update, feeds, {"weights": weights})
