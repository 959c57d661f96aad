"""Groups whose members die, stop answering and come back; and the programs that drive groups."""

import contextlib
import json
import signal
import struct
import subprocess

import numpy as np
import pytest

from harness.groups import (
    LEADER,
    Cluster,
    Member,
    collective,
    keys,
    outcome,
    reduce_graph,
    run_while_killing,
    task_name,
)
from harness.native import StarClient, frame
from harness.tasks import BUILD, PARAMD, Daemon, Process, task_flags, wait_for
from harness.worker import Worker, fails_with, fetched

ONES = np.ones(4, np.float32)


def step(members, graph, value=ONES):
    return [outcome(wait) for wait in [member.start(graph, {"x": value}) for member in members]]


def recover(members, graph):
    """Each is told once, and then the step succeeds."""
    for member in members:
        with fails_with("ABORTED"):
            member.run(graph, {"x": ONES})
    assert [result["y"][0] for result in step(members, graph)] == [len(members)] * len(members)


def test_steps_have_the_right_sums_while_daemons_are_killed():
    run_while_killing(steps=250, seed=1)


@pytest.fixture(scope="module")
def cluster():
    with Cluster([Daemon] * 3) as three:
        yield three


@pytest.fixture
def members(cluster):
    key = next(keys)
    return [Member(address, key) for address in cluster.addresses]


@pytest.mark.parametrize("victim", [0, 2], ids=["leader", "follower"])
def test_a_death_fails_the_step_on_the_others_and_is_named(cluster, members, victim):
    graph = reduce_graph(3, members[0].key, ONES)
    step(members, graph)
    others = [member for member in members if member is not members[victim]]
    waits = [member.start(graph, {"x": ONES}) for member in others]
    wait_for(lambda: all(member.sequence().running for member in others), "the step")
    cluster.tasks[victim].kill()
    for wait in waits:
        with fails_with("UNAVAILABLE", f"lost the member {task_name(victim)}"):
            wait()
    cluster.start(victim)
    members[victim].connect()
    with fails_with("ABORTED"):
        members[victim].run(graph, {"x": ONES})
    wait_for(lambda: len({member.sequence().first_step_id for member in members}) == 1, "one sequence")
    for member in others:
        with fails_with("ABORTED"):
            member.run(graph, {"x": ONES})
    assert [result["y"][0] for result in step(members, graph)] == [3] * 3


def test_a_member_that_stands_still_is_named_and_nothing_is_left(cluster, members):
    large = np.ones(1 << 18, np.float32)
    graph = reduce_graph(3, members[0].key, ONES, timeout_seconds=1.5)
    patient = reduce_graph(3, members[0].key, ONES)
    step(members, patient, large)
    before = [member.client.ask("GetStatus").memory_bytes for member in members]
    cluster.tasks[1].process.send_signal(signal.SIGSTOP)
    try:
        for error in step(members[::2], graph, large):
            assert f"no answer from {task_name(1)}" in error.details()
        # While it is away, the leader knows whom the group lacks.
        assert [error.code().name for error in step(members[::2], graph)] == ["ABORTED"] * 2
        for error in step(members[::2], graph):
            assert f"Missing: {task_name(1)}" in error.details()
    finally:
        cluster.tasks[1].process.send_signal(signal.SIGCONT)
    wait_for(
        lambda: len({m.sequence().first_step_id for m in members}) == 1 and members[0].sequence().changes == 2, "news"
    )
    recover(members, patient)
    for member, bytes_before in zip(members, before, strict=True):
        status = member.client.ask("GetStatus")
        assert status.live_steps == 0 and status.memory_bytes < bytes_before + 200_000


def test_a_caller_that_missed_an_answer_starts_a_new_sequence(members):
    graph = reduce_graph(3, members[0].key, ONES)
    step(members, graph)
    members[2].previous = -1
    with fails_with("ABORTED", "lost its place"):
        members[2].run(graph, {"x": ONES})
    wait_for(lambda: all(member.sequence().changes for member in members), "the news")
    for member in members[:2]:
        with fails_with("ABORTED"):
            member.run(graph, {"x": ONES})
    assert [result["y"][0] for result in step(members, graph)] == [3] * 3


def test_waits_for_an_absent_leader_end():
    with Cluster([None, Daemon], "--step-timeout", "0.3") as cluster:
        member = Member(cluster.addresses[1], 1)
        with fails_with("UNAVAILABLE", "group leader " + LEADER):
            member.run(reduce_graph(2, 1, ONES), {"x": ONES})


def test_a_group_without_a_leader_is_told_so_and_waits_end_with_the_daemon():
    with Daemon.alone() as daemon:
        member = Member(daemon.address, 1)
        with fails_with("DEADLINE_EXCEEDED", "only 1 of the 2", "--collective-leader"):
            member.run(reduce_graph(2, 1, ONES, timeout_seconds=0.6), {"x": ONES})
        member = Member(daemon.address, 2)
        wait = member.start(reduce_graph(2, 2, ONES), {"x": ONES})
        wait_for(lambda: member.sequence() and member.sequence().running, "the step")
    with fails_with("UNAVAILABLE", "shutting down"):
        wait()


@pytest.mark.parametrize(
    ("leader", "fragment"), [("worker:0", "must name a task"), ("/job:chief/task:0", "not in the cluster")]
)
def test_a_bad_leader_is_refused(leader, fragment):
    flags = task_flags({"worker": ["127.0.0.1:1"]}, "worker")
    done = subprocess.run([PARAMD, *flags, "--collective-leader", leader], capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and fragment in done.stderr


def test_a_restarted_member_rejoins_under_a_tensorflow_master(cluster):
    key = next(keys)

    def errors():
        step_id, calls = next(keys), []
        for worker in map(Worker, cluster.addresses):
            graph = worker.graph()
            graph.send(collective(graph, "CollectiveReduceV2", graph.const(ONES), 3, key, dtype=np.float32), "y")
            calls.append((worker, worker.start_run(worker.register(graph), fetches=["y"], step_id=step_id)))
        assert all(call.exception() or fetched(call.result())["y"][0] == 3 for _, call in calls)
        return [call.exception() for _, call in calls if call.exception()]

    assert not errors()
    cluster.restart(0)
    assert not errors()


def peer_frame(kind, incarnation=0, text=b"", payload=b""):
    return frame(6, 0, struct.pack("<I3iq2i2Q", kind, 0, 0, 0, 1, 1, 1, incarnation, 0) + text, payload)


@pytest.mark.parametrize(
    ("frames", "fragment"),
    [
        (frame(6, 0, b"short"), "only 5 bytes"),
        (peer_frame(2), "not said hello"),
        (peer_frame(1, 7) + peer_frame(1, 7), "bad hello"),
        (peer_frame(1, 7) + peer_frame(2, payload=b"1234") + peer_frame(99), "unknown kind 99"),
        (peer_frame(1, 7) + peer_frame(2, text=b"x" * 256), "too large a slice"),
        (peer_frame(1, 7) + peer_frame(4), "was not told"),
    ],
    ids=range(6),
)
def test_a_malformed_member_is_hung_up_on(frames, fragment):
    with Daemon.alone() as daemon, contextlib.closing(StarClient(daemon.address)) as client:
        client.socket.sendall(frames)
        assert client.input.read() == b""
        daemon.wait_for_log(fragment)


# ---- Programs ----


def program(name, *arguments, exit_code=0):
    done = subprocess.run([BUILD / "bin" / name, *arguments], capture_output=True, text=True, timeout=90)
    assert done.returncode == exit_code, done.stderr
    return done.stderr if exit_code else done.stdout


def test_paramctl_shows_sequences(cluster, members):
    step(members, reduce_graph(3, members[0].key, ONES))
    shown = json.loads(program("paramctl", "sequences", "--target", cluster.addresses[0], "--json"))
    (own,) = [sequence for sequence in shown["sequences"] if sequence["key"] == str(members[0].key)]
    assert shown["is_leader"] and int(own["next_step_id"]) == members[0].previous + 1 and len(own["members"]) == 3
    text = program("paramctl", "sequences", "--target", cluster.addresses[1])
    assert f"follows the leader {LEADER}" in text and own["next_step_id"] in text


@pytest.mark.parametrize("via", ["star", "grpc", "worker"])
def test_the_allreduce_workload(cluster, via):
    flags = ["--target", ",".join(cluster.addresses), "--workload", "allreduce", "--via", via, "--seconds", "0.05"]
    report = json.loads(program("paramd-bench", *flags, "--sizes", "4, 1M", "--scale", "2", "--json"))
    assert [row["bytes"] for row in report["sizes"]] == [4, 1 << 20]
    for row in report["sizes"]:
        assert row["steps"] > 0
        assert row["bus_megabytes_per_second"] == pytest.approx(4 / 3 * row["bytes"] / row["p50_us"])
    assert "multiples of 4" in program("paramd-bench", *flags, "--sizes", "4K,3", exit_code=2)


def test_the_example_survives_the_loss_of_a_worker_and_of_a_daemon(cluster):
    def start(rank):
        return Process([BUILD / "bin/data_parallel", cluster.addresses[rank], str(rank), "3", "2000"])

    def train_through_both_losses():
        """The workers' final errors, or None if the training was over before this thread could disturb it."""
        workers = [start(rank) for rank in range(3)]
        try:
            workers[0].wait_for_log("round 1:")
            workers[1].kill()
            if "round 1504:" in workers[0].log():
                return None
            workers[1] = start(1)
            workers[0].wait_for_log("round 502:")
            cluster.restart(2)
            errors = {worker.wait_for_log(r"is done: mean squared error (\S+)")[1] for worker in workers}
            assert [worker.process.wait(60) for worker in workers] == [0] * 3
            return errors
        finally:
            for worker in workers:
                worker.kill()

    errors = wait_for(train_through_both_losses, "a training to disturb")
    assert len(errors) == 1 and float.fromhex(errors.pop()) < 1e-4
