"""Runs a sequence of ops on one resource, on two tasks, and compares every result and error code."""

import dataclasses

import grpc
import numpy as np
from tensorflow.python.framework import op_def_registry

from harness.differential import Case, _infer_attrs, _output_types, disagreement
from harness.graphs import dtype_of, unique
from harness.worker import fetched


class Call:
    """An op whose first input is the handle. The others, and the attrs, are as in a `Case`.

    `unordered` sorts the outputs by the first one, for an order that TensorFlow leaves open.
    """

    def __init__(self, op, *inputs, unordered=False, **attrs):
        self.op, self.case, self.unordered = op, Case("handle", *inputs, **attrs), unordered

    def __repr__(self):
        return f"{self.op} {self.case}"


@dataclasses.dataclass
class Running:
    future: grpc.Future

    def outcome(self):
        """The outputs by name, or the name of the error code."""
        error = self.future.exception()
        return error.code().name if error else fetched(self.future.result())

    def values(self):
        return [value.tolist() for _, value in sorted(fetched(self.future.result()).items())]


class Resource:
    """The node that declares a resource. Each call is a graph of its own, which repeats that node."""

    def __init__(self, worker, op, *inputs, name=None, session=None, **attrs):
        self.worker, self.op, self.inputs, self.attrs = worker, op, inputs, attrs
        self.name = name or unique("resource")
        self.session = {"session_handle": session, "create_worker_session_called": True} if session else {}
        if any(attr.name == "shared_name" for attr in op_def_registry.get(op).attr):
            self.attrs.setdefault("shared_name", self.name)

    def add_to(self, graph):
        return graph.add(self.op, *map(graph.const, self.inputs), name=self.name, **self.attrs)

    def start(self, *calls):
        """Runs the calls in order in one step, and fetches the outputs of the last."""
        graph, feeds, controls = self.worker.graph(), {}, []
        handle = self.add_to(graph)

        def feed(value):
            name = f"feed{len(feeds)}"
            feeds[name] = value
            return graph.receive(name, dtype_of(value))

        for call in calls:
            definition = op_def_registry.get(call.op)
            given = [item for i in call.case.inputs[1:] for item in (i if isinstance(i, tuple) else (i,))]
            attrs = _infer_attrs(definition, call.case)
            node = graph.add(call.op, handle, *map(feed, given), *controls, **attrs)
            controls = [f"^{node}"]
        fetches = {f"output{i}": (f"{node}:{i}", dtype) for i, dtype in enumerate(_output_types(definition, attrs))}
        for name, (tensor, dtype) in fetches.items():
            graph.send(tensor, name, dtype)
        registered = self.worker.register(graph, **self.session)
        return Running(self.worker.start_run(registered, feeds, fetches, **self.session))

    def run(self, *calls):
        return self.start(*calls).values()

    def outcome(self, *calls):
        try:
            result = self.start(*calls).outcome()
        except grpc.RpcError as error:
            result = error.code().name
        assert not (isinstance(result, str) and result in ("UNAVAILABLE", "DEADLINE_EXCEEDED")), f"{result}: {calls}"
        if calls[-1].unordered and not isinstance(result, str):
            return {name: array[np.argsort(result["output0"])] for name, array in result.items()}
        return result


def compare(workers, calls, op, *inputs, **attrs):
    """`workers` is stock and paramd. A list among `calls` runs as one step. Returns how many steps succeeded."""
    resources, successes = [Resource(worker, op, *inputs, **attrs) for worker in workers], 0
    for index, step in enumerate(calls):
        expected, actual = (r.outcome(*(step if isinstance(step, list) else [step])) for r in resources)
        problem = disagreement(expected, actual)
        assert not problem, f"{op} {attrs}, step {index}, {step}: {problem}"
        successes += not isinstance(expected, str)
    return successes
