"""How snapshots delay calls: a sparse load from paramd-bench, without snapshots and with one after another.

    make bench-snapshot ARGS="[--mib N] [--seconds S] [--directory DIR] [--wal MODE] [LOAD...]"

The state is rows of 64 floats and their Adagrad sums, and a call updates 4,096 rows.

    zipf       paramd-bench's `sparse` workload with Zipf ids
    uniform    the worst case for variables: the daemon draws the ids itself, from all rows alike
    embedding  the same on an embedding table, of which each snapshot is a full one

`extra MB` is how far resident memory rose.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

from harness.checkpoints import reset_peak_memory
from harness.snapshots import Durable, Ops
from harness.tasks import BUILD, wait_for

COLUMNS = ["calls/s", "p50 ms", "p99 ms", "max ms", "extra MB", "snapshots", "s each"]
WIDTH, BATCH, WARM_UP = 64, 4096, 2
F32 = {"T": tf.float32}


def zipf(task, rows, folder):
    return ["--workload", "sparse", "--ids", "zipf", "--rows", str(rows)]


def own_graph(rows, folder, add_update):
    g = Ops()
    bounds = g.const(np.int64(0)), g.const(np.int64(rows))
    ids = g.add("RandomUniformInt", g.const([BATCH]), *bounds, T=tf.int32, Tout=tf.int64)
    target = add_update(g, ids, g.const(np.ones((BATCH, WIDTH), np.float32)), g.const(0.01))
    (folder / "graph.pb").write_bytes(g.proto.SerializeToString())
    return ["--graph", folder / "graph.pb", "--target-node", target]


def uniform(task, rows, folder):
    for name in ("table", "sums"):
        g = Ops()
        filled = g.add("Fill", g.const([rows, WIDTH]), g.const(0.1), **F32)
        task.run(g, targets=[g.add("AssignVariableOp", g.variable(name), filled, dtype=tf.float32)])

    def add_update(g, ids, gradients, rate):
        variables = g.variable("table"), g.variable("sums")
        return g.add("ResourceSparseApplyAdagrad", *variables, rate, gradients, ids, Tindices=tf.int64, **F32)

    return own_graph(rows, folder, add_update)


def embedding(task, rows, folder):
    task.on_table("e", "Create", dim=WIDTH, optimizer="adagrad", init_scale=0.0)
    for keys in np.array_split(np.arange(rows), 64):
        task.on_table("e", "Lookup", keys)
    return own_graph(rows, folder, lambda g, *inputs: g.add("HashEmbeddingApply", g.embedding("e"), *inputs))


LOADS = {load.__name__: load for load in (zipf, uniform, embedding)}


def measure(task, flags, takes_snapshots, args):
    command = [BUILD / "bin" / "paramd-bench", "--target", task.address, "--json", *flags]
    command += ["--warmup", str(WARM_UP), "--seconds", str(args.seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as load:
        wait_for(lambda: any(graph.runs > 1 for graph in task.client.ask("ListGraphs").graphs), "the load")
        time.sleep(WARM_UP)
        memory, replies = reset_peak_memory(task), []
        while takes_snapshots and load.poll() is None:
            replies.append(task.snapshot(full=True))
        result = json.loads(load.communicate()[0])
    durations = [reply.seconds for reply in replies if reply.bytes >= args.mib << 20]
    assert load.returncode == 0 and (durations or not takes_snapshots), result
    latencies = [result[f"{name}_us"] / 1000 for name in ("p50", "p99", "max")]
    extra = task.memory_mb("VmHWM") - memory
    return result["calls_per_second"], *latencies, extra, len(durations), statistics.median(durations or [0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, default=2048)
    parser.add_argument("--seconds", type=int, default=15)
    parser.add_argument("--directory", help="where to save; the default is the temporary directory")
    parser.add_argument("--wal", default="sync", help="the daemon's; with the log, each call also waits for the disk")
    parser.add_argument("loads", nargs="*", default=list(LOADS), metavar="LOAD")
    args = parser.parse_args()
    print(f"{'':21}" + "".join(f"{column:>11}" for column in COLUMNS))
    # A long log would start snapshots of its own.
    settings = ["--snapshot-keep", "1", "--wal", args.wal, "--wal-limit", "1TiB"]
    for name in args.loads:
        with (
            tempfile.TemporaryDirectory(dir=args.directory) as folder,
            Durable(f"{folder}/state", *settings) as task,
        ):
            flags = LOADS[name](task, (args.mib << 20) // (2 * WIDTH * 4), Path(folder))
            for label in ("none", "snapshots"):
                row = measure(task, flags, label == "snapshots", args)
                print(f"{name:11}{label:10}" + "".join(f"{figure:11.1f}" for figure in row), flush=True)
            task.kill()


if __name__ == "__main__":
    main()
