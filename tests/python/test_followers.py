"""A follower comes to equal its source, whatever happens to either."""

import contextlib
import subprocess

import numpy as np
import pytest

import paramd
from clusters import Load, settled_cluster
from following import Follower, is_equal, stepper, train, wait_until_equal
from harness.s3 import Bucket, Minio, s3_environment
from harness.tasks import PARAMD, Daemon, environment, free_addresses, wait_for


@pytest.fixture
def source(start_daemon):
    """The addresses of a fixed list."""
    with start_daemon("--threads", "2") as first, start_daemon("--threads", "2") as second:
        yield [first.address, second.address]


def new_table(source, name="words", dim=8, **options):
    return paramd.EmbeddingTable(source, name, dim, **{"optimizer": paramd.Adam(0.1)} | options)


@pytest.mark.parametrize(
    "options", [{}, {"admit_after": 2}, {"max_age": 5}, {"max_bytes": 40_000}, {"dtype": "bfloat16"}], ids=str
)
def test_it_starts_during_training_and_equals_the_source_once_that_stops(source, options):
    table = train(new_table(source, **options))
    with contextlib.ExitStack() as stack:
        with Load(stepper(table, seed=1), stepper(table, seed=2)) as load:
            follower = stack.enter_context(Follower(source))
            copy = follower.open("words")
            load.wait_for_progress(30)
        wait_until_equal(copy, table)
        assert copy.stats().rows > 100 and copy.state_size == 0 and copy.id == table.id
        wait_for(lambda: copy.stats().step == table.stats().step, "the step")


@pytest.mark.parametrize("max_age", [None, 6])
def test_a_table_on_disk_that_is_larger_than_the_sources_memory(start_daemon, tmp_path, max_age):
    with start_daemon("--state-dir", tmp_path / "state", "--memory-budget", "64MiB") as daemon:
        table = new_table(daemon.address, dim=128, on_disk=True, max_age=max_age)
        for keys in np.arange(60_000).reshape(30, -1):
            table.pull(keys)
        with Follower([daemon.address]) as follower:
            copy = follower.open("words")
            assert copy.stats().rows == 60_000 and not copy.settings.on_disk
            wait_until_equal(copy, train(table, key_count=90_000, batch=2000))


def test_rows_that_die_of_age_go_without_a_sweep(source):
    table = new_table(source, max_age=3)
    table.pull(np.arange(100_000))
    with Follower(source) as follower:
        copy = follower.open("words")
        assert copy.stats().rows == 100_000
        for _ in range(4):
            table.push([7], np.ones((1, 8), np.float32))
        wait_until_equal(copy, table)
        assert copy.export().keys.tolist() == [7]


def test_changes_come_without_a_scan_and_the_lag_is_reported(source):
    table = train(new_table(source))
    with Follower(source) as follower:
        copy = follower.open("words")
        wait_until_equal(copy, train(table, seed=1))
        wait_for(lambda: follower.state()["lag_seconds"] < 0.5, "a low lag")
        assert follower.get("/readyz")[0] == 200
        metrics = follower.get("/metrics")[1]
        for line in ("ready 1\n", "tables 1\n", "scans_total 2\n", "lag_seconds "):
            assert f"\nparamd_follower_{line}" in metrics


def test_it_follows_restores_settings_deletions_and_new_tables(source, tmp_path):
    table = train(new_table(source))
    paramd.save(source, tmp_path / "save")
    with Follower(source) as follower:
        copy = follower.open("words")
        wait_until_equal(copy, train(table, key_count=9000, seed=1))
        paramd.restore(source, tmp_path / "save")
        wait_until_equal(copy, table)

        table.replace(train(new_table(source, "other", seed=99), 2).contents())
        wait_until_equal(copy, table)
        table.configure(admit_after=3)
        wait_until_equal(copy, table)
        assert not copy.pull([-1]).any()

        temporary = table.clone()
        paramd.delete_table(source, "words")
        alone = train(new_table(source[1], "alone", 3))
        wait_until_equal(follower.open("alone"), alone)
        wait_for(lambda: [info.name for info in paramd.list_tables(follower.address)] == ["alone", "other"], "it")
        with pytest.raises(paramd.NotFound, match="deleted"):
            copy.pull([1])
        again = train(new_table(source, dim=5))
        wait_until_equal(follower.open("words"), again)
        del temporary


@pytest.mark.parametrize(("dtype", "error"), [("float16", 2**-11), ("bfloat16", 2**-8), ("int8", 1 / 255)])
def test_chosen_tables_in_fewer_bits(source, dtype, error):
    table, _ = train(new_table(source, dim=64)), train(new_table(source, "other"))
    with Follower(source, "--follow-tables", "words", "--follow-dtype", dtype) as follower:
        copy = follower.open("words")
        rows, expected = copy.export(), table.export()
        assert np.array_equal(rows.keys, expected.keys) and copy.settings.dtype == dtype
        largest = np.abs(expected.values).max(axis=1, keepdims=True)
        assert 0 < (np.abs(rows.values - expected.values) / largest).max() <= error * 1.01
        assert [info.name for info in paramd.list_tables(follower.address)] == ["words"]


def test_it_is_not_ready_until_it_has_caught_up(start_daemon):
    (address,) = free_addresses(1)
    with Follower([address], "--follow-tables", "words") as follower:
        follower.wait_for_trouble(address)
        with start_daemon(address=address):
            follower.wait_for_trouble("has no table 'words'")
            assert follower.get("/readyz")[0] == 503
            with pytest.raises(paramd.Unavailable, match=r"has not caught up yet.*no table 'words'"):
                paramd.EmbeddingTable.open(follower.address, "words", read_only=True, timeout=2)
            table = train(new_table(address))
            wait_until_equal(paramd.EmbeddingTable.open(follower.address, "words", read_only=True), table)
            assert follower.get("/readyz")[0] == 200


def test_a_list_that_lacks_a_daemon_is_named(source):
    train(new_table(source))
    with Follower(source[:1]) as follower:
        follower.wait_for_trouble("only 1 of the 2 shards of the table 'words'")
        assert follower.get("/readyz")[0] == 503


def test_it_resumes_after_either_side_restarts(start_daemon, tmp_path):
    address, own = free_addresses(2)
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(start_daemon("--state-dir", tmp_path / "state", address=address))
        follower = stack.enter_context(Follower([address], "--follow-max-lag", "2s", address=own))
        table = train(new_table(address))
        copy = follower.open("words")
        with Load(stepper(table)) as load:
            load.wait_for_progress()
            daemon.kill()
            wait_for(lambda: follower.get("/readyz")[0] == 503, "the lag to pass its limit")
            stack.enter_context(start_daemon("--state-dir", tmp_path / "state", address=address))
            load.wait_for_progress()
        wait_until_equal(copy, table)
        follower.kill()
        train(table, seed=1)
        stack.enter_context(Follower([address], address=own))
        assert is_equal(copy, table)


def test_it_equals_a_cluster_after_failovers():
    with settled_cluster(3, "--partitions", "6") as cluster, Follower(cluster.addresses[:1]) as follower:
        tables = [train(new_table(cluster.addresses, name, max_age=age)) for name, age in [("a", None), ("b", 20)]]
        copies = [follower.open(table.name) for table in tables]
        for member in cluster.members[:2]:
            with Load(*map(stepper, tables), lambda: copies[0].pull([1, 2])) as load:
                load.wait_for_progress()
                member.kill()
                load.wait_for_progress(10)
            for copy, table in zip(copies, tables):
                wait_until_equal(copy, table)
            member.start()
            cluster.wait_until_settled()
        paramd.delete_table(cluster.addresses, "b")
        wait_until_equal(copies[0], train(tables[0]))
        wait_for(lambda: follower.state()["tables"] == 1, "the deletion")
        assert "has lost" not in follower.log()


def test_a_frozen_follower_holds_nothing_up_and_catches_up(start_daemon):
    with start_daemon("--http", "0") as daemon, Follower([daemon.address]) as follower:
        daemon.http = daemon.wait_for_log(r"status page is at http://(\S+)/")[1]

        def loose_bytes():
            return float(Follower.get(daemon, "/metrics")[1].split('memory_bytes{kind="other"} ')[1].split()[0])

        table, keys = new_table(daemon.address, dim=1), np.arange(500_000)
        table.pull(keys)
        copy = follower.open("words")
        wait_until_equal(copy, table)
        follower.freeze()
        try:
            before = loose_bytes()
            for _ in range(5):
                table.push(keys, np.ones((len(keys), 1), np.float32))
            table.remove(keys[::2])
            assert loose_bytes() < before + 24 * len(keys)
            wait_for(lambda: loose_bytes() < before + len(keys), "the source to free its list")
        finally:
            follower.thaw()
        wait_until_equal(copy, table)


def test_a_source_that_has_lost_its_state_does_not_empty_it(start_daemon):
    (address,) = free_addresses(1)
    with Follower([address]) as follower, Follower([address], "--follow-accept-loss") as accepting:
        with start_daemon(address=address):
            table = train(new_table(address))
            copy, expected = follower.open("words"), table.export()
            wait_until_equal(copy, table)
            accepting.open("words")
        with start_daemon(address=address):
            follower.wait_for_trouble("the source has lost it")
            wait_for(lambda: not accepting.state()["tables"], "the other follower to drop it")
            anew = train(new_table(address), 1)
            wait_until_equal(accepting.open("words"), anew)
            assert np.array_equal(copy.export().values, expected.values)
            assert follower.state()["lost_shards"] == 1 and "goes on serving" in follower.log()

            paramd.delete_table(address, "words")
            table.accept_loss()
            wait_until_equal(copy, train(table, 1))
            wait_for(lambda: "trouble" not in follower.state(), "the trouble to end")


def test_a_source_that_has_gone_back_is_followed_once_it_goes_on(start_daemon, tmp_path):
    (address,) = free_addresses(1)
    flags = ["--state-dir", tmp_path / "state", "--wal", "off"]
    with start_daemon(*flags, address=address):
        table = train(new_table(address))
    with start_daemon(*flags, address=address) as daemon, Follower([address]) as follower:
        copy, expected = follower.open("words"), train(table, seed=1).export()
        wait_until_equal(copy, table)
        daemon.kill()
        with start_daemon(*flags, address=address):
            follower.wait_for_trouble("gone back in time")
            assert np.array_equal(copy.export().values, expected.values)
            wait_until_equal(copy, train(new_table(address), 1))
            assert "the follower goes with it" in follower.log()


def test_with_too_little_memory_it_says_so_and_stays_up(source):
    table, keys = train(new_table(source, dim=256, optimizer=paramd.SGD(0.1))), np.arange(10_000, 100_000)
    with Follower(source, "--memory-budget", "64MiB") as follower:
        copy = follower.open("words")
        for some in keys.reshape(9, -1):
            table.pull(some)
        follower.wait_for_trouble("there is no memory")
        known = table.export().keys.min(keepdims=True)
        np.testing.assert_array_equal(copy.pull(known), table.pull(known, training=False))
        for needs_all_rows in (lambda: copy.pull(keys[-2000:]), copy.export):
            with pytest.raises(paramd.ResourceExhausted, match="could not take all rows"):
                needs_all_rows()
        with Follower(source, "--memory-budget", "64MiB") as late:
            late.wait_for_trouble("there is no memory")
            assert late.get("/readyz")[0] == 503
            table.remove(keys)
            follower.wait_for_scans()
            wait_until_equal(copy, table)
            wait_until_equal(late.open("words"), table)


def test_a_value_beyond_float16_is_named(source):
    new_table(source).assign([1], np.full((1, 8), 1e6, np.float32))
    with Follower(source, "--follow-dtype", "float16") as follower:
        follower.wait_for_trouble("float16")
        assert follower.get("/readyz")[0] == 503


def test_a_row_that_it_could_not_take_comes_from_the_next_follower(source):
    table, too_large = new_table(source), np.full((1, 8), 1e6, np.float32)
    with Follower(source, "--follow-dtype", "float16") as narrow, Follower(source) as wide:
        alone = narrow.open("words")
        table.assign([1], too_large)
        narrow.wait_for_trouble("float16")
        wait_until_equal(wide.open("words"), table)
        both = paramd.EmbeddingTable.open([narrow.address, wide.address], "words", read_only=True)
        np.testing.assert_array_equal(both.pull([1]), too_large)
        table.remove([1])
        narrow.wait_for_scans()
        np.testing.assert_allclose(alone.pull([1]), table.pull([1], training=False), atol=1e-3)


def test_it_serves_a_save_and_then_the_one_that_replaces_it(source, tmp_path):
    table = train(new_table(source, max_age=4, admit_after=2), key_count=600)
    with Follower(None, "--follow-save", tmp_path / "save") as follower:
        follower.wait_for_trouble("save")
        paramd.save(source, tmp_path / "save")
        copy = follower.open("words")
        assert is_equal(copy, table) and copy.state_size == 0
        train(table, seed=1, key_count=600)
        paramd.save(source, tmp_path / "save")
        wait_until_equal(copy, table)


def test_it_serves_a_save_in_s3_as_int8():
    with Minio() as minio:
        bucket = Bucket(minio)
        flags, env, location = ["--s3-root", bucket.url], s3_environment(minio.address), f"{bucket.url}/save"
        with Daemon.alone(*flags, env=env | {"LD_PRELOAD": ""}) as daemon:
            expected = train(new_table(daemon.address)).export()
            paramd.save(daemon.address, location)
        with Follower(None, "--follow-save", location, "--follow-dtype", "int8", *flags, env=env) as follower:
            np.testing.assert_allclose(follower.open("words").pull(expected.keys), expected.values, atol=0.02)


def test_tls_to_the_source(start_daemon, tmp_path):
    cert, key = tmp_path / "cert", tmp_path / "key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ps"
    files = ["-addext", "subjectAltName=DNS:ps.test", "-keyout", key, "-out", cert]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    with start_daemon("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", cert) as daemon:
        tls = paramd.TLS(ca_file=str(cert), cert_file=str(cert), key_file=str(key), server_name="ps.test")
        table = train(new_table(paramd.Client(daemon.address, tls=tls)))
        flags = ["--follow-ca", cert, "--follow-cert", cert, "--follow-key", key, "--follow-server-name", "ps.test"]
        with Follower([daemon.address], *flags) as follower, Follower([daemon.address]) as plain:
            wait_until_equal(follower.open("words"), table)
            plain.wait_for_trouble(daemon.address)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--follow 127.0.0.1:1 --follow-save a", "not both"),
        ("--follow 127.0.0.1:1 --etcd 127.0.0.1:2", "no --etcd"),
        ("--follow 127.0.0.1:1 --state-dir a", "keeps no state"),
        ("--follow 127.0.0.1:x", "--follow"),
        ("--follow-dtype int8", "need --follow"),
        ("--follow 127.0.0.1:1 --follow-cert a", "both --follow-cert and --follow-key"),
    ],
)
def test_settings_that_cannot_work(flags, words):
    command = [PARAMD, "--listen", "127.0.0.1:0", "--check-config", *flags.split()]
    run = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert run.returncode == 2 and words in run.stderr
