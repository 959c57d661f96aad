"""Tables in the checkpoints of distributed jobs."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import paramd.tensorflow as ptf
from harness.tasks import BUILD, ROOT, Daemon, Process, environment, free_addresses

JOB_ENVIRONMENT = {"PYTHONPATH": str(ROOT / "client/python"), "PARAMD_BUILD": str(BUILD)}


def test_mirrored_workers_restore_a_table_once(new_table, daemons, tmp_path):
    table = new_table(1)
    tf.train.Checkpoint(items=ptf.TableState(table)).write(tmp_path / "empty")
    cluster = {"worker": free_addresses(2)}
    command = [
        sys.executable,
        "-B",
        Path(__file__).with_name("strategy_job.py"),
        ",".join(daemons),
        table.name,
        tmp_path,
    ]
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}}) for rank in range(2)]
    workers = [Process(command, JOB_ENVIRONMENT | {"TF_CONFIG": config}) for config in configs]
    try:
        for worker in workers:
            assert worker.process.wait(240) == 0, worker.log()
    finally:
        for worker in workers:
            worker.kill()
    assert (table.export().keys.tolist(), table.stats().step) == ([10, 11], 2)


# Its worker is a task within this process, and the checkpoint's files are merged on the ps.
COORDINATOR = """
import json, sys
import tensorflow as tf
import paramd, paramd.tensorflow as ptf
from paramd import _contents
from paramd.tensorflow import _stored_rows

_contents._PAGE_BYTES = _stored_rows._FILE_BYTES = 100
cluster, daemons, name, folder = sys.argv[1:]
cluster = tf.train.ClusterSpec(json.loads(cluster))
worker = tf.distribute.Server(cluster, job_name="worker", protocol="grpc")
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
table = paramd.EmbeddingTable.open(daemons, name)
with strategy.scope():
    checkpoint = tf.train.Checkpoint(items=ptf.TableState(table), steps=tf.Variable(0, dtype=tf.int64))

@tf.function
def step():
    ptf.push([table], [tf.reshape(checkpoint.steps.assign_add(1), [1])], [[[1.0]]], [1.0])

def train():
    coordinator.schedule(step)
    coordinator.join()

manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=1)
for _ in range(2):
    train()
    manager.save()
train()
train()
manager.restore_or_initialize()
train()
"""


def test_a_coordinator_restores_a_table_that_its_workers_use(new_table, daemons, tmp_path):
    table = new_table(1)
    table.assign(range(100, 150), np.ones((50, 1)))
    cluster = dict(zip(("ps", "worker"), ([address] for address in free_addresses(2))))
    command = [sys.executable, "-B", "-c", COORDINATOR, json.dumps(cluster), ",".join(daemons), table.name, tmp_path]
    with Daemon.in_cluster(cluster):
        done = subprocess.run(command, env=environment(**JOB_ENVIRONMENT), capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr.decode()
    assert (table.export().keys.tolist(), table.stats().step) == ([1, 2, 3, *range(100, 150)], 3)
    assert {file.name.partition(".")[0] for file in tmp_path.iterdir()} == {"checkpoint", "ckpt-2"}
