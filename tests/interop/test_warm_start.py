"""The ops that load a table into another vocabulary, against stock."""

import numpy as np
import pytest

from harness import checkpoints
from harness.differential import Case, Op, disagreement, outcome

OLD = np.arange(20, dtype=np.float32).reshape(5, 4)


def assert_same(stock, worker, name, case, expected_error=None):
    expected = outcome(stock, Op(name), case)
    assert (expected if isinstance(expected, str) else None) == expected_error
    assert disagreement(expected, outcome(worker, Op(name), case)) is None


@pytest.mark.parametrize(
    ("old", "attrs", "error"),
    [
        ("c\na\nz\n", {}, None),
        ("c\r\na\r\nd", {"new_vocab_offset": 1, "num_new_vocab": 3}, None),
        ("c\na\nz\n", {"old_vocab_size": 1}, None),
        ("c\n", {"num_new_vocab": 0}, None),
        ("c\n", {"old_vocab_size": 2}, "INVALID_ARGUMENT"),
        ("c\n", {"new_vocab_offset": 1}, "INVALID_ARGUMENT"),
        ("c\n\na\n", {}, "INVALID_ARGUMENT"),
        ("c\na\nc\n", {}, "FAILED_PRECONDITION"),
        (None, {}, "NOT_FOUND"),
    ],
)
def test_vocabulary_remapping(stock, worker, tmp_path, old, attrs, error):
    (tmp_path / "new").write_text("a\nb\nc\nd\n")
    if old:
        (tmp_path / "old").write_text(old)
    case = Case(str(tmp_path / "new"), str(tmp_path / "old"), **{"new_vocab_offset": 0, "num_new_vocab": 4} | attrs)
    assert_same(stock, worker, "GenerateVocabRemapping", case, error)


@pytest.fixture(scope="module")
def prefix(worker, tmp_path_factory):
    """The table is saved in two partitions."""
    path = tmp_path_factory.mktemp("old") / "model"
    names, values = ["table", "table", "vector", "ints"], [OLD[:2], OLD[2:], OLD[0], OLD.astype(np.int32)]
    checkpoints.save(worker, path, names, values, ["5 4 0,2:-", "5 4 2,3:-", "", ""])
    return str(path)


def loading(prefix, name="table", rows=(4, -1, 1), columns=(), new_cells=4, **attrs):
    sizes = {"num_rows": len(rows), "num_cols": len(columns) or 4}
    return Case(prefix, name, np.int64(rows), np.int64(columns), -np.arange(new_cells, dtype="f"), **sizes | attrs)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({}, None),
        ({"max_rows_in_memory": 3}, None),
        ({"columns": [3, -1, 0], "new_cells": 5}, None),
        ({"rows": [-1], "max_rows_in_memory": 1}, None),
        ({"rows": [], "new_cells": 0}, None),
        ({"new_cells": 3}, "INVALID_ARGUMENT"),
        ({"new_cells": 5}, "INVALID_ARGUMENT"),
        ({"num_rows": 2}, "INVALID_ARGUMENT"),
        ({"num_cols": 2, "new_cells": 2}, "INVALID_ARGUMENT"),
        ({"name": "vector"}, "INVALID_ARGUMENT"),
        ({"name": "ints"}, "INVALID_ARGUMENT"),
        ({"name": "absent"}, "NOT_FOUND"),
    ],
)
def test_matrix_remapping(stock, worker, prefix, changes, error):
    assert_same(stock, worker, "LoadAndRemapMatrix", loading(prefix, **changes), error)


def test_an_old_row_may_be_used_twice_but_rows_and_columns_must_exist(worker, prefix):
    op = Op("LoadAndRemapMatrix")
    np.testing.assert_array_equal(
        outcome(worker, op, loading(prefix, rows=[3, 3], new_cells=0))["output0"], OLD[[3, 3]]
    )
    assert outcome(worker, op, loading(prefix, columns=[4], new_cells=1)) == "INVALID_ARGUMENT"
    assert outcome(worker, op, loading(prefix, rows=[5, -1])) == "INVALID_ARGUMENT"
