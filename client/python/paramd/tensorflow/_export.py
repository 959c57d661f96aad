"""SavedModels for serving, whose rows are inside them or on followers."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from paramd._catalog import Daemons, connect
from paramd._embedding import EmbeddingTable
from paramd._errors import InvalidArgument
from paramd.tensorflow import _ops, _plain_hash
from paramd.tensorflow._descriptions import describe_copy
from paramd.tensorflow._plain_table import PlainTable

_TRACKABLE = tf.__internal__.tracking.Trackable
_RESOURCES = tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset


class _RowsInside:
    def __init__(self) -> None:
        self.tables: dict[int, PlainTable] = {}  # by id

    def lookup(self, tables: Sequence[EmbeddingTable], keys: Sequence[Any]) -> list[tf.Tensor]:
        for table in tables:
            if table.id not in self.tables:
                self.tables[table.id] = PlainTable(table)
        return [self.tables[table.id].lookup(table_keys) for table, table_keys in zip(tables, keys)]

    def string_keys(self, strings: Any) -> tf.Tensor:
        return _plain_hash.string_keys(strings)

    def allows(self, node: Any) -> bool:
        return False


class _RowsOnFollowers:
    def __init__(self, followers: Daemons) -> None:
        self._followers = connect(followers)
        if not self._followers:
            raise ValueError("followers must have an address, or be None")
        self._descriptions: set[bytes] = set()

    def lookup(self, tables: Sequence[EmbeddingTable], keys: Sequence[Any]) -> list[tf.Tensor]:
        descriptions = tuple(describe_copy(table, self._followers) for table in tables)
        self._descriptions.update(descriptions)
        return _ops.lookup_described(tables, descriptions, keys, False)

    def string_keys(self, strings: Any) -> tf.Tensor:
        return _ops.string_keys_by_library(strings)

    def allows(self, node: Any) -> bool:
        return node.op == "ParamdStringKeys" or (
            node.op == "ParamdLookup" and self._descriptions.issuperset(node.attr["tables"].list.s)
        )


@contextlib.contextmanager
def _tracing_with(substitute: _ops.Substitute) -> Iterator[None]:
    """The model's own tf.functions are inlined. They would use an earlier trace, or keep this one for training."""
    token, were_eager = _ops.substitute.set(substitute), tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(were_eager)
        _ops.substitute.reset(token)


def _check_ops(function: Any, substitute: _RowsInside | _RowsOnFollowers) -> None:
    graph = function.graph.as_graph_def()
    for node in (*graph.node, *(node for inner in graph.library.function for node in inner.node_def)):
        if node.op.startswith("Paramd") and not substitute.allows(node):
            raise InvalidArgument(
                f"the model cannot be exported, since its {node.op} would still use the daemons that train it. "
                "It must not push, nor call a function that has been traced already, such as a loaded one."
            )


def export(
    model: Any, directory: str | os.PathLike[str], input_signature: Sequence[Any], *, followers: Daemons | None = None
) -> None:
    """Writes a SavedModel with the function `serve`, which calls the model on inputs of that signature.

    `model` is a Keras model or a tf.Module. Without `followers`, the SavedModel has a copy of the rows and only stock
    ops, so it needs no paramd. With them it has no rows, and looks them up there.
    """
    substitute = _RowsInside() if followers is None else _RowsOnFollowers(followers)

    def serve(*inputs: Any) -> Any:
        with _tracing_with(substitute):
            return model(*inputs)

    root = tf.Module()
    root.serve = tf.function(serve, input_signature=input_signature)
    function = root.serve.get_concrete_function()
    _check_ops(function, substitute)
    # The model itself stays out, and with it its optimizer, its other functions and its tables' states.
    root.weights = list(function.variables)
    parts = tf.train.TrackableView(model).descendants() if isinstance(model, _TRACKABLE) else []
    root.resources = [part for part in parts if isinstance(part, _RESOURCES)]
    tf.saved_model.save(root, os.fspath(directory), signatures=function)
