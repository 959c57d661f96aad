"""Saves, restores and merges checkpoints on a task, through a bare Worker."""

import numpy as np
import tensorflow as tf

from harness.graphs import dtype_of, unique


def _listing(graph, prefix, names, slices):
    slices = [""] * len(names) if slices is None else slices
    return [graph.const(np.array(texts, object)) for texts in (str(prefix), names, slices)]


def add_save(graph, prefix, names, tensors, dtypes, slices=None, controls=()):
    return graph.add("SaveV2", *_listing(graph, prefix, names, slices), *tensors, *controls, dtypes=dtypes)


def add_restore(graph, prefix, names, dtypes, slices=None):
    return graph.add("RestoreV2", *_listing(graph, prefix, names, slices), dtypes=dtypes)


def save(worker, prefix, names, values, slices=None):
    graph = worker.graph()
    add_save(graph, prefix, names, [graph.const(value) for value in values], [*map(dtype_of, values)], slices)
    worker.run_once(graph)


def restore(worker, prefix, names, dtypes, slices=None):
    graph = worker.graph()
    node = add_restore(graph, prefix, names, dtypes, slices)
    for index, dtype in enumerate(dtypes):
        graph.send(f"{node}:{index}", str(index), dtype)
    values = worker.run_once(graph, fetches=[str(index) for index in range(len(dtypes))])
    return [values[str(index)] for index in range(len(dtypes))]


def merge(worker, prefixes, destination, **attrs):
    graph = worker.graph()
    sources = graph.const(np.array([*map(str, prefixes)], object))
    graph.add("MergeV2Checkpoints", sources, graph.const(str(destination)), **attrs)
    worker.run_once(graph)


class Table:
    """A float32 resource variable that starts as ones, with the graphs that a saver and a trainer run on it."""

    def __init__(self, worker, shape):
        self.worker, self.shape, self.name = worker, shape, unique("table")
        worker.run_once(self.filling(1.0))

    def _begin(self):
        graph = self.worker.graph()
        return graph, graph.variable(self.name)

    def filling(self, value, op="AssignVariableOp", shape=None):
        graph, handle = self._begin()
        filled = graph.add("Fill", graph.const(np.int32(shape or self.shape)), graph.const(value), T=tf.float32)
        graph.add(op, handle, filled, dtype=tf.float32)
        return graph

    def adding_to_rows(self, rows, value=1.0):
        graph, handle = self._begin()
        ids = graph.const(np.int32(rows))
        graph.add("ResourceScatterAdd", handle, ids, graph.const(value), dtype=tf.float32, Tindices=tf.int32)
        return graph

    def saving(self, prefix):
        graph, handle = self._begin()
        value = graph.add("ReadVariableOp", handle, dtype=tf.float32)
        for _ in range(2):
            value = graph.add("Identity", value, T=tf.float32)
        add_save(graph, prefix, ["table"], [value], [tf.float32])
        return graph

    def restoring(self, prefix):
        graph, handle = self._begin()
        graph.add("AssignVariableOp", handle, add_restore(graph, prefix, ["table"], [tf.float32]), dtype=tf.float32)
        return graph

    def rows(self, rows):
        graph, handle = self._begin()
        ids = graph.const(np.int32(rows))
        graph.send(graph.add("ResourceGather", handle, ids, dtype=tf.float32, Tindices=tf.int32), "rows")
        return self.worker.run_once(graph, fetches=["rows"])["rows"]


def reset_peak_memory(task):
    """Returns the resident megabytes, from which VmHWM starts again."""
    with open(f"/proc/{task.process.pid}/clear_refs", "w") as control:
        control.write("5")
    return task.memory_mb()
