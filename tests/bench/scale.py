"""How paramd's cost and memory change with steps, sessions and workers. Run it with `make bench-scale`."""

import concurrent.futures
import contextlib
import time

import tensorflow as tf

from harness.tasks import Daemon, Stock, free_addresses
from harness.worker import Worker

v1 = tf.compat.v1
v1.logging.set_verbosity(v1.logging.ERROR)
TABLE_SHAPE = [1 << 22, 64]  # 1 GiB


def placed(cluster, task):
    return v1.device(v1.train.replica_device_setter(cluster=cluster, worker_device=f"/job:worker/task:{task}"))


def start_up():
    started = time.monotonic()
    with Daemon.alone() as ps:
        seconds = time.monotonic() - started
        Worker(ps.address)
        print(f"listening after {seconds * 1000:.0f} ms, idle at {ps.memory_mb():.1f} MB")


def again_if_repeated(action):
    """A stock master's request ids can repeat in so many steps. Its own worker refuses those too."""
    try:
        action()
    except tf.errors.AbortedError as error:
        if "RunGraph (Worker) request was received twice" not in error.message:
            raise
        action()


def steps_and_sessions():
    ps_address, worker_address = free_addresses(2)
    cluster = {"ps": [ps_address], "worker": [worker_address]}
    target = tf.distribute.Server(cluster, job_name="worker").target
    with Daemon.in_cluster(cluster) as ps, tf.Graph().as_default(), placed(cluster, 0):
        total = tf.Variable(0.0)
        step = total.assign_add(1.0)

        def in_new_session():
            with v1.Session(target) as session:
                session.run(step)

        with v1.Session(target) as session:
            session.run(total.initializer)
            for name, count, action in (
                ("steps", 100_000, session.make_callable(step)),
                ("sessions", 1000, in_new_session),
            ):
                sizes = []
                for _ in range(5):
                    for _ in range(count // 5):
                        again_if_repeated(action)
                    sizes.append(f"{ps.memory_mb():.1f}")
                print(f"MB after each fifth of {count} {name}:", *sizes)


def trainer(cluster, task, use_resource):
    with tf.Graph().as_default(), placed(cluster, task):
        table = v1.get_variable("table", TABLE_SHAPE, initializer=v1.ones_initializer(), use_resource=use_resource)
        ids = tf.random.uniform([4096], maxval=TABLE_SHAPE[0], dtype=tf.int64)
        step = v1.train.GradientDescentOptimizer(0.1).minimize(tf.nn.l2_loss(tf.nn.embedding_lookup(table, ids)))
        session = v1.Session(f"grpc://{cluster['worker'][task]}")
        if task == 0:
            session.run(table.initializer)
    return session, step


def train(session, step, seconds=3):
    steps, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        session.run(step)
        steps += 1
    return steps


def workers_on_one_table():
    ps_address, *workers = free_addresses(5)
    cluster = {"ps": [ps_address], "worker": workers}
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(4) as pool:
        for task in range(4):
            stack.enter_context(Stock(cluster, "worker", task))
        for kind in ("ref", "resource"):
            with Daemon.in_cluster(cluster) as ps:
                trainers = [trainer(cluster, task, kind == "resource") for task in range(4)]
                for count in (1, 4, 1, 4):
                    before = ps.cpu_seconds()
                    steps = sum(pool.map(lambda pair: train(*pair), trainers[:count]))
                    cost = (ps.cpu_seconds() - before) / steps * 1e6
                    print(f"1 GiB {kind} table, {count} workers: {cost:.0f} us, peak {ps.memory_mb('VmHWM'):.0f} MB")
                for session, _ in trainers:
                    session.close()


if __name__ == "__main__":
    start_up()
    workers_on_one_table()
    steps_and_sessions()
