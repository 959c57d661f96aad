"""Branches and loops inside one task, against stock TensorFlow."""

import pytest
import tensorflow as tf

from harness.differential import disagreement
from harness.graphs import unique
from harness.worker import fails_with, to_array

FLOAT = {"T": tf.float32}


@pytest.fixture
def same_on_both(stock, worker):
    """Builds a graph for each task, runs it, and returns paramd's fetches."""

    def run(build, feeds, fetches):
        results = []
        for client in (stock, worker):
            graph = client.graph()
            build(graph)
            results.append(client.run_once(graph, feeds, fetches))
        assert disagreement(*results) is None
        return results[1]

    return run


@pytest.mark.parametrize("flag", [False, True])
def test_merge_takes_the_live_branch_and_a_trigger_outlives_a_dead_one(same_on_both, flag):
    def build(graph):
        switch = graph.add("Switch", graph.const(3.0), graph.receive("flag", tf.bool), **FLOAT)
        negated, squared = graph.add("Neg", switch, **FLOAT), graph.add("Square", f"{switch}:1", **FLOAT)
        merge = graph.add("Merge", negated, squared, N=2, **FLOAT)
        graph.send(merge, "value")
        graph.send(f"{merge}:1", "index", tf.int32)
        graph.send(graph.const(1.0, "^" + graph.add("ControlTrigger", f"^{negated}", f"^{squared}")), "after")

    result = same_on_both(build, {"flag": flag}, ["value", "index", "after"])
    assert (result["value"], result["index"]) == ((9, 1) if flag else (-3, 0))


@pytest.mark.parametrize(("index", "branch"), [(0, 0), (1, 1), (2, 2), (7, 2), (-1, 2)])
def test_switch_on_an_index(same_on_both, index, branch):
    def build(graph):
        switch = graph.add("_SwitchN", graph.const(3.0), graph.receive("index", tf.int32), num_outs=3, **FLOAT)
        graph.send(graph.add("Merge", *[f"{switch}:{i}" for i in range(3)], N=3, **FLOAT) + ":1", "branch", tf.int32)

    assert same_on_both(build, {"index": index}, ["branch"])["branch"] == branch


def add_loop(graph, start, body, parallel=10, kind="", name=None):
    """Runs `body(value, enter)` on `start` three times, and returns the Exit."""
    frame = {"frame_name": name or unique("frame"), "parallel_iterations": parallel}

    def enter(tensor):
        return graph.add("Enter", tensor, is_constant=True, **frame, **FLOAT)

    def variable(prefix, first):
        step = unique("next")
        entered = graph.add({"": "Enter", "Ref": "RefEnter"}[prefix], first, **frame, **FLOAT)
        return graph.add({"": "Merge", "Ref": "RefMerge"}[prefix], entered, step, N=2, **FLOAT), step

    left, next_left = variable("", graph.const(3.0, f"^{start}"))
    value, next_value = variable(kind, start)
    go_on = graph.add("LoopCond", graph.add("Cast", left, SrcT=tf.float32, DstT=tf.bool))
    left = graph.add("Switch", left, go_on, **FLOAT)
    graph.add(
        "NextIteration",
        graph.add("Sub", f"{left}:1", enter(graph.const(1.0, f"^{start}")), **FLOAT),
        name=next_left,
        **FLOAT,
    )
    value = graph.add("RefSwitch" if kind else "Switch", value, go_on, **FLOAT)
    taken = graph.add(f"{kind}Identity", f"{value}:1", **FLOAT)
    graph.add("RefNextIteration" if kind else "NextIteration", body(taken, enter), name=next_value, **FLOAT)
    return graph.add("RefExit" if kind else "Exit", value, **FLOAT)


@pytest.mark.parametrize("parallel", [1, 2, 10])
def test_nested_loops(same_on_both, parallel):
    def build(graph):
        def double(value, _):
            return graph.add("AddV2", value, value, **FLOAT)

        graph.send(
            add_loop(graph, graph.const(1.0), lambda value, _: add_loop(graph, value, double, parallel), parallel),
            "out",
        )

    assert same_on_both(build, {}, ["out"])["out"] == 2**9


# The ids of the loop "inner" in iteration 1 of the loop "outer", up to TensorFlow 2.2 and since.
OLD_ID, NEW_ID = 1078418923753291365, 9517457602297850118


@pytest.mark.parametrize(
    ("producer", "names_edges", "master_task", "frame_id"),
    [
        pytest.param(38, False, "", OLD_ID, id="1.14"),
        pytest.param(175, True, "", OLD_ID, id="2.2"),
        pytest.param(561, True, "", NEW_ID, id="2.4"),
        pytest.param(38, True, "", NEW_ID, id="2.4 with a graph of 1.14"),
        pytest.param(175, True, "/job:worker/replica:0/task:0", NEW_ID, id="2.19 with a graph of 2.2"),
    ],
)
def test_a_loop_has_the_id_that_its_master_gives_it(worker, producer, names_edges, master_task, frame_id):
    graph = worker.graph()
    graph.proto.versions.producer = producer

    def double(value, _):
        graph.send(value, "inside", receiver=worker.devices[1])
        if names_edges:
            graph.proto.node[-1].attr["_src"].s = value.encode()
        return graph.add("AddV2", value, value, **FLOAT)

    add_loop(graph, graph.const(1.0), lambda value, _: add_loop(graph, value, double, name="inner"), name="outer")
    session = {"session_handle": unique("session"), "create_worker_session_called": True}
    worker.call("CreateWorkerSession", session_handle=session["session_handle"], master_task=master_task)
    step_id = next(worker.step_ids)
    worker.run(worker.register(graph, **session), step_id=step_id, **session)
    key = graph.key("inside", receiver=worker.devices[1], frame=f"{frame_id}:2")
    assert to_array(worker.call("RecvTensor", step_id=step_id, rendezvous_key=key).tensor) == 2**5
    worker.call("CleanupGraph", step_id=step_id)


def test_a_ref_goes_round_a_loop(same_on_both):
    def build(graph):
        variable = graph.add("VariableV2", dtype=tf.float32, shape=[])
        start, two = graph.add("Assign", variable, graph.const(1.0), **FLOAT), graph.const(2.0)
        graph.send(
            add_loop(graph, start, lambda ref, enter: graph.add("AssignAdd", ref, enter(two), **FLOAT), kind="Ref"),
            "out",
        )

    assert same_on_both(build, {}, ["out"])["out"] == 7


@pytest.mark.parametrize("flag", [False, True])
def test_a_loop_on_a_dead_branch_gives_a_dead_exit(same_on_both, flag):
    def build(graph):
        switch = graph.add("Switch", graph.const(1.0), graph.receive("flag", tf.bool), **FLOAT)
        start = graph.add("Identity", f"{switch}:1", **FLOAT)
        looped = add_loop(graph, start, lambda value, _: graph.add("AddV2", value, value, **FLOAT))
        graph.send(graph.add("Merge", switch, looped, N=2, **FLOAT), "out")

    assert same_on_both(build, {"flag": flag}, ["out"])["out"] == (8 if flag else 1)


def test_fetching_a_dead_tensor_is_internal(worker):
    graph = worker.graph()
    graph.send(graph.add("Switch", graph.const(1.0), graph.const(True), **FLOAT), "out")
    with fails_with("INTERNAL", ";out;"):
        worker.run_once(graph, fetches=["out"])


def test_an_endless_loop_stops_at_the_deadline(worker):
    graph = worker.graph()
    merge = graph.add(
        "Merge", graph.add("Enter", graph.const(1.0), frame_name="endless", **FLOAT), "again", N=2, **FLOAT
    )
    graph.add("NextIteration", merge, name="again", **FLOAT)
    step_id = next(worker.step_ids)
    waiting = worker.start("RecvTensor", step_id=step_id, rendezvous_key=graph.key("never"))
    with fails_with("DEADLINE_EXCEEDED"):
        worker.run(worker.register(graph), step_id=step_id, timeout=0.5)
    assert waiting.exception().code().name in ("DEADLINE_EXCEEDED", "CANCELLED")
