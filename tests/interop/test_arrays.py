"""What the array ops promise beyond one call's result: shared storage, untouched variables and temporaries."""

import importlib

import numpy as np
import pytest
import tensorflow as tf

from harness import differential
from harness.differential import Case, Var
from harness.graphs import as_array, unique
from harness.tasks import Daemon
from harness.worker import Worker, fails_with

FLOAT = {"T": tf.float32}


def new_variable(worker, value):
    graph, name = worker.graph(), unique("variable")
    graph.add("AssignVariableOp", graph.variable(name), graph.const(value), dtype=tf.float32)
    worker.run_once(graph)
    return name


def read(graph, name, *controls):
    return graph.add("ReadVariableOp", graph.variable(name), *controls, dtype=tf.float32)


def scatter_nd(graph, name, indices, *controls):
    inputs = graph.variable(name), graph.const(indices), graph.const(np.full(len(indices), 7, np.float32))
    return graph.add("ResourceScatterNdUpdate", *inputs, *controls, Tindices=tf.int32, **FLOAT)


def assign_slice(graph, name, begin, end, *controls):
    inputs = graph.variable(name), *map(graph.const, (begin, end, [1] * len(begin), 7.0))
    return graph.add("ResourceStridedSliceAssign", *inputs, *controls, Index=tf.int32, **FLOAT)


@pytest.mark.parametrize("update", ["scatter", "some_rows", "all_rows"])
def test_parts_that_share_a_variables_value_do_not_see_later_updates(worker, update):
    before = np.arange(4 * 2000, dtype=np.float32).reshape(4, 2000)
    graph, name, after = worker.graph(), new_variable(worker, before), before.copy()
    halves = graph.add("Split", graph.const(0), read(graph, name), num_split=2, **FLOAT)
    if update == "scatter":
        changed, after[2, 5] = scatter_nd(graph, name, [[2, 5]], f"^{halves}"), 7
    else:
        first = 2 if update == "some_rows" else 0
        changed, after[first:, 5] = assign_slice(graph, name, [first, 5], [4, 6], f"^{halves}"), 7
    graph.send(graph.add("Neg", f"{halves}:1", f"^{changed}", **FLOAT), "half")
    graph.send(read(graph, name, f"^{changed}"), "after")
    result = worker.run_once(graph, fetches=["half", "after"])
    np.testing.assert_array_equal(result["half"], -before[2:])
    np.testing.assert_array_equal(result["after"], after)


def test_partial_reads_and_updates_do_not_copy_the_table():
    with Daemon.alone() as daemon:
        worker, table_mb = Worker(daemon.address), 128
        graph, name = worker.graph(), unique("table")
        zeros = graph.add("Fill", graph.const([table_mb << 12, 64]), graph.const(0.0), **FLOAT)
        graph.add("AssignVariableOp", graph.variable(name), zeros, dtype=tf.float32)
        worker.run_once(graph)
        peak, graph = daemon.memory_mb("VmHWM"), worker.graph()
        changed = assign_slice(graph, name, [9, 0], [10, 2], "^" + scatter_nd(graph, name, [[3, 1]]))
        table, indices = read(graph, name, f"^{changed}"), graph.const([[3, 0], [3, 1]])
        graph.send(graph.add("GatherNd", table, indices, Tparams=tf.float32, Tindices=tf.int32), "gathered")
        graph.send(graph.add("Slice", table, graph.const([9, 1]), graph.const([1, 2]), Index=tf.int32, **FLOAT), "cut")
        result = worker.run_once(graph, fetches=["gathered", "cut"])
        assert (result["gathered"].tolist(), result["cut"].tolist()) == ([0, 7], [[7, 0]])
        assert daemon.memory_mb("VmHWM") < peak + table_mb / 4


def test_a_scatter_with_one_bad_index_changes_nothing(worker):
    graph, name = worker.graph(), new_variable(worker, np.zeros((2, 2), np.float32))
    scatter_nd(graph, name, [[0, 0], [1, 2], [1, 1]])
    with fails_with("INVALID_ARGUMENT", "does not index into"):
        worker.run_once(graph)
    graph = worker.graph()
    graph.send(read(graph, name), "value")
    assert not worker.run_once(graph, fetches=["value"])["value"].any()


def test_a_vector_of_indices_updates_each_of_its_rows(worker):
    """Stock's CPU kernel takes these shapes too, but drops all updates after the first."""
    graph, name = worker.graph(), new_variable(worker, np.zeros(3, np.float32))
    graph.send(read(graph, name, "^" + scatter_nd(graph, name, [2, 0])), "value")
    assert list(worker.run_once(graph, fetches=["value"])["value"]) == [7, 0, 7]


def test_ops_that_write_into_their_input_leave_a_constant_alone(worker):
    graph, matrix = worker.graph(), np.float32([[1, 2], [3, 4]])
    source, zero = graph.const(matrix), graph.const(0)
    written = [
        graph.add("TensorScatterAdd", source, graph.const([[0, 1]]), graph.const([5.0]), Tindices=tf.int32, **FLOAT),
        graph.add("MatrixBandPart", source, zero, zero, Tindex=tf.int32, **FLOAT),
        graph.add("SelectV2", graph.const([True, False]), source, graph.const(0.0), **FLOAT),
    ]
    graph.send(graph.add("Pack", *written, source, N=4, **FLOAT), "all")
    handle = worker.register(graph)
    for _ in range(2):
        result = worker.run(handle, fetches=["all"])["all"]
        assert result.reshape(4, 4).tolist() == [[1, 7, 3, 4], [1, 0, 0, 4], [1, 0, 3, 0], [1, 2, 3, 4]]


def test_transpose_takes_negative_axes(worker):
    """Stock's oneDNN kernel crashes on these, so NumPy is the reference."""
    graph, x = worker.graph(), np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    graph.send(graph.add("Transpose", graph.const(x), graph.const([-1, 0, -2]), **FLOAT), "y")
    np.testing.assert_array_equal(worker.run_once(graph, fetches=["y"])["y"], x.transpose(2, 0, 1))


def accumulation(client, shape, named, destroyed_as=None):
    """The nodes into which TensorFlow rewrites AccumulateNV2."""
    graph, name = client.graph(), unique("sum")
    naming = {"var_name": name} if named else {"name": name}
    temporary = graph.add("TemporaryVariable", shape=shape, dtype=tf.float32, **naming)
    term = graph.receive("term")
    total = graph.add("Assign", temporary, graph.add("ZerosLike", term, **FLOAT), **FLOAT)
    additions = ["^" + graph.add("AssignAdd", total, term, use_locking=True, **FLOAT) for _ in range(3)]
    graph.send(graph.add("DestroyTemporaryVariable", total, *additions, var_name=destroyed_as or name, **FLOAT), "sum")
    return graph


@pytest.mark.parametrize(("shape", "named"), [((), True), ((2, 3), False), ((400_000,), True)])
def test_a_temporary_variable_accumulates_within_one_step(stock, worker, shape, named):
    for client in (stock, worker):
        handle = client.register(accumulation(client, shape, named))
        for value in (1, 2):
            result = client.run(handle, {"term": np.full(shape, value, np.float32)}, ["sum"])
            np.testing.assert_array_equal(result["sum"], np.full(shape, 3 * value))


@pytest.mark.parametrize(
    ("shape", "destroyed_as", "code"),
    [([1], "another", "NOT_FOUND"), ([2], None, "INVALID_ARGUMENT"), ([None], None, "INVALID_ARGUMENT")],
)
def test_a_temporary_variable_needs_its_own_name_and_shape(stock, worker, shape, destroyed_as, code):
    for client in (stock, worker):
        with fails_with(code):
            client.run_once(accumulation(client, shape, True, destroyed_as), {"term": [1.0]}, ["sum"])


# Sizes that are either small or impossible, so that no case takes much memory.
EXTREMES = [-(1 << 63), -3, -1, 0, 1, 2, 5, 1 << 62, (1 << 63) - 1]
GENERATOR_MODULES = ["array_diagonals", "array_indexing", "array_layouts", "array_slices", "arrays"]


def damaged(random, value):
    """The input with one integer made extreme, or with another shape."""
    if isinstance(value, tuple):
        return (*value[:-1], damaged(random, value[-1]))
    if isinstance(value, Var):
        return Var(damaged(random, value.value))
    array = as_array(value).copy()
    if array.dtype.kind == "i" and array.size and random.integers(3):
        array.flat[random.integers(array.size)] = random.choice(EXTREMES).astype(array.dtype)
        return array
    return np.resize(
        array if array.size or array.dtype != object else as_array(""), random.integers(4, size=random.integers(4))
    )


def test_damaged_inputs_never_end_the_daemon():
    modules = {importlib.import_module(f"op_cases.{name}").__name__ for name in GENERATOR_MODULES}
    codes = set()
    with Daemon.alone() as daemon, np.errstate(all="ignore"):
        worker = Worker(daemon.address)
        for name, generators in differential.GENERATORS.items():
            op = differential.Op(name)
            valid = [case for make in generators if make.__module__ in modules for case in make(op) if case.inputs]
            for case in op.random.choice(valid, 12) if valid else ():
                inputs, chosen = list(case.inputs), op.random.integers(len(case.inputs))
                inputs[chosen] = damaged(op.random, inputs[chosen])
                result = differential.outcome(worker, op, Case(*inputs, **case.attrs))
                codes.add(result if isinstance(result, str) else "OK")
    assert {"OK", "INVALID_ARGUMENT"} <= codes
    assert codes <= {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED"}
