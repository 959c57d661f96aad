"""Daemons with a state directory, and state whose right value is known."""

import contextlib
import itertools
import random
import threading
import time

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from harness.graphs import Graph, dtype_of
from harness.native import GrpcClient
from harness.tasks import PARAMD, Daemon, Process, wait_for

NO_LOG = ("--wal", "off")  # A crash then takes a daemon back to its last snapshot.


class Ops(Graph):
    """A graph for paramd.v1."""

    def __init__(self):
        super().__init__(None)

    def add(self, op, /, *inputs, device="/device:CPU:0", **options):
        return super().add(op, *inputs, device=device, **options)

    def feed(self, name, dtype):
        return self.add("Placeholder", name=name, dtype=dtype)

    def embedding(self, name):
        return self.add("HashEmbeddingHandle", shared_name=AttrValue(s=name.encode()))


def _listening(flags):
    return flags if "--cluster" in flags else ["--listen", "127.0.0.1:0", *flags]


class Durable(Daemon):
    """A daemon with a client. It takes no snapshots on a timer unless the flags say so."""

    def __init__(self, directory, *flags):
        timer = [] if "--snapshot-interval" in flags else ["--snapshot-interval", "off"]
        super().__init__(*_listening(flags), "--state-dir", directory, *timer)
        self.client = GrpcClient(self.address)

    def snapshot(self, **fields):
        return self.client.ask("Snapshot", **fields)

    def run(self, graph, fetches=(), targets=()):
        """Runs the graph once, and leaves it unregistered."""
        handle = self.client.register(graph, fetches=fetches, targets=targets)
        results = self.client.run(handle)
        self.client.ask("DeregisterGraph", handle=handle)
        return [results[name if ":" in name else f"{name}:0"] for name in fetches]

    def assign(self, **values):
        g = Ops()
        targets = [
            g.add("AssignVariableOp", g.variable(name, dtype_of(value)), g.const(value), dtype=dtype_of(value))
            for name, value in values.items()
        ]
        self.run(g, targets=targets)

    def read(self, name, dtype=tf.float32):
        g = Ops()
        return self.run(g, [g.add("ReadVariableOp", g.variable(name, dtype), dtype=dtype)])[0]

    def on_table(self, name, op, *inputs, outputs=0, **attrs):
        """Runs HashEmbedding`op` on constants."""
        g, fields = Ops(), {int: "i", float: "f", str: "s", bool: "b"}
        values = {k: AttrValue(**{fields[type(v)]: v.encode() if isinstance(v, str) else v}) for k, v in attrs.items()}
        node = g.add(f"HashEmbedding{op}", g.embedding(name), *map(g.const, inputs), **values)
        return self.run(g, [f"{node}:{i}" for i in range(outputs)], [node])

    def table_stats(self, name):
        rows, candidates, _, step = self.on_table(name, "Stats", outputs=4)
        return {"rows": int(rows), "candidates": int(candidates), "step": int(step)}

    def table_rows(self, name):
        """Maps each key to its values and optimizer state."""
        rows, cursor = {}, np.int64(0)
        while cursor >= 0:
            keys, values, state, cursor = self.on_table(name, "Export", cursor, np.int64(100_000), outputs=4)
            rows |= dict(zip(keys.tolist(), np.hstack([values, state]).tolist()))
        return rows


def refusal(*flags, code=1):
    """The log of a daemon that must not start."""
    task = Process([PARAMD, *_listening(flags)])
    try:
        assert task.process.wait(60) == code, task.log()
    finally:
        task.kill()
    assert "Sanitizer" not in task.log() and "runtime error" not in task.log(), task.log()
    return task.log()


def folders(directory):
    return sorted(path.name.removeprefix("snapshot-").lstrip("0") for path in directory.glob("snapshot-*"))


def shard_of(keys, count):
    """pd_key_shard."""
    x = keys.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return ((x ^ x >> np.uint64(31)) >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)


class Training:
    """Steps of a sparse update of a variable and its slot, a dense one, and one of an embedding table that evicts.

    Each of the three has a count of its updates, from which its whole value follows.
    """

    ROWS, WIDTH, BATCH, STRIDE = 16_384, 16, 512, 7919
    NEW_KEYS, WINDOW, MAX_AGE = 16, 64, 200

    def __init__(self, task):
        self.task, g, f64 = task, Ops(), tf.float64
        one, index = g.const(np.float64(1)), {"T": f64, "Tindices": tf.int64}
        variables = [g.variable(name, f64) for name in ("table", "slot")]
        gradient = g.add("Fill", g.const([self.BATCH, self.WIDTH]), one, T=f64)
        sparse = g.add("ResourceSparseApplyMomentum", *variables, one, gradient, g.feed("ids", tf.int64), one, **index)
        ones = g.add("Fill", g.const([100_000]), one, T=f64)
        dense = g.add("AssignAddVariableOp", g.variable("dense", f64), ones, f"^{sparse}", dtype=f64)
        inputs = g.feed("keys", tf.int64), g.const(-np.ones((self.WINDOW, 4), np.float32)), g.const(1.0)
        last = g.add("HashEmbeddingApply", g.embedding("e"), *inputs, f"^{dense}")
        self.graph, self.target = g, last

    def initialise(self):
        zeros = np.zeros((self.ROWS, self.WIDTH))
        self.task.assign(table=zeros, slot=zeros, dense=np.zeros(100_000))
        self.task.on_table("e", "Create", dim=4, init_scale=0.0, max_age=self.MAX_AGE)
        self.handle = self.task.client.register(self.graph, ["ids", "keys"], targets=[self.target])

    def _ids(self, positions):
        return positions * self.STRIDE % self.ROWS

    def step(self, counts):
        ids = self._ids(counts[0] * self.BATCH + np.arange(self.BATCH))
        self.task.client.run(self.handle, {"ids": ids, "keys": counts[2] * self.NEW_KEYS + np.arange(self.WINDOW)})

    def check_variables(self, read):
        """Returns the first two counts."""
        table, slot, dense = map(read, ("table", "slot", "dense"))
        sparse_count = int(slot[:, 0].sum()) // self.BATCH
        laps, rest = divmod(sparse_count * self.BATCH, self.ROWS)
        hits = np.full((self.ROWS, 1), laps)
        hits[self._ids(np.arange(rest))] += 1
        assert (slot == hits).all() and (table == -hits * (hits + 1) / 2).all() and (dense == dense[0]).all()
        return sparse_count, int(dense[0])

    def check(self):
        """Returns the counts."""
        self.task.on_table("e", "Sweep")
        count, expected = self.task.table_stats("e")["step"], {}
        span = self.WINDOW // self.NEW_KEYS
        for group in range(max(count - self.MAX_AGE - 1, 0), count + span - 1 if count else 0):
            hits = min(group, count - 1) - max(group - span + 1, 0) + 1
            expected |= dict.fromkeys(range(group * self.NEW_KEYS, (group + 1) * self.NEW_KEYS), [hits] * 4)
        assert self.task.table_rows("e") == expected
        return np.array([*self.check_variables(lambda name: self.task.read(name, tf.float64)), count])


def _train_until_killed(training, counts, rng):
    """Returns how many steps a completed snapshot is known to hold, and how many may have run."""
    task, progress = training.task, {"done": 0, "saved": 0}

    def train():
        with contextlib.suppress(grpc.RpcError):
            for step in itertools.count():
                training.step(counts + step)
                progress["done"] = step + 1

    def save():
        with contextlib.suppress(grpc.RpcError):
            while True:
                done = progress["done"]
                task.snapshot()
                progress["saved"] = done

    threads = [threading.Thread(target=train), threading.Thread(target=save)]
    for thread in threads:
        thread.start()
    if not counts.any():  # so that every later round has something to lose, however slow the disk
        wait_for(lambda: progress["saved"], "a snapshot of the training")
    time.sleep(rng.uniform(0, 0.4))
    if rng.random() < 0.2:
        task.process.terminate()
        time.sleep(rng.uniform(0, 0.05))
    task.kill()
    for thread in threads:
        thread.join()
    assert "failed" not in task.log(), task.log()
    return progress["saved"], progress["done"] + 1


def crash_rounds(directory, rounds, seed=0):
    """Kills a daemon that trains and saves, and checks what comes back. Returns how often it died in mid-snapshot."""
    rng, flags, interrupted = random.Random(seed), ["--snapshot-interval", "10ms", "--snapshot-keep", "2", *NO_LOG], 0
    with Durable(directory) as task:
        training = Training(task)
        training.initialise()
    counts, fewest, most = np.zeros(3, np.int64), 0, 0
    for left in range(rounds, -1, -1):
        training.check_variables(tf.train.load_checkpoint(str(directory)).get_tensor)
        if rng.random() < 0.2:
            starting = Process([PARAMD, *_listening(flags), "--state-dir", directory])
            time.sleep(rng.uniform(0, 0.04))
            starting.kill()
        with Durable(directory, *flags) as training.task:
            assert "damaged" not in training.task.log(), training.task.log()
            kept = training.check() - counts
            assert fewest <= kept.min() and kept.max() <= most, (fewest, kept, most)
            assert kept[0] - kept[1] in (0, 1), "the variables are not of one moment"
            counts += kept
            if left:
                fewest, most = _train_until_killed(training, counts, rng)
                interrupted += any(directory.glob("*.partial"))
    assert counts.min() > 0 and not any(directory.glob("*.partial")) and len(folders(directory)) <= 3
    return interrupted


@contextlib.contextmanager
def resharded(sources, directory, count, *more_flags):
    """Gives `count` daemons that have taken over from these state directories. Their own are in `directory`."""
    flags = [*more_flags, "--restore-from", ",".join(map(str, sources)), "--reshard"]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Durable(directory / str(i), *flags, f"{i}/{count}")) for i in range(count)]
