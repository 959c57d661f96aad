"""Saving and restoring one table: stock TensorFlow and paramd, in turn, in one run.

    make bench-checkpoint ARGS="[--mib N] [--rounds N] [--directory DIR] [dense] [sparse]"

A sparse table has had a sparse update, and a dense one has not. paramd's save returns once the files are on the disk
and stock's does not wait, so `save+sync` adds an fsync of the files to both. `restore` reads from the page cache, and
`cold restore` after the files were dropped from it. `extra MB` is how far resident memory rose during a save.
"""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import results
from harness.checkpoints import Table, reset_peak_memory
from harness.tasks import Daemon, Stock
from harness.worker import Worker

COLUMNS = ["save s", "save+sync s", "save CPU s", "extra MB", "restore s", "cold restore s"]


def seconds_of(action):
    start = time.monotonic()
    action()
    return time.monotonic() - start


def for_each_file(directory, action):
    for path in Path(directory).iterdir():
        with path.open("rb") as file:
            action(file.fileno())


def measure(task, table, directory):
    def timed(graph):
        handle = table.worker.register(graph)
        return seconds_of(lambda: table.worker.run(handle, timeout=900))

    memory, cpu = reset_peak_memory(task), task.cpu_seconds()
    save = timed(table.saving(f"{directory}/c"))
    cpu, memory = task.cpu_seconds() - cpu, task.memory_mb("VmHWM") - memory
    sync = seconds_of(lambda: for_each_file(directory, os.fsync))
    restore = timed(table.restoring(f"{directory}/c"))
    for_each_file(directory, lambda file: os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED))
    return save, save + sync, cpu, memory, restore, timed(table.restoring(f"{directory}/c"))


def compare(kind, args):
    measured = {"stock": [], "paramd": []}
    with contextlib.ExitStack() as stack:
        tasks = [stack.enter_context(server.alone()) for server in (Stock, Daemon)]
        tables = [Table(Worker(task.address), [args.mib * 4096, 64]) for task in tasks]
        for _ in range(args.rounds):
            for rounds, task, table in zip(measured.values(), tasks, tables):
                if kind == "sparse":
                    table.worker.run_once(table.adding_to_rows([0]))
                with tempfile.TemporaryDirectory(dir=args.directory) as directory:
                    rounds.append(measure(task, table, directory))
    for name, rounds in measured.items():
        results.save("checkpoint", f"{kind}-{name}", (dict(zip(COLUMNS, figures)) for figures in rounds))
        print(f"{kind:7}{name:7}" + "".join(f"{value:16.2f}" for value in np.median(rounds, axis=0)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=["dense", "sparse"], help="dense sparse")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--directory", help="where to save; the default is the temporary directory")
    args = parser.parse_args()
    print(f"{'medians':14}" + "".join(f"{column:>16}" for column in COLUMNS))
    for kind in args.kinds:
        compare(kind, args)


if __name__ == "__main__":
    main()
