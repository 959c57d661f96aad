"""The ops on embedding tables, which client/tensorflow/table_ops.c defines. Importing this loads the op library."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import tensorflow as tf

from paramd._embedding import EmbeddingTable
from paramd._library import lib, native_file
from paramd._steps import Team
from paramd.tensorflow._descriptions import describe_table, describe_team


def library_path() -> str:
    """The op library's file, for a program that loads it without this package."""
    return str(native_file("tensorflow/paramd_ops.so"))


lib()  # The op library then finds the package's libparamd loaded, whatever others the system has.
library = tf.load_op_library(library_path())


class Substitute(Protocol):
    """What takes the place of `lookup` and `string_keys` while a model is traced for export."""

    def lookup(self, tables: Sequence[EmbeddingTable], keys: Sequence[Any]) -> list[tf.Tensor]: ...
    def string_keys(self, strings: Any) -> tf.Tensor: ...


substitute: ContextVar[Substitute | None] = ContextVar("substitute", default=None)


def run_op(op: Callable[..., Any], *inputs: Any, name: str | None = None, **attrs: Hashable) -> Any:
    """Runs one of the library's stateful ops, or adds it to the graph.

    Eager TensorFlow keeps an op's kernel under a summary of its attrs, which has only the ends of a long string. Two
    tables would then get one kernel, so a hash of the whole attrs tells them apart.
    """
    attrs_hash = hash(tuple(attrs.values())) if tf.executing_eagerly() else 0
    return op(*inputs, **attrs, attrs_hash=attrs_hash, name=name)


def _described(tables: Sequence[EmbeddingTable], **lists: Sequence[Any]) -> tuple[bytes, ...]:
    for name, items in lists.items():
        if len(items) != len(tables):
            raise ValueError(f"{name} must have an item for each of the {len(tables)} tables, but has {len(items)}")
    is_tracing = not tf.executing_eagerly()
    return tuple(describe_table(table, afresh=is_tracing) for table in tables)


def lookup(tables: Sequence[EmbeddingTable], keys: Sequence[Any], training: Any) -> list[tf.Tensor]:
    """Each table's rows under its int64 keys, with one call to each daemon. They have no gradient.

    Keys of any shape give float32 rows of that shape and the table's `dim`. `training` is a bool or a scalar tensor;
    without it no table changes. A table may be listed several times.
    """
    descriptions = _described(tables, keys=keys)
    if not tables:
        return []
    if exporting := substitute.get():
        return exporting.lookup(tables, keys)
    return lookup_described(tables, descriptions, keys, training)


def lookup_described(
    tables: Sequence[EmbeddingTable], descriptions: tuple[bytes, ...], keys: Sequence[Any], training: Any
) -> list[tf.Tensor]:
    rows: list[tf.Tensor] = run_op(library.paramd_lookup, list(keys), training, tables=descriptions)
    if not tf.executing_eagerly():
        for table, table_keys, table_rows in zip(tables, rows[0].op.inputs, rows):
            table_rows.set_shape(table_keys.shape.concatenate([table.dim]))
    return rows


def push(
    tables: Sequence[EmbeddingTable],
    keys: Sequence[Any],
    gradients: Sequence[Any],
    rates: Any,
    team: Team | None = None,
) -> tf.Operation | None:
    """One step of each table's optimizer, with one call to each daemon. In a graph it returns the operation.

    Each key has a float32 row of gradients, and repeated keys are summed. `rates` has a learning rate for each table.
    If any gradient is not finite, no table changes. With a `team`, it waits for all workers and applies their mean.
    """
    descriptions = _described(tables, keys=keys, gradients=gradients)
    if not tables:
        return tf.no_op()
    described_team = b"" if team is None else describe_team(team)
    return run_op(library.paramd_push, list(keys), list(gradients), rates, tables=descriptions, team=described_team)


def string_keys(strings: Any) -> tf.Tensor:
    """The int64 key of each string, as `paramd.string_keys` gives it."""
    exporting = substitute.get()
    return exporting.string_keys(strings) if exporting else string_keys_by_library(strings)


def string_keys_by_library(strings: Any) -> tf.Tensor:
    keys = library.paramd_string_keys(strings)
    if not tf.executing_eagerly():
        keys.set_shape(keys.op.inputs[0].shape)
    return keys
