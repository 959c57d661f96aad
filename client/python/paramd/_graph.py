"""Building a TensorFlow GraphDef without TensorFlow."""

import ctypes
import dataclasses
import os
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from paramd._library import check, int64, lib, text, texts
from paramd._values import as_array, to_value, type_code

_Setter = tuple[str, *tuple[Any, ...]]  # the end of a pd_builder_attr_ function's name, and its arguments


@dataclasses.dataclass(frozen=True)
class Shape:
    """A shape as an attr. None stands for an unknown size, or instead of the sizes for an unknown rank."""

    sizes: Sequence[int | None] | None = None


def _is_type(value: object) -> bool:
    return isinstance(value, np.dtype | type)


def _ints(values: Sequence[Any], name: str) -> "ctypes.Array[c_int64]":
    return (c_int64 * len(values))(*(int64(value, name) for value in values))


def _list_setter(name: str, values: Sequence[Any]) -> _Setter:
    if all(isinstance(value, int | np.integer) for value in values):
        return "ints", _ints(values, name), len(values)
    if all(isinstance(value, str | bytes) for value in values):
        return "strings", texts(list(values))
    if all(map(_is_type, values)):
        return "types", (c_int * len(values))(*map(type_code, values)), len(values)
    raise TypeError(f"the attr {name} must be a list of ints, of strings or of types, not {values!r}")


def _setter(name: str, value: Any) -> _Setter:
    if isinstance(value, bool | np.bool_):
        return "bool", bool(value)
    if isinstance(value, int | np.integer):
        return "int", int64(int(value), name)
    if isinstance(value, float | np.floating):
        return "float", float(value)
    if isinstance(value, str | bytes):
        return "string", text(value)
    if _is_type(value):
        return "type", type_code(value)
    if isinstance(value, Shape):
        if value.sizes is None:
            return "shape", -1, None
        return "shape", len(value.sizes), _ints([-1 if size is None else size for size in value.sizes], name)
    if isinstance(value, np.ndarray):
        tensor, content = to_value(name, as_array(value, None, name))
        tensor.content = content
        return "tensor", byref(tensor)
    if isinstance(value, list | tuple):
        return _list_setter(name, value)
    raise TypeError(f"the attr {name} cannot be {value!r}")


class Graph:
    """A graph of TensorFlow's ops and paramd's own, for one thread at a time.

    A node is known by its name, which each method returns. "name" or "name:0" is its first output, "name:1" its
    second, and "^name" an input that only waits for it. The daemon checks the graph when it is registered.
    """

    def __init__(self, graph_def: bytes = b"") -> None:
        """Starts empty, or with the nodes of a binary GraphDef."""
        self._builder = lib().pd_builder_new()
        weakref.finalize(self, lib().pd_builder_free, self._builder)
        self._feed_types: dict[str, np.dtype[Any]] = {}
        if graph_def:
            lib().pd_builder_add_graph_def(self._builder, graph_def, len(graph_def))
            self.graph_def()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls(Path(path).read_bytes())

    def op(self, op: str, /, *inputs: str, name: str | None = None, device: str | None = None, **attrs: object) -> str:
        """Adds a node: `graph.op("AddV2", x, y, T=np.float32)`.

        An attr is a bool, int, float, string, NumPy type, Shape or array, or a list of ints, strings or types.
        """
        setters = {attr: _setter(attr, value) for attr, value in attrs.items()}
        placement = text(device) if device else None
        made = lib().pd_builder_node(self._builder, None if name is None else text(name), text(op), texts(list(inputs)))
        if placement:
            lib().pd_builder_device(self._builder, placement)
        for attr, (kind, *arguments) in setters.items():
            getattr(lib(), f"pd_builder_attr_{kind}")(self._builder, text(attr), *arguments)
        return str(made.decode())

    def placeholder(self, name: str, dtype: DTypeLike, shape: Sequence[int | None] | None = None) -> str:
        """A value that each run feeds. Lists, and arrays of a like type, are converted to `dtype`."""
        self._feed_types[name] = np.dtype(dtype)
        return self.op("Placeholder", name=name, dtype=np.dtype(dtype), shape=Shape(shape))

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None, *, name: str | None = None) -> str:
        array = as_array(value, dtype, "the constant")
        return self.op("Const", name=name, dtype=array.dtype, value=array)

    def variable(self, name: str, dtype: DTypeLike, shape: Sequence[int | None] | None = None) -> str:
        """The handle of the daemon's resource variable with this name."""
        return self.op("VarHandleOp", shared_name=name, dtype=np.dtype(dtype), shape=Shape(shape))

    def graph_def(self) -> bytes:
        data, size = ctypes.c_void_p(), ctypes.c_size_t()
        check(lib().pd_builder_graph_def(self._builder, byref(data), byref(size)))
        return ctypes.string_at(data, size.value) if size.value else b""
