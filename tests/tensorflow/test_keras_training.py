"""Training recipes give the model that a local embedding gives, or raise before the table has changed."""

import numpy as np
import pytest
import tensorflow as tf
from keras_sides import (
    DIM,
    KERAS_2,
    RATE,
    ROWS,
    batches,
    compare,
    dataset,
    first_rows,
    gradients_of,
    is_keras_3,
    loss_of,
    train,
)

import paramd
from paramd.tensorflow import Embedding, Unsupported, add_gradients, rule_like

# ---- Optimizers ----

CLIPPINGS = [{}, {"clipnorm": 0.05}, {"global_clipnorm": 0.1}, {"clipvalue": 0.01}]


def by_hand(name, **options):
    def script(side):
        optimizer = side.optimizer(name, **options)
        return train(side.model(optimizer), optimizer, batches(3))

    return script


@pytest.mark.parametrize("clipping", CLIPPINGS, ids=str)
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_optimizers_and_clipping(agree, name, clipping):
    agree(by_hand(name, **clipping))


@pytest.mark.parametrize("clipping", CLIPPINGS, ids=str)
@pytest.mark.parametrize("name", ["legacy.SGD", "legacy.Adagrad", "legacy.Ftrl"])
def test_legacy_optimizers_and_clipping(new_table, name, clipping):
    options = {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.1} if "Ftrl" in name else {}
    compare(KERAS_2, new_table, by_hand(name, decay=0.5, **options, **clipping))


def test_adam_where_each_batch_has_all_rows(agree):
    def script(side):
        optimizer = side.optimizer("Adam")
        data = [(np.arange(ROWS).reshape(8, 3), labels) for _, labels in batches(3, size=8)]
        return train(side.model(optimizer), optimizer, data)

    agree(script, tolerance=1e-4)


def test_another_optimizer_leaves_the_rows_to_the_tables_rule(agree):
    def script(side):
        model = side.model(paramd.SGD(0.5))
        dense, for_rows = side.optimizer("AdamW", 0.01, weight_decay=0.1), side.optimizer("SGD", 0.5)
        for number, batch in enumerate(batches(3)):
            dense.learning_rate, for_rows.learning_rate = 0.01 / (number + 1), 0.5 / (number + 1)
            pairs = list(zip(gradients_of(model, *batch), model.trainable_variables))
            if side.tables:
                dense.apply_gradients(pairs)
            else:
                for_rows.apply_gradients(pairs[:1])
                dense.apply_gradients(pairs[1:])
        return model.get_weights()

    agree(script)


def test_a_table_without_a_rate_takes_the_optimizers(agree):
    agree(lambda side: train(side.model(paramd.SGD(None)), side.optimizer("SGD", 0.3), batches(2)))


def test_an_assigned_rate_is_used_as_it_is_until_a_graph_has_it(side):
    model, optimizer = side.model(paramd.SGD(RATE)), side.optimizer("SGD")
    (table,) = side.tables
    table.learning_rate = 0.0
    step = tf.function(
        lambda ids, labels: optimizer.apply_gradients(zip(gradients_of(model, ids, labels), model.trainable_variables))
    )
    step(*batches(1)[0])
    assert table.stats().step == 1 and np.array_equal(table.export().values, first_rows())
    with pytest.raises(Unsupported, match="has been traced"):
        table.learning_rate = 0.5


@pytest.mark.filterwarnings("error:.*starts afresh")
def test_a_new_optimizer_warns_unless_the_tables_state_is_reset(agree):
    def script(side):
        model = side.model(side.optimizer("Adagrad"))
        train(model, side.optimizer("Adagrad"), batches(1))
        for table in side.tables:
            with pytest.raises(UserWarning, match="state=None"):
                train(model, side.optimizer("Adagrad"), batches(1))
            table.replace(table.contents()._replace(state=None, step=0))
        return train(model, side.optimizer("Adagrad"), batches(1))

    agree(script)


# ---- fit ----


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 3}, {"run_eagerly": True}], ids=str)
def test_fit(agree, options):
    agree(lambda side: side.fit(side.optimizer("Adagrad"), compile=options, epochs=2))


def test_only_training_makes_rows_and_takes_steps(side):
    table = side.new_table(DIM, optimizer=paramd.SGD(RATE))
    keras = side.keras
    layers = [keras.Input([3], dtype="int64"), Embedding(table, combiner="mean", keras=keras), side.head()]
    model = keras.Sequential(layers)
    model.compile(side.optimizer("SGD"), "mse")
    ids, labels = batches(1)[0]
    model.fit(ids, labels, batch_size=6, validation_data=(ids + 100, labels), verbose=0)
    model.predict(ids + 200, verbose=0)
    model(ids + 300)
    assert table.export().keys.tolist() == np.unique(ids).tolist() and table.stats().step == 2


def test_schedules(agree):
    def script(side):
        class WarmUp(side.keras.optimizers.schedules.LearningRateSchedule):
            def __call__(self, step):
                return RATE * tf.minimum(tf.cast(step + 1, tf.float32) / 3, 1.0)

        return side.fit(side.optimizer("SGD", WarmUp()), rule=paramd.SGD(RATE))

    agree(script)


def test_callbacks_that_set_the_rate_and_restore_the_best_weights(agree):
    def script(side):
        callbacks = side.keras.callbacks
        # The loss falls, so these take each epoch for a worse one. The first changes the rate before any step.
        chosen = [
            callbacks.LearningRateScheduler(lambda _, rate: float(rate) * 0.9),
            callbacks.ReduceLROnPlateau("loss", mode="max", factor=0.5, patience=1),
            callbacks.EarlyStopping("loss", mode="max", patience=3, restore_best_weights=True),
        ]
        optimizer = side.optimizer("Adagrad")
        model = side.model(optimizer)
        model.compile(optimizer, "mse")
        assert len(model.fit(dataset(2), epochs=9, callbacks=chosen, verbose=0).epoch) == 4
        model.fit(dataset(2), verbose=0)
        return model.get_weights()

    agree(script)


def test_freezing_and_fine_tuning(agree):
    def script(side):
        model = side.model(paramd.SGD(RATE))
        for is_trainable, rate in [(False, RATE), (True, RATE), (False, RATE), (True, RATE / 10)]:
            model.layers[0].trainable = is_trainable
            train(model, side.optimizer("SGD", rate), batches(2))
        return model.get_weights()

    assert agree(script).tables[0].stats().step == 4


def test_fine_tuning_a_layer_that_was_frozen_from_the_start(agree):
    def script(side):
        model = side.model(paramd.SGD(RATE))
        for is_trainable, rate in [(False, RATE), (True, RATE / 10)]:
            model.layers[0].trainable = is_trainable
            model.compile(side.optimizer("SGD", rate), "mse")
            train(model, model.optimizer, batches(1))
        return model.get_weights()

    agree(script)


def test_an_optimizer_that_is_assigned_the_tables_rate(agree):
    def script(side):
        optimizer = side.optimizer("SGD", RATE / 10)
        optimizer.learning_rate = RATE
        return train(side.model(paramd.SGD(RATE)), optimizer, batches(1))

    agree(script)


def test_loss_scaling_skips_the_steps_that_overflow(agree):
    def script(side):
        optimizer = side.optimizer("SGD", global_clipnorm=1.0)
        model = side.model(optimizer, dtype="mixed_float16")
        model.compile(side.keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=2.0**20), "mse")
        model.fit(dataset(10), verbose=0)
        assert model.layers[0](tf.constant([[1]])).dtype == tf.float16
        return model.get_weights()

    assert 0 < agree(script, tolerance=1e-3).tables[0].stats().step < 10


def test_jit_compile_is_left_out_or_refused(side):
    optimizer = side.optimizer("SGD")
    model = side.model(optimizer)
    if is_keras_3(side.keras):
        with pytest.warns(UserWarning, match="jit_compile"):
            model.compile(optimizer, "mse", jit_compile=True)
    with pytest.raises(Unsupported, match="XLA"):
        tf.function(model, jit_compile=True)(batches(1)[0][0])


# ---- Tapes ----


def test_persistent_and_nested_tapes(agree):
    def script(side):
        optimizer = side.optimizer("SGD")
        model = side.model(optimizer)
        variables = model.trainable_variables
        for ids, labels in batches(2):
            with tf.GradientTape(persistent=True) as outer:
                with tf.GradientTape() as inner:
                    loss = loss_of(model, ids, labels)
                penalty = tf.linalg.global_norm(inner.gradient(loss, variables))
            for target in (loss, penalty):
                optimizer.apply_gradients(zip(outer.gradient(target, variables), variables))
        return model.get_weights()

    agree(script)


def test_accumulating_and_clipping_by_hand(agree):
    def script(side):
        optimizer = side.optimizer("Adagrad")
        model = side.model(optimizer)
        for seed in range(2):
            sums = map(add_gradients, *(gradients_of(model, *batch) for batch in batches(3, seed=seed)))
            optimizer.apply_gradients(zip(tf.clip_by_global_norm(list(sums), 0.5)[0], model.trainable_variables))
        return model.get_weights()

    agree(script)


@pytest.mark.parametrize("clipping", [{}, {"clipnorm": 0.05}], ids=str)
def test_layers_on_one_table_are_like_a_layer_that_is_called_twice(agree, clipping):
    def script(side):
        optimizer = side.optimizer("Adagrad", **clipping)
        first, head = side.embedding(optimizer), side.head()
        second = Embedding(first.table, keras=side.keras) if side.tables else first
        ids = side.keras.Input([3], dtype="int64")
        product = side.keras.layers.Multiply()([first(ids[:, 0]), second(ids[:, 1]), first(ids[:, 2])])
        train(side.keras.Model(ids, head(product)), optimizer, batches(3))
        return [*second.get_weights(), *head.get_weights()]

    agree(script)


@pytest.mark.parametrize("place", ["function", "branch"])
def test_gradients_leave_a_graph(agree, place):
    def script(side):
        optimizer = side.optimizer("SGD")
        layer = side.embedding(optimizer)
        layer.build(None)

        @tf.function
        def loss_of_ids(ids):
            if place == "function":
                return tf.reduce_sum(tf.square(layer(ids)))
            return tf.cond(ids[0, 0] % 2 == 0, lambda: tf.reduce_sum(tf.square(layer(ids))), lambda: 0.0)

        for number, (ids, _) in enumerate(batches(2)):
            ids[0, 0] = number
            with tf.GradientTape() as tape:
                loss = loss_of_ids(ids)
            optimizer.apply_gradients(zip(tape.gradient(loss, layer.trainable_variables), layer.trainable_variables))
        return layer.get_weights()

    agree(script)


def test_steps_in_one_graph_see_each_other(agree):
    def script(side):
        optimizer = side.optimizer("SGD")
        model = side.model(optimizer)
        optimizer.build(model.trainable_variables)

        @tf.function
        def steps():
            for batch in batches(3):
                pairs = list(zip(gradients_of(model, *batch), model.trainable_variables))

                def apply(pairs=pairs):
                    optimizer.apply_gradients(pairs)

                tf.cond(tf.random.uniform([]) < 2, apply, lambda: None)
            return model.layers[0](tf.range(ROWS))

        return [steps(), *model.get_weights()]

    agree(script)


# ---- What is refused ----


def with_optimizer(name, **options):
    return lambda side, model: train(model, side.optimizer(name, **options), batches(1))


def penalty(side, model):
    with tf.GradientTape() as tape:
        loss = loss_of(model, *batches(1)[0]) + tf.add_n([tf.nn.l2_loss(item) for item in model.trainable_variables])
    side.optimizer("SGD").apply_gradients(
        zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    )


def dense_accumulator(side, model):
    tf.Variable(tf.zeros(model.trainable_variables[0].shape)).assign_add(gradients_of(model, *batches(1)[0])[0])


def update_by_hand(side, model):
    model.trainable_variables[0].assign_sub(gradients_of(model, *batches(1)[0])[0])


def lookup_in_a_loop(side, model):
    @tf.function
    def loss_of_ids(ids):
        return tf.reduce_sum(tf.map_fn(model.layers[0], ids, fn_output_signature=tf.float32))

    with tf.GradientTape() as tape:
        loss = loss_of_ids(batches(1)[0][0])
    tape.gradient(loss, model.trainable_variables)


def v1_optimizer(side, model):
    train(model, tf.compat.v1.train.GradientDescentOptimizer(RATE), batches(1))


def in_fit(side, model):
    model.compile(side.optimizer("SGD", momentum=0.9), "mse")
    model.fit(dataset(1), verbose=0)


REFUSED = {
    "momentum=0.9": in_fit,
    "weight_decay": with_optimizer("SGD", weight_decay=0.1),
    "use_ema": with_optimizer("Adam", use_ema=True),
    "penalty|dense": penalty,
    "add_gradients": dense_accumulator,
    "while_loop": lookup_in_a_loop,
    "by hand": update_by_hand,
    "compat.v1": v1_optimizer,
    "own shape": lambda _, model: model.weights[0].assign(tf.zeros(model.weights[0].shape)),
    "regularizer": lambda side, _: Embedding(side.tables[0], embeddings_regularizer="l2", keras=side.keras),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refused_before_anything_has_changed(side, cause):
    model = side.model(paramd.SGD(RATE))
    before = model.get_weights()
    with pytest.raises(Unsupported, match=cause):
        REFUSED[cause](side, model)
    assert all(map(np.array_equal, model.get_weights(), before))


def test_an_adagrad_that_starts_elsewhere_is_refused(side):
    with pytest.raises(Unsupported, match="rule_like"):
        train(side.model(paramd.Adagrad(RATE)), side.optimizer("Adagrad"), batches(1))
    for rule in (paramd.Adagrad(RATE, initial_accumulator=0.1, epsilon=1e-7), rule_like(side.optimizer("Adagrad"))):
        train(side.model(rule), side.optimizer("Adagrad"), batches(1))
    with pytest.raises(Unsupported, match="RMSprop"):
        rule_like(side.optimizer("RMSprop"))


@pytest.mark.parametrize(
    ("rule", "name", "options"),
    [
        (paramd.Adam(RATE), "Adam", {"global_clipnorm": 1e9}),
        (paramd.Adagrad(RATE), "Adagrad", {"initial_accumulator_value": 0.0}),
        (paramd.Adagrad(RATE, epsilon=0.1**0.5), "Adagrad", {}),
    ],
)
def test_another_epsilon_is_refused(side, rule, name, options):
    with pytest.raises(Unsupported, match="rule_like"):
        train(side.model(rule), side.optimizer(name, **options), batches(1))


def test_an_ftrl_that_clears_the_other_rows_is_refused(side):
    optimizer = side.optimizer("Ftrl")
    with pytest.raises(Unsupported, match="outside the batch"):
        rule_like(optimizer)
    with pytest.raises(Unsupported, match="outside the batch"):
        train(side.model(paramd.FTRL(RATE)), optimizer, batches(1))


def test_weight_decay_that_leaves_the_rows_out(agree):
    def script(side):
        optimizer = side.optimizer("SGD", weight_decay=0.5)
        optimizer.exclude_from_weight_decay(var_names=["embeddings"])
        return train(side.model(optimizer), optimizer, batches(2))

    agree(script)


def test_a_gradient_that_is_not_finite_changes_nothing(side):
    optimizer = side.optimizer("Adagrad")
    model = side.model(optimizer)
    model.compile(optimizer, "mse")
    before, (ids, labels) = model.get_weights(), batches(1)[0]
    labels[0] = np.nan
    with pytest.raises(tf.errors.InvalidArgumentError, match="finite"):
        model.train_on_batch(ids, labels)
    assert all(map(np.array_equal, model.get_weights(), before)) and side.tables[0].stats().step == 0


def test_one_tables_gradient_that_is_not_finite_changes_no_other_table(side):
    optimizer, ids = side.optimizer("Adagrad"), tf.constant([1, 1])
    sound, unsound = side.embedding(optimizer), side.embedding(paramd.SGD(RATE))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(sound(ids) + np.nan * unsound(ids))
    variables = [sound.embeddings, unsound.embeddings]
    with pytest.raises(tf.errors.InvalidArgumentError, match="finite"):
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
    assert [table.stats().step for table in side.tables] == [0, 0]
