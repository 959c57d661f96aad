"""What replication costs, and how long its clients wait.

    make bench-failover ARGS="[--rounds N] [pauses] [cpu]"

pauses  Three members with state directories, etcd and three workers each have a network namespace. Gives the longest
        call from the start of each upheaval until the cluster has settled again.
cpu     The CPU time of all daemons for a step of bench-tables, on a plain daemon and on two members with one copy and
        with two. With --logged they all have state directories.
"""

import argparse
import contextlib
import tempfile

import numpy as np

import paramd
import results
from harness import storm
from harness.members import Cluster
from harness.tasks import Daemon
from tables import WORKLOADS, cpu_seconds, make_batches, open_tables

UPHEAVALS = [storm.kill, storm.freeze, storm.cut, storm.restart, storm.join, storm.drain]


def pauses(args):
    longest = {upheaval: [] for upheaval in UPHEAVALS}
    with storm.Site(3) as site:
        for number in range(args.rounds):
            for upheaval, seconds in longest.items():
                site.load.wait_for_progress()
                seen = []
                member = site.cluster.running[number % 3]
                upheaval(site, member, lambda seen=seen: seen.append(site.load.wait_for_progress()))
                site.cluster.wait_until_settled()
                seconds.append(max(*seen, site.load.wait_for_progress()))
    names = [upheaval.__name__ for upheaval in longest]
    results.save("failover", "pauses", (dict(zip(names, seconds)) for seconds in zip(*longest.values())))
    for upheaval, seconds in longest.items():
        print(f"{upheaval.__name__:8} longest call: median {np.median(seconds):.2f} s, worst {max(seconds):.2f} s")


def start_servers(stack, is_logged):
    """The daemons of each arrangement."""
    folder = stack.enter_context(tempfile.TemporaryDirectory()) if is_logged else "off"
    servers = {"plain": [stack.enter_context(Daemon.alone("--state-dir", folder))]}
    for label, copies in (("one copy", "1"), ("two copies", "2")):
        cluster = stack.enter_context(Cluster(2, "--copies", copies, has_state=is_logged))
        cluster.wait_until_settled()
        servers[label] = [member.daemon for member in cluster.members]
    return servers


def cpu(args):
    for name, workload in WORKLOADS.items():
        batches, gradients = make_batches(*workload)
        with contextlib.ExitStack() as stack:
            servers = start_servers(stack, args.logged)
            clients = [stack.enter_context(paramd.Client(daemons[0].address)) for daemons in servers.values()]
            steps = [open_tables(client, *workload[:3]) for client in clients]
            costs = np.zeros((args.rounds + 1, len(servers)))
            for costs_of_round in costs:
                for index, (daemons, step) in enumerate(zip(servers.values(), steps)):
                    before = sum(cpu_seconds(daemon.process.pid)[1] for daemon in daemons)
                    for ids in batches:
                        step(ids, gradients)
                    after = sum(cpu_seconds(daemon.process.pid)[1] for daemon in daemons)
                    costs_of_round[index] = (after - before) / len(batches) * 1e6
        medians = ", ".join(f"{label} {cost:.0f} us" for label, cost in zip(servers, np.median(costs[1:], axis=0)))
        print(f"{name:6}{medians}; two copies / one = {np.median(costs[1:, 2] / costs[1:, 1]):.2f}", flush=True)


def main():
    parts = {"pauses": pauses, "cpu": cpu}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--logged", action="store_true")
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
