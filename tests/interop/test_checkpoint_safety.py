"""What checkpoints promise beyond stock: failures change nothing, and saving neither copies nor tears a table."""

import os
import resource
import shutil

import numpy as np
import pytest
import tensorflow as tf

from harness.checkpoints import Table, add_save, merge, reset_peak_memory, restore, save
from harness.tasks import SANITIZED, Daemon, Stock, free_addresses, wait_for
from harness.worker import Worker, fails_with

DATA = ".data-00000-of-00001"
F = [tf.float32]
OLD, NEW = np.float32([1, 2]), np.float32([3, 4, 5])


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_saving_again_replaces_the_checkpoint(worker, tmp_path):
    for value in (OLD, NEW):
        save(worker, tmp_path / "a" / "b" / "c", ["t"], [value])
    assert sorted(os.listdir(tmp_path / "a" / "b")) == [f"c{DATA}", "c.index"]
    assert restore(worker, tmp_path / "a" / "b" / "c", ["t"], F)[0].tolist() == NEW.tolist()


def test_running_out_of_room_changes_nothing(tmp_path):
    with Daemon.alone() as task:
        worker = Worker(task.address)
        long_name = "n" * 600_000
        for prefix, name in (("c", "t"), ("part0", "a" + long_name), ("part1", "b" + long_name)):
            save(worker, tmp_path / prefix, [name], [OLD])
        before = contents(tmp_path)
        resource.prlimit(task.process.pid, resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
        for prefix in (tmp_path / "c", tmp_path / "new" / "c_temp" / "part"):
            with fails_with("RESOURCE_EXHAUSTED", f"{prefix}{DATA}"):
                save(worker, prefix, ["t"], [np.ones(1_000_000, np.float32)])
            with fails_with("RESOURCE_EXHAUSTED", f"{prefix}.index"):
                save(worker, prefix, [long_name * 4], [NEW])
        resource.prlimit(task.process.pid, resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        with fails_with("RESOURCE_EXHAUSTED", f"{tmp_path}/c.index"):
            merge(worker, [tmp_path / "part0", tmp_path / "part1"], tmp_path / "c")
        assert contents(tmp_path) == before


def test_a_failed_rename_puts_every_file_back(worker, tmp_path):
    save(worker, tmp_path / "part", ["t"], [NEW])
    (tmp_path / f"c{DATA}").write_bytes(b"older")
    (tmp_path / "c.index").mkdir()
    before = contents(tmp_path)
    with fails_with("FAILED_PRECONDITION", f"{tmp_path}/c.index"):
        save(worker, tmp_path / "c", ["t"], [NEW])
    with fails_with("FAILED_PRECONDITION", f"{tmp_path}/c.index"):
        merge(worker, [tmp_path / "part"], tmp_path / "c")
    assert contents(tmp_path) == before


def flip_a_late_byte(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    ("suffix", "harm", "code", "advice"),
    [
        (".index", os.unlink, "INVALID_ARGUMENT", "shared storage"),
        (DATA, os.unlink, "NOT_FOUND", "shared storage"),
        (".index", halve, "DATA_LOSS", "cut short"),
        (DATA, halve, "DATA_LOSS", "cut short"),
    ],
)
def test_a_bad_shard_fails_the_merge_and_changes_nothing(worker, tmp_path, suffix, harm, code, advice):
    parts = [tmp_path / "c_temp" / name for name in "ab"]
    for value in (OLD, NEW):
        for part in parts:
            save(worker, part, [part.name], [value])
        if value is OLD:
            merge(worker, parts, tmp_path / "c")
    harm(tmp_path / "c_temp" / f"b{suffix}")
    before = contents(tmp_path)
    with fails_with(code, f"{parts[1]}{suffix}", advice):
        merge(worker, parts, tmp_path / "c")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("suffix", "harm", "code"),
    [
        (DATA, os.unlink, "NOT_FOUND"),
        (DATA, halve, "OUT_OF_RANGE"),
        (DATA, flip_a_late_byte, "DATA_LOSS"),
        (DATA, replace_with_pipe, "FAILED_PRECONDITION"),
        (".index", os.unlink, "NOT_FOUND"),
        (".index", flip_a_late_byte, "DATA_LOSS"),
        (".index", replace_with_pipe, "FAILED_PRECONDITION"),
    ],
)
def test_a_bad_file_fails_the_restore_and_spares_the_variable(worker, tmp_path, suffix, harm, code):
    table = Table(worker, [40_000, 64])
    worker.run_once(table.saving(tmp_path / "c"))
    worker.run_once(table.filling(2.0))
    harm(tmp_path / f"c{suffix}")
    with fails_with(code, f"{tmp_path}/c{suffix}"):
        worker.run_once(table.restoring(tmp_path / "c"))
    assert (table.rows([0, 39_999]) == 2).all()


def test_damage_beside_the_wanted_slice_is_noticed(worker, tmp_path):
    save(worker, tmp_path / "c", ["t"], [NEW])
    flip_a_late_byte(tmp_path / f"c{DATA}")
    with fails_with("DATA_LOSS", "'t'", "checksum"):
        restore(worker, tmp_path / "c", ["t"], F, ["3 0,1"])


def test_a_file_is_not_taken_for_a_prefix(worker, tmp_path):
    (tmp_path / "c").write_bytes(b"")
    with fails_with("NOT_FOUND", "V1"):
        restore(worker, tmp_path / "c", ["t"], F)


def test_a_cancelled_save_changes_nothing(worker, tmp_path):
    save(worker, tmp_path / "c", ["t"], [OLD])
    before, graph, copies = contents(tmp_path), worker.graph(), 256
    value = graph.add("Fill", graph.const([1 << 22]), graph.const(1.0), T=tf.float32)
    add_save(graph, tmp_path / "c", [*map(str, range(copies))], [value] * copies, F * copies)
    call = worker.start_run(worker.register(graph))
    wait_for(lambda: len(os.listdir(tmp_path)) > 2, "the save to start")
    call.cancel()
    wait_for(lambda: len(os.listdir(tmp_path)) == 2, "the save to end")
    assert (tmp_path / f"c{DATA}").stat().st_size == OLD.nbytes and contents(tmp_path) == before


def test_an_uninitialised_variable_fails_the_save(worker, tmp_path):
    graph = worker.graph()
    add_save(graph, tmp_path / "c", ["t"], [graph.add("VariableV2", dtype=tf.float32, shape=[2])], F)
    with fails_with("FAILED_PRECONDITION", "uninitialized"):
        worker.run_once(graph)
    assert contents(tmp_path) == {}


def test_a_save_does_not_see_writes_that_follow_its_read(worker, tmp_path):
    table = Table(worker, [3, 2])
    worker.run_once(table.adding_to_rows([0]))
    graph = worker.graph()
    handle = graph.variable(table.name)
    value = graph.add("ReadVariableOp", handle, dtype=tf.float32)
    operands = [graph.const([2]), graph.const(5.0), f"^{value}"]
    write = graph.add("ResourceScatterAdd", handle, *operands, dtype=tf.float32, Tindices=tf.int32)
    add_save(graph, tmp_path / "c", ["t"], [value], F, controls=[f"^{write}"])
    worker.run_once(graph)
    assert restore(worker, tmp_path / "c", ["t"], F)[0][:, 0].tolist() == [2, 1, 1]


@pytest.mark.parametrize("updated_before", [True, False])
def test_a_table_in_training_is_saved_without_a_copy_or_a_torn_row(tmp_path, updated_before):
    rows, width = 300, 100_003  # 114 MiB, in rows that do not divide the writer's buffer
    with Daemon.alone() as task:
        worker = Worker(task.address)
        table = Table(worker, [rows, width])
        step = worker.register(table.adding_to_rows(range(rows)))
        if updated_before:
            worker.run(step)
        saving, before = worker.register(table.saving(tmp_path / "c")), reset_peak_memory(task)
        call = worker.start_run(saving)
        while not call.done():
            worker.run(step)
        call.result()
        assert SANITIZED or task.memory_mb("VmHWM") - before < 16
    saved = tf.train.load_checkpoint(str(tmp_path / "c")).get_tensor("table")
    (tmp_path / f"c{DATA}").unlink()
    assert (saved == saved[:, :1]).all() and (np.diff(saved[:, 0]) >= 0).all()
    assert saved[-1, 0] > saved[0, 0], "no update ran during the save"


def test_tensorflows_savers_do_not_copy_a_table(tmp_path):
    v1, (ps, master) = tf.compat.v1, free_addresses(2)
    cluster = {"ps": [ps], "worker": [master]}
    with Daemon.in_cluster(cluster) as task, Stock(cluster, "worker"), tf.Graph().as_default():
        with tf.device("/job:ps/task:0"):
            tables = {
                kind: v1.get_variable(kind, [1 << 17, 64], use_resource=kind != "ref") for kind in ("ref", "resource")
            }
        loss = sum(tf.nn.l2_loss(tf.nn.embedding_lookup(table, [3, 5])) for table in tables.values())
        train = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        saver, checkpoint = v1.train.Saver(sharded=True), tf.train.Checkpoint(**tables)
        with v1.Session(f"grpc://{master}") as session:
            session.run(v1.global_variables_initializer())
            for save_to in (lambda prefix: saver.save(session, prefix, write_meta_graph=False), checkpoint.write):
                session.run(train)
                before = reset_peak_memory(task)
                save_to(str(tmp_path / "c"))
                session.run(train)
                assert SANITIZED or task.memory_mb("VmHWM") - before < 16
    shutil.rmtree(tmp_path)
