"""A TensorFlow 2 chief that becomes another user, and saves checkpoints in the ways that the manual lists."""

import argparse
import json
import os

import tensorflow as tf

parser = argparse.ArgumentParser()
parser.add_argument("--cluster", type=json.loads)
parser.add_argument("--folder")
parser.add_argument("--user", type=int)
parser.add_argument("--group", type=int)
flags = parser.parse_args()
tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(flags.cluster), job_name="chief")


def checkpoint_on(task):
    with tf.device(f"/job:ps/task:{task}"):
        return tf.train.Checkpoint(weights=tf.Variable([0.0, 10.0]))


def save_and_restore(name, task, io_device=None):
    """Three saves, of which the chief deletes the first. It then reads the last, and so does the ps."""
    checkpoint, options = checkpoint_on(task), tf.train.CheckpointOptions(experimental_io_device=io_device)
    manager = tf.train.CheckpointManager(checkpoint, f"{flags.folder}/{name}", max_to_keep=2)
    for _ in range(3):
        checkpoint.weights.assign_add([1.0, 1.0])
        path = manager.save(options=options)
    checkpoint.weights.assign([0.0, 0.0])
    checkpoint.restore(path, options).assert_consumed()
    read = tf.train.load_variable(path, "weights/.ATTRIBUTES/VARIABLE_VALUE")
    return [read.tolist(), checkpoint.weights.numpy().tolist()]


def refusal():
    # Either task may be the first to make this folder. Here the chief is, as it nearly always is.
    tf.io.gfile.makedirs(f"{flags.folder}/refused/ckpt_temp")
    try:
        checkpoint_on(0).write(f"{flags.folder}/refused/ckpt")
    except tf.errors.PermissionDeniedError as error:
        return error.message


# The other user may not be able to read Python's own files, so this loads all that a save needs.
save_and_restore("warm-up", 1)
os.setgroups([flags.group])
os.setgid(flags.user)
os.setuid(flags.user)
results = {
    "by-ps": save_and_restore("by-ps", 0, "/job:ps/task:0"),
    "by-chief": save_and_restore("by-chief", 0, "/job:chief"),
    "capable": save_and_restore("capable", 1),
    "refusal": refusal(),
}
print(json.dumps(results))
