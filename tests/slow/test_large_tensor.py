"""A tensor that TensorFlow's protocol cannot carry goes in and comes back, and the daemon holds it only once."""

import hashlib

import numpy as np
import pytest
import tensorflow as tf

from harness.graphs import Graph
from harness.native import GrpcClient, StarClient
from harness.tasks import Daemon
from harness.worker import message

PIECE, PIECES = 1 << 20, 3 << 10


@pytest.mark.parametrize("connect", [GrpcClient, StarClient])
def test_3_gib_come_back_intact(connect):
    noise, sent = np.random.default_rng(1).bytes(PIECE + PIECES), hashlib.sha1()

    def feed():
        yield {"name": "x", "dtype": tf.uint8.as_datatype_enum, "shape": [PIECES, PIECE]}
        for index in range(PIECES):
            sent.update(data := noise[index : index + PIECE])
            yield {"name": "x", "data": data}

    graph = Graph(message("DeviceAttributes"))
    graph.add("Identity", graph.add("Placeholder", name="x", dtype=tf.uint8), name="y", T=tf.uint8)
    with Daemon.alone() as daemon:
        client = connect(daemon.address)
        value = client.start_chunks({"handle": client.register(graph, ["x"], ["y"])}, feed()).result()["y:0"]
        peak = daemon.memory_mb("VmHWM") / PIECES
    print(f"{connect.__name__}: the daemon's peak memory was {peak:.3f} times the tensor")
    assert value.shape == (PIECES, PIECE) and hashlib.sha1(value).digest() == sent.digest()
    assert peak < 1.3
