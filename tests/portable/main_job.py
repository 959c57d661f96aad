"""Trains a table, saves it and restores it, with the installed package and the programs in the given folder."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import paramd

programs = Path(sys.argv[1]).resolve()


def train(table):
    """Each row learns to be its own key."""
    keys = np.arange(100)
    for _ in range(50):
        table.push(keys, table.pull(keys) - keys[:, np.newaxis])
    rows = table.pull(keys)
    assert np.allclose(rows, keys[:, np.newaxis], atol=1e-3)
    return keys, rows


train(paramd.EmbeddingTable(paramd.start().connect(), "items", 8, optimizer=paramd.SGD(0.5)))

with tempfile.TemporaryDirectory() as folder:
    command = [programs / "paramd", "--listen", "127.0.0.1:0", "--file-root", folder]
    daemon = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        address = next(found[1] for line in daemon.stderr if (found := re.search(r"listening on (\S+)", line)))
        table = paramd.EmbeddingTable([address], "items", 8, optimizer=paramd.SGD(0.5))
        keys, rows = train(table)
        paramd.save([address], f"{folder}/monday")
        table.push(keys, np.ones_like(rows))
        paramd.restore([address], f"{folder}/monday")
        assert np.array_equal(table.pull(keys), rows)

        assert b"items" in subprocess.check_output([programs / "paramctl", "--target", address, "tables"])
        load = subprocess.check_output([programs / "paramd-bench", "--target", address, "--seconds", "0.1", "--json"])
        assert json.loads(load.splitlines()[0])["calls"] > 0
    finally:
        daemon.terminate()
        daemon.communicate()
    assert daemon.returncode == 0
