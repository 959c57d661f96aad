"""paramd.torch against local PyTorch modules and optimizers, in one process with grpcio."""

import copy
import os
import re
import subprocess
import sys
from concurrent.futures import wait

import grpc
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import paramd
import paramd.torch
from harness.tasks import ROOT
from paramd.torch import _transfer
from test_docs import run_examples
from test_timeouts import frozen, interrupted, open_in_time, outcome_of

VOCABULARY, DIM = 200, 8
OPTIMIZERS = {
    "sgd": (paramd.SGD(0.5), lambda weights: torch.optim.SGD(weights, 0.5)),
    "adagrad": (paramd.Adagrad(0.1), lambda weights: torch.optim.Adagrad(weights, 0.1)),
    "adam": (paramd.Adam(0.05), lambda weights: torch.optim.SparseAdam(weights, 0.05)),
}
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


def all_rows(table):
    return torch.from_numpy(table.pull(np.arange(VOCABULARY), training=False))


def skewed_ids(*shape):
    return (torch.rand(shape) ** 3 * VOCABULARY).long()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_losses_are_those_of_a_local_embedding(new_table, name):
    """One table serves three lookups in each step, which must count as one step of its optimizer."""
    table = new_table(DIM, optimizer=OPTIMIZERS[name][0], initializer=paramd.Normal(0, 0.5))
    local, local_bag = (
        torch.nn.Embedding(VOCABULARY, DIM, sparse=True),
        torch.nn.EmbeddingBag(VOCABULARY, DIM, sparse=True),
    )
    local.weight = local_bag.weight = torch.nn.Parameter(all_rows(table))
    remote, remote_bag = paramd.torch.Embedding(table), paramd.torch.EmbeddingBag(table)
    dense = torch.nn.Sequential(torch.nn.Linear(4 * DIM, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    batches = [(skewed_ids(64), skewed_ids(64, 2), skewed_ids(64, 5)) for _ in range(60)]

    def train(embedding, bag):
        head, losses, rows = copy.deepcopy(dense), [], torch.nn.ModuleList([embedding, bag])
        optimizers = [OPTIMIZERS[name][1](rows.parameters()), torch.optim.SGD(head.parameters(), 0.3)]
        for step, (user, items, history) in enumerate(batches):
            features = torch.cat([embedding(user), embedding(items).flatten(1), bag(history)], 1)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(head(features)[:, 0], (user % 2).float())
            loss.backward()
            if embedding is remote and step + 1 < len(batches):
                remote.prefetch(batches[step + 1][0])
                remote_bag.prefetch(batches[step + 1][2])
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    expected, losses = train(local, local_bag), train(remote, remote_bag)
    assert_close(losses, expected, rtol=1e-5, atol=1e-6)
    assert losses[-1] < 0.9 * losses[0]
    assert_close(all_rows(table), local.weight.data, rtol=1e-3, atol=1e-3)
    assert table.stats().step == len(batches)


def compare_one_step(table, remote, local, *inputs):
    local.weight = torch.nn.Parameter(all_rows(table))
    padding = local.padding_idx
    if padding is not None:
        local.weight.data[padding] = 0
    own_inputs = copy.deepcopy(inputs)
    ours, theirs = remote(*own_inputs), local(*inputs)
    assert_close(ours, theirs)
    optimizer = torch.optim.SGD(remote.parameters(), 1)
    for output in (ours, theirs):
        (output.sin().sum() / 10).backward()
    optimizer.step()
    kept = torch.arange(VOCABULARY) != (-1 if padding is None else padding)
    assert_close(all_rows(table)[kept], (local.weight.data - local.weight.grad)[kept], rtol=1e-4, atol=1e-4)
    assert padding not in table.export().keys
    for own, given in zip(own_inputs, inputs):
        assert_close(getattr(own, "grad", None), getattr(given, "grad", None))


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_options_are_those_of_torch(new_table, padding_idx):
    table = new_table(DIM, optimizer=paramd.SGD(1), initializer=paramd.Normal(0, 1))
    ids, offsets, options = skewed_ids(30), torch.tensor([0, 0, 4, 5, 30]), {"padding_idx": padding_idx}
    for given in (ids.reshape(5, 6).T, ids.int(), ids[0], ids[:0], ids * 0):
        compare_one_step(table, paramd.torch.Embedding(table, **options), torch.nn.Embedding(1, DIM, **options), given)
    for mode, last, inputs in [
        *((mode, last, [ids, offsets]) for mode in ("sum", "mean", "max") for last in (False, True)),
        ("mean", False, [ids.reshape(5, 6)]),
        ("max", True, [ids.reshape(5, 6)]),
        ("sum", False, [ids, offsets, torch.rand(30)]),
        ("sum", False, [ids.reshape(5, 6), None, torch.rand(5, 6, requires_grad=True)]),
        ("sum", False, [ids, offsets, torch.rand(30, requires_grad=True)]),
    ]:
        options |= {"mode": mode, "include_last_offset": last}
        compare_one_step(
            table, paramd.torch.EmbeddingBag(table, **options), torch.nn.EmbeddingBag(1, DIM, **options), *inputs
        )


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_ids_beyond_the_last_offset_are_in_no_bag(new_table, mode):
    table = new_table(DIM)
    bag = paramd.torch.EmbeddingBag(table, mode=mode, include_last_offset=True)
    ids, offsets = torch.tensor([1, 2, 3, 77, 78]), torch.tensor([0, 1, 3])
    assert_close(bag(ids, offsets), bag(ids[:3], offsets))
    assert table.export().keys.tolist() == [1, 2, 3]


def test_pretrained_rows_keep_their_padding_row(new_table):
    table, weight, ids = new_table(DIM), torch.randn(5, DIM), torch.tensor([[4, 0], [2, 4]])
    table.assign([99], torch.ones(1, DIM).numpy())
    ours = paramd.torch.Embedding.from_pretrained(weight, table, padding_idx=-1)
    loaded = paramd.torch.Embedding(new_table(DIM), padding_idx=4)
    loaded.load_state_dict(ours.state_dict())
    assert_close([ours(ids), loaded(ids)], [torch.nn.Embedding.from_pretrained(weight, padding_idx=-1)(ids)] * 2)
    assert (ours.freeze, table.export().keys.tolist()) == (True, [0, 1, 2, 3, 4])


def test_only_training_changes_the_table(new_table):
    table, ids = new_table(DIM), torch.tensor([1, 2**62])
    embedding = paramd.torch.Embedding(table)
    assert not paramd.torch.Embedding(table, freeze=True)(ids).requires_grad
    assert not paramd.torch.Embedding(table.open(table.clients, table.name, read_only=True))(ids).requires_grad
    with torch.no_grad():
        unseen = embedding(ids)
    with torch.inference_mode():
        embedding(ids)
    embedding.eval()(ids)
    assert table.stats().rows == 0
    assert_close(embedding.train()(ids.to(torch.uint64)), unseen)
    assert table.stats().rows == 2


def test_errors_reach_the_caller(new_table):
    table = new_table(DIM)
    bag = paramd.torch.EmbeddingBag(table)
    optimizer = torch.optim.SGD(bag.parameters())
    with pytest.raises(ValueError, match="offsets must rise from 0"):
        bag(torch.tensor([1, 2]), torch.tensor([0, 3]))
    with pytest.raises(TypeError, match="keys must be integers"):
        bag(torch.ones(2, 2))
    bag(torch.tensor([[1, 2]])).sum().backward()
    table.delete()
    with pytest.raises(paramd.NotFound, match=table.name):
        optimizer.step()


def test_one_transfer_carries_tensors_of_any_type_and_shape():
    """This is the path for other devices. On the CPU, only its pinned memory is not used."""
    ids = torch.arange(12).view(3, 4)
    tensors = [ids.T, torch.tensor([1, 2, 3], dtype=torch.int32), ids[:0], ids, torch.ones(1).expand(3), ids[1, 1], ids]
    fetched = _transfer.fetch(tensors)
    assert_close(fetched, tensors)
    assert len({tensor.untyped_storage().data_ptr() for tensor in fetched}) == 1

    rows = [torch.randn(shape) for shape in [(3, 2), (0, 4), (2, 2, 5)]]
    assert_close(_transfer.send([tensor.numpy() for tensor in rows], torch.device("cpu")), rows)


# ---- Prefetching ----


class Counter:
    """A row that counts the updates, so that a lookup shows how stale it is."""

    def __init__(self, new_table):
        self.table = new_table(1, optimizer=paramd.SGD(1), initializer=paramd.Normal(0, 0))
        self.module, self.ids = paramd.torch.Embedding(self.table), torch.tensor([0])
        self.optimizer = torch.optim.SGD(self.module.parameters(), 1)

    def step(self, ids=None, before_step=lambda: None):
        self.optimizer.zero_grad()
        count = self.module(torch.tensor([0, -1]) if ids is None else ids)[0]
        (-count).sum().backward()
        before_step()
        self.optimizer.step()
        return count.item()

    def prefetch(self):
        self.module.prefetch(self.ids)
        self.settle()

    def settle(self):
        wait([prefetch._future for prefetch in self.module.weight.link.prefetches if prefetch._future])


def test_a_prefetch_serves_one_equal_lookup(new_table):
    table, ids = new_table(1, admit_after=2, initializer=paramd.Normal(5, 0)), torch.tensor([3])
    embedding = paramd.torch.Embedding(table)
    embedding.prefetch(ids)
    ids += 1  # the caller's tensor is its own again at once
    assert [embedding(torch.tensor([key])).item() for key in (4, 3, 3)] == [0, 0, 5]


def test_a_prefetch_misses_at_most_one_update(new_table):
    counter = Counter(new_table)
    counter.prefetch()
    assert [counter.step(), counter.step(counter.ids)] == [0, 0]
    counter.prefetch()
    assert [counter.step(), counter.step(), counter.step(counter.ids)] == [2, 3, 4]


def test_a_prefetch_after_backward_misses_nothing(new_table):
    counter = Counter(new_table)
    counter.step(before_step=counter.prefetch)
    counter.settle()
    counter.table.assign([0], [[50.0]])  # Only a lookup that was not prefetched would see this.
    assert counter.step(counter.ids) == 1


def test_a_prefetch_does_not_outlive_a_load_or_many_lookups(new_table):
    counter = Counter(new_table)
    counter.prefetch()
    counter.module.load_state_dict({"weight": torch.tensor([[7.0]])})
    assert counter.module(counter.ids).item() == 7
    counter.prefetch()
    counter.table.assign([0], [[8.0]])
    for key in range(1, 17):
        counter.module(torch.tensor([key]))
    assert counter.module(counter.ids).item() == 8


@pytest.mark.parametrize("allow_stale", [False, True])
def test_the_prefetching_iterator(new_table, allow_stale):
    counter, counts = Counter(new_table), []
    data = [torch.tensor([0, key]) for key in range(1, 6)]
    for ids in paramd.torch.prefetching(data, counter.module.prefetch, allow_stale=allow_stale):
        counter.settle()
        counts.append(counter.step(ids))
    assert counts == ([0, 0, 1, 2, 3] if allow_stale else [0, 1, 2, 3, 4])
    assert not counter.module.weight.link.prefetches


def test_grpcio_works_beside_it(clients):
    with grpc.insecure_channel(clients[2].target, [("grpc.enable_http_proxy", 0)]) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30) == b"\x08\x01"
        assert paramd.Variable(clients[2], "beside_grpcio", torch.ones(2).numpy()).read().tolist() == [1, 1]


def test_independent_workers_learn_in_the_example():
    command = [sys.executable, "-B", ROOT / "examples/pytorch_click_model.py", "--steps", "150"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "client/python")}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, timeout=600, check=True).stdout
    assert float(re.search(r"held-out AUC: (\S+)", output)[1]) > 0.68
    assert "after 300 pushes" in output


def test_the_examples_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = run_examples("start-pytorch.md")
    assert (start["table"].export().keys.tolist(), start["table"].stats().step) == ([3, 42, 10**15], 100)
    assert start["loss"] < 0.05
    assert run_examples("pytorch.md")["ads"].export().keys.tolist() == [7, 8, 9, 11]


@pytest.mark.parametrize("ending", [paramd.DeadlineExceeded, KeyboardInterrupt])
def test_lookups_and_steps_end_on_a_frozen_daemon(start_daemon, ending):
    with start_daemon() as daemon, paramd.Client(daemon.address) as client:
        is_timed, ids = ending is paramd.DeadlineExceeded, torch.tensor([1, 2])
        module = paramd.torch.Embedding(open_in_time(client) if is_timed else paramd.EmbeddingTable(client, "items", 2))
        while (rows := outcome_of(lambda: module(ids))) is paramd.DeadlineExceeded:
            pass
        optimizer = torch.optim.SGD(module.parameters())
        with frozen(daemon):
            module.prefetch(ids)
            rows.sum().backward()
            calls = [lambda: module(ids), lambda: module(ids), optimizer.step]
            assert list(map(outcome_of if is_timed else interrupted, calls)) == [ending] * 3
