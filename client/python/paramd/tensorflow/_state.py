"""Tables in TensorFlow's checkpoints. _stored_rows has the format.

They go through a registered saver, which gets the checkpoint's prefix instead of giving tensors. So it can write and
read a page at a time, and what it writes becomes part of the checkpoint's own files.
"""

import contextlib
import contextvars
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import registration, save_context

from paramd._embedding import EmbeddingTable
from paramd._errors import FailedPrecondition, InvalidArgument, Unimplemented
from paramd._saves import Location, inspect_save, save
from paramd.tensorflow import _stored_rows
from paramd.tensorflow._stored_rows import Header
from paramd.tensorflow._workers import Workers

_PACKAGE, _SAVER = "paramd", "tables"  # Checkpoints store these names.

_SaveRequest = tuple[Location, dict[str, Any]]  # the arguments of saved_by_daemons
_save_request: contextvars.ContextVar[_SaveRequest | None] = contextvars.ContextVar("save_request", default=None)


class TableState(tf.__internal__.tracking.Trackable):
    """Stands for a table in a tf.train.Checkpoint, which then saves and restores all that the table knows.

    The layers have one for each of their tables. Make it in the scope of the program's strategy.
    """

    def __init__(self, table: EmbeddingTable) -> None:
        if not isinstance(table, EmbeddingTable):
            raise TypeError(f"expected a paramd.EmbeddingTable, not {table!r}")
        self.table = table
        self._workers = Workers.of_present_strategy()
        self._clone: EmbeddingTable | None = None  # which an asynchronous checkpoint writes in the table's place

    def on_chief(self, action: Callable[[], object]) -> None:
        """For what replaces the table: under MultiWorkerMirroredStrategy only the chief does it, while all wait."""
        self._workers.on_chief(self.table, action)

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        """An asynchronous checkpoint calls it before training goes on, and later saves the copy."""
        if self not in object_map:
            object_map[self] = TableState(self.table)
        copy = object_map[self]

        def take_clone() -> None:
            copy._clone = self.table.clone()

        tf.py_function(take_clone, [], [])


@contextlib.contextmanager
def saved_by_daemons(location: Location, **options: Any) -> Iterator[None]:
    """Within it, a checkpoint has its tables put into one save at `location`, and only refers to that.

    No row then passes through this process, and restoring the checkpoint restores them from there. `options` are those
    of `paramd.save`, such as `base`. Under MultiWorkerMirroredStrategy all workers write a checkpoint, in this way.
    """
    token = _save_request.set((location, options))
    try:
        yield
    finally:
        _save_request.reset(token)


def _host_of(states: Mapping[str, TableState]) -> TableState:
    """The one on whose table the workers meet, which is the same on all. A table of int8 takes no steps."""
    return min(states.values(), key=lambda state: (state.table.settings.dtype == "int8", state.table.id))


def _with_prefix(function: Callable[[str], None], prefix: tf.Tensor) -> tf.Tensor:
    """Calls `function` in this process, now or when the graph runs. The result is `prefix`, once that is done."""

    def call(value: tf.Tensor) -> tf.Tensor:
        with tf.device("/device:CPU:0"):
            function(os.fsdecode(value.numpy()))
        return value

    if tf.executing_eagerly():
        return call(prefix)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        # There, TensorFlow never runs the ops with which a registered saver restores.
        raise Unimplemented("a checkpoint with paramd's tables needs eager execution; in a session, use paramd.save")
    return tf.reshape(tf.py_function(call, [prefix], tf.string), [])


# ---- Saving ----


def _headers_of_a_save(states: Mapping[str, TableState], request: _SaveRequest) -> dict[int, Header]:
    location, options = request
    tables = {state.table.id: state.table for state in states.values()}
    daemons = list({client.target: client for table in tables.values() for client in table.clients}.values())
    _host_of(states).on_chief(lambda: save(daemons, location, tables=tables.values(), **options))
    info = inspect_save(daemons, location)
    return {table.id: _stored_rows.header_of_save(table, info) for table in tables.values()}


def _write(states: Mapping[str, TableState], prefix: str, request: _SaveRequest | None) -> None:
    _stored_rows.remove_stale_files(prefix.removesuffix(f"-{_PACKAGE}.{_SAVER}"))
    writer = _stored_rows.Writer(prefix)
    headers = _headers_of_a_save(states, request) if request else {}
    for object_name, state in states.items():
        clone, state._clone = state._clone, None
        with clone or contextlib.nullcontext(state.table) as source:
            if state.table.id not in headers:
                headers[state.table.id] = writer.add_pages(object_name, state.table, source)
        writer.add_header(object_name, headers[state.table.id])
    writer.finish()


def _save(trackables: Mapping[str, TableState], file_prefix: tf.Tensor) -> list[tf.Tensor]:
    # A SavedModel's graph has a saver of its own, with which TensorFlow Serving loads it. That must leave the live
    # tables alone. The SavedModel's files still get the rows, from a later call.
    if save_context.in_save_context():
        return []
    request = _save_request.get()
    return [_with_prefix(lambda prefix: _write(trackables, prefix, request), file_prefix)]


# ---- Restoring ----


def _is_evaluator() -> bool:
    return bool(tf.distribute.cluster_resolver.TFConfigClusterResolver().task_type == "evaluator")


def _replace_tables(states: Mapping[str, TableState], prefix: str) -> None:
    """No table changes unless all fit."""
    reader = tf.train.load_checkpoint(prefix)
    plan: dict[int, tuple[EmbeddingTable, Header]] = {}
    for object_name, state in states.items():
        table = state.table
        header = _stored_rows.read_header(reader, object_name, table)
        if header.get("id") == table.id and _is_evaluator():
            raise FailedPrecondition(
                f"an evaluator's restore would roll the table {table.name!r} back for the job that trains it. "
                + _stored_rows.ADVICE
            )
        if plan.setdefault(table.id, (table, header))[1] != header:
            raise InvalidArgument(f"the checkpoint has several tables where the program has only {table.name!r}")
    for table, header in plan.values():
        _stored_rows.replace_table(reader, header, table)


def _restore(trackables: Mapping[str, TableState], merged_prefix: tf.Tensor) -> None:
    if save_context.in_save_context():
        return
    states = {name: state for name, state in trackables.items() if not state.table.read_only}
    for name in sorted({state.table.name for state in trackables.values() if state.table.read_only}):
        warnings.warn(f"the table {name!r} is read-only, so its rows are not restored", stacklevel=1)
    if states:
        _with_prefix(lambda prefix: _host_of(states).on_chief(lambda: _replace_tables(states, prefix)), merged_prefix)


# It is not strict, since tf.saved_model.load makes a plain object of a TableState, and must then skip its rows.
registration.register_checkpoint_saver(
    _PACKAGE, _SAVER, lambda item: isinstance(item, TableState), _save, _restore, strict_predicate_restore=False
)

_validate_restore = registration.validate_restore_function


def _refuse_variables(trackable: Any, saver_name: str) -> None:
    """TensorFlow would skip a local embedding's variable in the same way, and leave it untrained in silence."""
    is_variable = isinstance(trackable, tf.Variable) or hasattr(trackable, "_should_act_as_resource_variable")
    if is_variable and saver_name == f"{_PACKAGE}.{_SAVER}":
        raise Unimplemented(
            f"the checkpoint has a paramd table where the program has the variable {trackable.name!r}. Restore it "
            "into a layer on a table, and copy the rows from there with get_weights()."
        )
    _validate_restore(trackable, saver_name)


registration.validate_restore_function = _refuse_variables
