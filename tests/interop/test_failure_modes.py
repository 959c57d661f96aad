"""Ways in which parameter servers are known to fail. docs/failure-modes.md names the tests of the others."""

import collections
import contextlib
import itertools
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from harness.checkpoints import add_restore, add_save, restore, save
from harness.native import StarClient
from harness.observed import Observed
from harness.sequences import Call, Resource
from harness.soak import assert_memory_is_flat, run_steps
from harness.tasks import BUILD, ROOT, Daemon, free_addresses, task_flags, wait_for
from harness.worker import Worker, fails_with, fetched, message

v1 = tf.compat.v1


def test_the_manual_names_tests_that_exist():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", (ROOT / "docs/failure-modes.md").read_text())
    assert len(named) > 25
    assert [name for file, name in named if f"def {name}(" not in (ROOT / "tests" / file).read_text()] == []


# ---- Memory that creeps ----


def test_steps_leave_nothing_behind():
    with Daemon.alone() as daemon:
        assert_memory_is_flat(daemon, lambda: run_steps(daemon, 1), lambda: run_steps(daemon, 2000))


def test_sessions_that_fetch_a_constant_leave_nothing_behind():
    with Daemon.alone() as daemon:
        worker = Worker(daemon.address)
        graph = worker.graph()
        graph.send(graph.const(np.ones(1000, np.float32)), "constant")

        def use_sessions(count):
            for index in range(count):
                name = f"session-{index}"
                session = {"session_handle": name, "create_worker_session_called": True}
                worker.call("CreateWorkerSession", session_handle=name)
                worker.run(worker.register(graph, **session), fetches=["constant"], **session)
                worker.run(worker.register(worker.graph(), **session), **session)
                worker.call("DeleteWorkerSession", session_handle=name)

        assert_memory_is_flat(daemon, lambda: use_sessions(2), lambda: use_sessions(200))


# ---- Small steps ----


def test_a_step_takes_three_calls_from_tensorflow_and_one_on_star():
    ps, own = free_addresses(2)
    cluster = {"ps": [ps], "worker": [own]}
    server = tf.distribute.Server(cluster, job_name="worker")
    with Observed(*task_flags(cluster)) as daemon, tf.Graph().as_default() as graph:

        def calls():
            rows = daemon.report()["calls"]
            return collections.Counter({row["method"].rsplit(".", 1)[-1]: row["calls"] for row in rows})

        with tf.device("/job:ps"):
            total = tf.Variable(0.0)
            step = total.assign_add(1.0)
        with tf.device("/job:worker"):
            doubled = step * 2
        with v1.Session(server.target) as session:
            session.run(total.initializer)
            star = StarClient(ps)
            handle = star.register(graph, fetches=[doubled.name], clear_devices=True)
            session.run(doubled)
            wait_for(lambda: calls()["WorkerService/CleanupGraph"] == 2, "the clean-up of those two")
            before = calls()
            for _ in range(10):
                session.run(doubled)
                last = star.run(handle)
            methods = [
                "WorkerService/RunGraph",
                "WorkerService/RecvTensor",
                "WorkerService/CleanupGraph",
                "Star/RunGraph",
            ]
            wait_for(lambda: (calls() - before).total() >= 40, "the last clean-up")
            assert calls() - before == dict.fromkeys(methods, 10) and last[doubled.name] == 42


# ---- A ps that dies ----


def test_a_monitored_session_resumes_from_its_checkpoint_after_a_kill(tmp_path):
    ps, own = free_addresses(2)
    cluster = {"ps": [ps], "worker": [own]}
    server = tf.distribute.Server(cluster, job_name="worker")
    with contextlib.ExitStack() as stack, tf.Graph().as_default():
        first = stack.enter_context(Daemon.in_cluster(cluster))
        with v1.device(v1.train.replica_device_setter(cluster=cluster)):
            step = v1.train.get_or_create_global_step().assign_add(1)
        saver = v1.train.Saver(sharded=True)
        options = {"save_checkpoint_secs": None, "save_summaries_steps": None, "log_step_count_steps": None}
        with v1.train.MonitoredTrainingSession(server.target, checkpoint_dir=str(tmp_path), **options) as session:
            assert [session.run(step) for _ in range(3)] == [1, 2, 3]
            session.run_step_fn(lambda step_context: saver.save(step_context.session, f"{tmp_path}/model"))
            assert [session.run(step) for _ in range(2)] == [4, 5]
            first.kill()
            stack.enter_context(Daemon.in_cluster(cluster))
            assert [session.run(step) for _ in range(3)] == [4, 5, 6]


def test_a_kill_during_a_save_fails_the_call_and_spares_the_last_checkpoint(worker, tmp_path):
    with Daemon.alone() as daemon:
        doomed = Worker(daemon.address)
        save(doomed, tmp_path / "model", ["t"], [np.float32([1, 2])])
        graph, copies = doomed.graph(), 256
        value = graph.add("Fill", graph.const([1 << 22]), graph.const(1.0), T=tf.float32)
        add_save(graph, tmp_path / "model", [*map(str, range(copies))], [value] * copies, [tf.float32] * copies)
        call = doomed.start_run(doomed.register(graph))
        wait_for(lambda: len(os.listdir(tmp_path)) > 2, "the save to start")
        daemon.kill()
    with fails_with("UNAVAILABLE"):
        call.result()
    assert restore(worker, tmp_path / "model", ["t"], [tf.float32])[0].tolist() == [1, 2]
    assert tf.train.load_variable(f"{tmp_path}/model", "t").tolist() == [1, 2]


def test_refusals_that_will_never_change_are_not_ones_that_tensorflow_retries(tmp_path):
    """It retries UNAVAILABLE and ABORTED for ever."""
    stranger = message("DeviceAttributes", name="/job:stranger/replica:0/task:0/device:CPU:0")
    f32 = {"dtype": tf.float32}
    refusals = {
        "NOT_FOUND": [lambda g: g.add("NoSuchOp"), lambda g: add_restore(g, tmp_path / "absent", ["t"], [tf.float32])],
        "INVALID_ARGUMENT": [
            lambda g: g.receive("edge", sender=stranger),
            lambda g: g.add("AddV2", g.const([1.0, 2.0]), g.const([1.0, 2.0, 3.0]), T=tf.float32),
        ],
        "FAILED_PRECONDITION": [lambda g: g.add("ReadVariableOp", g.variable("never_set"), **f32)],
        "RESOURCE_EXHAUSTED": [lambda g: g.add("Fill", g.const([1 << 30]), g.const(1.0), T=tf.float32)],
        "PERMISSION_DENIED": [lambda g: add_restore(g, tmp_path.parent / "outside", ["t"], [tf.float32])],
        "UNIMPLEMENTED": [lambda g: add_restore(g, "gs://bucket/model", ["t"], [tf.float32])],
    }
    with Daemon.alone("--memory-budget", "64MiB", "--file-root", tmp_path) as daemon:
        worker = Worker(daemon.address)
        for code, builders in refusals.items():
            for build in builders:
                graph = worker.graph()
                build(graph)
                with fails_with(code):
                    worker.run_once(graph)
        with fails_with("UNIMPLEMENTED"):
            worker.channel.unary_unary("/tensorflow.MasterService/CreateSession")(b"")


# ---- Workers that die, or come late ----

DEQUEUE_AND_HANG = """
import grpc, sys
channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
channel.unary_unary("/tensorflow.WorkerService/RunGraph")(bytes.fromhex(sys.argv[2]))
"""


def test_a_killed_workers_dequeue_takes_no_token_and_closing_wakes_the_rest(worker, daemon):
    queue = Resource(worker, "FIFOQueueV2", component_types=[tf.int32], shapes=[[]])

    def size():
        return queue.run(Call("QueueSizeV2"))[0]

    graph = worker.graph()
    graph.add("QueueDequeueManyV2", queue.add_to(graph), graph.const(2), component_types=[tf.int32])
    request = message("RunGraphRequest", **worker.run_fields(worker.register(graph))).SerializeToString()
    queue.run(Call("QueueEnqueueV2", (7,)))
    with subprocess.Popen([sys.executable, "-c", DEQUEUE_AND_HANG, daemon.address, request.hex()]) as doomed:
        try:
            wait_for(lambda: size() == 0, "the dequeue to wait for its second token")
        finally:
            doomed.kill()
    wait_for(lambda: size() == 1, "the first token to come back")
    take = Call("QueueDequeueV2", component_types=[tf.int32])
    assert queue.run(take) == [7]
    waiters = [queue.start(take) for _ in range(8)]
    queue.run(Call("QueueCloseV2"))
    assert {waiter.outcome() for waiter in waiters} == {"OUT_OF_RANGE"}


def pass_round(workers, step_id):
    """Each task hands its index to the next. Returns what each was handed."""
    calls = []
    for index, worker in enumerate(workers):
        graph, after, before = worker.graph(), workers[(index + 1) % len(workers)], workers[index - 1]
        graph.send(graph.const(float(index)), "edge", receiver=after.device)
        graph.send(graph.receive("edge", sender=before.device), "out")
        calls.append(worker.start_run(worker.register(graph), fetches=["out"], step_id=step_id))
    return [float(fetched(call.result())["out"]) for call in calls]


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_tasks_start_in_any_order_and_are_reached_at_their_configured_addresses(order):
    """They share a port, so a peer that was sought at localhost would be the wrong one, or none."""
    port = free_addresses(1)[0].split(":")[1]
    cluster = {"ps": [f"127.0.0.{host}:{port}" for host in (2, 3, 4)]}
    with contextlib.ExitStack() as stack:
        daemons = {index: stack.enter_context(Daemon.in_cluster(cluster, "ps", index)) for index in order}
        assert [daemons[index].address for index in range(3)] == cluster["ps"]
        assert pass_round([Worker(address) for address in cluster["ps"]], 1) == [2, 0, 1]


def test_tasks_on_port_0_reach_each_other_through_the_cluster_of_a_session():
    def on_port_0(host):
        return Daemon.in_cluster({"local": [f"{host}:0"]}, "local")

    master = tf.distribute.Server.create_local_server()
    with on_port_0("127.0.0.2") as first, on_port_0("127.0.0.3") as second, tf.Graph().as_default():
        cluster = {"worker": [master.target.removeprefix("grpc://")], "ps": [first.address, second.address]}
        with tf.device("/job:ps/task:0"):
            source = tf.Variable(3.0)
        with tf.device("/job:ps/task:1"):
            total = tf.Variable(1.0)
            step = total.assign_add(source)
        config = v1.ConfigProto(cluster_def=tf.train.ClusterSpec(cluster).as_cluster_def())
        with v1.Session(master.target, config=config) as session:
            session.run(v1.global_variables_initializer())
            assert [session.run(step) for _ in range(2)] == [4, 7]


def test_ipv6_between_tasks_and_from_the_load_generator():
    cluster = {"ps": [f"[::1]:{address.split(':')[1]}" for address in free_addresses(2)]}
    with Daemon.in_cluster(cluster, "ps", 0), Daemon.in_cluster(cluster, "ps", 1):
        assert pass_round([Worker(address) for address in cluster["ps"]], 1) == [1, 0]
        for via in ("star", "grpc", "worker"):
            flags = ["--target", ",".join(cluster["ps"]), "--via", via, "--seconds", "0.05", "--json"]
            report = json.loads(subprocess.check_output([BUILD / "bin/paramd-bench", *flags], timeout=60))
            assert report["errors"] == 0 < report["calls"]
