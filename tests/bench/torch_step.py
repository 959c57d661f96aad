"""What a PyTorch step on 26 embedding tables costs: locally, and on paramd with client and daemon together.

    make bench-torch ARGS="[--rounds N] [WORKLOAD ...]"

The local model has torch.nn.EmbeddingBag(sparse=True), and the other paramd.torch.EmbeddingBagCollection. Both have
a linear head, train with Adagrad on the same Zipf ids with one thread, and must give the same losses.
"""

import argparse
import warnings

import numpy as np
import torch

import paramd
import paramd.torch
import results
from harness.tasks import Daemon
from tables import cpu_seconds

NAMES = [f"feature{number}" for number in range(26)]
ROWS, WIDTH, IDS_IN_BAG, RATE, STEPS_IN_ROUND = 100_000, 16, 2, 0.05, 16
# the batch size, and whether it trains
WORKLOADS = {"train2048": (2048, True), "train256": (256, True), "infer1": (1, False)}


class LocalBags(torch.nn.ModuleDict):
    def __init__(self):
        make_bag = torch.nn.EmbeddingBag.from_pretrained
        super().__init__(
            {name: make_bag(torch.zeros(ROWS, WIDTH), freeze=False, mode="sum", sparse=True) for name in NAMES}
        )

    def forward(self, ids):
        return {name: bag(ids[name]) for name, bag in self.items()}


def remote_bags(client):
    rules = {"optimizer": paramd.Adagrad(RATE, initial_accumulator=0.1), "initializer": paramd.Normal(0, 0)}
    tables = {name: paramd.EmbeddingTable(client, name, WIDTH, **rules) for name in NAMES}
    return paramd.torch.EmbeddingBagCollection(tables, mode="sum")


def make_step(bags):
    torch.manual_seed(0)
    head = torch.nn.Linear(len(NAMES) * WIDTH, 1)
    optimizer = torch.optim.Adagrad([*bags.parameters(), *head.parameters()], RATE, initial_accumulator_value=0.1)

    def step(ids, is_training):
        with torch.set_grad_enabled(is_training):
            pooled = bags(ids)
            labels = ids[NAMES[0]][:, :1] % 2
            loss = (head(torch.cat([pooled[name] for name in NAMES], 1)) - labels).square().mean()
        if is_training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    return step


def measure_round(steps, pid, random, batch, is_training):
    """Returns each model's CPU microseconds for a step."""
    draws = random.zipf(1.1, (STEPS_IN_ROUND, len(NAMES), batch, IDS_IN_BAG)) * 7919 % ROWS
    batches = [dict(zip(NAMES, torch.from_numpy(ids))) for ids in draws]
    costs, losses = {}, []
    for label, step in steps.items():
        before = cpu_seconds(pid)
        losses.append([step(ids, is_training) for ids in batches])
        costs[label] = (cpu_seconds(pid) - before).sum() / STEPS_IN_ROUND * 1e6
    np.testing.assert_allclose(*losses, rtol=0.02, atol=1e-3)
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=" ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    torch.set_num_threads(1)
    with Daemon.alone() as daemon, paramd.Client(daemon.address) as client:
        steps = {"local": make_step(LocalBags()), "paramd": make_step(remote_bags(client))}
        for name in args.workloads:
            random, pid = np.random.default_rng(1), daemon.process.pid
            # The first round warms up.
            _, *rounds = (measure_round(steps, pid, random, *WORKLOADS[name]) for _ in range(args.rounds + 1))
            results.save("torch", name, rounds)
            costs = results.Rounds(rounds)
            print(
                f"{name:10} local {costs.median('local'):6.0f} us, paramd {costs.median('paramd'):6.0f} us,"
                f" paramd/local {costs.ratio('paramd', 'local'):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
