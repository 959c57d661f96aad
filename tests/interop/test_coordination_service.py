"""TensorFlow's coordination service, call by call. tests/slow/test_coordinated_job.py has whole jobs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import grpc
import pytest

from harness import schemas
from harness.eager import Context, server_def
from harness.tasks import Daemon, free_addresses, wait_for
from harness.worker import Worker, fails_with, message

DISCONNECTED, CONNECTED, FAILED = 2, 3, 4
UNAVAILABLE = 14
NEVER = 3_600_000  # a heartbeat timeout, in milliseconds


def task(index, job="worker"):
    return {"job_name": job, "task_id": index}


class Service:
    """The coordination service of a daemon, which is the ps of that index."""

    def __init__(self, daemon, cluster=None, index=0):
        self.worker, self.cluster, self.index = Worker(daemon.address), cluster or {"ps": [daemon.address]}, index

    def turn_on(self, timeout=NEVER, **changes):
        config = {
            "service_type": "standalone",
            "service_leader": "/job:ps/replica:0/task:0",
            "enable_health_check": True,
            "heartbeat_timeout_in_ms": timeout,
            "allow_new_incarnation_to_reconnect": True,
        }
        server = server_def(self.cluster, experimental={"coordination_config": config | changes})
        Context(self.worker).call("CreateContext", server_def=server | {"task_index": self.index})
        return self

    def start(self, method, timeout=60, **fields):
        reply_type = schemas.message(f"tensorflow.{method}Response")
        path = f"/tensorflow.CoordinationService/{method}"
        call = self.worker.channel.unary_unary(path, response_deserializer=reply_type.FromString)
        return call.future(message(f"{method}Request", **fields).SerializeToString(), timeout=timeout)

    def __call__(self, method, **fields):
        return self.start(method, **fields).result()

    def state(self, name):
        (info,) = self("GetTaskState", source_task=[name]).task_state
        assert info.task == message("CoordinatedTask", **name)
        return info.state, info.error_code


@pytest.fixture
def leader(daemon):
    return Service(daemon).turn_on()


def test_a_task_fails_when_its_heartbeats_stop_and_may_come_back(leader):
    assert leader.state(task(0)) == (DISCONNECTED, 0)
    registered = leader("RegisterTask", source_task=task(0), incarnation=1)
    beat = leader("Heartbeat", source_task=task(0), incarnation=1)
    assert beat.leader_incarnation == registered.leader_incarnation != 0
    assert leader.state(task(0)) == (CONNECTED, 0)

    leader.turn_on(timeout=100)
    wait_for(lambda: leader.state(task(0)) == (FAILED, UNAVAILABLE), "the heartbeats to be missed")
    assert leader.state(task(0, "ps")) == (CONNECTED, 0)
    with fails_with("ABORTED", "heartbeat timeout"):
        leader("Heartbeat", source_task=task(0), incarnation=1)

    leader.turn_on()
    for incarnation in (2, 3):  # The second restart comes before any heartbeat is missed.
        leader("RegisterTask", source_task=task(0), incarnation=incarnation)
    with fails_with("ABORTED", "another incarnation"):
        leader("Heartbeat", source_task=task(0), incarnation=2)
    assert leader.state(task(0)) == (CONNECTED, 0)
    leader("ShutdownTask", source_task=task(0))
    assert leader.state(task(0)) == (DISCONNECTED, 0)


def test_a_restart_that_is_not_allowed_needs_a_reset(leader):
    leader.turn_on(allow_new_incarnation_to_reconnect=False)
    for _ in range(2):
        leader("RegisterTask", source_task=task(1), incarnation=1)
    with fails_with("ABORTED", "it has restarted"):
        leader("RegisterTask", source_task=task(1), incarnation=2)
    assert leader.state(task(1))[0] == FAILED
    leader("ResetTask", source_task=task(1))
    leader("RegisterTask", source_task=task(1), incarnation=2)
    assert leader.state(task(1)) == (CONNECTED, 0)


def test_a_reported_error_is_the_state_of_its_task(leader):
    report = {"error_origin": task(2), "error_code": 15, "error_message": "%s is lost"}
    with fails_with("FAILED_PRECONDITION", "not connected"):
        leader("ReportErrorToService", **report)
    leader("RegisterTask", source_task=task(2), incarnation=1)
    leader("ReportErrorToService", **report)
    (info,) = leader("GetTaskState", source_task=[task(2)]).task_state
    assert (info.error_code, info.error_message, info.error_payload.source_task) == (15, "%s is lost", info.task)


def test_keys_and_values(leader):
    waiting = leader.start("GetKeyValue", key="/a//b/")
    with fails_with("DEADLINE_EXCEEDED"):
        leader("GetKeyValue", key="a/b", timeout=0.05)
    for key in ("a/b", "a", "ab"):
        leader("InsertKeyValue", kv={"key": key, "value": b"\0" + key.encode()})
    assert waiting.result().kv == message("KeyValueEntry", key="/a//b/", value=b"\0a/b")
    with fails_with("ALREADY_EXISTS"):
        leader("InsertKeyValue", kv={"key": "ab/"})
    leader("InsertKeyValue", kv={"key": "ab/", "value": b"new"}, allow_overwrite=True)
    leader("DeleteKeyValue", key="a")
    for key in ("a", "a/b"):
        with fails_with("NOT_FOUND"):
            leader("TryGetKeyValue", key=key)
    assert leader("TryGetKeyValue", key="ab").kv.value == b"new"
    with fails_with("RESOURCE_EXHAUSTED", "16 MiB"):
        leader("InsertKeyValue", kv={"key": "large", "value": bytes(16 << 20)})


def test_refusals_name_their_cause(leader):
    with fails_with("UNIMPLEMENTED", "has no Barrier"):
        leader("Barrier", barrier_id="start")
    with fails_with("UNIMPLEMENTED", "not 'borg'"):
        leader.turn_on(service_type="borg")
    with fails_with("INVALID_ARGUMENT", "/job:chief/task:0, is not in the cluster"):
        leader.turn_on(service_leader="/job:chief/task:0")
    for method in ("RegisterTask", "Heartbeat", "ResetTask", "ReportErrorToService"):
        with fails_with("INVALID_ARGUMENT", "names no task"):
            leader(method)
    leader("RegisterTask", source_task=task(0, "j" * 1024), incarnation=1)
    with fails_with("INVALID_ARGUMENT", "a job's name has 1025 bytes, and the limit is 1024"):
        leader("RegisterTask", source_task=task(0, "j" * 1025), incarnation=1)


def test_another_ps_registers_and_is_missed_when_it_stops():
    cluster, second = {"ps": free_addresses(2)}, task(1, "ps")
    with Daemon.in_cluster(cluster, "ps", 1) as daemon:
        Service(daemon, cluster, 1).turn_on(timeout=400)  # before there is a leader
        with Daemon.in_cluster(cluster) as first:
            leader = Service(first, cluster)
            leader.turn_on(force_disable=True)
            with fails_with("INTERNAL", "Coordination service is not enabled."):
                leader.state(second)
            leader("ResetTask", source_task=task(0))
            leader.turn_on()
            daemon.wait_for_log("registered with the coordination service")
            assert leader.state(second) == (CONNECTED, 0)

        # A leader that has restarted learns of the task from its heartbeats.
        with Daemon.in_cluster(cluster) as first:
            leader = Service(first, cluster).turn_on()
            wait_for(lambda: leader.state(second) == (CONNECTED, 0), "a heartbeat")

            # The next context clears a failure.
            leader("ReportErrorToService", error_origin=second, error_code=13)
            daemon.wait_for_log("cannot send a heartbeat")
            Service(daemon, cluster, 1).turn_on(timeout=400)
            wait_for(lambda: leader.state(second) == (CONNECTED, 0), "the task to register again")

            daemon.stop()
            waiting = leader.start("GetKeyValue", key="never")
            leader.turn_on(timeout=100)
            wait_for(lambda: leader.state(second) == (FAILED, UNAVAILABLE), "the heartbeats to be missed")
        assert waiting.exception().code().name == "UNAVAILABLE"


def test_the_wait_for_a_lost_heartbeat_does_not_put_off_the_next():
    """A call is given up after half a timeout. With a quarter before and after it, one loss would fail the task."""
    timeout, arrivals = 0.4, []

    def lose(_, call):
        arrivals.append(time.monotonic())
        given_up = threading.Event()
        if call.add_callback(given_up.set):
            given_up.wait()
        return b""

    methods = {"RegisterTask": lambda *_: b"", "Heartbeat": lose}
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    service = grpc.method_handlers_generic_handler("tensorflow.CoordinationService", handlers)
    leader = grpc.server(ThreadPoolExecutor(4), [service])
    cluster = {"ps": [f"127.0.0.1:{leader.add_insecure_port('127.0.0.1:0')}", *free_addresses(1)]}
    leader.start()
    try:
        with Daemon.in_cluster(cluster, "ps", 1) as daemon:
            Service(daemon, cluster, 1).turn_on(timeout=int(timeout * 1000))
            wait_for(lambda: any(b - a < 0.6 * timeout for a, b in pairwise(arrivals)), "a prompt heartbeat", 10)
    finally:
        leader.stop(0).wait()
