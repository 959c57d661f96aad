"""A TensorFlow 2 step does not wait for ever for a task that has gone."""

import tensorflow as tf

from harness.eager import Context
from harness.tasks import Daemon, free_addresses
from harness.worker import Worker, fails_with, message


def test_a_receive_gives_up_on_a_peer_that_stays_away():
    with Daemon.alone() as daemon:
        context = Context(Worker(daemon.address), cluster={"ps": [daemon.address], "worker": free_addresses(1)})
        absent = message("DeviceAttributes", name="/job:worker/replica:0/task:0/device:CPU:0", incarnation=1)
        with fails_with("UNAVAILABLE", "receiving from /job:worker/task:0"):
            context.run("_Recv", tensor_type=tf.float32, **context.edge("value", absent))
