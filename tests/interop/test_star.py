"""What only the Star path has: its handshake, its frames and its one connection for many calls."""

import contextlib
import socket
import struct

import numpy as np
import pytest
import tensorflow as tf

from harness import native
from harness.native import StarClient, chunks, frame, star_frames
from harness.tasks import Daemon, free_addresses, wait_for


@pytest.fixture
def client(daemon):
    with contextlib.closing(StarClient(daemon.address)) as own:
        yield own


@pytest.fixture
def handle(client):
    with tf.Graph().as_default() as graph:
        tf.negative(tf.compat.v1.placeholder(tf.float32, name="x"), name="y")
    return client.register(graph, ["x"], ["y"])


def test_the_port_can_be_chosen():
    port = int(free_addresses(1)[0].split(":")[1])
    with Daemon.alone("--star-port", str(port)) as daemon:
        assert StarClient(daemon.address).star_address[1] == port
        with pytest.raises(AssertionError, match="cannot listen for Star.*already in use"):
            Daemon.alone("--star-port", str(port))


@pytest.mark.parametrize(
    ("hello", "answer"), [(b"PDST" + struct.pack("<HH", 2, 3), b"PDST\0\0"), (b"GET / HTTP/1.1\r\n", b"")]
)
def test_a_handshake_that_fails_ends_the_connection(client, hello, answer):
    with socket.create_connection(client.star_address, 30) as other:
        other.sendall(hello)
        assert other.makefile("rb").read()[:6] == answer


def test_many_calls_in_flight(client, handle):
    calls = [client.start(handle, {"x": float(value)}) for value in range(2000)]
    assert [call.result()["y:0"] for call in reversed(calls)] == list(range(-1999, 1))


def test_a_small_call_overtakes_a_large_one(client, handle):
    large = client.start(handle, {"x": np.ones(16 << 20, np.float32)})
    client._read_frame()
    assert client.run(handle, {"x": 1.0}) == {"y:0": -1}
    assert len(client.order) < 32
    assert (large.result()["y:0"] == -1).all()


def test_frames_may_come_a_byte_at_a_time(client, handle):
    send = client.socket.sendall

    class Dripping:
        def sendall(self, data):
            for byte in data:
                send(bytes([byte]))

    whole, client.socket = client.socket, Dripping()
    assert list(client.run(handle, {"x": [1.0, 2.0]}, piece=5)["y:0"]) == [-1, -2]
    client.socket = whole


BROKEN = {
    "unknown type": (lambda _: frame(9, 1), "unknown type 9"),
    "long meta": (lambda _: frame(native.RUN, 1, bytes(20_000))[:100], "20000 bytes of meta"),
    "payload on a signal": (lambda _: frame(native.START, 1, payload=b"x"), "has a payload"),
    "done from a client": (lambda _: frame(native.DONE, 1), "cannot send DONE"),
    "opened twice": (lambda frames: frames[0] * 2, "opened twice"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_frame_costs_only_its_connection(daemon, client, handle, case):
    build, cause = BROKEN[case]
    waiting = client.start(handle, {"x": 2.0})
    with contextlib.closing(StarClient(daemon.address)) as other:
        other.socket.sendall(build(list(star_frames(1, {"handle": handle}, []))))
        assert other.input.read() == b""
    daemon.wait_for_log(f"closed the Star connection from 127.0.0.1:.*{cause}")
    assert waiting.result() == {"y:0": -2}


def test_a_half_sent_call_is_freed_when_its_client_goes(daemon, client, handle):
    def memory():
        return client.ask("GetStatus").memory_bytes

    before = memory()
    with contextlib.closing(StarClient(daemon.address)) as other:
        frames = star_frames(1, {"handle": handle}, chunks("x", np.ones(8 << 20, np.float32)))
        other.socket.sendall(next(frames) + next(frames)[:1000])
        wait_for(lambda: memory() > before + (30 << 20), "the feed's storage")
        assert client.run(handle, {"x": 1.0}) == {"y:0": -1}
    wait_for(lambda: memory() < before + (1 << 20), "the feed to be freed")
