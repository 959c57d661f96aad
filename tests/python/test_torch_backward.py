"""Layouts of gradients, activation checkpointing and failed backward passes, alone and in random scripts."""

import copy
import io
import math
import random

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import paramd
import paramd.torch
from torch_sides import RATE, RULES, batches, compare, loss_of, weights

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks", "ignore:.*lr_scheduler.step")


LAYOUTS = {
    "contiguous": lambda wide: wide.flatten()[:120].view(40, 3),
    "columns": lambda wide: wide[:40, 2:5],
    "last columns of every other row": lambda wide: wide[1::2, -3:],
    "every other column": lambda wide: wide[:40, :6:2],
    "transposed": lambda wide: wide[:3, :40].T,
    "one row for all": lambda wide: wide[0, :3].expand(40, 3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gradient_counts_as_it_was_during_the_backward_pass(new_table, layout):
    table = new_table(3, optimizer=paramd.SGD(1), initializer=paramd.Normal(0, 0))
    embedding, wide = paramd.torch.Embedding(table), torch.arange(80.0 * 50).view(80, 50)
    optimizer, expected = torch.optim.SGD(embedding.parameters(), 1), -LAYOUTS[layout](wide)
    embedding(torch.arange(40)).backward(LAYOUTS[layout](wide))
    wide.fill_(math.nan)
    optimizer.step()
    assert torch.equal(embedding(torch.arange(40)), expected)


def checkpointed(function, kinds):
    for is_reentrant in kinds:

        def function(x, inner=function, is_reentrant=is_reentrant):
            return checkpoint(inner, x, use_reentrant=is_reentrant).sin()

    return function


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "kinds", [[True], [False], [True, False], [False, True], [True, True], [False, False]], ids=str
)
def test_a_recomputation_sees_the_same_rows_and_is_no_sighting(new_table, kinds):
    table = new_table(1, optimizer=paramd.SGD(1), initializer=paramd.Normal(2, 0), admit_after=3)
    table.assign([1], [[0.5]])
    embedding, ids = paramd.torch.Embedding(table), torch.tensor([1, 9])
    optimizer, x = torch.optim.SGD(embedding.parameters(), 1), torch.ones(2, 1, requires_grad=True)
    model = checkpointed(lambda x: (x * embedding(ids).mul_(2)).sin(), kinds)
    with torch.no_grad():
        model(x)
    loss = model(x).sum()
    table.assign([1], [[30.0]])  # as another worker would
    loss.backward()
    optimizer.step()

    rows, local_x = torch.tensor([[0.5], [0]], requires_grad=True), torch.ones(2, 1, requires_grad=True)
    checkpointed(lambda x: (x * rows * 2).sin(), kinds)(local_x).sum().backward()
    assert_close(x.grad, local_x.grad)
    contents = table.contents()
    assert_close(contents.values[0, 0].item(), 30 - rows.grad[0, 0].item(), rtol=1e-6, atol=0)
    assert (contents.candidate_keys.tolist(), contents.sightings.tolist()) == ([9], [1])


def fail(_):
    raise MemoryError


def failing_backward(model, batch, is_late):
    """It fails after the gradients have been accumulated, or before."""
    earlier = torch.ones(1, requires_grad=True) * 2  # It is made first, so its backward step runs last.
    loss = loss_of(model, *batch)
    (earlier if is_late else loss).register_hook(fail)
    with pytest.raises(MemoryError):
        (loss + earlier.sum()).backward()


def random_script(side, seed):
    choose = random.Random(seed)
    rule = choose.choice(["sgd", "adagrad"])
    model = side.model(rule)
    model.words = side.sharing(model.bag)
    groups = [[*model.bag.parameters(), *([] if side.is_local else model.words.parameters())], model.head.parameters()]
    optimizers = [RULES[rule][0](group, RATE) for group in groups]
    schedule, data = lr_scheduler.ExponentialLR(optimizers[0], 0.8), iter(batches(200, seed=seed))
    saved, copies, seen = None, [], []

    def loss():
        (ids, labels), x = next(data), torch.ones(1, requires_grad=True)
        look_up = choose.choice([model.bag, lambda ids: model.words(ids).sum(1), lambda ids: model.bag(ids).square()])
        if not side.is_local and seed % 2:
            model.bag.prefetch(ids)
        region = checkpointed(lambda x: x * look_up(ids), choose.choice([[], [], [True], [False]]))
        return (model.head(region(x).tanh()) - labels).square().mean()

    def save():
        nonlocal saved
        torch.save([part.state_dict() for part in (model, *optimizers)], file := io.BytesIO())
        saved = file.getvalue()

    def load():
        for part, state in zip((model, *optimizers), torch.load(io.BytesIO(saved)) if saved else []):
            part.load_state_dict(state)

    def scaled_step():
        scaler, is_overflow = torch.amp.GradScaler("cpu", 256.0), choose.random() < 0.3
        model.zero_grad()
        scaler.scale(loss() * (math.inf if is_overflow else 1)).backward()
        for optimizer in optimizers:
            if any(p.grad is not None for p in optimizer.param_groups[0]["params"]):
                scaler.step(optimizer)
        model.zero_grad()

    def set_learning():
        is_learning = choose.random() < 0.7
        for module in (model.bag, model.words):
            module.requires_grad_(is_learning)

    actions = [
        *[lambda: loss().backward()] * 5,
        *[lambda: [optimizer.step() for optimizer in optimizers]] * 3,
        lambda: choose.choice(optimizers).step(),
        lambda: optimizers[0].step(lambda: loss().backward()),
        lambda: choose.choice([model, *optimizers]).zero_grad(),
        lambda: choose.choice([model, *optimizers]).zero_grad(set_to_none=False),
        lambda: seen.append(clip_grad_norm_(model.parameters(), 0.3, choose.choice([2, 2, 1, math.inf]))),
        lambda: loss_of(model, *next(data)).backward(inputs=[model.head.weight]),
        lambda: failing_backward(model, next(data), choose.random() < 0.5),
        lambda: model.train(choose.random() < 0.7),
        lambda: copies.append(copy.deepcopy(model)),
        lambda: seen.append(loss().detach()),
        *(schedule.step, save, load, scaled_step, set_learning),
    ]
    for _ in range(60):
        choose.choice(actions)()
    return [weights(each) for each in (model, *copies)], seen


@pytest.mark.parametrize("seed", range(20))
def test_random_sequences(daemons, seed):
    compare(random_script, daemons, seed, tolerance=2e-4)
