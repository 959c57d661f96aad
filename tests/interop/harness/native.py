"""Two clients of paramd.v1 that share no code with libparamd: one generated from the .proto, and one for Star."""

import functools
import itertools
import queue
import socket
import struct
import subprocess
import tempfile

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from harness.graphs import as_array
from harness.tasks import ROOT

RUN, CHUNK, START, CANCEL, DONE = range(1, 6)
HEADER = struct.Struct("<BBHII")


@functools.cache
def _pool():
    with tempfile.NamedTemporaryFile() as descriptors:
        files = [f"paramd/v1/{name}.proto" for name in ("paramd", "monitor", "tables", "follow")]
        subprocess.run(
            ["protoc", f"--descriptor_set_out={descriptors.name}", "--include_imports", *files],
            cwd=ROOT / "proto",
            check=True,
        )
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors.read()).file:
            pool.Add(file)
    return pool


def message_type(name):
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"paramd.v1.{name}"))


def read_varint(data, at):
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("a varint is cut short")


def chunks(name, value, piece=1 << 20):
    """The fields of the TensorChunks of a value; None is a dead tensor. Strings must be under 128 bytes."""
    if value is None:
        return [{"name": name, "dead": True}]
    array = as_array(value)
    content = bytes(map(len, array.ravel())) + b"".join(array.ravel()) if array.dtype == object else array.tobytes()
    first = {"dtype": tf.as_dtype(array.dtype).as_datatype_enum, "shape": array.shape}
    first |= {"size": len(content)} if array.dtype == object else {}
    return [
        {"name": name, "data": content[at : at + piece]} | (first if at == 0 else {})
        for at in range(0, len(content) or 1, piece)
    ]


def _to_array(first, content):
    if first.dead:
        return None
    if first.dtype != tf.string.as_datatype_enum:
        return np.frombuffer(content, tf.as_dtype(first.dtype).as_numpy_dtype).reshape(first.shape)
    at, sizes = 0, []
    for _ in range(int(np.prod(first.shape))):
        size, at = read_varint(content, at)
        sizes.append(size)
    ends = list(itertools.accumulate(sizes, initial=at))
    return np.array([bytes(content[a:b]) for a, b in itertools.pairwise(ends)], object).reshape(first.shape)


class Call:
    """A run in flight. Iterating gives (name, array) as fetches become whole, and raises the run's error."""

    def __init__(self, incoming, cancel):
        self.cancel, self._fetches = cancel, self._assemble(incoming)

    @staticmethod
    def _assemble(incoming):
        partial = {}
        for chunk in incoming:
            first, content = partial.setdefault(chunk.name, (chunk, bytearray()))
            content += chunk.data
            if len(content) == first.size:
                yield chunk.name, _to_array(*partial.pop(chunk.name))

    def __iter__(self):
        return self._fetches

    def result(self):
        return dict(self)


class GrpcClient:
    def __init__(self, address):
        self.channel = grpc.insecure_channel(
            address, [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        )

    def _codec(self, method):
        return (
            f"/paramd.v1.Paramd/{method}",
            message_type(f"{method}Request").SerializeToString,
            message_type(f"{method}Response").FromString,
        )

    def ask(self, method, **fields):
        return self.channel.unary_unary(*self._codec(method))(message_type(f"{method}Request")(**fields), timeout=60)

    def register(self, graph, feeds=(), fetches=(), targets=(), **fields):
        """Takes a tf.Graph, a GraphDef or a harness Graph, and returns the handle."""
        proto = graph.as_graph_def() if isinstance(graph, tf.Graph) else getattr(graph, "proto", graph)
        reply = self.ask(
            "RegisterGraph",
            graph_def=proto.SerializeToString(),
            feeds=feeds,
            fetches=fetches,
            targets=targets,
            **fields,
        )
        return reply.graph.handle

    def start_chunks(self, head, feed_chunks):
        request = message_type("RunGraphRequest")
        requests = itertools.chain([request(**head)], (request(feeds=[chunk]) for chunk in feed_chunks))
        replies = self.channel.stream_stream(*self._codec("RunGraph"))(requests, timeout=120)
        return Call((chunk for reply in replies for chunk in reply.fetches), replies.cancel)

    def start(self, handle, feeds=None, step=None, piece=1 << 20):
        """`step` is (id, graph count)."""
        head = {"handle": handle} | ({"step": {"id": step[0], "graph_count": step[1]}} if step else {})
        return self.start_chunks(
            head, [chunk for name, value in (feeds or {}).items() for chunk in chunks(name, value, piece)]
        )

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).result()


class StarError(grpc.RpcError):
    def __init__(self, number, text):
        super().__init__(text)
        self.code = lambda: next(code for code in grpc.StatusCode if code.value[0] == number)
        self.details = lambda: text


def frame(kind, call, meta=b"", payload=b""):
    return HEADER.pack(kind, 0, len(meta), call, len(payload)) + meta + payload


def star_frames(call, head, feed_chunks):
    yield frame(RUN, call, message_type("RunGraphRequest")(**head).SerializeToString())
    for chunk in feed_chunks:
        yield frame(
            CHUNK,
            call,
            message_type("TensorChunk")(**chunk | {"data": b""}).SerializeToString(),
            chunk.get("data", b""),
        )
    yield frame(START, call)


class StarClient(GrpcClient):
    """Runs over Star, from one thread. It reads only when a result is asked for."""

    def __init__(self, address):
        super().__init__(address)
        status = self.ask("GetStatus")
        self.star_address = (address.rsplit(":", 1)[0], status.star_port)
        self.socket = socket.create_connection(self.star_address, 120)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = self.socket.makefile("rb")
        self.socket.sendall(b"PDST" + struct.pack("<HH", 1, 7))
        assert self.input.read(16) == b"PDST" + struct.pack("<HHQ", 1, 0, status.incarnation)
        self.ids, self.arrived, self.order = itertools.count(1), {}, []

    def close(self):
        self.input.close()
        self.socket.close()

    def _read_frame(self):
        header = self.input.read(HEADER.size)
        if not header:
            raise StarError(14, "the connection is closed")
        kind, _, meta_size, call, payload_size = HEADER.unpack(header)
        self.order.append(call)
        self.arrived[call].put((kind, self.input.read(meta_size), self.input.read(payload_size)))

    def _incoming(self, call):
        while True:
            while self.arrived[call].empty():
                self._read_frame()
            kind, meta, payload = self.arrived[call].get()
            if kind == DONE and meta.startswith(b"\x08"):  # a code
                raise StarError(meta[1], meta[read_varint(meta, 3)[1] :].decode())
            if kind == DONE:
                return
            chunk = message_type("TensorChunk").FromString(meta)
            chunk.data = payload
            yield chunk

    def start_chunks(self, head, feed_chunks):
        call = next(self.ids)
        self.arrived[call] = queue.SimpleQueue()
        for data in star_frames(call, head, feed_chunks):
            self.socket.sendall(data)
        return Call(self._incoming(call), lambda: self.socket.sendall(frame(CANCEL, call)))
