"""paramd.h for ctypes, which releases the GIL during every call, and the C extension for the calls that must be quick.

Each is loaded on first use.
"""

import ctypes
import functools
import importlib.machinery
import importlib.util
import os
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from paramd import _errors

DONE = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Value(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        *_fields(c_int, "dtype rank"),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
        ("size", c_size_t),
        ("dead", c_bool),
    ]


class TlsOptions(ctypes.Structure):
    _fields_ = [*_fields(c_char_p, "ca_file cert_file key_file server_name"), ("reserved", c_void_p * 4)]


class ClientOptions(ctypes.Structure):
    _fields_ = [
        ("path", c_int),
        ("connect_timeout_ms", c_int64),
        ("lazy", c_bool),
        ("tls", POINTER(TlsOptions)),
        ("reserved", c_void_p * 7),
    ]


class SubgraphSpec(ctypes.Structure):
    _fields_ = [
        ("builder", c_void_p),
        ("graph_def", c_char_p),
        ("graph_def_size", c_size_t),
        *_fields(POINTER(c_char_p), "feeds fetches targets"),
        ("clear_devices", c_bool),
        *_fields(c_int64, "collective_key timeout_ms"),
        ("reserved", c_void_p * 2),
    ]


class FetchBuffer(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("data", c_void_p), ("capacity", c_size_t)]


class RunSpec(ctypes.Structure):
    _fields_ = [
        ("feeds", POINTER(Value)),
        ("feed_count", c_size_t),
        ("buffers", POINTER(FetchBuffer)),
        ("buffer_count", c_size_t),
        *_fields(c_int64, "timeout_ms step_id"),
        ("graph_count", c_int32),
        *_fields(c_void_p, "on_fetch context"),
        ("reserved", c_void_p * 4),
    ]


class TableSpec(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("dim", c_int64),
        ("initializer", c_char_p),
        ("seed", c_int64),
        *_fields(c_float, "init_mean init_scale"),
        ("optimizer", c_char_p),
        *_fields(c_float, "initial_accumulator epsilon beta1 beta2 l1 l2"),
        *_fields(c_int64, "admit_after max_age max_bytes timeout_ms"),
        ("weight_decay", c_float),
        ("dtype", c_char_p),
        ("on_disk", c_int64),
        ("reserved", c_void_p * 5),
    ]


class AttachOptions(ctypes.Structure):
    _fields_ = [
        ("id", c_uint64),
        ("timeout_ms", c_int64),
        *_fields(c_bool, "read_only accept_loss"),
        ("cluster_id", c_uint64),
        ("reserved", c_void_p * 3),
    ]


class VariableRequest(ctypes.Structure):
    _fields_ = [
        ("method", c_int),
        *_fields(POINTER(Value), "value indices"),
        ("buffer", c_void_p),
        ("capacity", c_size_t),
        ("timeout_ms", c_int64),
        ("reserved", c_void_p * 4),
    ]


class TableRows(ctypes.Structure):
    _fields_ = [("count", c_size_t), *_fields(c_void_p, "keys values state")]


class TableStats(ctypes.Structure):
    _fields_ = [*_fields(c_int64, "rows candidates bytes step evictions"), ("reserved", c_int64 * 8)]


class TableInfo(ctypes.Structure):
    _fields_ = [
        ("spec", TableSpec),
        ("id", c_uint64),
        ("stats", TableStats),
        *_fields(c_size_t, "shard_count shards_found"),
        ("is_temporary", c_bool),
        ("reserved", c_void_p * 4),
    ]


class TablePage(ctypes.Structure):
    _fields_ = [
        ("rows", TableRows),
        ("ages", c_void_p),
        ("candidate_count", c_size_t),
        *_fields(c_void_p, "candidate_keys candidate_ages sightings"),
        ("reserved", c_void_p * 2),
    ]


class SaveInfo(ctypes.Structure):
    _fields_ = [
        ("next", c_void_p),
        *_fields(c_char_p, "location problem"),
        ("id", c_uint64),
        *_fields(c_int64, "unix_ms bytes"),
        ("bases", c_void_p),
        *_fields(c_size_t, "daemon_count table_count variable_count"),
        *_fields(c_void_p, "tables variables manifest"),
        ("manifest_size", c_size_t),
    ]


class SaveOptions(ctypes.Structure):
    _fields_ = [
        *_fields(POINTER(c_char_p), "tables variables"),
        ("base", c_char_p),
        ("max_hold_ms", c_int64),
        ("reserved", c_void_p * 4),
    ]


class RestoreOptions(ctypes.Structure):
    _fields_ = [*_fields(POINTER(c_char_p), "tables variables into"), ("id", c_uint64), ("reserved", c_void_p * 4)]


_P = _STATUS = c_void_p

# The result, and then the arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "pd_status_code": (c_int, _P),
    "pd_status_message": (c_char_p, _P),
    "pd_status_release": (None, _P),
    "pd_scope_new": (_STATUS, c_int64, _P),
    "pd_scope_enter": (_P, _P),
    "pd_scope_cancel": (None, _P),
    "pd_scope_free": (None, _P),
    "pd_connect": (_STATUS, c_char_p, _P, _P),
    "pd_client_path": (c_int, _P),
    "pd_client_shut_down": (None, _P),
    "pd_client_close": (None, _P),
    "pd_builder_new": (_P,),
    "pd_builder_free": (None, _P),
    "pd_builder_add_graph_def": (None, _P, c_char_p, c_size_t),
    "pd_builder_node": (c_char_p, _P, c_char_p, c_char_p, _P),
    "pd_builder_device": (None, _P, c_char_p),
    "pd_builder_attr_type": (None, _P, c_char_p, c_int),
    "pd_builder_attr_int": (None, _P, c_char_p, c_int64),
    "pd_builder_attr_float": (None, _P, c_char_p, c_float),
    "pd_builder_attr_bool": (None, _P, c_char_p, c_bool),
    "pd_builder_attr_string": (None, _P, c_char_p, c_char_p),
    "pd_builder_attr_shape": (None, _P, c_char_p, c_int, _P),
    "pd_builder_attr_tensor": (None, _P, c_char_p, _P),
    "pd_builder_attr_types": (None, _P, c_char_p, _P, c_size_t),
    "pd_builder_attr_ints": (None, _P, c_char_p, _P, c_size_t),
    "pd_builder_attr_strings": (None, _P, c_char_p, _P),
    "pd_builder_graph_def": (_STATUS, _P, _P, _P),
    "pd_register": (_STATUS, _P, _P, _P),
    "pd_subgraph_open": (_STATUS, _P, c_char_p, _P),
    "pd_subgraph_handle": (c_char_p, _P),
    "pd_request_new_sequence": (None, _P),
    "pd_deregister": (_STATUS, _P),
    "pd_subgraph_free": (None, _P),
    "pd_result_count": (c_size_t, _P),
    "pd_result_at": (POINTER(Value), _P, c_size_t),
    "pd_result_find": (POINTER(Value), _P, c_char_p),
    "pd_result_free": (None, _P),
    "pd_run_async": (_STATUS, _P, _P, DONE, _P),
    "pd_call_cancel": (None, _P),
    "pd_call_release": (None, _P),
    "pd_table_spec_init": (None, _P, c_char_p, c_int64),
    "pd_sharded_table_open": (_STATUS, _P, c_size_t, _P, _P),
    "pd_sharded_table_close": (None, _P),
    "pd_sharded_table_destroy": (_STATUS, _P),
    "pd_sharded_table_attach": (_STATUS, _P, c_size_t, c_char_p, _P, _P),
    "pd_sharded_table_id": (c_uint64, _P),
    "pd_sharded_table_cluster_id": (c_uint64, _P),
    "pd_sharded_table_members": (c_size_t, _P, _P, c_size_t),
    "pd_sharded_table_spec": (None, _P, _P),
    "pd_sharded_table_accept_loss": (_STATUS, _P),
    "pd_sharded_table_remove": (_STATUS, _P, _P, c_size_t),
    "pd_sharded_table_sweep": (_STATUS, _P, _P),
    "pd_sharded_table_set_wire_dtype": (_STATUS, _P, c_char_p),
    "pd_sharded_table_state_size": (c_size_t, _P),
    "pd_sharded_table_import": (_STATUS, _P, _P, c_int64),
    "pd_sharded_table_export": (_STATUS, _P, _P, c_size_t, _P),
    "pd_sharded_table_stats": (_STATUS, _P, _P),
    "pd_sharded_table_configure": (_STATUS, _P, c_int64, c_int64, c_int64),
    "pd_sharded_table_clone": (_STATUS, _P, c_char_p, _P),
    "pd_sharded_table_export_page": (_STATUS, _P, _P, c_size_t, _P),
    "pd_sharded_table_draft": (_STATUS, _P, _P, _P),
    "pd_sharded_table_import_page": (_STATUS, _P, _P),
    "pd_sharded_table_replace": (_STATUS, _P, _P, c_int64),
    "pd_delete_table": (_STATUS, _P, c_size_t, c_char_p, _P),
    "pd_list_tables": (_STATUS, _P, c_size_t, _P, _P),
    "pd_table_list_free": (None, _P),
    "pd_tables_pull_async": (_STATUS, _P, c_size_t, c_bool, DONE, _P),
    "pd_tables_push_async": (_STATUS, _P, c_size_t, DONE, _P),
    "pd_team_new": (_STATUS, c_char_p, c_int, c_int, c_int64, _P),
    "pd_team_free": (None, _P),
    "pd_staged_step_free": (None, _P),
    "pd_save_create": (_STATUS, _P, c_size_t, c_char_p, _P, _P),
    "pd_save_restore": (_STATUS, _P, c_size_t, c_char_p, _P, _P),
    "pd_save_inspect": (_STATUS, _P, c_size_t, c_char_p, _P),
    "pd_save_list": (_STATUS, _P, c_size_t, c_char_p, _P),
    "pd_save_info_free": (None, _P),
    "pd_replicated_variable_open": (_STATUS, _P, c_size_t, c_char_p, c_int, c_uint64, _P),
    "pd_replicated_variable_close": (None, _P),
    "pd_replicated_variable_cluster_id": (c_uint64, _P),
    "pd_replicated_variable_members": (c_size_t, _P, _P, c_size_t),
    "pd_replicated_variable_call": (_STATUS, _P, _P, _P),
}


def native_file(name: str) -> Path:
    """A file of the package's own or, when it is imported from a checkout, of the build folder."""
    package = Path(__file__).resolve().parent
    if (package / "_native").is_dir():
        return package / "_native" / name
    path = package.parents[2] / os.environ.get("PARAMD_BUILD", "build") / name
    if not path.exists():
        raise ImportError(f"{path} is missing: run make, or install paramd with pip")
    return path


@functools.cache
def lib() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(native_file("lib/libparamd.so.0")))
    except OSError as error:
        raise ImportError(
            f"cannot load libparamd: {error}. A wheel from `make portable` needs no other library."
        ) from None
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def extension() -> Any:
    """The module that client/python/extension/module.c defines."""
    lib()  # The extension then binds to this copy of libparamd, whatever the loader's search path has.
    loader = importlib.machinery.ExtensionFileLoader("paramd._extension", str(native_file("python/extension.so")))
    spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    return importlib.util.module_from_spec(spec)


def take_error(status: int) -> _errors.Error:
    """Releases the status."""
    kind = _errors.BY_CODE.get(lib().pd_status_code(status), _errors.Error)
    error = kind(lib().pd_status_message(status).decode(errors="replace"))
    lib().pd_status_release(status)
    return error


def check(status: int | None) -> None:
    if status:
        raise take_error(status)


def text(value: str | bytes) -> bytes:
    if not isinstance(value, str | bytes):
        raise TypeError(f"expected a string, not {value!r}")
    encoded = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    if b"\0" in encoded:
        raise ValueError(f"{value!r} has a NUL character")
    return encoded


def texts(values: list[str]) -> "ctypes.Array[c_char_p]":
    """A list that ends with NULL."""
    return (c_char_p * (len(values) + 1))(*map(text, values))


def int64(value: int, name: str) -> int:
    """ctypes would silently drop the high bits."""
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} does not fit in 64 bits: {value}")
    return value


def milliseconds(seconds: float | None) -> int:
    """A time-out, for which the library's 0 means none."""
    if seconds is None or seconds == float("inf"):
        return 0
    if not seconds > 0:
        raise ValueError(f"a time-out must be more than 0 seconds, or None, not {seconds}")
    return min(max(round(seconds * 1000), 1), 2**31 - 1)
