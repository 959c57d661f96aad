"""The jobs of graph_jobs.py that train a model."""

import concurrent.futures
import tempfile
import threading

import numpy as np
import tensorflow.compat.v1 as tf
from job_support import (
    SEED,
    VARIABLE_KINDS,
    check,
    dense,
    digest,
    digests,
    global_variables_by_name,
    linear_model,
    regression_batches,
)


def linear(cluster):
    """linear regression: ref variables, gradient descent"""
    with cluster.graph():
        x, y, loss = linear_model(6, use_resource=False)
        train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        with cluster.session() as session:
            session.run(tf.global_variables_initializer())
            losses = [session.run([loss, train], {x: xs, y: ys})[0] for xs, ys in regression_batches(30, 6)]
            check(losses[-1] < losses[0] / 100, "loss did not fall")
            return {"loss": losses, "variables": digests(session)}


def mlp(cluster):
    """classifier: resource variables, Adam, MonitoredTrainingSession, global step"""
    rng = np.random.RandomState(SEED)
    centres = rng.normal(size=(4, 16))
    with cluster.graph(), tempfile.TemporaryDirectory(dir=cluster.directory) as directory:
        tf.get_variable_scope().set_use_resource(True)
        x = tf.placeholder(tf.float32, [None, 16])
        y = tf.placeholder(tf.int64, [None])
        step = tf.train.get_or_create_global_step()
        hidden = tf.nn.relu(dense(tf.nn.relu(dense(x, 64, "layer1")), 32, "layer2"))
        loss = tf.losses.sparse_softmax_cross_entropy(y, dense(hidden, 4, "logits"))
        train = tf.train.AdamOptimizer(0.01).minimize(loss, global_step=step)
        tf.summary.scalar("loss", loss)
        variables = global_variables_by_name()
        scaffold = tf.train.Scaffold()
        losses, snapshots = [], []

        def snapshot(step_context):
            values = step_context.session.run(variables)
            snapshots.append({name: digest(value) for name, value in values.items()})

        # The second session resumes from the checkpoint that the first one leaves.
        for steps in (20, 10):
            with tf.train.MonitoredTrainingSession(
                cluster.target, checkpoint_dir=directory, scaffold=scaffold
            ) as session:
                session.run_step_fn(snapshot)
                for _ in range(steps):
                    labels = rng.randint(4, size=32)
                    feeds = {x: centres[labels] + rng.normal(size=(32, 16)), y: labels}
                    losses.append(session.run([loss, train], feeds)[0])
                session.run_step_fn(snapshot)
            tf.Session.reset(cluster.target)
    check(snapshots[1] == snapshots[2], "resumed state differs from saved state")
    check(snapshots[3]["global_step"] == 30, "wrong global step")
    check(losses[-1] < losses[0] / 2, "loss did not fall")
    return {"loss": losses, "initial_variables": snapshots[0], "variables": snapshots[3]}


def widedeep(cluster):
    """wide and deep: partitioned embeddings, embedding_lookup_sparse, Ftrl and Adagrad"""
    vocabulary, batch, ids_per_row = 1001, 32, 4
    with cluster.graph():
        ids = tf.sparse_placeholder(tf.int64, [None, None])
        labels = tf.placeholder(tf.float32, [None, 1])
        step = tf.train.get_or_create_global_step()
        with tf.variable_scope("wide", use_resource=False):
            weights = tf.get_variable(
                "weights", [vocabulary, 1], initializer=tf.zeros_initializer(), partitioner=tf.fixed_size_partitioner(2)
            )
            logits = tf.nn.embedding_lookup_sparse(weights, ids, None, combiner="sum")
        with tf.variable_scope("deep", use_resource=True):
            table = tf.get_variable(
                "embedding",
                [vocabulary, 8],
                initializer=tf.truncated_normal_initializer(stddev=0.3),
                partitioner=tf.fixed_size_partitioner(4),
            )
            embedded = tf.nn.embedding_lookup_sparse(table, ids, None, partition_strategy="div", combiner="mean")
            logits += dense(tf.nn.relu(dense(embedded, 16, "hidden")), 1, "logits")
        loss = tf.losses.sigmoid_cross_entropy(labels, logits)
        optimizers = {
            "wide": tf.train.FtrlOptimizer(0.5, l1_regularization_strength=0.001),
            "deep": tf.train.AdagradOptimizer(0.1),
        }
        with tf.control_dependencies(
            [
                optimizer.minimize(loss, var_list=tf.trainable_variables(scope))
                for scope, optimizer in optimizers.items()
            ]
        ):
            train = tf.assign_add(step, 1)

        rng = np.random.RandomState(SEED)
        positions = list(np.ndindex(batch, ids_per_row))
        with cluster.session() as session:
            session.run(tf.global_variables_initializer())
            initial, losses = digests(session), []
            for index in range(40):
                rows = rng.zipf(1.3, size=(batch, ids_per_row)) * 37 % vocabulary
                if index == 5:
                    rows %= 10  # Leaves most partitions with an empty lookup and update.
                feeds = {ids: (positions, rows.ravel(), rows.shape), labels: (rows % 2).sum(axis=1, keepdims=True) > 2}
                losses.append(session.run([loss, train], feeds)[0])
            check(np.mean(losses[-5:]) < np.mean(losses[:5]), "loss did not fall")
            return {"loss": losses, "initial_variables": initial, "variables": digests(session)}


def sync(cluster):
    """SyncReplicasOptimizer: two replicas, dense and sparse accumulators"""
    steps = 10
    # Left alone, a fast replica may take both tokens of a step, so results would vary.
    barrier = threading.Barrier(2, timeout=60)

    def replica(index):
        # Replicas on one task share their local step, which is harmless in lockstep.
        task = index % len(cluster.servers)
        is_chief = index == 0
        with cluster.graph(task):
            step = tf.train.get_or_create_global_step()
            x, y, loss = linear_model(6, use_resource=False)
            ids = tf.placeholder(tf.int32, [None])
            table = tf.get_variable("table", [8, 2], initializer=tf.ones_initializer())
            loss += tf.reduce_mean(tf.square(tf.nn.embedding_lookup(table, ids)))
            optimizer = tf.train.SyncReplicasOptimizer(
                tf.train.MomentumOptimizer(0.1, 0.5), replicas_to_aggregate=2, total_num_replicas=2
            )
            train = optimizer.minimize(loss, global_step=step)
            variables = global_variables_by_name()
            hook = optimizer.make_session_run_hook(is_chief, num_tokens=0)
            if not is_chief:
                barrier.wait()  # A replica that finds no model sleeps 30 s before it looks again.
            with tf.train.MonitoredTrainingSession(
                cluster.servers[task].target, is_chief=is_chief, hooks=[hook], stop_grace_period_secs=2
            ) as session:
                if is_chief:
                    barrier.wait()
                losses = []
                for n, (xs, ys) in enumerate(regression_batches(steps, 6, SEED + index)):
                    barrier.wait()
                    feeds = {x: xs, y: ys, ids: [n % 8, (n + 3 * index) % 8, 7]}
                    losses.append(session.run([loss, train], feeds)[0])
                values = session.run(variables)
                barrier.wait()
        return losses, {name: digest(value) for name, value in values.items()}

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        (chief_losses, variables), (other_losses, seen_by_other) = pool.map(replica, range(2))
    check(variables == seen_by_other, "replicas disagree")
    check(variables["global_step"] == steps, "wrong global step")
    return {"loss": [chief_losses, other_losses], "variables": variables}


def optimizers(cluster):
    """every tf.compat.v1.train optimizer: dense and sparse, ref and resource"""
    train = tf.train
    penalties = {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.02}
    factories = {
        "adadelta": lambda: train.AdadeltaOptimizer(1.0, epsilon=1e-3),
        "adagrad": lambda: train.AdagradOptimizer(0.1),
        "adagrad_da": lambda: train.AdagradDAOptimizer(0.1, train.get_global_step(), **penalties),
        "adam": lambda: train.AdamOptimizer(0.05),
        "ftrl": lambda: train.FtrlOptimizer(0.5, **penalties),
        "ftrl_shrinkage": lambda: train.FtrlOptimizer(
            0.5, learning_rate_power=-0.3, l2_shrinkage_regularization_strength=0.05, **penalties
        ),
        "gradient_descent": lambda: train.GradientDescentOptimizer(0.1),
        "momentum": lambda: train.MomentumOptimizer(0.05, 0.9),
        "nesterov": lambda: train.MomentumOptimizer(0.05, 0.9, use_locking=True, use_nesterov=True),
        "proximal_adagrad": lambda: train.ProximalAdagradOptimizer(0.1, **penalties),
        "proximal_gradient_descent": lambda: train.ProximalGradientDescentOptimizer(0.1, **penalties),
        "rmsprop": lambda: train.RMSPropOptimizer(0.05, momentum=0.5),
        "rmsprop_centered": lambda: train.RMSPropOptimizer(0.05, momentum=0.5, centered=True),
    }
    result = {}
    for kind, use_resource in VARIABLE_KINDS.items():
        rng = np.random.RandomState(SEED)
        start_table, start_weights = (np.float32(rng.normal(size=s)) for s in ((6, 3), (3, 1)))
        with cluster.graph(), tf.variable_scope(kind, use_resource=use_resource):
            ids = tf.placeholder(tf.int64, [None])
            targets = tf.placeholder(tf.float32, [None, 1])
            advance = tf.assign_add(train.get_or_create_global_step(), 1)
            losses, updates = {}, []
            for name, factory in factories.items():
                table = tf.get_variable(f"{name}/sparse", initializer=start_table)
                weights = tf.get_variable(f"{name}/dense", initializer=start_weights)
                predictions = tf.matmul(tf.nn.embedding_lookup(table, ids), weights)
                losses[name] = tf.reduce_mean(tf.square(predictions - targets))
                updates.append(factory().minimize(losses[name], var_list=[table, weights]))
            with cluster.session() as session:
                session.run(tf.global_variables_initializer())
                history = []
                for _ in range(6):
                    session.run(advance)
                    rows = rng.randint(5, size=6)  # Some rows repeat; the last is never used.
                    feeds = {ids: rows, targets: rows.reshape(-1, 1) / 5}
                    history.append(session.run([losses, updates], feeds)[0])
                result[kind] = {
                    "loss": {name: [step[name] for step in history] for name in losses},
                    "variables": digests(session),
                }
    return result
