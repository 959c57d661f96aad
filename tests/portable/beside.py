"""Uses the installed package in one process with other modules that bring their own gRPC, Abseil and OpenSSL.

The arguments are the modules, in the order in which to use them. One of them is paramd.
"""

import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor


def use_paramd(paramd):
    for path in ("grpc", "star"):
        table = paramd.EmbeddingTable(
            paramd.start().connect(path=path), "t", 2, optimizer=paramd.SGD(1), initializer=paramd.Normal(0, 0)
        )
        table.push([10**18], [[1, 2]])
        assert table.pull(10**18).tolist() == [-1, -2]


def use_grpc(grpc):
    echo = grpc.method_handlers_generic_handler("test", {"Echo": grpc.unary_unary_rpc_method_handler(lambda x, _: x)})
    server = grpc.server(ThreadPoolExecutor(1), [echo])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        assert channel.unary_unary("/test/Echo")(b"hello", timeout=60) == b"hello"
    server.stop(None).wait()


def use_tensorflow(tf):
    server = tf.distribute.Server({"local": ["127.0.0.1:0"]})
    with tf.Graph().as_default(), tf.compat.v1.Session(server.target) as session:
        assert session.run(tf.constant(2) * 3) == 6


def use_torch(torch):
    assert torch.ones(50, 50).matmul(torch.ones(50, 50)).min() == 50


# Some packages load their libraries in this way, which puts their symbols before everyone's own.
sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
for name in sys.argv[1:] * 2:
    globals()[f"use_{name}"](importlib.import_module(name))
print("These work in one process:", ", ".join(sys.argv[1:]))
