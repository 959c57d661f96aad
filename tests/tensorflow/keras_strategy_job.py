"""One process of a job under a strategy. It trains with local embeddings and on tables, and fails if they differ.

    keras_strategy_job.py mirrored|multi_worker|parameter_server DAEMONS FOLDER [all]

TF_CONFIG has the cluster. Without `all`, it runs one recipe for each Keras.
"""

import itertools
import os
import sys

import numpy as np
import tensorflow as tf
from keras_sides import KERASES, Side, compare, dataset, gradients_of, is_keras_3

import paramd

kind, daemons, folder, *extent = sys.argv[1:]
numbers = itertools.count()


def new_table(dim, **options):
    return paramd.EmbeddingTable(daemons, f"table{next(numbers)}", dim, **options)


def make_strategy():
    if kind == "mirrored":
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    if kind == "multi_worker":
        return tf.distribute.MultiWorkerMirroredStrategy()
    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(max_shards=2)
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    return tf.distribute.experimental.ParameterServerStrategy(resolver, partitioner)


strategy = make_strategy()


def fit(name, steps_per_execution=1, scales_loss=False, **options):
    def script(side):
        with strategy.scope():
            optimizer = side.optimizer(name, **options)
            model = side.model(optimizer)
            if scales_loss:
                optimizer = side.keras.mixed_precision.LossScaleOptimizer(optimizer)
            model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
        halve = side.keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) / 2)
        validation = {"validation_data": dataset(1).repeat(), "validation_steps": 1} if extent else {}
        history = model.fit(dataset(4).repeat(), epochs=2, steps_per_epoch=4, callbacks=halve, verbose=0, **validation)
        assert [table.stats().step for table in side.tables] in ([], [8])
        return [*model.get_weights(), *history.history.values()]

    return script


def own_loop(name, **options):
    def script(side):
        with strategy.scope():
            optimizer = side.optimizer(name, **options)
            model = side.model(optimizer)
            optimizer.build(model.trainable_variables)

        def replica_step(ids, labels):
            optimizer.apply_gradients(zip(gradients_of(model, ids, labels), model.trainable_variables))

        step = tf.function(lambda iterator: strategy.run(replica_step, next(iterator)))
        if kind == "parameter_server":
            coordinator = tf.distribute.experimental.coordinator.ClusterCoordinator(strategy)
            iterator = iter(coordinator.create_per_worker_dataset(dataset(4)))
            for _ in range(4):
                coordinator.schedule(step, [iterator])
            coordinator.join()
        else:
            iterator = iter(strategy.experimental_distribute_dataset(dataset(4)))
            for _ in range(4):
                step(iterator)
        return model.get_weights()

    return script


def roll_back(side):
    with strategy.scope():
        optimizer = side.optimizer("Adagrad")
        model = side.model(optimizer)
        model.compile(optimizer, "mse")
    checkpoint, path = tf.train.Checkpoint(model=model), f"{folder}/{os.getpid()}"

    def train_and_go_back(go_back):
        model.fit(dataset(2).repeat(), steps_per_epoch=2, verbose=0)
        go_back()

    train_and_go_back(lambda: checkpoint.write(path))
    saved = model.get_weights()
    train_and_go_back(lambda: checkpoint.read(path))
    train_and_go_back(lambda: model.set_weights(saved))
    train_and_go_back(lambda: None)
    return model.get_weights()


def check_that_the_stand_in_stays_out_of_a_step(keras):
    side = Side(keras, new_table)
    with strategy.scope():
        optimizer = side.optimizer("Adagrad")
        model = side.model(optimizer)

    def replica_step():
        gradients = gradients_of(model, tf.ones([2, 3], tf.int64), np.ones((2, 1), np.float32))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))

    graph = tf.function(lambda: strategy.run(replica_step)).get_concrete_function().graph
    stand_in, kernel, _ = model.trainable_variables
    captured = {id(tensor) for tensor in graph.external_captures}
    assert id(kernel.handle) in captured and id(stand_in.handle) not in captured


for keras in KERASES.values():
    if is_keras_3(keras):  # Its `fit` fails under the strategies that have several processes, with any embedding.
        recipes = [own_loop("Adagrad"), own_loop("SGD", global_clipnorm=0.1)]
        recipes += [fit("SGD", clipnorm=0.05)] if kind == "mirrored" else []
    else:
        recipes = [
            fit("Adagrad", steps_per_execution=2, global_clipnorm=0.1),
            fit("legacy.Adagrad", clipnorm=0.05),
            own_loop("SGD"),
            roll_back,
        ]
        if kind == "parameter_server":
            check_that_the_stand_in_stays_out_of_a_step(keras)
        else:
            recipes.append(fit("SGD", scales_loss=True))
    for number, recipe in enumerate(recipes if extent else recipes[:1]):
        print(f"{keras.__name__}, recipe {number}", flush=True)
        compare(keras, new_table, recipe)
print("all recipes agree", flush=True)
os._exit(0)  # A coordinator's threads would wait for the other tasks.
