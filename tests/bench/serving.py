"""What reading from a follower costs beside Valkey's MGET, and how soon a follower shows an update.

    make bench-serving ARGS="[reads] [lag] [--rounds N]"

reads   One client in C reads Zipf ids from 26 tables, one call at a time. Rounds alternate between a follower, Valkey
        and a bare TCP echo of as many bytes. The follower goes on polling its source meanwhile.
lag     Workers train all 26 tables as fast as they can, while a probe changes a row and reads it from the follower
        until it shows. The source is two daemons, and then a replicated cluster of three.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import socket
import subprocess
import time

import numpy as np

import paramd
import results
from harness.members import Cluster
from harness.tasks import BUILD, ROOT, Daemon, Process, free_addresses
from tables import cpu_seconds, make_batches

TABLES, ROWS, DIM = 26, 100_000, 16
CALLS_BY_BATCH = {1: 5000, 256: 200}
TRAINERS, TRAINING_BATCH, PROBES = 2, 2048, 100


class Workload(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_long) for name in ("tables", "batch", "dim", "calls")),
        *((name, ctypes.c_void_p) for name in ("ids", "out", "nanoseconds")),
    ]


def rows_of(table):
    return np.random.default_rng(table).standard_normal((ROWS, DIM), np.float32)


def fill(source):
    tables = [paramd.EmbeddingTable(source, f"table{n}", DIM, optimizer=paramd.Adagrad(0.1)) for n in range(TABLES)]
    for number, table in enumerate(tables):
        table.assign(np.arange(ROWS), rows_of(number))
    return tables


# ---- Reads ----


def without_delay(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def start_echo(library):
    """Forks the server, so call it before the first paramd client exists."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = without_delay(socket.create_connection(listener.getsockname()))
        far = without_delay(listener.accept()[0])
    if not (pid := os.fork()):
        near.close()
        library.serve_echo(far.fileno())
        os._exit(0)
    far.close()
    return pid, near


def start_valkey(stack):
    """Returns its process id and a connection, once it has all rows."""
    program = subprocess.run([ROOT / "deploy/valkey"], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    host, port = free_addresses(1)[0].split(":")
    valkey = Process([program, "--bind", host, "--port", port, "--save", "", "--appendonly", "no"])
    stack.callback(valkey.kill)
    valkey.wait_for_log("Ready to accept connections")
    print("Valkey", valkey.wait_for_log(r"version=([\d.]+)")[1])
    connection = without_delay(socket.create_connection((host, int(port))))
    heads = b"$8\r\n", b"\r\n$%d\r\n" % (DIM * 4), b"\r\n"
    pair = np.dtype([("a", "S4"), ("key", "<i8"), ("b", f"S{len(heads[1])}"), ("row", "<f4", DIM), ("c", "S2")])
    pairs = np.zeros(ROWS, pair)
    pairs["a"], pairs["b"], pairs["c"] = heads
    for table in range(TABLES):
        pairs["key"], pairs["row"] = table << 32 | np.arange(ROWS), rows_of(table)
        connection.sendall(b"*%d\r\n$4\r\nMSET\r\n" % (2 * ROWS + 1) + pairs.tobytes())
        assert connection.recv(5, socket.MSG_WAITALL) == b"+OK\r\n"
    return valkey.process.pid, connection


def zipf_ids(random, *shape):
    shares = np.cumsum(np.arange(1, ROWS + 1) ** -1.05)
    return np.searchsorted(shares, random.random(shape) * shares[-1]) * 2654435761 % ROWS


def measure_reads(servers, batch, rounds):
    """The first round warms up. Each has new ids, the same for all servers."""
    calls, random = CALLS_BY_BATCH[batch], np.random.default_rng(batch)
    costs, times = np.zeros((len(servers), rounds + 1, 2)), np.zeros((len(servers), rounds + 1, calls), np.int64)
    for round_ in range(rounds + 1):
        ids, outs = zipf_ids(random, calls, TABLES, batch), np.ones((len(servers), TABLES, batch, DIM), np.float32)
        for index, (read, pid, fd) in enumerate(servers.values()):
            arrays = ids, outs[index], times[index, round_]
            work = Workload(TABLES, batch, DIM, calls, *(array.ctypes.data for array in arrays))
            before = cpu_seconds(pid)
            assert read(fd, ctypes.byref(work)) == 0
            costs[index, round_] = (cpu_seconds(pid) - before) / calls * 1e6
        np.testing.assert_array_equal(outs[0], outs[1])
    saved = [{} for _ in range(rounds)]
    for name, cost, nanoseconds in zip(servers, costs[:, 1:], times[:, 1:]):
        (client, server), (p50, p99) = np.median(cost, axis=0), np.percentile(nanoseconds, [50, 99]) / 1000
        server_share = np.median(cost[:, 1] / costs[1, 1:, 1])
        share = np.median(cost.sum(axis=1) / costs[1, 1:].sum(axis=1))
        print(
            f"batch {batch:3} {name:8} CPU: server {server:6.1f} us, client {client:5.1f} us; of Valkey's: server"
            f" {server_share:.2f}, both {share:.2f}; p50 {p50:5.0f} us, p99 {p99:5.0f} us",
            flush=True,
        )
        for figures, cost_of_round, latencies in zip(saved, cost, nanoseconds):
            figures |= {name: cost_of_round.sum(), f"{name} p99": np.percentile(latencies, 99) / 1000}
    results.save("serving", f"batch{batch}", saved)


def compare_reads(rounds):
    library = ctypes.CDLL(str(BUILD / "bin/serving-clients.so"))
    echo_pid, echo = start_echo(library)
    with contextlib.ExitStack() as stack:
        valkey_pid, valkey = start_valkey(stack)
        source = stack.enter_context(Daemon.alone())
        fill(source.address)
        follower = stack.enter_context(Daemon.alone("--follow", source.address))
        assert library.open_follower(follower.address.encode(), ctypes.c_long(TABLES)) == 0
        servers = {
            "follower": (library.read_follower, follower.process.pid, 0),
            "Valkey": (library.read_valkey, valkey_pid, valkey.fileno()),
            "echo": (library.read_echo, echo_pid, echo.fileno()),
        }
        for batch in CALLS_BY_BATCH:
            measure_reads(servers, batch, rounds)


# ---- Lag ----


def train(tables, steps, stop):
    group = paramd.TableGroup(tables)
    batches, gradients = make_batches(TABLES, ROWS, DIM, TRAINING_BATCH)
    while not stop.is_set():
        ids = list(batches[steps.value % len(batches)])
        group.pull(ids)
        group.push(ids, list(gradients))
        steps.value += 1


def probe(tables, copies):
    """The seconds from each answered change until the follower shows it."""
    delays, random = [], np.random.default_rng(0)
    for number in range(PROBES):
        time.sleep(random.uniform(0, 0.1))
        key, row = [-1 - number], np.full((1, DIM), number + 1, np.float32)
        tables[number % TABLES].assign(key, row)
        start = time.monotonic()
        while not np.array_equal(copies[number % TABLES].pull(key), row):
            assert time.monotonic() - start < 60, "the follower has not shown a change for a minute"
            time.sleep(0.002)
        delays.append(time.monotonic() - start)
    return delays


def measure_lag(label, source):
    tables, context = fill(source), multiprocessing.get_context("spawn")
    with Daemon.alone("--follow", ",".join(source)) as follower:
        start = time.monotonic()
        copies = [paramd.EmbeddingTable.open(follower.address, table.name, read_only=True) for table in tables]
        print(f"{label}: ready after {time.monotonic() - start:.1f} s with {TABLES * ROWS:,} rows")
        counts, stop = [context.Value("q", 0) for _ in range(TRAINERS)], context.Event()
        trainers = [context.Process(target=train, args=(tables, count, stop), daemon=True) for count in counts]
        for trainer in trainers:
            trainer.start()
        while not all(count.value for count in counts):
            assert all(trainer.is_alive() for trainer in trainers)
            time.sleep(0.05)
        start, before = time.monotonic(), sum(count.value for count in counts)
        delays = probe(tables, copies)
        rate = (sum(count.value for count in counts) - before) * TABLES * TRAINING_BATCH / (time.monotonic() - start)
        stop.set()
        for trainer in trainers:
            trainer.join()
        print(
            f"{label}: while {rate / 1e6:.1f} million ids a second are trained, an update shows after"
            f" {np.median(delays) * 1000:.0f} ms at the median, and {max(delays) * 1000:.0f} ms at most",
            flush=True,
        )


def compare_lags():
    with Daemon.alone() as first, Daemon.alone() as second:
        measure_lag("two daemons", [first.address, second.address])
    with Cluster(3, has_state=False) as cluster:
        cluster.wait_until_settled()
        measure_lag("a cluster", cluster.addresses)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["reads", "lag"], help="reads lag")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if "reads" in args.parts:
        compare_reads(args.rounds)
    if "lag" in args.parts:
        compare_lags()


if __name__ == "__main__":
    main()
