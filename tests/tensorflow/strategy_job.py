"""One worker of a MultiWorkerMirroredStrategy job that checkpoints a table. TF_CONFIG says which."""

import sys

import tensorflow as tf

import paramd
import paramd.tensorflow as ptf

daemons, name, folder = sys.argv[1:]
strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
table, team = paramd.EmbeddingTable.open(daemons, name), paramd.Team(name, rank, 2)
with strategy.scope():
    checkpoint = tf.train.Checkpoint(items=ptf.TableState(table), weight=tf.Variable(1.0))

ptf.push([table], [[1]], [[[1.0]]], [1.0], team)
with ptf.saved_by_daemons(f"{folder}/rows"):
    checkpoint.write(f"{folder}/saved{rank}")
ptf.push([table], [[2]], [[[1.0]]], [1.0], team)
checkpoint.read(f"{folder}/saved{rank}")
assert table.export().keys.tolist() == [1]

# If this worker's own restore came after the other's push, that would be lost.
checkpoint.read(f"{folder}/empty")
ptf.push([table], [[10 + rank]], [[[1.0]]], [1.0])
