"""Takes the manual's picture of the status page, while one TensorFlow worker trains and another is missing.

make screenshot ARGS="[FILE [light|dark]]"
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import tensorflow as tf

from harness.browser import Browser
from harness.observed import Observed, repeating
from harness.tasks import free_addresses, task_flags

v1 = tf.compat.v1
SECONDS, WIDTH = 31, 1400


def model():
    def variable(name, shape):
        return v1.get_variable(name, shape, initializer=v1.random_normal_initializer(stddev=0.05), use_resource=True)

    def embed(name, rows, per_example):
        ids = tf.random.uniform([256, per_example], maxval=rows, dtype=tf.int64)
        return tf.reduce_mean(tf.nn.embedding_lookup(variable(name, [rows, 32]), ids), 1)

    features = tf.concat([embed("users/embedding", 1_000_000, 1), embed("items/embedding", 200_000, 8)], 1)
    loss = tf.nn.l2_loss(tf.tanh(features @ variable("tower/kernel", [64, 64])))
    return v1.train.AdagradOptimizer(0.01).minimize(loss)


def main(path="docs/status-page.png", scheme="light"):
    ps_address, *workers = free_addresses(3)
    cluster = {"ps": [ps_address], "worker": workers}
    with (
        tempfile.TemporaryDirectory() as state_dir,
        Observed(*task_flags(cluster), "--state-dir", state_dir) as ps,
        Browser(WIDTH) as browser,
        contextlib.ExitStack() as stack,
    ):
        worker = tf.distribute.Server(cluster, job_name="worker", task_index=0)
        with tf.Graph().as_default():
            with v1.device(v1.train.replica_device_setter(cluster=cluster, worker_device="/job:worker/task:0")):
                train = model()
            config = v1.ConfigProto(device_filters=["/job:ps", "/job:worker/task:0"])
            session = stack.enter_context(contextlib.closing(v1.Session(worker.target, config=config)))
            session.run(v1.global_variables_initializer())
        ps.ctl("snapshot")
        graph = ps.worker.graph()
        missing = type(graph.device)(name="/job:worker/replica:0/task:1/device:CPU:0", incarnation=0x5D1C0A97E3B24F68)
        graph.receive("edge_41_gradients/tower/MatMul", sender=missing, name="gradients/tower/MatMul_S17")
        stack.callback(ps.worker.start_run(ps.worker.register(graph), timeout=600).cancel)

        browser.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        with repeating(session.make_callable(train)):
            browser.call("Page.navigate", url=f"http://{ps.http}/")
            time.sleep(SECONDS - 1.5)
            browser.resize(WIDTH, browser.evaluate("document.documentElement.scrollHeight"))
            Path(path).write_bytes(browser.screenshot())


if __name__ == "__main__":
    main(*sys.argv[1:])
