"""paramd.torch.to_plain, and narrow tables under PyTorch."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import paramd
import paramd.torch
from counting import assert_same_bits
from paramd.torch import to_plain
from saving import train
from test_docs import run_examples
from test_torch_collections import LENGTHS, NAMES, KeyedJagged

EXTREMES = torch.tensor([-(2**63), 2**63 - 1, 0, -1])


def some_ids(*shape, seed=0):
    """About half of them have rows."""
    return torch.randint(-60, 60, shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def trained(new_table):
    def make(dim=5, **options):
        table = new_table(dim, **{"initializer": paramd.Normal(0.5, 1), **options})
        train([table], 0, keys=60, of=30)
        return table

    return make


def assert_same_results(model, plain, *inputs, **tolerances):
    with torch.no_grad():
        expected, got = model.eval()(*inputs), plain(*inputs)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        expected, got = ([rows.unbind() for rows in results.values()] for results in (expected, got))
    assert_close(got, expected, **tolerances)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize(
    "options",
    [{}, {"initializer": paramd.Uniform(-0.3, 0.1), "seed": -7}, {"admit_after": 2}, {"max_age": 1}],
    ids=["normal", "uniform", "admission", "ages"],
)
def test_known_and_unknown_keys_read_as_on_the_daemons(new_table, trained, dtype, options):
    table = new_table(5, dtype=dtype, **options)
    module, ids = paramd.torch.Embedding(table), torch.cat([some_ids(300), EXTREMES])
    assert_same_results(module, to_plain(module), ids)  # while it is empty
    table.replace(trained(**options).contents())
    plain = to_plain(module)
    assert_same_results(module, plain, ids, rtol=0, atol=5e-7)
    assert_same_results(module, plain, ids[:0].view(0, 3).int())
    np.testing.assert_array_equal(plain.table.keys, table.export().keys)
    assert plain.table.rows.dtype == getattr(torch, dtype.replace("int8", "uint8"))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_bags(trained, mode, include_last_offset):
    bag = paramd.torch.EmbeddingBag(trained(), mode=mode, include_last_offset=include_last_offset, padding_idx=3)
    plain, ids, offsets = to_plain(bag), some_ids(40), torch.tensor([0, 0, 2, 11, 11, 35])
    ids[:3] = 3
    weights = torch.rand(40) if mode == "sum" else None
    assert_same_results(bag, plain, ids, offsets, weights)
    assert_same_results(bag, plain, ids.view(8, 5))
    assert_same_results(bag, plain, torch.nested.nested_tensor_from_jagged(ids[:35], offsets))
    for bad in ([0, 9, 2], [0, 41], [1, 2]):
        with pytest.raises(RuntimeError, match="offsets must rise"):
            plain(ids, torch.tensor(bad))


def test_collections_share_their_tables(trained):
    users, items = trained(3), trained(5)
    tables, ids = dict(zip(NAMES, [users, items, items])), some_ids(int(LENGTHS.sum()))
    bags, sequences = paramd.torch.EmbeddingBagCollection(tables, "sum"), paramd.torch.EmbeddingCollection(tables)
    plain_bags, plain_sequences = to_plain(torch.nn.ModuleList([bags, sequences]))
    assert plain_bags[NAMES[1]].table is plain_sequences[NAMES[2]].table
    assert_same_results(bags, plain_bags, KeyedJagged(ids, torch.rand(len(ids))))
    assert_same_results(bags, plain_bags, {NAMES[0]: some_ids(4, 2), NAMES[1]: (ids, torch.tensor([0, 2]))})
    assert_same_results(sequences, plain_sequences, KeyedJagged(ids))


class Ranker(torch.nn.Module):
    def __init__(self, users, items):
        super().__init__()
        self.user = paramd.torch.Embedding(users, padding_idx=0)
        self.bags = paramd.torch.EmbeddingBagCollection({"seen": items, "tags.top": users}, {"seen": "sum"})
        self.history = paramd.torch.EmbeddingCollection({"last": items})
        self.top = torch.nn.Linear(20, 1)

    def forward(self, user, seen, offsets, tags):
        bags = self.bags({"seen": seen, "tags.top": tags}, {"seen": offsets})
        last = self.history({"last": tags})["last"][:, 0]
        return self.top(torch.cat([self.user(user), *bags.values(), last], 1))


def batch(size, seed):
    return some_ids(size, seed=seed), some_ids(3 * size + 1), torch.arange(size) * 3, some_ids(size, 2, seed=seed + 1)


LOAD = """
import sys, torch
sys.modules["paramd"] = None
inputs, expected = torch.load("batch.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(*inputs), expected)
"""


def test_an_exported_model_runs_without_paramd(trained, tmp_path):
    model = Ranker(trained(), trained(dtype="bfloat16", admit_after=2)).eval()
    size, length = torch.export.Dim("size"), torch.export.Dim("length")
    shapes = ({0: size}, {0: length}, {0: size}, {0: size})
    inputs = batch(9, 5)
    expected = model(*inputs).detach()
    for dtype, strict, error in [("int8", True, 0.05), (None, False, 1e-5)]:
        program = torch.export.export(to_plain(model, dtype), batch(4, 0), dynamic_shapes=shapes, strict=strict)
        assert_close(program.module()(*inputs), expected, rtol=0, atol=error)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((inputs, expected), tmp_path / "batch.pt")
    subprocess.run([sys.executable, "-I", "-c", LOAD], cwd=tmp_path, check=True, timeout=300)


def test_the_example_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("serving.md")
    with names["source"], names["followers"][1]:
        assert_close(names["scores"], names["model"](names["ids"]), rtol=0, atol=1e-3)


def test_the_copy_stands_alone(trained, clients):
    model, inputs = Ranker(trained(), trained()).double(), batch(4, 0)
    model.user.register_forward_hook(lambda module, ids, rows: rows * 2)
    names = [table.name for table in paramd.list_tables(clients)]
    plain = to_plain(model)
    assert [table.name for table in paramd.list_tables(clients)] == names
    assert isinstance(model.user, paramd.torch.Embedding) and plain.top.weight is not model.top.weight
    assert_same_results(model, plain, *inputs, rtol=1e-5, atol=1e-5)
    expected = plain(*inputs)
    model.user.table.delete()
    assert_close(plain.float()(*inputs), expected.float())


def test_a_padding_row_that_is_not_zeros(new_table):
    module = paramd.torch.Embedding.from_pretrained(torch.rand(4, 3), new_table(3), padding_idx=2)
    assert_same_results(module, to_plain(module), torch.arange(6))


def test_int8_is_within_half_a_level(trained):
    table = trained(64)
    keys, values, _, _ = table.export()
    plain = to_plain(paramd.torch.Embedding(table), torch.int8)
    errors = np.abs(plain(torch.from_numpy(keys)).numpy() - values).max(1)
    assert (errors <= np.ptp(values, axis=1) / 509).all()


def test_what_cannot_be_made_plain_is_refused(trained):
    class Scaled(paramd.torch.Embedding):
        def forward(self, ids):
            return super().forward(ids) * 2

    table = trained(1)
    with pytest.raises(paramd.torch.Unsupported, match="the module '0' has a forward"):
        to_plain(torch.nn.Sequential(Scaled(table)))
    table.assign([1], [[1e6]])
    with pytest.raises(ValueError, match="values that float16 cannot hold"):
        to_plain(paramd.torch.Embedding(table), "float16")
    with pytest.raises(TypeError, match="keys must be integers"):
        to_plain(paramd.torch.Embedding(table))(torch.zeros(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_table_resumes_exactly_from_a_state_dict(new_table, dtype):
    def step(module, seed):
        optimizer = torch.optim.SGD(module.parameters(), 0.01)
        module(some_ids(50, seed=seed)).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    original, resumed = (paramd.torch.Embedding(new_table(5, shards, dtype=dtype)) for shards in (1, 3))
    step(original, 0)
    saved = io.BytesIO()
    torch.save(original.state_dict(), saved)
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    for module in (original, resumed):
        step(module, 1)
    assert original.table.stats().step == 2
    assert_same_bits(resumed.table.contents(), original.table.contents())
