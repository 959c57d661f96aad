"""Starts the processes of keras_strategy_job.py."""

import contextlib
import json
import sys
from pathlib import Path

from harness.tasks import ROOT, Daemon, Process, free_addresses

WORKER = """
import tensorflow as tf, paramd.tensorflow
resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
tf.distribute.Server(resolver.cluster_spec(), job_name="worker", task_index=0, protocol="grpc").join()
"""


class Python(Process):
    def __init__(self, *arguments, cluster=None, job=None, index=0):
        env = {"PYTHONPATH": str(ROOT / "client/python")}
        if cluster:
            env["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
        super().__init__([sys.executable, "-B", *arguments], env)

    def stop(self):
        self.kill()


def run_job(kind, folder, *extent):
    """The tables are on the daemon that is also the job's ps."""
    ps, chief, *workers = free_addresses(4)
    cluster = {"ps": [ps], "chief": [chief], "worker": workers[:1]}
    command = [Path(__file__).with_name("keras_strategy_job.py"), kind, ps, folder, *extent]
    with contextlib.ExitStack() as stack:
        stack.enter_context(Daemon.in_cluster(cluster, "ps", 0, "--file-root", folder))
        if kind == "parameter_server":
            stack.enter_context(Python("-c", WORKER, cluster=cluster, job="worker"))
            tasks = [{"cluster": cluster, "job": "chief"}]
        elif kind == "multi_worker":
            tasks = [{"cluster": {"worker": workers}, "job": "worker", "index": index} for index in range(2)]
        else:
            tasks = [{}]
        jobs = [stack.enter_context(Python(*command, **task)) for task in tasks]
        for job in jobs:
            assert job.process.wait(900) == 0 and "all recipes agree" in job.log(), job.log()[-6000:]
