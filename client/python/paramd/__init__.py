"""The Python client of paramd: graphs, dense variables, embedding tables and collectives, on NumPy arrays.

    client = paramd.start().connect()
    table = paramd.EmbeddingTable(client, "items", 16, optimizer=paramd.Adagrad(0.1))
    rows = table.pull([7, 10**18])

Calls release the GIL. `paramd.torch` and `paramd.tensorflow` are for those frameworks, and are not imported here.
"""

from paramd._catalog import TableInfo, delete_table, list_tables
from paramd._client import TLS, Client, Subgraph
from paramd._contents import Contents, Rows
from paramd._daemon import Daemon
from paramd._embedding import EmbeddingTable
from paramd._errors import (
    Aborted,
    AlreadyExists,
    Cancelled,
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    ForkError,
    Internal,
    InvalidArgument,
    NotFound,
    OutOfRange,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    Unimplemented,
)
from paramd._graph import Graph, Shape
from paramd._group import Group
from paramd._keys import string_keys
from paramd._local_cluster import LocalCluster
from paramd._rules import FTRL, SGD, Adagrad, Adam, Normal, RowwiseAdagrad, Uniform
from paramd._save_files import SaveReader, read_save
from paramd._save_info import SavedTable, SavedVariable, SaveInfo
from paramd._saves import inspect_save, list_saves, restore, save
from paramd._settings import TableSettings, TableStats
from paramd._start import start
from paramd._steps import StagedStep, Team
from paramd._table_group import TableGroup
from paramd._variable import Variable

__all__ = [
    "FTRL",
    "SGD",
    "TLS",
    "Aborted",
    "Adagrad",
    "Adam",
    "AlreadyExists",
    "Cancelled",
    "Client",
    "Contents",
    "Daemon",
    "DataLoss",
    "DeadlineExceeded",
    "EmbeddingTable",
    "Error",
    "FailedPrecondition",
    "ForkError",
    "Graph",
    "Group",
    "Internal",
    "InvalidArgument",
    "LocalCluster",
    "Normal",
    "NotFound",
    "OutOfRange",
    "PermissionDenied",
    "ResourceExhausted",
    "Rows",
    "RowwiseAdagrad",
    "SaveInfo",
    "SaveReader",
    "SavedTable",
    "SavedVariable",
    "Shape",
    "StagedStep",
    "Subgraph",
    "TableGroup",
    "TableInfo",
    "TableSettings",
    "TableStats",
    "Team",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
    "Uniform",
    "Variable",
    "delete_table",
    "inspect_save",
    "list_saves",
    "list_tables",
    "read_save",
    "restore",
    "save",
    "start",
    "string_keys",
]
