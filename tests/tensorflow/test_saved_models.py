"""SavedModels that look rows up on the daemons or on followers, or that have them inside."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import paramd
import paramd.tensorflow as ptf
from harness.tasks import ROOT, environment, free_addresses
from paramd.tensorflow import _plain_hash
from paramd.tensorflow._plain_table import PlainTable

SIGNATURE = [tf.TensorSpec([None], tf.int64, "ids"), tf.TensorSpec([None, 2], tf.string, "words")]
INPUTS = [[1, 2**40, -5], [["a", "b"], ["a", "an unknown word"], ["", "b"]]]


class Scorer(tf.Module):
    def __init__(self, items, words):
        self.states = [ptf.TableState(items), ptf.TableState(words)]
        self.scale = tf.Variable(3.0)
        self.aliases = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["b"], ["c"]), "")

    @tf.function
    def __call__(self, ids, words):
        keys = [ids, ptf.string_keys(words + self.aliases.lookup(words))]
        items, words = ptf.lookup([state.table for state in self.states], keys, True)
        return {"scores": self.scale * items + tf.reduce_sum(words, 1)}


def scores(function):
    return function(*(tf.constant(value, spec.dtype) for value, spec in zip(INPUTS, SIGNATURE)))["scores"].numpy()


def served_scores(directory):
    loaded = tf.saved_model.load(directory)
    return scores(loaded.serve)


@pytest.fixture
def model(new_table):
    items, words = new_table(3), new_table(3, initializer=paramd.Uniform())
    items.assign([1, 2], np.ones((2, 3)))
    words.assign(paramd.string_keys(["a", "bc"]), np.arange(6).reshape(2, 3))
    return Scorer(items, words)


def ops_of(directory):
    (graph,) = saved_model_pb2.SavedModel.FromString((directory / "saved_model.pb").read_bytes()).meta_graphs
    return {op.name for op in graph.meta_info_def.stripped_op_list.op}


def test_stock_ops_give_the_keys_of_strings():
    random = np.random.default_rng(0)
    lengths = [*range(300), 1023, 1024, 1025, 1088, 1089, 2048, 2049, 5000]
    words = np.array([random.bytes(length) for length in random.permutation(lengths)], object).reshape(-1, 2)
    for chosen in (words, words[:0], words[0, 0], [b""]):
        np.testing.assert_array_equal(_plain_hash.string_keys(chosen), paramd.string_keys(chosen), strict=True)


@pytest.mark.parametrize("is_empty", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"initializer": paramd.Uniform(1, 2), "seed": -3},
        {"admit_after": 2},
        {"dtype": "bfloat16"},
        {"dtype": "int8"},
    ],
)
def test_a_plain_table_reads_as_the_table(options, is_empty, new_table):
    table, random = new_table(5, **options), np.random.default_rng(0)
    keys = np.concatenate([random.integers(-(2**63), 2**63, 97), [-(2**63), 0, 2**63 - 1]]).reshape(2, 50)
    if not is_empty:
        table.assign(keys[0], random.normal(size=(50, 5)))
    actual, expected = PlainTable(table).lookup(keys), table.pull(keys, training=False)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)
    if not is_empty:
        np.testing.assert_array_equal(actual[0], expected[0])


def test_an_export_runs_without_paramd(model, tmp_path):
    ptf.export(model, tmp_path, SIGNATURE)
    assert model.states[0].table.stats().rows == 2
    expected = scores(model)
    assert model.states[0].table.stats().rows == 4, "the model's own function has kept the export's trace"
    assert not any("Paramd" in op for op in ops_of(tmp_path))
    np.testing.assert_allclose(served_scores(tmp_path), expected, rtol=1e-6, atol=1e-8)

    # TensorFlow Serving loads a SavedModel as this session does.
    program = f"""
import json, sys, tensorflow as tf
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    signature = tf.compat.v1.saved_model.load(session, ["serve"], ".").signature_def["serving_default"]
    feeds = {{signature.inputs[name].name: value for name, value in zip(["ids", "words"], {INPUTS})}}
    print(json.dumps(session.run(signature.outputs["scores"].name, feeds).tolist()))
assert "paramd" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    np.testing.assert_allclose(json.loads(done.stdout), expected, rtol=1e-6, atol=1e-8)


def test_what_would_still_use_the_daemons_is_refused(model, tmp_path):
    traced = model.__call__.get_concrete_function(*SIGNATURE)
    for followers in (None, free_addresses(1)):
        with pytest.raises(paramd.InvalidArgument, match="traced already"):
            ptf.export(traced, tmp_path, SIGNATURE, followers=followers)
    assert not tf.config.functions_run_eagerly()


def test_rows_on_followers(model, daemons, start_daemon, tmp_path, monkeypatch):
    tables = [state.table for state in model.states]
    addresses = free_addresses(2)
    ptf.export(model, tmp_path / "served", SIGNATURE, followers=addresses)
    ptf.export(model, tmp_path / "elsewhere", SIGNATURE, followers=addresses[0])
    tf.saved_model.save(model, tmp_path / "whole", model.__call__.get_concrete_function(*SIGNATURE))
    assert not any("paramd" in name for name, _ in tf.train.list_variables(f"{tmp_path}/served/variables/variables"))
    expected = scores(model)

    with start_daemon("--follow", ",".join(daemons), address=addresses[1]):
        for table in tables:
            paramd.EmbeddingTable.open(addresses[1], table.name, read_only=True)  # waits until it has caught up
        np.testing.assert_array_equal(served_scores(tmp_path / "served"), expected)

        monkeypatch.setenv("PARAMD_FOLLOWERS", f"{addresses[0]}, {addresses[1]}")
        np.testing.assert_array_equal(served_scores(tmp_path / "elsewhere"), expected)
        whole = tf.saved_model.load(tmp_path / "whole")
        np.testing.assert_array_equal(scores(whole), expected)
        whole(tf.constant([99], tf.int64), tf.constant([["a", "b"]]))
        assert tables[0].stats().rows == 4


def test_the_examples_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tensorflow-serving.md").read_text(), re.DOTALL)
    Path("examples.py").write_text("".join(blocks))  # AutoGraph reads a function's source.
    names = runpy.run_path("examples.py")
    with names["daemon"], names["follower"]:
        expected = names["model"](names["words"])
        np.testing.assert_allclose(names["scores"], expected, atol=1e-7)
        np.testing.assert_array_equal(names["live_scores"], expected)
        assert names["squares"].numpy().tolist() == [1, 4, 9]


def test_loading_a_saved_model_leaves_the_tables_alone_but_its_files_have_the_rows(model, tmp_path):
    table = model.states[0].table
    tf.saved_model.save(model, tmp_path, model.__call__.get_concrete_function(*SIGNATURE))
    assert not any("PyFunc" in op for op in ops_of(tmp_path))
    table.assign([1], np.full((1, 3), 7))
    np.testing.assert_array_equal(scores(tf.saved_model.load(tmp_path)), scores(model))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
    assert (table.pull([1]) == 7).all()

    tf.train.Checkpoint(model).restore(str(tmp_path)).expect_partial()
    assert (table.pull([1]) == 1).all() and table.stats().rows == 2
