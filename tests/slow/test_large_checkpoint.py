"""A tensor whose size and offsets do not fit 32 bits. Needs 10 GB of memory and 5 GB of disk.

Run with `tests/run-pytest tests/slow`.
"""

import tempfile

import pytest

from harness.checkpoints import Table, reset_peak_memory, restore
from harness.tasks import Daemon, Stock
from harness.worker import Worker

ROWS, WIDTH = 4_200_000, 256
MARKED = [0, 2**21 - 1, 2**21, 2**22 - 1, 2**22, ROWS - 1]  # at both ends, and around 2 and 4 GiB


@pytest.mark.parametrize(("writer", "reader"), [(Daemon, Stock), (Stock, Daemon)])
def test_a_table_of_over_4_gib_is_exchanged(writer, reader):
    with tempfile.TemporaryDirectory() as directory:
        prefix = f"{directory}/c"
        with writer.alone() as task:
            worker = Worker(task.address)
            table = Table(worker, [ROWS, WIDTH])
            for index, row in enumerate(MARKED):
                worker.run_once(table.adding_to_rows([row], index + 1.0))
            before = reset_peak_memory(task)
            worker.run(worker.register(table.saving(prefix)), timeout=900)
            assert writer is Stock or task.memory_mb("VmHWM") - before < 64
        with reader.alone() as task:
            worker = Worker(task.address)
            table = Table(worker, [1])
            worker.run(worker.register(table.restoring(prefix)), timeout=900)
            assert table.rows([*MARKED, 1]).tolist() == [[value] * WIDTH for value in (2, 3, 4, 5, 6, 7, 1)]
            if reader is Daemon:
                (tail,) = restore(worker, prefix, ["table"], ["float32"], [f"{ROWS} {WIDTH} {ROWS - 2},2:9,1"])
                assert tail.tolist() == [[1], [7]]
