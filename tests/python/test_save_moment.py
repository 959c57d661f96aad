"""A save is one moment of the whole cluster, whatever its clients do meanwhile."""

import contextlib
import io
import os
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import paramd
from counting import COUNTING, add_one, counts
from harness.s3 import Bucket, Minio, s3_environment
from harness.tasks import BUILD, SANITIZED, wait_for
from saving import assert_same_state, cluster, read_tables, state_of

KEYS = np.arange(3000)
MINUS_ONE = np.full((len(KEYS), 8), -1, np.float32)


@contextlib.contextmanager
def repeating(*steps):
    """Takes each step again and again, on a thread of its own."""
    stop = threading.Event()

    def repeat(step):
        while not stop.is_set():
            step()

    with ThreadPoolExecutor(len(steps)) as threads:
        futures = [threads.submit(repeat, step) for step in steps]
        try:
            yield
        finally:
            stop.set()
    for future in futures:
        future.result()


def counting_steps(addresses):
    """Every step adds 1 to all keys of its tables. Each has connections of its own, and one is on gRPC."""

    def open_table(name, members=(0, 1), path="star"):
        clients = [paramd.Client(addresses[member], path=path) for member in members]
        return paramd.EmbeddingTable(clients, name, 8, **COUNTING, admit_after=1)

    def group_push(*tables):
        group = paramd.TableGroup(tables)
        return lambda team=None: group.push([KEYS] * len(tables), [MINUS_ONE] * len(tables), team=team)

    ranks = [group_push(open_table("team 0"), open_table("team 1", [1])) for _ in range(2)]
    teams = [paramd.Team("both", rank, 2) for rank in range(2)]
    pipelined, led = open_table("single", path="grpc"), open_table("led")
    first, second = (paramd.Variable(paramd.Client(addresses[i]), f"counter {i}", np.zeros(100_000)) for i in range(2))
    ones = np.ones(100_000)

    def team_step():
        with ThreadPoolExecutor(1) as other:
            future = other.submit(ranks[1], teams[1])
            ranks[0](teams[0])
            future.result()

    def in_order():
        first.add(ones)
        second.scatter_add([0, 99_999], [1, 1])
        add_one(led, KEYS)

    return [
        group_push(open_table("single")),
        lambda: [future.result() for future in [pipelined.push_async(KEYS, MINUS_ONE) for _ in range(3)]],
        group_push(open_table("group 0"), open_table("group 1")),
        group_push(open_table("apart 0", [0]), open_table("apart 1", [1])),
        team_step,
        in_order,
    ]


def check_one_moment(clients):
    """Returns the count of a table."""
    count = {}
    for name, contents in state_of(clients).items():
        assert len(contents.keys) == len(KEYS) and np.all(contents.values == contents.step), name
        count[name] = contents.step
    for kind in ("group", "apart", "team"):
        assert count[f"{kind} 0"] == count[f"{kind} 1"], count
    first, second = (paramd.Variable(clients[i], f"counter {i}", dtype=np.float64).read() for i in range(2))
    assert first.min() == first.max() and second[0] == second[-1]
    assert count["led"] + 1 >= first[0] >= second[0] >= count["led"]
    return count["single"]


def save_under_load_and_restore(folder, turns, *flags, env=None):
    with cluster(2, *flags, env=env) as clients:
        steps = counting_steps([client.target for client in clients])
        for step in steps:
            step()
        with repeating(*steps):
            for turn in range(turns):
                base = f"{folder}/{turn - 1}" if turn % 3 else None
                paramd.save(clients, f"{folder}/{turn}", base=base, max_hold=1 if SANITIZED else None)
    with cluster(3, *flags, env=env) as clients:
        assert len(paramd.list_saves(clients, folder)) == turns
        seen = []
        for turn in range(turns):
            paramd.restore(clients, f"{folder}/{turn}")
            seen.append(check_one_moment(clients))
        assert seen == sorted(seen) and seen[0] < seen[-1]
        return state_of(clients)


def test_saves_under_load_restore_to_one_moment(tmp_path):
    save_under_load_and_restore(tmp_path, 20, "--file-root", tmp_path)


def test_the_same_in_a_bucket():
    with Minio() as minio:
        bucket = Bucket(minio)
        folder = f"{bucket.url}/jobs/lr=0.1 é+"
        flags, env = ["--s3-root", f"{bucket.url}/jobs"], s3_environment(minio.address)
        last = save_under_load_and_restore(folder, 5, *flags, env=env)

        def open_file(path):
            return io.BytesIO(bucket.get(path.removeprefix(f"{bucket.url}/")))

        assert_same_state(read_tables(f"{folder}/4", open_file=open_file), last)
        with cluster(1, *flags, env=env) as alone:
            paramd.EmbeddingTable(alone, "large", 256).pull(np.arange(20_000))  # It takes several parts.
            paramd.save(alone, f"{folder}/4")
            assert sum("/4/" in name for name in bucket.names()) == 2 and bucket.open_uploads() == []
            saved = state_of(alone)
            paramd.delete_table(alone, "large")
            paramd.restore(alone, f"{folder}/4")
            assert_same_state(state_of(alone), saved)
            with pytest.raises(paramd.PermissionDenied, match="s3-root"):
                paramd.save(alone, f"{bucket.url}/other")
            with pytest.raises(paramd.NotFound, match="no complete save"):
                paramd.restore(alone, f"{folder}/5")


def test_saves_snapshots_and_other_saves_go_on_together(tmp_path):
    with cluster(1, "--state-dir", tmp_path / "state") as clients:
        variable = paramd.Variable(clients[0], "v", np.zeros((50_000, 4), np.float32))
        rows, ones = np.arange(0, 50_000, 100), np.ones((500, 4))
        command = [BUILD / "bin/paramctl", "snapshot", "--target", clients[0].target]

        def snapshot():
            subprocess.run(command, check=True, capture_output=True, env=os.environ | {"LD_PRELOAD": ""})

        def save_and_check(name):
            paramd.save(clients, tmp_path / name)
            assert len(np.unique(paramd.read_save(tmp_path / name).variable("v")[rows])) == 1

        with repeating(lambda: variable.scatter_add(rows, ones), snapshot, lambda: save_and_check("other")):
            for _ in range(15):
                save_and_check("own")


# ---- Clients that are slow or dead ----


def push_to_one_shard(table, shard):
    """A push of no keys by a sender of its own, as proto/paramd/v1/tables.proto spells it."""
    sizes = (shard, len(table.clients), table.dim, len(table.name), 0, 0, 0)
    entry = struct.pack("<8Qq7Ifd", table.id, 0, 0, 0, 0, 77, 1, 1, 0, *sizes, 1.0, 1.0)
    table_call(table.clients[shard], call=b"\x08\x03", entries=entry, names=table.name.encode())


def table_call(client, **feeds):
    return client.open("tables").run({name: np.frombuffer(feed, np.uint8) for name, feed in feeds.items()})


def steps_of_shards(location):
    return [shard.step for shard in paramd.read_save(location)._manifest.tables[0].shards]


def test_a_save_waits_for_a_push_that_is_half_done_and_lets_others_go_on(tmp_path):
    with cluster(2) as clients, ThreadPoolExecutor(1) as thread:
        table, other = (paramd.EmbeddingTable(clients, name, 2, **COUNTING) for name in ("t", "u"))
        push_to_one_shard(table, 0)
        saving = thread.submit(paramd.save, clients, tmp_path / "a")
        for _ in range(50):
            add_one(other, KEYS)
            time.sleep(0.01)
        assert not saving.done()
        push_to_one_shard(table, 1)
        saving.result()
        assert steps_of_shards(tmp_path / "a") == [1, 1]


def test_a_client_that_has_died_in_mid_push_only_delays_a_save(tmp_path):
    with cluster(2) as clients:
        table, other = (paramd.EmbeddingTable(clients, name, 2, **COUNTING) for name in ("t", "u"))
        push_to_one_shard(table, 0)
        with repeating(lambda: (add_one(other, KEYS), time.sleep(0.01))):
            paramd.save(clients, tmp_path / "a")
        assert steps_of_shards(tmp_path / "a") == [1, 0]  # as on the daemons
        assert len(np.unique(paramd.read_save(tmp_path / "a").table("u").values)) == 1


def test_a_saving_client_that_dies_holds_nothing_for_long(tmp_path):
    def step(number, method, fields=b""):
        job = b"\x19" + struct.pack("<Q", 99)
        table_call(clients[0], call=b"\x08\x14", save=bytes([8, method]) + job + bytes([32, number]) + fields)

    with cluster(1) as clients:
        table = paramd.EmbeddingTable(clients, "t", 2, **COUNTING, timeout=20)
        step(1, 3, b"\x12\x01a")  # It begins,
        step(2, 5)  # prepares,
        step(3, 6, b"\x50\x32")  # and has calls held for 50 ms.
        add_one(table, KEYS)
        assert counts(table, KEYS) == {1: len(KEYS)}
        with pytest.raises(paramd.DeadlineExceeded):
            paramd.save(clients, tmp_path / "a", timeout=0.3)
        wait_for(lambda: "whose client has been silent" in clients.daemons[0].log(), "the job to be given up")
        assert paramd.save(clients, tmp_path / "a").tables["t"].step == 1
