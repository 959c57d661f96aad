"""Eager contexts, collectives and embedding tables, as the report and the profiler see them."""

import atexit
import json
import signal
import subprocess
import sys

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2

from harness.browser import Browser
from harness.native import GrpcClient
from harness.observed import Observed
from harness.tasks import BUILD, free_addresses, task_flags, wait_for

EAGER_CLIENT = """
import sys, tensorflow as tf
tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"ps": [sys.argv[1]]}), job_name="chief")
with tf.device("/job:ps/task:0"):
    weights = tf.Variable(tf.zeros([64, 64]), name="weights")
    step = tf.function(lambda: weights.assign_sub(tf.tanh(weights, name="inside")))
    for _ in range(3):
        weights.assign_add(tf.ones([64, 64]))
        step()
    weights.numpy()
"""


def start_profile(path, *daemons):
    """Returns a function that ends it, and gives the spans."""
    targets = ",".join(daemon.address for daemon in daemons)
    command = [BUILD / "bin" / "paramctl", "profile", "--seconds", "300", "--out", path, "--target", targets]
    running = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    atexit.register(running.kill)
    wait_for(lambda: all(daemon.report()["profiling"] for daemon in daemons), "the profiler")

    def finish():
        running.send_signal(signal.SIGINT)
        assert running.wait(60) == 0
        return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]

    return finish


def test_eager_ops_functions_and_variables(tmp_path):
    (address,) = free_addresses(1)
    with Observed(*task_flags({"ps": [address]})) as ps:
        finish = start_profile(tmp_path / "trace.json", ps)
        # It leaves without closing its context or releasing its variable.
        done = subprocess.run(
            [sys.executable, "-c", EAGER_CLIENT + "import os; os._exit(0)", address], capture_output=True, timeout=240
        )
        spans, report = finish(), ps.report()
    assert done.returncode == 0, done.stderr
    assert sum(span["name"] == "AssignAddVariableOp" for span in spans) == 3
    assert sum(span["args"].get("node") == "inside" and "lambda" in span["args"]["function"] for span in spans) == 3
    (weights,) = report["resources"]
    assert (weights["name"].rstrip("/"), weights["bytes"], weights["writes"]) == ("weights", 16384, 7)
    assert [context["tensors"] > 0 for context in report["contexts"]] == [True]
    assert {(graph["kind"], graph["runs"]) for graph in report["graphs"]} >= {("function", 3), ("eager op", 3)}


def test_a_collective_names_whom_it_waits_for(tmp_path):
    cluster = {"worker": free_addresses(2)}
    flags = ["--collective-leader", "/job:worker/replica:0/task:0"]
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, name="x")
        tf.raw_ops.CollectiveReduceV2(
            input=x,
            group_size=2,
            group_key=5,
            instance_key=6,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            name="y",
        )

    def start(daemon):
        client = GrpcClient(daemon.address)
        return client.start(client.register(graph, ["x"], ["y"], collective_key=77), {"x": np.ones(1000, np.float32)})

    def wait_of(daemon, kind):
        return wait_for(lambda: [wait for wait in daemon.report()["waits"] if wait["kind"] == kind], kind)[0]

    with Observed(*task_flags(cluster, "worker", 1), *flags) as member:
        first = start(member)
        assert {"key": "key 77", "address": cluster["worker"][0]}.items() <= wait_of(member, "step sequence").items()
        with Observed(*task_flags(cluster, "worker", 0), *flags) as leader:
            assert "task:1" in wait_of(leader, "CompleteGroup")["peer"]
            assert wait_of(member, "collective")["key"].startswith("group 5, instance 6: all-reduce")
            finish = start_profile(tmp_path / "trace.json", leader, member)
            assert start(leader).result()["y:0"][0] == first.result()["y:0"][0] == 2

            second = start(leader)
            wait_for(lambda: wait_of(leader, "collective")["address"] == member.address, "the peer's name")
            assert start(member).result()["y:0"][0] == second.result()["y:0"][0] == 2
            spans = [span for span in finish() if span["cat"] == "collective"]
            assert [(span["pid"], span["args"]["bytes"]) for span in spans] == [(1, 4000)] * 2 + [(2, 4000)] * 2

            report = leader.report()
            (sequence,) = report["sequences"]
            assert int(sequence["next_step_id"]) == int(sequence["first_step_id"]) + 2 and not report["waits"]
            assert next(row for row in report["calls"] if row["method"] == "Star/Collective")["sent_bytes"] >= 4000
            with Browser() as browser:
                browser.call("Page.navigate", url=f"http://{leader.http}/")
                (row,) = wait_for(lambda: browser.rows("sequences"), "the page")
            assert row[:3] == ["77", sequence["next_step_id"], "2"]


def test_an_embedding_table_has_its_rows_size_and_traffic():
    with Observed.alone() as ps:
        graph = ps.worker.graph()
        table = graph.add("HashEmbeddingHandle", shared_name=attr_value_pb2.AttrValue(s=b"items"))
        created = graph.add("HashEmbeddingCreate", table, dim=attr_value_pb2.AttrValue(i=16))
        graph.add("HashEmbeddingLookup", table, graph.const(np.arange(5000)), f"^{created}")
        ps.worker.run_once(graph)
        row = ps.resource("items")
        assert (row["kind"], row["items"], row["reads"], row["read_bytes"]) == ("embedding", 5000, 1, 5000 * 64)
        assert ps.report()["memory"]["by_kind"]["embeddings"] == row["bytes"] > 5000 * 64
