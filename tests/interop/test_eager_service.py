"""EagerService on the wire. The tests that take `task` run on stock TensorFlow too, which shows them to be right."""

import itertools
import random

import numpy as np
import pytest
import tensorflow as tf

from harness.eager import ANONYMOUS, Context, converted, server_def, signed
from harness.functions import Function
from harness.graphs import tensor_proto, unique
from harness.tasks import SANITIZED, Daemon, free_addresses, wait_for
from harness.worker import Worker, fails_with, to_array

F = tf.float32
GONE = "Unable to find a context_id"
NO_HANDLE = "Unable to find the relevant tensor remote_handle"


@pytest.fixture(params=["stock", "worker"])
def task(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def context(task):
    return Context(task)


@pytest.fixture
def own(worker):
    return Context(worker)


def function(context, name=None, **arguments):
    return Function(context.worker.graph(), name or unique("function"), **arguments)


def doubler(context, name=None, op="AddV2"):
    made = function(context, name, x=F)
    made.returns(made.binary(op, "x", "x"))
    return made


def call(context, name, *inputs, id=-1):
    return context.enqueue({"operation": context.operation(name, *inputs, id=id) | {"is_function": True}})[0]


def shapes(reply):
    return [[dim.size for dim in shape.dim] for shape in reply.shape]


def new_step():
    return -random.getrandbits(62)


def queue_of(context):
    return context.run("FIFOQueueV2", component_types=[F], shared_name=unique("queue"))


# ---- Contexts ----


def test_a_context_reports_the_devices_and_counts_its_views(context):
    assert list(context.created.device_attributes) == list(context.worker.devices)
    kept = context.variable([1.0])
    assert not context.call("UpdateContext", context_view_id=1).device_attributes
    with fails_with("INVALID_ARGUMENT", "view"):
        context.call("UpdateContext", context_view_id=3)
    with fails_with("INVALID_ARGUMENT", "already exists"):
        Context(context.worker, context.id)
    context.call("CloseContext", context_view_id=0)
    context.call("WaitQueueDone")
    assert (context.call("KeepAlive").context_view_id, context.read(kept)) == (1, [1.0])
    for _ in range(2):
        context.call("CloseContext", context_view_id=1)
    for method in ("KeepAlive", "Enqueue", "UpdateContext", "WaitQueueDone", "RunComponentFunction"):
        with fails_with("ABORTED", GONE):
            context.call(method)


def test_a_context_that_is_made_again_is_empty(own):
    handle = own.variable([1.0])
    with fails_with("INVALID_ARGUMENT", NO_HANDLE):
        Context(own.worker, own.id, context_view_id=1).read(handle)


def test_contexts_share_named_variables_unless_isolated(context):
    name = unique("shared")
    context.variable([4.0], name)
    other, isolated = Context(context.worker), Context(context.worker, config={"isolate_session_state": True})
    assert other.read(other.run("VarHandleOp", dtype=F, shape=None, shared_name=name)) == [4.0]
    assert not isolated.evaluate(
        "VarIsInitializedOp", isolated.run("VarHandleOp", dtype=F, shape=None, shared_name=name)
    )[0]


def test_clear_existing_contexts(own):
    Context(own.worker, clear_existing_contexts=True).call("KeepAlive")
    with fails_with("ABORTED", GONE):
        own.call("KeepAlive")


def test_only_an_unused_context_expires(daemon, worker):
    idle, kept, waiting = (Context(worker, keep_alive_secs=1) for _ in range(3))
    queue = queue_of(waiting)
    dequeue = waiting.start("Enqueue", queue=[waiting.item("QueueDequeueV2", queue, id=-1, component_types=[F])])
    wait_for(lambda: kept.call("KeepAlive") and f"context {idle.id} has expired" in daemon.log(), "the expiry")
    with fails_with("ABORTED", GONE):
        idle.call("KeepAlive")
    waiting.run("QueueEnqueueV2", queue, 3.0, Tcomponents=[F])
    assert to_array(dequeue.result().queue_response[0].tensor[0]) == 3


def test_closing_ends_what_waits(own):
    waiter = function(own)
    waiter.runs(waiter.add("_Recv", tensor_type=F, **own.edge("never")))
    own.register(waiter, is_component=True)
    dequeue = own.item("QueueDequeueV2", queue_of(own), component_types=[F])
    step_id = new_step()
    waits = [own.start_component(waiter.name, step_id=step_id), own.start("Enqueue", queue=[dequeue])]
    own.worker.until_waiting(1, step_id=step_id)
    own.worker.until_waiting(1, step_id=signed(own.id))
    own.call("CloseContext")
    assert [wait.exception().code().name for wait in waits] == ["ABORTED"] * 2


def test_a_compiled_receive_follows_its_peer_to_a_new_address(own):
    nowhere = free_addresses(2)
    with Daemon.alone("--job", "worker", "--task", "0", "--cluster", f'{{"worker": ["{nowhere[1]}"]}}') as peer:
        sender = Context(Worker(peer.address))
        context = Context(own.worker, sender.id, {"ps": nowhere[:1], "worker": nowhere[1:]})
        receiver = function(context)
        receiver.returns(receiver.add("_Recv", tensor_type=F, **context.edge("value", sender.device)) + ":tensor:0")
        context.register(receiver, is_component=True)
        lost = context.start_component(receiver.name, step_id=new_step())
        own.worker.until_waiting(1, address=nowhere[1])
        moved = server_def({"ps": nowhere[:1], "worker": [peer.address]})
        update = {"server_def": moved, "cluster_device_attributes": [sender.device], "context_view_id": 1}
        assert context.call("UpdateContext", **update).device_attributes[0] == context.device
        sender.run("_Send", 6.0, T=F, **context.edge("value", sender.device))
        reply = context.start_component(receiver.name, step_id=context.id - 2**64, id=-1).result()
        assert to_array(reply.tensor[0]) == 6
        lost.cancel()


# ---- Queues ----


def test_handles_last_until_released(context):
    tensors = [converted(tensor_proto(value), "TensorProto") for value in (np.ones((2, 4), np.float32), [b"a", b""])]
    sent, split = context.enqueue(
        {"send_tensor": {"op_id": 50, "tensors": tensors, "device_name": context.device.name}},
        context.item("Split", 1, (50, 0), id=51, T=F, num_split=2),
    )
    assert (shapes(sent), shapes(split), list(split.device)) == ([], [[2, 2], [2, 2]], [])
    context.release((50, 0))
    context.release((51, 0))
    assert (context.value((51, 1)).sum(), context.value((50, 1), tf.string).tolist()) == (4, [b"a", b""])
    for use in (context.value, context.release):
        with fails_with("INVALID_ARGUMENT", NO_HANDLE):
            use((51, 0))


def test_an_update_changes_no_handle(context):
    first = context.run("Identity", [1.0, 2.0], T=F)
    variables = [context.run("VarHandleOp", dtype=F, shape=[2], shared_name=ANONYMOUS) for _ in range(2)]
    for variable in variables:
        context.run("AssignVariableOp", variable, first, dtype=F)
    earlier = context.run("ReadVariableOp", variables[0], dtype=F)
    context.run("ResourceScatterAdd", variables[0], [1], [5.0], dtype=F, Tindices=tf.int32)
    context.run("AssignAddVariableOp", variables[1], first, dtype=F)
    context.run("Neg", first, T=F)
    values = [context.value(first), context.value(earlier), *map(context.read, variables)]
    assert np.array(values).tolist() == [[1, 2], [1, 2], [1, 7], [2, 4]]


def test_an_anonymous_variable_dies_with_its_last_handle(context):
    variable = context.variable([8.0])
    copy = context.run("Identity", variable, T=tf.resource)
    travelled = context.enqueue(context.item("Identity", variable, id=-1, T=tf.resource))[0].tensor[0]
    context.release(variable)
    assert context.read(copy) == context.read(travelled) == [8.0]
    context.release(copy)
    with fails_with("FAILED_PRECONDITION", "Could not find variable"):
        context.read(travelled)


def test_an_anonymous_variable_starts_empty(context):
    variable = context.run("VarHandleOp", dtype=F, shape=[2], shared_name=ANONYMOUS)
    assert (context.read(variable).shape, context.evaluate("VarIsInitializedOp", variable)) == ((0,), [False])


def test_a_stateful_kernel_lasts_as_long_as_its_context(stock, worker):
    def draws(context):
        return [context.evaluate("RandomUniform", [2], T=tf.int32, dtype=F, seed=1, seed2=2)[0] for _ in range(3)]

    expected = draws(Context(stock))
    assert len(np.unique(expected)) == 6
    for _ in range(2):
        np.testing.assert_array_equal(draws(Context(worker)), expected)


def test_a_stream_keeps_order_and_ends_at_its_first_error(context):
    variable = context.variable([0.0])
    additions = [context.item("AssignAddVariableOp", variable, [1.0], dtype=F) for _ in range(50)]
    read = context.item("ReadVariableOp", variable, id=-1, dtype=F)
    items = [*additions, read, {"sync_remote_executor_for_stream": {}}]
    *_, value, synced = itertools.islice(context.stream(items), len(items))
    assert (to_array(value.queue_response[0].tensor[0]), len(synced.queue_response)) == (50, 1)
    replies = context.stream([additions[0], context.item("Neg", (999, 0), T=F), additions[1]])
    next(replies)
    with fails_with("INVALID_ARGUMENT", NO_HANDLE):
        next(replies)
    assert context.read(variable) == 51


def test_a_stream_ends_when_its_client_does(own):
    assert len(list(own.stream([own.item("NoOp")] * 3))) == 3


def test_a_long_request_runs_in_order(context):
    chain = [context.item("AddV2", (i, 0), 1.0, id=i + 1, T=F) for i in range(1, 500)]
    assert len(context.enqueue(context.item("Identity", 0.0, id=1, T=F), *chain)) == 500
    assert context.value((500, 0)) == 499


def test_a_fetch_outlives_a_failed_op(context):
    early = context.start_fetch("early")
    context.run("_Send", 2.0, T=F, **context.edge("late"))
    with fails_with("INVALID_ARGUMENT", "99"):
        context.run("GatherV2", [1.0], 99, 0, Tparams=F, Tindices=tf.int32, Taxis=tf.int32)
    context.run("_Send", 1.0, T=F, **context.edge("early"))
    assert to_array(early.result().tensor) == 1
    assert context.evaluate("_Recv", tensor_type=F, **context.edge("late")) == [2]


def test_a_cancelled_receive_takes_nothing(own):
    waiting = own.start("Enqueue", queue=[own.item("_Recv", tensor_type=F, **own.edge("value"))])
    own.worker.until_waiting(1, step_id=signed(own.id))
    waiting.cancel()
    own.worker.until_waiting(0, step_id=signed(own.id))
    own.run("_Send", 1.0, T=F, **own.edge("value"))
    assert to_array(own.start_fetch("value").result().tensor) == 1


# ---- Functions ----


def test_functions_are_registered_called_and_removed(context):
    inner, outer, unused = doubler(context), function(context, x=F), function(context)
    outer.returns(outer.add(inner.name, "x") + ":r0:0", "x")
    unused.runs(unused.add("NoSuchOp"))
    for each in (outer, inner, inner, unused):
        context.register(each)
    reply = call(context, outer.name, [1.0, 2.0], id=70)
    assert (shapes(reply), len(reply.device), context.value((70, 0)).tolist()) == ([[2], [2]], 2, [2, 4])
    with fails_with("INVALID_ARGUMENT", inner.name):
        context.register(doubler(context, inner.name, "Mul"))
    context.enqueue({"remove_function": {"function_name": inner.name}})
    assert to_array(call(context, inner.name, 3.0).tensor[0]) == 6
    context.enqueue({"remove_function": {"function_name": inner.name}})
    with fails_with("NOT_FOUND", inner.name):
        call(context, inner.name, 3.0)
    context.register(doubler(context, inner.name, "Mul"))
    assert to_array(call(context, inner.name, 3.0).tensor[0]) == 9


def test_the_order_of_attrs_does_not_make_another_function(own):
    def field(number, *parts):
        body = b"".join(parts)
        return bytes([number << 3 | 2, len(body)]) + body

    def register(*node_fields):
        proto = field(1, field(1, b"f")) + field(3, field(1, b"n"), field(2, b"Sub"), *node_fields)
        request = own.request("Enqueue") + field(3, field(4, field(1, proto)))
        own.worker.channel.unary_unary("/tensorflow.eager.EagerService/Enqueue")(request, timeout=60)

    a, b = (field(5, field(1, name), field(2, field(2, name))) for name in (b"a", b"b"))
    x, y = field(3, b"x"), field(3, b"y")
    register(x, y, a, b)
    register(x, y, b, a)
    with fails_with("INVALID_ARGUMENT", "different function"):
        register(y, x, a, b)


def test_an_op_calls_the_function_that_is_registered_now(own):
    for op, expected in (("AddV2", 6), ("Mul", 9)):
        own.register(doubler(own, "replaced", op))
        assert own.evaluate("PartitionedCall", 3.0, Tin=[F], Tout=[F], f="replaced") == [expected]
        own.enqueue({"remove_function": {"function_name": "replaced"}})


def test_a_function_is_compiled_once(own):
    drawer = function(own)
    drawer.returns(drawer.add("RandomUniform", drawer.const([1]), T=tf.int32, dtype=F, seed=1) + ":output:0")
    own.register(drawer)
    assert len({to_array(call(own, drawer.name).tensor[0])[0] for _ in range(4)}) == 4


def test_a_component_has_its_own_step_library_and_output_numbers(context):
    helper, component, step_id = doubler(context), function(context, x=F), new_step()
    doubled = component.add(helper.name, "x") + ":r0:0"
    component.runs(component.add("_Send", doubled, T=F, **context.edge("doubled")))
    component.returns(doubled, "x")
    context.register(component, is_component=True, library=[helper])
    fetch = context.start_fetch("doubled", step_id)
    reply = context.start_component(component.name, [3.0], step_id=step_id, id=80, output_num=[5, 2]).result()
    context.enqueue({"cleanup_function": {"step_id": step_id}})
    assert (shapes(reply), to_array(fetch.result().tensor)) == ([[1], [1]], 6)
    assert (context.value((80, 5)), context.value((80, 2))) == (6, 3)


def test_those_who_wait_for_a_component_get_its_error(own):
    step_id = new_step()
    fetch = own.start_fetch("never", step_id)
    with fails_with("NOT_FOUND", "absent"):
        own.start_component("absent", step_id=step_id).result()
    with fails_with("NOT_FOUND", "absent"):
        fetch.result()


# ---- Refusals ----


def test_the_work_of_a_worker_is_refused_with_advice(own):
    elsewhere = "/job:worker/replica:0/task:0/device:CPU:0"
    reads, spans = function(own), function(own, x=F)
    reads.runs(reads.add("AnonymousIteratorV3", output_types=[F], output_shapes=[[]]))
    spans.returns(spans.add("Neg", "x", T=F, device=elsewhere) + ":y:0")
    for each in (reads, spans):
        own.register(each)
    foreign = own.operation(spans.name) | {"op_inputs": [{"remote_handle": {"op_id": 7, "device": elsewhere}}]}
    attempts = [
        lambda: own.run("TensorSliceDataset", [1.0]),
        lambda: call(own, reads.name),
        lambda: call(own, spans.name, 1.0),
        lambda: own.enqueue({"operation": foreign}),
    ]
    for attempt in attempts:
        with fails_with("UNIMPLEMENTED", "run this on a TensorFlow task"):
            attempt()


def test_bad_operations_name_their_fault(own):
    attempts = [
        ("NOT_FOUND", "Frobnicate", own.item("Frobnicate")),
        ("INVALID_ARGUMENT", "takes 1 inputs, and has 2", own.item("Neg", 1.0, 2.0, T=F)),
        ("INVALID_ARGUMENT", "has type int32, and must have float", own.item("Neg", 1, T=F)),
        ("INVALID_ARGUMENT", "attr 'T' is missing", own.item("Neg", 1.0)),
        ("INVALID_ARGUMENT", "no device", {"operation": own.operation("NoOp") | {"device": "/device:GPU:0"}}),
        ("INVALID_ARGUMENT", "branch was not taken", own.item("Switch", 1.0, True, T=F)),
        ("INVALID_ARGUMENT", "needs a name", {"register_function": {"function_def": {}}}),
        ("UNIMPLEMENTED", "packed", {"send_packed_handle": {"op_id": 1}}),
        ("UNIMPLEMENTED", "empty", {}),
    ]
    for code, fragment, item in attempts:
        with fails_with(code, fragment):
            own.enqueue(item)


def test_damaged_requests_leave_the_context_working(own):
    rng, variable, callee = random.Random(3), own.variable([1.0, 2.0]), doubler(own)
    tensor = converted(tensor_proto([1.0]), "TensorProto")
    items = [
        {"send_tensor": {"op_id": 900, "tensors": [tensor]}},
        {"register_function": {"function_def": converted(callee.proto, "FunctionDef")}},
        own.item(callee.name, (900, 0), id=901),
        {"remove_function": {"function_name": callee.name}},
        own.item("Split", 0, [1.0, 2.0], id=902, T=F, num_split=2),
        {"handle_to_decref": own.remote((902, 1))},
    ]
    component = own.operation("Neg", 1.0, id=903, T=F) | {"is_component_function": True, "func_step_id": 5}
    requests = {
        "Enqueue": own.request("Enqueue", queue=items),
        "RunComponentFunction": own.request("RunComponentFunction", operation=component, output_num=[300]),
    }
    codes = set()
    for method, request in requests.items():
        send = own.worker.channel.unary_unary(f"/tensorflow.eager.EagerService/{method}")
        for _ in range(300):
            damaged = bytearray(request)
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
            codes.add(send.future(bytes(damaged), timeout=60).code().name)
    assert {"OK", "INVALID_ARGUMENT"} <= codes and not codes & {"DEADLINE_EXCEEDED", "UNAVAILABLE"}
    assert own.read(variable).tolist() == [1, 2]


# ---- Memory ----


def test_memory_is_flat_over_contexts_and_steps():
    def use_a_context(worker):
        context = Context(worker)
        variable = context.variable(np.ones(20_000, np.float32))
        step = function(context, v=tf.resource)
        value = step.add("ReadVariableOp", "v", dtype=F) + ":value:0"
        step.runs(step.add("_Send", value, T=F, **context.edge("unfetched")))
        step.runs(step.add("AssignAddVariableOp", "v", value, dtype=F))
        context.register(step, is_component=True)
        for cleans_up in (True, False, False):  # as when a worker dies
            step_id = new_step()
            context.start_component(step.name, variable, step_id=step_id).result()
            context.enqueue(*[{"cleanup_function": {"step_id": step_id}}] * cleans_up)
        context.run("_Send", context.run("Neg", context.read(variable), T=F), T=F, **context.edge("unfetched"))
        context.call("CloseContext")

    # Without its quarantine, ASan reuses memory like any allocator.
    with Daemon.alone(env={"ASAN_OPTIONS": "quarantine_size_mb=0"} if SANITIZED else None) as daemon:
        worker, sizes = Worker(daemon.address), []
        for _ in range(120):
            use_a_context(worker)
            sizes.append(daemon.memory_mb())
    assert sizes[-1] - sizes[19] < 5  # each of the hundred held 0.3 MB
