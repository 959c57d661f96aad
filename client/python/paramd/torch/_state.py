"""A table's contents as entries of a state dict, and as the weight of a local embedding.

Every entry is a plain tensor, so torch.load takes them in its safe mode, and so does code that moves or clones each
value. Version 1 has the entries of _ARRAYS, "step", and "settings", which is JSON in UTF-8 and has the version.
"""

import dataclasses
import json
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from paramd._contents import Contents
from paramd._embedding import EmbeddingTable
from paramd._errors import InvalidArgument
from paramd._rules import Normal, Uniform
from paramd._sizes import check_contents_fit
from paramd.torch import _watch
from paramd.torch._link import Link, Unsupported

Entries = dict[str, torch.Tensor]

VERSION = 1
MAX_BYTES = 2 << 30

# The name of each entry, and its field in Contents.
_ARRAYS = {
    "keys": "keys",
    "rows": "values",
    "state": "state",
    "ages": "ages",
    "candidate_keys": "candidate_keys",
    "candidate_ages": "candidate_ages",
    "sightings": "sightings",
}
NAMES = (*_ARRAYS, "step", "settings")
_INITIALIZERS: dict[str, type[Normal | Uniform]] = {"normal": Normal, "uniform": Uniform}

# What may be asked of the rows of a table whose keys are too large to be their places.
_ORDERLESS = ("clone", "equal", "allclose", "norm", "linalg_vector_norm", "isfinite", "isnan", "isinf")
_IS_ORDERLESS = "paramd_is_orderless"  # an attribute of such a copy, which torch.save keeps
_MAX_UNUSED_BYTES = 64 << 20  # of the rows that a weight has for keys which the table has never seen


def _check_size(table: EmbeddingTable, most_bytes: int) -> None:
    remedy = (
        "Let the daemons save it, with paramd.torch.state_dict(model, location); or leave it out, with the module's "
        "save_rows=False; or raise the module's max_state_bytes."
    )
    check_contents_fit(table, most_bytes, remedy)


def tensor_of(array: Any) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(np.asarray(array))


# ---- Saving ----


def _export(table: EmbeddingTable, most_bytes: int) -> Entries:
    _check_size(table, most_bytes)
    contents = table.contents()
    settings = contents.settings
    assert settings is not None
    described = {
        "version": VERSION,
        "optimizer": settings.optimizer.kind,
        "initializer": type(settings.initializer).__name__.lower(),
        "initializer_options": dataclasses.asdict(settings.initializer),
        "seed": settings.seed,
    }
    entries = {name: tensor_of(getattr(contents, field)) for name, field in _ARRAYS.items()}
    entries["step"] = tensor_of(np.int64(contents.step))
    entries["settings"] = tensor_of(np.frombuffer(json.dumps(described).encode(), np.uint8).copy())
    return entries


def save(link: Link, destination: dict[str, Any], prefix: str, most_bytes: int) -> None:
    """Modules that share a table get the same tensors, as those with tied weights do."""
    _watch.check_unwritten(link)
    earlier, earlier_prefix = link.use.last_saved
    if (
        earlier is not None
        and earlier() is destination
        and prefix != earlier_prefix
        and earlier_prefix + "rows" in destination
    ):
        entries = {name: destination[earlier_prefix + name] for name in NAMES}
    else:
        entries = _export(link.table, most_bytes)
        link.use.last_saved = (None if type(destination) is dict else weakref.ref(destination)), prefix
    _watch.watch(link, entries["rows"])
    destination.update({prefix + name: tensor for name, tensor in entries.items()})


def as_weight(link: Link, function_name: str) -> torch.Tensor:
    """A copy of the rows, in which row k is that of the key k."""
    table = link.table
    _check_size(table, MAX_BYTES)
    keys, rows, _, _ = table.export()
    count = int(keys[-1]) + 1 if keys.size else 0
    is_orderless = bool(keys.size and (keys[0] < 0 or (count - keys.size) * table.dim * 4 > _MAX_UNUSED_BYTES))
    if is_orderless:
        if function_name not in _ORDERLESS:
            raise Unsupported(
                f"the keys of the table {table.name!r} are too far apart for its rows to be read as a weight; use "
                "its export() or pull()"
            )
    elif count > keys.size:
        rows = table.pull(np.arange(count), training=False)
    weight = tensor_of(rows)
    if function_name != "clone":  # Writes to a clone are not meant for the table.
        _watch.watch(link, weight)
    weight = weight.to(link.token.device, link.token.dtype)
    if is_orderless:
        setattr(weight, _IS_ORDERLESS, True)
    return weight


# ---- Loading ----


def array_of(entries: Mapping[str, Any], name: str) -> Any:
    tensor = entries[name]
    is_float = name in ("rows", "state", "weight")
    if not isinstance(tensor, torch.Tensor) or tensor.is_floating_point() != is_float:
        raise InvalidArgument(f"{name!r} must be a tensor of {'floats' if is_float else 'integers'}")
    return (tensor.float() if is_float else tensor).numpy(force=True)


def _contents_of(table: EmbeddingTable, entries: Mapping[str, Any]) -> Contents:
    try:
        described = json.loads(array_of(entries, "settings").tobytes())
        if described["version"] != VERSION:
            raise Unsupported(f"it has version {described['version']} of the format, and this paramd reads {VERSION}")
        kind, seed = described["optimizer"], described["seed"]
        initializer = _INITIALIZERS[described["initializer"]](**described["initializer_options"])
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidArgument(f"its 'settings' are damaged: {error!r}") from error
    if kind != table.settings.optimizer.kind:
        raise InvalidArgument(
            f"its optimizer state is from {kind}, but the table {table.name!r} has {table.settings.optimizer.kind}; "
            "to start the optimizer afresh, pass only its 'keys' and 'rows' to the table's assign()"
        )
    arrays = {field: array_of(entries, name) for name, field in _ARRAYS.items()}
    settings = dataclasses.replace(table.settings, initializer=initializer, seed=seed)
    return Contents(**arrays, step=int(array_of(entries, "step")), settings=settings)


def load(link: Link, entries: Mapping[str, Any], load_call: object) -> None:
    """`load_call` is the same object for all modules of one load_state_dict(), which loads a shared table once."""
    rows = entries["rows"]
    source = (rows.data_ptr(), rows.shape) if isinstance(rows, torch.Tensor) else None
    if link.use.last_loaded[0] is not load_call or link.use.last_loaded[1] != source:
        link.table.replace(_contents_of(link.table, entries))
        link.use.last_loaded = load_call, source
    link.local_state = None
    note_load(link)
    link.has_loaded_state = bool(entries["step"] > 0)


def load_weight(link: Link, weight: torch.Tensor) -> None:
    """The table gets just these rows, under the keys from 0, and its optimizer starts afresh."""
    table, rows = link.table, array_of({"weight": weight}, "weight")
    if rows.ndim != 2 or rows.shape[1] != table.dim:
        raise InvalidArgument(f"the weight has shape {rows.shape}, but the table {table.name!r} has dim {table.dim}")
    if getattr(weight, _IS_ORDERLESS, False):
        raise InvalidArgument("the weight is a copy of a table's rows without their keys; save state_dict() instead")
    keys, none = np.arange(len(rows)), np.empty(0, np.int64)
    table.replace(Contents(keys, rows, None, np.zeros_like(keys), none, none, none, 0, None))
    note_load(link)


def load_other_table(link: Link, other: EmbeddingTable) -> None:
    if other.id != link.table.id:
        link.table.replace(other.content_pages())
        note_load(link)


def note_load(link: Link) -> None:
    link.use.loads += 1
    link.watches, link.has_loaded_state = [], False
