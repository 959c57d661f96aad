"""Calls and synchronous steps while members die, freeze and leave: none fails, and each counts once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import paramd
from clusters import UPHEAVALS, Load, kill_and_return, settled_cluster
from counting import COUNTING, add_one, assert_same_bits, counts
from harness.tasks import wait_for

KEYS = np.arange(300)


@pytest.fixture(scope="module")
def cluster():
    with settled_cluster() as started:
        yield started


@pytest.mark.parametrize("upheaval", UPHEAVALS)
def test_every_kind_of_call_counts_once(cluster, upheaval):
    def new_table(name, dim, daemons=cluster.addresses[:1]):
        return paramd.EmbeddingTable(daemons, f"{upheaval.__name__}-{name}", dim, timeout=60, **COUNTING)

    with paramd.Client(cluster.addresses[1], path="grpc") as over_grpc:
        blocking, started, bags = new_table("blocking", 3), new_table("async", 1, over_grpc), new_table("bags", 32)
        group = paramd.TableGroup([blocking, bags])
        variables = [
            paramd.Variable(cluster.addresses[0], f"{upheaval.__name__}{n}", [0], timeout=60) for n in range(8)
        ]
        # Bags this long are pooled on the members, so splits and weights are cut up too.
        bag_keys, splits, weights = np.arange(4000), [None, [0, 1000, 4000]], [None, np.full(4000, 2.0)]

        def step():
            done = len(steps)
            rows, sums = group.pull([KEYS, bag_keys], splits=splits, weights=weights)
            assert (rows == done).all() and (sums == [[4000 * done], [12000 * done]]).all()
            gradients = [np.full((300, 3), -1.0), np.full((2, 32), -1.0)]
            steps.append(group.push([KEYS, bag_keys], gradients, splits=splits, weights=weights))

        def push_twice():
            for future in [started.push_async(KEYS, np.full((300, 1), -1.0)) for _ in range(2)]:
                future.result()

        def add():
            for variable in variables:
                variable.add([1])

        def upkeep():
            with started.clone() as copy:
                assert copy.stats().rows == len(copy.export().keys) == 300

        steps = []
        add_one(started, KEYS)
        with Load(step, push_twice, add, add, upkeep, rests=True) as load:
            load.wait_for_progress()
            upheaval(cluster, cluster.running[0], load.wait_for_progress)
            load.wait_for_progress()
        assert counts(blocking, KEYS) == {load.counts[0]: 300}
        assert counts(started, KEYS) == {1 + 2 * load.counts[1]: 300}
        assert [variable.read().tolist() for variable in variables] == [[sum(load.counts[2:4])]] * 8


def test_closing_the_client_ends_calls_that_wait_for_a_member(cluster):
    with paramd.Client(cluster.addresses[0]) as client, ThreadPoolExecutor() as threads:
        table = paramd.EmbeddingTable(client, "closing", 1, **COUNTING)
        for member in cluster.running:
            member.freeze()
        try:
            calls = [threads.submit(table.pull, KEYS), table.pull_async(KEYS)]
            wait_for(calls[0].running, "the call to start")
            client.close()
            assert [type(call.exception(10)) for call in calls] == [paramd.Cancelled] * 2
        finally:
            for member in cluster.running:
                member.thaw()
    cluster.wait_until_settled()


# ---- Synchronous steps ----


def train_rank(daemons, name, rank, may_go_on, between=lambda step: None):
    """Returns the norms. Every third step is discarded, and the others are committed a table at a time."""
    options = {"optimizer": paramd.Adam(0.1), "seed": 1, "timeout": 60}
    group = paramd.TableGroup([paramd.EmbeddingTable(daemons, f"{name}{dim}", dim, **options) for dim in (2, 3)])
    team, random, norms = paramd.Team(name, rank, 2, timeout=30), np.random.default_rng(rank), []
    while may_go_on(len(norms)):
        keys = [random.integers(100, size=30), random.integers(100, size=30)]
        gradients = [rows + random.normal(size=rows.shape) for rows in group.pull(keys)]
        with group.stage(keys, gradients, team=team) as step:
            between(len(norms))
            if len(norms) % 3:
                step.commit([1, None])
                step.commit([None, 0.5])
            norms.append(step.norms)
    return norms


def train_both(*arguments):
    with ThreadPoolExecutor(2) as threads:
        daemons, name, *rest = arguments
        return [
            future.result() for future in [threads.submit(train_rank, daemons, name, rank, *rest) for rank in (0, 1)]
        ]


def assert_as_on_a_plain_daemon(cluster, client, name, norms):
    expected = train_both(client, name, lambda step: step < len(norms[0]))
    assert norms[0] == norms[1]
    np.testing.assert_allclose(norms, expected, rtol=1e-12)
    for dim in (2, 3):
        tables = [paramd.EmbeddingTable.open(daemons, f"{name}{dim}") for daemons in (cluster.addresses, client)]
        assert_same_bits(*(table.export() for table in tables))
        tables[1].delete()


@pytest.mark.parametrize("upheaval", UPHEAVALS)
def test_a_team_gives_the_same_bits_through(cluster, client, upheaval):
    """The ranks meet at a barrier after each stage, as they do in an all-reduce, so neither can help the other."""
    name, barrier, reached, last_step = f"team-{upheaval.__name__}", threading.Barrier(2, timeout=60), [0], [np.inf]

    def between(step):
        barrier.wait()
        reached[0] = step

    def wait_for_progress():
        goal = reached[0] + 3
        wait_for(lambda: training.done() or reached[0] >= goal, "steps to go on", 60)

    with ThreadPoolExecutor() as threads:
        training = threads.submit(train_both, cluster.addresses, name, lambda step: step < last_step[0], between)
        try:
            for _ in range(3 if upheaval is kill_and_return else 1):
                wait_for_progress()
                upheaval(cluster, cluster.running[0], wait_for_progress)
        finally:
            last_step[0] = reached[0] + 50
        assert_as_on_a_plain_daemon(cluster, client, name, training.result())


def test_a_stage_that_dies_with_its_member_is_staged_again(cluster, client):
    victims = iter(cluster.running)

    def kill_next():
        kill_and_return(cluster, next(victims), lambda: None)

    barrier = threading.Barrier(2, kill_next, timeout=60)
    norms = train_both(
        cluster.addresses, "again", lambda step: step < 5, lambda step: 1 <= step <= 3 and barrier.wait()
    )
    assert_as_on_a_plain_daemon(cluster, client, "again", norms)


def test_a_missing_rank_is_named(cluster):
    table = paramd.EmbeddingTable(cluster.addresses, "lonely", 1, **COUNTING)
    teams = [paramd.Team("lonely", rank, 2, timeout=1) for rank in (0, 1)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda team: table.push(KEYS, np.full((300, 1), -1.0), team=team), teams))
    with pytest.raises(paramd.Aborted, match="rank 1 of 2 did not come"):
        table.push(KEYS, np.full((300, 1), -1.0), team=teams[0])
    assert counts(table, KEYS) == {1: 300}
