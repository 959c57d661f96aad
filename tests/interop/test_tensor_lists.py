"""Lists and optionals: traced functions and their gradients, run whole on stock TensorFlow and on paramd."""

import types

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.eager import context as eager

from harness.eager import Context
from harness.worker import fails_with, to_array

F, raw = tf.float32, tf.raw_ops
X = np.arange(1, 9, dtype=np.float32).reshape(4, 2) / 8


def with_gradient(function):
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
            loss = tf.reduce_sum(y * y)
        return y, tf.convert_to_tensor(tape.gradient(loss, x))

    return both


def listed(x, element_shape=(2,)):
    return raw.TensorListFromTensor(tensor=x, element_shape=element_shape)


def reserved(element_shape, count=3):
    return raw.TensorListReserve(element_shape=element_shape, num_elements=count, element_dtype=F)


def stacked(handle, **attrs):
    return raw.TensorListStack(input_handle=handle, element_shape=-1, element_dtype=F, **attrs)


def item(handle, index):
    return raw.TensorListGetItem(input_handle=handle, index=index, element_shape=-1, element_dtype=F)


def hidden(number, x):
    """Keeps a number from shape inference, which would refuse it before any kernel could."""
    return number + tf.cast(x[0, 0], tf.int32)


def nested(x):
    def outer(row):
        return tf.map_fn(lambda v: tf.cond(v > 0.5, lambda: tf.sin(v) * v, lambda: tf.exp(v)), row)

    return tf.map_fn(outer, x)


def growing(x):
    array = tf.TensorArray(F, 0, dynamic_size=True, element_shape=[2])
    for i in tf.range(3):
        array = array.write(2 * i, x[i] * x[i + 1])
    return array.stack()


def scattered(x):
    array = tf.TensorArray(F, 6).scatter([5, 0, 2, 3], x).scatter([1], x[:1] * 2)
    return array.gather([2, 4, 1]) + array.read(5) + array.stack()[:3]


def pieces(x):
    array = tf.TensorArray(F, 3, infer_shape=False).split(x, [1, 0, 3])
    return tf.concat([array.concat(), array.read(2)], 0)


def shared(x):
    first = listed(x)
    second = raw.TensorListSetItem(input_handle=first, index=0, item=x[3])
    second = raw.TensorListScatterIntoExistingList(input_handle=second, tensor=x[:2], indices=[2, 1])
    shorter = raw.TensorListResize(input_handle=first, size=1)
    shapes = [raw.TensorListElementShape(input_handle=h, shape_type=tf.int32) for h in (first, reserved(-1))]
    spread = raw.TensorListScatterV2(tensor=x, indices=[4, 0, 2, 1], element_shape=-1, num_elements=6)
    sums = [tf.add_n([first, second, reserved([2], 4)]), raw.ZerosLike(x=second), spread]
    return *map(stacked, [first, second, shorter, *sums]), *shapes, raw.TensorListLength(input_handle=shorter)


def optionals(x):
    some = raw.OptionalFromValue(components=[x, 3])
    values = raw.OptionalGetValue(optional=tf.add_n([some, some]), output_types=[F, tf.int32], output_shapes=[None, []])
    return *values, raw.OptionalHasValue(optional=some), raw.OptionalHasValue(optional=raw.OptionalNone())


def empty(limit):
    return raw.EmptyTensorList(element_shape=[2], max_num_elements=limit, element_dtype=F)


WORKING = {
    **{f.__name__: with_gradient(f) for f in (nested, growing, scattered, pieces)},
    "scan": with_gradient(lambda x: tf.scan(lambda total, row: total * row + 1, x)),
    "shared": shared,
    "optionals": optionals,
}
FAILING = {
    "index": lambda x: item(listed(x), 4),
    "vague": lambda x: item(reserved(-1), 0),
    "count": lambda x: stacked(listed(x), num_elements=3),
    "negative": lambda x: stacked(reserved([2], hidden(-2, x))),
    "shape": lambda x: stacked(raw.TensorListSetItem(input_handle=listed(x), index=0, item=x[0, : hidden(1, x)])),
    "full": lambda x: stacked(raw.TensorListPushBack(input_handle=empty(0), tensor=x[0])),
    "empty": lambda x: raw.TensorListPopBack(input_handle=empty(-1), element_shape=-1, element_dtype=F)[1],
    "lengths": lambda x: stacked(raw.TensorListSplit(tensor=x, element_shape=-1, lengths=np.int64([2, 3]))),
    "scatter": lambda x: stacked(
        raw.TensorListScatterV2(tensor=x, indices=[0, 1, 2, 4], element_shape=-1, num_elements=4)
    ),
    "sizes": lambda x: stacked(tf.add_n([listed(x), reserved([2])])),
    "none": lambda x: raw.OptionalGetValue(optional=raw.OptionalNone(), output_types=[F], output_shapes=[[]]),
}
OPS = {
    *("EmptyTensorList", "TensorListReserve", "TensorListFromTensor", "TensorListScatterV2", "TensorListSplit"),
    *("TensorListPushBack", "TensorListPopBack", "TensorListSetItem", "TensorListScatterIntoExistingList"),
    *("TensorListResize", "TensorListLength", "TensorListElementShape", "TensorListGetItem", "TensorListGather"),
    *("TensorListStack", "TensorListConcatV2"),
    *("OptionalNone", "OptionalFromValue", "OptionalHasValue", "OptionalGetValue"),
}


def trace(function):
    """The FunctionDefs of a function of X, its own first."""
    with eager.eager_mode():
        concrete = tf.function(function).get_concrete_function(tf.TensorSpec(X.shape))
    return [concrete.function_def, *concrete.graph.as_graph_def().library.function]


@pytest.fixture(scope="module")
def traced():
    return {name: trace(function) for name, function in (WORKING | FAILING).items()}


def run(worker, protos):
    context = Context(worker)
    for proto in protos:
        context.register(types.SimpleNamespace(proto=proto))
    operation = context.operation(protos[0].signature.name, X, id=-1) | {"is_function": True}
    return [to_array(tensor) for tensor in context.enqueue({"operation": operation})[0].tensor]


def test_the_functions_use_every_op(traced):
    unused = OPS - {node.op for name in WORKING for proto in traced[name] for node in proto.node_def}
    assert not unused


@pytest.mark.parametrize("name", WORKING)
def test_results_are_tensorflows(name, traced, stock, worker):
    for ours, theirs in zip(run(worker, traced[name]), run(stock, traced[name]), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, strict=True)


@pytest.mark.parametrize("name", FAILING)
def test_errors_are_tensorflows(name, traced, stock, worker):
    with pytest.raises(grpc.RpcError) as expected:
        run(stock, traced[name])
    with fails_with(expected.value.code().name):
        run(worker, traced[name])


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_get_item_takes_the_shape_type_of_tensorflow_2_21(worker, dtype):
    graph = worker.graph()
    handle = graph.add("TensorListReserve", graph.const(-1), graph.const(1), element_dtype=F, shape_type=tf.int32)
    shape = graph.const(np.array([2, 1], dtype.as_numpy_dtype))
    attrs = {"element_dtype": F, "Tshape": AttrValue(type=dtype.as_datatype_enum)}
    graph.send(graph.add("TensorListGetItem", handle, graph.const(0), shape, **attrs), "item")
    assert worker.run_once(graph, fetches=["item"])["item"].tolist() == [[0], [0]]


def test_sizes_and_nesting_have_limits(worker):
    context = Context(worker)
    with fails_with("RESOURCE_EXHAUSTED", "the limit is"):
        context.run("TensorListReserve", -1, 2**30, element_dtype=F, shape_type=tf.int32)
    optional = context.run("OptionalNone")
    with fails_with("INVALID_ARGUMENT", "is not a list"):
        context.run("TensorListLength", optional)
    with fails_with("RESOURCE_EXHAUSTED", "nested more than 32 deep"):
        for _ in range(40):
            optional = context.run("OptionalFromValue", optional, Toutput_types=[tf.variant])
