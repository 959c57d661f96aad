"""Stacks and tensor arrays against stock TensorFlow. A script is a sequence of ops on one of them."""

import grpc
import numpy as np
import pytest
import tensorflow as tf

from harness import jobs
from harness.differential import Op, disagreement
from harness.functions import Function
from harness.graphs import dtype_of
from harness.worker import fails_with

F = tf.float32
INVALID = "INVALID_ARGUMENT"


class Script:
    """Runs its ops one after the other, and fetches all that they read."""

    def __init__(self, client):
        self.graph, self.feeds, self.fetches, self.after = client.graph(), {}, [], []
        self.flow = self.graph.const(0.0)

    def feed(self, value, dtype=None):
        name = f"feed{len(self.feeds)}"
        self.feeds[name] = np.asarray(value, dtype) if dtype else value
        return self.graph.receive(name, dtype_of(self.feeds[name]))

    def add(self, op, *inputs, **attrs):
        node = self.graph.add(op, *inputs, *self.after, **attrs)
        self.after = [f"^{node}"]
        return node

    def fetch(self, tensor, dtype):
        self.fetches.append(f"out{len(self.fetches)}")
        self.graph.send(tensor, self.fetches[-1], dtype)
        return self

    def stack(self, max_size=-1, dtype=F):
        self.handle, self.dtype = self.add("StackV2", self.feed(max_size), elem_type=dtype), dtype
        return self

    def push(self, value):
        return self.fetch(self.add("StackPushV2", self.handle, self.feed(value), T=dtype_of(value)), dtype_of(value))

    def pop(self):
        return self.fetch(self.add("StackPopV2", self.handle, elem_type=self.dtype), self.dtype)

    def close_stack(self):
        self.add("StackCloseV2", self.handle)
        return self

    def array(self, size, dtype=F, **attrs):
        self.handle = self.original = self.add("TensorArrayV3", self.feed(size), dtype=dtype, **attrs)
        self.dtype = dtype
        return self

    def back(self):
        self.handle = self.original
        return self

    def gradient(self, source="a", leading=None):
        op, extra = ("TensorArrayGradWithShape", [self.feed(leading)]) if leading else ("TensorArrayGradV3", [])
        self.handle = self.add(op, self.handle, self.flow, *extra, source=source)
        return self

    def write(self, index, value):
        self.add("TensorArrayWriteV3", self.handle, self.feed(index), self.feed(value), self.flow, T=dtype_of(value))
        return self

    def scatter(self, indices, value):
        inputs = self.feed(indices, np.int32), self.feed(value)
        self.add("TensorArrayScatterV3", self.handle, *inputs, self.flow, T=dtype_of(value))
        return self

    def split(self, value, lengths):
        inputs = self.feed(value), self.feed(lengths, np.int64)
        self.add("TensorArraySplitV3", self.handle, *inputs, self.flow, T=dtype_of(value))
        return self

    def read(self, index, dtype=None):
        dtype = dtype or self.dtype
        return self.fetch(self.add("TensorArrayReadV3", self.handle, self.feed(index), self.flow, dtype=dtype), dtype)

    def gather(self, indices, **attrs):
        inputs = self.handle, self.feed(indices, np.int32), self.flow
        return self.fetch(self.add("TensorArrayGatherV3", *inputs, dtype=self.dtype, **attrs), self.dtype)

    def concat(self, **attrs):
        node = self.add("TensorArrayConcatV3", self.handle, self.flow, dtype=self.dtype, **attrs)
        return self.fetch(node, self.dtype).fetch(f"{node}:1", tf.int64)

    def size(self):
        return self.fetch(self.add("TensorArraySizeV3", self.handle, self.flow), tf.int32)

    def close(self):
        self.add("TensorArrayCloseV3", self.handle)
        return self


def outcome(client, write):
    script = Script(client)
    write(script)
    try:
        return client.run_once(script.graph, script.feeds, script.fetches)
    except grpc.RpcError as error:
        return error.code().name


ROWS = np.arange(12, dtype=np.float32).reshape(6, 2)

WORKING = {
    "stack": lambda s: s.stack(2).push(1.0).push(ROWS).pop().push([3.0]).pop().pop().close_stack().close_stack(),
    "write and read": lambda s: s.array(2).write(1, ROWS).write(0, 1.0).read(0).read(1).size(),
    "read twice": lambda s: s.array(1, clear_after_read=False).write(0, ROWS).read(0).read(0),
    "zeros": lambda s: s.array(3, element_shape=[2]).read(1).gather([0, 2]),
    "learnt shape": lambda s: s.array(2, identical_element_shapes=True).write(0, ROWS).read(1),
    "shape from gather": lambda s: s.array(2, element_shape=[None, 2]).gather([1], element_shape=[3, None]).read(0),
    "growing": lambda s: s.array(0, dynamic_size=True).write(2, 1.0).size().scatter([5], [1.0]).size().gather([5, 2]),
    "split": lambda s: s.array(3).split(ROWS, [1, 0, 5]).read(2).read(1).read(0),
    "growing split": lambda s: s.array(1, dynamic_size=True).split(ROWS, [2, 4]).concat(),
    "nothing": lambda s: (
        s.array(0).scatter([], ROWS[:0]).gather([], element_shape=[2]).concat(element_shape_except0=[3])
    ),
    "gradient sums": lambda s: (
        s.array(2).scatter([0, 1], ROWS[:2]).gradient().write(0, ROWS[3]).write(0, ROWS[4]).gather([0, 1])
    ),
    "gradient by source": lambda s: (
        s.array(1).write(0, 1.0).gradient().write(0, 5.0).back().gradient("b").read(0).back().gradient().read(0)
    ),
    "gradient past the end": lambda s: s.array(1, element_shape=[2]).gradient().read(3).size(),
    "gradient of a split": lambda s: (
        s.array(0, dynamic_size=True).split(ROWS, [2, 4]).write(2, ROWS).gradient().write(1, ROWS[:4]).concat()
    ),
    "gradient with a shape": lambda s: s.array(2, element_shape=[2]).write(0, ROWS[0]).gradient(leading=[3]).read(0),
    "close twice": lambda s: s.array(1).size().close().close(),
}

FAILING = {
    "full stack": lambda s: s.stack(1).push(1.0).push(2.0),
    "empty stack": lambda s: s.stack().pop(),
    "push another type": lambda s: s.stack().push(1),
    "closed stack": lambda s: s.stack().close_stack().push(1.0),
    "vector for max_size": lambda s: s.stack([1]),
    "negative size": lambda s: s.array(-1),
    "write past the end": lambda s: s.array(1).write(1, 1.0),
    "negative index": lambda s: s.array(1, dynamic_size=True).write(-1, 1.0),
    "write twice": lambda s: s.array(1).write(0, 1.0).write(0, 1.0),
    "write after read": lambda s: s.array(1, element_shape=[]).gradient().read(0).write(0, 1.0),
    "write another type": lambda s: s.array(1).write(0, 1),
    "write another shape": lambda s: s.array(2, identical_element_shapes=True).write(0, 1.0).write(1, [1.0]),
    "read twice": lambda s: s.array(1).write(0, 1.0).read(0).read(0),
    "read unwritten": lambda s: s.array(1, element_shape=[None]).read(0),
    "read past the end": lambda s: s.array(1, element_shape=[]).read(1),
    "read another type": lambda s: s.array(1).write(0, 1.0).read(0, tf.int32),
    "gather of two shapes": lambda s: s.array(2).write(0, 1.0).write(1, [1.0]).gather([0, 1]),
    "gather another shape": lambda s: s.array(1, element_shape=[2]).gather([0], element_shape=[3]),
    "gather nothing vague": lambda s: s.array(1).gather([]),
    "concat of scalars": lambda s: s.array(1).write(0, 1.0).concat(),
    "concat of two shapes": lambda s: s.array(2).write(0, ROWS).write(1, ROWS.T).concat(),
    "concat nothing vague": lambda s: s.array(0).concat(),
    "scatter too few": lambda s: s.array(6).scatter([0], ROWS),
    "split wrong sum": lambda s: s.array(2).split(ROWS, [1, 2]),
    "split wrong count": lambda s: s.array(3).split(ROWS, [1, 5]),
    "closed array": lambda s: s.array(1).close().size(),
    "growing after gradient": lambda s: s.array(0, dynamic_size=True).gradient().back().write(0, 1.0),
    "gradient of another shape": lambda s: s.array(1).write(0, 1.0).gradient().write(0, [1.0]),
    "gradient of a gradient": lambda s: s.array(1).gradient().gradient(),
    "stack for an array": lambda s: s.stack().size(),
}


@pytest.mark.parametrize("name", WORKING)
def test_working_script(stock, worker, name):
    expected = outcome(stock, WORKING[name])
    assert not isinstance(expected, str) and disagreement(expected, outcome(worker, WORKING[name])) is None


@pytest.mark.parametrize("name", FAILING)
def test_failing_script(stock, worker, name):
    expected = outcome(stock, FAILING[name])
    assert isinstance(expected, str) and outcome(worker, FAILING[name]) == expected


@pytest.mark.parametrize("dtype", Op("TensorArrayWriteV3").types(), ids=lambda dtype: dtype.name)
def test_each_type(stock, worker, dtype):
    values = Op("TensorArrayWriteV3").values(dtype, (5, 3))

    def write(script):
        script.stack(dtype=dtype).push(values).pop()
        script.array(2, dtype).split(values, [2, 3]).concat()
        script.array(5, dtype).scatter([4, 0, 1, 3, 2], values).gather([1, 4, 2])
        if dtype.is_floating or dtype.is_complex:
            script.gradient().scatter([1, 1, 0], values[:3]).gather([0, 1, 2])

    expected = outcome(stock, write)
    assert not isinstance(expected, str) and disagreement(expected, outcome(worker, write)) is None


@pytest.mark.parametrize(
    ("write", "code"),
    [
        (lambda s: s.array(2**31 - 1), "RESOURCE_EXHAUSTED"),
        (lambda s: s.array(0, dynamic_size=True).write(2**31 - 1, 1.0), "RESOURCE_EXHAUSTED"),
        (lambda s: s.array(1, element_shape=[1 << 40]).read(0), "RESOURCE_EXHAUSTED"),
        (lambda s: s.array(2).split(ROWS, [-1, 7]), INVALID),
        (lambda s: s.array(1).scatter([0], 1.0), INVALID),
        (lambda s: s.array(1, element_shape=[1] * 20).gradient(leading=[1] * 20), INVALID),
        (lambda s: s.array(1, tf.string).gradient().write(0, "a").write(0, "b"), INVALID),
    ],
)
def test_what_stock_cannot_be_asked(worker, write, code):
    assert outcome(worker, write) == code


def test_a_function_shares_its_callers_stacks_and_a_later_run_does_not(worker):
    script = Script(worker).stack()
    function = Function(script.graph, "push", stack=tf.resource)
    function.add("StackPushV2", "stack", function.const(4.0), T=F)
    script.add("push", script.handle)
    script.pop().graph.send(script.handle, "handle", tf.resource)
    reply = worker.call(
        "RunGraph", **worker.run_fields(worker.register(script.graph), script.feeds, ["out0", "handle"])
    )
    tensors = {named.name.split(";")[3]: named.tensor for named in reply.recv}
    assert np.frombuffer(tensors["out0"].tensor_content, np.float32) == 4

    later = worker.graph()
    later.add("StackCloseV2", later.receive("handle", tf.resource))
    with fails_with("NOT_FOUND", "another run"):
        worker.run_once(later, {"handle": tensors["handle"]})


def test_loops_and_their_gradients_on_the_ps():
    jobs.assert_same_as_stock("loop_jobs.py")
