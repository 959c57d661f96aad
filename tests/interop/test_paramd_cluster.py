"""A cluster of paramd alone: a worker and two ps tasks train a wide-and-deep model, driven through libparamd."""

import contextlib
import subprocess

import numpy as np
import tensorflow.compat.v1 as tf

from harness.graphs import Graph
from harness.tasks import BUILD, Daemon, free_addresses
from harness.worker import message

TASKS = [("worker", 0), ("ps", 0), ("ps", 1)]
DEVICES = [f"/job:{job}/replica:0/task:{index}/device:CPU:0" for job, index in TASKS]
# As in tests/tools/train_cluster.c.
BATCH = np.dtype([("ids", np.int64, (32, 4)), ("numbers", np.float32, (32, 3)), ("clicked", np.float32, 32)])


def wide_and_deep():
    """Returns the loss and the update. An id of -1 is absent."""
    ids, numbers, clicked = (tf.placeholder(BATCH[name].base, BATCH[name].shape, name) for name in BATCH.names)
    present = tf.where(ids >= 0)
    sparse = tf.SparseTensor(present, tf.gather_nd(ids, present), BATCH["ids"].shape)
    crossed = tf.sparse.cross_hashed([sparse, sparse], num_buckets=211)
    with tf.variable_scope("wide", partitioner=tf.fixed_size_partitioner(2)):
        weights = tf.get_variable("weights", [211, 1], initializer=tf.zeros_initializer())
        wide = tf.nn.safe_embedding_lookup_sparse(weights, crossed, combiner="sum")
    with tf.variable_scope("deep"):
        table = tf.get_variable("table", [50, 8], partitioner=tf.fixed_size_partitioner(3))
        deep = tf.concat([tf.nn.safe_embedding_lookup_sparse(table, sparse, combiner="sqrtn"), numbers], 1)
        for layer, (units, activation) in enumerate([(16, tf.nn.relu), (8, tf.nn.relu), (1, tf.identity)]):
            kernel = tf.get_variable(f"kernel{layer}", [deep.shape[1], units])
            deep = activation(tf.nn.xw_plus_b(deep, kernel, tf.get_variable(f"bias{layer}", [units])))
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=clicked, logits=(wide + deep)[:, 0])
    loss = tf.reduce_mean(losses, name="loss")
    optimizers = {
        "wide": tf.train.FtrlOptimizer(0.3, l1_regularization_strength=1e-3),
        "deep": tf.train.AdagradOptimizer(0.2),
    }
    return loss, tf.group(
        [each.minimize(loss, var_list=tf.trainable_variables(part)) for part, each in optimizers.items()]
    )


def device_of(op):
    """An op that uses a variable runs beside it."""
    owner = next((tensor.op for tensor in op.inputs if tensor.dtype == tf.resource), op)
    asked = tf.DeviceSpec.from_string(owner.device)
    return DEVICES[TASKS.index((asked.job or "worker", asked.task or 0))]


def partition(graph, *roots):
    """A GraphDef for each task, whose edges to the others are _Send and _Recv. Its node "done" needs all the rest."""
    parts = {device: Graph(message("DeviceAttributes", name=device)) for device in DEVICES}
    crossings = {}

    def reach(name, device):
        source = graph.get_operation_by_name(name.lstrip("^").split(":")[0])
        sender, receiver = parts[device_of(source)], parts[device]
        if sender is receiver:
            return name
        if (name, device) not in crossings:
            edge = {"tensor_name": f"edge{len(crossings)}", "send_device": sender.device.name, "recv_device": device}
            if name.startswith("^"):
                tensor, dtype = sender.const(0.0, name), tf.float32
            else:
                tensor, dtype = name, source.outputs[int(name.partition(":")[2] or 0)].dtype
            sender.add("_Send", tensor, T=dtype, **edge)
            crossings[name, device] = "^" * name.startswith("^") + receiver.add("_Recv", tensor_type=dtype, **edge)
        return crossings[name, device]

    for node in tf.graph_util.extract_sub_graph(graph.as_graph_def(), [root.name for root in roots]).node:
        node.device = device_of(graph.get_operation_by_name(node.name))
        node.input[:] = [reach(name, node.device) for name in node.input]
        parts[node.device].proto.node.append(node)
    for part in parts.values():
        part.add("NoOp", *[f"^{node.name}" for node in part.proto.node], name="done")
    return [part.proto for part in parts.values()]


def made_up_clicks(steps):
    random, batches = np.random.default_rng(3), np.zeros(steps, BATCH)
    batches["ids"] = np.maximum(random.integers(-25, 50, batches["ids"].shape), -1)
    batches["numbers"] = random.normal(size=batches["numbers"].shape)
    batches["clicked"] = (batches["ids"] > 30).sum(-1) + batches["numbers"][..., 0] > 1
    return batches


def train_locally(graph, initialise, fetches, batches):
    unplaced = graph.as_graph_def()
    for node in unplaced.node:
        node.device = ""
    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(unplaced, name="")
        session.run(initialise)
        return [session.run(fetches, {f"{name}:0": batch[name] for name in BATCH.names})[0] for batch in batches]


def test_wide_and_deep_trains_as_in_tensorflow(tmp_path):
    setter = tf.train.replica_device_setter(2, worker_device="/job:worker/task:0")
    with tf.Graph().as_default() as graph, tf.device(setter), tf.variable_scope("", use_resource=True):
        tf.set_random_seed(5)
        loss, update = wide_and_deep()
        initialise = tf.global_variables_initializer()
    batches = made_up_clicks(60)
    expected = train_locally(graph, initialise.name, [loss.name, update.name], batches)
    assert np.mean(expected[-10:]) < 0.7 * np.mean(expected[:10])

    steps = partition(graph, loss.op, update)
    assert ["MatMul" in {node.op for node in part.node} for part in steps] == [True, False, False]
    for phase, parts in (("init", partition(graph, initialise)), ("step", steps)):
        for index, part in enumerate(parts):
            (tmp_path / f"{phase}-{index}").write_bytes(part.SerializeToString())
    addresses = free_addresses(len(TASKS))
    with contextlib.ExitStack() as stack:
        for task in TASKS:
            stack.enter_context(Daemon.in_cluster({"worker": addresses[:1], "ps": addresses[1:]}, *task))
        command = [BUILD / "bin" / "train-cluster", tmp_path, *addresses]
        done = subprocess.run(command, input=batches.tobytes(), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    np.testing.assert_allclose([float(line) for line in done.stdout.split()], expected, rtol=1e-4)
