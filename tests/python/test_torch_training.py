"""Training scripts give the model that they give with a local embedding."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

import paramd
import paramd.torch
from torch_sides import DIM, RATE, Model, Recipes, batches, compare, loss_of, rows_of, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks", "ignore:.*lr_scheduler.step")
recipes = Recipes()


@recipes.add
def sparse_adam_beside_another_optimizer(side):
    model = side.model("adam")
    optimizers = [torch.optim.SparseAdam(model.bag.parameters(), RATE), torch.optim.Adam(model.head.parameters())]
    for number, batch in enumerate(batches(8, size=3)):
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none=number < 2)
        if number != 4:  # A step with a gradient of zeros counts, in Adam's correction.
            loss_of(model, *batch).backward()
        for optimizer in optimizers[number == 6 :]:
            optimizer.step()
    return weights(model)


@recipes.add
def gradients_outlast_the_step(side):
    model, optimizer = side.make("adagrad")
    for batch in batches(3):
        loss_of(model, *batch).backward()
        optimizer.step()
        optimizer.step()
    return weights(model), model.bag.weight.grad.norm()


@recipes.add
def hundreds_of_passes_in_one_step(side):
    model, optimizer = side.make("adagrad")
    for batch in batches(300, size=1):
        loss_of(model, *batch).backward()
    optimizer.step()
    return weights(model)


@recipes.add
def gradient_of_chosen_inputs(side):
    model, optimizer = side.make()
    for batch, inputs in zip(batches(3), [model.head, model.bag, model]):
        optimizer.zero_grad()
        loss_of(model, *batch).backward(inputs=list(inputs.parameters()))
        optimizer.step()
    return weights(model)


@recipes.add
def gradients_from_autograd_grad(side):
    model, optimizer = side.make()
    for batch, other in zip(batches(3), batches(3, seed=3)):
        gradients = torch.autograd.grad(loss_of(model, *batch), list(model.parameters()))
        torch.autograd.grad(loss_of(model, *other), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients):
            parameter.grad = gradient / 2
        optimizer.step()
    return weights(model)


@recipes.add
def gradient_penalty(side):
    model, optimizer = side.make()
    for ids, labels in batches(3):
        optimizer.zero_grad()
        bags = model.bag(ids)
        loss = (model.head(bags.tanh()) - labels).square().mean()
        (loss + torch.autograd.grad(loss, bags, create_graph=True)[0].square().sum()).backward()
        optimizer.step()
    return weights(model)


@recipes.add
def two_passes_through_one_graph(side):
    model, optimizer = side.make("adagrad")
    ids, seed = batches(1)[0][0], torch.ones(12, DIM)
    bags = model.bag(ids).relu_()
    bags.backward(seed, retain_graph=True)
    seed[:6] = -3  # The first pass must have taken its own copy.
    bags.backward(seed)
    optimizer.step()
    return weights(model)


@recipes.add
def gradient_without_memory(side):
    model, optimizer = side.make()
    for ids, labels in batches(2):
        model.bag(ids).sgn().sum().backward()
        loss_of(model, ids, labels).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
    return weights(model)


@recipes.add
def closures(side):
    model, optimizer = side.make("adagrad")
    for number, batch in enumerate(batches(4)):

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = loss_of(model, *batch)
            loss.backward()
            clip_grad_norm_(model.parameters(), 0.5)
            return loss

        loss = optimizer.step(closure) if number % 2 else optimizer.step(closure=closure)
    return weights(model), loss


@recipes.add
def gradients_changed_by_hand(side):
    (model, optimizer), measures = side.make(), []
    for batch in batches(3):
        optimizer.zero_grad()
        loss_of(model, *batch).backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        measures += [
            sum(gradient.data.norm(2).item() ** 2 for gradient in gradients),
            sum((gradient**2).sum() for gradient in gradients),
            torch.cat([gradient.view(-1) for gradient in gradients]).norm(),
            max(gradient.abs().max() for gradient in gradients),
            all(torch.isfinite(gradient).all() for gradient in gradients),
        ]
        for parameter in model.parameters():
            parameter.grad /= 3
            parameter.grad.data.mul_(torch.tensor(2.0)).clamp_(-0.1, 0.1)
            parameter.grad.data = -0.5 * parameter.grad.clone()
        optimizer.step()
    return weights(model), measures


@recipes.add
def tiny_gradients_scaled_up(side):
    model, optimizer = side.make()
    (loss_of(model, *batches(1)[0]) * 1e-30).backward()
    for parameter in model.parameters():
        parameter.grad.mul_(1e30)
    optimizer.step()
    return weights(model)


@recipes.add
def hooks_of_the_optimizer(side):
    model, optimizer = side.make()
    optimizer.register_step_pre_hook(lambda *_: clip_grad_norm_(model.parameters(), 0.2) and None)
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    for batch in batches(3):
        loss_of(model, *batch).backward()
        optimizer.step()
    return weights(model)


@recipes.add
def subclass_that_clips(side):
    class Clipping(torch.optim.Adagrad):
        def step(self):
            clip_grad_norm_(self.param_groups[0]["params"], 0.2)
            super().step()

    model = side.model("adagrad")
    train(model, Clipping(model.parameters(), RATE), batches(3))
    return weights(model)


@recipes.add
def wrapper_that_clips(side):
    class Clipping(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner = inner

        def step(self):
            clip_grad_norm_(self.param_groups[0]["params"], 0.2)
            self.inner.step()

    model, optimizer = side.make()
    train(model, Clipping(optimizer), batches(3))
    return weights(model)


@recipes.add
def optimizer_of_another_library(side):
    class Plain(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                if parameter.grad is not None:
                    parameter -= self.param_groups[0]["lr"] * parameter.grad

    model = side.model()
    train(model, Plain(model.parameters(), {"lr": RATE}), batches(3))
    return weights(model)


@recipes.add
def steps_inside_the_backward_pass(side):
    model = side.model("adagrad")
    optimizers = {parameter: torch.optim.Adagrad([parameter], RATE) for parameter in model.parameters()}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step() or optimizers[p].zero_grad())
    for batch in batches(3):
        loss_of(model, *batch).backward()
    return weights(model)


@recipes.add
def maximizing(side):
    model, optimizer = side.make(maximize=True)
    train(model, optimizer, batches(2))
    return weights(model)


@recipes.add
def thawing_into_a_new_group(side):
    model = side.model()
    model.bag.weight.requires_grad = False
    optimizer = torch.optim.SGD(filter(lambda p: p.requires_grad, model.parameters()), 0.01, momentum=0.9)
    train(model, optimizer, batches(2))
    model.bag.requires_grad_()
    optimizer.add_param_group({"params": model.bag.parameters(), "lr": RATE, "momentum": 0})
    for number, batch in enumerate(batches(4), 1):
        optimizer.param_groups[1]["lr"] = RATE * number / 4  # a warm-up by hand
        train(model, optimizer, [batch])
    return weights(model)


@recipes.add
def fine_tuning_with_a_second_optimizer(side):
    model, optimizer = side.make()
    train(model, optimizer, batches(2))
    train(model, torch.optim.SGD(model.parameters(), RATE / 5), batches(2))
    return weights(model)


@recipes.add
def two_modules_on_one_table(side):
    model, norms = side.model("adagrad"), []
    model.words = side.sharing(model.bag)
    optimizer = torch.optim.Adagrad(model.parameters(), RATE)
    for ids, labels in batches(4):
        optimizer.zero_grad()
        (model.head(model.words(ids).prod(1)) - labels).square().mean().backward()
        loss_of(model, ids, labels).backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.3))
        optimizer.step()
    return weights(model), norms


@recipes.add
def weights_tied_by_assignment(side):
    model, other = side.model("adagrad"), side.bag("adagrad", seed=1, mode="mean")
    other.weight, model.other = model.bag.weight, other
    optimizer = torch.optim.Adagrad(model.parameters(), RATE)
    train(lambda ids: model.head(model.bag(ids) * other(ids)), optimizer, batches(3))
    return weights(model), rows_of(other)


@recipes.add
def collection_with_shared_frozen_and_unused_features(side):
    bags, head = side.collection({"a": 0, "b": 0, "frozen": 1, "unused": 2}, "adagrad"), side.model().head
    bags["frozen"].requires_grad_(False)
    optimizer = torch.optim.Adagrad([*bags.parameters(), *head.parameters()], RATE)

    def model(ids):
        pooled = bags({"a": ids, "b": ids[:, :2] // 2, "frozen": ids, "unused": ids})
        return head(pooled["a"] * pooled["b"] + pooled["frozen"])

    train(model, optimizer, batches(4), lambda: clip_grad_norm_(bags.parameters(), 0.3))
    assert bags["unused"].weight.grad is None
    return [rows_of(bags[name]) for name in bags]


@recipes.add
def models_on_several_threads(side):
    pairs, barrier = [side.make("adagrad") for _ in range(3)], threading.Barrier(3, timeout=60)

    def run(number):
        model, optimizer = pairs[number]
        for step, batch in enumerate(batches(5, seed=number)):
            optimizer.zero_grad()
            loss_of(model, *batch).backward()
            barrier.wait()
            if step != number:
                optimizer.step()
        return weights(model)

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(run, range(3)))


@recipes.add
def copy_of_model_and_optimizer(side):
    model, optimizer = side.make("adagrad")
    train(model, optimizer, batches(2))
    optimizer.param_groups[0]["lr"] /= 2
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    train(model, optimizer, batches(2, seed=3))
    train(twin, twin_optimizer, batches(2, seed=4))
    return weights(model), weights(twin)


@recipes.add
def reading_the_weight(side):
    model, optimizer = side.make()
    train(model, optimizer, batches(2))
    with torch.no_grad():
        similarities = model.bag.weight @ model.bag.weight[3]
    return model.bag.weight.detach().cpu().numpy().copy(), [p.data.norm() for p in model.parameters()], similarities


@recipes.add
def two_optimizers_with_different_rates(side):
    model = side.model()
    optimizers = [torch.optim.SGD(model.parameters(), rate) for rate in (RATE / 2, RATE)]
    for batch, optimizer in zip(batches(4), optimizers * 2):
        train(model, optimizer, [batch])
    return weights(model)


@recipes.add
def freezing_between_lookup_and_backward(side):
    model, optimizer = side.make()
    loss = loss_of(model, *batches(1)[0])
    model.bag.requires_grad_(False)
    loss.backward()
    optimizer.step()
    return weights(model)


@recipes.add
def freezing_modules_by_their_type(side):
    model, optimizer = side.make()
    model.apply(lambda module: module.requires_grad_(False) if isinstance(module, torch.nn.EmbeddingBag) else None)
    train(model, optimizer, batches(2))
    return weights(model)


@recipes.add
def chained_schedules_on_a_tensor_rate(side):
    model = side.model()
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(RATE))
    phases = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 5)]
    schedule = lr_scheduler.SequentialLR(optimizer, phases, [2])
    for batch in batches(5):
        train(model, optimizer, [batch])
        schedule.step()
    return weights(model)


@recipes.add
def loader_workers_and_validation_in_inference_mode(side):
    (model, optimizer), (ids, labels), scores = side.make("adagrad"), batches(1, size=36)[0], []
    for _ in range(2):
        data = torch.utils.data.TensorDataset(ids, labels)
        train(model.train(), optimizer, torch.utils.data.DataLoader(data, 12, num_workers=1))
        with torch.inference_mode():
            scores.append(loss_of(model.eval(), ids, labels).item())
    return weights(model), scores


@recipes.add
def moving_average_of_state_dicts(side):
    model, optimizer = side.make("adagrad")
    average = copy.deepcopy(model.state_dict())
    for batch in batches(3):
        train(model, optimizer, [batch])
        for name, tensor in model.state_dict().items():
            average[name] = average[name].lerp(tensor, 0.1) if tensor.is_floating_point() else tensor
    model.load_state_dict(average)
    return weights(model)


@pytest.mark.parametrize("recipe", recipes)
def test_recipe(daemons, recipe):
    compare(recipe, daemons)


def test_new_rows_learn_in_eval_mode_too(new_table):
    embedding = paramd.torch.Embedding(new_table(1, optimizer=paramd.SGD(1), initializer=paramd.Normal(5, 0))).eval()
    optimizer = torch.optim.SGD(embedding.parameters())
    embedding(torch.tensor([7])).sum().backward()
    optimizer.step()
    assert embedding(torch.tensor([7])).item() == 4


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_types(daemons, dtype):
    def recipe(side):
        model, optimizer = side.make()
        train(model, optimizer, batches(1))
        train(model.to(dtype), optimizer, batches(2), lambda: clip_grad_norm_(model.parameters(), 0.5))
        assert model.bag(batches(1)[0][0]).dtype == dtype
        return weights(model.float())

    compare(recipe, daemons, tolerance=2e-5 if dtype == torch.float64 else 0.01)


@pytest.mark.parametrize("steps", ["never", "after", "inside"])
def test_accumulate_makes_one_step(new_table, steps):
    table = new_table(1, optimizer=paramd.Adagrad(1), initializer=paramd.Normal(0, 0))
    embedding, ids = paramd.torch.Embedding(table), torch.tensor([9])
    optimizer = None if steps == "never" else torch.optim.SGD(embedding.parameters(), RATE)
    with paramd.torch.accumulate():
        for scale in (1, 2):
            embedding(ids).mul_(scale).sum().backward()
            if steps == "inside":
                optimizer.step()
                optimizer.zero_grad()
        assert table.stats().step == 0
    if steps == "after":
        optimizer.step()
    assert (table.export().state.item(), table.stats().step) == (9, 1)


def test_independent_workers_on_one_table_keep_their_own_gradients(new_table):
    table = new_table(DIM, optimizer=paramd.SGD(1), initializer=paramd.Normal(0, 0))
    models = [Model(paramd.torch.EmbeddingBag(table)) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), RATE) for model in models]
    for key, model in enumerate(models):
        model.bag(torch.tensor([[key]])).sum().backward()
    optimizers[0].zero_grad()
    optimizers[1].step()
    assert table.export().values[:, 0].tolist() == [0, -1]
