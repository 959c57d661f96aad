"""Embedding tables in snapshots: increments, and restoring onto another number of daemons."""

import contextlib
import resource
import shutil

import grpc
import numpy as np
import pytest

from harness.snapshots import Durable, folders, refusal, shard_of

DIM, KEYS = 8, np.arange(-10_000, 10_000) * 1_000_003
CONFIG = {"dim": DIM, "optimizer": "adam", "seed": 3, "admit_after": 2, "max_age": 6}


def train(tasks, keys, **config):
    """One step of the table `e`, which has a shard on each task."""
    for shard, task in enumerate(tasks):
        own = keys[shard_of(keys, len(tasks)) == shard]
        task.on_table("e", "Create", shard=shard, shard_count=len(tasks), **CONFIG | config)
        (values,) = task.on_table("e", "Lookup", own, outputs=1)
        task.on_table("e", "Apply", own, values + 1, 0.1)


def state_of(tasks):
    for task in tasks:
        task.on_table("e", "Sweep")
    stats = [task.table_stats("e") for task in tasks]
    rows = {key: row for task in tasks for key, row in task.table_rows("e").items()}
    assert len(rows) == sum(own["rows"] for own in stats)
    return rows, sum(own["candidates"] for own in stats), {own["step"] for own in stats}


def fill(task):
    task.on_table("e", "Create", dim=DIM, optimizer="adagrad")
    task.on_table("e", "Lookup", KEYS, outputs=1)


def update(task, keys):
    task.on_table("e", "Apply", keys, np.ones((len(keys), DIM), np.float32), 0.1)


def test_increments_hold_changed_and_removed_rows(tmp_path):
    directory = tmp_path / "state"
    with Durable(directory, "--snapshot-keep", "1") as task:
        fill(task)
        whole = task.snapshot()
        assert not whole.incremental and whole.bytes == len(KEYS) * (8 + 4 + 2 * DIM * 4)
        update(task, KEYS[:100])
        task.on_table("e", "Remove", KEYS[50:200])
        changes = task.snapshot()
        assert changes.incremental and changes.bytes == 50 * (8 + 4 + 2 * DIM * 4) + 150 * 8
        update(task, KEYS[190:210])
        task.on_table("other", "Create", dim=1)
        task.snapshot()
        expected = state_of([task])
        update(task, KEYS[:10])
        task.kill()
    assert folders(directory) == ["3"]
    shutil.copytree(directory / "snapshot-00000003", tmp_path / "copy" / "snapshot-00000003")
    with Durable(tmp_path / "copy") as task:
        assert state_of([task]) == expected
        assert task.snapshot().bytes == 0
        task.on_table("e", "Remove", KEYS[:1])
        expected = state_of([task])
    with Durable(tmp_path / "copy") as task:
        assert state_of([task]) == expected
        assert not task.snapshot(full=True).incremental


def test_a_chain_of_increments_ends_when_it_is_long_or_large(tmp_path):
    with Durable(tmp_path) as task:
        fill(task)
        assert [task.snapshot().incremental for _ in range(17)] == [False] + [True] * 15 + [False]
        update(task, KEYS)
        assert [task.snapshot().incremental for _ in range(2)] == [True, False]


def test_damage_to_shared_rows_leaves_a_snapshot_to_fall_back_to(tmp_path):
    with Durable(tmp_path, "--snapshot-keep", "2") as task:
        fill(task)
        task.snapshot()
        expected = state_of([task])
        for full in (True, False, False):
            update(task, KEYS[:10])
            task.snapshot(full=full)
        task.kill()
    assert folders(tmp_path) == ["1", "3", "4"]
    with (tmp_path / "snapshot-00000004" / "rows-00000002.data-00000-of-00001").open("r+b") as file:
        file.write(b"damage")
    with Durable(tmp_path) as task:
        assert "fell back to snapshot 1" in task.log() and state_of([task]) == expected


def test_changes_outlast_a_failed_snapshot_and_a_lost_base(tmp_path):
    with Durable(tmp_path) as task:
        fill(task)
        task.snapshot()
        update(task, KEYS[:5000])
        task.on_table("e", "Remove", KEYS[-10:])
        resource.prlimit(task.process.pid, resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        with pytest.raises(grpc.RpcError, match="rows-00000002"):
            task.snapshot()
        resource.prlimit(task.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert task.snapshot().incremental
        expected = state_of([task])
        task.kill()
    with Durable(tmp_path) as task:
        assert state_of([task]) == expected
        shutil.rmtree(tmp_path / "snapshot-00000002")
        assert not task.snapshot().incremental
    with Durable(tmp_path) as task:
        assert state_of([task]) == expected


@pytest.fixture(scope="module")
def two_shards(tmp_path_factory):
    """The directories of two killed daemons; their table's state; and that after two more steps."""
    directories, rng = [tmp_path_factory.mktemp("shard") for _ in range(2)], np.random.default_rng(0)
    with Durable(directories[0]) as first, Durable(directories[1]) as second:
        tasks = [first, second]
        first.assign(a=1.0, both=1.0)
        second.assign(b=2.0, both=2.0)
        second.on_table("unsharded", "Create", dim=1)
        for step in range(10):
            train(tasks, {0: KEYS, 4: KEYS[::2]}.get(step, rng.choice(KEYS, 1000)))
            replies = [task.snapshot(full=step == 6) for task in tasks if step >= 6]
        assert all(reply.incremental for reply in replies)
        saved = state_of(tasks)
        train(tasks, KEYS[:100])
        train(tasks, KEYS[::5])
        trained = state_of(tasks)
        for task in tasks:
            task.kill()
    assert saved[1] > 0 and 0 < len(trained[0]) < len(saved[0]), "there must be candidates and evictions"
    return directories, saved, trained


@pytest.mark.parametrize("count", [1, 3])
def test_a_table_is_the_same_on_another_number_of_daemons(tmp_path, two_shards, count):
    directories, saved, trained = two_shards

    def start(stack):
        flags = ["--restore-from", ",".join(map(str, directories)), "--reshard"]
        return [stack.enter_context(Durable(tmp_path / str(i), *flags, f"{i}/{count}")) for i in range(count)]

    with contextlib.ExitStack() as stack:
        for task in start(stack):
            task.kill()
        tasks = start(stack)
        assert state_of(tasks) == saved
        train(tasks, KEYS[:100])
        train(tasks, KEYS[::5])
        assert state_of(tasks) == trained
        heir = tasks[1 % count]
        assert (tasks[0].read("a"), tasks[0].read("both"), heir.read("b")) == (1, 1, 2)
        assert heir.table_stats("unsharded")["rows"] == 0


def test_resharding_needs_each_old_shard_once(tmp_path, two_shards):
    first, second = two_shards[0]
    with Durable(tmp_path / "empty"), Durable(tmp_path / "other") as task:
        task.on_table("e", "Create", shard=1, shard_count=2, **CONFIG | {"seed": 4})
    for sources, message in [
        (f"{first}", "it has 2 shards, and --restore-from names only 1"),
        (f"{first}, {first},", "has its shard 0 a second time"),
        (f"{tmp_path}/empty,{second}", "has no shard of it"),
        (f"{first},{tmp_path}/other", "its seed is 4, not 3"),
        (f"{first},{tmp_path}/absent", "absent: No such file"),
        (f"{first},{tmp_path}", "has no snapshot"),
    ]:
        assert message in refusal("--state-dir", tmp_path / "new", "--restore-from", sources, "--reshard", "0/3")
    assert folders(tmp_path / "new") == []
    assert "--reshard must say" in refusal("--restore-from", f"{first},{second}", code=2)
    assert "--reshard needs --restore-from" in refusal("--reshard", "0/3", code=2)
    assert "not '3/3'" in refusal("--restore-from", first, "--reshard", "3/3", code=2)
