"""A table follows the script's optimizer: its loss scaling, clipping, schedules, options and saved state."""

import contextlib
import io
import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler

import paramd
import paramd.torch
from paramd.torch import Unsupported
from torch_sides import RATE, Local, batches, compare, loss_of, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks", "ignore:.*lr_scheduler.step")


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("clips", [False, True])
def test_loss_scaling(daemons, options, clips):
    def recipe(side):
        (model, optimizer), scaler = side.make(**options), torch.amp.GradScaler("cpu", 2.0**18, growth_interval=3)
        for batch in batches(12):
            optimizer.zero_grad(set_to_none=clips)
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, *batch)
            scaler.scale(loss).backward()
            if clips:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2**18
        return weights(model), scaler.get_scale()

    compare(recipe, daemons, tolerance=3e-4)


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("order", [2, 1, math.inf, "by value"])
def test_clipping(daemons, order, foreach):
    def recipe(side):
        (model, optimizer), norms = side.make(), []

        def clip():
            if order == "by value":
                clip_grad_value_(model.parameters(), 0.05, foreach)
            else:
                norms.append(clip_grad_norm_(model.parameters(), 0.2, order, foreach=foreach))

        train(model, optimizer, batches(4), clip)
        return weights(model), norms

    compare(recipe, daemons)


SCHEDULES = {
    "warm-up from zero": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 5),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, 8, cycle_momentum=False),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.2, 2, cycle_momentum=False),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_across_a_restart(daemons, name):
    def recipe(side):
        saved = None
        for _ in range(2):
            model, optimizer = side.make("adagrad")
            parts = model, schedule, optimizer = model, SCHEDULES[name](optimizer), optimizer
            for part, state in zip(parts, torch.load(saved, weights_only=False) if saved else []):
                part.load_state_dict(state)
            for batch in batches(4):
                train(model, optimizer, [batch])
                schedule.step(*[1.0] * (name == "plateau"))
            torch.save([part.state_dict() for part in parts], saved := io.BytesIO())
            saved.seek(0)
        return weights(model)

    compare(recipe, daemons)


@pytest.mark.filterwarnings("ignore:this Adam starts afresh")
def test_a_group_with_the_tables_rule_must_have_its_options(new_table):
    embedding = paramd.torch.Embedding(new_table(1, optimizer=paramd.Adam(0.3, beta1=0.7, epsilon=1e-5)))
    optimizers = [torch.optim.Adam(embedding.parameters(), 0.3, (beta1, 0.999), 1e-5) for beta1 in (0.7, 0.8)]
    embedding(torch.tensor([7])).sum().backward()
    optimizers[0].step()
    with pytest.raises(Unsupported, match=r"betas=\(0.8, 0.999\)"):
        optimizers[1].step()
    assert embedding.table.stats().step == 1


@pytest.mark.parametrize("is_saved_locally", [False, True])
def test_a_loaded_optimizer_brings_its_rate(daemons, is_saved_locally):
    def recipe(side):
        earlier, optimizer = (Local() if is_saved_locally else side).make()
        lr_scheduler.StepLR(optimizer, 1, 0.5).step()
        train(earlier, optimizer, batches(2))
        model = side.model()
        resumed = torch.optim.SGD(model.parameters())
        model.load_state_dict(earlier.state_dict())
        resumed.load_state_dict(optimizer.state_dict())
        train(model, resumed, batches(2))
        return weights(model)

    compare(recipe, daemons)


def test_an_option_that_is_set_later_is_checked_too(side):
    model, optimizer = side.make()
    train(model, optimizer, batches(1))
    optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(Unsupported, match="momentum=0.9"):
        train(model, optimizer, batches(1))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_second_optimizer_is_told_how_to_start_afresh(daemons, is_loaded):
    def recipe(side):
        model, optimizer = side.make("adagrad")
        train(model, optimizer, batches(2))
        if is_loaded:
            saved, model = model.state_dict(), side.model("adagrad")
            model.load_state_dict(saved)
        if not side.is_local:
            table = model.bag.table
            table.replace(table.contents()._replace(state=None, step=0))
        with contextlib.nullcontext() if side.is_local else pytest.warns(match="state=None, step=0"):
            train(model, torch.optim.Adagrad(model.parameters(), RATE), batches(2))
        return weights(model)

    compare(recipe, daemons)


def test_the_table_keeps_its_own_rate(new_table):
    table = new_table(1, optimizer=paramd.SGD(4), initializer=paramd.Normal(0, 0))
    embedding, ids = paramd.torch.Embedding(table), torch.tensor([7])
    optimizer = torch.optim.AdamW(embedding.parameters(), 0.001)
    schedule, moves = lr_scheduler.StepLR(optimizer, 1, 0.5), []
    for step in range(4):
        if step == 2:
            table.learning_rate = 4
        optimizer.zero_grad()
        (before := embedding(ids)).sum().backward()
        optimizer.step()
        schedule.step()
        moves.append((before - embedding(ids)).item())
    assert moves == [4, 2, 4, 4]
