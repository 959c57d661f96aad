"""Collectives among daemons, and with stock members and leaders."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from harness.graphs import dtype_of
from harness.groups import LEADER, Cluster, Member, collective, keys, outcome, reduce_graph, task_name
from harness.native import StarClient
from harness.tasks import Daemon, Stock, wait_for
from harness.worker import Worker, fails_with, fetched

MERGES = {"Add": np.add, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum}


@pytest.fixture(scope="module")
def daemons():
    with Cluster([Daemon] * 4, "--devices", "6") as cluster:
        yield [Worker(address) for address in cluster.addresses], cluster.addresses


@pytest.fixture(scope="module")
def stock_leads():
    with Cluster([Stock, Daemon, Daemon], "--devices", "3") as cluster:
        yield [Worker(address) for address in cluster.addresses], cluster.addresses


@pytest.fixture(scope="module")
def stock_follows():
    with Cluster([Daemon, Stock, Daemon], "--devices", "3") as cluster:
        yield [Worker(address) for address in cluster.addresses], cluster.addresses


# ---- Steps as a TensorFlow master runs them ----


class Step:
    """Ops for the devices of several tasks. `layout` says how many each task has."""

    def __init__(self, workers, layout):
        self.workers, self.key = workers[: len(layout)], next(keys)
        self.graphs = [worker.graph() for worker in self.workers]
        self.handles = {}
        self.places = [(task, self.workers[task].devices[i]) for task, n in enumerate(layout) for i in range(n)]
        self.size, self.fetches, self.expected = len(self.places), [[] for _ in layout], {}

    def add(self, rank, op, value, instance, size=None, **attrs):
        task, device = self.places[rank]
        graph, name = self.graphs[task], f"{instance}_{rank}"
        dtype = attrs.pop("dtype", None) or dtype_of(value)
        tensor = None if value is None else graph.const(value, device=device.name)
        node = collective(
            graph, op, tensor, size or self.size, self.key, instance, dtype=dtype, device=device.name, **attrs
        )
        graph.send(node, name, dtype)
        self.fetches[task].append(name)

    def reduce(self, inputs, op="CollectiveReduceV2", **attrs):
        instance = next(keys)
        for rank, value in enumerate(inputs):
            self.add(rank, op, value, instance, **attrs)
        merged = functools.reduce(MERGES[attrs.get("merge_op", "Add")], [np.float64(value) for value in inputs])
        merged = merged / self.size if attrs.get("final_op") == "Div" else merged
        self.expected[instance] = np.asarray(merged).astype(inputs[0].dtype)

    def gather(self, inputs, op="CollectiveGatherV2"):
        instance, whole = next(keys), np.concatenate(inputs)
        for rank, value in enumerate(inputs):
            self.add(rank, op, value, instance, shape=whole.shape)
        self.expected[instance] = whole

    def broadcast(self, value, source, ops=("CollectiveBcastSendV2", "CollectiveBcastRecvV2")):
        instance = next(keys)
        for rank in range(self.size):
            own = value if rank == source else None
            self.add(rank, ops[rank != source], own, instance, shape=value.shape, dtype=dtype_of(value))
        self.expected[instance] = value

    def start(self, step_id, tasks=None):
        tasks = range(len(self.workers)) if tasks is None else tasks
        for task in set(tasks) - self.handles.keys():
            self.handles[task] = self.workers[task].register(self.graphs[task], collective_graph_key=self.key)
        return [self.workers[t].start_run(self.handles[t], fetches=self.fetches[t], step_id=step_id) for t in tasks]

    def check(self, step_id=None):
        step_id = step_id or next(self.workers[0].step_ids)
        results = {}
        for call in self.start(step_id):
            results |= fetched(call.result())
        for worker in self.workers:
            worker.call("CleanupGraph", step_id=step_id)
        for instance, expected in self.expected.items():
            first = results[f"{instance}_0"]
            assert (first.dtype, first.shape) == (expected.dtype, expected.shape)
            tolerance = {2: 5e-2, 4: 1e-5, 8: 1e-12}[first.itemsize] if dtype_of(first).is_floating else 0
            np.testing.assert_allclose(np.float64(first), np.float64(expected), rtol=tolerance, atol=10 * tolerance)
            assert all(results[f"{instance}_{rank}"].tobytes() == first.tobytes() for rank in range(self.size))

    def errors(self):
        return [call.exception() for call in self.start(next(self.workers[0].step_ids))]


def fill(step, large):
    random = np.random.default_rng(step.size)

    def inputs(shape, dtype=np.float32):
        scale = 2 if np.issubdtype(dtype, np.integer) else 1
        return [np.asarray(random.uniform(-2, 2, shape) * scale).astype(dtype) for _ in range(step.size)]

    for shape in [(), (1,), (48,), (7, 11), (16384,), (16385,), (large,)]:
        step.reduce(inputs(shape))
    for dtype in (np.float16, tf.bfloat16.as_numpy_dtype, np.float64, np.int32, np.int64):
        step.reduce(inputs(100, dtype), final_op="Div")
        step.reduce(inputs(66000 // np.dtype(dtype).itemsize + 1, dtype), merge_op="Max", final_op="Div")
    for merge in MERGES:
        step.reduce(inputs(33), merge_op=merge)
        step.reduce(inputs(8200, np.int64), "CollectiveReduce", merge_op=merge)
    step.reduce(inputs(5000), "CollectiveReduce", subdiv_offsets=[0, -1, 2], final_op="Div")
    step.reduce(inputs(100), is_stateless=True)
    for shape in [(1,), (5, 3), (70001,)]:
        step.gather(inputs(shape))
    step.gather(inputs((2, 2), np.int64), "CollectiveGather")
    for source in range(step.size):
        step.broadcast(inputs((4, 6))[0], source)
    step.broadcast(inputs(200001)[0], step.size - 1)
    step.broadcast(np.array([True, False]), step.size // 2, ("CollectiveBcastSend", "CollectiveBcastRecv"))
    step.reduce(inputs((0, 2)))
    step.gather(inputs((0, 2)))
    return inputs


@pytest.mark.parametrize("layout", [(1,), (1, 1), (1, 1, 1, 1), (3,), (6, 2, 3)], ids=str)
def test_daemons_end_with_identical_bits(daemons, layout):
    step = Step(daemons[0], layout)
    fill(step, large=1_400_003 if layout == (1, 1, 1, 1) else 70_003)
    step.broadcast(np.zeros((0, 3), np.float32), 0)
    step.check()
    step.check()


@pytest.mark.parametrize(
    ("cluster", "layout"),
    [("stock_leads", (1, 1, 1)), ("stock_leads", (1, 3, 2)), ("stock_follows", (3, 1, 2))],
    ids=str,
)
def test_stock_members_get_tensorflows_ring(request, cluster, layout):
    step = Step(request.getfixturevalue(cluster)[0], layout)
    inputs = fill(step, large=70_003)
    if layout == (1, 1, 1):
        step.reduce(inputs(3_300_000), max_subdivs_per_device=2)
    step.check()


def test_a_stock_leader_that_comes_last_keeps_its_subdivisions(stock_leads):
    """It takes them from the first member that names the instance."""
    forming, step = Step(stock_leads[0], (1, 1, 1)), Step(stock_leads[0], (1, 1, 1))
    forming.reduce([FOUR] * 3)
    forming.check()
    step.key = forming.key
    step.reduce([np.ones(5000, np.float32)] * 3, "CollectiveReduce", subdiv_offsets=[0, -1, 2])
    step_id = next(step.workers[0].step_ids)
    calls = step.start(step_id, [1, 2])
    for follower in step.workers[1:3]:
        follower.until_waiting(1, kind="collective", step_id=step_id)
    for call in calls + step.start(step_id, [0]):
        np.testing.assert_array_equal(*fetched(call.result()).values(), np.full(5000, 3))


def test_a_loop_has_an_instance_for_each_iteration(stock_follows):
    key = next(keys)
    attrs = {"group_size": 3, "group_key": key, "instance_key": key, "merge_op": "Add", "final_op": "Id"}

    def body(count, values):
        sums = []
        for task, value in enumerate(values):
            with tf.device(task_name(task)):
                sums.append(tf.raw_ops.CollectiveReduce(input=value, subdiv_offsets=[0], timeout_seconds=20, **attrs))
        return count + 1, sums

    with tf.Graph().as_default(), tf.compat.v1.Session(f"grpc://{stock_follows[1][1]}") as session:
        first = [tf.fill([40], task + 1.0) for task in range(3)]
        _, results = tf.compat.v1.while_loop(lambda count, _: count < 4, body, [0, first])
        for _ in range(2):
            np.testing.assert_array_equal(session.run(results), np.full((3, 40), 6 * 27.0))


# ---- Disagreements ----

FOUR = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("odd", "attrs", "fragments"),
    [
        (np.zeros(5, np.float32), {}, ["[4]", "[5]"]),
        (np.zeros((2, 2), np.float32), {}, ["[4]", "[2,2]"]),
        (np.zeros(100_000, np.float32), {}, ["[4]", "[100000]"]),
        (np.zeros(4, np.int32), {}, ["float32", "int32"]),
        (FOUR, {"merge_op": "Max"}, ["Add", "Max"]),
    ],
    ids=["length", "shape", "algorithm", "type", "merge"],
)
@pytest.mark.parametrize("who", [0, 2])
def test_all_members_hear_of_a_difference(daemons, who, odd, attrs, fragments):
    step = Step(daemons[0], (1, 1, 1, 1))
    for rank in range(4):
        step.add(rank, "CollectiveReduceV2", odd if rank == who else FOUR, 1, **(attrs if rank == who else {}))
    for error in step.errors():
        assert error.code().name == "INVALID_ARGUMENT"
        assert all(fragment in error.details() for fragment in [*fragments, task_name(who)]), error.details()


def test_all_members_hear_of_different_group_sizes(daemons):
    step = Step(daemons[0], (1, 1, 1))
    for rank in range(3):
        step.add(rank, "CollectiveReduceV2", FOUR, 1, size=4 if rank == 1 else 3)
    for error in step.errors():
        assert all(part in error.details() for part in ("size", f"4 for {task_name(1)}", "3 for")), error.details()


@pytest.mark.parametrize(("sources", "fragment"), [((), "no source"), ((0, 2), "two sources")])
def test_a_broadcast_needs_one_source(daemons, sources, fragment):
    step = Step(daemons[0], (1, 1, 1))
    for rank in range(3):
        op, value = ("CollectiveBcastSendV2", FOUR) if rank in sources else ("CollectiveBcastRecvV2", None)
        step.add(rank, op, value, 1, dtype=tf.float32, shape=[4])
    assert all(fragment in error.details() for error in step.errors())


def test_a_stock_leader_reports_a_difference(stock_leads):
    step = Step(stock_leads[0], (1, 1, 1))
    step.reduce([FOUR] * 3)
    step.check()
    again = Step(stock_leads[0], (1, 1, 1))
    again.key = step.key
    again.add(1, "CollectiveReduceV2", np.zeros(5, np.float32), *step.expected)
    (call,) = again.start(next(keys), [1])
    with fails_with("INVALID_ARGUMENT", "[4]", "[5]"):
        call.result()


def test_bad_arguments_are_named(daemons):
    for size, value, op, fragment in [
        (0, FOUR, "CollectiveReduceV2", "group_size is 0"),
        (-3, FOUR, "CollectiveReduce", "group_size is -3"),
        (2, np.float32(1), "CollectiveGatherV2", "at least one dimension"),
    ]:
        graph = daemons[0][0].graph()
        collective(graph, op, graph.const(value), size, next(keys), dtype=tf.float32)
        with fails_with("INVALID_ARGUMENT", fragment):
            daemons[0][0].run_once(graph)


# ---- Executors ----


def test_clean_up_ends_running_ops_and_the_id_can_run_again(daemons):
    workers, _ = daemons
    warm = Step(workers, (1, 1, 1))
    warm.reduce([FOUR] * 3)
    warm.check()
    failed, retried = Step(workers, (1, 1, 1)), Step(workers, (1, 1, 1))
    failed.key = retried.key = warm.key
    for rank in range(3):
        failed.add(rank, "CollectiveReduceV2", FOUR + 100, 1)
        retried.add(rank, "CollectiveReduceV2", FOUR + rank, 1)
    retried.expected[1] = FOUR + 3
    step_id = next(keys)
    # Task 1 sends its share to task 0, which has not begun.
    (call,) = failed.start(step_id, [1])
    workers[1].until_waiting(1, kind="collective", step_id=step_id)
    workers[1].call("CleanupGraph", step_id=step_id)
    with fails_with("ABORTED", "cleaned up"):
        call.result()
    (late,) = failed.start(step_id, [0])
    with fails_with("ABORTED", task_name(1)):
        late.result()
    warm.check()  # links keep their order, so the news of the failure has now reached every member
    for worker in workers:
        worker.call("CleanupGraph", step_id=step_id)
    retried.check(step_id)


def test_a_time_out_names_the_member_that_has_not_begun(daemons):
    warm = Step(daemons[0], (1, 1, 1, 1))
    warm.reduce([FOUR] * 4)
    warm.check()
    step = Step(daemons[0], (1, 1, 1, 1))
    step.key = warm.key
    step.reduce([FOUR] * 4, timeout_seconds=1.0)
    for call in step.start(next(keys), [0, 1, 3]):
        with fails_with("DEADLINE_EXCEEDED", f"not begun by {task_name(2)}"):
            call.result()


def test_recv_buf_checks_its_request(daemons):
    worker = daemons[0][1]
    good = {"step_id": 5, "buf_rendezvous_key": "1:1:0:0:0:0:0", "num_bytes": 4, "src_device": worker.device.name}
    good["src_incarnation"] = worker.device.incarnation
    with fails_with("FAILED_PRECONDITION", "restarted"):
        worker.call("RecvBuf", **good | {"src_incarnation": 1})
    with fails_with("INVALID_ARGUMENT", "seven numbers"):
        worker.call("RecvBuf", **good | {"buf_rendezvous_key": "1:2"})
    with fails_with("DEADLINE_EXCEEDED"):
        worker.call("RecvBuf", timeout=0.05, **good)
    parked = worker.start("RecvBuf", **good)
    wait_for(lambda: worker.call("CleanupGraph", step_id=5) and parked.done(), "the clean-up")
    assert parked.code().name == "ABORTED"


# ---- The leader's calls ----


def join(worker, key, size, task, incarnation=1, timeout=60):
    device = {
        "name": f"{task_name(task)}/device:CPU:0",
        "device_type": "CPU",
        "incarnation": incarnation,
        "memory_limit": 7,
    }
    return worker.start(
        "CompleteGroup", timeout, group_key=key, group_size=size, device_type="CPU", device_attributes=device
    )


def test_eleven_tasks_are_ranked_as_by_stock(daemons, stock_leads):
    key, replies = next(keys), []
    for leader in daemons[0][0], stock_leads[0][0]:
        calls = [join(leader, key, 11, task, incarnation=task + 1) for task in [*range(11), 3]]
        replies.append([call.result() for call in calls])
    assert replies[0] == replies[1]
    assert [device.incarnation - 1 for device in replies[0][0].device_attributes][:4] == [0, 1, 10, 2]


def test_a_bad_call_does_not_spoil_a_group(daemons):
    leader, key = daemons[0][0], next(keys)
    early_and_wrong, first = join(leader, key, 3, 7), join(leader, key, 2, 1)
    for size in (3, 2):
        leader.until_waiting(1, key=f"group {key} of {size}")
    with fails_with("INTERNAL", "size"):
        join(leader, key, 1, 8).result()
    assert join(leader, key, 2, 2).result() == first.result()
    with fails_with("INTERNAL", "3 for", "2 for"):
        early_and_wrong.result()
    with fails_with("INTERNAL", "task:5/device:CPU:0 is not one of the 2"):
        join(leader, key, 2, 5).result()
    with fails_with("INTERNAL", "5 for", "2 for"):
        join(leader, key, 5, 1).result()
    with fails_with("INVALID_ARGUMENT", "group size is 0"):
        join(leader, key, 0, 1).result()
    with fails_with("INVALID_ARGUMENT", "device_attributes"):
        leader.call("CompleteGroup", group_key=key, group_size=2, device_type="CPU")
    restarted = join(leader, key, 2, 2, incarnation=9).result()
    assert [device.incarnation for device in restarted.device_attributes] == [1, 9]


def test_a_caller_that_has_left_keeps_no_place(daemons):
    leader, key = daemons[0][0], next(keys)
    leaving = join(leader, key, 2, 9)
    leader.until_waiting(1, key=f"group {key} of 2")
    leaving.cancel()
    leader.until_waiting(0, key=f"group {key} of 2")
    for call in [join(leader, key, 2, task) for task in (1, 2)]:
        assert not any("task:9" in device.name for device in call.result().device_attributes)


def test_complete_instance_answers_as_stock(daemons, stock_leads):
    key = next(keys)
    for leader in daemons[0][0], stock_leads[0][0]:

        def ask(task, instance, kind, length=4, group=key, leader=leader, **fields):
            fields |= {"shape": {"dim": [{"size": length}]}, "device": f"{task_name(task)}/device:CPU:0"}
            return leader.start(
                "CompleteInstance",
                type=kind,
                data_type=1,
                group_key=group,
                group_size=2,
                instance_key=instance,
                device_type="CPU",
                **fields,
            )

        [call.result() for call in [join(leader, key, 2, task) for task in (1, 2)]]
        assert ask(1, 1, 0).result().source_rank == -1
        assert [call.result().source_rank for call in [ask(1, 2, 1), ask(2, 2, 1, is_source=True)]] == [1, 1]
        assert ask(2, 1, 0, length=5).code().name == "INVALID_ARGUMENT"
        assert ask(1, 1, 0, group=next(keys)).code().name == "FAILED_PRECONDITION"


def test_get_step_sequence(daemons):
    leader, follower = daemons[0][:2]
    wanted = [next(keys), -5]
    first = leader.call("GetStepSequence", graph_key=wanted).step_sequence
    assert [entry.graph_key for entry in first] == wanted
    assert all(0 <= entry.next_step_id < 2**57 for entry in first) and first[0].next_step_id != first[1].next_step_id
    assert leader.call("GetStepSequence", graph_key=wanted).step_sequence == first
    with fails_with("INTERNAL", LEADER, daemons[1][0]):
        follower.call("GetStepSequence", graph_key=wanted)


# ---- Step ids from a sequence ----


def test_members_take_the_same_ids_in_arrival_order(daemons):
    key = next(keys)
    members = [Member(address, key) for address in daemons[1]]
    graph = reduce_graph(4, key, FOUR)
    first = daemons[0][0].call("GetStepSequence", graph_key=[key]).step_sequence[0].next_step_id
    for number in range(3):
        for wait in [member.start(graph, {"x": FOUR + number}) for member in members]:
            np.testing.assert_array_equal(wait()["y"], FOUR + 4 * number)
        assert [member.previous for member in members] == [first + number] * 4
    assert daemons[0][0].call("GetStepSequence", graph_key=[key]).step_sequence[0].next_step_id == first + 3
    assert sorted(members[0].sequence().members) == [task_name(task) for task in range(4)]
    assert (members[2].sequence().first_step_id, members[2].sequence().next_step_id) == (first, first + 3)

    # One member's calls are all there before the others make any.
    clients = [StarClient(address) for address in daemons[1]]
    handle = clients[0].register(graph, ["x"], ["y"], collective_key=key)
    calls = [[client.start(handle, {"x": FOUR + number}) for number in range(20)] for client in clients]
    for client, own in zip(clients, calls, strict=True):
        assert [call.result()["y:0"][0] for call in own] == [4 * number for number in range(20)]
        client.close()


def test_a_late_joiner_gets_the_current_id(daemons):
    key = next(keys)
    pair, three = reduce_graph(2, next(keys), FOUR), reduce_graph(3, next(keys), FOUR)
    members = [Member(address, key) for address in daemons[1][1:]]
    for _ in range(5):
        [wait() for wait in [member.start(pair, {"x": FOUR}) for member in members[:2]]]
    last = members[0].previous
    for wait in [member.start(three, {"x": FOUR + 1}) for member in reversed(members)]:
        np.testing.assert_array_equal(wait()["y"], FOUR + 3)
    assert members[2].previous == last + 1


@pytest.mark.parametrize("gives_previous", [False, True])
def test_after_a_failed_step_each_member_is_aborted_once(daemons, gives_previous):
    key = next(keys)
    members = [Member(address, key, gives_previous) for address in daemons[1]]
    graph = reduce_graph(4, key, FOUR)
    [wait() for wait in [member.start(graph, {"x": FOUR}) for member in members]]
    used = members[0].previous
    with fails_with("INVALID_ARGUMENT", "float64"):  # takes no id
        members[1].run(graph, {"x": np.zeros(4)})
    waits = [member.start(graph, {"x": FOUR}) for member in members[:3]]
    wait_for(lambda: all(member.sequence().running for member in members[:3]), "the step")
    for wait in [*waits, members[3].start(graph, {"x": FOUR[:3]})]:
        error = outcome(wait)
        assert error.code().name == "INVALID_ARGUMENT" and "[3]" in error.details()
    for member in members:
        with fails_with("ABORTED", "resynchronise", "[3]"):
            member.run(graph, {"x": FOUR})
    for wait in [member.start(graph, {"x": FOUR + 1}) for member in members]:
        np.testing.assert_array_equal(wait()["y"], FOUR + 4)
    assert len({member.previous for member in members}) == 1 and abs(members[0].previous - used) > 1000
    assert members[0].sequence().changes == 1


def test_a_sequence_can_come_from_a_stock_leader(stock_leads):
    workers, addresses = stock_leads
    key = next(keys)
    members = [Member(address, key) for address in addresses[1:]]
    graph = reduce_graph(2, key, FOUR)
    for _ in range(2):
        for wait in [member.start(graph, {"x": FOUR + 1}) for member in members]:
            np.testing.assert_array_equal(wait()["y"], FOUR + 2)
    assert members[0].previous == workers[0].call("GetStepSequence", graph_key=[key]).step_sequence[0].next_step_id + 1
    members[0].previous = -1
    with fails_with("FAILED_PRECONDITION", "stock TensorFlow"):
        members[0].run(graph, {"x": FOUR})
