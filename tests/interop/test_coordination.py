"""Mutexes, the lifetime of resources, waiters at a reset or a shutdown, and whole jobs that use all of these."""

import concurrent.futures

import pytest
import tensorflow as tf

from harness.graphs import unique
from harness.sequences import Call, Resource, Running
from harness.tasks import Daemon, wait_for
from harness.worker import Worker, fails_with

INTS = {"component_types": [tf.int32], "shapes": [[]]}
SIZE = Call("QueueSizeV2")


def test_a_critical_section_loses_no_update(worker):
    name, mutex, int32 = unique("counter"), unique("mutex"), {"dtype": tf.int32}
    graph = worker.graph()
    graph.add("AssignVariableOp", graph.variable(name, tf.int32), graph.const(0), **int32)
    worker.run_once(graph)

    # The value goes out to the client and comes back, so steps would overlap if they could.
    graph = worker.graph()
    variable, lock = graph.variable(name, tf.int32), graph.add("MutexLock", graph.add("MutexV2", shared_name=mutex))
    graph.send(graph.add("ReadVariableOp", variable, f"^{lock}", **int32), "old", tf.int32)
    written = graph.add("AssignVariableOp", variable, graph.receive("new", tf.int32), **int32)
    graph.add("ConsumeMutexLock", lock, f"^{written}")
    handle = worker.register(graph)

    def increment(_):
        step = {"step_id": next(worker.step_ids), "is_partial": True}
        old = worker.run(handle, {}, ["old"], **step)["old"]
        worker.run(handle, {"new": int(old) + 1}, is_last_partial_run=True, **step)
        return old

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert sorted(threads.map(increment, range(120))) == list(range(120))


def start_holding(worker, mutex, signals):
    """A step that takes the mutex, says so on the queue `signals`, and never lets go."""
    graph = worker.graph()
    lock = graph.add("MutexLock", graph.add("MutexV2", shared_name=mutex))
    graph.add("QueueEnqueueV2", signals.add_to(graph), graph.const(1), f"^{lock}", Tcomponents=[tf.int32])
    graph.add("ConsumeMutexLock", lock, "^" + graph.receive("never"))
    return worker.start_run(worker.register(graph))


def test_a_cancelled_step_gives_up_its_lock(worker):
    mutex, signals = unique("mutex"), Resource(worker, "FIFOQueueV2", **INTS)
    holder = start_holding(worker, mutex, signals)
    wait_for(lambda: signals.run(SIZE) == [1], "the first holder")
    follower = start_holding(worker, mutex, signals)
    holder.cancel()
    wait_for(lambda: signals.run(SIZE) == [2], "the second holder")
    follower.cancel()


def test_anonymous_mutexes_are_distinct(worker):
    signals = Resource(worker, "FIFOQueueV2", **INTS)
    holders = [start_holding(worker, "cd2c89b7-88b7-44c8-ad83-06c2a9158347", signals) for _ in range(2)]
    wait_for(lambda: signals.run(SIZE) == [2], "both holders")
    for holder in holders:
        holder.cancel()


def test_a_lock_cannot_be_sent(worker):
    graph = worker.graph()
    graph.send(graph.add("MutexLock", graph.add("MutexV2")), "lock", tf.variant)
    with fails_with("NOT_FOUND", "_Send", "variant"):
        worker.register(graph)


def test_a_handle_of_another_kind_is_refused(stock, worker):
    for task in (stock, worker):
        assert Resource(task, "MutexV2").outcome(SIZE) == "INVALID_ARGUMENT"


@pytest.mark.parametrize("by_node_name", [False, True])
def test_a_private_resource_lasts_as_long_as_its_session(by_node_name, stock, worker):
    attrs = {"key_dtype": tf.int32, "value_dtype": tf.int32, "shared_name": "", "use_node_name_sharing": by_node_name}
    for task in (stock, worker):
        name, sizes = unique("table"), []
        for key in range(2):
            session = unique("session")
            task.call("CreateWorkerSession", session_handle=session)
            table = Resource(task, "MutableHashTableV2", name=name, session=session, **attrs)
            table.run(Call("LookupTableInsertV2", [key], [0]))
            sizes += table.run(Call("LookupTableSizeV2"))
            task.call("DeleteWorkerSession", session_handle=session)
        assert sizes == [1, 2 if by_node_name else 1]


def test_a_private_resource_is_deleted_with_its_session(worker):
    session = {"session_handle": unique("session")}
    worker.call("CreateWorkerSession", **session)
    graph, session["create_worker_session_called"] = worker.graph(), True
    graph.send(graph.add("FIFOQueueV2", **INTS), "handle", tf.resource)
    reply = worker.call("RunGraph", **worker.run_fields(worker.register(graph, **session), {}, ["handle"], **session))

    graph = worker.graph()
    graph.add("QueueSizeV2", graph.receive("handle", tf.resource))
    worker.run_once(graph, {"handle": reply.recv[0].tensor})
    worker.call("DeleteWorkerSession", session_handle=session["session_handle"])
    with fails_with("NOT_FOUND"):
        worker.run_once(graph, {"handle": reply.recv[0].tensor})


def park_waiters(worker):
    """Steps that wait on an empty queue, a full one and an accumulator."""
    empty, full = (Resource(worker, "FIFOQueueV2", capacity=1, **INTS) for _ in range(2))
    empty.run(Call("QueueEnqueueV2", (1,)))
    waiters = [empty.start(Call("QueueDequeueManyV2", 2, component_types=[tf.int32]))]
    waiters.append(full.start(Call("QueueEnqueueManyV2", ([1, 2, 3],))))
    wait_for(lambda: empty.run(SIZE) + full.run(SIZE) == [0, 1], "the queues' waiters")

    # An asynchronous op starts before a step's later nodes run, so the signal comes after the take has begun.
    graph, signals = worker.graph(), Resource(worker, "FIFOQueueV2", **INTS)
    handle = graph.add("ConditionalAccumulator", dtype=tf.float32, shape=[])
    graph.add("AccumulatorTakeGradient", handle, graph.const(1), dtype=tf.float32)
    later = graph.add("AccumulatorNumAccumulated", handle)
    graph.add("QueueEnqueueV2", signals.add_to(graph), later, Tcomponents=[tf.int32])
    waiters.append(Running(worker.start_run(worker.register(graph))))
    wait_for(lambda: signals.run(SIZE) == [1], "the accumulator's waiter")
    return full, waiters


def test_a_reset_cancels_waiters_and_empties_queues(worker):
    full, waiters = park_waiters(worker)
    worker.call("CleanupAll")
    assert [waiter.outcome() for waiter in waiters] == ["CANCELLED"] * 3
    assert full.run(SIZE) == [0]


def test_the_daemon_stops_cleanly_with_waiters():
    with Daemon.alone() as daemon:
        worker = Worker(daemon.address)
        signals = Resource(worker, "FIFOQueueV2", **INTS)
        waiters = [Running(start_holding(worker, "mutex", signals)) for _ in range(3)] + park_waiters(worker)[1]
    assert {waiter.outcome() for waiter in waiters} == {"UNAVAILABLE"}
