"""The report, /metrics, the probes, the log, and `paramctl top` and `waiting`."""

import contextlib
import json
import os
import re
import socket
import subprocess
import tempfile
import types

import numpy as np
import pytest
import tensorflow as tf

from harness.native import StarClient
from harness.observed import Observed, paramctl, repeating
from harness.tasks import PARAMD, ROOT, Daemon, environment, free_addresses, sample_until, task_flags, wait_for
from harness.worker import Worker, fails_with

HOSTILE = '<script>"\\\n\x1b[2J\u202e'
WORKER = types.SimpleNamespace(name="/job:worker/replica:0/task:0/device:CPU:0", incarnation=7)
MIB = 1 << 20


@pytest.fixture(scope="module")
def ps():
    """Its worker never starts."""
    own, absent = free_addresses(2)
    with Observed(*task_flags({"ps": [own], "worker": [absent]}), "--log-waits-after", "0.5s") as daemon:
        daemon.absent = absent
        yield daemon


def samples(ps):
    lines = [line.rsplit(" ", 1) for line in ps.get("/metrics").split("\n") if line and line[0] != "#"]
    assert len(dict(lines)) == len(lines), "a series appears twice"
    return {series: float(value) for series, value in lines}


def calls_of(ps, method):
    return next(row for row in ps.report()["calls"] if row["method"] == method)


def waits(ps, count):
    return wait_for(lambda: len(found := ps.report()["waits"]) == count and (found or True), f"{count} waits")


# ---- Why is it stuck? ----


def test_a_receive_with_no_sender_shows_its_key_and_age_until_it_is_cancelled(ps):
    graph = ps.worker.graph()
    graph.receive("never_sent", name="stuck")
    run = ps.worker.start_run(ps.worker.register(graph), step_id=-(2**63) + 5)
    (first,) = waits(ps, 1)
    expected = {"kind": "receive", "key": graph.key("never_sent"), "node": "stuck", "step_id": str(-(2**63) + 5)}
    assert expected.items() <= first.items()

    ps.wait_for_log(r"warning: still waiting after \d+ s: receive, .*never_sent.*node stuck")
    (later,) = ps.ctl("waiting", "--json")["waits"]
    assert later["key"] == first["key"] and later["age_seconds"] >= max(first["age_seconds"], 0.5)
    assert re.search(r"^[\d.]+ m?s +receive .* stuck .*;never_sent;0:0$", ps.ctl("waiting"), re.MULTILINE)
    metrics = samples(ps)
    assert metrics["paramd_waits"] == metrics['paramd_waits_by_kind{kind="receive"}'] == 1
    assert metrics["paramd_longest_wait_seconds"] >= later["age_seconds"]

    # A second wait is logged at a later tick, and the first not again.
    key = graph.key("never_made", receiver=WORKER)
    fetch = ps.worker.start("RecvTensor", step_id=9, rendezvous_key=key)
    assert {"kind": "RecvTensor", "key": key, "peer": WORKER.name}.items() <= waits(ps, 2)[1].items()
    ps.wait_for_log("still waiting.*never_made")
    assert ps.log().count("never_sent") == 1
    run.cancel()
    fetch.cancel()
    waits(ps, 0)
    assert ps.ctl("waiting") == "Nothing is waiting.\n"


def test_a_deadline_frees_a_wait_on_a_queue(ps):
    graph = ps.worker.graph()
    queue = graph.add("FIFOQueueV2", shared_name="tokens", component_types=[tf.int32])
    graph.add("QueueDequeueV2", queue, component_types=[tf.int32])
    handle = ps.worker.register(graph)

    def seen_before_the_deadline():
        run = ps.worker.start_run(handle, timeout=0.5)
        seen = wait_for(lambda: ps.report()["waits"] or run.done(), "the wait")
        with fails_with("DEADLINE_EXCEEDED"):
            run.result()
        waits(ps, 0)
        return seen is not True and seen

    (wait,) = wait_for(seen_before_the_deadline, "a look at the wait")
    assert {"kind": "queue", "key": "tokens", "op": "QueueDequeueV2"}.items() <= wait.items()


def test_an_unreachable_peer_is_named_with_its_error_among_many_waits(ps):
    graph = ps.worker.graph()
    for i in range(30):
        graph.receive(f"gradient_{i}", sender=WORKER)
    run = ps.worker.start_run(ps.worker.register(graph))
    assert {(wait["peer"], wait["address"]) for wait in waits(ps, 30)} == {(WORKER.name, ps.absent)}
    (peer,) = wait_for(lambda: [row for row in ps.report()["peers"] if "last_error" in row], "the peer's error")
    assert (peer["address"], peer["connected"], peer["last_error"]["code"]) == (ps.absent, False, "UNAVAILABLE")
    assert len(ps.report(limit=4)["waits"]) == 4 and ps.report(limit=4)["live"]["waits"] == 30
    ps.wait_for_log("more waits are as long")
    assert ps.log().count(";gradient_") <= 20

    # What one daemon says is shown although the other cannot be asked.
    text = paramctl(
        "waiting", "--limit", 4, "--connect-timeout", 0.2, "--target", f"{ps.absent}, {ps.address},", code=3
    )
    assert text.count(";gradient_") == 4 and "26 more" in text and re.search(f"UNREACHABLE.*\n.*{ps.absent}", text)
    run.cancel()
    waits(ps, 0)


# ---- Why is it busy? ----


def test_a_skewed_load_puts_its_hot_variable_on_top(ps):
    for name, rows in (("large_and_cold", 8192), ("hot", 1024), ("warm", 1024)):
        ps.add_variable(name, [rows, 64])
    hot, warm = ps.register_sparse_step("hot", 1000, 64), ps.register_sparse_step("warm", 10, 64)
    for handle in [hot] * 20 + [warm] * 5:
        ps.worker.run(handle)
    counts = [
        [row[key] for key in ("reads", "read_bytes", "writes", "written_bytes")]
        for row in map(ps.resource, ("hot", "warm"))
    ]
    assert counts == [[20, 20 * 256000, 21, 20 * 256000 + 262144], [5, 5 * 2560, 6, 5 * 2560 + 262144]]
    assert [row["name"] for row in ps.report(limit=1)["resources"]] == ["hot", "large_and_cold"]
    assert next(row for row in ps.report()["graphs"] if row["name"] == hot)["runs"] == 20

    with repeating(lambda: ps.worker.run(hot), lambda: ps.worker.run(warm)):
        view = sample_until(
            lambda: ps.ctl("top", "--seconds", 0.5, "--json"),
            lambda view: all(row["bytes_per_second"] for row in view["resources"][:2]),
        )
        text = sample_until(
            lambda: ps.ctl("top", "--seconds", 0.3, "--by", "size", "--limit", 1),
            lambda text: "WorkerService/RunGraph" in text,
        )
    assert [row["name"] for row in view["resources"][:2]] == ["hot", "warm"]
    assert view["resources"][0]["bytes_per_second"] > 0 == view["resources"][2]["bytes_per_second"]
    (runs,) = (row for row in view["calls"] if row["method"].endswith("RunGraph"))
    assert 0 < runs["median_seconds"] <= runs["p99_seconds"]
    assert re.search(r"2\.0 MiB +variable +\[8192,64\] +large_and_cold\n$", text)


def test_what_is_listed_adds_up_to_the_allocators_total():
    with Observed.alone() as ps:
        before = ps.report()["memory"]
        for i, rows in enumerate((70_001, 33_000, 9_000, 300)):
            ps.add_variable(f"v{i}", [rows, 64])
        graph = ps.worker.graph()
        value = graph.add("ReadVariableOp", graph.variable("v0"), dtype=tf.float32)
        graph.add("AssignVariableOp", graph.variable("shares_with_v0"), value, dtype=tf.float32)
        types = {"key_dtype": tf.int64, "value_dtype": tf.int64}
        keys = graph.add("Range", *map(graph.const, np.int64([0, 200_000, 1])), Tidx=tf.int64)
        table = graph.add("MutableHashTableV2", shared_name="table", **types)
        graph.add("LookupTableInsertV2", table, keys, keys, Tin=tf.int64, Tout=tf.int64)
        queue = graph.add("FIFOQueueV2", shared_name="queue", component_types=[tf.float32])
        batch = graph.add("Fill", graph.const([500, 4096]), graph.const(1.0), T=tf.float32)
        graph.add("QueueEnqueueManyV2", queue, batch, Tcomponents=[tf.float32])
        graph.add(
            "AssignVariableOp", graph.variable("texts"), graph.const([f"{i:4096}" for i in range(600)]), dtype=tf.string
        )
        ps.worker.run_once(graph)

        memory = ps.report()["memory"]
        assert sum(memory["by_kind"].values()) == memory["total_bytes"] > 40 * MIB
        assert abs(memory["by_kind"]["other"] - before["by_kind"]["other"]) < MIB / 2
        assert ps.resource("v0")["bytes"] == ps.resource("shares_with_v0")["bytes"] == 70_001 * 256
        assert (ps.resource("table")["items"], ps.resource("queue")["items"]) == (200_000, 500)
        ps.worker.call("CleanupAll")
        assert ps.report()["resources"] == []


def test_calls_errors_and_bytes_are_counted_on_each_door(ps):
    method = "tensorflow.WorkerService/RunGraph"
    graph = ps.worker.graph()
    graph.send(graph.receive("x"), "y")
    handle, before = ps.worker.register(graph), calls_of(ps, method)
    ps.worker.run(handle, {"x": np.zeros(25_000, np.float32)}, ["y"])
    assert ps.worker.call("RunGraph", graph_handle="none", store_errors_in_response_body=True).status_code
    with fails_with("ABORTED"):
        ps.worker.run("none")
    after = calls_of(ps, method)
    assert after["calls"] - before["calls"] == 3 and after["errors"]["ABORTED"] == 2
    assert all(100_000 < after[key] - before[key] < 102_000 for key in ("received_bytes", "sent_bytes"))
    metrics, label = samples(ps), f'method="{method}"'
    assert metrics[f'paramd_call_errors_total{{{label},code="ABORTED"}}'] == 2
    assert metrics[f'paramd_call_duration_seconds_bucket{{{label},le="+Inf"}}'] == after["calls"]
    assert metrics[f"paramd_calls_total{{{label}}}"] == after["calls"]

    with tf.Graph().as_default() as echo:
        tf.identity(tf.compat.v1.placeholder(tf.float32, name="x"), name="y")
    star = StarClient(ps.address)
    star.run(star.register(echo, ["x"], ["y"]), {"x": np.zeros(1000, np.float32)})
    counts = calls_of(ps, "Star/RunGraph")
    assert counts["calls"] == 1 and 4000 < counts["received_bytes"] < 4100 and 4000 < counts["sent_bytes"] < 4100


# ---- Names stay text ----


def test_a_hostile_name_stays_text_and_promtool_accepts_the_metrics(ps):
    ps.add_variable(HOSTILE, [4096, 1024])
    ps.add_variable(b"not \xff utf-8", [4096, 1024])
    assert ps.resource(HOSTILE)["bytes"] == ps.resource("not ? utf-8")["bytes"] == 16 * MIB
    assert ps.get("/status.json").isascii()
    metrics = ps.get("/metrics")
    assert r'name="<script>\"\\\n\\x1b[2J' in metrics
    check = [ROOT / "deploy" / "promtool", "check", "metrics"]
    done = subprocess.run(check, input=metrics, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert subprocess.run(check, input=metrics + 'broken{name="', text=True, capture_output=True).returncode
    text = ps.ctl("top", "--seconds", 0.01, "--by", "size")
    assert '<script>"\\\\n\\x1b[2J\\u202e' in text and "\x1b" not in text


def test_the_log_as_json():
    with Daemon.alone("--log-format", "json", "--log-level", "debug") as daemon, fails_with("ABORTED"):
        Worker(daemon.address.removesuffix('"}')).run(HOSTILE)
    lines = [json.loads(line) for line in daemon.log().split("\n")[:-1]]
    assert all(set(line) == {"time", "level", "message"} for line in lines) and daemon.log().isascii()
    assert any(line["level"] == "debug" and HOSTILE in line["message"] for line in lines)


def test_the_log_for_the_journal_and_its_levels():
    def failure_log(*flags, is_journal):
        with tempfile.TemporaryFile() as log, socket.create_server(("127.0.0.1", 0)) as taken:
            file = os.fstat(log.fileno())
            stream = f"{file.st_dev}:{file.st_ino + (not is_journal)}"
            command = [PARAMD, "--listen", "127.0.0.1:0", "--http", str(taken.getsockname()[1]), *flags]
            assert (
                subprocess.run(command, stderr=log, env=environment(JOURNAL_STREAM=stream), timeout=60).returncode == 1
            )
            log.seek(0)
            return log.read().decode()

    assert re.fullmatch(r"(<6>.*\n)+<3>--http: .*Address already in use\n", failure_log(is_journal=True))
    assert re.fullmatch(r"\d{4}-\S+Z error: --http: .*\n", failure_log("--log-level", "warning", is_journal=False))


# ---- HTTP ----


def connect(ps):
    host, port = ps.http.rsplit(":", 1)
    return socket.create_connection((host, int(port)), 60)


def is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(65536):
            pass
    return True


def test_http_is_read_only_and_names_mistakes(ps):
    assert ps.get("/healthz") == ps.get("/readyz") == "ok\n"
    assert ps.request("/healthz", "HEAD") == (200, "")
    assert ps.request("/metrics", "POST", body="x")[0] == ps.request("/", "DELETE")[0] == 405
    status, text = ps.request("/<script>")
    assert status in (400, 404) and "script" not in text
    assert [ps.request(f"/status.json?limit={limit}")[0] for limit in ("0", "-1", "x", "9" * 30, "5&other=1")] == [
        400
    ] * 4 + [200]


def test_http_limits_requests_and_connections(ps):
    assert ps.request("/healthz", headers={"Cookie": "x" * 7000})[0] == 200
    for request in (b"GET /healthz HTTP/1.1\r\nCookie: " + b"x" * 9000, b"GET /" + b"x" * 9000, b"\0\xff\r\n\r\n"):
        with connect(ps) as connection:
            connection.sendall(request)
            assert re.match(rb"HTTP/1.\d 4", connection.recv(100)) and is_closed(connection)
    with connect(ps) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nContent-Length: 9000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")

    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(ps)) for _ in range(100)]
        assert ps.get("/healthz") == "ok\n"
        for connection in idle:
            connection.settimeout(5)
        assert all(map(is_closed, idle[:37]))
        idle[37].sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        assert b" 200 " in idle[37].recv(100)


def test_a_draining_daemon_is_healthy_and_not_ready():
    with Observed.alone("--drain-timeout", "60s") as ps:
        graph = ps.worker.graph()
        graph.receive("never_sent")
        run = ps.worker.start_run(ps.worker.register(graph))
        waits(ps, 1)
        ps.process.terminate()
        wait_for(lambda: ps.request("/readyz") == (503, "paramd is shutting down\n"), "/readyz to fail")
        assert ps.get("/healthz") == "ok\n"
        run.cancel()
        assert ps.process.wait(30) == 0


def test_allow_covers_http():
    with Daemon.alone("--http", "127.0.0.1:0", "--allow", "127.0.0.2") as daemon:
        port = int(daemon.wait_for_log(r"http://127.0.0.1:(\d+)")[1])
        for source, status in (("127.0.0.1", b" 403 "), ("127.0.0.2", b" 200 ")):
            with socket.create_connection(("127.0.0.1", port), 60, (source, 0)) as connection:
                connection.sendall(b"GET /status.json HTTP/1.0\r\n\r\n")
                assert status in connection.recv(100)
