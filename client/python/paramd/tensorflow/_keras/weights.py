"""A table as the array that get_weights gives, and as entries of a .keras or .weights.h5 file.

In the array, row k is that of the key k. Where the keys are too far apart for that, each row is followed by its key,
as four numbers of 16 bits with the lowest first. Those come through whatever copies the array or casts it to float32.

In a file, version 1 has the arrays of _ARRAYS, "step", and "settings", which is JSON in UTF-8 and has the version.
"""

import dataclasses
import json
from typing import Any

import numpy as np

from paramd._contents import Contents
from paramd._embedding import EmbeddingTable
from paramd._errors import InvalidArgument
from paramd._keys import Floats, Ints
from paramd._rules import Normal, Uniform
from paramd._sizes import check_contents_fit
from paramd.tensorflow._keras.errors import Unsupported

_VERSION = 1
_ARRAYS = ("keys", "values", "state", "ages", "candidate_keys", "candidate_ages", "sightings")
_KEY_COLUMNS = 4
_MAX_BYTES = 2 << 30
_MAX_UNUSED_BYTES = 64 << 20  # of the rows that an array has for keys which the table has never seen

INITIALIZERS: dict[str, type[Normal | Uniform]] = {"Normal": Normal, "Uniform": Uniform}


def _check_size(table: EmbeddingTable) -> None:
    remedy = "Save it with tf.train.Checkpoint, which takes a page at a time, or with paramd.save."
    check_contents_fit(table, _MAX_BYTES, remedy)


# ---- Arrays ----


def as_array(table: EmbeddingTable) -> Floats:
    _check_size(table)
    keys, rows, _, _ = table.export()
    count = int(keys[-1]) + 1 if keys.size else 0
    if keys.size and (keys[0] < 0 or (count - keys.size) * table.dim * 4 > _MAX_UNUSED_BYTES):
        key_columns = keys.astype("<i8").view("<u2").reshape(-1, _KEY_COLUMNS)
        return np.concatenate([rows, key_columns], axis=1, dtype=np.float32)
    return table.pull(np.arange(count), training=False) if count > keys.size else rows


def checked(table: EmbeddingTable, value: Any) -> tuple[Ints, Floats]:
    """The keys and rows of an array."""
    array = np.asarray(value, np.float32)
    if array.ndim == 2 and array.shape[1] == table.dim:
        return np.arange(len(array)), array
    if array.ndim == 2 and array.shape[1] == table.dim + _KEY_COLUMNS:
        rows, key_columns = array[:, : table.dim], array[:, table.dim :]
        if np.array_equal(key_columns, np.clip(np.round(key_columns), 0, 2**16 - 1)):
            return key_columns.astype("<u2", order="C").view("<i8").ravel().astype(np.int64), rows
    raise InvalidArgument(
        f"the weight of the table {table.name!r} must be a matrix with {table.dim} columns, or from get_weights(); "
        f"this one has shape {array.shape}"
    )


def assign(table: EmbeddingTable, keys: Ints, rows: Floats) -> None:
    """Other keys go back to their initial rows. The rule's state stays, as a Keras optimizer's does."""
    before = table.export()
    is_known = np.isin(keys, before.keys)
    is_new = ~is_known
    if table.settings.admit_after <= 1:  # Otherwise a key without a row does not train as one with zeros does.
        # The gaps that `as_array` has filled need no rows. The last key gets one, so that the array keeps its length.
        is_new[~is_known] = np.any(rows[~is_known] != table.pull(keys[~is_known], training=False), axis=1)
        is_new[-1:] = ~is_known[-1:]
    table.assign(keys[is_new], rows[is_new])
    table.assign(keys[is_known], rows[is_known], before.state[np.searchsorted(before.keys, keys[is_known])])

    is_other = ~np.isin(before.keys, keys)
    other_keys = before.keys[is_other]
    table.remove(other_keys)
    if table.state_size and before.step and table.settings.admit_after <= 1:  # Otherwise they need no row, or get none.
        table.assign(other_keys, table.pull(other_keys, training=False), before.state[is_other])


# ---- Files ----


def save(table: EmbeddingTable, store: Any, prefix: str) -> None:
    _check_size(table)
    contents = table.contents()
    settings = contents.settings
    assert settings is not None
    described = {
        "version": _VERSION,
        "optimizer": settings.optimizer.kind,
        "initializer": type(settings.initializer).__name__,
        "initializer_options": dataclasses.asdict(settings.initializer),
        "seed": settings.seed,
    }
    for name in _ARRAYS:
        store[prefix + name] = np.asarray(getattr(contents, name))
    store[prefix + "step"] = np.array([contents.step], np.int64)
    store[prefix + "settings"] = np.frombuffer(json.dumps(described).encode(), np.uint8)


def read(table: EmbeddingTable, store: Any, prefix: str) -> Contents:
    """What `save` has written, for the table's `replace`."""
    try:
        described = json.loads(np.asarray(store[prefix + "settings"]).tobytes())
        if described["version"] != _VERSION:
            raise Unsupported(f"the file's rows have version {described['version']}, and this paramd reads {_VERSION}")
        kind, seed = described["optimizer"], described["seed"]
        initializer = INITIALIZERS[described["initializer"]](**described["initializer_options"])
        arrays = {name: np.asarray(store[prefix + name]) for name in _ARRAYS}
        step = int(store[prefix + "step"][0])
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidArgument(f"the file has no whole copy of the table {table.name!r}: {error!r}") from error
    settings = table.settings
    if kind != settings.optimizer.kind or arrays["values"].shape[1:] != (table.dim,):
        raise InvalidArgument(
            f"the file has rows of shape {arrays['values'].shape} from {kind}, but the table {table.name!r} has dim "
            f"{table.dim} and {settings.optimizer.kind}"
        )
    return Contents(**arrays, step=step, settings=dataclasses.replace(settings, initializer=initializer, seed=seed))
