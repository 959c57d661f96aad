"""A bare tensorflow.WorkerService client, built on TensorFlow's own schemas."""

import contextlib
import itertools
import json
import random

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf.wrappers_pb2 import StringValue, UInt32Value
from tensorflow.core.framework import tensor_pb2
from tensorflow.python.eager import context

from harness import schemas
from harness.graphs import Graph, tensor_proto
from harness.tasks import wait_for


def message(name, /, **fields):
    return schemas.message(f"tensorflow.{name}")(**fields)


@contextlib.contextmanager
def fails_with(code, *fragments):
    """Expects a gRPC error with the code of that name, and each fragment in its message."""
    try:
        yield
    except grpc.RpcError as error:
        assert error.code().name == code and all(f in error.details() for f in fragments), (
            f"{error.code()}: {error.details()}"
        )
    else:
        raise AssertionError(f"expected {code}, and the call succeeded")


class Worker:
    def __init__(self, address):
        options = {"max_receive_message_length": -1, "use_local_subchannel_pool": 1, "enable_http_proxy": 0}
        self.channel = grpc.insecure_channel(address, [(f"grpc.{name}", value) for name, value in options.items()])
        self._methods = {}
        self.step_ids = itertools.count(random.getrandbits(55))
        self.devices = self.call("GetStatus").device_attributes
        self.device = self.devices[0]

    def method(self, name):
        if name not in self._methods:
            reply_type = schemas.message(f"tensorflow.{name}Response")
            self._methods[name] = self.channel.unary_unary(
                f"/tensorflow.WorkerService/{name}", response_deserializer=reply_type.FromString
            )
        return self._methods[name]

    def start(self, name, timeout=60, **fields):
        return self.method(name).future(message(f"{name}Request", **fields).SerializeToString(), timeout=timeout)

    def call(self, name, timeout=60, **fields):
        return self.method(name)(message(f"{name}Request", **fields).SerializeToString(), timeout=timeout)

    def is_answered(self):
        return self.start("GetStatus").exception() is None

    def waits(self, **facts):
        """The rows of paramd's `waits` report that have these members."""
        # The request and the reply have one field each, as the wrapper types do.
        ask = self.channel.unary_unary("/paramd.v1.Monitor/GetReport", response_deserializer=StringValue.FromString)
        report = json.loads(ask(UInt32Value(value=10_000).SerializeToString(), timeout=60).value)
        return [row for row in report["waits"] if all(row.get(name) == str(value) for name, value in facts.items())]

    def until_waiting(self, count, **facts):
        """Calls overtake one another, even on one connection, so a later answer does not show that one has begun."""
        wait_for(lambda: len(self.waits(**facts)) == count, f"{count} waits with {facts}")

    def graph(self):
        return Graph(self.device)

    def register(self, graph, **fields):
        graph_def = type(message("RegisterGraphRequest").graph_def).FromString(graph.proto.SerializeToString())
        return self.call("RegisterGraph", graph_def=graph_def, **fields).graph_handle

    def run_fields(self, handle, feeds=None, fetches=(), **fields):
        """Feeds and fetches go by tensor name. A feed is an array or a TensorProto."""
        key = self.graph().key
        tensor_type = schemas.message("tensorflow.TensorProto")
        protos = {
            name: value if hasattr(value, "tensor_content") else tensor_proto(value)
            for name, value in (feeds or {}).items()
        }
        send = [
            {"name": key(name), "tensor": tensor_type.FromString(proto.SerializeToString())}
            for name, proto in protos.items()
        ]
        return {
            "graph_handle": handle,
            "step_id": next(self.step_ids),
            "send": send,
            "recv_key": map(key, fetches),
        } | fields

    def start_run(self, *arguments, **fields):
        return self.start("RunGraph", **self.run_fields(*arguments, **fields))

    def run(self, *arguments, **fields):
        """Returns the fetched arrays, and leaves the step to be cleaned up."""
        return fetched(self.call("RunGraph", **self.run_fields(*arguments, **fields)))

    def run_once(self, graph, feeds=None, fetches=()):
        handle, step_id = self.register(graph), next(self.step_ids)
        try:
            return self.run(handle, feeds, fetches, step_id=step_id)
        finally:
            self.call("CleanupGraph", step_id=step_id)
            self.call("DeregisterGraph", graph_handle=handle)


def to_array(proto):
    serialized = proto.SerializeToString()
    if proto.dtype == tf.string.as_datatype_enum:  # make_ndarray cannot read strings from tensor_content
        with context.eager_mode():
            return np.asarray(tf.io.parse_tensor(serialized, tf.string).numpy(), object)
    return tf.make_ndarray(tensor_pb2.TensorProto.FromString(serialized))


def fetched(reply):
    """The arrays of a RunGraphResponse, by tensor name."""
    return {named.name.split(";")[3]: to_array(named.tensor) for named in reply.recv}
