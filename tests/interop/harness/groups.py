"""Collective groups of daemons, driven through paramd.v1 or as a TensorFlow master drives them."""

import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from harness.graphs import Graph, as_array, dtype_of
from harness.native import Call, GrpcClient, chunks, message_type
from harness.tasks import Daemon, free_addresses, wait_for

LEADER = "/job:worker/replica:0/task:0"
keys = itertools.count(1000)  # for graphs, groups and instances


def task_name(index):
    return f"/job:worker/replica:0/task:{index}"


class Cluster(contextlib.ExitStack):
    """Workers that follow task 0. `kinds` has Daemon or Stock for each, or None for one that starts later."""

    def __init__(self, kinds, *flags):
        super().__init__()
        self.spec, self.flags = {"worker": free_addresses(len(kinds))}, flags
        self.addresses, self.tasks = self.spec["worker"], {}
        try:
            for index, kind in enumerate(kinds):
                if kind:
                    self.start(index, kind)
        except BaseException:
            self.close()
            raise

    def start(self, index, kind=Daemon):
        flags = self.flags if kind is Daemon else ()
        task = kind.in_cluster(self.spec, "worker", index, "--collective-leader", LEADER, *flags)
        self.tasks[index] = self.enter_context(task)

    def restart(self, index):
        self.tasks[index].kill()
        self.start(index)


class _Device:
    def __init__(self, name):
        self.name = name


def collective(graph, op, tensor, size, key, instance=None, *, dtype, shape=None, device=None, **attrs):
    """Adds a V1 or V2 collective op. `tensor` is None for a receiver, and `shape` is the output's."""
    numbers = {"group_size": size, "group_key": key, "instance_key": instance or key}
    inputs = [tensor] if tensor else []
    if "Reduce" in op:
        attrs = {"merge_op": "Add", "final_op": "Id"} | attrs
    if op.endswith("V2"):
        inputs += [graph.const(number, device=device) for number in numbers.values()]
        inputs += [] if tensor else [graph.const(np.int32(shape), device=device)]
    else:
        attrs = numbers | ({"subdiv_offsets": []} if "Reduce" in op else {"shape": shape}) | attrs
    return graph.add(op, *inputs, T=dtype, device=device, **attrs)


def plain_graph():
    """For paramd.v1, which needs no device."""
    return Graph(_Device(""))


def reduce_graph(size, key, like, instance=None, **attrs):
    """Has the feed "x" and the fetch "y"."""
    graph, dtype = plain_graph(), dtype_of(like)
    graph.add("Placeholder", name="x", dtype=dtype)
    collective(graph, "CollectiveReduceV2", "x", size, key, instance, dtype=dtype, name="y", **attrs)
    return graph


class Member:
    """One member's caller over gRPC. Like libparamd, it gives its previous step id and registers graphs again."""

    def __init__(self, address, key, gives_previous=True):
        self.address, self.key, self.previous, self.gives_previous = address, key, 0, gives_previous
        self._handles = {}
        self.connect()

    def connect(self):
        """A new channel does not wait out the back-off of the old."""
        self.client = GrpcClient(self.address)
        codec = message_type("RunGraphRequest").SerializeToString, message_type("RunGraphResponse").FromString
        self._run = self.client.channel.unary_stream("/paramd.v1.Paramd/RunGraph", *codec)

    def start(self, graph, feeds=None, fetches=("y",)):
        """Returns a function that waits, and gives the fetches. The step id is then in `previous`."""
        feeds = {name: as_array(value) for name, value in (feeds or {}).items()}
        if graph not in self._handles:
            self._handles[graph] = self.client.register(graph, list(feeds), fetches, collective_key=self.key)
        request = message_type("RunGraphRequest")(
            handle=self._handles[graph],
            previous_step_id=self.previous * self.gives_previous,
            feeds=[chunk for name, value in feeds.items() for chunk in chunks(name, value)],
        )
        replies = self._run(request, timeout=60)

        def incoming():
            for reply in replies:
                self.previous = reply.step_id or self.previous
                yield from reply.fetches

        def result():
            try:
                return {name.removesuffix(":0"): value for name, value in Call(incoming(), replies.cancel)}
            except grpc.RpcError as error:
                if "unknown graph handle" in error.details():
                    del self._handles[graph]
                    return self.start(graph, feeds, fetches)()
                codes = {grpc.StatusCode.ABORTED: -2, grpc.StatusCode.INVALID_ARGUMENT: self.previous}
                self.previous = codes.get(error.code(), -1)
                raise

        return result

    def run(self, *arguments):
        return self.start(*arguments)()

    def sequence(self):
        return next((s for s in self.client.ask("ListSequences").sequences if s.key == self.key), None)


def outcome(wait):
    """The fetches of a started call, or its error."""
    try:
        return wait()
    except grpc.RpcError as error:
        return error


class Rounds:
    """Callers that all-reduce inputs made from their own round numbers, each on its own thread, and check the sums."""

    WIDTH = 64

    def __init__(self, addresses, goal):
        key, self.size, self.goal = next(keys), len(addresses), goal
        self.members = [Member(address, key) for address in addresses]
        self.training = reduce_graph(self.size, key, self.input(0, 0))
        self.resynchronising = reduce_graph(self.size, key, np.int64(0), next(keys), merge_op="Max")
        self.rounds, self.errors = [0] * self.size, [[] for _ in addresses]
        self.step_ids = [[] for _ in addresses]
        self._ending = threading.Event()
        self._pool = ThreadPoolExecutor(self.size)
        self._callers = [self._pool.submit(self._call, rank) for rank in range(self.size)]

    def input(self, rank, number):
        return (np.arange(self.WIDTH) + (number + 1) * 1000**rank).astype(np.int64)

    def _step(self, rank, in_step):
        member, number = self.members[rank], self.rounds[rank]
        if in_step:
            total = member.run(self.training, {"x": self.input(rank, number)})["y"]
            assert (total == sum(self.input(other, number) for other in range(self.size))).all(), f"round {number}"
            self.rounds[rank] += 1
        else:
            self.rounds[rank] = int(member.run(self.resynchronising, {"x": np.int64(number)})["y"])
        self.step_ids[rank].append(member.previous)

    def _call(self, rank):
        in_step = True
        while self.rounds[rank] < self.goal and not self._ending.is_set():
            try:
                self._step(rank, in_step)
                in_step = True
            except grpc.RpcError as error:
                self.errors[rank].append(error)
                in_step &= error.code() != grpc.StatusCode.ABORTED
                if error.code() == grpc.StatusCode.UNAVAILABLE:
                    time.sleep(0.02)
                    self.members[rank].connect()

    def reach(self, number):
        def is_there():
            for caller in self._callers:
                if caller.done():
                    caller.result()
            return min(self.rounds) >= number

        wait_for(is_there, f"round {number}", timeout=200)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._pool.shutdown()


def run_while_killing(steps, seed):
    """Four daemons, of which the leader and the others are killed and started again at seeded rounds."""
    moments = random.Random(seed)
    victims = [0, 2, 1, 0, 3, 3, 0, 1, None, 2]  # None: all at once
    with Cluster([Daemon] * 4) as cluster, Rounds(cluster.addresses, steps) as run:
        for number, victim in zip(
            sorted(moments.sample(range(10, steps * 9 // 10), len(victims))), victims, strict=True
        ):
            run.reach(number)
            killed = range(4) if victim is None else [victim]
            for index in killed:
                cluster.tasks[index].kill()
            time.sleep(moments.choice([0, 0, 0.1]))
            for index in killed:
                cluster.start(index)
        run.reach(steps)
        for ids, errors in zip(run.step_ids, run.errors, strict=True):
            assert len(set(ids)) == len(ids) > steps - 2 * len(victims)
            assert any(error.code().name == "ABORTED" for error in errors)
        assert all(GrpcClient(address).ask("GetStatus").live_steps == 0 for address in cluster.addresses)
