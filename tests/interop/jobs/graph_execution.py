"""The jobs of graph_jobs.py about how a step runs: control flow, functions, traces and errors."""

import json

import numpy as np
import tensorflow.compat.v1 as tf
from job_support import VARIABLE_KINDS, check, digests, linear_model, outcome, regression_batches

FUNCTIONS_SPAN_TASKS = not tf.__version__.startswith("1.")


def control(cluster):
    """cond, case and while_loop over ps variables, so dead tensors cross the network"""

    def run(use_resource):
        flag = tf.placeholder(tf.bool, [])
        count = tf.placeholder(tf.int32, [])
        scale = tf.get_variable("scale", initializer=[1.0, 0.5], use_resource=use_resource)
        total = tf.get_variable("total", initializer=[0.0, 0.0], use_resource=use_resource)

        def add(amount):
            return tf.identity(tf.assign_add(total, amount))

        def accumulate(i, value):
            return i + 1, add(value * 0.5 + scale)

        def loop(body, start):
            return tf.while_loop(lambda i, _: i < count, body, [0, start])[1]

        def on_ps(function):
            def placed(*arguments):
                with tf.device(cluster.first_ps):
                    return function(*arguments)

            return placed

        zeros = tf.zeros([2])
        power = loop(lambda i, value: (i + 1, value * tf.identity(scale)), tf.ones([2]))
        fetches = {
            "cond": tf.cond(flag, lambda: add([1.0, 2.0]), lambda: scale * 3),
            "cond_on_ps": tf.cond(flag, on_ps(lambda: scale + 1), on_ps(lambda: scale - 1)),
            "while": loop(accumulate, zeros),
            "while_body_on_ps": loop(on_ps(lambda i, value: (i + 1, value + scale)), zeros),
            "nested_while": loop(lambda i, value: (i + 1, loop(accumulate, value)), zeros),
            "cond_in_while": loop(
                lambda i, value: (i + 1, tf.cond(tf.equal(i % 2, 0), lambda: add(value + 1), lambda: value)), zeros
            ),
            "while_in_cond": tf.cond(flag, lambda: loop(accumulate, zeros), lambda: zeros),
            "train_through_while": tf.train.GradientDescentOptimizer(0.01).minimize(
                tf.reduce_sum(power), var_list=[scale]
            ),
        }
        if use_resource and FUNCTIONS_SPAN_TASKS:  # This is always built from functions, which take no ref variables.
            fetches["switch_case"] = tf.switch_case(count, [lambda: add([4.0, 4.0]), lambda: scale * 2, lambda: zeros])
        with cluster.session() as session:
            session.run(tf.global_variables_initializer())
            values = {
                name: [session.run(fetch, {flag: f, count: n}) for f, n in ((True, 3), (False, 1), (True, 0))]
                for name, fetch in fetches.items()
            }
            return {**values, "variables": digests(session)}

    result = {}
    kinds = [("v1_ref", tf.disable_control_flow_v2, False), ("v1_resource", tf.disable_control_flow_v2, True)]
    if FUNCTIONS_SPAN_TASKS:
        kinds.append(("v2_resource", tf.enable_control_flow_v2, True))
    for name, select_version, use_resource in kinds:
        select_version()
        with cluster.graph(), tf.variable_scope(name):
            result[name] = run(use_resource)
    return result


def functions(cluster):
    """tf.function over a ps variable: inlined, called on the ps, split across tasks"""
    with cluster.graph():
        total = tf.get_variable("total", initializer=[1.0, 2.0], use_resource=True)
        amount = tf.placeholder(tf.float32, [2])

        def add_and_double(value):
            return total.assign_add(value) * 2

        calls = {}
        for name, device, inline in (
            ("inlined", cluster.first_ps, True),
            ("called_on_ps", cluster.first_ps, False),
            ("called_on_worker", "/job:worker/task:0", False),
        ):
            with tf.device(device):
                calls[name] = tf.function(
                    add_and_double, autograph=False, experimental_attributes={"_noinline": not inline}
                )(amount)
        # Without this option a worker refuses to split a function across tasks.
        with cluster.session(experimental={"share_cluster_devices_in_session": True}) as session:
            session.run(total.initializer)
            values = {name: [session.run(call, {amount: [n, 0.5]}) for n in range(2)] for name, call in calls.items()}
            return {**values, "variables": digests(session)}


def trace(cluster):
    """FULL_TRACE: step statistics and partition graphs of the ps come back"""
    from tensorflow.python.client import timeline

    with cluster.graph():
        x, y, loss = linear_model(6, use_resource=True)
        train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE, output_partition_graphs=True)
        with cluster.session() as session:
            session.run(tf.global_variables_initializer())
            losses = []
            for xs, ys in regression_batches(3, 6):
                metadata = tf.RunMetadata()
                losses.append(session.run([loss, train], {x: xs, y: ys}, options, metadata)[0])

    updates = {}
    for device in metadata.step_stats.dev_stats:
        nodes = [n for n in device.node_stats if n.node_name.endswith("ApplyGradientDescent")]
        if device.device.startswith("/job:ps") and nodes:
            check(all(node.all_start_micros > 0 for node in nodes), "a node has no start time")
            updates[device.device] = sorted(node.node_name for node in nodes)
    check(sum(map(len, updates.values())) == 2, "the ps did not report both updates")
    events = json.loads(timeline.Timeline(metadata.step_stats).generate_chrome_trace_format())
    return {
        "loss": losses,
        "traced_updates": updates,
        "timeline_updates": sum(event.get("name") == "ResourceApplyGradientDescent" for event in events["traceEvents"]),
        "partition_devices": sorted(
            {node.device for graph in metadata.partition_graphs for node in graph.node if node.device}
        ),
    }


def errors(cluster):
    """failing steps: the exception classes, and that the ps carries on afterwards"""
    result = {}

    def expect(name, error_class, fetch, feeds=None, **arguments):
        result[name] = outcome(session, fetch, feeds, **arguments)
        check(result[name] == error_class.__name__, f"{name} gave {result[name]}")

    invalid, precondition = tf.errors.InvalidArgumentError, tf.errors.FailedPreconditionError
    with cluster.graph(), cluster.session() as session:
        ids = tf.placeholder(tf.int32, [None])
        value = tf.placeholder(tf.float32)
        for kind, use_resource in VARIABLE_KINDS.items():
            variable = tf.Variable(np.ones((3, 2), np.float32), name=kind, use_resource=use_resource)
            expect(f"{kind}/uninitialised_read", precondition, tf.reduce_sum(variable))
            expect(f"{kind}/uninitialised_fetch", precondition, variable)
            result[f"{kind}/uninitialised_update"] = outcome(
                session, tf.assign_add(variable, value), {value: np.ones((3, 2))}
            )
            result[f"{kind}/reported"] = session.run(tf.report_uninitialized_variables([variable]))
            session.run(variable.initializer)
            rows = tf.nn.embedding_lookup(variable, ids)
            expect(f"{kind}/gather_past_end", invalid, rows * 2, {ids: [0, 3]})
            expect(f"{kind}/gather_negative", invalid, rows, {ids: [-1]})
            expect(
                f"{kind}/scatter_past_end", invalid, tf.scatter_add(variable, ids, value), {ids: [7], value: [[1, 1]]}
            )
            expect(f"{kind}/shape_mismatch", invalid, tf.assign_add(variable, value), {value: [1, 2]})
            expect(
                f"{kind}/failure_on_worker",
                invalid,
                tf.assign(variable, tf.check_numerics(value, "not finite")),
                {value: np.nan},
            )
            result[f"{kind}/value_afterwards"] = session.run(variable)
            result[f"{kind}/assign_other_shape"] = outcome(session, tf.assign(variable, value), {value: [1, 2]})

        with tf.device(cluster.first_ps):
            queue = tf.FIFOQueue(1, tf.int32, shapes=[[]], shared_name="queue")
            table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), -1)
        expect("uninitialised_table", precondition, table.lookup(tf.constant("a")))
        deadline = tf.RunOptions(timeout_in_ms=500)
        expect("timeout", tf.errors.DeadlineExceededError, queue.dequeue(), options=deadline)
        session.run(queue.enqueue(42))
        result["dequeue_after_timeout"] = outcome(session, queue.dequeue(), options=tf.RunOptions(timeout_in_ms=5000))
        check(result["dequeue_after_timeout"] == 42, "the abandoned dequeue took the element")
        session.run(queue.close())
        expect("dequeue_closed", tf.errors.OutOfRangeError, queue.dequeue())
        expect("enqueue_closed", tf.errors.CancelledError, queue.enqueue(1))

        try:
            session.run(rows, {ids: [99]})
        except invalid as error:
            result["blamed_op"] = error.op and error.op.type
    return result
