"""What cannot be honoured raises before anything has changed."""

import copy
import math

import pytest
import torch
from torch.optim import swa_utils
from torch.testing import assert_close

import paramd
import paramd.torch
from paramd.torch import Unsupported
from torch_sides import DIM, RATE, ROWS, batches, initial_rows, loss_of, rows_of, train


def update_by_hand(model):
    loss_of(model, *batches(1)[0]).backward()
    for parameter in model.parameters():
        parameter.data -= RATE * parameter.grad


def average_state_dicts(model, through_data):
    average = copy.deepcopy(model)
    for own, other in zip(average.state_dict().values(), model.state_dict().values()):
        if own.is_floating_point():
            (own.data if through_data else own).mul_(0.9).add_(other, alpha=0.2)
    average(batches(1)[0][0])


def step_with(optimizer, model, change=lambda gradient: None):
    train(model, optimizer, batches(1), lambda: change(model.bag.weight.grad))


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), RATE, **options)


REFUSALS = {
    "LBFGS tries several": lambda model: torch.optim.LBFGS(model.parameters()).step(lambda: None),
    "copy_ is not supported for the param": lambda model: swa_utils.AveragedModel(model).update_parameters(model),
    "normal_ is not supported": lambda model: torch.nn.init.normal_(model.bag.weight),
    "uniform_ is not supported": lambda model: [torch.nn.init.xavier_uniform_(p) for p in model.parameters()],
    "normal_ is not supported for the parameter": lambda model: model.bag.reset_parameters(),
    "_weight_norm is not supported": lambda model: torch.nn.utils.parametrizations.weight_norm(model.bag)(
        batches(1)[0][0]
    ),
    "mean is not supported": lambda model: step_with(sgd(model), model, lambda g: g.div_(g.square().mean())),
    "sum is not supported for what": lambda model: step_with(sgd(model), model, lambda g: g.abs().sum(1)),
    "sum is not supported for the": lambda model: step_with(sgd(model), model, lambda g: g.sum(dim=1)),
    "__setitem__ is not supported": lambda model: model.bag.weight.data.__setitem__(0, 0),
    "only through lookups": lambda model: sum(p.square().sum() for p in model.parameters()),
    "register_hook is not supported": lambda model: model.bag.weight.register_hook(lambda gradient: gradient / 2),
    "sub_ is not supported": lambda model: [sgd(model), update_by_hand(model)],
    "written to a copy": lambda model: average_state_dicts(model, False),
    "written to a copy of": lambda model: average_state_dicts(model, True),
    "copy of the rows": lambda model: [model.bag.weight.data[0].zero_(), model(batches(1)[0][0])],
    "momentum=0.9": lambda model: step_with(sgd(model, momentum=0.9), model),
    "weight_decay=0.1": lambda model: step_with(sgd(model, weight_decay=0.1), model),
    "add_ is not supported for the gradient": lambda model: step_with(sgd(model), model, lambda g: g.add_(1)),
    "clamp_ is not supported": lambda model: step_with(sgd(model), model, lambda g: g.clamp_(0.1, 1)),
    "mul_ is not supported": lambda model: step_with(sgd(model), model, lambda g: g.mul_(torch.rand(DIM))),
    "can only be set to None": lambda model: setattr(model.bag.weight, "grad", torch.ones(1, DIM)),
    "torch.jit.script cannot": torch.jit.script,
    "lost its table": lambda model: torch.func.functional_call(
        model, {"bag.weight": torch.ones(ROWS, DIM)}, batches(1)[0][0]
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_change_nothing(side, message):
    model = side.model()
    table, head = model.bag.table, model.head.weight.clone()
    with pytest.raises(Unsupported, match=message):
        REFUSALS[message](model)
    assert_close([torch.from_numpy(table.export().values), model.head.weight], [initial_rows(), head])


def test_the_weight_as_an_array_is_read_only(side):
    with pytest.raises(ValueError, match="read-only"):
        side.bag().weight.detach().numpy()[3] = 0


def test_a_gradient_that_is_not_finite_changes_nothing(side):
    bags, head = side.collection({"good": 0, "bad": 1}), side.model().head
    optimizer, before = torch.optim.SGD([*head.parameters(), *bags.parameters()], RATE), head.weight.clone()
    pooled = bags(dict.fromkeys(bags, batches(1)[0][0]))
    (head(pooled["good"]).sum() + pooled["bad"].sum() * math.inf).backward()
    with pytest.raises(paramd.InvalidArgument, match=bags["bad"].table.name):
        optimizer.step()
    assert_close([rows_of(bags["good"]), head.weight], [initial_rows(), before], rtol=0, atol=0)


@pytest.mark.parametrize("has_dense_optimizer", [False, True])
def test_a_program_that_relies_on_backward_is_told_how_to_upgrade(side, has_dense_optimizer):
    model = side.model()
    optimizer = torch.optim.SGD(model.head.parameters(), RATE) if has_dense_optimizer else None
    with pytest.warns(match="no optimizer holds"), pytest.raises(Unsupported, match=r"SGD\(model.parameters\(\), lr"):
        for batch in batches(2):
            model.zero_grad()
            loss_of(model, *batch).backward()
            if optimizer:
                optimizer.step()
    train(model, sgd(model), batches(2))
    assert model.bag.table.stats().step == 2
