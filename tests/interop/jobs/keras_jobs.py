"""Four Keras models under ParameterServerStrategy, and a custom loop with control flow."""

from pathlib import Path

from strategy_job import (
    BATCH,
    BATCHES,
    VOCABULARY,
    batches,
    coordinator_of,
    fit,
    keras,
    main,
    np,
    random_data,
    summarize,
    summarize_variables,
    tf,
)

layers, initializers = keras.layers, keras.initializers


def ranking(strategy, directory):
    """Lookup layers, a sharded embedding, AdamW with clipping and EMA, and a SavedModel."""
    data = random_data(words=(9, (3,)), items=(VOCABULARY, (2,)), prices=(2,), clicks=(2, (1,)))
    words = np.char.add("w", data["words"].astype(str)).astype(bytes)
    with strategy.scope():
        inputs = [keras.Input([3], dtype=tf.string), keras.Input([2], dtype=tf.int64), keras.Input([2])]
        word_ids = layers.StringLookup(vocabulary=[f"w{i}" for i in range(7)])(inputs[0])
        item_ids = layers.IntegerLookup(vocabulary=list(range(1, VOCABULARY)))(inputs[1])
        parts = [
            layers.Embedding(8, 4, initializers.TruncatedNormal(seed=1))(word_ids),
            layers.Embedding(VOCABULARY, 8, initializers.HeUniform(seed=2))(item_ids),
            layers.Normalization(mean=0.5, variance=0.1)(inputs[2]),
        ]
        joined = layers.Concatenate()([layers.Flatten()(part) for part in parts])
        model = keras.Model(inputs, layers.Dense(1, "sigmoid", kernel_initializer=initializers.LecunNormal(3))(joined))
        optimizer = keras.optimizers.AdamW(0.05, weight_decay=0.1, clipnorm=1.0, use_ema=True, ema_momentum=0.5)
        model.compile(optimizer, "binary_crossentropy", [keras.metrics.AUC(20), keras.metrics.Precision()])
    features = (words, data["items"], data["prices"])
    result = fit(model, batches(features, data["clicks"]), epochs=2)
    model.save(directory)
    return result | {"served": summarize(tf.saved_model.load(directory)(list(map(tf.constant, features))))}


def images(strategy, directory):
    """Batch normalisation, constraints, several steps in one call, and ModelCheckpoint."""
    data = random_data(pixels=(6, 6, 2), labels=(3, ()))

    def build():
        norm = keras.constraints.MaxNorm(0.8, axis=[0, 1, 2])
        model = keras.Sequential(
            [
                keras.Input([6, 6, 2]),
                layers.Conv2D(
                    4, 3, use_bias=False, kernel_initializer=initializers.HeNormal(1), kernel_constraint=norm
                ),
                layers.BatchNormalization(momentum=0.5),
                layers.ReLU(),
                layers.GlobalAveragePooling2D(),
                layers.BatchNormalization(momentum=0.5),
                layers.Dense(3, kernel_initializer=initializers.Orthogonal(seed=2), bias_constraint="non_neg"),
            ]
        )
        optimizer = keras.optimizers.SGD(0.05, momentum=0.9, nesterov=True, global_clipnorm=1.0)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, ["sparse_categorical_accuracy"], steps_per_execution=2)
        return model

    with strategy.scope():
        model = build()
    saver = keras.callbacks.ModelCheckpoint(f"{directory}/epoch{{epoch}}", save_weights_only=True)
    result = fit(model, batches(data["pixels"], data["labels"]), epochs=2, callbacks=[saver])
    with strategy.scope():
        model.load_weights(f"{directory}/epoch1")
    return result | {"first_epoch": summarize_variables(model.weights)}


class Noise(layers.Layer):
    def build(self, _):
        self.generator = tf.random.Generator.from_seed(3)

    def call(self, inputs):
        return inputs + 0.1 * self.generator.normal(tf.shape(inputs))


def sequences(strategy, _):
    """A recurrent layer, a random generator, a schedule, a legacy optimizer, and evaluation."""
    data = random_data(tokens=(VOCABULARY, (4,)), targets=(2,))
    with strategy.scope():
        recurrent = layers.SimpleRNN(
            3, kernel_initializer=initializers.GlorotNormal(2), recurrent_initializer=initializers.Identity(0.5)
        )
        model = keras.Sequential(
            [
                keras.Input([4], dtype=tf.int64),
                layers.Embedding(VOCABULARY, 6, initializers.RandomNormal(seed=1)),
                Noise(),
                recurrent,
                layers.Dense(2, kernel_initializer=initializers.VarianceScaling(seed=3), kernel_regularizer="l2"),
            ]
        )
        rate = keras.optimizers.schedules.CosineDecay(0.02, 10)
        optimizer = keras.optimizers.legacy.RMSprop(rate, momentum=0.5, centered=True, clipvalue=0.5)
        model.compile(optimizer, "huber", [keras.metrics.RootMeanSquaredError()])
    data = batches(data["tokens"], data["targets"])
    return fit(model, data) | {"evaluated": model.evaluate(data, steps=2, verbose=0)}


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise InterruptedError


def resumed(strategy, directory):
    """Ftrl on a sharded table, interrupted and continued by BackupAndRestore, then saved as HDF5."""
    data = random_data(ids=(VOCABULARY, (3,)), labels=(2, (1,)))

    def train(*callbacks):
        with strategy.scope():
            model = keras.Sequential(
                [
                    keras.Input([3], dtype=tf.int64),
                    layers.Embedding(VOCABULARY, 8, initializers.Constant(0.05)),
                    layers.GlobalAveragePooling1D(),
                    layers.Dense(1, kernel_initializer="ones"),
                ]
            )
            model.compile(keras.optimizers.Ftrl(0.2, l1_regularization_strength=0.001), "mse")
        backup = keras.callbacks.BackupAndRestore(f"{directory}/backup")
        return model, fit(model, batches(data["ids"], data["labels"]), epochs=2, callbacks=[backup, *callbacks])

    try:
        train(Interrupt())
    except InterruptedError:
        model, result = train()
    assert len(result["history"]["loss"]) == 1 and model.optimizer.iterations.numpy() == 2 * BATCHES
    model.save(f"{directory}/model.h5", include_optimizer=False)
    return result | {"saved": Path(directory, "model.h5").exists()}


def control_flow(strategy, _):
    """Loops and conditionals over ps variables, a table on the ps, and a variable that tf.data has captured."""
    with strategy.scope():
        total, count, shift = tf.Variable([1.0, 2.0]), tf.Variable(0, dtype=tf.int64), tf.Variable(np.int64(100))
    with tf.device("/job:ps/task:1"):
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0, experimental_is_anonymous=True)

    @tf.function
    def step(iterator):
        ids = next(iterator)
        for i in tf.range(3):
            if count % 2 == 0:
                total.assign(total * 1.5)
            else:
                while total[0] > 2:
                    total.assign_sub([0.5, tf.cast(i, tf.float32)])
            count.assign_add(1)
        table.insert(ids, tf.fill([BATCH], total[1]))
        return ids

    @tf.function
    def make_dataset():
        return tf.data.Dataset.range(1000).map(lambda i: i + shift).batch(BATCH)

    coordinator = coordinator_of(strategy)
    iterator = iter(coordinator.create_per_worker_dataset(make_dataset))
    fetched = coordinator.fetch([coordinator.schedule(step, (iterator,)) for _ in range(3)])
    values = table.lookup(tf.range(95, 130, dtype=tf.int64))
    return [summarize(fetched), summarize(values), summarize_variables([total, count])]


if __name__ == "__main__":
    main({case.__name__: case for case in (ranking, images, sequences, resumed, control_flow)})
