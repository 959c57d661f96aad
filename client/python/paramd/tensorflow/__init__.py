"""paramd's embedding tables and subgraphs for stock TensorFlow, from 2.15 on. Importing this loads the op library.

The modules:

    _ops, _star, _descriptions           the ops of client/tensorflow, and the attrs that say where their daemons are
    _state, _stored_rows, _workers       tables in checkpoints, and restoring them once for all workers
    _export, _plain_table, _plain_hash   SavedModels for serving, and lookups with stock ops alone
    _keras                               the layers, and their hooks on optimizers
"""

from paramd.tensorflow._export import export
from paramd.tensorflow._keras.errors import Unsupported
from paramd.tensorflow._keras.layers import Embedding, EmbeddingCollection, hook_keras
from paramd.tensorflow._keras.rules import rule_like
from paramd.tensorflow._keras.update import add_gradients
from paramd.tensorflow._ops import library_path, lookup, push, string_keys
from paramd.tensorflow._star import star_run_graph
from paramd.tensorflow._state import TableState, saved_by_daemons

__all__ = [
    "Embedding",
    "EmbeddingCollection",
    "TableState",
    "Unsupported",
    "add_gradients",
    "export",
    "library_path",
    "lookup",
    "push",
    "rule_like",
    "saved_by_daemons",
    "star_run_graph",
    "string_keys",
]

hook_keras()
