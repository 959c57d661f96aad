"""What variables promise beyond single ops: names, ordering, concurrency, and no copies of large tables."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

from harness.graphs import unique
from harness.tasks import Daemon
from harness.worker import Worker, fails_with

FLOAT = {"T": tf.float32}
KINDS = ["VariableV2", "VarHandleOp"]


class Variable:
    """Adds the nodes for one variable, of either kind, to a graph."""

    def __init__(self, graph, kind, name, **options):
        self.graph, self.is_ref = graph, kind != "VarHandleOp"
        self.node = graph.add(kind, shared_name=name, dtype=tf.float32, shape=None, **options)

    def _add(self, ref_op, resource_op, *inputs, **attrs):
        attrs["T" if self.is_ref else "dtype"] = tf.float32
        return self.graph.add(ref_op if self.is_ref else resource_op, self.node, *inputs, **attrs)

    def read(self, *controls):
        return self._add("Identity", "ReadVariableOp", *controls)

    def assign(self, *inputs):
        return self._add("Assign", "AssignVariableOp", *inputs, validate_shape=False)

    def add(self, *inputs):
        return self._add("AssignAdd", "AssignAddVariableOp", *inputs)

    def scatter_add(self, *inputs):
        return self._add("ScatterAdd", "ResourceScatterAdd", *inputs, Tindices=tf.int32)


def gather(graph, params, ids, *controls):
    return graph.add(
        "GatherV2", params, ids, graph.const(0), *controls, Tparams=tf.float32, Tindices=tf.int32, Taxis=tf.int32
    )


def create(worker, kind, shape, value=0.0, name=None, **options):
    graph, name = worker.graph(), name or unique("variable")
    filled = graph.add("Fill", graph.const(np.int32(shape)), graph.const(value), **FLOAT)
    Variable(graph, kind, name, **options).assign(filled)
    worker.run_once(graph)
    return name


def read(worker, kind, name, **options):
    graph = worker.graph()
    graph.send(Variable(graph, kind, name, **options).read(), "value")
    return worker.run_once(graph, fetches=["value"])["value"]


def test_kind_container_and_device_each_make_another_variable(worker):
    places = [("VariableV2", {}), ("VarHandleOp", {}), ("VarHandleOp", {"container": "other"}),
              ("VarHandleOp", {"device": worker.devices[1].name})]  # fmt: skip
    for value, (kind, options) in enumerate(places):
        create(worker, kind, [], float(value), "same_name", **options)
    assert [read(worker, kind, "same_name", **options) for kind, options in places] == [0, 1, 2, 3]
    assert read(worker, "Variable", "same_name") == 0
    worker.call("CleanupAll")
    assert read(worker, "VarHandleOp", "same_name", container="other") == 2
    with fails_with("FAILED_PRECONDITION", "same_name"):
        read(worker, "VarHandleOp", "same_name", device=worker.devices[1].name)


def test_an_anonymous_variable_is_new_each_time(worker):
    graph = worker.graph()
    variable = Variable(graph, "VarHandleOp", "cd2c89b7-88b7-44c8-ad83-06c2a9158347")
    was_set = graph.add("VarIsInitializedOp", variable.node)
    graph.send(was_set, "was_set", tf.bool)
    graph.send(variable.read("^" + variable.assign(graph.const(2.0), f"^{was_set}")), "value")
    handle = worker.register(graph)
    assert [worker.run(handle, fetches=["was_set", "value"]) for _ in range(2)] == [{"was_set": False, "value": 2}] * 2


def test_a_ref_read_sees_updates_that_come_before_its_use(stock, worker):
    for client in (stock, worker):
        graph = client.graph()
        variable = Variable(graph, "VariableV2", create(client, "VariableV2", [2], 1.0))
        snapshot = variable.read()
        graph.send(
            graph.add("Neg", snapshot, "^" + variable.add(graph.const([2.0, 2.0]), f"^{snapshot}"), **FLOAT), "out"
        )
        assert list(client.run_once(graph, fetches=["out"])["out"]) == [-3, -3]


@pytest.mark.parametrize("update", ["assign", "add", "scatter_add"])
def test_a_resource_read_does_not_see_later_updates(worker, update):
    graph = worker.graph()
    variable, ids, fives = (
        Variable(graph, "VarHandleOp", create(worker, "VarHandleOp", [2], 1.0)),
        graph.const([0, 1]),
        graph.const([5.0, 5.0]),
    )
    value = variable.read()
    first = gather(graph, value, ids)
    changed = getattr(variable, update)(*[ids] * (update == "scatter_add"), fives, f"^{first}")
    graph.send(gather(graph, value, ids, f"^{changed}"), "before")
    graph.send(variable.read(f"^{changed}"), "after")
    result = worker.run_once(graph, fetches=["before", "after"])
    assert (list(result["before"]), result["after"][0]) == ([1, 1], 5 if update == "assign" else 6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_index_changes_no_row(worker, kind):
    graph, name = worker.graph(), create(worker, kind, [4])
    Variable(graph, kind, name).scatter_add(graph.const([0, 1, 4]), graph.const(1.0))
    with fails_with("INVALID_ARGUMENT", "indices[2] = 4 is not in [0, 4)"):
        worker.run_once(graph)
    assert not read(worker, kind, name).any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, 150_000])
def test_32_clients_lose_no_update_and_see_no_torn_value(daemon, worker, kind, size):
    graph, name, steps = worker.graph(), create(worker, kind, [2, size]), 200 if size == 1 else 5
    variable, ones = Variable(graph, kind, name), np.ones((2, size), np.float32)
    added = variable.add(graph.const(ones))
    scattered = variable.scatter_add(graph.const([1, 0]), graph.const(ones), f"^{added}")
    graph.send(variable.read(f"^{scattered}"), "value")
    handle = worker.register(graph)

    def client(_):
        own = Worker(daemon.address)
        return all(np.ptp(own.run(handle, fetches=["value"])["value"]) == 0 for _ in range(steps))

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        assert all(pool.map(client, range(32)))
    assert (read(worker, kind, name) == 32 * steps * 2).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_lookup_that_waits_for_its_ids_makes_no_update_copy_the_table(kind):
    with Daemon.alone() as daemon:
        worker, table_mb = Worker(daemon.address), 256
        name = create(worker, kind, [table_mb << 12, 64])
        lookup, update = worker.graph(), worker.graph()
        table = Variable(lookup, kind, name).read()
        lookup.send(gather(lookup, table, lookup.receive("ids", tf.int32)), "rows")
        lookup.send(lookup.add("Shape", table, **FLOAT), "shape", tf.int32)
        Variable(update, kind, name).scatter_add(update.const([7]), update.const(1.0))
        handle, partial = worker.register(lookup), {"step_id": 1, "is_partial": True}
        peak = daemon.memory_mb("VmHWM")
        for updates in (1, 2):
            worker.run(handle, fetches=["shape"], **partial)
            worker.run_once(update)
            assert (
                worker.run(handle, {"ids": [7]}, ["rows"], is_last_partial_run=True, **partial)["rows"] == updates
            ).all()
        assert daemon.memory_mb("VmHWM") < peak + table_mb / 4
