"""Measures what docs/performance.md says of narrow rows: their memory, CPU and accuracy.

    PYTHONPATH=client/python:tests/interop $(deploy/python-env torch) tests/python/narrow_figures.py FOLDER

FOLDER is that of torch_adult.py. It fails if bfloat16 takes more than 0.6 of float32's memory, or if an AUC is more
than 0.002 from float32's.
"""

import re
import sys
from pathlib import Path

import numpy as np
import torch

import paramd
import paramd.torch
from harness.tasks import Daemon
from torch_adult import DIM, RATE, Model, auc_of, read, train

DTYPES = ["float32", "bfloat16", "float16"]
ROWS, BATCH, STEPS = 2_000_000, 4096, 500


def resident_bytes(daemon):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[1]) * 1024


def cpu_nanoseconds(daemon):
    return sum(
        int(path.read_text().split()[0]) for path in Path(f"/proc/{daemon.process.pid}/task").glob("*/schedstat")
    )


def measure_cost(dtype):
    """The resident bytes of a row, and the daemon's nanoseconds for a key that is pulled and pushed."""
    with Daemon("--listen", "127.0.0.1:0") as daemon:
        table = paramd.EmbeddingTable(daemon.address, "t", 64, dtype=dtype)
        empty = resident_bytes(daemon)
        for keys in np.array_split(np.arange(ROWS), ROWS // BATCH):
            table.pull(keys)
        full, start, random = resident_bytes(daemon), cpu_nanoseconds(daemon), np.random.default_rng(0)
        for _ in range(STEPS):
            keys = random.integers(ROWS, size=BATCH)
            table.push(keys, table.pull(keys))
        return (full - empty) / ROWS, (cpu_nanoseconds(daemon) - start) / STEPS / BATCH


def measure_aucs(data):
    training, testing, aucs = read(data / "adult.data.gz"), read(data / "adult.test.gz"), {}
    with paramd.start() as daemon:
        for dtype, wire_dtype in [*((dtype, "float32") for dtype in DTYPES), ("bfloat16", "bfloat16")]:
            name, rule = f"{dtype}, {wire_dtype} on the wire", paramd.Adagrad(RATE, initial_accumulator=1e-4)
            options = {"optimizer": rule, "seed": 0, "dtype": dtype, "wire_dtype": wire_dtype}
            model = Model(paramd.torch.Embedding(paramd.EmbeddingTable(daemon.address, name, DIM, **options)))
            train(model, *training)
            aucs[name] = auc_of(model, *testing)
            if dtype == "float32":
                aucs["float32, made plain as int8"] = auc_of(paramd.torch.to_plain(model, "int8"), *testing)
    return aucs


def main(data):
    torch.set_num_threads(1)
    costs, aucs = {dtype: measure_cost(dtype) for dtype in DTYPES}, measure_aucs(data)
    for dtype, (size, cpu) in costs.items():
        print(f"{dtype}: {size:.1f} resident bytes a row ({size / costs['float32'][0]:.3f}), {cpu:.0f} ns a key")
    for name, auc in aucs.items():
        print(f"{name}: AUC {auc:.5f}")
    reference = next(iter(aucs.values()))
    is_accurate = all(abs(auc - reference) <= 0.002 for auc in aucs.values())
    return int(not is_accurate or costs["bfloat16"][0] > 0.6 * costs["float32"][0])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
