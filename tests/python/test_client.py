"""Graphs, futures, variables, the local daemon, and the client's life in threads and processes."""

import ctypes
import gc
import os
import pickle
import re
import signal
import subprocess
import sys
import textwrap
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paramd
from harness.tasks import ROOT, wait_for
from paramd import _library


def run_python(source, *arguments, wrapper=()):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "client/python")}
    command = [*wrapper, sys.executable, "-Bc", textwrap.dedent(source), *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def echo(client, dtype):
    graph = paramd.Graph()
    graph.op("Identity", graph.placeholder("x", dtype), name="y", T=np.dtype(dtype))
    return client.register(graph, feeds="x", fetches="y")


@pytest.fixture
def queue(client, request):
    """A graph that enqueues the feed "x", and one that waits to dequeue it as "item"."""
    graph, types = paramd.Graph(), [np.int64]
    handle = graph.op("FIFOQueueV2", name=request.node.name, component_types=types, shared_name=request.node.name)
    put = graph.op("QueueEnqueueV2", handle, graph.placeholder("x", np.int64), Tcomponents=types)
    graph.op("QueueDequeueV2", handle, name="item", component_types=types)
    return client.register(graph, feeds="x", targets=put), client.register(graph, fetches="item")


@pytest.mark.parametrize("which", [0, 2], ids=["star", "grpc"])
def test_every_type_and_layout_comes_back(clients, which):
    assert clients[which].path == ["star", None, "grpc"][which]
    for dtype in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split():  # noqa: SIM905
        subgraph, array = echo(clients[which], dtype), np.arange(24).reshape(2, 3, 4).astype(dtype)
        for value in (
            array,
            array.T,
            array[:, ::2],
            array[0, 0, 1],
            array[:0],
            array.astype(array.dtype.newbyteorder()),
        ):
            fetched = subgraph.run({"x": value})["y"]
            assert (fetched.dtype, fetched.shape) == (array.dtype, value.shape)
            assert_array_equal(fetched, value)
    texts = [[b"", b"a\0\0"], ["é", b"x" * 20_000]]
    assert echo(clients[which], object).run({"x": texts})["y"].tolist() == [texts[0], ["é".encode(), texts[1][1]]]


def test_feeds_are_converted_only_without_loss_of_meaning(client):
    ints = echo(client, np.int32)
    assert ints.run({"x:0": [1, 2]})["y"].dtype == np.int32
    with pytest.raises(TypeError, match="the feed x must be int32, not float64"):
        ints.run({"x": [1.5]})
    with pytest.raises(ValueError, match="do not fit int32"):
        ints.run({"x": [2**40]})


def test_arrays_are_not_copied(client):
    array, out = np.arange(1 << 20, dtype=np.float32), np.empty(1 << 20, np.float32)
    subgraph = echo(client, np.float32)
    tracemalloc.start()
    fetched = subgraph.run({"x": array})["y"]
    assert subgraph.run({"x": array}, out={"y": out})["y"] is out
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 10
    del subgraph
    gc.collect()
    assert_array_equal(fetched, array)
    assert_array_equal(out, array)


def test_a_wrong_out_array_is_refused(client):
    subgraph = echo(client, np.float32)
    for out, kind, message in [
        ({"y": np.empty(1, np.float32)}, paramd.OutOfRange, "buffer holds 4"),
        ({"y": np.empty(2, np.int32)}, ValueError, "is float32 of shape"),
        ({"y": np.empty(4, np.float32)[::2]}, ValueError, "contiguous"),
        ({"z": np.empty(2, np.float32)}, ValueError, "not among the fetches"),
    ]:
        with pytest.raises(kind, match=message):
            subgraph.run({"x": [1, 2]}, out=out)


def test_graphs_load_from_files_and_open_by_handle(client, tmp_path):
    graph = paramd.Graph()
    graph.op("Switch", graph.constant([1.5]), graph.placeholder("which", bool, []), name="branch", T=np.float32)
    (tmp_path / "graph.pb").write_bytes(graph.graph_def())
    subgraph = client.register(paramd.Graph.load(tmp_path / "graph.pb"), feeds="which", fetches=["branch", "branch:1"])
    assert subgraph.run({"which": False}) == {"branch": [1.5]}
    opened = client.open(subgraph.handle)
    assert opened.run({"which": True}) == {"branch:1": [1.5]}
    subgraph.deregister()
    with pytest.raises(paramd.NotFound):
        opened.run({"which": True})
    with pytest.raises(paramd.InvalidArgument, match="not a binary GraphDef"):
        paramd.Graph(b'node { name: "text" }')
    with pytest.raises(TypeError, match="the attr T cannot be"):
        graph.op("NoOp", T=object())
    with pytest.raises(paramd.NotFound, match="Nonsense"):
        client.register(graph, targets=graph.op("Nonsense"))


def test_futures_complete_time_out_and_are_cancelled(queue):
    put, take = queue
    with pytest.raises(paramd.DeadlineExceeded):
        take.run_async(timeout=0.01).result()
    assert take.run_async().cancel()
    with pytest.raises(TimeoutError):
        take.run(timeout=0.05)
    futures, relayed = [take.run_async() for _ in range(50)], threading.Event()
    futures[0].add_done_callback(lambda _: (put.run({"x": 50}), relayed.set()))  # a callback may block
    for number in range(49):
        put.run({"x": number})
    assert sorted(int(future.result(30)["item"]) for future in futures) == [*range(49), 50]
    assert relayed.wait(30)


def test_a_blocked_call_releases_the_gil_and_ctrl_c_ends_it(queue):
    put, take = queue
    threading.Timer(0.05, put.run, [{"x": 7}]).start()
    assert take.run(timeout=30) == {"item": 7}
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        take.run(timeout=30)


def test_closing_cancels_calls_and_refuses_new_ones(queue, client):
    with paramd.Client(client.target) as own:
        take = own.open(queue[1].handle)
        future = take.run_async()
    for call in (future.result, take.run):
        with pytest.raises(paramd.Cancelled, match="closed"):
            call()
    with pytest.raises(ValueError, match="is closed"):
        own.open("any")


def test_a_dropped_client_is_closed_but_not_before_its_call_ends(queue, client):
    def count_descriptors():
        return len(os.listdir("/proc/self/fd"))

    before = count_descriptors()
    futures = [paramd.Client(client.target).open(queue[1].handle).run_async() for _ in range(20)]
    gc.collect()
    for number in range(20):
        queue[0].run({"x": number})
    assert sum(future.result(30)["item"] for future in futures) == 190
    wait_for(lambda: count_descriptors() < before + 10, "the connections to close")


def test_variables(client):
    weights = paramd.Variable(client, "weights", np.zeros((3, 2), np.float32))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(weights.add, [np.ones((3, 2))] * 100))
    again = paramd.Variable(client, "weights", [[0.0, 0.0]] * 3)
    again.scatter_add([2, 2], [[1, 2], [3, 4]])
    assert weights.gather([2, 0]).tolist() == [[104, 106], [100, 100]]
    weights.assign(np.eye(3, 2))
    assert_array_equal(pickle.loads(pickle.dumps(weights)).add_and_read(np.eye(3, 2)), 2 * np.eye(3, 2))
    with pytest.raises(ValueError, match=r"has shape \(3, 2\)"):
        weights.assign([1.0])
    with pytest.raises(paramd.FailedPrecondition, match="exists already with shape"):
        paramd.Variable(client, "weights", [1.0])
    with pytest.raises(paramd.InvalidArgument, match="holds float"):
        paramd.Variable(client, "weights", np.zeros((3, 2), np.int32))
    weights.delete()
    with pytest.raises(paramd.Error, match="weights"):
        paramd.Variable(client, "weights")


def test_a_local_daemon_starts_in_one_line():
    with paramd.start(threads=1) as daemon:
        assert paramd.Variable(daemon.connect(), "count", 3).read() == 3
        assert "threads: 1" in daemon.log()
    assert daemon.stop() == 0
    with pytest.raises(paramd.Unavailable, match=daemon.address):
        daemon.connect(connect_timeout=0.1)
    with pytest.raises(paramd.Error, match="thraeds"):
        paramd.start(thraeds=1)


def test_a_frozen_local_daemon_stops_cleanly():
    with paramd.start() as daemon:
        os.kill(daemon.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, daemon.pid, os.WSTOPPED | os.WNOWAIT)
        assert daemon.stop() == 0


def test_a_local_daemon_does_not_outlive_its_killed_parent():
    ended = run_python("import os, paramd; print(paramd.start().pid, flush=True); os.kill(os.getpid(), 9)")
    status = Path(f"/proc/{int(ended.stdout)}/status")

    def is_gone():
        try:
            return "zombie" in status.read_text()
        except OSError:
            return True

    wait_for(is_gone, "the daemon to end")


def test_use_after_fork_is_a_clear_error_and_the_parent_goes_on(queue, client):
    ended = run_python(
        """
        import os, sys, paramd
        if not os.fork():  # before the first client, a fork is fine
            sys.exit(print(paramd.Client(sys.argv[1]).path))
        os.wait()
        client = paramd.start().connect()
        table, waiting = paramd.EmbeddingTable(client, "t", 2), paramd.Client(sys.argv[1]).open(sys.argv[2]).run_async()
        if not os.fork():
            uses = [table.stats, lambda: client.open("x"), lambda: paramd.Client(sys.argv[1]), waiting.result]
            uses += [lambda: table.pull([1]), lambda: paramd.TableGroup([table]).push([[1]], [[[1, 1]]])]
            for use in uses:
                try:
                    use()
                except paramd.ForkError as error:
                    print("spawn" in str(error))
            sys.exit()
        print(os.wait()[1], table.pull([1]).shape, sorted({"torch", "tensorflow", "grpc"} & set(sys.modules)))
        """,
        client.target,
        queue[1].handle,
    )
    assert (ended.stdout, ended.stderr, ended.returncode) == ("star\n" + "True\n" * 6 + "0 (1, 2) []\n", "", 0)


def test_the_structs_are_those_of_the_header(tmp_path):
    structs = {name: kind for name, kind in vars(_library).items() if hasattr(kind, "_fields_")}
    checks = []
    for name, kind in structs.items():
        c_name = "pd" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), name)
        checks.append(f"sizeof({c_name}) == {ctypes.sizeof(kind)}")
        checks += [f"offsetof({c_name}, {field}) == {getattr(kind, field).offset}" for field, _ in kind._fields_]
    assert len(structs) >= 10
    source = tmp_path / "layout.c"
    source.write_text('#include "paramd.h"\n' + "".join(f'_Static_assert({check}, "{check}");\n' for check in checks))
    subprocess.run(["cc", "-fsyntax-only", "-I", ROOT / "client/lib", source], check=True)


def test_a_built_graphs_scalar_placeholder_takes_only_scalars(client):
    graph = paramd.Graph()
    graph.op("Neg", graph.placeholder("x", np.float32, []), name="y", T=np.float32)
    negate = client.register(graph, feeds="x", fetches="y")
    assert negate.run({"x": 2})["y"] == -2
    with pytest.raises(paramd.InvalidArgument, match=r"takes \[\]"):
        negate.run({"x": [1, 2]})
