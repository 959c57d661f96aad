"""Builds FunctionDefs node by node, and checks nothing."""

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from harness.graphs import attr_value, dtype_of, unique


def placeholder(name):
    return AttrValue(placeholder=name)


def bound(name, **attrs):
    """The value of a `func` attr that binds the function's own attrs."""
    return AttrValue(func={"name": name, "attr": attrs})


def type_value(dtype):
    return AttrValue(type=dtype.as_datatype_enum)


def _arg(name, kind):
    """`kind` is a type, or the fields of an ArgDef."""
    return {"name": name} | (kind if isinstance(kind, dict) else {"type": tf.as_dtype(kind).as_datatype_enum})


class Function:
    """A function in the library of `graph`. `attrs` maps the names of its attrs to their kinds."""

    def __init__(self, graph, name, /, attrs=None, **arguments):
        self.name = name
        self.proto = graph.proto.library.function.add(
            signature={
                "name": name,
                "input_arg": [_arg(*item) for item in arguments.items()],
                "attr": [{"name": attr, "type": kind} for attr, kind in (attrs or {}).items()],
            }
        )

    def add(self, op, /, *inputs, name=None, device="", **attrs):
        node = self.proto.node_def.add(name=name or unique("node"), op=op, input=inputs, device=device)
        for attr, value in attrs.items():
            node.attr[attr].CopyFrom(attr_value(op, attr, value))
        return node.name

    def const(self, value):
        return self.add("Const", value=value, dtype=dtype_of(value)) + ":output:0"

    def binary(self, op, x, y, dtype=tf.float32):
        return self.add(op, x, y, T=dtype) + ":z:0"

    def returns(self, *values, kind=tf.float32):
        """Adds results, called r0, r1 and so on, and gives the function's name."""
        for value in values:
            name = f"r{len(self.proto.ret)}"
            self.proto.signature.output_arg.add(**_arg(name, kind))
            self.proto.ret[name] = value
        return self.name

    def runs(self, node):
        self.proto.signature.control_output.append(node)
        self.proto.control_ret[node] = node
