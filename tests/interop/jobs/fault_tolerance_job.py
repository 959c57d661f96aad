"""Runs cases of the fault-tolerance tests inside TensorFlow's package, with paramd or stock as their ps tasks."""

import argparse
import multiprocessing
import os
import sys
import unittest

import tensorflow as tf
from tensorflow.python.distribute import multi_worker_test_base
from tensorflow.python.distribute.coordinator.fault_tolerance_test_base import BaseFaultToleranceTest

from harness.cluster import Cluster
from harness.tasks import Daemon, free_addresses

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("case")
parser.add_argument("--stock", action="store_true")
flags = parser.parse_args()


class Spare:
    """A stock task that is forked before TensorFlow has threads, and so starts at once when it is given a role."""

    def __init__(self):
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=self.serve, args=[theirs])
        self.process.start()

    @staticmethod
    def serve(pipe):
        server = tf.distribute.Server(*pipe.recv(), protocol="grpc")
        pipe.send("listening")
        server.join()

    @staticmethod
    def in_cluster(*role):
        spare = spares.pop()
        spare.pipe.send(role)
        spare.pipe.recv()
        return spare

    def kill(self, *_):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    __exit__ = kill


spares = [Spare() for _ in range(8)]


def create_cluster(num_workers, num_ps, **_):
    cluster = Cluster(num_ps, num_workers, Spare if flags.stock else Daemon, Spare).__enter__()
    cluster.cluster_resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(cluster.spec))
    return cluster


class Cases(BaseFaultToleranceTest, tf.test.TestCase):
    def setUp(self):
        super().setUp(num_workers=2, num_ps=2)


multi_worker_test_base.create_multi_process_cluster = create_cluster
multi_worker_test_base.pick_unused_port = lambda: int(free_addresses(1)[0].split(":")[1])
result = unittest.TextTestRunner().run(Cases(flags.case))
for unused in spares:
    unused.kill()
sys.stderr.flush()
# The coordinator's threads would wait for the tasks to come back.
os._exit(0 if result.wasSuccessful() and not result.skipped else 1)
