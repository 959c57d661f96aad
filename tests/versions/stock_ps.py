"""Serves all ps tasks of the cluster in its argument. It keeps to Python 3.7."""

import json
import sys

import tensorflow.compat.v1 as tf

cluster = json.loads(sys.argv[1])
servers = [tf.train.Server(cluster, "ps", index) for index in range(len(cluster["ps"]))]
print("the tasks are listening", flush=True)
servers[0].join()
