"""--allow and --file-root."""

import collections
import contextlib
import ctypes
import http.client
import itertools
import os
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf

from harness.checkpoints import merge, restore, save
from harness.files import matching_files, read_file
from harness.load import DOORS, bench, paramctl
from harness.native import GrpcClient, StarClient
from harness.tasks import PARAMD, ROOT, Daemon, environment, free_addresses
from harness.worker import Worker, fails_with, message

DENIED = "PERMISSION_DENIED"
VALUE = np.float32([1, 2, 3])


def greeting_from(source, address):
    with socket.create_connection(address, 30, (source, 0)) as connection:
        try:
            connection.sendall(b"PDST" + struct.pack("<HH", 1, 1))
            return connection.recv(4)
        except ConnectionError:
            return b""


# ---- --allow ----


def test_a_listed_client_is_served_on_every_door():
    with Daemon.alone("--allow", "10.0.0.0/8, 127.0.0.1") as task:
        for via in DOORS:
            bench(task.address, via, "--workload", "bulk", "--seconds", "0.05")
        star = StarClient(task.address).star_address
        assert (greeting_from("127.0.0.1", star), greeting_from("127.0.0.2", star)) == (b"PDST", b"")
        task.wait_for_log("refused 127.0.0.2 on the Star port")


def test_any_other_is_refused_for_good_before_its_message_is_read():
    with Daemon.alone("--allow", "127.0.0.2/31", "--memory-budget", "64MiB") as task:
        channel = GrpcClient(task.address).channel
        before = task.memory_mb("VmHWM")
        methods = ["/tensorflow.WorkerService/GetStatus", "/tensorflow.WorkerService/RunGraph", "/no.Such/Method"]
        methods += ["/tensorflow.eager.EagerService/CreateContext", "/grpc.health.v1.Health/Check"]
        for method, size in itertools.product(methods, [48 << 20, 0, 0]):
            with fails_with(DENIED, "127.0.0.1 is not in", "--allow"):
                channel.unary_unary(method)(bytes(size), timeout=60)
        assert task.memory_mb("VmHWM") - before < 32
        code, answer = paramctl(task.address, "status")
        assert code == 1 and "--allow" in answer["error"]["message"]
        assert task.log().count("refused 127.0.0.1 on the gRPC port") == 10


def test_the_http_port_has_the_same_list():
    (address,) = free_addresses(1)
    with Daemon.alone("--allow", "127.0.0.2", "--http", address):
        for source, code in [("127.0.0.2", 200), ("127.0.0.1", 403)]:
            with contextlib.closing(http.client.HTTPConnection(address, source_address=(source, 0))) as connection:
                connection.request("GET", "/healthz")
                assert connection.getresponse().status == code


@pytest.mark.parametrize(("allowed", "refused"), [("127.0.0.1", "[::1]"), ("[::1]", "127.0.0.1")])
def test_a_port_that_takes_both_kinds_of_address(allowed, refused):
    with Daemon("--listen", "[::]:0", "--allow", allowed) as task:
        port = task.address.rsplit(":", 1)[1]
        assert paramctl(f"{allowed}:{port}", "status")[1]["path"] == "star"
        with fails_with(DENIED, refused.strip("[]")):
            Worker(f"{refused}:{port}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--allow", "10.0.0.0/8,workers"], "--allow: bad network 'workers'"),
        (["--file-root", "/no/such/folder"], "--file-root: cannot use /no/such/folder"),
        (["--file-root", __file__], "is not a directory"),
        (["--memory-budget", "512"], "memory-budget"),
    ],
)
def test_bad_settings_are_named(flags, cause):
    done = subprocess.run([PARAMD, "--check-config", *flags], capture_output=True, text=True, env=environment())
    assert done.returncode == 2 and cause in done.stderr


# ---- --file-root ----


def read_vocabulary(worker, path):
    graph = worker.graph()
    table = graph.add("AnonymousHashTable", key_dtype=tf.string, value_dtype=tf.int64)
    graph.add("InitializeTableFromTextFileV2", table, graph.const(str(path)), key_index=-2, value_index=-1)
    worker.run_once(graph)


@pytest.fixture(scope="module")
def top(tmp_path_factory, worker):
    """Holds the root, and a checkpoint and a vocabulary outside it."""
    top = tmp_path_factory.mktemp("files").resolve()
    (top / "root" / "real").mkdir(parents=True)
    save(worker, top / "root2" / "c", ["v"], [VALUE])
    (top / "root2" / "words").write_text("secret\n")
    links = {"root/out": "../root2", "root/in": top / "root/real", "root/words": "../root2/words", "door": "root"}
    links |= {"root/dangling": "../absent", "root/loop": "loop"}
    for name, target in links.items():
        (top / name).symlink_to(target)
    return top


@pytest.fixture(scope="module")
def confined(top):
    with Daemon.alone("--file-root", f"{top}/door/") as task:
        yield Worker(task.address)


@pytest.mark.parametrize(
    "path", ["root/c", "door/new/deep/c", "root/in/c", "root/real/../c2", "root/a b/é", "root//./c3"]
)
def test_paths_inside_the_root_work(top, confined, path):
    save(confined, f"file://{top}/{path}_temp/part", ["v"], [VALUE])
    merge(confined, [f"{top}/{path}_temp/part"], f"{top}/{path}")
    assert os.path.exists(f"{top}/{path}.index")
    assert restore(confined, f"{top}/{path}", ["v"], ["float32"])[0].tolist() == [1, 2, 3]


OUTSIDE = ["root2/c", "root/../root2/c", "root/out/c", "root/absent/../../root2/c", "root/out/../c", "root"]
OUTSIDE += ["root/absent/../out/c", "root/dangling/c", "root/loop/c", "root/words", "root/.."]


@pytest.mark.parametrize("path", OUTSIDE)
def test_no_op_leaves_the_root(top, confined, path):
    save(confined, top / "root/own", ["v"], [VALUE])
    before = sorted(top.rglob("*"))
    for attempt in (
        lambda path: save(confined, path, ["v"], [VALUE]),
        lambda path: restore(confined, path, ["v"], ["float32"]),
        lambda path: merge(confined, [top / "root/own"], path),
        lambda path: merge(confined, [path], top / "root/merged"),
        lambda path: read_vocabulary(confined, path),
        lambda path: read_file(confined, path),
        lambda path: matching_files(confined, path),
    ):
        with fails_with(DENIED, f"inside {top}/root,", "--file-root"):
            attempt(f"{top}/{path}")
    assert sorted(top.rglob("*")) == before


def test_no_wildcard_leaves_the_root(top, confined):
    (top / "root/real/words").write_text("public")
    assert read_file(confined, top / "door/in/words") == b"public"
    assert matching_files(confined, top / "door/*/wor?s") == [f"{top}/door/in/words", f"{top}/door/real/words"]
    for pattern in ("root/wor?s", "root/o?t", "root/*/../../root2/*", "root/.?/root2/*"):
        assert matching_files(confined, f"{top}/{pattern}") == []
    for pattern in ("*", "roo?/real/*", "root/out/*", "root/../root2/*", "root*"):
        with fails_with(DENIED, "--file-root"):
            matching_files(confined, f"{top}/{pattern}")


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_the_files_behind_a_prefix_cannot_be_links_to_outside(top, confined, suffix):
    prefix, link = top / "root/linked", top / f"root/linked{suffix}"
    save(confined, prefix, ["v"], [VALUE])
    link.unlink()
    link.symlink_to(top / f"root2/c{suffix}")
    with fails_with(DENIED, "--file-root"):
        restore(confined, prefix, ["v"], ["float32"])
    outside = link.read_bytes()
    save(confined, prefix, ["other"], [-VALUE])
    assert (top / f"root2/c{suffix}").read_bytes() == outside


@contextlib.contextmanager
def swapping(first, second):
    """Exchanges two names, atomically and over and over."""
    done = threading.Event()
    libc, at_cwd, exchange = ctypes.CDLL(None), -100, 2

    def swap():
        while not done.wait(0.00002):
            libc.renameat2(at_cwd, bytes(first), at_cwd, bytes(second), exchange)

    thread = threading.Thread(target=swap)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_link_that_is_swapped_in_after_the_check_does_not_pass(top, confined, worker):
    inside, outside = top / "root/swapped", top / "beyond"
    for folder, value, words in [(inside, VALUE, "a\n"), (outside, -VALUE, "a line that is followed by none\n\n")]:
        save(worker, folder / "c", ["v"], [value])
        (folder / "words").write_text(words)
    save(worker, outside / "part", ["v"], [-VALUE])
    (top / "root/swapped-link").symlink_to(outside)

    def outside_state():
        return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in [outside, *outside.rglob("*")]}

    def restore_inside():
        assert restore(confined, inside / "c", ["v"], ["float32"])[0].tolist() == VALUE.tolist()

    def save_and_merge():
        save(confined, inside / "part", ["v"], [VALUE])
        merge(confined, [inside / "part"], inside / "new/merged")

    before, outcomes = outside_state(), collections.Counter()
    with swapping(inside, top / "root/swapped-link"):
        for attempt in [restore_inside, save_and_merge, lambda: read_vocabulary(confined, inside / "words")] * 300:
            try:
                attempt()
            except grpc.RpcError as error:
                assert error.code().name != "DATA_LOSS" and "it is empty" not in error.details(), "it read outside"
                outcomes[error.code().name] += 1
    assert outside_state() == before and outcomes[DENIED]


def test_a_root_that_is_made_anew_is_still_the_root(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    with Daemon.alone("--file-root", root) as task:
        root.rmdir()
        save(Worker(task.address), root / "model/c", ["v"], [VALUE])
    assert (root / "model/c.index").exists()


@pytest.mark.parametrize("state", ["root/../new/state", "root/link/new/state"])
def test_the_daemons_state_may_lie_outside_the_root(tmp_path, state):
    (tmp_path / "root").mkdir()
    (tmp_path / "root/link").symlink_to(tmp_path)
    with Daemon.alone("--file-root", tmp_path / "root", "--state-dir", f"{tmp_path}/{state}") as task:
        assert paramctl(task.address, "snapshot")[0] == 0
    assert (tmp_path / "new/state/checkpoint").exists()


@pytest.mark.parametrize(("root", "code"), [("/tmp", 2), ("/", 0)])
def test_a_root_needs_openat2(root, code):
    subprocess.run([ROOT / "deploy/install-packages", "network-tests"], check=True)
    command = [sys.executable, Path(__file__).with_name("harness") / "without.py", "openat2"]
    command += [PARAMD, "--check-config", "--file-root", root]
    done = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert done.returncode == code and ("needs Linux 5.6" in done.stderr) == bool(code)


def test_profiles_stay_inside_the_root(top, confined):
    def profile(folder):
        request = message("ProfileRequest", repository_root=str(top / folder), session_id="s", duration_ms=1)
        confined.channel.unary_unary("/tensorflow.ProfilerService/Profile")(request.SerializeToString(), timeout=60)

    profile("root")
    with fails_with(DENIED, "--file-root"):
        profile("root/out")
    assert [*(top / "root").glob("s/*.xplane.pb")] and not (top / "root2/s").exists()


def test_a_relative_path_starts_from_the_daemons_directory(top, confined):
    with fails_with(DENIED):
        save(confined, "c", ["v"], [VALUE])
    (top / "root/own-words").write_text("a\n")
    read_vocabulary(confined, os.path.relpath(top / "root/own-words"))


def test_beyond_loopback_files_need_the_flag(top):
    with Daemon("--listen", "0.0.0.0:0", "--allow", "127.0.0.1") as task:
        assert "has no --file-root" in task.log()
        worker = Worker(task.address.replace("0.0.0.0", "127.0.0.1"))
        with fails_with(DENIED, "beyond loopback", "--file-root"):
            save(worker, top / "root/far", ["v"], [VALUE])
        with fails_with(DENIED, "--file-root"):
            read_vocabulary(worker, top / "root2/words")
    with Daemon("--listen", "0.0.0.0:0", "--allow", "127.0.0.1", "--file-root", top / "root") as task:
        assert "warning" not in task.log()
        save(Worker(task.address.replace("0.0.0.0", "127.0.0.1")), top / "root/far", ["v"], [VALUE])


@pytest.mark.parametrize("flag", ["--local-users=all", "--allow=uid:4242,default", "--allow=127.0.0.1"])
def test_serving_other_users_files_need_the_flag(top, flag):
    with Daemon.alone(flag) as task:
        assert "has no --file-root" in task.log()
        with fails_with(DENIED, "other users", "--file-root"):
            read_vocabulary(Worker(task.address), top / "root2/words")


def test_every_port_honours_a_loopback_address():
    with Daemon("--listen", "127.0.0.2:0") as task:
        process = Path(f"/proc/{task.process.pid}")
        own = {os.readlink(descriptor) for descriptor in (process / "fd").iterdir()}
        rows = [line.split() for kind in ("tcp", "tcp6") for line in (process / "net" / kind).read_text().splitlines()]
        hosts = [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
        assert [host.removeprefix("0000000000000000FFFF0000") for host in hosts] == ["0200007F"] * 2
        assert "listening on 127.0.0.2:" in task.log()
