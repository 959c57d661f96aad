"""paramd's embedding tables and subgraphs for stock TensorFlow, from 2.15 on. Importing this loads the op library.

_ops, _star, _descriptions   the ops of client/tensorflow, and the attrs that say where their daemons are
"""

from paramd.tensorflow._ops import library_path, lookup, push, string_keys
from paramd.tensorflow._star import star_run_graph

__all__ = [
    "library_path",
    "lookup",
    "push",
    "star_run_graph",
    "string_keys",
]
