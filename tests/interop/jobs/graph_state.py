"""The jobs of graph_jobs.py about what a ps keeps: checkpoints, tables, sessions' state and tensors."""

import base64
import concurrent.futures
import gzip
import os
import tempfile
import zlib

import numpy as np
import tensorflow.compat.v1 as tf
from job_support import (
    SEED,
    VARIABLE_KINDS,
    check,
    outcome,
    plain,
)


def checkpoint(cluster):
    """Saver: sharded save, restore, repartitioning, exchange with a local session"""

    def build(partitions):
        tf.set_random_seed(SEED)
        table = tf.get_variable(
            "table",
            [10, 3],
            initializer=tf.random_normal_initializer(),
            partitioner=tf.fixed_size_partitioner(partitions),
        )
        tensors = {"table": tf.convert_to_tensor(table)}
        for name, value, use_resource in (
            ("float64", np.arange(6.0).reshape(2, 3), True),
            ("int32", np.int32([1, -2]), False),
            ("int64", np.int64(2**40), True),
            ("bool", [True, False], True),
            ("string", ["", "alpha", "b" * 200], False),
        ):
            tensors[name] = tf.Variable(value, name=name, use_resource=use_resource)
        return table, tensors

    result = {}
    with tempfile.TemporaryDirectory(dir=cluster.directory) as directory:
        sharded, single, local = (os.path.join(directory, n) for n in ("sharded", "single", "local"))
        with cluster.graph(), cluster.session() as session:
            table, tensors = build(partitions=3)
            saver = tf.train.Saver(sharded=True)
            session.run(tf.global_variables_initializer())
            session.run([tf.assign_add(part, tf.ones(part.shape)) for part in table])
            session.run(tensors["int64"].assign_add(1))
            saved = plain(session.run(tensors))
            saver.save(session, sharded, write_meta_graph=False)
            tf.train.Saver().save(session, single, write_meta_graph=False)
            result["files"] = sorted(os.listdir(directory))
            for prefix in (sharded, single):
                reader = tf.train.load_checkpoint(prefix)
                check(
                    {name: plain(reader.get_tensor(name)) for name in tensors} == saved,
                    "checkpoint files differ from the variables",
                )
            session.run(tf.global_variables_initializer())
            reinitialised = plain(session.run(tensors))
            check(reinitialised != saved, "initialising again changed nothing")
            saver.restore(session, sharded)
            check(plain(session.run(tensors)) == saved, "restored values differ")
            result["missing_file"] = outcome(
                session, saver.saver_def.restore_op_name, {saver.saver_def.filename_tensor_name: local}
            )

        with tf.Graph().as_default(), tf.Session() as session:
            build(partitions=4)
            saver = tf.train.Saver()
            saver.restore(session, sharded)
            saver.save(session, local, write_meta_graph=False)

        tf.Session.reset(cluster.target)
        with cluster.graph(), cluster.session() as session:
            _, tensors = build(partitions=2)
            tf.train.Saver(sharded=True).restore(session, local)
            check(plain(session.run(tensors)) == saved, "repartitioned values differ")
            saver = tf.train.Saver([tf.Variable(0.0, name="absent")], sharded=True)
            result["missing_key"] = outcome(
                session, saver.saver_def.restore_op_name, {saver.saver_def.filename_tensor_name: local}
            )
    return {**result, "variables": saved, "reinitialised_table": reinitialised["table"]}


def tables(cluster):
    """hash tables and a FIFOQueue barrier on the ps"""
    result = {}
    with cluster.graph(), tempfile.TemporaryDirectory(dir=cluster.directory) as directory:
        vocabulary_file = os.path.join(directory, "vocabulary.txt")
        with open(vocabulary_file, "w") as file:
            file.write("red\ngreen\nblue\n")
        words = tf.placeholder(tf.string, [None])
        ids = tf.placeholder(tf.int64, [None])
        with tf.device(cluster.first_ps):
            static = tf.lookup.StaticHashTable(
                tf.lookup.KeyValueTensorInitializer(["red", "blue"], np.int64([10, 30])), default_value=-1
            )
            from_file = tf.lookup.StaticHashTable(
                tf.lookup.TextFileInitializer(
                    vocabulary_file,
                    tf.string,
                    tf.lookup.TextFileIndex.WHOLE_LINE,
                    tf.int64,
                    tf.lookup.TextFileIndex.LINE_NUMBER,
                ),
                default_value=-1,
            )
            arrivals = tf.FIFOQueue(2, tf.int32, shapes=[[]], shared_name="arrivals")
            releases = tf.FIFOQueue(2, tf.string, shapes=[[]], shared_name="releases")
        with tf.device(cluster.last_ps):
            counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0, name="counts")
            vectors = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.5, -0.5], name="vectors")
        count = counts.insert(words, counts.lookup(words) + 1)
        decay = vectors.insert(ids, vectors.lookup(ids) * 0.5 + 1)
        saver = tf.train.Saver(sharded=True)

        def contents(session):
            # The order of exported entries is unspecified.
            return [sorted(zip(*plain(session.run(table.export())))) for table in (counts, vectors)]

        with cluster.session() as session:
            session.run(tf.tables_initializer())
            result["static"] = session.run(
                [static.lookup(words), from_file.lookup(words), static.size(), from_file.size()],
                {words: ["blue", "", "green", "red"]},
            )
            for n in range(4):
                session.run([count, decay], {words: ["a", "b", "c", ""][n:], ids: [n, -(2**40)]})
            saved = result["mutable"] = contents(session)
            prefix = saver.save(session, os.path.join(directory, "tables"), write_meta_graph=False)
            session.run([counts.remove(words), vectors.insert(ids, [[9.0, 9.0]])], {words: ["a", "absent"], ids: [99]})
            result["sizes_after_edit"] = session.run([counts.size(), vectors.size()])
            saver.restore(session, prefix)
            check(contents(session) == saved, "restored tables differ")

            def pass_barrier(graph, arrive, leave):
                with tf.Session(cluster.target, graph) as own_session:
                    own_session.run(arrive)
                    return own_session.run(leave)

            arrive = [arrivals.enqueue(n) for n in range(3)]  # One more than the capacity.
            leave, gather = releases.dequeue(), arrivals.dequeue_many(3)
            release = releases.enqueue_many([["go"] * 3])
            with concurrent.futures.ThreadPoolExecutor(3) as pool:
                waiting = [pool.submit(pass_barrier, session.graph, op, leave) for op in arrive]
                result["arrived"] = sorted(session.run(gather))
                check(not any(future.done() for future in waiting), "the barrier did not block")
                session.run(release)
                result["released"] = [future.result() for future in waiting]
            session.run(arrivals.enqueue(5))
            session.run(arrivals.close())
            result["closed_queue"] = [
                outcome(session, op)
                for op in (arrivals.size(), arrivals.is_closed(), arrivals.dequeue_up_to(2), arrivals.dequeue())
            ]
    return result


def sessions(cluster):
    """state shared between sessions, isolation, containers, ClusterSpec propagation, partial_run"""

    def propagated(share):
        """Reaches the same tasks under job names that none of them was started with."""
        renamed = tf.train.ClusterSpec(
            {"store": cluster.spec.job_tasks("ps"), "trainer": cluster.spec.job_tasks("worker")}
        )
        with tf.Graph().as_default():
            with tf.device("/job:store/task:0"):
                variable = tf.Variable(5.0, name="ref", use_resource=False)
            with tf.device("/job:trainer/task:0"):
                amount = tf.placeholder(tf.float32, [])
            with cluster.session(
                cluster_def=renamed.as_cluster_def(),
                experimental={"share_session_state_in_clusterspec_propagation": share},
            ) as session:
                was_ready = session.run(tf.is_variable_initialized(variable))
                if not was_ready:
                    session.run(variable.initializer)
                return was_ready, session.run(variable.assign_add(amount), {amount: 10})

    result = {}
    tf.Session.reset(cluster.target, ["experiment"])
    with cluster.graph():
        variables = [
            tf.Variable(1.0, name=kind, use_resource=use_resource) for kind, use_resource in VARIABLE_KINDS.items()
        ]
        with tf.container("experiment"):
            variables.append(tf.Variable(2.0, name="contained", use_resource=True))
        initialise = tf.global_variables_initializer()
        ready = [tf.is_variable_initialized(variable) for variable in variables]
        amount = tf.placeholder(tf.float32, [])
        increase = [tf.assign_add(variable, amount) for variable in variables]

        with cluster.session() as session:
            result["ps_devices"] = sorted(
                device.name
                for device in session.list_devices()
                if device.name.startswith("/job:ps") and device.device_type != "XLA_CPU"  # which 1.14 has
            )
            session.run(initialise)
        with cluster.session(isolate_session_state=True) as session:
            result["isolated_ready"] = session.run(ready)
            session.run(initialise)
            result["isolated_values"] = session.run(increase, {amount: 100})
        result["propagated"] = {"private": propagated(share=False), "shared": propagated(share=True)}
        with cluster.session() as session:
            result["shared_values"] = session.run(variables)
        for containers in (["experiment"], []):
            tf.Session.reset(cluster.target, containers)
            with cluster.session() as session:
                result[f"ready_after_reset_{containers}"] = session.run(ready)

        with tf.device(cluster.first_ps):
            first, second = tf.placeholder(tf.float32, []), tf.placeholder(tf.float32, [])
            early = variables[0] + first
            late = early * second
        with cluster.session() as session:
            session.run(initialise)
            handle = session.partial_run_setup([early, late], [first, second])
            result["partial_run"] = [
                session.partial_run(handle, early, {first: 2}),
                session.partial_run(handle, late, {second: 5}),
            ]
    return result


def tensors(cluster):
    """round trips through ps variables: data types, empty and large tensors, constants"""
    numbers = np.array([[0, 1, 2], [100, 100, 100]])
    samples = {
        dtype.name: numbers.astype(dtype.as_numpy_dtype)
        for dtype in (
            tf.float16,
            tf.bfloat16,
            tf.float32,
            tf.float64,
            tf.int8,
            tf.int16,
            tf.int32,
            tf.int64,
            tf.uint8,
            tf.uint16,
            tf.uint32,
            tf.uint64,
            tf.bool,
            tf.complex64,
            tf.complex128,
        )
    }
    samples.update(
        string=np.array([b"", b"\x00\xff", b"x" * 300], object),
        scalar=np.int32(-5),
        negative_zero=np.float32(-0.0),
        empty=np.zeros((0, 3), np.float32),
        repeated_tail=np.float32([1, 2] + [3] * 200),
        zeros=np.zeros(200, np.float32),
        large=np.arange(1_500_000, dtype=np.float32),
    )

    def checksum(array):
        array = np.asarray(array, object if isinstance(array, bytes) else None)
        data = b"|".join(array.ravel()) if array.dtype == object else array.tobytes()
        return [array.shape, zlib.crc32(data)]

    with cluster.graph(), cluster.session() as session:
        feeds, fetches = {}, {}
        for name, sample in samples.items():
            dtype = tf.as_dtype(sample.dtype)
            variable = tf.Variable(sample, dtype=dtype, name=name, use_resource=True)
            from_worker = tf.placeholder(dtype)
            with tf.device(variable.device):
                fed_on_ps = tf.placeholder(dtype)
            feeds.update({from_worker: sample, fed_on_ps: sample})
            for route, fetch in (
                ("constant", variable),
                ("pulled", tf.identity(variable)),
                ("pushed", variable.assign(from_worker)),
                ("fed", variable.assign(fed_on_ps)),
            ):
                fetches.setdefault(route, {})[name] = fetch
        session.run(tf.global_variables_initializer())
        expected = {name: checksum(sample) for name, sample in samples.items()}
        for route, route_fetches in fetches.items():
            for name, value in session.run(route_fetches, feeds).items():
                check(checksum(value) == expected[name], f"{name} changed when {route}")
    return {"crc32": expected}


def pretrained(cluster):
    """Initialisers that load rows from files, which they do on their variable's ps"""
    rows = np.arange(12, dtype=np.float32).reshape(4, 3) / 4
    lines = [",".join(map(str, row)) for row in rows]
    files = {
        "rows.npy.gz": gzip.compress(bytes(128) + rows.tobytes()),
        "rows.pb": tf.make_tensor_proto(rows).SerializeToString(),
        "rows.b64": base64.urlsafe_b64encode(rows.tobytes()) + b"\r\n",
        "excel.csv": "".join(f"{line}\r\n" for line in ["a,b,c", *lines]).encode("utf-8-sig"),
        "glove.txt": "".join(f"wörd {line.replace(',', ' ')}\n" for line in lines).encode(),
        **{f"part-{index}": row.tobytes() for index, row in enumerate(rows)},
    }

    def lines_of(path):
        return tf.strings.strip(tf.strings.split([tf.strings.strip(tf.io.read_file(path))], "\n").values)

    def from_gzip(path):
        return tf.io.decode_raw(
            tf.strings.substr(tf.io.decode_compressed(tf.io.read_file(path), "GZIP"), 128, -1), "float"
        )

    def from_words(path):
        fields = tf.strings.split(lines_of(path), result_type="RaggedTensor")
        return tf.strings.to_number(fields[:, 1:].to_tensor())

    def from_parts(pattern):
        parts = tf.map_fn(tf.io.read_file, tf.io.matching_files(pattern))
        return tf.raw_ops.DecodePaddedRaw(input_bytes=parts, fixed_length=12, out_type=tf.float32)

    loaders = {
        "rows.npy.gz": from_gzip,
        "rows.pb": lambda path: tf.io.parse_tensor(tf.io.read_file(path), "float"),
        "rows.b64": lambda path: tf.io.decode_raw(tf.io.decode_base64(lines_of(path)), "float"),
        "excel.csv": lambda path: tf.stack(tf.io.decode_csv(lines_of(path)[1:], [0.0] * 3), 1),
        "glove.txt": from_words,
        "part-*": from_parts,
    }
    with tempfile.TemporaryDirectory(dir=cluster.directory) as folder, tf.Graph().as_default():
        for name, content in files.items():
            with open(os.path.join(folder, name), "wb") as file:
                file.write(content)

        def variable(name):
            return tf.Variable(lambda: tf.reshape(loaders[name](os.path.join(folder, name)), rows.shape))

        with tf.device("/job:ps/task:0"):
            variables = {name: variable(name) for name in loaders}
        with tf.Session(cluster.target) as session:
            session.run(tf.global_variables_initializer())
            loaded = session.run(variables)
    check(all((value == rows).all() for value in loaded.values()), "the rows are those in the files")
    return loaded
