"""What "ReadFile" and "MatchingFiles" may reach, and the memory that reading and decoding may take.

op_cases/files.py compares their results with stock, and test_access.py has the ways out of --file-root.
"""

import gzip
import os

import numpy as np
import pytest
import tensorflow as tf

from harness.checkpoints import reset_peak_memory
from harness.differential import Case, Op, outcome
from harness.files import matching_files, read_file
from harness.graphs import tensor_proto
from harness.tasks import SANITIZED, Daemon
from harness.worker import Worker, fails_with

MIB = 1 << 20


@pytest.mark.parametrize("has_root", [False, True])
def test_the_daemons_own_files_are_private(tmp_path, has_root):
    state, config = tmp_path / "state", tmp_path / "paramd.conf"
    config.write_text("threads = 2\n")
    (tmp_path / "rows").write_text("public")
    (tmp_path / "link").symlink_to(state)
    os.link(config, tmp_path / "alias")
    with Daemon.alone("--state-dir", state, "--config", config, *["--file-root", tmp_path] * has_root) as task:
        worker = Worker(task.address)
        (state / "words").write_text("secret\n")
        assert read_file(worker, tmp_path / "rows") == b"public"
        for name in ("state/words", "link/words", "state/../state/lock"):
            with fails_with("PERMISSION_DENIED", "this daemon's --state-dir"):
                read_file(worker, f"{tmp_path}/{name}")
        for name in ("paramd.conf", "alias"):
            with fails_with("PERMISSION_DENIED", "this daemon's --config"):
                read_file(worker, tmp_path / name)
        for pattern in ("state/*", "link/*", "state/words"):
            with fails_with("PERMISSION_DENIED", "this daemon's --state-dir"):
                matching_files(worker, f"{tmp_path}/{pattern}")
        assert matching_files(worker, tmp_path / "*/*") == []
        words = Case(f"{state}/words", f"{tmp_path}/rows", new_vocab_offset=0, num_new_vocab=1)
        assert outcome(worker, Op("GenerateVocabRemapping"), words) == "PERMISSION_DENIED"
        own = f"/proc/{task.process.pid}"
        lock = next(name for name in os.listdir(f"{own}/fd") if os.path.realpath(f"{own}/fd/{name}").endswith("/lock"))
        for path in (f"/proc/self/fd/{lock}", f"/proc/self/root{state}/words"):
            with fails_with("PERMISSION_DENIED", "this daemon's"):
                read_file(worker, path)
        for name in ("environ", "mem"):
            result = outcome(worker, Op("ReadFile"), Case(f"/proc/self/{name}"))
            assert result == "PERMISSION_DENIED" if has_root else result["output0"] == b""


def test_a_root_inside_the_state_directory_is_not_private(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/rows").write_text("public")
    with Daemon.alone("--state-dir", tmp_path, "--file-root", tmp_path / "files") as task:
        assert read_file(Worker(task.address), tmp_path / "files/rows") == b"public"


def test_a_pattern_passes_over_links_that_the_root_refuses(tmp_path):
    root = tmp_path / "root"
    for run, latest in {"good": "v1", "stale": "removed", "moved": tmp_path}.items():
        (root / run / "v1").mkdir(parents=True)
        (root / run / "latest").symlink_to(latest)
    for folder in (root / "good/v1", tmp_path):
        (folder / "rows").touch()
    with Daemon.alone("--file-root", root) as task:
        for rest in ("latest", "latest/rows"):
            assert matching_files(Worker(task.address), f"{root}/*/{rest}") == [f"{root}/good/{rest}"]


def test_a_wildcard_takes_a_whole_character(worker, tmp_path):
    """These are stock's results in a UTF-8 locale, which is what Python makes of the locale C too."""
    for name in ("é.txt", "词.txt"):
        (tmp_path / name).touch()
    assert matching_files(worker, tmp_path / "?.txt") == [f"{tmp_path}/é.txt", f"{tmp_path}/词.txt"]
    assert matching_files(worker, tmp_path / "[词语].txt") == [f"{tmp_path}/词.txt"]


def test_a_pipe_or_a_device_is_refused_at_once(worker, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", "/dev/zero"):
        with fails_with("FAILED_PRECONDITION", "not a regular file"):
            read_file(worker, path)


def test_reading_and_decoding_obey_the_budget(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(1 << 40)
    filled = tensor_proto(np.float32([]))
    filled.tensor_shape.dim[0].size = 1 << 30
    bomb = np.array([gzip.compress(bytes(MIB)) * 2000], object)
    too_large = {
        "ReadFile": Case(f"{tmp_path}/large"),
        "DecodeCompressed": Case(bomb, compression_type="GZIP"),
        "DecodePaddedRaw": Case(["a"] * 100, 1 << 30, out_type=tf.uint8),
        "ParseTensor": Case(np.array(filled.SerializeToString(), object), out_type=tf.float32),
    }
    with Daemon.alone("--memory-budget", "128M") as task:
        worker = Worker(task.address)
        before = reset_peak_memory(task)
        for name, case in too_large.items():
            assert outcome(worker, Op(name), case) == "RESOURCE_EXHAUSTED", name
        assert SANITIZED or task.memory_mb("VmHWM") < before + 48
        fitting = Case(np.array(gzip.compress(bytes(MIB)) * 20, object), compression_type="GZIP")
        assert outcome(worker, Op("DecodeCompressed"), fitting)["output0"].item() == bytes(20 * MIB)
