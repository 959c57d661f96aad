"""Embedding tables in snapshots: increments, and restoring onto another number of daemons."""

import itertools
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

from harness import table_calls
from harness.snapshots import NO_LOG, Durable, folders, refusal, resharded, shard_of
from harness.table_calls import ERA_SHIFT, IS_REPEAT, add_one, create, describe
from harness.tasks import wait_for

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
    with Durable(tmp_path, "--snapshot-keep", "2", *NO_LOG) as task:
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
    with Durable(directories[0], *NO_LOG) as first, Durable(directories[1], *NO_LOG) as second:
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
    flags = ["--reshard-accept-loss"] if count == 1 else []  # One daemon can keep only one variable "both".
    with resharded(directories, tmp_path, count, *flags) as tasks:
        for task in tasks:
            task.kill()
    with resharded(directories, tmp_path, count) as tasks:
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


# ---- Identities, positions and ledgers ----


def code_of(action, *arguments, **options):
    with pytest.raises(grpc.RpcError) as error:
        action(*arguments, **options)
    return error.value.code()


def keys_of(shard, count):
    return KEYS[:100][shard_of(KEYS[:100], count) == shard]


def test_a_repeat_across_a_crash_counts_once(tmp_path):
    with Durable(tmp_path) as task:
        seen = create(task.client, "e", table_id=7)
        for number in (1, 3):
            add_one(task.client, seen, [number], sender=5, number=number)
            task.snapshot()
        add_one(task.client, seen, [2], sender=5, number=2)
        task.kill()
    with Durable(tmp_path) as task:
        for number in (1, 2, 3):
            add_one(task.client, seen, [number], sender=5, number=number, flags=IS_REPEAT)
        assert task.table_rows("e") == {1: [1], 2: [1], 3: [1]}


def test_a_shard_that_went_back_stays_noticed_however_far_it_goes_on(tmp_path):
    with Durable(tmp_path, *NO_LOG) as task:
        add_one(task.client, create(task.client, "e", table_id=7), [1])
        saved = describe(task.client, "e")
        task.snapshot()
        add_one(task.client, saved, [1])
        lost = describe(task.client, "e")
        task.kill()
    for _ in range(3):
        with Durable(tmp_path) as task:
            assert code_of(add_one, task.client, lost, [1]) == grpc.StatusCode.DATA_LOSS
            add_one(task.client, saved, [1])


@pytest.fixture
def half_pushed(tmp_path):
    """The directories of two shards, of which only the first has had push 1 of sender 5; and how they were before."""
    directories = [tmp_path / "first", tmp_path / "second"]
    with Durable(directories[0]) as first, Durable(directories[1]) as second:
        seen = [create(task.client, "e", 7, shard, 2) for shard, task in enumerate([first, second])]
        create(first.client, "draft", 8, 0, 2, lease_ms=600_000)
        add_one(first.client, seen[0], keys_of(0, 2), sender=5, number=1)
    return directories, seen


def test_a_push_is_completed_after_moving_to_as_many_daemons(tmp_path, half_pushed):
    directories, seen = half_pushed
    with resharded(directories[::-1], tmp_path, 2) as tasks:
        for shard, task in enumerate(tasks):
            add_one(task.client, seen[shard], keys_of(shard, 2), sender=5, number=1, flags=IS_REPEAT)
            assert task.table_rows("e") == dict.fromkeys(keys_of(shard, 2).tolist(), [1])


def test_a_push_from_before_resharding_is_refused_aloud(tmp_path, half_pushed):
    directories, seen = half_pushed
    repeat = {"keys": keys_of(0, 2), "sender": 5, "number": 1, "flags": IS_REPEAT}
    with resharded(directories, tmp_path / "one", 1) as (task,):
        (merged,) = table_calls.call(task.client, "DESCRIBE")[0].shards
        assert (merged.name, merged.id, merged.position.count) == (b"e", 7, 1 << ERA_SHIFT)
        assert "the temporary embedding table 'draft' is left out" in task.log()
        assert code_of(add_one, task.client, seen[0], **repeat) == grpc.StatusCode.FAILED_PRECONDITION
    with resharded([tmp_path / "one" / "0"], tmp_path / "two", 2) as (task, _):
        assert code_of(add_one, task.client, seen[0], **repeat) == grpc.StatusCode.ABORTED
        assert task.table_rows("e") == dict.fromkeys(keys_of(0, 2).tolist(), [1])
        add_one(task.client, describe(task.client, "e"), **repeat | {"sender": 6})
        assert task.table_rows("e") == dict.fromkeys(keys_of(0, 2).tolist(), [2])


def test_resharding_refuses_shards_of_different_tables(tmp_path, half_pushed):
    with Durable(tmp_path / "other") as task:
        create(task.client, "e", 9, 1, 2)
    sources = f"{half_pushed[0][0]},{tmp_path}/other"
    for place in ("0/2", "0/3"):
        log = refusal("--state-dir", tmp_path / "new", "--restore-from", sources, "--reshard", place)
        assert "the embedding table 'e'" in log and "shards of different tables" in log


def refusal_to_merge(directories, tmp_path):
    log = refusal("--state-dir", tmp_path / "0", "--restore-from", ",".join(map(str, directories)), "--reshard", "0/1")
    assert "give --reshard-accept-loss" in log
    return log


def test_resharding_keeps_the_rows_of_shards_that_disagree_and_says_so(tmp_path):
    directories = [tmp_path / "first", tmp_path / "second"]
    with Durable(directories[0]) as first, Durable(directories[1], *NO_LOG) as second:
        ahead, behind = create(first.client, "e", 7, 0, 2, max_age=2), create(second.client, "e", 7, 1, 2, max_age=3)
        for keys in (keys_of(1, 2), [], [], []):
            add_one(second.client, behind, keys)
        second.snapshot()
        add_one(second.client, behind, keys_of(1, 2))
        for _ in range(10):
            add_one(first.client, ahead, keys_of(0, 2), seen_next=describe(second.client, "e"))
        second.kill()
    assert "the embedding table 'e': its shard 1 in" in refusal_to_merge(directories, tmp_path)
    with resharded(directories, tmp_path, 1, "--reshard-accept-loss") as (task,):
        ages = {key: age for key, (age, _) in table_calls.ages_and_sightings(task.client, "e").items()}
        assert ages == dict.fromkeys(keys_of(0, 2).tolist(), 0) | dict.fromkeys(keys_of(1, 2).tolist(), 3)
        add_one(task.client, describe(task.client, "e"), [])
        assert sorted(task.table_rows("e")) == keys_of(0, 2).tolist() and task.table_stats("e")["step"] == 11
        for warning in ("'e': its shard 1 in", "lacks changes", "at steps from 4 to 10", "most lenient"):
            assert warning in task.log()


def test_a_table_on_some_of_the_sources_is_divided_rather_than_lose_a_shard(tmp_path, half_pushed):
    with Durable(tmp_path / "empty"):
        pass
    first, second = half_pushed[0]
    with resharded([first, second, tmp_path / "empty"], tmp_path / "four", 4) as tasks:
        assert [describe(task.client, "e").shard_count for task in tasks[:2]] == [2, 2]
    with resharded([second, first, tmp_path / "empty"], tmp_path / "one", 1) as (task,):
        assert sorted(task.table_rows("e")) == keys_of(0, 2).tolist()


def test_fewer_shards_drop_rows_only_if_that_is_accepted(tmp_path):
    directories = [tmp_path / "first", tmp_path / "second"]
    for shard, directory in enumerate(directories):
        with Durable(directory) as task:
            add_one(
                task.client, create(task.client, "e", 7, shard, 2, max_bytes=8192), KEYS[shard_of(KEYS, 2) == shard]
            )
    assert "to stay within max_bytes" in refusal_to_merge(directories, tmp_path)
    with resharded(directories, tmp_path, 1, "--reshard-accept-loss") as (task,):
        assert "to stay within max_bytes" in task.log()


def test_one_of_two_namesakes_is_dropped_only_if_that_is_accepted(tmp_path):
    directories = [tmp_path / "first", tmp_path / "second"]
    for table_id, directory in enumerate(directories, 7):
        with Durable(directory) as task:
            create(task.client, "e", table_id)
    assert "two sources have 'e'" in refusal_to_merge(directories, tmp_path)
    with resharded(directories, tmp_path, 1, "--reshard-accept-loss") as (task,):
        assert describe(task.client, "e").id == 7 and "'e' in" in task.log()


def test_a_lower_max_bytes_keeps_the_same_rows_across_a_restart(tmp_path):
    with Durable(tmp_path) as task:
        seen = create(task.client, "e", table_id=7)
        add_one(task.client, seen, KEYS[:600])
        task.snapshot()
        limits = {"admit_after": -1, "max_age": -1, "max_bytes": 8192}
        table_calls.call(task.client, "CONFIGURE", table_calls.entry_feeds(seen), settings=limits)
        kept = task.table_rows("e")
        assert 0 < len(kept) < 600
    with Durable(tmp_path) as task:
        assert task.table_rows("e") == kept and describe(task.client, "e").settings.max_bytes == 8192


def test_idle_tables_add_nothing_to_later_snapshots(tmp_path):
    with Durable(tmp_path) as task:
        for number in range(1, 51):
            add_one(task.client, create(task.client, f"e{number}", table_id=number), [number])
        manifests = [(Path(task.snapshot().path) / "manifest").stat().st_size for _ in range(3)]
        assert len(set(manifests)) == 1
    with Durable(tmp_path) as task:
        assert all(task.table_rows(f"e{number}") == {number: [1]} for number in range(1, 51))


@pytest.mark.parametrize("max_bytes", [20_000, 1_000_000])
def test_a_full_table_comes_back_whole_from_increments_with_other_threads(tmp_path, max_bytes):
    rng = np.random.default_rng(max_bytes)
    keys = np.arange(max_bytes // 20)
    with Durable(tmp_path, "--threads", "8") as task:
        for step in range(14):
            for _ in range(2):
                train(
                    [task], rng.choice(keys, len(keys) // (4 if step < 10 else 200)), max_bytes=max_bytes, max_age=100
                )
            reply = task.snapshot(full=step == 10) if step >= 10 else None
        assert reply.incremental and describe(task.client, "e").evictions
        expected = task.table_rows("e"), table_calls.ages_and_sightings(task.client, "e")
        task.kill()
    for threads in ("1", "16"):
        with Durable(tmp_path, "--threads", threads) as task:
            assert (task.table_rows("e"), table_calls.ages_and_sightings(task.client, "e")) == expected
            task.kill()


def test_rows_and_ledger_are_saved_at_one_moment(tmp_path):
    senders, keys = range(1, 4), KEYS[:5000]

    def push_until_killed(task, sender):
        for number in itertools.count(1):
            try:
                add_one(task.client, seen, keys, sender=sender, number=number)
            except grpc.RpcError:
                return number

    with Durable(tmp_path) as task, ThreadPoolExecutor(len(senders)) as threads:
        seen = create(task.client, "e", table_id=7, dim=16)
        pushing = [threads.submit(push_until_killed, task, sender) for sender in senders]
        try:
            wait_for(lambda: task.snapshot() and describe(task.client, "e").step > 30, "pushes")
        finally:
            task.kill()
    counts = [future.result() for future in pushing]
    with Durable(tmp_path) as task:
        for sender, count in zip(senders, counts):
            for number in range(1, count + 1):
                add_one(task.client, seen, keys, sender=sender, number=number, flags=IS_REPEAT)
        assert task.table_rows("e") == dict.fromkeys(keys.tolist(), [sum(counts)] * 16)
