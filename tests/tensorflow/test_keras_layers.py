"""The kinds of ids that the layers take, and how their weights are read, saved and copied."""

import copy
import pickle
import re

import numpy as np
import pytest
import tensorflow as tf
from keras_sides import (
    DIM,
    KERAS_2,
    KERASES,
    RATE,
    ROWS,
    Side,
    assert_same,
    batches,
    dataset,
    first_rows,
    train,
)

import paramd
from harness.tasks import ROOT
from paramd.tensorflow import Embedding, EmbeddingCollection, Unsupported

BAGS = [[3, 0, 3], [], [7]]
BAG_WEIGHTS = [[0.5, 2.0, 1.0], [], [3.0]]


def values_of(result):
    return result.flat_values if isinstance(result, tf.RaggedTensor) else result


# ---- Ids ----


@pytest.mark.parametrize("kind", ["scalar", "int32", "float", "ragged", "sparse", "empty"])
def test_ids_as_keras_takes_them(agree, kind):
    ids = {
        "scalar": tf.constant(3),
        "int32": tf.constant([[[1, 2], [2, 5]]]),
        "float": tf.constant([[1.0, 23.0]]),
        "ragged": tf.ragged.constant(BAGS),
        "sparse": tf.ragged.constant(BAGS, tf.int64).to_sparse(),
        "empty": tf.zeros([0, 3], tf.int64),
    }[kind]

    def script(side):
        optimizer = side.optimizer("Adagrad", clipnorm=1.0)
        layer = side.embedding(optimizer)
        with tf.GradientTape() as tape:
            result = layer(ids)
            loss = tf.reduce_sum(tf.square(values_of(result)))
        assert isinstance(result, tf.RaggedTensor) == (kind == "ragged")
        optimizer.apply_gradients(zip(tape.gradient(loss, layer.trainable_variables), layer.trainable_variables))
        return [values_of(result), *layer.get_weights()]

    agree(script)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("kind", ["padded", "ragged", "sparse"])
@pytest.mark.parametrize("has_weights", [False, True])
def test_combiners_are_those_of_tensorflow(side, kind, combiner, has_weights):
    ragged = tf.ragged.constant(BAGS, tf.int64) + 1
    factors = tf.Variable(tf.ragged.constant(BAG_WEIGHTS).flat_values)
    layer = side.embedding(paramd.SGD(RATE), combiner=combiner, mask_zero=kind == "padded")
    local = tf.Variable(first_rows())
    convert = {"padded": lambda x: x.to_tensor(), "ragged": lambda x: x, "sparse": lambda x: x.to_sparse()}[kind]
    with tf.GradientTape(persistent=True) as tape:
        weights = ragged.with_flat_values(factors * 1)
        got = layer(convert(ragged), weights=convert(weights) if has_weights else None)
        sparse_weights = ragged.to_sparse().with_values(factors * 1) if has_weights else None
        expected = tf.nn.embedding_lookup_sparse(local, ragged.to_sparse(), sparse_weights, combiner)
        losses = [tf.reduce_sum(tf.square(result)) for result in (got, expected)]
    slices = tape.gradient(losses[0], layer.embeddings)
    got_gradient = tf.math.unsorted_segment_sum(slices.values, slices.indices, ROWS)
    assert_same([got, got_gradient], [expected, tf.convert_to_tensor(tape.gradient(losses[1], local))])
    if has_weights:
        assert_same(*([tape.gradient(loss, factors)] for loss in losses))


def test_strings_and_large_ids(side):
    table = side.new_table(DIM)
    layer = Embedding(table, keras=side.keras)
    words = [["ada", "bö"], ["", "ada"]]
    assert np.array_equal(layer(np.array(words)), table.pull(paramd.string_keys(words), training=False))
    large = np.array([2**63 + 5, 10**18], np.uint64)
    assert np.array_equal(layer(tf.constant(large)), table.pull(large, training=False))
    with pytest.raises(tf.errors.InvalidArgumentError, match='dtype="int64"'):
        layer(tf.constant([2.0**24 + 1]))


def test_mask_zero_reaches_later_layers(agree):
    def script(side):
        optimizer = side.optimizer("SGD")
        data = [(ids * [1, 1, 0] | [1, 0, 0], labels) for ids, labels in batches(2)]  # The last id is padding.
        return train(side.model(optimizer, mask_zero=True), optimizer, data)

    agree(script)


def test_a_collection_in_a_functional_model(side):
    keras, rule = side.keras, paramd.SGD(RATE)
    users, items = side.new_table(2, optimizer=rule), side.new_table(DIM, optimizer=rule)
    collection = EmbeddingCollection(
        {"user name": users, "item": items, "seen": items, "words": users},
        combiner={"seen": "mean"},
        mask_zero={"words": True},
        keras=keras,
    )
    inputs = {
        "user name": keras.Input([], dtype="string", name="user"),
        "item": keras.Input([], dtype="int64", name="item"),
        "seen": keras.Input([None], dtype="int64", ragged=True, name="seen"),
        "words": keras.Input([2], dtype="string", name="words"),
    }
    rows = collection(inputs)
    rows["words"] = keras.layers.GlobalAveragePooling1D()(rows["words"])
    model = keras.Model(inputs, keras.layers.Concatenate()([rows[name] for name in inputs]))
    batch = {
        "user name": tf.constant(["ada", "bo"]),
        "item": tf.constant([10**15, 7], tf.int64),
        "seen": tf.ragged.constant([[7, 9], []], tf.int64),
        "words": tf.constant([["a", ""], ["a", "b"]]),
    }
    user, (a, b) = (users.pull(paramd.string_keys(words), training=False) for words in (["ada", "bo"], ["a", "b"]))
    item, seen = items.pull([10**15, 7], training=False), items.pull([7, 9], training=False).mean(0)
    assert_same([model(batch)], [np.hstack([user, item, [seen, np.zeros(DIM)], [a, (a + b) / 2]])])

    model.compile(side.optimizer("SGD"), "mse")
    model.fit(tf.data.Dataset.from_tensors((batch, tf.ones([2, 12]))), verbose=0)
    assert len(model.trainable_weights) == 2
    assert (users.stats().step, items.stats().step, items.stats().rows) == (1, 1, 3)
    assert list(collection({"item": batch["item"]})) == ["item"]
    with pytest.raises(ValueError, match="items"):
        collection({"items": batch["item"]})


def test_a_collection_makes_one_call_in_each_direction(side):
    optimizer = side.optimizer("SGD")
    collection = EmbeddingCollection({str(n): side.table(optimizer, seed=n) for n in range(3)}, keras=side.keras)

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            rows = collection(dict.fromkeys("012", ids))
            loss = tf.reduce_sum(rows["0"] * rows["1"])
        variables = collection.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    step(tf.constant([1, 2]))
    types = [op.type for op in step.get_concrete_function(tf.constant([1, 2])).graph.get_operations()]
    assert [kind for kind in types if kind.startswith("Paramd")] == ["ParamdLookup", "ParamdPush"]
    assert [table.stats().step for table in side.tables] == [1, 1, 0]


def test_sightings_count_under_a_tape_without_a_training_argument(side):
    layer = Embedding(side.new_table(DIM, admit_after=2), keras=side.keras)
    model = side.keras.Sequential([side.keras.Input([], dtype="int64"), layer])
    for _ in range(2):
        model(tf.constant([1]))
        with tf.GradientTape():
            model(tf.constant([2]))
            model(tf.constant([3]), training=False)
    assert layer.table.export().keys.tolist() == [2]


def test_a_subclass_trains_new_rows_even_outside_training_mode(side):
    class Doubled(Embedding):
        def call(self, inputs):
            return 2 * super().call(inputs, training=False)

    layer = Doubled(side.new_table(DIM, optimizer=paramd.SGD(RATE)), keras=side.keras)
    with tf.GradientTape() as tape:
        before = layer(tf.constant([5]))
    side.optimizer("SGD").apply_gradients([(tape.gradient(before, layer.embeddings), layer.embeddings)])
    assert_same([layer(tf.constant([5]))], [before - 4 * RATE])


def test_a_read_only_table_is_frozen(side):
    table = side.table(paramd.SGD(RATE))
    layer = Embedding(paramd.EmbeddingTable.open(table.clients, table.name, read_only=True), keras=side.keras)
    assert np.array_equal(layer(tf.range(ROWS), training=True), first_rows()) and not layer.trainable_weights


def test_a_layer_in_a_model_of_the_other_keras_is_refused(new_table):
    for own in KERASES.values():
        layer = Embedding(new_table(DIM), keras=own)
        assert isinstance(layer, own.layers.Layer) and isinstance(layer, Embedding)
        for other in set(KERASES.values()) - {own}:
            with pytest.raises(Unsupported, match=f"keras={other.__name__}"):
                layer(other.Input([3], dtype="int64"))

            class Model(other.Model):
                def call(self, ids, layer=layer):
                    return layer(ids)

            with pytest.raises(Unsupported, match=f"keras={other.__name__}"):
                Model()(tf.constant([1]))
    assert isinstance(Embedding(new_table(DIM)), KERAS_2.layers.Layer)


# ---- Weights ----


def test_weights_come_from_a_local_model_and_go_back(side):
    local, remote = Side(side.keras, None).model(None), side.model(paramd.SGD(RATE))
    trained = train(local, side.optimizer("SGD"), batches(2))
    remote.set_weights(trained)
    assert_same(remote.get_weights(), trained, 0)
    assert_same([tf.convert_to_tensor(remote.layers[0].embeddings)], trained[:1], 0)
    assert_same([Embedding(side.new_table(DIM), weights=trained[:1], keras=side.keras)(tf.range(ROWS))], trained[:1], 0)
    with pytest.raises(paramd.InvalidArgument, match="4 columns"):
        remote.set_weights([np.zeros((ROWS, DIM + 1)), *trained[1:]])


def test_weights_with_keys_that_are_far_apart(side):
    optimizer = side.optimizer("Adagrad")
    model, data = side.model(optimizer), [(ids * 10**17 - 5, labels) for ids, labels in batches(4, size=3)]
    best = [np.array(array.tolist()) for array in train(model, optimizer, data[:1])]
    expected = [model(ids) for ids, _ in data]
    train(model, optimizer, data[1:])
    model.set_weights(best)
    assert_same([model(ids) for ids, _ in data], expected, 0)


def test_setting_weights_makes_no_rows_for_the_gaps_between_keys(side):
    first, second = (Embedding(side.new_table(DIM, seed=1), keras=side.keras) for _ in range(2))
    for layer in (first, second):
        layer.build(None)
    first.table.push([3], np.ones((1, DIM), np.float32))
    first.table.pull([1000])
    for layer in (first, second):
        layer.set_weights(first.get_weights())
        assert layer.table.export().keys.tolist() == [3, 1000]
    assert_same(second.get_weights(), first.get_weights(), 0)


@pytest.mark.parametrize("way", ["checkpoint", "weights.h5"])
def test_training_goes_on_from_saved_weights(agree, tmp_path, way):
    def script(side):
        optimizer = side.optimizer("Adagrad")
        model = side.model(optimizer)
        model.compile(optimizer, "mse")
        path, checkpoint = str(tmp_path / f"{len(side.tables)}.{way}"), tf.train.Checkpoint(model=model, step=optimizer)
        train(model, optimizer, batches(2))
        (checkpoint.write if way == "checkpoint" else model.save_weights)(path)
        train(model, optimizer, batches(2, seed=3))
        (checkpoint.read if way == "checkpoint" else model.load_weights)(path)
        return train(model, optimizer, batches(2, seed=4))

    agree(script)


def test_a_local_models_weights_file_loads(side, tmp_path):
    local, remote = Side(side.keras, None).model(None), side.model(paramd.SGD(RATE))
    trained = train(local, side.optimizer("SGD"), batches(2))
    local.save_weights(tmp_path / "local.weights.h5")
    remote.load_weights(tmp_path / "local.weights.h5")
    assert_same(remote.get_weights(), trained, 0)


def test_a_local_models_checkpoint_loads_but_not_the_other_way_round(side, tmp_path):
    local, remote = Side(side.keras, None).model(None), side.model(paramd.SGD(RATE))
    trained = train(local, side.optimizer("SGD"), batches(1))
    of_local, of_remote = tf.train.Checkpoint(model=local), tf.train.Checkpoint(model=remote)
    of_remote.read(of_local.write(tmp_path / "local")).expect_partial()
    assert_same(remote.get_weights(), trained, 0)
    with pytest.raises(paramd.Unimplemented, match="get_weights"):
        of_local.read(of_remote.write(tmp_path / "remote"))


def test_the_older_formats_of_keras_2(new_table, tmp_path):
    side = Side(KERAS_2, new_table)
    optimizer = side.optimizer("SGD")
    local, model = Side(KERAS_2, None).model(None), side.model(optimizer)
    local.save_weights(tmp_path / "local")
    trained = train(model, optimizer, batches(1))
    model.save(tmp_path / "saved_model")
    model.save_weights(tmp_path / "old.h5")
    for name, expected in [("saved_model", trained), ("old.h5", trained), ("local", local.get_weights())]:
        train(model, optimizer, batches(1))
        model.load_weights(tmp_path / name)
        assert_same(model.get_weights(), expected, 0)
    assert_same(KERAS_2.models.load_model(tmp_path / "saved_model").get_weights(), trained, 0)


def test_the_examples_in_the_manual(monkeypatch):
    monkeypatch.setattr(tf, "keras", KERAS_2)  # This process has imported it, which makes it the layers' default.
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/keras-embeddings.md").read_text(), re.DOTALL)
    names = {}
    exec("".join(blocks), names)
    assert names["table"].stats().step == 1


@pytest.mark.filterwarnings("error:.*starts afresh")
def test_a_loaded_model_trains_apart_from_the_first(agree, tmp_path):
    def script(side):
        optimizer, path = side.optimizer("Adagrad"), str(tmp_path / f"{len(side.tables)}.keras")
        model = side.model(optimizer, mask_zero=True)
        model.compile(optimizer, "mse")
        optimizer.learning_rate = RATE / 4
        train(model, optimizer, batches(2))
        model.save(path)
        train(model, optimizer, batches(2, seed=3))
        loaded = side.keras.models.load_model(path)
        return [*train(loaded, loaded.optimizer, batches(2, seed=4)), *model.get_weights()]

    agree(script)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_rate_that_was_changed_before_the_first_step_is_loaded(agree, tmp_path):
    def script(side):
        optimizer, path = side.optimizer("SGD"), str(tmp_path / f"{len(side.tables)}.keras")
        model = side.model(optimizer)
        model.compile(optimizer, "mse")
        optimizer.learning_rate = RATE / 4
        model.save(path)
        loaded = side.keras.models.load_model(path)
        return train(loaded, loaded.optimizer, batches(2))

    agree(script)


def test_copies_have_rows_of_their_own(side):
    optimizer = side.optimizer("SGD")
    model = side.model(optimizer)
    clone, layer_copy = side.keras.models.clone_model(model), copy.deepcopy(model.layers[0])
    assert clone.layers[0].table.stats().rows == 0
    clone.set_weights(model.get_weights())
    unpickled = pickle.loads(pickle.dumps(model))
    train(model, optimizer, batches(1))
    assert_same([item.get_weights()[0] for item in (clone, layer_copy, unpickled)], [first_rows()] * 3, 0)


def test_a_saved_model_with_weighted_sparse_ids_and_a_mask(side, tmp_path):
    keras, layers = side.keras, side.keras.layers
    inputs = [keras.Input([None], dtype=dtype, sparse=True) for dtype in ("int64", "float32")]
    inputs.append(keras.Input([2], dtype="string"))
    bags = side.embedding(paramd.SGD(RATE), combiner="sum")(inputs[0], weights=inputs[1])
    words = layers.GlobalAveragePooling1D()(side.embedding(paramd.SGD(RATE), mask_zero=True)(inputs[2]))
    keras.Model(inputs, layers.Add()([bags, words])).save(tmp_path / "model.keras")
    ids = tf.ragged.constant([[1, 2]], tf.int64).to_sparse()
    got = keras.models.load_model(tmp_path / "model.keras")(
        [ids, ids.with_values([2.0, 3.0]), tf.constant([["a", ""]])]
    )
    assert_same([got], [[2, 3] @ first_rows()[1:3] + side.tables[1].pull(paramd.string_keys(["a"]))])


def test_layers_that_share_a_table_do_so_in_each_copy(side):
    table, keras = side.table(paramd.SGD(RATE)), side.keras
    ids = keras.Input([3], dtype="int64")
    model = keras.Model(ids, [Embedding(table, name=name, keras=keras)(ids) for name in "ab"])
    copies = [keras.models.clone_model(model) for _ in range(2)]
    table_ids = [{item.get_layer(name).table.id for name in "ab"} for item in [model, *copies]]
    assert [len(own) for own in table_ids] == [1, 1, 1] and len(set.union(*table_ids)) == 3


@pytest.mark.parametrize("way", ["file", "set_weights"])
def test_models_that_share_a_table_are_copied_apart(side, tmp_path, way):
    table, keras = side.table(paramd.SGD(RATE)), side.keras
    towers = [keras.Sequential([keras.Input([3], dtype="int64"), Embedding(table, keras=keras)]) for _ in range(2)]
    copies = []
    for seed, tower in enumerate(towers):
        tower.set_weights([first_rows(seed)])
        if way == "file":
            tower.save(tmp_path / "tower.keras")
            copies.append(keras.models.load_model(tmp_path / "tower.keras"))
        else:
            copies.append(keras.models.clone_model(tower))
            copies[-1].set_weights(tower.get_weights())
    assert_same([item.get_weights()[0] for item in copies], [first_rows(0), first_rows(1)], 0)


def test_a_collections_config(side):
    first, second = side.table(paramd.SGD(RATE)), side.table(paramd.Adagrad(0.5), seed=1)
    layer = EmbeddingCollection({"a": first, "b": second, "c": first}, combiner={"c": "sum"}, keras=side.keras)
    twin, ids = copy.deepcopy(layer), dict.fromkeys("abc", tf.constant([[1, 2]]))
    assert twin.tables["a"] is twin.tables["c"] and twin.tables["b"].learning_rate == 0.5
    assert_same(list(twin(ids).values()), list(layer(ids).values()), 0)


def test_backup_and_restore(agree, tmp_path):
    def script(side):
        class Crash(side.keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                if self.model.optimizer.iterations.numpy() == 3:
                    raise MemoryError

        def fit(*callbacks):
            optimizer = side.optimizer("Adagrad")
            model = side.model(optimizer)
            model.compile(optimizer, "mse")
            backup = side.keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
            model.fit(dataset(2), epochs=2, callbacks=[backup, *callbacks], verbose=0)
            return model.get_weights()

        with pytest.raises(MemoryError):
            fit(Crash())
        return fit()

    agree(script)
