"""The ops that name files, with s3:// paths, against a real S3 server."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from harness.checkpoints import Table, merge, reset_peak_memory, restore, save
from harness.differential import Case, Op, disagreement, outcome
from harness.files import matching_files, read_file
from harness.s3 import KEY_ID, MIB, SECRET, Proxy, s3_daemon, s3_environment
from harness.tasks import PARAMD, ROOT, SANITIZED, Daemon, environment, on_a_system_that_trusts
from harness.worker import Worker, fails_with

VALUES = {
    "floats": np.random.default_rng(1).random((600, 500), np.float32),
    "strings": np.array([b"", b"a", b"b" * 300_000], object),
    "step": np.int64(7),
}
DTYPES = [tf.float32, tf.string, tf.int64]


@pytest.fixture
def ps(bucket, proxy, tmp_path):
    with s3_daemon(proxy.address, f"{bucket.url}/jobs", "--file-root", tmp_path) as task:
        yield Worker(task.address)


def test_stock_reads_what_was_saved_and_the_reverse(ps, stock, bucket, tmp_path):
    save(ps, f"{bucket.url}/jobs/a", [*VALUES], VALUES.values())
    assert bucket.names() == ["jobs/a.data-00000-of-00001", "jobs/a.index"]
    save(stock, tmp_path / "b", [*VALUES], VALUES.values())
    for suffix in (".index", ".data-00000-of-00001"):
        (tmp_path / f"a{suffix}").write_bytes(bucket.get(f"jobs/a{suffix}"))
        bucket.put(f"jobs/b{suffix}", (tmp_path / f"b{suffix}").read_bytes())
    for reader, prefix in [(stock, tmp_path / "a"), (ps, f"{bucket.url}/jobs/b")]:
        np.testing.assert_equal(restore(reader, prefix, [*VALUES], DTYPES), [*VALUES.values()])
    (part,) = restore(ps, f"{bucket.url}/jobs/a", ["floats"], [tf.float32], ["600 500 100,300:7,9"])
    np.testing.assert_equal(part, VALUES["floats"][100:400, 7:16])


def test_a_sharded_save_is_merged_and_tidied_up(ps, bucket):
    folder = f"{bucket.url}/jobs/lr=0.1 é+"
    for turn in range(2):  # The second replaces the first.
        bucket.put("jobs/lr=0.1 é+/c_temp/", b"")  # TensorFlow's stand-in for a folder
        parts = [f"{folder}/c_temp/part-{index}" for index in range(3)]
        for index in range(2):
            save(ps, parts[index], ["t"], [np.int32([turn, index])], [f"4 {2 * index},2"])
        merge(ps, parts, f"{folder}/c", allow_missing_files=True)
        suffixes = ["data-00000-of-00002", "data-00001-of-00002", "index"]
        assert bucket.names() == [f"jobs/lr=0.1 é+/c.{suffix}" for suffix in suffixes]
        assert restore(ps, f"{folder}/c", ["t"], [tf.int32])[0].tolist() == [turn, 0, turn, 1]
    merge(ps, [f"{folder}/c"], f"{folder}/c")
    assert restore(ps, f"{folder}/c", ["t"], [tf.int32])[0].tolist() == [1, 0, 1, 1]


def test_a_large_table_is_streamed_within_a_tight_budget_and_copied_in_parts(bucket, proxy):
    rows = 72 * 1024  # of 1 KiB
    marked = [0, 8191, 8192, 65535, 65536, rows - 1]
    with s3_daemon(proxy.address, bucket.url, "--memory-budget", "96M") as task:
        ps = Worker(task.address)
        table = Table(ps, [rows, 256])
        for index, row in enumerate(marked):
            ps.run_once(table.adding_to_rows([row], index + 1.0))
        before = reset_peak_memory(task)
        ps.run_once(table.saving(f"{bucket.url}/part"))
        assert SANITIZED or task.memory_mb("VmHWM") - before < 24
        merge(ps, [f"{bucket.url}/part"], f"{bucket.url}/c")
        assert (proxy.count("UploadPart"), proxy.count("UploadPartCopy")) == (9, 2)
        ps.run_once(table.filling(0.0, shape=[1]))
        ps.run_once(table.restoring(f"{bucket.url}/c"))
        assert table.rows([*marked, 1]).tolist() == [[value] * 256 for value in (2, 3, 4, 5, 6, 7, 1)]


def test_many_small_tensors_take_few_requests_and_connections(ps, bucket, proxy):
    names = [f"t{index:03}" for index in range(300)]
    values = [np.full(1000, index, np.float32) for index in range(300)]
    save(ps, f"{bucket.url}/jobs/c", names, values)
    proxy.seen.clear()
    np.testing.assert_equal(restore(ps, f"{bucket.url}/jobs/c", names, [tf.float32] * 300), values)
    assert len(proxy.seen) <= 7 and proxy.connections == 1


def test_saves_and_restores_side_by_side(ps, bucket):
    def round_trip(number):
        save(ps, f"{bucket.url}/jobs/{number}", ["t"], [VALUES["floats"] + number])
        (value,) = restore(ps, f"{bucket.url}/jobs/{number}", ["t"], [tf.float32])
        np.testing.assert_equal(value, VALUES["floats"] + number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(round_trip, range(12)))


def test_objects_are_found_and_read_whole(ps, bucket):
    objects = {"jobs/a/part-0": b"", "jobs/a/part-1": VALUES["floats"].tobytes(), "jobs/b": b"b", "jobs2/c": b"secret"}
    for key, content in objects.items():
        bucket.put(key, content)
    parts = ["jobs/a/part-0", "jobs/a/part-1"]
    matches = {"*/part-?": parts, "*": ["jobs/a", "jobs/b"], "a": ["jobs/a"], "b": ["jobs/b"], "c": [], "c/*": []}
    for pattern, keys in matches.items():
        assert matching_files(ps, f"{bucket.url}/jobs/{pattern}") == [f"{bucket.url}/{key}" for key in keys]
    for key in parts:
        assert read_file(ps, f"{bucket.url}/{key}") == objects[key]
    with fails_with("NOT_FOUND", "jobs/c"):
        read_file(ps, f"{bucket.url}/jobs/c")
    for outside in ("jobs2/c", "jobs/../jobs2/c", "jobs*/c", "*"):
        for attempt in (read_file, matching_files):
            with fails_with("PERMISSION_DENIED", "--s3-root"):
                attempt(ps, f"{bucket.url}/{outside}")


def test_vocabularies_and_warm_starts(ps, stock, bucket, tmp_path):
    texts = {
        "new": "".join(f"word{index}\n" for index in range(60_000)),
        "old": "word7\nother\nword59999\n",
        "counts": "".join(f"word,{index}\n" for index in range(1, 11)),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        bucket.put(f"jobs/{name}", text.encode())

    def outcomes(worker, folder):
        save(worker, f"{folder}/c", ["t"], [VALUES["floats"]])
        sampler = {"num_true": 1, "num_sampled": 5, "unique": False, "range_max": 10, "seed": 1}
        rows, nothing = np.int64([599, 3]), np.int64([])
        cases = {
            "GenerateVocabRemapping": Case(f"{folder}/new", f"{folder}/old", new_vocab_offset=0, num_new_vocab=60_000),
            "LoadAndRemapMatrix": Case(f"{folder}/c", "t", rows, nothing, np.float32([]), num_rows=2, num_cols=500),
            "FixedUnigramCandidateSampler": Case(np.int64([[1]]), vocab_file=f"{folder}/counts", **sampler),
        }
        return [outcome(worker, Op(name), case) for name, case in cases.items()]

    for expected, actual in zip(outcomes(stock, tmp_path), outcomes(ps, f"{bucket.url}/jobs")):
        assert not isinstance(expected, str) and disagreement(expected, actual) is None

    graph = ps.graph()
    table = graph.add("HashTableV2", key_dtype=tf.string, value_dtype=tf.int64)
    path = graph.const(f"{bucket.url}/jobs/new")
    filled = graph.add("InitializeTableFromTextFileV2", table, path, key_index=-2, value_index=-1)
    inputs = table, graph.const("word59999"), graph.const(np.int64(-1)), f"^{filled}"
    graph.send(graph.add("LookupTableFindV2", *inputs, Tin=tf.string, Tout=tf.int64), "id", tf.int64)
    assert ps.run_once(graph, fetches=["id"])["id"] == 59999


def test_errors_are_those_of_files(ps, bucket, tmp_path):
    prefix, shard = f"{bucket.url}/jobs/c", "jobs/c.data-00000-of-00001"
    with fails_with("NOT_FOUND", f"{prefix}.index", "NoSuchKey"):
        restore(ps, prefix, ["t"], [tf.int32])
    with fails_with("INVALID_ARGUMENT", f"{prefix}.index"):
        merge(ps, [prefix], f"{prefix}2")
    save(ps, prefix, ["t"], [np.int32([1, 2])])
    with fails_with("UNIMPLEMENTED", "one is on the disk"):
        merge(ps, [prefix], tmp_path / "c")
    for damaged, code in [(bytes(8), "DATA_LOSS"), (b"", "OUT_OF_RANGE")]:
        bucket.put(shard, damaged)
        with fails_with(code, shard):
            restore(ps, prefix, ["t"], [tf.int32])


# ---- What is allowed, and as whom ----


def save_one(task, prefix):
    save(Worker(task.address), prefix, ["t"], [1])


def test_nothing_outside_the_roots_is_asked_for(ps, bucket, proxy):
    for key in ("c", "jobs", "jobs2/c", "jobs/../c"):
        with fails_with("PERMISSION_DENIED", "--s3-root"):
            save(ps, f"{bucket.url}/{key}", ["t"], [1])
        with fails_with("PERMISSION_DENIED", "--s3-root"):
            merge(ps, [f"{bucket.url}/{key}"], f"{bucket.url}/jobs/c")
    with Daemon.alone(env=s3_environment(proxy.address)) as task:
        with fails_with("PERMISSION_DENIED", "--s3-root"):
            save_one(task, f"{bucket.url}/jobs/c")
        with open(f"/proc/{task.process.pid}/maps") as maps:
            assert "libcurl" not in maps.read()
    assert proxy.connections == 0


def test_local_files_then_need_a_file_root(bucket, tmp_path):
    with s3_daemon(bucket.minio.address, bucket.url) as task, fails_with("PERMISSION_DENIED", "--file-root"):
        save_one(task, tmp_path / "c")


def test_a_missing_bucket_and_a_wrong_secret(bucket):
    with s3_daemon(bucket.minio.address, "s3://absent") as task, fails_with("NOT_FOUND", "NoSuchBucket"):
        save_one(task, "s3://absent/c")
    with (
        s3_daemon(bucket.minio.address, bucket.url, AWS_SECRET_ACCESS_KEY="wrong") as task,
        fails_with("PERMISSION_DENIED", "SignatureDoesNotMatch"),
    ):
        save_one(task, f"{bucket.url}/c")


def test_bad_settings_stop_the_start(proxy):
    def start(root, **variables):
        command = [PARAMD, "--listen", "127.0.0.1:0", "--s3-root", root]
        settings = environment(**s3_environment(proxy.address, **variables))
        done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=60)
        return done.returncode, done.stderr

    code, log = start("bucket/jobs")
    assert code == 2 and "--s3-root: 'bucket/jobs' is not of the form" in log
    code, log = start("s3://bucket", AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    assert code == 1 and "no credentials" in log


def test_credentials_in_a_file_can_be_renewed(bucket, tmp_path):
    path = tmp_path / "credentials"
    path.write_text("[job]\naws_access_key_id = stale\naws_secret_access_key = stale\n")
    variables = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_SHARED_CREDENTIALS_FILE": str(path)}
    with s3_daemon(bucket.minio.address, bucket.url, "--file-root", tmp_path, AWS_PROFILE="job", **variables) as task:
        assert "clients can read and replace S3's credentials" in task.log()
        with fails_with("PERMISSION_DENIED", "credentials for S3"):
            read_file(Worker(task.address), path)
        with fails_with("PERMISSION_DENIED", "InvalidAccessKeyId"):
            save_one(task, f"{bucket.url}/c")
        path.write_text(f"[job]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n")
        save_one(task, f"{bucket.url}/c")


def test_https_checks_the_certificate(bucket, tmp_path):
    subprocess.run([ROOT / "deploy/install-packages", "tls-tests"], check=True)
    pem = tmp_path / "server.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=s3 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    with Proxy(bucket.minio.address, pem) as proxy:
        with (
            s3_daemon(proxy.address, bucket.url, S3_USE_HTTPS="") as task,
            fails_with("FAILED_PRECONDITION", "certificate", "AWS_CA_BUNDLE"),
        ):
            save_one(task, f"{bucket.url}/c")
        assert not proxy.seen
        for trust in ({"AWS_CA_BUNDLE": str(pem)}, {"S3_VERIFY_SSL": "0"}):
            with s3_daemon(proxy.address, bucket.url, S3_USE_HTTPS="", **trust) as task:
                save(Worker(task.address), f"{bucket.url}/c", ["t"], [np.ones(2 * MIB, np.uint8)])
        env = s3_environment(proxy.address, S3_USE_HTTPS="")
        with Daemon.alone("--s3-root", bucket.url, env=env, wrapper=on_a_system_that_trusts(pem)) as task:
            save_one(task, f"{bucket.url}/c")
