"""tensorflow.WorkerService, call by call."""

import numpy as np
import pytest
import tensorflow as tf

from harness.graphs import unique
from harness.worker import fails_with, fetched, to_array

FLOAT = {"T": tf.float32}


def negation(worker, **fields):
    graph = worker.graph()
    graph.send(graph.add("Neg", graph.receive("x"), **FLOAT), "y")
    return worker.register(graph, **fields)


def failing(worker):
    graph = worker.graph()
    graph.add("AddV2", graph.const([1.0, 2.0]), graph.const([1.0, 2.0, 3.0]), name="sum", **FLOAT)
    return worker.register(graph)


def session(worker, **fields):
    handle = unique("session")
    worker.call("CreateWorkerSession", session_handle=handle, **fields)
    return {"session_handle": handle, "create_worker_session_called": True}


def receive(worker, step_id, name, **fields):
    return worker.start("RecvTensor", step_id=step_id, rendezvous_key=worker.graph().key(name), **fields)


def test_devices_look_like_stock_ones(stock, worker):
    ours, theirs = worker.devices, stock.device
    assert [d.name for d in ours] == [theirs.name, theirs.name[:-1] + "1"]
    assert (ours[0].device_type, ours[0].memory_limit, ours[0].xla_global_id) == (
        theirs.device_type,
        theirs.memory_limit,
        theirs.xla_global_id,
    )
    assert len({0, ours[0].incarnation, ours[1].incarnation}) == 3


def test_a_master_call_says_where_to_point_the_session(daemon, worker):
    with (
        pytest.raises(tf.errors.UnimplementedError, match="point the session at a TensorFlow worker"),
        tf.Graph().as_default(),
    ):
        tf.compat.v1.Session(f"grpc://{daemon.address}").run(tf.constant(1))
    with fails_with("UNIMPLEMENTED", "/no.Such/Method"):
        worker.channel.unary_unary("/no.Such/Method")(b"")


def test_calls_that_have_nothing_to_do_succeed(worker):
    worker.call("CreateWorkerSession", session_handle=session(worker)["session_handle"])
    worker.call("DeleteWorkerSession", session_handle="unknown")
    worker.call("CleanupGraph", step_id=-12345)
    worker.call("MarkRecvFinished", request_id=5)
    assert worker.run_once(worker.graph()) == {}


def test_graphs_go_with_their_session_or_when_deregistered(worker):
    own = session(worker)
    first, second = negation(worker, **own), negation(worker, **own)
    with fails_with("ABORTED", "Graph handle is not found"):
        worker.run(first)
    worker.call("DeregisterGraph", graph_handle=first, **own)
    with fails_with("ABORTED", "Graph handle is not found"):
        worker.run(first, **own)
    assert worker.run(second, {"x": 1.0}, ["y"], **own) == {"y": -1}
    worker.call("DeleteWorkerSession", session_handle=own["session_handle"])
    with fails_with("ABORTED", "Session handle is not found"):
        worker.run(second, **own)


def test_a_restarted_master_loses_its_older_sessions(worker):
    old, other = (
        session(worker, master_task=task, master_incarnation=1) for task in ("/job:a/task:0", "/job:b/task:0")
    )
    new = session(worker, master_task="/job:a/task:0", master_incarnation=2)
    assert negation(worker, **other) != negation(worker, **new)
    with fails_with("ABORTED"):
        negation(worker, **old)


def test_random_state_belongs_to_session_and_node_name(stock, worker):
    def draws(client):
        def draw(own, extra_node):
            graph = client.graph()
            graph.const(float(extra_node))
            graph.send(
                graph.add("RandomUniform", graph.const([3]), name="noise", dtype=tf.float32, T=tf.int32, seed=1), "out"
            )
            return list(client.run(client.register(graph, **own), fetches=["out"], **own)["out"])

        first = session(client)
        return [draw(first, 0), draw(first, 1), draw(session(client), 0)]

    first, second, fresh = draws(worker)
    assert [first, second, fresh] == draws(stock)
    assert first == fresh != second


@pytest.mark.parametrize(("send", "receive"), [("_Send", "_Recv"), ("_HostSend", "_HostRecv")])
def test_an_edge_crosses_devices(worker, send, receive):
    graph, (near, far) = worker.graph(), worker.devices
    edge = {"tensor_name": "edge", "send_device": far.name, "recv_device": near.name, "send_device_incarnation": 7}
    graph.add(send, graph.const("text", device=far.name), device=far.name, T=tf.string, **edge)
    graph.send(graph.add(receive, tensor_type=tf.string, **edge), "out", tf.string)
    assert worker.run_once(graph, fetches=["out"])["out"] == b"text"


def test_two_graphs_of_one_step_meet(worker):
    sender, receiver, step_id = worker.graph(), worker.graph(), next(worker.step_ids)
    sender.send(sender.const(4.0), "shared")
    receiver.send(receiver.receive("shared"), "out")
    waiting = worker.start_run(worker.register(receiver), fetches=["out"], step_id=step_id)
    worker.run(worker.register(sender), step_id=step_id)
    assert fetched(waiting.result()) == {"out": 4}


@pytest.mark.parametrize("early", [True, False])
def test_recv_tensor_before_or_after_the_run(worker, early):
    handle, step_id = negation(worker), -next(worker.step_ids)
    if early:
        waiting = receive(worker, step_id, "y")
        worker.until_waiting(1, step_id=step_id)
    worker.run(handle, {"x": [1.0, 2.0]}, step_id=step_id)
    assert list(to_array((waiting if early else receive(worker, step_id, "y")).result().tensor)) == [-1, -2]
    with fails_with("DEADLINE_EXCEEDED"):
        receive(worker, step_id, "y", timeout=0.2).result()


def test_a_dead_tensor_is_an_empty_float(worker):
    graph, step_id = worker.graph(), next(worker.step_ids)
    graph.send(graph.add("Switch", graph.const("text"), graph.const(True), T=tf.string), "out", tf.string)
    worker.run(worker.register(graph), step_id=step_id)
    reply = receive(worker, step_id, "out").result()
    assert (reply.is_dead, to_array(reply.tensor).dtype, to_array(reply.tensor).shape) == (True, np.float32, (0,))


def test_a_cancelled_recv_tensor_takes_nothing_and_spares_the_step(worker):
    step_id = next(worker.step_ids)
    with fails_with("DEADLINE_EXCEEDED"):
        receive(worker, step_id, "y", timeout=0.2).result()
    worker.until_waiting(0, step_id=step_id)
    assert worker.run(negation(worker), {"x": 2.0}, ["y"], step_id=step_id) == {"y": -2}


def test_a_wrong_incarnation_is_aborted(worker):
    with fails_with("ABORTED", "RecvTensor expects a different device incarnation"):
        worker.call("RecvTensor", step_id=1, rendezvous_key=f"{worker.device.name};{1:016x};{worker.device.name};x;0:0")


def test_a_repeated_request_id_is_aborted(worker):
    handle, step_id = negation(worker), next(worker.step_ids)
    worker.run(handle, {"x": 1.0}, request_id=-77, step_id=step_id)
    with fails_with("ABORTED", "received twice"):
        worker.run(handle, {"x": 1.0}, request_id=-77, step_id=step_id)
    assert to_array(receive(worker, step_id, "y", request_id=78).result().tensor) == -1
    with fails_with("ABORTED", "received twice"):
        receive(worker, step_id, "y", request_id=78).result()


def test_an_error_reaches_the_body_and_the_steps_receivers(worker):
    step_id = next(worker.step_ids)
    early = receive(worker, step_id, "y")
    handle = failing(worker)
    reply = worker.start_run(handle, step_id=step_id, store_errors_in_response_body=True).result()
    assert reply.status_code == tf.errors.INVALID_ARGUMENT
    assert reply.status_error_message == "Incompatible shapes: [2] vs. [3]\n\t [[{{node sum}}]]"
    for receiver in (early, receive(worker, step_id, "y")):
        with fails_with("INVALID_ARGUMENT", reply.status_error_message):
            receiver.result()


def test_a_step_id_can_come_again_without_clean_up(worker):
    handle, step_id = negation(worker), next(worker.step_ids)
    for x in (1.0, 2.0):
        assert worker.run(handle, {"x": x}, ["y"], step_id=step_id) == {"y": -x}
        with fails_with("INVALID_ARGUMENT"):
            worker.run(failing(worker), step_id=step_id)


def test_cancelling_a_run_fails_its_step(worker):
    step_id = next(worker.step_ids)
    receiver, run = receive(worker, step_id, "y"), worker.start_run(negation(worker), step_id=step_id)
    worker.until_waiting(2, step_id=step_id)
    run.cancel()
    with fails_with("CANCELLED"):
        receiver.result()


def test_clean_up_ends_a_steps_waits(worker):
    step_id = next(worker.step_ids)
    calls = [receive(worker, step_id, "y"), worker.start_run(negation(worker), step_id=step_id)]
    worker.until_waiting(2, step_id=step_id)
    worker.call("CleanupGraph", step_id=step_id)
    assert [call.code().name for call in calls] == ["ABORTED"] * 2


def test_partial_runs(worker):
    graph = worker.graph()
    early = graph.add("Neg", graph.receive("a"), **FLOAT)
    graph.send(early, "early")
    graph.send(graph.add("Mul", early, graph.receive("b"), **FLOAT), "late")
    handle, partial = worker.register(graph), {"step_id": next(worker.step_ids), "is_partial": True}
    assert worker.run(handle, {"a": 2.0}, ["early"], **partial) == {"early": -2}
    assert worker.run(handle, {"b": 5.0}, **partial) == {}
    with fails_with("INVALID_ARGUMENT", "another graph"):
        worker.run(negation(worker), **partial)
    assert worker.run(handle, fetches=["late"], is_last_partial_run=True, **partial) == {"late": -10}
    # One that is never finished must not keep the daemon from stopping.
    worker.run(handle, {"a": 2.0}, **partial)


def test_a_partial_run_reports_an_error_from_between_its_calls(worker):
    handle, partial = failing(worker), {"step_id": next(worker.step_ids), "is_partial": True}
    worker.run(handle, **partial)
    with fails_with("INVALID_ARGUMENT", "Incompatible shapes"):
        worker.run(handle, is_last_partial_run=True, **partial)


@pytest.mark.parametrize("megabytes", [5, 65])
def test_large_tensors_need_no_setting(worker, megabytes):
    x = np.arange(megabytes << 18, dtype=np.float32)
    assert np.array_equal(worker.run(negation(worker), {"x": x}, ["y"])["y"], -x)


@pytest.mark.parametrize("watched", ["watched", "*"])
def test_a_debug_watch_is_refused_unless_it_is_for_another_task(worker, watched):
    graph = worker.graph()
    graph.send(graph.const(1.0, name="watched"), "value")

    def register(*names):
        watches = [{"node_name": name, "debug_ops": ["DebugIdentity"], "debug_urls": ["file:///d"]} for name in names]
        return worker.register(graph, debug_options={"debug_tensor_watch_opts": watches})

    assert worker.run(register("z", "elsewhere"), fetches=["value"]) == {"value": 1}
    with fails_with("UNIMPLEMENTED", "tfdbg", "'watched'"):
        register("z", "elsewhere", watched, "a")


def test_a_cost_graph_that_is_left_out_is_logged(daemon, worker):
    worker.run(worker.register(worker.graph()), exec_opts={"record_costs": True})
    daemon.wait_for_log("build_cost_model")
