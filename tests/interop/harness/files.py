"""Reads and finds files on a task, through a bare Worker."""

import tensorflow as tf


def _run(worker, op, text):
    graph = worker.graph()
    graph.send(graph.add(op, graph.const(str(text))), "result", tf.string)
    return worker.run_once(graph, fetches=["result"])["result"].tolist()


def read_file(worker, path):
    return _run(worker, "ReadFile", path)


def matching_files(worker, pattern):
    return [path.decode() for path in _run(worker, "MatchingFiles", pattern)]
