"""Keys to rows, whose gradients go to the stand-ins as IndexedSlices."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record, tape

from paramd.tensorflow import _ops
from paramd.tensorflow._keras.errors import Unsupported
from paramd.tensorflow._keras.stand_in import UNKNOWN_ROW_COUNT, Link

_GRAPH_GRADIENT = "ParamdRows"


def is_parameter_server(strategy: Any) -> bool:
    return isinstance(strategy, tf.distribute.experimental.ParameterServerStrategy)


def _slices(keys: tf.Tensor, dim: int, gradient: Any) -> tf.IndexedSlices | None:
    if gradient is None:
        return None
    gradient = tf.convert_to_tensor(gradient)  # A gather from the rows gives IndexedSlices of them.
    if keys.shape.rank != 1:
        keys, gradient = tf.reshape(keys, [-1]), tf.reshape(gradient, [-1, dim])
    return tf.IndexedSlices(gradient, keys, tf.constant([UNKNOWN_ROW_COUNT, dim]))


def _tape_gradient(keys: Sequence[tf.Tensor], dims: Sequence[int], *gradients: Any) -> list[Any]:
    return [_slices(*access) for access in zip(keys, dims, gradients)]


def _graph_gradient(op: tf.Operation | None, *gradients: Any) -> list[Any]:
    """Of an IdentityN on all rows, then all keys, then all stand-ins."""
    if op is None:  # A SavedModel is asking, and the variables that it loads are no stand-ins.
        return [None] * len(gradients)
    count = len(gradients) // 3
    dims = [rows.shape[-1] for rows in op.inputs[2 * count :]]
    return [None] * (2 * count) + _tape_gradient(op.inputs[count : 2 * count], dims, *gradients[:count])


tf.RegisterGradient(_GRAPH_GRADIENT)(_graph_gradient)


def _is_training(training: Any) -> Any:
    """Programs that use a tape often leave `training` out. In a graph, a tape may be outside and come later."""
    is_taped = record.could_possibly_record()
    if training is None:
        return is_taped
    if tf.executing_eagerly():
        return is_taped and bool(training)
    return tf.cast(training, tf.bool) if tf.is_tensor(training) else bool(training)


def _needs_no_graph_gradient(training: Any) -> bool:
    """Under ParameterServerStrategy, each read of a stand-in would be a call to a ps.

    The reads are not needed in the very graph that strategy.run was called in, where only a tape asks for gradients.
    """
    replica_graph = getattr(threading.current_thread(), "graph", None)
    return (
        is_parameter_server(tf.distribute.get_strategy())
        and replica_graph is tf.compat.v1.get_default_graph()
        and (record.could_possibly_record() or training is False)
    )


def lookup(links: Sequence[Link], keys: Sequence[tf.Tensor], training: Any, is_trainable: bool) -> list[tf.Tensor]:
    """`links` has an item for each tensor of keys, and may have repeats."""
    is_eager = tf.executing_eagerly()
    if not is_eager and tf.__internal__.get_enclosing_xla_context() is not None:
        raise Unsupported("XLA cannot compile a lookup on the daemons; call this layer with jit_compile=False")
    tables = [link.table for link in links]
    makes_rows = _is_training(training) if is_trainable else False
    if is_eager and not record.could_possibly_record():
        return _ops.lookup(tables, keys, makes_rows)

    if _needs_no_graph_gradient(training):
        for link in links:
            if link.variable.trainable:
                tape.variable_accessed(link.variable)
        sources = [link.variable.handle for link in links]
        rows = _ops.lookup(tables, keys, makes_rows)
    else:
        # A push ends by writing the stand-ins, so that reading them puts a later lookup behind it.
        sources = [link.variable.read_own_value() for link in links]
        with tf.control_dependencies(None if is_eager else sources):
            rows = _ops.lookup(tables, keys, makes_rows)
        if not is_eager:
            graph = tf.compat.v1.get_default_graph()
            with record.stop_recording(), graph.gradient_override_map({"IdentityN": _GRAPH_GRADIENT}):
                rows = tf.identity_n([*rows, *keys, *sources])[: len(rows)]

    # Each result has a record of its own, so that one which the loss does not use gives no gradient rather than zeros.
    for table, table_keys, table_rows, source in zip(tables, keys, rows, sources):
        backward = functools.partial(_tape_gradient, [table_keys], [table.dim])
        record.record_operation(_GRAPH_GRADIENT, [table_rows], [source], backward)
    return rows
