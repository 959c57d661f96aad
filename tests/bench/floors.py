"""Bare servers, which show the least that a call can cost on this machine. Each is a contender (see measure.py)."""

import itertools
import socket
import subprocess

import grpc
import numpy as np

from harness.tasks import BUILD, Process
from harness.worker import message
from measure import sample_of, stepping

ROWS, WIDTH, BATCH = 1_000_000, 64, 4096
# As many as paramd gets, from paramd-bench and from cost.py, since fewer leave more rows in the cache.
DISTINCT_BATCHES = {"tcp": 512, "grpc": 32}


class BareServer(Process):
    def __init__(self, program, *arguments):
        super().__init__([BUILD / "bin" / program, *arguments])
        self.port = int(self.wait_for_log(r"listening on .*:(\d+)\n")[1])

    def stop(self):
        self.kill()


class EchoFloor(BareServer):
    """Echoes 64 bytes over "tcp" or "grpc", to a client in C."""

    def __init__(self, protocol):
        super().__init__("floor", "serve", protocol)
        self._client = [BUILD / "bin/floor", "call", protocol, str(self.port)]

    def __call__(self, seconds):
        cpu = self.cpu_seconds()
        output = subprocess.check_output([*self._client, str(seconds)])
        return sample_of(self, self.cpu_seconds() - cpu, (int(line) / 1e9 for line in output.split()))


class RowsFloor(BareServer):
    """Does the work of `rows` over "tcp" or "grpc". It is checked once, so that it cannot win by doing less."""

    def __init__(self, protocol):
        super().__init__("rows-floor", protocol)
        try:
            encode, call = self._tcp_client() if protocol == "tcp" else self._grpc_client()
            random = np.random.default_rng(1)
            ids, gradients = random.permutation(ROWS)[:BATCH], random.random((BATCH, WIDTH), np.float32)
            pulled = np.frombuffer(call(encode(ids, ids[::-1], gradients)), np.float32).reshape(BATCH, WIDTH)
            np.testing.assert_allclose(pulled[::-1], 0.5 - 0.1 * gradients / np.sqrt(0.5 + gradients**2), rtol=1e-5)
        except BaseException:
            self.kill()
            raise
        batches = random.integers(ROWS, size=(DISTINCT_BATCHES[protocol], 2, BATCH))
        requests = itertools.cycle([encode(*ids, gradients) for ids in batches])
        self._run = stepping(self, lambda: call(next(requests)))

    def __call__(self, seconds):
        return self._run(seconds)

    def _tcp_client(self):
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answer = bytearray(BATCH * WIDTH * 4)

        def call(arrays):
            assert connection.sendmsg(arrays) == sum(array.nbytes for array in arrays)
            assert connection.recv_into(answer, len(answer), socket.MSG_WAITALL) == len(answer)
            return answer

        return lambda *arrays: [np.ascontiguousarray(array) for array in arrays], call

    def _grpc_client(self):
        def encode(*arrays):
            feeds = [{"tensor": {"tensor_content": array.tobytes()}} for array in arrays]
            return message("RunGraphRequest", send=feeds).SerializeToString()

        run_graph = grpc.insecure_channel(f"127.0.0.1:{self.port}").unary_unary("/tensorflow.WorkerService/RunGraph")
        return encode, lambda request: run_graph(request, timeout=60)


# By the name of the workload.
FLOORS = {"echo": EchoFloor, "rows": RowsFloor}
