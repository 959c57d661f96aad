"""Tables in tf.train.Checkpoint."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import paramd
import paramd.tensorflow as ptf
from paramd import _contents
from paramd.tensorflow import TableState, _stored_rows, _workers
from paramd.tensorflow._workers import Workers

FIXTURE = Path(__file__).with_name("fixtures") / "checkpoint_1" / "rows"
OPTIONS = {"optimizer": paramd.Adam(0.1), "admit_after": 2, "max_age": 50}


def train(table, seed, steps=4, most=300):
    random = np.random.default_rng(seed)
    for _ in range(steps):
        keys = random.integers(-most, most, most)
        table.push(keys, table.pull(keys) + random.normal(size=(most, table.dim)).astype(np.float32))
    return table


def assert_same(actual, expected):
    np.testing.assert_equal(actual._asdict(), expected._asdict())


def checkpoint_of(**tables):
    return tf.train.Checkpoint(**{name: TableState(table) for name, table in tables.items()})


@pytest.fixture
def small_files(monkeypatch):
    """A table of a few hundred rows then takes many pages and files."""
    monkeypatch.setattr(_contents, "_PAGE_BYTES", 2000)
    monkeypatch.setattr(_stored_rows, "_FILE_BYTES", 5000)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_restore_rolls_all_back_onto_any_number_of_daemons(dtype, new_table, tmp_path, small_files):
    table = train(new_table(4, dtype=dtype, **OPTIONS), 0)
    saved, checkpoint = table.contents(), checkpoint_of(items=table)
    assert saved.candidate_keys.size and saved.ages.any() and saved.step == 4
    checkpoint.weight = tf.Variable(1.0)
    path = checkpoint.save(tmp_path / "model")
    assert len(list(tmp_path.glob("model-1.data-*"))) > 3

    later = train(table, 1, most=600).contents()
    checkpoint.weight.assign(2.0)
    checkpoint.restore(path).assert_consumed()
    assert checkpoint.weight.numpy() == 1
    assert_same(table.contents(), saved)

    other = train(new_table(4, shards=1, dtype=dtype, initializer=paramd.Uniform(), **OPTIONS), 2)
    checkpoint_of(items=other).restore(path).expect_partial()
    assert_same(other.contents(), saved)
    if dtype == "float32":  # Narrow rows round at random.
        assert_same(train(other, 1, most=600).contents(), later)


def test_an_empty_table_a_shared_one_and_a_delayed_restore(new_table, tmp_path):
    empty, shared = new_table(2), train(new_table(64), 0)
    saved = shared.contents()
    path = checkpoint_of(empty=empty, first=shared, second=shared).write(tmp_path / "model")
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.5 * saved.values.nbytes

    checkpoint = tf.train.Checkpoint()
    status = checkpoint.read(path)
    for name, table in {"empty": empty, "second": shared, "first": shared}.items():
        setattr(checkpoint, name, TableState(train(table, 1)))
    status.assert_consumed()
    assert_same(shared.contents(), saved)
    assert (empty.stats().rows, empty.stats().step) == (0, 0)


def test_a_manager_leaves_nothing_of_old_checkpoints(new_table, daemons, tmp_path, small_files):
    table = new_table(4)
    tables_before = len(paramd.list_tables(daemons))
    manager = tf.train.CheckpointManager(checkpoint_of(items=table), tmp_path, max_to_keep=1)
    for seed in range(3):
        saved = train(table, seed).contents()
        manager.save()
    assert {file.name.partition(".")[0] for file in tmp_path.iterdir()} == {"checkpoint", "ckpt-3"}
    train(table, 9)
    manager.restore_or_initialize()
    assert_same(table.contents(), saved)
    assert len(paramd.list_tables(daemons)) == tables_before


def test_overwriting_a_growing_checkpoint_does_not_pile_files_up(new_table, tmp_path, small_files):
    table = new_table(4)
    checkpoint = checkpoint_of(items=table)
    for size in (100, 200, 400, 800):
        saved = train(table, 0, most=size).contents()
        checkpoint.write(tmp_path / "model")
        for file in tmp_path.iterdir():  # as if the next one came a minute later
            os.utime(file, (time.time(), file.stat().st_mtime - 60))
    assert len({file.name.rpartition("-")[2] for file in tmp_path.glob("model.data-*")}) == 2
    train(table, 1)
    checkpoint.read(tmp_path / "model")
    assert_same(table.contents(), saved)


def test_writing_in_a_function_and_in_the_background(new_table, daemons, tmp_path):
    table = new_table(4)
    tables_before = len(paramd.list_tables(daemons))
    checkpoint, background = checkpoint_of(items=table), checkpoint_of(items=table)
    write = tf.function(lambda: checkpoint.write(str(tmp_path / "function")))
    for seed in range(2):
        saved = train(table, seed).contents()
        write()
        background.write(str(tmp_path / "background"), tf.train.CheckpointOptions(enable_async=True))
        train(table, 9)
        background.sync()
        for name in ("function", "background"):
            train(table, 9)
            checkpoint.read(tmp_path / name)
            assert_same(table.contents(), saved)
    assert len(paramd.list_tables(daemons)) == tables_before


def test_what_does_not_fit_changes_no_table(new_table, tmp_path):
    path = checkpoint_of(a=train(new_table(4), 0), b=train(new_table(4), 1)).write(tmp_path / "model")
    good = train(new_table(4), 2)
    before = good.contents()
    for bad, message in [(new_table(5), "dim 4"), (new_table(4, **OPTIONS), "optimizer sgd"), (good, "several tables")]:
        with pytest.raises(paramd.InvalidArgument, match=message):
            checkpoint_of(a=good, b=bad).read(path)
        assert_same(good.contents(), before)


def test_a_damaged_file_changes_nothing(new_table, tmp_path, small_files):
    table = train(new_table(4), 0)
    checkpoint = checkpoint_of(items=table)
    path = checkpoint.write(tmp_path / "model")
    file = sorted(tmp_path.glob("model.data-*"))[1]
    file.write_bytes(bytes(reversed(file.read_bytes())))
    before = train(table, 1).contents()
    with pytest.raises(Exception, match="[Cc]hecksum"):
        checkpoint.read(path)
    assert_same(table.contents(), before)


def test_a_newer_format_is_refused(new_table, tmp_path, monkeypatch):
    checkpoint = checkpoint_of(items=new_table(4))
    with monkeypatch.context() as patch:
        patch.setattr(_stored_rows, "_VERSION", 2)
        path = checkpoint.write(tmp_path / "model")
    with pytest.raises(paramd.Unimplemented, match="version 2"):
        checkpoint.read(path)


def test_the_first_format(new_table):
    """The fixture is of a table like this one, with the seed 5 and a Normal(1, 0), after these calls:

    pull([1, 2, 3]); pull([1, 2]); push([1, 2], [[1, 1], [2, 2]]); push([1], [[0, 0]])
    """
    table = new_table(2, optimizer=paramd.Adagrad(0.5), admit_after=2, max_age=50)
    checkpoint_of(items=table).read(FIXTURE).assert_consumed()
    *arrays, step, settings = table.contents()
    expected = [[1, 2], [[0.5, 0.5], [0.5, 0.5]], [[1, 1], [4, 4]], [0, 1], [3], [2], [1]]
    assert [array.tolist() for array in arrays] == expected
    assert (step, settings.seed, settings.initializer) == (2, 5, paramd.Normal(1, 0))


def test_a_variable_of_a_local_embedding(new_table, tmp_path):
    rows = np.arange(12, dtype=np.float32).reshape(4, 3)
    path = tf.train.Checkpoint(embeddings=tf.Variable(rows)).write(tmp_path / "local")
    table = train(new_table(3, optimizer=paramd.Adagrad(0.1)), 0)
    checkpoint_of(embeddings=table).read(path).assert_consumed()
    np.testing.assert_equal(tuple(table.export()), (np.arange(4), rows, np.zeros((4, 3)), 0))
    with pytest.raises(paramd.InvalidArgument, match=r"shape \[4, 3\]"):
        checkpoint_of(embeddings=new_table(2)).read(path)


def test_a_read_only_table_is_left_alone(new_table, daemons, tmp_path):
    table = new_table(4)
    path = checkpoint_of(items=table).write(tmp_path / "model")
    reader = paramd.EmbeddingTable.open(daemons, train(table, 0).name, read_only=True)
    with pytest.warns(UserWarning, match="read-only"):
        checkpoint_of(items=reader).read(path)
    assert table.stats().step == 4


def test_an_evaluator_cannot_roll_training_back(new_table, tmp_path, monkeypatch):
    table = train(new_table(4), 0)
    saved, path = table.contents(), checkpoint_of(items=table).write(tmp_path / "model")
    later = train(table, 1).contents()
    monkeypatch.setenv("TF_CONFIG", json.dumps({"task": {"type": "evaluator", "index": 0}}))
    with pytest.raises(paramd.FailedPrecondition, match="evaluator"):
        checkpoint_of(items=table).read(path)
    assert_same(table.contents(), later)
    own = new_table(4)
    checkpoint_of(items=own).read(path)
    assert_same(own.contents(), saved)


def test_a_restore_gives_way_to_training(new_table, tmp_path, monkeypatch):
    table = new_table(4)
    path = checkpoint_of(items=table).write(tmp_path / "model")
    monkeypatch.setattr(_contents, "_import_contents", lambda *_: train(table, 0, steps=1))
    with pytest.raises(paramd.FailedPrecondition, match="being trained"):
        checkpoint_of(items=table).read(path)
    assert table.stats().step == 1


def test_a_session_is_refused(new_table, tmp_path):
    path = checkpoint_of(items=new_table(4)).write(tmp_path / "model")
    with tf.Graph().as_default(), pytest.raises(paramd.Unimplemented, match="eager"):
        checkpoint_of(items=new_table(4)).read(path)


def test_the_daemons_save_the_rows(new_table, tmp_path):
    tables = [train(new_table(4, **OPTIONS), 0), train(new_table(64, shards=1), 1)]
    saved, checkpoint = [table.contents() for table in tables], checkpoint_of(a=tables[0], b=tables[1])
    with ptf.saved_by_daemons(tmp_path / "rows"):
        path = checkpoint.write(tmp_path / "model")
    assert sum(file.stat().st_size for file in tmp_path.glob("model*")) < 2000
    header = json.loads(tf.train.load_variable(path, "a/.ATTRIBUTES/paramd_table"))
    assert header["save"].keys() == {"location", "id", "table"}

    others = [new_table(4, shards=1, **OPTIONS), new_table(64)]
    checkpoint_of(a=others[0], b=others[1]).read(path)
    for other, contents in zip(others, saved):
        assert_same(other.contents(), contents)

    paramd.save(tables[0].clients, tmp_path / "rows", tables=tables)
    with pytest.raises(paramd.Error, match="save"):
        checkpoint.read(path)


def test_the_chief_acts_while_all_workers_wait(new_table, monkeypatch):
    monkeypatch.setattr(_workers, "_HEARTBEAT_SECONDS", 0.01)
    table, events = new_table(3), []

    def act():
        events.append("begun")
        time.sleep(0.1)
        events.append("done")

    def work(rank):
        time.sleep(0.05 * rank)
        events.append("came")
        Workers(rank, 3).on_chief(table, act)
        events.append("left")
        with pytest.raises(paramd.Aborted if rank else ZeroDivisionError):
            Workers(rank, 3).on_chief(table, lambda: 1 / 0)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert events == ["came"] * 3 + ["begun", "done"] + ["left"] * 3
    assert (table.stats().rows, table.stats().step) == (0, 0)

    monkeypatch.setattr(_workers, "_MEETING_TIMEOUT", 0.1)
    with pytest.raises(paramd.Aborted, match="all workers must"):
        Workers(0, 3).on_chief(table, act)
