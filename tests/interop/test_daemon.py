"""Starting, listening, reaching peers and stopping."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from harness.tasks import PARAMD, Daemon, environment, free_addresses, task_flags
from harness.worker import Worker, fails_with, fetched, message


def run_paramd(*flags, **env):
    return subprocess.run([PARAMD, *flags], capture_output=True, text=True, timeout=30, env=environment(**env))


def test_help_and_version():
    assert "--cluster JSON|@FILE" in run_paramd("--help").stdout
    version = run_paramd("--version")
    assert (version.returncode, version.stdout.split()[0]) == (0, "paramd")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--treads", "2"], "unknown flag --treads"),
        (["--threads", "0"], "from 1 to"),
        (["--job"], "--job needs a value"),
        (["--cluster", "@/no/such/file"], "/no/such/file"),
        (["--job", "a\nb"], "cluster is missing"),
    ],
)
def test_bad_flags_are_named(flags, cause):
    done = run_paramd(*flags)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert cause in done.stderr


def test_tf_config_names_the_task():
    config = {"cluster": {"store": ["far.invalid:1", "localhost:0"]}, "task": {"type": "store", "index": 1}}
    with Daemon(env={"TF_CONFIG": json.dumps(config)}) as daemon:
        assert Worker(daemon.address).device.name == "/job:store/replica:0/task:1/device:CPU:0"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_port_in_use_is_an_error(daemon, host):
    address = f"{host}:{daemon.address.split(':')[1]}"
    done = run_paramd("--listen", address)
    assert done.returncode == 1
    assert f"cannot listen on {address}: Address already in use" in done.stderr


def test_a_loopback_entry_binds_that_address_only():
    with Daemon.in_cluster({"ps": ["127.0.0.2:0"]}) as daemon:
        port = int(daemon.address.split(":")[1])
        socket.create_connection(("127.0.0.2", port)).close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.3", port))


def test_threads_follow_the_cores_that_the_process_may_use():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with Daemon.alone() as daemon:
            names = [path.read_text() for path in Path(f"/proc/{daemon.process.pid}/task").glob("*/comm")]
    finally:
        os.sched_setaffinity(0, allowed)
    assert names.count("pd-pool\n") == 1


def test_sigterm_fails_waiting_calls():
    with Daemon.alone() as daemon:
        worker = Worker(daemon.address)
        graph = worker.graph()
        graph.receive("never")
        calls = [
            worker.start_run(worker.register(graph)),
            worker.start("RecvTensor", step_id=1, rendezvous_key=graph.key("never")),
        ]
        worker.until_waiting(2)
    for call in calls:
        with fails_with("UNAVAILABLE", "shutting down"):
            call.result()


def test_sigterm_stops_a_daemon_whose_parent_had_it_blocked():
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        with Daemon.alone() as daemon:
            daemon.process.terminate()
            assert daemon.process.wait(timeout=30) == 0
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def test_a_restart_changes_the_incarnation_and_forgets_graphs():
    cluster = {"ps": free_addresses(1)}
    with Daemon.in_cluster(cluster) as daemon:
        old = Worker(daemon.address)
        handle = old.register(old.graph())
    with Daemon.in_cluster(cluster) as daemon:
        new = Worker(daemon.address)
        new.register(new.graph())
        assert new.device.incarnation != old.device.incarnation
        with fails_with("ABORTED"):
            new.run(handle)


def relay(receiver, sender_device):
    graph = receiver.graph()
    graph.send(graph.receive("edge", sender=sender_device), "out")
    return receiver.register(graph)


def test_a_late_peer_is_named_in_the_log_and_then_reached_without_the_proxy():
    cluster = {"ps": free_addresses(2)}
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(["grpc_proxy", "https_proxy", "http_proxy"], url) | {"no_proxy": "", "no_grpc_proxy": ""}
        with Daemon.in_cluster(cluster, env=env) as first:
            receiver = Worker(first.address)
            absent = message("DeviceAttributes", name="/job:ps/replica:0/task:1/device:CPU:0", incarnation=1)
            waiting = receiver.start_run(relay(receiver, absent), fetches=["out"])
            first.wait_for_log(rf"peer /job:ps/task:1 at {cluster['ps'][1]} has been unreachable.*Connection refused")
            with Daemon.in_cluster(cluster, "ps", 1) as second:
                with fails_with("ABORTED", "different device incarnation"):
                    waiting.result()
                sender = Worker(second.address)
                graph = sender.graph()
                graph.send(graph.const([1.0, 2.0]), "edge", receiver=receiver.device)
                waiting = receiver.start_run(relay(receiver, sender.device), fetches=["out"], step_id=9)
                sender.run(sender.register(graph), step_id=9)
                assert list(fetched(waiting.result())["out"]) == [1, 2]
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_a_sender_outside_the_cluster_is_refused(worker):
    with fails_with("INVALID_ARGUMENT", "/job:stranger", "not in this daemon's cluster"):
        relay(worker, message("DeviceAttributes", name="/job:stranger/replica:0/task:0/device:CPU:0"))


@pytest.mark.parametrize(
    "rpc_options", [{"cache_rpc_response": True}, {"compression_algorithm": "gzip", "compression_level": 2}]
)
def test_workers_with_other_rpc_options(rpc_options):
    v1 = tf.compat.v1
    ps, own = free_addresses(2)
    cluster = {"ps": [ps], "worker": [own]}
    server = tf.distribute.Server(cluster, job_name="worker", config=v1.ConfigProto(rpc_options=rpc_options))
    with Daemon(*task_flags(cluster)), tf.Graph().as_default():
        with tf.device("/job:worker"):
            amount = v1.placeholder(tf.float32, [10_000])
        with tf.device("/job:ps"):
            total = tf.Variable(tf.zeros([10_000]))
        with v1.Session(server.target) as session:
            session.run(total.initializer)
            for _ in range(3):
                result = session.run(total.assign_add(amount), {amount: np.ones(10_000)})
    assert (result == 3).all()
