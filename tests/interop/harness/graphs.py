"""Builds GraphDefs node by node. Unlike TensorFlow's own builder it checks nothing, so graphs can be wrong."""

import functools
import itertools

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, graph_pb2, tensor_pb2
from tensorflow.python.framework import op_def_registry

_serial = itertools.count()


def unique(prefix):
    """Stock TensorFlow caches stateful kernels by node name, and variables outlive graphs."""
    return f"{prefix}_{next(_serial)}"


def as_array(value):
    """Python floats become float32, ints int32 and texts strings, as in TensorFlow."""
    array = np.asarray(value)
    if array.dtype.kind in "SUO":
        texts = np.asarray(value, object)
        return np.array([t.encode() if isinstance(t, str) else t for t in texts.ravel()], object).reshape(texts.shape)
    if isinstance(value, (np.ndarray, np.generic)):
        return array
    return array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype))


def dtype_of(value):
    return tf.as_dtype(as_array(value).dtype)


def tensor_proto(value):
    array = as_array(value)
    shape = {"dim": [{"size": size} for size in array.shape]}
    if array.dtype == object:
        return tensor_pb2.TensorProto(dtype=tf.string.as_datatype_enum, tensor_shape=shape, string_val=array.ravel())
    return tensor_pb2.TensorProto(
        dtype=dtype_of(array).as_datatype_enum, tensor_shape=shape, tensor_content=array.tobytes()
    )


_FIELDS = {
    "int": ("i", int),
    "float": ("f", float),
    "bool": ("b", bool),
    "string": ("s", lambda text: text.encode() if isinstance(text, str) else text),
    "type": ("type", lambda dtype: tf.as_dtype(dtype).as_datatype_enum),
    "shape": ("shape", lambda shape: tf.TensorShape(shape).as_proto()),
    "tensor": ("tensor", lambda value: value if hasattr(value, "tensor_content") else tensor_proto(value)),
    "func": ("func", lambda name: attr_value_pb2.NameAttrList(name=name)),
}


@functools.cache
def _attr_form(op, name):
    kind = next(attr.type for attr in op_def_registry.get(op).attr if attr.name == name)
    return kind.startswith("list("), *_FIELDS[kind.removeprefix("list(").removesuffix(")")]


def attr_value(op, name, value):
    if isinstance(value, attr_value_pb2.AttrValue):
        return value
    is_list, field, convert = _attr_form(op, name)
    if is_list:
        return attr_value_pb2.AttrValue(list={field: [convert(item) for item in value]})
    return attr_value_pb2.AttrValue(**{field: convert(value)})


class Graph:
    """A partition for one task, whose DeviceAttributes `device` gives. Methods return node names or keys."""

    def __init__(self, device):
        self.device = device
        self.proto = graph_pb2.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})

    def add(self, op, /, *inputs, name=None, device=None, **attrs):
        node = self.proto.node.add(
            name=name or unique(op.strip("_")), op=op, input=inputs, device=device or self.device.name
        )
        for attr, value in attrs.items():
            node.attr[attr].CopyFrom(attr_value(op, attr, value))
        return node.name

    def const(self, value, *controls, **options):
        return self.add("Const", *controls, value=value, dtype=dtype_of(value), **options)

    def variable(self, name, dtype=tf.float32, shape=None):
        return self.add("VarHandleOp", shared_name=name, dtype=dtype, shape=shape)

    def key(self, tensor_name, sender=None, receiver=None, frame="0:0"):
        sender, receiver = sender or self.device, receiver or self.device
        return f"{sender.name};{sender.incarnation:016x};{receiver.name};{tensor_name};{frame}"

    def _edge(self, tensor_name, sender, receiver):
        incarnation = (sender or self.device).incarnation
        return {
            "tensor_name": tensor_name,
            "send_device": (sender or self.device).name,
            "recv_device": (receiver or self.device).name,
            "send_device_incarnation": incarnation - (incarnation >> 63 << 64),
            "client_terminated": not (sender or receiver),
        }

    def receive(self, tensor_name, dtype=tf.float32, sender=None, **options):
        """A feed, or with `sender` the end of an edge from that device."""
        return self.add("_Recv", tensor_type=dtype, **self._edge(tensor_name, sender, None), **options)

    def send(self, tensor, tensor_name, dtype=tf.float32, receiver=None, **options):
        """A fetch, or with `receiver` the start of an edge to that device."""
        self.add("_Send", tensor, T=dtype, **self._edge(tensor_name, None, receiver), **options)
        return self.key(tensor_name, receiver=receiver)
