"""Ways in which parameter servers are known to fail, what paramd does in each case, and the test that holds it to that.

Paths are under tests/. This file has the tests that fit nowhere else.

Memory and size

- Memory creeps up over days. paramd frees a step's state when it ends.
    slow/test_soak.py::test_100_000_steps_leave_nothing_behind
- It rises with each session. paramd frees a session's graphs and kernels with it.
    interop/test_failure_modes.py::test_sessions_that_fetch_a_constant_leave_nothing_behind
- More workers exhaust it. paramd slows senders down to its budget.
    interop/test_limits.py::test_a_crowd_is_slowed_down_and_not_refused
- A message hits a parser's cap. paramd needs no setting up to 2 GiB.
    slow/test_overload.py::test_300_mb_need_no_setting
- A tensor above 2 GiB aborts the process. paramd answers with an error that gives the size.
    slow/test_overload.py::test_a_fetch_just_under_and_just_over_2_gib
- Saving a large variable hangs. paramd streams it.
    slow/test_large_checkpoint.py::test_a_table_of_over_4_gib_is_exchanged
- Nobody can tell what uses the memory. paramd lists it, and the list adds up.
    interop/test_observing.py::test_what_is_listed_adds_up_to_the_allocators_total

Stopping and restarting

- The ps cannot be stopped cleanly. paramd drains, fails waiting calls and exits with 0.
    interop/test_lifetime.py::test_a_drain_ends_with_its_time_or_a_second_signal
- A stop hangs before it has saved. paramd saves and exits without what is stuck.
    interop/test_stopping.py::test_a_stop_saves_and_ends_whichever_thread_is_stuck
- A clean stop ends a job that a crash would not. paramd gives UNAVAILABLE, never CANCELLED.
    interop/test_stopping.py::test_calls_that_arrive_during_a_stop_are_unavailable_and_never_cancelled
- It outlives its job. paramd has `--idle-exit`.
    interop/test_lifetime.py::test_idle_exit_waits_for_the_job_to_begin_and_for_its_last_call
- Restarting it crashes the workers. paramd gives the errors from which TensorFlow recovers.
    interop/test_failure_modes.py::test_a_monitored_session_resumes_from_its_checkpoint_after_a_kill
- Workers use a device from before a restart. paramd has a new incarnation, and aborts old keys at once.
    interop/test_daemon.py::test_a_restart_changes_the_incarnation_and_forgets_graphs
    interop/test_worker_service.py::test_a_wrong_incarnation_is_aborted
- A kill hangs the job and loses its values. paramd keeps the last whole checkpoint and snapshot.
    interop/test_failure_modes.py::test_a_kill_during_a_save_fails_the_call_and_spares_the_last_checkpoint
    interop/test_snapshots.py::test_killing_it_loses_no_completed_snapshot
- A crash or a power cut loses answered updates. paramd logs them before it answers.
    slow/test_wal_crashes.py::test_200_crashes_under_load_lose_nothing
- A sync fails, and the next one seems to work. paramd never syncs that file again, and takes the changes back.
    python/test_wal_faults.py::test_a_change_whose_sync_fails_is_refused_and_never_seen
- Training stops, or loses updates, when a machine dies. paramd has a copy take over.
    slow/test_cluster_storm.py::test_no_client_notices_a_storm
- A full disk takes it down. paramd refuses changes until there is room, and serves reads.
    slow/test_wal_crashes.py::test_a_full_disk_refuses_changes_until_there_is_room
- A worker retries a refusal for ever. paramd keeps UNAVAILABLE and ABORTED for what may pass.
    interop/test_failure_modes.py::test_refusals_that_will_never_change_are_not_ones_that_tensorflow_retries
- Shards on separate disks cannot be merged. paramd names the file, and keeps the older checkpoint.
    interop/test_checkpoint_safety.py::test_a_bad_shard_fails_the_merge_and_changes_nothing

Stalls and speed

- Training stalls with no error. paramd shows each wait with its key and age.
    interop/test_observing.py::test_a_receive_with_no_sender_shows_its_key_and_age_until_it_is_cancelled
- Synchronous training sticks when workers leave. paramd gives back a dead worker's tokens; closing a queue wakes all.
    interop/test_failure_modes.py::test_a_killed_workers_dequeue_takes_no_token_and_closing_wakes_the_rest
- A host vanishes, and its calls hang. paramd notices within 30 s.
    interop/test_vanished_hosts.py::test_both_sides_notice_a_cut_link_while_slow_and_paused_clients_are_kept
- A task returns with a new address. paramd dials it anew.
    interop/test_vanished_hosts.py::test_a_task_that_returns_elsewhere_is_reached_while_its_old_connection_still_looks_alive
- One paused worker stalls the rest. paramd gives each connection a quota.
    interop/test_slow_clients.py::test_unread_answers_leave_room_for_others_and_none_fails
- Start-up waits for a peer with no reason given. paramd logs the peer, its address and the error.
    interop/test_daemon.py::test_a_late_peer_is_named_in_the_log_and_then_reached_without_the_proxy
- One ps carries most of the traffic. paramd counts calls and bytes for each variable.
    interop/test_observing.py::test_a_skewed_load_puts_its_hot_variable_on_top
- Latency swamps a small model. paramd takes one call a step on its own interface.
    interop/test_failure_modes.py::test_a_step_takes_three_calls_from_tensorflow_and_one_on_star
- Transfers use little of the link. paramd copies a tensor at most once.
    make bench-transfer

Addresses and access

- It listens on every interface. paramd binds only a loopback entry's address.
    interop/test_daemon.py::test_a_loopback_entry_binds_that_address_only
- There is no TLS. paramd has it, and then serves no plain port.
    interop/test_tls.py::test_no_plain_port_is_left
- Proxy variables divert the cluster's traffic. paramd ignores them.
    interop/test_daemon.py::test_a_late_peer_is_named_in_the_log_and_then_reached_without_the_proxy
- Tasks on port 0 cannot reach each other. paramd logs its port, and takes a session's cluster.
    interop/test_failure_modes.py::test_tasks_on_port_0_reach_each_other_through_the_cluster_of_a_session
- Peers are sought at localhost. paramd uses the configured addresses.
    interop/test_failure_modes.py::test_tasks_start_in_any_order_and_are_reached_at_their_configured_addresses
- An IPv6 address is split at its colons. paramd takes `[::1]:2222` everywhere.
    interop/test_failure_modes.py::test_ipv6_between_tasks_and_from_the_load_generator
    interop/test_profiling.py::test_paramctl_merges_daemons_on_ipv4_and_ipv6
- An operator's `TF_CONFIG` is rejected. paramd reads its usual spellings.
    unit/identity_test.c
"""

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


def test_the_list_above_names_tests_that_exist():
    named = re.findall(r"([\w/]+\.py)::(\w+)", __doc__)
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
