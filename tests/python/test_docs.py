"""The examples in the manual run as they are printed."""

import re

import pytest

import paramd
from harness.tasks import ROOT


def run_examples(page, up_to=None):
    """Runs a page's Python blocks as one program, or only those before the heading `up_to`."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(r"```python\n(.*?)```", text[: text.index(up_to)] if up_to else text, re.DOTALL)
    names = {}
    exec("".join(blocks), names)
    return names


def test_the_example_of_saves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("saves.md")
    assert names["rows"].keys.tolist() == [7, 8, 9] and names["table"].stats().rows == 2


@pytest.mark.parametrize("page", ["../README.md", "python.md"])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = run_examples(page)["table"]
    assert isinstance(table, paramd.EmbeddingTable)
    assert (table.stats().rows, table.stats().step) == (2, 1)


def test_the_examples_of_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("embedding.md")
    assert (names["table"].stats().rows, names["table"].stats().step, names["bags"].shape) == (2, 1, (2, 16))
    assert names["narrow"].settings.dtype == "bfloat16" and names["large"].settings.on_disk


def test_the_example_of_replication(etcd_on_path):
    names = run_examples("replication.md")
    with names["cluster"] as cluster:
        assert not cluster.members[0].is_running and len(cluster.addresses) == 3
        assert (names["table"].stats().rows, names["table"].stats().step) == (2, 2)


def test_the_example_of_serving():
    names = run_examples("serving.md", up_to="## Exporting")  # The rest needs PyTorch.
    with names["source"], names["followers"][1]:
        assert (names["rows"] == names["trained"].pull([7, 8], training=False)).all()
