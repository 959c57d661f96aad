"""How fast saves are written and restored, and the longest call during one.

    make bench-saves ARGS="[--rows N] [--directory DIR]"

Two daemons hold a table of 64 floats with Adagrad. The rates are of idle daemons, and a restore is onto three new
ones. For the longest call, one client pushes 1,024 uniform keys at a time in a closed loop.
"""

import argparse
import contextlib
import struct
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import paramd
from harness.s3 import Bucket, Minio, s3_environment
from harness.tasks import Daemon

DIM, BATCH = 64, 1024


@contextlib.contextmanager
def daemons(count, flags, env):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Daemon.alone(*flags, env=env)).address for _ in range(count)]


def seconds_of(work):
    started = time.monotonic()
    work()
    return time.monotonic() - started


def report_calls(what, table, rows, work):
    rng, stop = np.random.default_rng(0), threading.Event()
    gradients = np.ones((BATCH, DIM), np.float32)

    def push():
        times = []
        while not stop.is_set():
            keys = rng.integers(rows, size=BATCH)
            times.append(seconds_of(lambda keys=keys: table.push(keys, gradients)))
        return times

    with ThreadPoolExecutor(1) as thread:
        pushing = thread.submit(push)
        try:
            work()
        finally:
            stop.set()
    p50, p99, longest = np.percentile(pushing.result(), [50, 99, 100]) * 1e3
    print(f"  {what}: p50 {p50:.1f} ms, p99 {p99:.1f} ms, longest {longest:.0f} ms", flush=True)


def die_in_mid_push(table):
    """Sends a push to the first shard only; see proto/paramd/v1/tables.proto."""
    entry = struct.pack("<8Qq7Ifd", table.id, 0, 0, 0, 0, 77, 1, 1, 0, 0, 2, DIM, 1, 0, 0, 0, 1.0, 1.0)
    feeds = {"call": b"\x08\x03", "entries": entry, "names": b"t"}
    table.clients[0].open("tables").run({name: np.frombuffer(feed, np.uint8) for name, feed in feeds.items()})


def measure(folder, rows, flags=(), env=None):
    location = f"{folder}/save"
    with daemons(2, flags, env) as addresses:
        table = paramd.EmbeddingTable(addresses, "t", DIM, optimizer=paramd.Adagrad(0.1))
        for start in range(0, rows, 50_000):
            table.pull(np.arange(start, min(start + 50_000, rows)))
        seconds = seconds_of(lambda: paramd.save(addresses, location))
        megabytes = paramd.inspect_save(addresses, location).bytes / 1e6
        print(f"  saved {megabytes:.0f} MB at {megabytes / seconds:.0f} MB/s", flush=True)
        report_calls("no save", table, rows, lambda: time.sleep(5))
        report_calls("during 3 saves", table, rows, lambda: [paramd.save(addresses, location) for _ in range(3)])
        die_in_mid_push(table)
        report_calls("during a save after a client's death", table, rows, lambda: paramd.save(addresses, location))
    with daemons(3, flags, env) as addresses:
        print(f"  restored at {megabytes / seconds_of(lambda: paramd.restore(addresses, location)):.0f} MB/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--directory", help="on the disk to be measured (default: the system's for temporary files)")
    options = parser.parse_args()
    print("a folder")
    with tempfile.TemporaryDirectory(dir=options.directory) as folder:
        measure(folder, options.rows)
    print("MinIO on loopback")
    with Minio(is_large=True) as minio:
        url = Bucket(minio).url
        measure(url, options.rows, ["--s3-root", url], s3_environment(minio.address))


if __name__ == "__main__":
    main()
