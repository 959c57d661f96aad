"""Sharded embedding tables against a NumPy model, and their limits and failures."""

import array
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paramd
from harness.tasks import free_addresses
from table_model import TableModel, shard_of
from test_timeouts import open_in_time

OPTIMIZERS = [
    paramd.SGD(0.1),
    paramd.Adagrad(0.1, initial_accumulator=0.01),
    paramd.RowwiseAdagrad(0.1),
    paramd.Adam(0.05, beta1=0.8, beta2=0.9, epsilon=1e-3),
    paramd.FTRL(0.1, l1=0.3, l2=0.2),
    paramd.RowwiseAdagrad(0.1, weight_decay=0.1),
    paramd.Adam(0.05, epsilon=1e-3, weight_decay=0.1),
]
ZEROS = paramd.Normal(0, 0)
EDGE_KEYS = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, 2**32 - 1]


def random_batch(random, universe):
    keys = random.choice(universe, random.choice([0, 1, 5, 40]))
    if random.random() < 0.5:
        return keys, {}
    splits = np.sort(np.append(random.integers(len(keys) + 1, size=random.integers(6)), [0, len(keys)]))
    weights = random.uniform(0.5, 2, len(keys)).astype(np.float32) if random.random() < 0.5 else None
    return keys, {"splits": splits, "weights": weights, "mode": str(random.choice(["sum", "mean"]))}


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: optimizer.kind)
@pytest.mark.parametrize(
    ("shards", "dim", "options"),
    [
        (1, 1, {"initializer": paramd.Normal(0.5, 1)}),
        (2, 19, {"initializer": paramd.Uniform(-1, 2), "seed": -7, "admit_after": 3}),
        (3, 8, {"initializer": paramd.Normal(0, 1), "seed": 5, "max_age": 3}),
        (2, 3, {"initializer": paramd.Normal(0, 1), "admit_after": 2, "max_age": 6}),
    ],
)
def test_a_table_follows_the_model(new_table, optimizer, shards, dim, options):
    random = np.random.default_rng(dim)
    universe = np.append(EDGE_KEYS, random.integers(-(2**63), 2**63, 60))
    table = new_table(dim, shards, optimizer=optimizer, **options)
    model = TableModel(dim, optimizer, **{"seed": table.settings.seed} | options)
    for _ in range(70):
        keys, bags = random_batch(random, universe)
        action = random.choice(["pull", "read", "push", "remove"], p=[0.45, 0.1, 0.42, 0.03])
        if action == "push":
            gradients = random.normal(size=(len(bags["splits"]) - 1 if bags else len(keys), dim)).astype(np.float32)
            table.push(keys, gradients, **bags)
            model.push(keys, gradients, **bags)
        elif action == "remove":
            table.remove(keys)
            model.remove(keys)
        else:
            bags["training"] = action == "pull"
            assert_allclose(table.pull(keys, **bags), model.pull(keys, **bags), rtol=3e-4, atol=2e-4)
    model.check(table.export())
    table.sweep()
    stats = table.stats()
    assert (stats.rows, stats.candidates) == (len(model.rows), len(model.sightings))


def test_any_sharding_gives_the_same_bits(new_table):
    exports = []
    for shards in (1, 2, 3):
        table, random = new_table(16, shards, optimizer=paramd.Adam(0.1), seed=3), np.random.default_rng(1)
        for _ in range(10):
            keys = random.zipf(1.2, 3000)
            table.push(keys, np.sin(table.pull(keys) * 100))
        exports.append(table.export())
    for other in exports[1:]:
        for ours, theirs in zip(exports[0], other):
            assert_array_equal(ours, theirs)


def test_initial_rows_have_their_distribution_and_depend_on_the_seed(new_table):
    keys = np.arange(4000)
    normal, other = (new_table(16, initializer=paramd.Normal(1, 2), seed=seed).pull(keys) for seed in (0, 1))
    assert_allclose([normal.mean(), normal.std(), np.mean(abs(normal - 1) > 4)], [1, 2, 0.0455], atol=0.02)
    assert abs(np.corrcoef(np.hstack([normal[1:], normal[:-1], other[1:]]).T) - np.eye(48)).max() < 0.07


def test_keys_of_any_shape_and_integer_type(new_table):
    table = new_table(3)
    rows = table.pull([5, -1, 7, 5])
    assert_array_equal(table.pull(np.array([[5, 7], [-1, 5]], np.int8).T), rows.reshape(2, 2, 3))
    assert_array_equal(table.pull(np.array([5, 2**64 - 1], np.uint64)), rows[:2])
    assert_array_equal(table.pull([5, 2**64 - 1]), rows[:2])
    assert_array_equal(table.pull(7), rows[2])
    assert table.pull([]).shape == (0, 3)
    out = np.empty((2, 3), np.float32)
    assert table.pull_async([5, -1], out=out).result() is out
    assert_array_equal(out, rows[:2])
    assert table.stats().rows == 3


def test_a_key_is_the_same_in_every_integer_type(new_table):
    table, signed = new_table(2, 3), np.array([*EDGE_KEYS, 2**53, 2**53 + 1])
    unsigned, rows = signed.view(np.uint64), table.pull(signed)
    assert len(np.unique(rows, axis=0)) == len(signed)
    forms = [unsigned, unsigned.astype(">u8"), signed.astype(">i8"), signed.astype(object), unsigned.astype(object)]
    for keys in [*forms, unsigned.tolist(), list(unsigned), [*signed[:4], *unsigned[4:]], array.array("q", signed)]:
        assert_array_equal(table.pull(keys), rows)
    for dtype in ["i1", ">i2", "i4"]:
        assert_array_equal(table.pull(signed[:3].astype(dtype)), rows[:3])
    assert_array_equal(table.pull(np.array([2**32 - 1], np.uint32)), rows[6:7])
    assert_array_equal(table.export().keys, np.sort(signed))
    for keys in (
        ["a"],
        [1.0],
        signed.astype(float),
        np.array([1, "2"], object),
        np.array([1], "M8[s]"),
        [-(2**63) - 1],
    ):
        with pytest.raises(TypeError, match="keys must be integers"):
            table.pull(keys)


def test_string_keys_never_change():
    known = {
        "": 0x2D06800538D394C2,
        "a": 0xE6C632B61E964E1F,
        "a\0": 0x0D78BAAC08237DDB,
        "user:42": 0x9FC1E605FA7174AA,
        "naïve ☃": 0xD2F86260890F9695,
        "x" * 300: 0xA5D1B4607DC83554,
    }
    keys = np.array(list(known.values()), np.uint64).view(np.int64)
    assert_array_equal(paramd.string_keys(list(known)), keys, strict=True)
    assert_array_equal(paramd.string_keys([text.encode() for text in known]), keys)
    assert_array_equal(
        paramd.string_keys(np.array([["", "a"], ["user:42", "naïve ☃"]]).T), keys[np.array([[0, 3], [1, 4]])]
    )
    assert_array_equal(paramd.string_keys("a"), keys[1], strict=True)
    assert paramd.string_keys([]).shape == (0,)
    for strings in (["a", 1], [None], [["a"], ["b", "c"]]):
        with pytest.raises(TypeError, match="only str and bytes"):
            paramd.string_keys(strings)


def test_a_large_table_keeps_every_key_and_moves_to_more_shards(new_table):
    keys = np.unique(np.random.default_rng(2).integers(-(2**63), 2**63, 300_000))
    gradients = (keys[:, None] % [251, 241] + 1).astype(np.float32)
    table, wider = (new_table(2, shards, optimizer=paramd.Adam(1), initializer=ZEROS) for shards in (2, 3))
    table.push(keys, gradients)
    table.remove(keys[::3])
    for page in table.pages(30_000):
        assert len(page.keys) <= 30_000
        wider.assign(*page)
    kept = np.arange(len(keys)) % 3 > 0
    for each in (table, wider):
        each.push(keys[kept], -gradients[kept])
    rows = wider.export()
    assert_array_equal(rows.keys, keys[kept])
    assert_allclose(rows.state[:, :2], gradients[kept] * -0.01, rtol=1e-4)
    for ours, theirs in zip(table.export(), rows):
        assert_array_equal(ours, theirs)


def test_assign_takes_the_last_of_a_key_and_resets_the_state(new_table):
    table = new_table(1, optimizer=paramd.Adagrad(1, initial_accumulator=2), admit_after=5)
    table.pull([1])
    table.assign([1, 2, 1], [[10], [20], [30]], [[7], [8], [9]])
    table.assign([2], [[40]])
    rows = table.export()
    assert (rows.values.tolist(), rows.state.tolist(), table.stats().candidates) == ([[30], [40]], [[9], [2]], 0)


def test_concurrent_pushes_lose_nothing_and_rows_are_never_torn(new_table, clients):
    table, keys = new_table(64, optimizer=paramd.SGD(1), initializer=ZEROS), np.arange(300)

    def work(number):
        own = pickle.loads(pickle.dumps(table))
        for step in range(40):
            batch = np.append(keys, 1000 * (1 + number) + step)
            pushed = own.push_async(batch, np.full((301, 64), -1, np.float32))
            rows = own.pull(batch)
            assert (rows == rows[:, :1]).all()
            pushed.result()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert_array_equal(table.export().values[:, 0], [160] * 300 + [1] * 160)


def test_max_bytes_evicts_cold_rows_and_keeps_hot_ones(new_table):
    table = new_table(16, 1, optimizer=paramd.SGD(1), initializer=ZEROS, max_bytes=1 << 20)
    hot = -1 - np.arange(200)
    for step in range(100):
        keys = np.append(hot, np.arange(1000) + 1000 * step)
        table.push(keys, np.full((1200, 16), -1, np.float32))
    stats = table.stats()
    assert 0.6 * 2**20 < stats.rows * 64 < 2**20 and stats.bytes < 2 * 2**20
    assert stats.evictions == 100_200 - stats.rows
    assert (table.pull(hot) == 100).mean() > 0.99
    assert (table.export().keys > 70_000).sum() > 0.9 * stats.rows


def test_max_bytes_bounds_the_candidates_too(new_table):
    table = new_table(16, 1, admit_after=2, max_bytes=1 << 20)
    table.pull(np.arange(50_000))
    assert 0 < table.stats().candidates * 20 < 2**20 / 8


def test_training_alone_frees_old_rows(new_table):
    table = new_table(4, 1, max_age=5)
    for step in range(200):
        table.push(np.arange(500) + 500 * step, np.ones((500, 4), np.float32))
    before = table.stats().rows
    assert before < 2 * 3000
    assert table.sweep() == before - 3000


def test_a_shard_that_stays_down_is_named_after_the_time_out(start_daemon, client):
    with start_daemon(address=free_addresses(1)[0]) as second:
        rows = paramd.EmbeddingTable([client, second.address], "fragile", 2).pull(range(50))
        table = open_in_time([client, second.address], "fragile")
        second.kill()
    for call in (lambda: table.pull(range(50)), lambda: table.push([], []), table.stats, table.export):
        with pytest.raises(paramd.Unavailable, match=f"shard 1 of the table 'fragile', at {second.address}"):
            call()
    reachable = [key for key in range(50) if shard_of(key, 2) == 0]
    assert_array_equal(table.pull(reachable), rows[reachable])
    paramd.delete_table(client, "fragile")


def test_a_table_is_opened_only_as_it_was_made(new_table, clients):
    name, two = new_table(4, optimizer=paramd.Adagrad(0.1)).name, clients[:2]
    addresses = f" {two[0].target} , {two[1].target}"
    assert paramd.EmbeddingTable(addresses, name, 4, optimizer=paramd.Adagrad(0.5)).learning_rate == 0.5
    for daemons, dim, optimizer, message in [
        (two, 5, paramd.Adagrad(), "its dim is 4, not 5"),
        (two, 4, paramd.Adam(), "its optimizer is adagrad, not adam"),
        (two[::-1], 4, paramd.Adagrad(), "its shard is 1, not 0"),
        (clients, 4, paramd.Adagrad(), "its shard_count is 2, not 3"),
    ]:
        with pytest.raises(paramd.FailedPrecondition, match=message):
            paramd.EmbeddingTable(daemons, name, dim, optimizer=optimizer)
    with pytest.raises(paramd.InvalidArgument, match="listed twice"):
        paramd.EmbeddingTable(two[:1] * 2, "twice", 4)


def test_a_table_that_was_made_again_wider_does_not_overrun_an_old_clients_array(new_table):
    for shards in (1, 2):
        old = new_table(4, shards)
        old.delete()
        paramd.EmbeddingTable(old.clients, old.name, 8)
        with pytest.raises(paramd.NotFound, match="was deleted"):
            old.pull([1, 2, 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 0}, "dim must be from 1 to 65536, not 0"),
        ({"dim": 2**64 + 4}, "dim does not fit"),
        ({"admit_after": 0}, "admit_after must be from 1"),
        ({"max_age": -1}, "max_age must be from 0"),
        ({"max_bytes": 100}, "max_bytes is 100, too little"),
        ({"initializer": paramd.Normal(0, float("nan"))}, "init_scale must be from 0"),
        ({"optimizer": paramd.SGD(weight_decay=-1)}, "weight_decay must be from 0"),
        ({"optimizer": paramd.Adam(beta2=1)}, "less than 1"),
        ({"optimizer": paramd.Adagrad(epsilon=0)}, "epsilon must be more than 0"),
    ],
)
def test_bad_specs(new_table, options, message):
    with pytest.raises(ValueError, match=message):
        new_table(**{"dim": 4} | options)


def test_bad_calls_change_nothing(new_table):
    table = new_table(2)
    for call, message in [
        (lambda: table.pull([1.5]), "keys must be integers"),
        (lambda: table.pull([2**64]), "keys must be integers"),
        (lambda: table.pull([1, 2], splits=[0, 3]), "must end at the number of keys, 2, not 3"),
        (lambda: table.pull([1, 2], splits=[0, 9, 2]), "must not fall"),
        (lambda: table.pull([1, 2], splits=[]), "must start with 0"),
        (lambda: table.pull([1, 2], mode="mean"), "need splits"),
        (lambda: table.pull([1, 2], splits=[0, 2], weights=[1]), r"weights must have shape \(2,\)"),
        (lambda: table.pull([1], out=np.empty((1, 2))), "out must be float32"),
        (lambda: table.push([1, 2], [[1, 1]]), r"gradients must have shape \(2, 2\)"),
        (lambda: table.assign([1], [[1, 1]], step=-1), "step must be from 0"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    table.learning_rate = float("nan")
    with pytest.raises(paramd.InvalidArgument, match="must be finite"):
        table.push([1], [[1, 1]])
    assert (table.stats().rows, table.stats().step) == (0, 0)


def test_a_daemon_at_its_memory_budget_refuses_new_keys_and_serves_the_old(start_daemon):
    with start_daemon("--memory-budget", "32M") as daemon:
        table = paramd.EmbeddingTable(daemon.address, "greedy", 256, optimizer=paramd.Adam(), initializer=ZEROS)
        table.assign([-1], np.ones((1, 256)))
        with pytest.raises(paramd.ResourceExhausted, match="no memory for more keys in the embedding table") as refusal:
            for start in range(0, 20_000, 16):
                table.pull(range(start, start + 16))
        assert str(refusal.value).count("'greedy'") == 1
        assert f"{daemon.address}: shard 0 of 1: " in str(refusal.value)
        assert table.pull(-1).sum() == 256
        table.delete()
        assert paramd.EmbeddingTable(daemon.address, "next", 256).pull(range(1000)).shape == (1000, 256)


def test_a_daemon_full_of_small_tables_can_do_everything_with_each(start_daemon, tmp_path):
    flags, tables = ("--memory-budget", "32M", "--state-dir", tmp_path), []
    with start_daemon(*flags) as daemon:
        with pytest.raises(paramd.ResourceExhausted, match="no memory for"):
            for number in range(1000):
                table = paramd.EmbeddingTable(daemon.address, f"small{number}", 512, max_age=9)
                table.pull(range(100))
                tables.append(table)
        for table in tables:
            table.assign(*table.export())
            table.remove([0])
            table.sweep()
        assert len(tables) > 40
    with start_daemon(*flags) as daemon:
        for number in range(len(tables)):
            table = paramd.EmbeddingTable(daemon.address, f"small{number}", 512, max_age=9)
            assert table.stats().rows == 99
            table.delete()
