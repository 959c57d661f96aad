"""Durable state: what comes back after a restart, and what happens when something is wrong with the disk."""

import contextlib
import json
import resource
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf

from harness.graphs import as_array, dtype_of
from harness.native import GrpcClient
from harness.snapshots import NO_LOG, Durable, Ops, crash_rounds, folders, refusal
from harness.tasks import BUILD, free_addresses, task_flags, wait_for

FIXTURE = Path(__file__).parent / "fixtures" / "snapshot_format1"
DATA = "state.data-00000-of-00001"


def contents(directory):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


def save_values(directory, *values):
    with Durable(directory) as task:
        for value in values:
            task.assign(v=np.full(1000, value, np.float32))
            task.snapshot()
        task.kill()


def flip_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 4] ^= 1
    path.write_bytes(data)


def test_variables_of_every_type_come_back_and_tensorflow_reads_them(tmp_path):
    names = ["bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
    names += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    values = {name: np.arange(6).reshape(2, 3).astype(tf.as_dtype(name).as_numpy_dtype) for name in names}
    values |= {"layer/é": np.float32(1.5), "empty": np.zeros((0, 4), np.float32), "text": as_array(["a", "", "\0b"])}
    values["large"] = np.random.default_rng(0).random((3, 100_001), np.float32)
    directory = tmp_path / "made" / "on demand"
    with Durable(directory) as task:
        task.assign(**values)
    checkpoint = tf.train.load_checkpoint(str(directory))
    assert set(checkpoint.get_variable_to_shape_map()) == set(values)
    with Durable(directory) as task:
        for name, value in values.items():
            np.testing.assert_array_equal(task.read(name, dtype_of(value)), value, strict=True)
            np.testing.assert_array_equal(checkpoint.get_tensor(name), value)


def test_variables_with_one_name_stay_apart(tmp_path):
    g, f32 = Ops(), {"dtype": tf.float32, "shape": []}
    places = [{}, {"container": "c"}, {"device": "/device:CPU:1"}, {"shared_name": "c/v"}]
    places += [{"shared_name": b"\xff"}, {"shared_name": b"\xfe"}, {"shared_name": b"\0\n"}]
    writes, reads = [], []
    for number, place in enumerate(places):
        device = {"device": place.get("device", "/device:CPU:0")}
        handle = g.add("VarHandleOp", **{"shared_name": "v"} | place, **f32)
        writes.append(g.add("AssignVariableOp", handle, g.const(float(number), **device), dtype=tf.float32, **device))
        reads.append(g.add("ReadVariableOp", handle, dtype=tf.float32, **device))
    reads.append(g.add("VariableV2", shared_name="v", **f32))
    writes.append(g.add("Assign", reads[-1], g.const(7.0), T=tf.float32))
    never_assigned = g.add("VariableV2", shared_name="later", **f32)
    with Durable(tmp_path, "--devices", "2") as task:
        task.run(g, targets=[*writes, never_assigned])
        assert task.snapshot().variables == 8
    checkpoint = tf.train.load_checkpoint(str(tmp_path))
    assert [checkpoint.get_tensor(name) for name in ("v", "v@CPU:1", "c/v")] == [0, 2, 3]
    assert "'v': it is on CPU:1, which needs --devices 2" in refusal("--state-dir", tmp_path)
    with Durable(tmp_path, "--devices", "2") as task:
        assert task.run(g, reads) == list(range(8))


def lookup_tables():
    """A graph, its nodes that fill a table of each kind, and those that read them."""
    g, fills, reads = Ops(), [], []
    texts, numbers = g.const(["a", "b", "c"]), g.const(np.int64([5, 6, 7]))
    reserved = g.const("EMPTY"), g.const("DELETED")
    for op, inputs, values, default, attrs in [
        ("HashTableV2", (), [0.5, 1.5, 2.5], -1.0, {}),
        ("MutableHashTableV2", (), ["x", "y", "z"], "?", {}),
        ("MutableHashTableOfTensorsV2", (), [[1, 2], [3, 4], [5, 6]], [0, 0], {"value_shape": [2]}),
        ("MutableDenseHashTableV2", reserved, np.int64([1, 2, 3]), np.int64(0), {"initial_num_buckets": 4}),
    ]:
        keys, key_type = (numbers, tf.int64) if op == "MutableHashTableV2" else (texts, tf.string)
        types = {"Tin": key_type, "Tout": dtype_of(values)}
        table = g.add(op, *inputs, shared_name=op, key_dtype=key_type, value_dtype=types["Tout"], **attrs)
        fill = "LookupTableImportV2" if op == "HashTableV2" else "LookupTableInsertV2"
        fills.append(g.add(fill, table, keys, g.const(values), **types))
        reads.append(g.add("LookupTableFindV2", table, keys, g.const(default), **types))
    return g, fills, reads


LOOKED_UP = [[0.5, 1.5, 2.5], [b"x", b"y", b"z"], [[1, 2], [3, 4], [5, 6]], [1, 2, 3]]


def doubling_graph():
    g = Ops()
    g.add("AddV2", g.feed("x", tf.float32), "x", name="y", T=tf.float32)
    return g


def test_lookup_tables_and_graphs_come_back(tmp_path):
    g, fills, reads = lookup_tables()
    types = {"key_dtype": tf.int64, "value_dtype": tf.int64}
    fills += [g.add(op, shared_name=f"empty {op}", **types) for op in ("HashTableV2", "MutableHashTableV2")]
    with Durable(tmp_path) as task:
        task.run(g, targets=fills)
        private = task.client.register(g, targets=[g.add("MutableHashTableV2", **types)])
        task.client.run(private)
        handle = task.client.register(doubling_graph(), ["x"], ["y"])
        reply = task.snapshot()
        assert (reply.variables, reply.tables, reply.graphs) == (0, 5, 2)
        task.client.ask("DeregisterGraph", handle=private)
    for _ in range(2):
        with Durable(tmp_path) as task:
            assert [graph.handle for graph in task.client.ask("ListGraphs").graphs] == [handle]
            assert task.client.run(handle, {"x": 2.0}) == {"y:0": 4}
            assert [found.tolist() for found in task.run(g, reads)] == LOOKED_UP


def test_a_tensorflow_session_finds_its_variables_after_a_crash(tmp_path):
    with tf.Graph().as_default():
        weights = tf.compat.v1.get_variable("weights", initializer=[1.0, 2.0])
        train = tf.compat.v1.train.AdamOptimizer(0.1).minimize(tf.reduce_sum(weights * weights))
        variables, initialise = tf.compat.v1.global_variables(), tf.compat.v1.global_variables_initializer()
        with tf.compat.v1.Session() as session:
            for op in (initialise, train, train):
                session.run(op)
            expected = session.run(variables)
        for ops in ([initialise, train], [train]):
            cluster = {"ps": free_addresses(1), "worker": free_addresses(1)}
            master = tf.distribute.Server(
                cluster, "worker", 0, config=tf.compat.v1.ConfigProto(device_count={"GPU": 0})
            )
            for op in tf.compat.v1.get_default_graph().get_operations():
                op._set_device("/job:ps/task:0")
            with Durable(tmp_path, *task_flags(cluster)) as task:
                with tf.compat.v1.Session(master.target) as session:
                    for op in ops:
                        session.run(op)
                    found = session.run(variables)
                task.snapshot()
                task.kill()
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-6)


def test_the_timer_saves_and_only_the_newest_stay(tmp_path):
    (tmp_path / "snapshot-notes").mkdir()
    with Durable(tmp_path, "--snapshot-interval", "5ms", "--snapshot-keep", "2") as task:
        task.assign(v=3.0)
        seen = task.log().count("saved ")
        wait_for(lambda: task.log().count("saved ") > seen + 3, "snapshots")
        task.kill()
    with Durable(tmp_path, "--snapshot-keep", "2") as task:
        assert task.read("v") == 3
        number = task.snapshot().number
        assert folders(tmp_path) == sorted([str(number - 1), str(number), "notes"])


def test_each_of_many_calls_gets_a_snapshot_with_its_update(tmp_path):
    with Durable(tmp_path, "--snapshot-keep", "100") as task, ThreadPoolExecutor(8) as pool:

        def update_and_save(index):
            task.assign(**{f"v{index}": index})
            impatient = task.client.channel.unary_unary("/paramd.v1.Paramd/Snapshot").future(b"", timeout=0.002)
            assert impatient.code() in (grpc.StatusCode.OK, grpc.StatusCode.DEADLINE_EXCEEDED)
            return task.snapshot().path

        for index, path in enumerate(list(pool.map(update_and_save, range(16)))):
            assert tf.train.load_checkpoint(f"{path}/state").get_tensor(f"v{index}") == index


def test_paramctl_takes_a_snapshot(tmp_path, daemon):
    def paramctl(address, *flags):
        command = [BUILD / "bin" / "paramctl", "snapshot", "--target", address, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    with Durable(tmp_path) as task:
        task.assign(v=[1.0, 2.0])
        reply = json.loads(paramctl(task.address, "--json", "--full").stdout)
        assert reply.pop("seconds") > 0
        path = str(tmp_path / "snapshot-00000001")
        assert reply == dict(number=1, path=path, incremental=False, bytes=8, variables=1, tables=0, graphs=0)
        assert str(tmp_path / "snapshot-00000002") in paramctl(task.address).stdout
    refused = paramctl(daemon.address)
    assert refused.returncode == 1 and "no --state-dir" in refused.stderr
    with pytest.raises(grpc.RpcError) as error:
        GrpcClient(daemon.address).ask("Snapshot")
    assert error.value.code() == grpc.StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize("name", ["manifest", "state.index", DATA])
@pytest.mark.parametrize("damage", [flip_byte, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_damaged_snapshot_gives_way_to_the_one_before(tmp_path, name, damage):
    save_values(tmp_path, 1, 2)
    damage(tmp_path / "snapshot-00000002" / name)
    with Durable(tmp_path) as task:
        assert f"snapshot-00000002/{name}" in task.log() and "error: fell back to snapshot 1" in task.log()
        assert tf.train.load_checkpoint(str(tmp_path)).get_tensor("v")[0] == 1
        assert task.read("v")[0] == 2, "the log has what came after"
    assert folders(tmp_path) == ["1", "2.damaged", "3"]


def test_with_no_good_snapshot_it_refuses_and_touches_nothing(tmp_path):
    save_values(tmp_path, 1, 2)
    (tmp_path / "snapshot-00000003.partial").mkdir()
    for path in tmp_path.glob(f"*/{DATA}"):
        flip_byte(path)
    for _ in ("damaged", "removed"):
        before = contents(tmp_path)
        assert "has no snapshot that can be loaded" in refusal("--state-dir", tmp_path)
        assert contents(tmp_path) == before
        for path in tmp_path.glob("snapshot-*"):
            shutil.rmtree(path)


def test_a_directory_is_for_one_daemon_of_one_task(tmp_path):
    directory = tmp_path / "state"
    with Durable(directory):
        assert f"{directory} is in use by another paramd" in refusal("--state-dir", directory)
        assert f"{directory} is in use by another paramd" in refusal("--restore-from", directory)
    before = contents(directory)
    other_task = task_flags({"ps": free_addresses(2)}, index=1)
    assert "it is of /job:ps/task:0, and this is /job:ps/task:1" in refusal("--state-dir", directory, *other_task)
    assert contents(directory) == before
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-100"\n')
    assert "need a directory of their own" in refusal("--state-dir", tmp_path)
    assert "Not a directory" in refusal("--state-dir", tmp_path / "checkpoint")


def test_a_failed_start_takes_no_snapshot(tmp_path, daemon):
    save_values(tmp_path, 1)
    refusal("--state-dir", tmp_path, *task_flags({"ps": [daemon.address]}))
    assert folders(tmp_path) == ["1"]


def test_without_room_a_snapshot_fails_and_serving_goes_on(tmp_path):
    save_values(tmp_path, 1, 2)
    with Durable(tmp_path, "--snapshot-keep", "1", "--http", "0", *NO_LOG) as task:
        task.snapshot()
        before = contents(tmp_path)
        resource.prlimit(task.process.pid, resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        task.assign(v=np.full(1_000_000, 3, np.float32))
        with pytest.raises(grpc.RpcError, match=DATA) as error:
            task.snapshot()
        assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "error: the snapshot failed" in task.log() and contents(tmp_path) == before
        assert task.read("v")[0] == 3
        with contextlib.closing(HTTPConnection(task.wait_for_log(r"http://(\S+)/")[1], timeout=60)) as page:
            page.request("GET", "/metrics")
            metrics = page.getresponse().read().decode()
        assert {"paramd_snapshots_total 1", "paramd_snapshot_failures_total 1"} <= set(metrics.splitlines())
        task.process.terminate()
        assert task.process.wait(60) == 1 and "the last snapshot failed" in task.log()
        task.kill()
    assert contents(tmp_path) == before


def test_an_older_snapshot_can_be_taken_over(tmp_path):
    save_values(tmp_path / "old", 1, 2)
    before, flags = contents(tmp_path / "old"), ["--restore-from", tmp_path / "old" / "snapshot-00000001"]
    assert "needs a new --state-dir" in refusal("--state-dir", tmp_path / "old", *flags, code=2)
    other_job = task_flags({"servers": free_addresses(1)}, job="servers")
    for expected in (1, 5):
        with Durable(tmp_path / "new", *flags, *other_job) as task:
            assert task.read("v")[0] == expected
            task.assign(v=[5.0])
    assert "--restore-from is not used" in task.log() and contents(tmp_path / "old") == before


def test_killing_it_loses_no_completed_snapshot(tmp_path):
    crash_rounds(tmp_path, 5)


def test_format_1_still_loads(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "snapshot-00000002")
    with Durable(tmp_path) as task:
        assert task.read("weights").tolist() == [[1, 2], [3, 4]] and task.read("words", tf.string).tolist() == [
            b"a",
            b"",
        ]
        g, _, reads = lookup_tables()
        assert [found.tolist() for found in task.run(g, reads)] == LOOKED_UP
        (graph,) = task.client.ask("ListGraphs").graphs
        assert task.client.run(graph.handle, {"x": 2.0}) == {"y:0": 4}
        assert task.table_rows("e") == {1: [-1, -1, 4, 4], 2: [0, 0, 0, 0]}
        assert task.table_stats("e") == {"rows": 2, "candidates": 1, "step": 1}


def test_a_saved_graph_with_a_scalar_feed_and_no_version_keeps_its_handle(tmp_path):
    shutil.copytree(FIXTURE.with_name("snapshot_scalar_feed"), tmp_path / "snapshot-00000001")
    for _ in range(2):
        with Durable(tmp_path) as task:
            assert task.client.run("85ede15a2ff981115a3ec7764db8d3f0", {"x": 3.0}) == {"y:0": 9}
            task.snapshot()
