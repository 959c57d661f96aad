"""A bare tensorflow.eager.EagerService client, built on TensorFlow's own schemas."""

import itertools
import random

import tensorflow as tf

from harness import schemas
from harness.graphs import attr_value, dtype_of, tensor_proto
from harness.worker import message, to_array

ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


def converted(proto, name):
    """TensorFlow's Python and the schemas from its libraries have a class each for one message."""
    return schemas.message(f"tensorflow.{name}").FromString(proto.SerializeToString())


def server_def(cluster=None, job="ps", **config):
    jobs = [{"name": name, "tasks": dict(enumerate(tasks))} for name, tasks in (cluster or {}).items()]
    return {"cluster": {"job": jobs}, "job_name": job, "protocol": "grpc", "default_session_config": config}


class Context:
    """A context on the task of a Worker. A handle is an operation's id and an output's number."""

    def __init__(self, worker, id=None, cluster=None, config=None, **fields):
        self.worker, self.device, self.id = worker, worker.device, id or random.getrandbits(63) | 1 << 63
        self.op_ids = itertools.count(1)
        self.created = self.call("CreateContext", server_def=server_def(cluster, **config or {}), **fields)

    def request(self, method, **fields):
        return message(f"eager.{method}Request", context_id=self.id, **fields).SerializeToString()

    def start(self, method, **fields):
        reply_type = schemas.message(f"tensorflow.eager.{method}Response")
        path = f"/tensorflow.eager.EagerService/{method}"
        call = self.worker.channel.unary_unary(path, response_deserializer=reply_type.FromString)
        return call.future(self.request(method, **fields), timeout=60)

    def call(self, method, **fields):
        return self.start(method, **fields).result()

    def enqueue(self, *items):
        return self.call("Enqueue", queue=items).queue_response

    def stream(self, items):
        """Sends each item in a request of its own, without waiting, and yields the replies."""
        reply_type = schemas.message("tensorflow.eager.EnqueueResponse")
        path = "/tensorflow.eager.EagerService/StreamingEnqueue"
        call = self.worker.channel.stream_stream(path, response_deserializer=reply_type.FromString)
        return call((self.request("Enqueue", queue=[item]) for item in items), timeout=60)

    def remote(self, handle):
        return {"op_id": handle[0], "output_num": handle[1], "device": self.device.name}

    def operation(self, op, /, *inputs, id=None, **attrs):
        """An input is a handle or a value."""
        return {
            "id": id or next(self.op_ids),
            "name": op,
            "device": self.device.name,
            "op_inputs": [
                {"remote_handle": self.remote(value)}
                if isinstance(value, tuple)
                else {
                    "tensor": converted(
                        value if hasattr(value, "tensor_content") else tensor_proto(value), "TensorProto"
                    )
                }
                for value in inputs
            ],
            "attrs": {name: converted(attr_value(op, name, value), "AttrValue") for name, value in attrs.items()},
        }

    def item(self, *arguments, **options):
        return {"operation": self.operation(*arguments, **options)}

    def run(self, *arguments, **options):
        """Returns the handle of the first output."""
        item = self.item(*arguments, **options)
        self.enqueue(item)
        return item["operation"]["id"], 0

    def evaluate(self, *arguments, **options):
        return [to_array(tensor) for tensor in self.enqueue(self.item(*arguments, id=-1, **options))[0].tensor]

    def value(self, handle, dtype=tf.float32):
        return self.evaluate("Identity", handle, T=dtype)[0]

    def release(self, handle):
        self.enqueue({"handle_to_decref": self.remote(handle)})

    def variable(self, value, name=ANONYMOUS):
        handle = self.run("VarHandleOp", dtype=dtype_of(value), shape=None, shared_name=name)
        self.run("AssignVariableOp", handle, value, dtype=dtype_of(value))
        return handle

    def read(self, variable, dtype=tf.float32):
        return self.evaluate("ReadVariableOp", variable, dtype=dtype)[0]

    def register(self, function, is_component=False, library=()):
        fields = {"function": [converted(other.proto, "FunctionDef") for other in library]}
        proto = converted(function.proto, "FunctionDef")
        self.enqueue(
            {"register_function": {"function_def": proto, "is_component_function": is_component, "library": fields}}
        )

    def start_component(self, name, *inputs, step_id, id=None, output_num=()):
        flags = {"is_function": True, "is_component_function": True, "func_step_id": step_id}
        operation = self.operation(name, *inputs, id=id) | flags
        return self.start("RunComponentFunction", operation=operation, output_num=output_num)

    def edge(self, tensor_name, sender=None):
        """The attrs of a _Send or _Recv that ends on this task."""
        sender = sender or self.device
        return {
            "tensor_name": tensor_name,
            "send_device": sender.name,
            "recv_device": self.device.name,
            "send_device_incarnation": signed(sender.incarnation),
        }

    def start_fetch(self, tensor_name, step_id=None):
        key = self.worker.graph().key(tensor_name)
        return self.worker.start("RecvTensor", step_id=step_id or signed(self.id), rendezvous_key=key)


def signed(number):
    return number - (number >> 63 << 64)
