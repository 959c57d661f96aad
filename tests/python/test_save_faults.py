"""Bad saves, bad paths and full disks get a clear error, and change nothing."""

import contextlib
import json
import random
import resource
import shutil
import struct
import subprocess
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paramd
from counting import COUNTING, add_one
from harness.crashes import Logged
from harness.tasks import BUILD, wait_for
from saving import VARIABLES, assert_same_state, cluster, make_model, read_tables, state_of, train


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def trained(root):
    """Two daemons that have gone on since the saves `whole` and `changes`."""
    with cluster(2, "--file-root", root) as clients:
        tables = make_model(clients)
        train(tables, 0)
        paramd.save(clients, root / "good/whole")
        train(tables, 1, steps=1)
        paramd.save(clients, root / "good/changes", base=root / "good/whole")
        train(tables, 2)
        paramd.Variable(clients[1], "bias").add(np.ones((2, 3)))
        yield clients


@pytest.fixture
def copy(trained, root):
    shutil.rmtree(root / "copy", ignore_errors=True)
    return shutil.copytree(root / "good", root / "copy")


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def refused(clients, error, match):
    before = state_of(clients)
    with pytest.raises(error, match=match):
        yield
    assert_same_state(state_of(clients), before)
    assert_array_equal(paramd.Variable(clients[1], "bias").read(), VARIABLES["bias"] + 1)


def flip(path, offset, bits=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= bits
    path.write_bytes(data)


def last_part(folder):
    return max(folder.glob("part-*"))


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


DAMAGE = {
    "last row": (lambda at: flip(last_part(at / "changes"), -1), paramd.DataLoss, "damaged"),
    "variable": (lambda at: flip(last_part(at / "changes"), 0), paramd.DataLoss, "damaged"),
    "base's block": (lambda at: flip(min(at.glob("whole/part-*")), 6, 64), paramd.DataLoss, "damaged"),
    "short part": (lambda at: cut(last_part(at / "changes"), 1), paramd.DataLoss, "cut short"),
    "no part": (lambda at: last_part(at / "changes").unlink(), paramd.DataLoss, "lacks .* file part-"),
    "no base": (lambda at: shutil.rmtree(at / "whole"), paramd.DataLoss, "builds on 'whole' beside it"),
    "no manifest": (lambda at: (at / "changes/save.manifest").unlink(), paramd.NotFound, "no complete save"),
    "manifest": (lambda at: flip(at / "changes/save.manifest", 100), paramd.DataLoss, "save.manifest is damaged"),
    "short manifest": (lambda at: cut(at / "changes/save.manifest", 9), paramd.DataLoss, "save.manifest is damaged"),
    "empty manifest": (lambda at: (at / "changes/save.manifest").write_bytes(b""), paramd.DataLoss, "is damaged"),
    "newer": (lambda at: flip(at / "changes/save.manifest", 8, 2), paramd.Unimplemented, "has format 3"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_partial_or_newer_save_is_refused(trained, copy, case):
    damage, error, match = DAMAGE[case]
    damage(copy)
    with refused(trained, error, match):
        paramd.restore(trained, copy / "changes")
    with pytest.raises(error, match=match):
        read_tables(copy / "changes")
        for name in VARIABLES:
            paramd.read_save(copy / "changes").variable(name)


def test_a_manifest_with_a_right_checksum_and_wrong_contents_harms_no_daemon(copy, root):
    path, rng, refusals = copy / "changes/save.manifest", random.Random(0), 0
    original = path.read_bytes()
    with cluster(1, "--file-root", root, "--memory-budget", "300MiB") as alone:
        for _ in range(300):
            message = bytearray(original[16:])
            message[rng.randrange(len(message))] = rng.randrange(256)
            path.write_bytes(original[:12] + struct.pack("<I", zlib.crc32(message)) + message)
            try:
                paramd.restore(alone, copy / "changes")
            except paramd.Error as error:
                assert not isinstance(error, paramd.Unavailable) and "in part" not in str(error)
                refusals += 1
            with contextlib.suppress(paramd.Error):
                read_tables(copy / "changes")
    assert 100 < refusals < 300


def test_what_does_not_fit_the_daemons_is_refused(trained, root):
    whole = root / "good/whole"
    with refused(trained, paramd.FailedPrecondition, "saved with dim 3 and adam, and now has dim 3 and sgd"):
        paramd.restore(trained, whole, tables={"ftrl": "ftrl", "adam": "sgd"})
    with refused(trained, paramd.InvalidArgument, "'sgd' would be restored twice"):
        paramd.restore(trained, whole, tables=["sgd", "sgd"])
    with refused(trained, paramd.FailedPrecondition, "has been replaced"):
        paramd.restore(trained, whole, save_id=1)
    for call in (paramd.restore, paramd.save):
        for kind in ("table", "variable"):
            with refused(trained, paramd.NotFound, f"no {kind} 'absent'"):
                call(trained, whole, **{f"{kind}s": ["absent"]})
        with pytest.raises(TypeError, match="a list of names"):
            call(trained, whole, tables="sgd")
    for value, match in [(np.zeros(6, np.float32), r"shape \[2,3\], and now has \[6\]"), (0, "as float32, and is now")]:
        with cluster(1) as alone:
            paramd.Variable(alone[0], "bias", value)
            with pytest.raises(paramd.FailedPrecondition, match=f"the variable 'bias': it was saved .*{match}"):
                paramd.restore(alone, whole)
            assert state_of(alone) == {}


def test_paths_outside_the_roots_are_refused(trained, root, tmp_path):
    shutil.copytree(root / "good/whole", tmp_path / "a")
    (root / "link").symlink_to(tmp_path)
    before = files_of(tmp_path)
    for location in (tmp_path / "a", root / "link/a", f"{root}/../{tmp_path.name}/a", "s3://bucket/a"):
        for call in (paramd.save, paramd.restore, paramd.inspect_save, paramd.list_saves):
            with refused(trained, paramd.PermissionDenied, "-root"):
                call(trained, location)
    with refused(trained, paramd.Unimplemented, "local files and s3:// paths only"):
        paramd.save(trained, "gs://bucket/a")
    with refused(trained, paramd.InvalidArgument, "location is empty"):
        paramd.save(trained, "")
    assert files_of(tmp_path) == before


def test_a_bad_base_is_refused(trained, copy):
    with refused(trained, paramd.InvalidArgument, "same parent folder"):
        paramd.save(trained, copy / "deeper/a", base=copy / "whole")
    with refused(trained, paramd.NotFound, "its base: .* no complete save"):
        paramd.save(trained, copy / "a", base=copy / "absent")
    shutil.rmtree(copy / "whole")
    paramd.save(trained, copy / "whole")
    with refused(trained, paramd.DataLoss, "its base: .* 'whole' beside it, which is missing or has been replaced"):
        paramd.save(trained, copy / "a", base=copy / "changes")
    assert sorted(path.name for path in copy.iterdir()) == ["changes", "whole"]


def test_a_full_disk_leaves_the_older_save_whole(trained, copy):
    before, pid = files_of(copy), trained.daemons[1].process.pid
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    try:
        with refused(trained, paramd.Error, "cannot write .*part-.*: File too large"):
            paramd.save(trained, copy / "whole")
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert files_of(copy) == before
    (copy / "whole/part-0123456789abcdef-0000.data.new-1").write_text("of a save that was interrupted")
    (copy / "whole/part-of-my-notes").write_text("mine")
    shutil.rmtree(copy / "changes")  # The old parts would stay for it.
    paramd.save(trained, copy / "whole")
    assert len(files_of(copy / "whole")) == 4 and (copy / "whole/part-of-my-notes").exists()
    assert_same_state(read_tables(copy / "whole"), state_of(trained))


def test_daemons_that_do_not_share_the_folder_make_no_save(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    with contextlib.ExitStack() as stack:
        clients = []
        for name in "ab":
            with contextlib.chdir(tmp_path / name):
                clients += stack.enter_context(cluster(1))
        make_model(clients)
        with pytest.raises(paramd.FailedPrecondition, match="all daemons must see the same folder"):
            paramd.save(clients, "relative")
    assert files_of(tmp_path) == {}


def test_a_restore_that_the_log_cannot_take_changes_nothing(trained, root, tmp_path):
    with Logged(tmp_path, simulated=True) as daemon:
        clients = [paramd.Client(daemon.address)]
        train(make_model(clients), 5)
        before = state_of(clients)
        daemon.order("fail-write")
        with pytest.raises(paramd.Error, match="cannot restore .*No space left"):
            paramd.restore(clients, root / "good/whole")
        daemon.order("")
        daemon.crash()
        assert_same_state(state_of(clients), before)


def memory_of(daemon):
    status = subprocess.check_output([BUILD / "bin/paramctl", "status", "--json", "--target", daemon.address])
    return json.loads(status)["memory_bytes"]


def test_a_full_daemon_saves_and_refuses_a_restore_that_does_not_fit(tmp_path):
    with cluster(1, "--memory-budget", "64MiB") as alone:
        table = paramd.EmbeddingTable(alone, "t", 64, **COUNTING)
        with pytest.raises(paramd.ResourceExhausted):
            for start in range(0, 1_000_000, 2000):
                add_one(table, np.arange(start, start + 2000))
        rows = table.stats().rows
        assert paramd.save(alone, tmp_path / "a").tables["t"].rows == rows
        with pytest.raises(paramd.ResourceExhausted, match="cannot restore"):
            paramd.restore(alone, tmp_path / "a")
        assert [info.stats.rows for info in paramd.list_tables(alone)] == [rows]
        for start in range(0, 10_000, 2000):  # A restored table may take a little more than the saved one did.
            table.remove(np.arange(start, start + 2000))
        paramd.save(alone, tmp_path / "a")
        table.delete()
        # The thread that has answered may still be freeing the rows.
        wait_for(lambda: memory_of(alone.daemons[0]) < 8 * 2**20, "the rows to be freed", pause=0.05)
        paramd.restore(alone, tmp_path / "a")
        assert paramd.list_tables(alone)[0].stats.rows == rows - 10_000


@pytest.mark.parametrize("name", ["../../up", "/etc/x", "a b\n\x1b[2J%s%n", "é/\udcff", "x" * 1024])
def test_names_stay_text(tmp_path, name):
    location = tmp_path / "a é%s\n*"
    with cluster(2) as clients, cluster(1) as alone:
        add_one(paramd.EmbeddingTable(clients, name, 2, **COUNTING), np.arange(50))
        paramd.save(clients, location, tables=[name])
        paramd.save(clients, tmp_path / "next", base=location)
        assert [list(info.tables) for info in paramd.list_saves(clients, tmp_path)] == [[name]] * 2
        assert {path.parent for path in files_of(tmp_path)} == {location, tmp_path / "next"}
        paramd.restore(alone, tmp_path / "next")
        assert_same_state(state_of(alone), state_of(clients))
        assert_same_state(read_tables(tmp_path / "next"), state_of(clients))
