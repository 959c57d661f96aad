"""One small case for each of tf_keras's optimizers, initialisers, metrics and stateful layers, and more."""

import functools
import inspect

from strategy_job import (
    BATCH,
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

layers, optimizers, metrics, callbacks = keras.layers, keras.optimizers, keras.metrics, keras.callbacks
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def add_cases(function, variants):
    for name, variant in variants.items():
        CASES[f"{function.__name__}_{name}"] = functools.partial(function, variant)


def small_model(rows=VOCABULARY, **dense_options):
    stack = [layers.Embedding(rows, 8), layers.Flatten(), layers.Dense(2, **dense_options)]
    return keras.Sequential([keras.Input([3], dtype=tf.int64), *stack])


def small_data(rows=VOCABULARY):
    return batches(*random_data(ids=(rows, (3,)), targets=(2,)).values())


# ---- Optimizers ----


def optimizer(make, strategy, _):
    with strategy.scope():
        model = small_model()
        model.compile(make(), "mse")
    return fit(model, small_data())


def optimizer_variants():
    schedules, partial = optimizers.schedules, functools.partial
    options = {
        "SGD": [{"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}],
        "RMSprop": [{"momentum": 0.5}, {"centered": True}, {"momentum": 0.5, "centered": True}],
        "Adam": [{"amsgrad": True}, {"clipnorm": 0.1}, {"clipvalue": 0.01}, {"global_clipnorm": 0.1}],
        "Ftrl": [{"l2_shrinkage_regularization_strength": 0.1, "learning_rate_power": -0.4, "beta": 0.1}],
    }
    for api, module in {"current": optimizers, "legacy": optimizers.legacy}.items():
        names = [*options, "AdamW", "Adadelta", "Adagrad", "Adamax", "Adafactor", "Nadam", "Lion"]
        for name in filter(partial(hasattr, module), names):
            for index, chosen in enumerate([{}, *options.get(name, [])]):
                yield f"{api}_{name}{index}", partial(getattr(module, name), 0.02, **chosen)
        rates = [
            schedules.ExponentialDecay(0.1, 2, 0.5, staircase=True),
            schedules.PiecewiseConstantDecay([1, 2], [0.1, 0.05, 0.01]),
            schedules.PolynomialDecay(0.1, 3, power=2.0, cycle=True),
            schedules.InverseTimeDecay(0.1, 2, 0.5, staircase=True),
            schedules.CosineDecay(0.01, 3, warmup_target=0.1, warmup_steps=2),
            schedules.CosineDecayRestarts(0.1, 2),
        ]
        for rate in rates:
            yield f"{api}_{type(rate).__name__}", partial(module.SGD, rate)
    yield "legacy_decay", partial(optimizers.legacy.Adagrad, 0.1, decay=0.1)
    yield "ema", partial(optimizers.SGD, 0.1, use_ema=True, ema_overwrite_frequency=2, weight_decay=0.1)


add_cases(optimizer, dict(optimizer_variants()))


def constraint(variant, strategy, _):
    limit, module = variant
    with strategy.scope():
        convolution = layers.Conv2D(2, 3, kernel_constraint=limit)
        model = keras.Sequential([keras.Input([3, 3, 1]), convolution, layers.Flatten()])
        model.compile(module.SGD(0.3), "mse")
    return fit(model, batches(*random_data(x=(3, 3, 1), y=(2,)).values()))


for name in ["MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm"]:
    limit = getattr(keras.constraints, name)()
    add_cases(constraint, {name: (limit, optimizers), f"legacy_{name}": (limit, optimizers.legacy)})


def precision(variant, strategy, _):
    policy, make_optimizer = variant
    keras.mixed_precision.set_global_policy(policy)
    try:
        with strategy.scope():
            stack = [layers.Embedding(5, 4), layers.Flatten(), layers.Dense(2), layers.BatchNormalization()]
            model = keras.Sequential([keras.Input([3], dtype=tf.int64), *stack])
            model.compile(make_optimizer(0.01), "mse")
        return list(fit(model, small_data(5))["history"]) + [[w.dtype.name, w.device] for w in model.weights]
    finally:
        keras.mixed_precision.set_global_policy("float32")


for name in ["float64", "float16", "bfloat16", "mixed_bfloat16"]:
    add_cases(precision, {name: (name, optimizers.Adam), f"legacy_{name}": (name, optimizers.legacy.Adagrad)})


# ---- Initialisers ----


def initializer(kind, strategy, _):
    seeded = {"seed": 4} if "seed" in inspect.signature(kind).parameters else {}
    with strategy.scope():
        layer = layers.Layer()
        weights = [
            layer.add_weight(shape=shape, dtype=dtype, initializer=kind(**seeded))
            for shape, dtype in [((4, 3), "float32"), ((3, 5), "float64"), ((41, 8), "float32")]
        ]
    return summarize_variables(weights)


def classes_in(module, base):
    found = {kind for _, kind in inspect.getmembers(module, inspect.isclass) if issubclass(kind, base)}
    return {kind.__name__: kind for kind in sorted(found - {base}, key=lambda kind: kind.__name__)}


add_cases(initializer, classes_in(keras.initializers, keras.initializers.Initializer))
add_cases(
    initializer,
    {name: getattr(tf, f"{name}_initializer") for name in ("random_normal", "random_uniform", "zeros", "ones")},
)


# ---- Metrics ----


def metric(kinds, strategy, _):
    data = random_data(x=(4,), y=(2, (3,)))
    with strategy.scope():
        model = keras.Sequential([keras.Input([4]), layers.Dense(3, "sigmoid")])
        model.compile(
            optimizers.SGD(0.1), "mse", kinds(), weighted_metrics=[metrics.AUC(5), metrics.MeanAbsoluteError()]
        )
    return fit(model, batches(data["x"], data["y"].astype(np.float32), data["x"][:, 0]), epochs=2)


add_cases(
    metric,
    {
        "confusion": lambda: [
            *(metrics.AUC(9, curve) for curve in ("ROC", "PR")),
            metrics.AUC(9, multi_label=True, num_labels=3, label_weights=[1.0, 2.0, 3.0]),
            metrics.Precision(top_k=2),
            metrics.Recall([0.3, 0.6]),
            metrics.TruePositives(),
            metrics.FalseNegatives(),
            metrics.PrecisionAtRecall(0.5, 9),
            metrics.RecallAtPrecision(0.5, 9),
            metrics.SensitivityAtSpecificity(0.5, 9),
            metrics.SpecificityAtSensitivity(0.5, 9),
        ],
        "overlap": lambda: [metrics.OneHotMeanIoU(3), metrics.OneHotIoU(3, [0, 2])],
        "scores": lambda: [metrics.F1Score("macro"), metrics.FBetaScore(beta=2.0, threshold=0.5)],
        "means": lambda: [
            *["mae", "msle", "poisson", "hinge", "categorical_accuracy"],
            metrics.CosineSimilarity(),
            metrics.TopKCategoricalAccuracy(2),
            metrics.RootMeanSquaredError(),
            metrics.MeanRelativeError([[1.0, 2.0, 3.0]] * BATCH),
        ],
    },
)


# ---- Layers ----


def layer(variant, strategy, _):
    shape, make = variant
    with strategy.scope():
        inputs = keras.Input(shape)
        model = keras.Model(inputs, layers.Dense(2)(layers.Flatten()(make(inputs))))
        model.compile(optimizers.SGD(0.05), "mse")
    return fit(model, batches(*random_data(x=shape, y=(2,)).values()))


def with_generator(make):
    def apply(inputs):
        keras.backend.experimental.enable_tf_random_generator()
        try:
            return make(inputs)
        finally:
            keras.backend.experimental.disable_tf_random_generator()

    return apply


def as_ids(inputs):
    return tf.cast(inputs * VOCABULARY, tf.int64)


ROW, SEQUENCE, IMAGE = (4,), (3, 4), (4, 4, 2)
add_cases(
    layer,
    {
        "wide_dense": (ROW, lambda x: layers.Dense(80, "gelu", kernel_regularizer="l1_l2")(x)),
        "lstm": (SEQUENCE, lambda x: layers.LSTM(3)(x)),
        "bidirectional": (
            SEQUENCE,
            lambda x: layers.Bidirectional(layers.SimpleRNN(12))(layers.GRU(3, return_sequences=True)(x)),
        ),
        "lstm_cell": (SEQUENCE, lambda x: layers.RNN(layers.LSTMCell(3))(x)),
        "masked_lstm": (ROW, lambda x: layers.LSTM(2)(layers.Embedding(VOCABULARY, 8, mask_zero=True)(as_ids(x)))),
        "attention": (SEQUENCE, lambda x: layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(x, x))),
        "scaled_attention": (SEQUENCE, lambda x: layers.Attention(use_scale=True)([x, x])),
        "batch_norm": (IMAGE, lambda x: layers.BatchNormalization(center=False)(x)),
        "renorm": (ROW, lambda x: layers.BatchNormalization(renorm=True, renorm_clipping={"rmax": 2.0})(x)),
        "ghost_norm": (ROW, lambda x: layers.BatchNormalization(virtual_batch_size=4)(x)),
        "group_norm": (IMAGE, lambda x: layers.GroupNormalization(2)(x)),
        "spectral_norm": (ROW, lambda x: layers.SpectralNormalization(layers.Dense(3))(x)),
        "convolutions": (IMAGE, lambda x: layers.Conv2DTranspose(2, 2)(layers.SeparableConv2D(3, 2)(x))),
        "conv_lstm": (IMAGE, lambda x: layers.ConvLSTM1D(2, 2)(x)),
        "prelu": (SEQUENCE, lambda x: layers.PReLU()(layers.TimeDistributed(layers.Dense(2))(x))),
        "dropout": (ROW, with_generator(lambda x: layers.GaussianNoise(0.1, 2)(layers.Dropout(0.3, seed=1)(x)))),
        "augmentation": (IMAGE, lambda x: layers.RandomRotation(0.1, seed=2)(layers.RandomFlip(seed=1)(x))),
        "hashing": (ROW, lambda x: layers.Embedding(40, 8)(layers.Hashing(40)(as_ids(x)))),
        "fourier": (ROW, lambda x: layers.experimental.RandomFourierFeatures(5, trainable=True)(x)),
    },
)


class Bag(layers.Layer):
    def __init__(self, combine):
        super().__init__()
        self.combine = combine

    def build(self, _):
        self.table = self.add_weight("table", [VOCABULARY, 8], initializer="uniform")

    def call(self, inputs):
        return self.combine(self.table, as_ids(inputs))


def as_sparse(ids):
    return tf.sparse.from_dense(ids)


add_cases(
    layer,
    {
        f"bag_{name}": (ROW, lambda x, combine=combine: Bag(combine)(x))
        for name, combine in {
            "max_norm": lambda table, ids: tf.nn.embedding_lookup(table, ids, max_norm=0.05),
            "sparse": lambda table, ids: tf.nn.embedding_lookup_sparse(table, as_sparse(ids), None, "sqrtn"),
            "safe": lambda table, ids: tf.nn.safe_embedding_lookup_sparse(table, as_sparse(ids)),
            "ragged": lambda table, ids: tf.reduce_sum(
                tf.nn.embedding_lookup(table, tf.RaggedTensor.from_tensor(ids)), 1
            ),
            "gather_nd": lambda table, ids: tf.gather_nd(table, ids[:, :1]),
        }.items()
    },
)


@case
def sampled_softmax(strategy, _):
    with strategy.scope():
        weights, biases = tf.Variable(tf.ones([VOCABULARY, 8]) * 0.1), tf.Variable(tf.zeros([VOCABULARY]))
        sgd = optimizers.legacy.SGD(0.5)

    def step():
        labels, sampled = tf.constant([[1], [40]], tf.int64), tf.constant([3, 50, 7], tf.int64)
        with tf.GradientTape() as tape:
            candidates = (sampled, tf.ones([2, 1]), tf.ones([3]))
            loss = tf.nn.sampled_softmax_loss(weights, biases, labels, tf.eye(2, 8), 3, VOCABULARY, 1, candidates)
        trained = tf.nest.flatten([weights, biases], expand_composites=True)
        sgd.apply_gradients(zip(tape.gradient(loss, trained), trained))

    coordinator_of(strategy).schedule(tf.function(lambda: strategy.run(step))).fetch()
    return summarize_variables([weights, biases])


@case
def feature_columns(strategy, _):
    columns = tf.feature_column
    ids = columns.categorical_column_with_identity("id", VOCABULARY)
    hashed = columns.categorical_column_with_hash_bucket("id", 20, tf.int64)
    embedded = columns.embedding_column(ids, 8, initializer=keras.initializers.RandomNormal(seed=1))
    with strategy.scope():
        model = keras.Sequential([layers.DenseFeatures([embedded, columns.indicator_column(hashed)]), layers.Dense(1)])
        model.compile(optimizers.legacy.Adagrad(0.1), "mse")
    data = random_data(id=(VOCABULARY, (2,)), y=(1,))
    return fit(model, batches({"id": data["id"]}, data["y"]))


def preprocessing(variant, strategy, directory):
    make, values, adapts = variant
    with strategy.scope():
        stage = make(directory)
        if adapts:
            stage.adapt(values)
    results = [stage(tf.constant(values))]
    results.append(coordinator_of(strategy).schedule(tf.function(lambda: stage(tf.constant(values)))).fetch())
    tf.train.Checkpoint(stage=stage).restore(tf.train.Checkpoint(stage=stage).save(f"{directory}/stage"))
    return [summarize(result) for result in results]


def vocabulary_file(directory):
    with open(f"{directory}/words.txt", "w") as file:
        file.write("red\ngreen\n")
    return file.name


WORDS, NUMBERS = [["red"], ["blue"], ["green"], ["red"]], [[1.0], [4.0], [2.5], [9.0]]
add_cases(
    preprocessing,
    {
        "listed": (lambda _: layers.StringLookup(vocabulary=["red", "blue"], output_mode="one_hot"), WORDS, False),
        "file": (lambda directory: layers.StringLookup(vocabulary=vocabulary_file(directory)), WORDS, False),
        "inverse": (lambda _: layers.StringLookup(vocabulary=["a", "b"], invert=True), [[1], [2]], False),
        "idf": (
            lambda _: layers.StringLookup(vocabulary=["red"], idf_weights=[2.0], output_mode="tf_idf"),
            WORDS,
            False,
        ),
        "text": (lambda _: layers.TextVectorization(vocabulary=["red", "blue"]), WORDS, False),
        "adapted_strings": (lambda _: layers.StringLookup(), WORDS, True),
        "adapted_integers": (lambda _: layers.IntegerLookup(), [[5], [9], [5]], True),
        "adapted_text": (lambda _: layers.TextVectorization(output_mode="tf_idf"), WORDS, True),
        "adapted_normalization": (lambda _: layers.Normalization(), NUMBERS, True),
    },
)


# ---- Callbacks and savers ----


def callback(make, strategy, directory):
    with strategy.scope():
        model = small_model()
        model.compile(optimizers.Adagrad(0.1), "mse", ["mae"])
    data = small_data()
    return fit(model, data, 3, callbacks=make(directory), validation_data=data, validation_steps=2)


add_cases(
    callback,
    {
        "rates": lambda _: [
            callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
            callbacks.ReduceLROnPlateau(patience=0, min_delta=1),
            callbacks.EarlyStopping(min_delta=1, patience=1, restore_best_weights=True),
        ],
        "tensorboard": lambda directory: [callbacks.TensorBoard(directory, histogram_freq=1, update_freq=2)],
        "whole_model": lambda directory: [callbacks.ModelCheckpoint(f"{directory}/model", save_best_only=True)],
        "backup": lambda directory: [callbacks.BackupAndRestore(directory, save_freq=2)],
    },
)


def saver(name, strategy, directory):
    path = f"{directory}/{name}"
    with strategy.scope():
        model = small_model(rows=5)
        model.compile(optimizers.Adam(0.1), "mse")
    fit(model, small_data(5))
    with strategy.scope():
        if name.startswith("weights"):
            model.save_weights(path)
            model.set_weights([0 * weight for weight in model.get_weights()])
            model.load_weights(path)
        else:
            model.save(path)
            model = keras.models.load_model(path)
    return fit(model, small_data(5))


add_cases(saver, {name: name for name in ("model", "model.keras", "model.h5", "weights", "weights.weights.h5")})


def checkpoint(make_options, strategy, directory):
    with strategy.scope():
        model = small_model()
        extras = {"name": tf.Variable("text"), "flag": tf.Variable(True), "generator": tf.random.Generator.from_seed(1)}
        saved = tf.train.Checkpoint(model=model, **extras)
        manager = tf.train.CheckpointManager(saved, directory, max_to_keep=1)
    for _ in range(2):
        manager.save(options=make_options())
    saved.sync()
    model.set_weights([0 * weight for weight in model.get_weights()])
    saved.restore(manager.latest_checkpoint, make_options()).assert_consumed()
    return summarize_variables([*model.weights, extras["name"], extras["flag"]])


policies = tf.train.experimental
add_cases(
    checkpoint,
    {
        "plain": tf.train.CheckpointOptions,
        "by_the_chief": lambda: tf.train.CheckpointOptions(experimental_io_device="/job:chief/task:0"),
        "async": lambda: tf.train.CheckpointOptions(enable_async=True),
        "small_shards": lambda: tf.train.CheckpointOptions(
            experimental_sharding_callback=policies.MaxShardSizePolicy(500)
        ),
    },
)


@case
def exact_evaluation(strategy, _):
    data = random_data(ids=(VOCABULARY, (3,)), targets=(2,))
    with strategy.scope():
        model = small_model()
        model.compile("sgd", "mse", ["mae"], pss_evaluation_shards=2)
    dataset = tf.data.Dataset.from_tensor_slices(tuple(data.values())).batch(BATCH)
    return [fit(model, dataset.repeat()), summarize(model.evaluate(dataset, verbose=0))]


# ---- Variables and generators ----


@case
def variable_methods(strategy, _):
    with strategy.scope():
        small, sharded = tf.Variable(tf.ones([4, 2])), tf.Variable(tf.ones([VOCABULARY, 8]))

    def change():
        for variable in (small, sharded):
            rows = tf.IndexedSlices(tf.fill([2, variable.shape[1]], 1.5), tf.constant([0, 3]))
            for name in ["add", "sub", "mul", "div", "min", "max", "update"]:
                getattr(variable, f"scatter_{name}")(rows)
            variable.assign_add(variable * 0.1)
        small.scatter_nd_add([[1, 1]], [2.0])
        small.scatter_nd_update([[2, 0]], [3.0])
        small.batch_scatter_update(tf.IndexedSlices([[9.0]] * 4, tf.constant([[1]] * 4)))
        return [sharded[20:40:3], tf.shape(small), tf.size(small), small.sparse_read([1])]

    results = [*change(), *coordinator_of(strategy).schedule(tf.function(change)).fetch()]
    return [list(map(summarize, results)), summarize_variables([small, sharded])]


def generator(algorithm, strategy, _):
    with strategy.scope():
        source = tf.random.Generator.from_seed(7, alg=algorithm)

    def draw():
        return [
            source.normal([3]),
            source.truncated_normal([3]),
            source.uniform([3], 0, 10, tf.int32),
            source.uniform_full_int([2], tf.uint32) // 65536,
            source.binomial([2], [9.0, 4.0], [0.3, 0.6]),
            source.make_seeds(2) % 1000,
        ]

    drawn = [*draw(), *coordinator_of(strategy).schedule(tf.function(lambda: strategy.run(draw))).fetch()]
    source.reset_from_seed(8)
    return [summarize(values) for values in [*drawn, source.split(1)[0].uniform([2])]]


add_cases(generator, {"philox": "philox", "default": None})

if __name__ == "__main__":
    main(CASES)
