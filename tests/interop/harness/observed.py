"""A daemon with its HTTP port, and a load to look at."""

import contextlib
import http.client
import json
import subprocess
import threading

import numpy as np
import tensorflow as tf

from harness.tasks import BUILD, Daemon
from harness.worker import Worker


def paramctl(*arguments, code=0):
    done = subprocess.run(
        [BUILD / "bin" / "paramctl", *map(str, arguments)], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == code and "Sanitizer" not in done.stderr, done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


class Observed(Daemon):
    def __init__(self, *flags, http_address="0", **options):
        super().__init__("--http", http_address, *flags, **options)
        self.http = self.wait_for_log(r"status page is at http://(\S+)/")[1]
        self.worker = Worker(self.address)

    def request(self, path, method="GET", **options):
        with contextlib.closing(http.client.HTTPConnection(self.http, timeout=60)) as connection:
            connection.request(method, path, **options)
            answer = connection.getresponse()
            return answer.status, answer.read().decode()

    def get(self, path):
        status, text = self.request(path)
        assert status == 200, text
        return text

    def report(self, limit=100):
        return json.loads(self.get(f"/status.json?limit={limit}"))

    def ctl(self, *arguments, **options):
        return paramctl(*arguments, "--target", self.address, **options)

    def resource(self, name):
        return next(row for row in self.report()["resources"] if row["name"] == name)

    def add_variable(self, name, shape, value=0.5):
        graph = self.worker.graph()
        filled = graph.add("Fill", graph.const(np.int32(shape)), graph.const(value), T=tf.float32)
        graph.add("AssignVariableOp", graph.variable(name), filled, dtype=tf.float32)
        self.worker.run_once(graph)

    def register_sparse_step(self, name, rows, width):
        """Gathers the first rows of a variable, and adds them to it."""
        graph = self.worker.graph()
        variable, ids = graph.variable(name), graph.const(np.arange(rows))
        types = {"dtype": tf.float32, "Tindices": tf.int64}
        gathered = graph.add("ResourceGather", variable, ids, name="gather", **types)
        zeros = graph.const(np.zeros((rows, width), np.float32), f"^{gathered}")
        graph.add("ResourceScatterAdd", variable, ids, zeros, name="scatter", **types)
        return self.worker.register(graph)


@contextlib.contextmanager
def repeating(*steps, pause=0.002):
    """Calls the steps in turn on another thread, for as long as the block lasts."""
    stop, failures = threading.Event(), []

    def loop():
        try:
            while not stop.wait(pause):
                for step in steps:
                    step()
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert not failures, failures
