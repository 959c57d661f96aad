"""A table's entries in a TensorFlow checkpoint.

Each TableState has the entry OBJECT/.ATTRIBUTES/paramd_table, its header, which is JSON. In version 1 that has:

    version, dim, optimizer   The last is the kind, such as "adagrad".
    id                        Of the table that was saved. It is optional.
    save                      The `location` and `id` of a save of paramd's own, and the `table` in it. Or else:
    pages, page_count         Page N is the entries PAGES/N/NAME, for each NAME in _ARRAYS.
    step, seed, initializer, initializer_options

Objects that share a table have equal headers, and so one copy of the pages.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from paramd._contents import Contents
from paramd._embedding import EmbeddingTable
from paramd._errors import DataLoss, FailedPrecondition, InvalidArgument, Unimplemented
from paramd._rules import Normal, Uniform
from paramd._save_info import SaveInfo
from paramd._saves import restore

Header = dict[str, Any]

ADVICE = "To evaluate, restore into a table of another name, or open this one read-only for its latest rows."

_VERSION = 1
_ARRAYS = ("keys", "values", "state", "ages", "candidate_keys", "candidate_ages", "sightings")
_INITIALIZERS: dict[str, type[Normal | Uniform]] = {"normal": Normal, "uniform": Uniform}
_VARIABLE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"

# This process holds about so many bytes of rows at a time, and then writes them as one of the checkpoint's data files.
_FILE_BYTES = 128 << 20


def _header_key(object_name: str) -> str:
    return f"{object_name}/.ATTRIBUTES/paramd_table"


def _header_of(table: EmbeddingTable, **fields: Any) -> Header:
    kind = table.settings.optimizer.kind
    return {"version": _VERSION, "dim": table.dim, "optimizer": kind, "id": table.id, **fields}


def header_of_save(table: EmbeddingTable, save: SaveInfo) -> Header:
    return _header_of(table, save={"location": save.location, "id": save.id, "table": table.name})


# ---- Writing ----


class Writer:
    """Writes a checkpoint of any size at `prefix`, which TensorFlow then merges with the rest of the program's."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._parts: list[str] = []
        self._held: dict[str, tf.Tensor] = {}
        self._held_bytes = 0

    def add_pages(self, object_name: str, table: EmbeddingTable, source: EmbeddingTable) -> Header:
        """`source` is the table, or a clone of it."""
        pages = f"{object_name}/.ATTRIBUTES/paramd_pages"
        for number, page in enumerate(source.content_pages()):
            for name in _ARRAYS:
                self._add(f"{pages}/{number}/{name}", np.asarray(getattr(page, name)))
        settings = page.settings  # There is at least one page.
        assert settings is not None
        return _header_of(
            table,
            pages=pages,
            page_count=number + 1,
            step=page.step,
            seed=settings.seed,
            initializer=type(settings.initializer).__name__.lower(),
            initializer_options=dataclasses.asdict(settings.initializer),
        )

    def add_header(self, object_name: str, header: Header) -> None:
        self._add(_header_key(object_name), np.array(json.dumps(header).encode(), object))

    def finish(self) -> None:
        self._write_part()
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=self._parts, destination_prefix=self._prefix)

    def _add(self, key: str, array: Any) -> None:
        if self._held_bytes >= _FILE_BYTES and array.nbytes:
            self._write_part()
        self._held[key] = tf.constant(array)
        self._held_bytes += array.nbytes

    def _write_part(self) -> None:
        part = f"{self._prefix}_temp/part-{len(self._parts)}"
        names, tensors = list(self._held), list(self._held.values())
        tf.raw_ops.SaveV2(prefix=part, tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors)
        self._parts.append(part)
        self._held, self._held_bytes = {}, 0


def remove_stale_files(prefix: str) -> None:
    """Removes the data files of checkpoints at `prefix` that later ones have overwritten.

    A data file's name has the number of files, which grows with the tables, and TensorFlow replaces only those of the
    same name. The present checkpoint's files are the newest that are not newer than its index.
    """
    if not tf.io.gfile.exists(f"{prefix}.index"):
        return
    index_time = tf.io.gfile.stat(f"{prefix}.index").mtime_nsec
    times = {path: tf.io.gfile.stat(path).mtime_nsec for path in tf.io.gfile.glob(f"{prefix}.data-?????-of-?????")}
    newest_by_count: dict[str, int] = {}
    for path, time in times.items():
        count = path.rpartition("-of-")[2]
        newest_by_count[count] = max(time, newest_by_count.get(count, 0))
    present_time = max((time for time in newest_by_count.values() if time <= index_time), default=0)
    for path in times:
        if newest_by_count[path.rpartition("-of-")[2]] < present_time:
            tf.io.gfile.remove(path)


# ---- Reading ----


def read_header(reader: Any, object_name: str, table: EmbeddingTable) -> Header:
    """Also checks that the table can take what is stored.

    In place of an object's name TensorFlow gives the key of a variable, if the checkpoint has that there.
    """
    if object_name.endswith(_VARIABLE_SUFFIX):
        shape = reader.get_variable_to_shape_map()[object_name]
        if shape[1:] != [table.dim]:
            raise InvalidArgument(f"{object_name} has shape {shape}, but the table {table.name!r} has dim {table.dim}")
        return {"variable": object_name}
    try:
        header: Header = json.loads(reader.get_tensor(_header_key(object_name)))
        if header["version"] != _VERSION:
            raise Unimplemented(f"{object_name} has version {header['version']}, and this paramd reads {_VERSION}")
        stored = header["dim"], header["optimizer"]
    except (ValueError, KeyError, TypeError) as error:
        raise DataLoss(f"the header of {object_name} in the checkpoint is damaged: {error!r}") from error
    if stored != (table.dim, table.settings.optimizer.kind):
        raise InvalidArgument(
            f"{object_name} has rows of dim {stored[0]} with the optimizer {stored[1]}, but the table {table.name!r} "
            f"has dim {table.dim} and {table.settings.optimizer.kind}"
        )
    return header


def _pages(read: Callable[[str], Any], header: Header, table: EmbeddingTable) -> Iterator[Contents]:
    initializer = _INITIALIZERS[header["initializer"]](**header["initializer_options"])
    settings = dataclasses.replace(table.settings, initializer=initializer, seed=header["seed"])
    step_before = table.stats().step
    for number in range(header["page_count"]):
        arrays = {name: read(f"{header['pages']}/{number}/{name}") for name in _ARRAYS}
        yield Contents(**arrays, step=header["step"], settings=settings)
    if table.stats().step != step_before:
        raise FailedPrecondition(f"the table {table.name!r} is being trained, and a restore would undo that. {ADVICE}")


def replace_table(reader: Any, header: Header, table: EmbeddingTable) -> None:
    """The table is untouched until all has been read."""
    if save := header.get("save"):
        restore(table.clients, save["location"], tables={save["table"]: table}, save_id=save["id"])
    elif variable := header.get("variable"):
        # Row k of a local embedding is that of the key k, and the table's optimizer starts afresh.
        rows = reader.get_tensor(variable).astype(np.float32, copy=False)
        keys, none = np.arange(len(rows)), np.empty(0, np.int64)
        table.replace(Contents(keys, rows, None, np.zeros_like(keys), none, none, none, 0, None))
    else:
        table.replace(_pages(reader.get_tensor, header, table))
