"""Calls, branches and loops over a graph's function library, against stock TensorFlow."""

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.framework import op_def_registry

from harness.differential import declarations, disagreement
from harness.functions import Function, bound, placeholder, type_value
from harness.graphs import dtype_of, unique
from harness.tasks import Daemon
from harness.worker import Worker, fails_with

F = tf.float32
INVALID = "INVALID_ARGUMENT"


def built(client, build):
    """`build` returns the float tensors to fetch."""
    graph = client.graph()
    return graph, [graph.send(tensor, f"out{i}").split(";")[3] for i, tensor in enumerate(build(graph))]


def outcome(client, build):
    graph, fetches = built(client, build)
    try:
        return client.run_once(graph, fetches=fetches)
    except grpc.RpcError as error:
        return error.code().name


@pytest.fixture
def same_on_both(stock, worker):
    """Returns paramd's fetches as lists, or the name of its error code."""

    def run(build):
        expected, actual = outcome(stock, build), outcome(worker, build)
        assert disagreement(expected, actual) is None
        return actual if isinstance(actual, str) else [actual[name].tolist() for name in sorted(actual)]

    return run


def call(graph, function, *inputs, op="StatefulPartitionedCall", results=1, **attrs):
    """`graph` may be a function."""
    return graph.add(op, *inputs, **{"f": function, "Tin": [F] * len(inputs), "Tout": [F] * results} | attrs)


def scaling(graph, factor):
    function = Function(graph, f"times{factor}", x=F)
    return function.returns(function.binary("Mul", "x", function.const(float(factor))))


# ---- Calls ----


@pytest.mark.parametrize("op", ["PartitionedCall", "StatefulPartitionedCall", "by name"])
def test_call(same_on_both, op):
    def build(graph):
        function = Function(graph, "f", x=F, unused=F, y=F)
        difference = function.add("Sub", "x", "y:0", "^unused", T=F) + ":z:0"
        function.returns(difference, "y", difference)
        inputs = graph.const([5.0, 7.0]), graph.const(0.0), graph.const(2.0)
        node = graph.add("f", *inputs) if op == "by name" else call(graph, "f", *inputs, op=op, results=3)
        return [f"{node}:{i}" for i in range(3)]

    assert same_on_both(build) == [[3, 5], 2, [3, 5]]


def test_outputs_go_by_name_and_lists_expand(same_on_both):
    def build(graph):
        pair = Function(graph, "pair", x=F)
        pair.returns("x", pair.add("Neg", "x", T=F) + ":y:0")
        pack = Function(graph, "pack", {"N": "int"}, xs={"type": F.as_datatype_enum, "number_attr": "N"})
        pack.returns(pack.add("Pack", "xs", N=placeholder("N"), T=F) + ":output:0", "xs:1")
        function = Function(graph, "f", x=F)
        found = function.add("Unique", "x", T=F)
        both = function.add("pair", function.add("Cast", f"{found}:idx:0", SrcT=tf.int32, DstT=F) + ":y")
        copies = function.add("IdentityN", f"{both}:r1:0", f"{both}:r0:0", T=[F, F])
        packed = function.add("pack", f"{copies}:output", f"{copies}:output:1", N=AttrValue(i=3))
        node = graph.add(function.returns(f"{packed}:r0:0", f"{packed}:r1:0"), graph.const([4.0, 9.0, 4.0]))
        return [node, f"{node}:1"]

    assert same_on_both(build) == [[[0, -1, 0], [0, 1, 0], [0, 1, 0]], [0, 1, 0]]


def test_one_template_serves_several_types_and_functions(same_on_both):
    generic = {"type_attr": "T"}

    def build(graph):
        for name, op in (("square", "Mul"), ("double", "AddV2")):
            function = Function(graph, name, {"T": "type"}, x=generic)
            function.returns(function.binary(op, "x", "x", placeholder("T")), kind=generic)
        lists = {"type_list_attr": "L"}
        apply = Function(graph, "apply", {"g": "func", "L": "list(type)"}, xs=lists)
        node = call(apply, placeholder("g"), "xs", Tin=placeholder("L"), Tout=placeholder("L"))
        apply.returns(f"{node}:output", kind=lists)
        relay = Function(graph, "relay", {"U": "type", "L": "list(type)"}, x={"type_attr": "U"})
        node = relay.add("apply", "x", g=bound("square", T=placeholder("U")), L=placeholder("L"))
        relay.returns(f"{node}:r0:0", kind={"type_attr": "U"})

        def only(dtype):
            return AttrValue(list={"type": [dtype.as_datatype_enum]})

        whole = graph.add("relay", graph.const(5), U=type_value(tf.int32), L=only(tf.int32))
        return [
            graph.add("Cast", whole, SrcT=tf.int32, DstT=F),
            graph.add("relay", graph.const(1.5), U=type_value(F), L=only(F)),
            graph.add("apply", graph.const(1.5), g=bound("double", T=type_value(F)), L=only(F)),
        ]

    assert same_on_both(build) == [25, 2.25, 3]


def test_an_attr_takes_the_signatures_default(same_on_both):
    def build(graph):
        function = Function(graph, "f", {"T": "type"}, x={"type_attr": "T"})
        function.proto.signature.attr[0].default_value.type = F.as_datatype_enum
        return [graph.add(function.returns(function.binary("Mul", "x", "x", placeholder("T"))), graph.const(3.0))]

    assert same_on_both(build) == [9]


def test_a_chain_of_5000_functions(worker):
    def build(graph):
        name = scaling(graph, 2)
        for index in range(5000):
            function = Function(graph, f"f{index}", x=F)
            name = function.returns(function.add(name, "x") + ":r0:0")
        return [graph.add(name, graph.const(3.0))]

    assert outcome(worker, build) == {"out0": 6}


def test_a_call_on_a_dead_branch_does_not_run(same_on_both):
    def build(graph):
        switch = graph.add("Switch", graph.const(3.0), graph.const(True), T=F)
        calls = call(graph, scaling(graph, 2), switch), call(graph, scaling(graph, 5), f"{switch}:1")
        return [graph.add("Merge", *calls, N=2, T=F)]

    assert same_on_both(build) == [15]


# ---- What runs ----


def failing(function):
    return function.add(
        "AddV2",
        function.const([1.0, 2.0]),
        function.add("Fill", function.const([3]), "x", T=F) + ":output:0",
        name="failing",
        T=F,
    )


@pytest.mark.parametrize("op", ["StatefulPartitionedCall", "by name"])
@pytest.mark.parametrize("needed", [False, True])
def test_a_pure_node_runs_only_if_it_is_needed(same_on_both, op, needed):
    def build(graph):
        function = Function(graph, "f", x=F)
        node = failing(function)
        if needed:
            function.runs(node)
        function.returns("x")
        return [graph.add("f", graph.const(1.0)) if op == "by name" else call(graph, "f", graph.const(1.0))]

    assert same_on_both(build) == (INVALID if needed else [1])


def test_a_stateful_node_runs_although_nothing_needs_it(same_on_both):
    def build(graph):
        add = Function(graph, "add", v=tf.resource)
        add.proto.signature.is_stateful = True
        add.add("AssignAddVariableOp", "v", add.const(2.0), dtype=F)
        outer = Function(graph, "outer", v=tf.resource)
        outer.proto.signature.is_stateful = True
        outer.add("add", "v")
        variable = graph.variable(unique("v"))
        ready = graph.add("AssignVariableOp", variable, graph.const(1.0), dtype=F)
        return [graph.add("ReadVariableOp", variable, "^" + graph.add("outer", variable, f"^{ready}"), dtype=F)]

    assert same_on_both(build) == [3]


def test_no_op_that_tensorflow_calls_stateful_is_pruned(worker):
    def is_kept(op):
        graph = worker.graph()
        Function(graph, "f").add(op, "absent")
        graph.add("f")
        try:
            worker.register(graph)
        except grpc.RpcError:
            return True
        return False

    stateful = {op for op in declarations() if getattr(op_def_registry.get(op), "is_stateful", False)}
    assert {op for op in stateful if not is_kept(op)} == {"_Arg"}
    assert not any(map(is_kept, ["Neg", "NoOp", "Identity", "Assign", "PartitionedCall", "StatelessWhile"]))


def test_an_unreached_function_may_hold_anything(worker):
    def build(graph):
        Function(graph, "unreached", x=tf.variant).add("Frobnicate", "absent", device="/job:chief")
        return [graph.add(scaling(graph, 2), graph.const(3.0))]

    assert outcome(worker, build) == {"out0": 6}


@pytest.mark.parametrize("op", ["StatefulPartitionedCall", "by name"])
def test_a_random_stream_belongs_to_the_function_in_one_graph(stock, worker, op):
    def build(graph):
        for name in "fg":
            function = Function(graph, name)
            function.proto.signature.is_stateful = True
            node = function.add("RandomUniform", function.const([2]), name="r", seed=1, seed2=2, T=tf.int32, dtype=F)
            function.returns(f"{node}:output:0")
        nodes = []
        for name in "ffg":
            after = [f"^{node}" for node in nodes]
            nodes.append(graph.add(name, *after) if op == "by name" else call(graph, name, *after, Tin=[]))
        return nodes

    def draws(client):
        graph, fetches = built(client, build)
        first, second = client.register(graph), client.register(graph)
        return [
            [run[name] for name in fetches] for run in (client.run(h, fetches=fetches) for h in (first, first, second))
        ]

    np.testing.assert_array_equal(draws(worker), draws(stock))


@pytest.mark.parametrize(("device", "ordinal"), [("", 1), ("/cpu:0", 0), ("/job:ps", 1), ("/device:GPU:0", 1)])
def test_a_node_runs_on_its_own_device_or_the_callers(worker, device, ordinal):
    graph, name = worker.graph(), unique("v")
    function = Function(graph, "f")
    handle = function.add("VarHandleOp", shared_name=name, dtype=F, shape=[], device=device)
    function.add("AssignVariableOp", f"{handle}:resource:0", function.const(4.0), dtype=F)
    done = graph.add("f", device=worker.devices[1].name)
    handle = graph.add("VarHandleOp", shared_name=name, dtype=F, shape=[], device=worker.devices[ordinal].name)
    graph.send(graph.add("ReadVariableOp", handle, f"^{done}", dtype=F), "value")
    assert worker.run_once(graph, fetches=["value"]) == {"value": 4}


# ---- Branches and loops ----

CONDITIONS = [True, False, 0, -3, 0.0, 0.5, "", "x", [False], np.zeros([2, 0], np.float32)]


@pytest.mark.parametrize("op", ["If", "StatelessIf"])
@pytest.mark.parametrize("condition", CONDITIONS, ids=repr)
def test_if(same_on_both, op, condition):
    def build(graph):
        branches = {"then_branch": scaling(graph, 2), "else_branch": scaling(graph, 3)}
        inputs = graph.const(condition), graph.const(5.0)
        return [graph.add(op, *inputs, Tcond=dtype_of(condition), Tin=[F], Tout=[F], **branches)]

    assert same_on_both(build) in ([10], [15])


def test_a_half_is_no_condition(worker):
    """Stock crashes on this."""
    graph = worker.graph()
    name, inputs = scaling(graph, 2), (graph.const(np.float16(1)), graph.const(5.0))
    graph.add("If", *inputs, Tcond=tf.float16, Tin=[F], Tout=[F], then_branch=name, else_branch=name)
    with fails_with(INVALID, "float16 cannot be a condition"):
        worker.run_once(graph)


@pytest.mark.parametrize("op", ["Case", "StatelessCase"])
@pytest.mark.parametrize(("index", "result"), [(0, [2]), (1, [3]), (2, [4]), (3, [4]), (-1, [4]), ([0], INVALID)])
def test_case(same_on_both, op, index, result):
    def build(graph):
        branches = [scaling(graph, factor) for factor in (2, 3, 4)]
        return [graph.add(op, graph.const(index), graph.const(1.0), Tin=[F], Tout=[F], branches=branches)]

    assert same_on_both(build) == result


def loop(graph, change):
    """The attrs of a loop over (left, total) that counts `left` down to 0. `change(body)` gives the next total."""
    condition, body = (Function(graph, unique(name), left=F, total=F) for name in ("condition", "body"))
    body.returns(body.binary("Sub", "left", body.const(1.0)), change(body))
    return {"T": [F, F], "cond": condition.returns("left"), "body": body.name}


def summing(body):
    return body.binary("AddV2", "total", "left")


@pytest.mark.parametrize("op", ["While", "StatelessWhile"])
@pytest.mark.parametrize("count", [0, 1, 100])
def test_while(same_on_both, op, count):
    def build(graph):
        node = graph.add(op, graph.const(float(count)), graph.const([0.0, 1.0]), **loop(graph, summing))
        return [node, f"{node}:1"]

    total = count * (count + 1) / 2
    assert same_on_both(build) == [0, [total, total + 1]]


def test_a_loop_in_a_loop_with_growing_values(same_on_both):
    def build(graph):
        def grow(body):
            inner = body.add("While", "left", body.const([0.0]), **loop(graph, summing))
            return body.add("ConcatV2", "total", f"{inner}:output:1", body.const(0), N=2, T=F) + ":output:0"

        return [graph.add("While", graph.const(4.0), graph.const([0.0]), **loop(graph, grow)) + ":1"]

    assert same_on_both(build) == [[0, 10, 6, 3, 1]]


def test_a_loop_of_200000_iterations(worker):
    def build(graph):
        attrs = loop(graph, lambda body: body.binary("AddV2", "total", body.const(1.0)))
        return [graph.add("While", graph.const(200_000.0), graph.const(0.0), **attrs) + ":1"]

    assert outcome(worker, build) == {"out0": 200_000}


def test_endless_loops_leave_room_for_other_work_and_can_be_cancelled():
    with Daemon.alone("--threads", "1") as task:
        client = Worker(task.address)
        graph = client.graph()
        started = graph.send(graph.const(1.0), "started")
        graph.add("While", graph.const(-1.0), graph.const(0.0), **loop(graph, summing))
        handle, steps = client.register(graph), [next(client.step_ids) for _ in range(20)]
        runs = [client.start_run(handle, step_id=step) for step in steps]
        for step in steps:
            client.call("RecvTensor", step_id=step, rendezvous_key=started)
        assert outcome(client, lambda g: [g.add(scaling(g, 2), g.const(3.0))]) == {"out0": 6}
        for step, run in zip(steps, runs):
            never = client.start("RecvTensor", step_id=step, rendezvous_key=graph.key("never"))
            assert not run.done() and run.cancel()
            assert never.exception().code() == grpc.StatusCode.CANCELLED
        step = next(client.step_ids)
        run = client.start_run(handle, step_id=step)
        client.call("RecvTensor", step_id=step, rendezvous_key=started)
        client.call("CleanupGraph", step_id=step)
        assert run.exception().code() == grpc.StatusCode.ABORTED


def recursive_sum(graph, start):
    step, stop, total = (Function(graph, name, n=F) for name in ("step", "stop", "total"))
    rest = step.add("total", step.binary("Sub", "n", step.const(1.0)))
    branches = {
        "then_branch": step.returns(step.binary("AddV2", "n", f"{rest}:r0:0")),
        "else_branch": stop.returns("n"),
    }
    total.returns(total.add("If", "n", "n", Tcond=F, Tin=[F], Tout=[F], **branches) + ":output:0")
    return [graph.add("total", graph.const(float(start)))]


def test_recursion(same_on_both, worker):
    assert same_on_both(lambda graph: recursive_sum(graph, 20)) == [210]
    assert outcome(worker, lambda graph: recursive_sum(graph, 4000)) == {"out0": 4000 * 4001 / 2}


@pytest.mark.parametrize(("calls", "cause"), [(1, "nested more than 10000 deep"), (2, "open calls hold more than")])
def test_recursion_without_an_end(worker, calls, cause):
    graph = worker.graph()
    function = Function(graph, "f")
    for _ in range(calls):
        function.runs(function.add("f"))
    graph.add("f")
    with fails_with("RESOURCE_EXHAUSTED", "in the function 'f'", cause):
        worker.run_once(graph)


@pytest.mark.parametrize(
    ("copies", "code", "cause"), [(1, INVALID, "nested more"), (50, "RESOURCE_EXHAUSTED", "expand")]
)
def test_a_template_that_binds_itself_ever_deeper(worker, copies, code, cause):
    graph = worker.graph()
    function = Function(graph, "f", {"g": "func"})
    function.runs(function.add("f", g=bound("f" * 1000, **{f"g{i}": placeholder("g") for i in range(copies)})))
    graph.add("f", g=bound("f"))
    with fails_with(code, cause):
        worker.register(graph)


# ---- Errors ----


def test_an_error_names_the_inner_node(worker):
    graph = worker.graph()
    inner = Function(graph, "inner", x=F)
    inner.returns(failing(inner) + ":z:0")
    graph.add("While", graph.const(3.0), graph.const(0.0), **loop(graph, lambda f: f.add("inner", "total") + ":r0:0"))
    with fails_with(INVALID, "in the function 'inner'", "[[{{node failing}}]]"):
        worker.run_once(graph)


def dead_result(f):
    return f.add("Switch", "x", f.const(True), T=F) + ":output_false:0"


def bad(op, *inputs, **attrs):
    return lambda f: f.returns(f.add(op, *inputs, name="bad", **attrs) + ":y:0")


AT_BAD = "[[{{node bad}}]]"

# Each fills in a function from the float `x` to one float.
BAD_FUNCTIONS = {
    "unknown op": (bad("Frobnicate"), "NOT_FOUND", "Frobnicate", AT_BAD),
    "unused unknown op": (lambda f: [f.add("Frobnicate", name="bad"), f.returns("x")], "NOT_FOUND", AT_BAD),
    "unknown function": (lambda f: f.returns(call(f, "absent", "x") + ":output:0"), "NOT_FOUND", "'absent'"),
    "other task": (bad("Neg", "x", T=F, device="/job:worker/task:0"), "UNIMPLEMENTED", "/job:worker/task:0", AT_BAD),
    "missing input": (bad("Neg", "absent:y:0", T=F), INVALID, "'absent:y:0' is not in", AT_BAD),
    "past a list's end": (bad("Neg", "x:1", T=F), INVALID, "'x:1' is not in", AT_BAD),
    "missing control input": (bad("Neg", "x", "^absent", T=F), INVALID, "'^absent'", AT_BAD),
    "cycle": (bad("Neg", "bad:y:0", T=F), INVALID, "cycle", AT_BAD),
    "unbound placeholder": (bad("Neg", "x", T=placeholder("U")), INVALID, "placeholder 'U'", AT_BAD),
    "wrong output name": (bad("Identity", "x", T=F), INVALID, "'bad:y:0' is not in"),
    "same name": (lambda f: [f.add("NoOp", name="bad"), bad("Neg", "x", T=F)(f)], INVALID, "'bad' is used twice"),
    "result of another type": (lambda f: f.returns(f.const(1)), INVALID, "has type int32"),
    "result without a value": (lambda f: [f.returns("x"), f.proto.ret.clear()], INVALID, "'r0' has no value"),
    "list for a result": (lambda f: f.returns(f.add("IdentityN", "x", "x", T=[F, F]) + ":output"), INVALID, "takes 1"),
    "missing control output": (lambda f: [f.returns("x"), f.runs("absent")], INVALID, "control output 'absent'"),
    "too many results": (lambda f: f.returns("x", "x"), INVALID, "has 2 results"),
    "other signature": (lambda f: f.returns(f.const(1), kind=tf.int32), INVALID, "has type int32, not float32"),
    "float8": (lambda f: f.returns("x", kind=tf.dtypes.experimental.float8_e5m2), "NOT_FOUND", "no kernel"),
    "unbound attr": (lambda f: [f.returns("x"), f.proto.signature.attr.add(name="T")], INVALID, "its attr 'T'"),
    "dead result": (lambda f: f.returns(dead_result(f)), "INTERNAL", "result 0", "no value"),
}


@pytest.mark.parametrize("case", BAD_FUNCTIONS)
def test_bad_function(worker, case):
    fill_in, code, *fragments = BAD_FUNCTIONS[case]
    graph = worker.graph()
    fill_in(Function(graph, "f", x=F))
    call(graph, "f", graph.const(1.0))
    with fails_with(code, "'f'", *fragments):
        worker.run_once(graph)


def two_conditions(graph):
    both = Function(graph, "both", x=F).returns("x", "x")
    return [graph.add("While", graph.const(1.0), T=[F], cond=both, body=scaling(graph, 0))]


def dead_call(graph):
    function = Function(graph, "f", x=F)
    return [graph.add(function.returns(dead_result(function)), graph.const(1.0))]


BAD_CALLS = {
    "unknown function": lambda g: [call(g, "absent", g.const(1.0))],
    "unknown executor": lambda g: [call(g, scaling(g, 2), g.const(1.0), executor_type="absent")],
    "two configs": lambda g: [call(g, scaling(g, 2), g.const(1.0), config=b"\x08\x01", config_proto=b"\x10\x01")],
    "too few arguments": lambda g: [g.add(scaling(g, 2))],
    "argument of another type": lambda g: [g.add(scaling(g, 2), g.const(1))],
    "two conditions": two_conditions,
    "dead result": dead_call,
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_call(same_on_both, case):
    assert isinstance(same_on_both(BAD_CALLS[case]), str)
