"""A ParameterServerStrategy coordinator that takes commands on stdin, and answers each with a line of JSON."""

import argparse
import json
import os
import sys

import tensorflow as tf
from tensorflow.python.distribute.coordinator import cluster_coordinator
from tensorflow.python.eager import context

from harness.tasks import free_addresses

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ps", type=lambda text: text.split(","))
parser.add_argument("--worker", type=lambda text: text.split(","))
parser.add_argument("--keep-alive", type=int, default=600)
parser.add_argument("--coordinated", action="store_true", help="turn the coordination service on")
flags = parser.parse_args()
if flags.coordinated:
    os.environ["TF_PSS_ENABLE_COORDINATION_SERVICE"] = "1"

# TensorFlow has no public setting for it.
context._KEEP_ALIVE_SECS = flags.keep_alive
cluster = tf.train.ClusterSpec({"chief": free_addresses(1), "ps": flags.ps, "worker": flags.worker})
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, task_type="chief", task_id=0, rpc_layer="grpc")
strategy = tf.distribute.experimental.ParameterServerStrategy(resolver)
coordinator = tf.distribute.experimental.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    steps, stalls = tf.Variable(0), tf.Variable(False)
    spins, ballast = tf.Variable(0), []
checkpoint = tf.train.Checkpoint(steps=steps)


@tf.function
def step():
    while stalls:
        spins.assign_add(1)
    with tf.control_dependencies([spins.read_value()]):
        steps.assign_add(1)


def schedule(count):
    for _ in range(count):
        coordinator.schedule(step)


def stall(count):
    """Returns with a step under way, which lasts until `train`."""
    stalls.assign(True)
    spins.assign(0)
    schedule(count)
    while spins.numpy() < 3:
        pass


def train(count):
    stalls.assign(False)
    schedule(count)
    return join()


def join():
    coordinator.join()
    return int(steps.numpy())


def allocate(megabytes):
    with tf.device("/job:ps/task:0"):
        ballast.append(tf.Variable(tf.ones([megabytes, 2**18])))


def failed_tasks():
    states = context.context().get_task_states([("worker", len(flags.worker)), ("ps", len(flags.ps))])
    return [str(state) for state in states if state]


COMMANDS = {f.__name__: f for f in (stall, train, join, allocate, failed_tasks)} | {
    "save": checkpoint.write,
    "restore": lambda path: bool(checkpoint.read(path).assert_consumed()),
}
for line in sys.stdin:
    name, *arguments = json.loads(line)
    try:
        answer = COMMANDS[name](*arguments)
    except cluster_coordinator.PSUnavailableError:
        answer = {"error": "PSUnavailableError"}
    except tf.errors.OpError as error:
        answer = {"error": type(error).__name__, "is_ps_failure": cluster_coordinator._is_ps_failure(error)}
    print(json.dumps(answer), flush=True)
