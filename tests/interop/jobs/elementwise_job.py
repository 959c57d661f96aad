#!/usr/bin/env python3
"""Element-wise maths placed on a ps, which reaches it as TensorFlow's graph optimiser has rewritten it.

Prints the results, and the names of the ops that the ps ran.
"""

import argparse
import json
import os

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("onednn", choices=["0", "1"], help="whether this process, the master, has oneDNN on")
parser.add_argument("--ps", required=True)
parser.add_argument("--worker", required=True)
ARGS = parser.parse_args()
os.environ["TF_ENABLE_ONEDNN_OPTS"] = ARGS.onednn  # read when TensorFlow is imported


def main():
    import numpy as np
    import tensorflow.compat.v1 as tf

    tf.disable_v2_behavior()
    server = tf.distribute.Server({"ps": ARGS.ps.split(","), "worker": [ARGS.worker]}, job_name="worker")
    random = np.random.default_rng(7)
    with tf.device("/job:ps/task:0"):
        a, b, c, d, e = (tf.Variable(np.float32(random.normal(size=(4, 6)))) for _ in range(5))
        bias = tf.Variable(np.float32(random.normal(size=6)))
        value = tf.convert_to_tensor(b)
        other = tf.convert_to_tensor(c)
        results = {
            "chain": tf.log1p(tf.exp(-tf.abs(a))),
            "swish": value * tf.sigmoid(value),
            "mish": other * tf.tanh(tf.nn.softplus(other)),
            "gelu": d * 0.5 * (1 + tf.erf(d / 2**0.5)),
            "leaky": tf.maximum(e, 0.1 * e),
            "loss": tf.nn.l2_loss(tf.nn.log_softmax(tf.nn.bias_add(b, bias))),
        }
        results = {name: tf.identity(result) for name, result in results.items()}
    metadata = tf.RunMetadata()
    with tf.Session(server.target) as session:
        session.run(tf.global_variables_initializer())
        values = session.run(results, options=tf.RunOptions(output_partition_graphs=True), run_metadata=metadata)
    ops = {node.op for graph in metadata.partition_graphs for node in graph.node if "/job:ps" in node.device}
    print(json.dumps({"ops": sorted(ops), "values": {name: value.tolist() for name, value in values.items()}}))


main()
