"""TLS and mutual TLS on both ports: with Python's own TLS, with libparamd's, and between daemons."""

import contextlib
import re
import socket
import ssl
import struct
import subprocess

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from harness.graphs import Graph
from harness.groups import Cluster
from harness.load import DOORS, bench, paramctl
from harness.native import GrpcClient
from harness.tasks import BUILD, PARAMD, ROOT, Daemon, environment, free_addresses, on_a_system_that_trusts
from harness.worker import message

HELLO = b"PDST" + struct.pack("<HH", 1, 1)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """NAME.crt and NAME.key for the authorities ca and other-ca, and for what they signed."""
    subprocess.run([ROOT / "deploy/install-packages", "tls-tests"], check=True)
    folder = tmp_path_factory.mktemp("keys")
    for name, signer, names in [
        ("ca", None, None),
        ("other-ca", None, None),
        ("middle", "ca", None),
        ("ps", "middle", "IP:127.0.0.1,DNS:ps.test"),
        ("client", "ca", "DNS:client.test"),
        ("stranger", "other-ca", "IP:127.0.0.1"),
    ]:
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -config /dev/null"
        command += f" -subj /CN={name} -keyout {name}.key -out {name}.crt"
        command += f" -CA {signer}.crt -CAkey {signer}.key" if signer else ""
        command += f" -addext subjectAltName={names}" if names else " -addext basicConstraints=CA:true"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    (folder / "ps.crt").write_text((folder / "ps.crt").read_text() + (folder / "middle.crt").read_text())
    return folder


def identity(keys, name):
    return ["--tls-cert", keys / f"{name}.crt", "--tls-key", keys / f"{name}.key"]


def trusting(keys, name="ca"):
    return ["--tls-ca", keys / f"{name}.crt"]


def mutual_flags(keys):
    return [*identity(keys, "ps"), "--tls-client-ca", keys / "ca.crt"]


@pytest.fixture(scope="module")
def one_way(keys):
    with Daemon.alone(*identity(keys, "ps")) as task:
        yield task


@pytest.fixture(scope="module")
def mutual(keys):
    with Daemon.alone(*mutual_flags(keys), "--memory-budget", "64MiB") as task:
        yield task


def grpc_client(task, keys, name=None):
    own = [(keys / f"{name}.{kind}").read_bytes() for kind in ("key", "crt")] if name else []
    credentials = grpc.ssl_channel_credentials((keys / "ca.crt").read_bytes(), *own)
    client = GrpcClient(task.address)
    client.channel = grpc.secure_channel(task.address, credentials, [("grpc.enable_http_proxy", 0)])
    return client


def star_greeting(task, keys=None, name=None):
    with contextlib.ExitStack() as stack, contextlib.suppress(ssl.SSLError, ConnectionError):
        port = int(re.search(r"Star port: (\d+)", task.log())[1])
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))
        if keys:
            context = ssl.create_default_context(cafile=keys / "ca.crt")
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if name:
                context.load_cert_chain(keys / f"{name}.crt", keys / f"{name}.key")
            connection = stack.enter_context(context.wrap_socket(connection, server_hostname="ps.test"))
        connection.sendall(HELLO)
        return connection.recv(4)
    return b""


def test_no_plain_port_is_left(one_way, keys):
    assert grpc_client(one_way, keys).ask("GetStatus").star_port
    assert star_greeting(one_way, keys) == b"PDST"
    with pytest.raises(grpc.RpcError):
        GrpcClient(one_way.address).ask("GetStatus")
    assert star_greeting(one_way) != b"PDST"
    one_way.wait_for_log("closed the Star connection from .*TLS failed")


@pytest.mark.parametrize("name", [None, "stranger"])
def test_mutual_tls_needs_a_trusted_certificate(mutual, keys, name):
    assert grpc_client(mutual, keys, "client").ask("GetStatus").star_port
    assert star_greeting(mutual, keys, "client") == b"PDST"
    with pytest.raises(grpc.RpcError):
        grpc_client(mutual, keys, name).ask("GetStatus")
    assert star_greeting(mutual, keys, name) == b""


@pytest.mark.parametrize("via", DOORS)
@pytest.mark.parametrize("workload", ["bulk", "many", "echo"])
def test_load_with_every_reply_checked(mutual, keys, via, workload):
    flags = ["--workload", workload, "--connections", 2, "--in-flight", 3, "--seconds", "0.1"]
    bench(mutual.address, via, *flags, *trusting(keys), *identity(keys, "client"))


def test_libparamd_checks_the_daemon(one_way, mutual, daemon, keys):
    for flags in ([], ["--tls-server-name", "ps.test"]):
        assert paramctl(one_way.address, "status", *trusting(keys), *flags)[1]["path"] == "star"
    for task, flags, cause in [
        (one_way, [], "needs TLS"),
        (one_way, trusting(keys, "other-ca"), "trusts"),
        (one_way, [*trusting(keys), "--tls-server-name", "other.test"], "other.test"),
        (mutual, trusting(keys), "trusts"),
        (daemon, trusting(keys), "uses TLS"),
    ]:
        # On a busy machine the handshake may not fail within the shorter time.
        for seconds in ("0.3", "10"):
            code, answer = paramctl(task.address, "status", "--connect-timeout", seconds, *flags)
            if not answer["error"]["message"].endswith("no answer"):
                break
        assert code == 3 and cause in answer["error"]["message"], answer
    code, answer = paramctl(one_way.address, "status", "--tls-ca", keys / "ca.key")
    assert code == 2 and "ca.key has no certificate" in answer["error"]["message"]


def test_daemons_reach_each_other(keys):
    cluster = {"ps": free_addresses(2)}
    with (
        Daemon.in_cluster(cluster, "ps", 0, *mutual_flags(keys)) as near,
        Daemon.in_cluster(cluster, "ps", 1, *mutual_flags(keys)) as far,
    ):
        first, second = grpc_client(near, keys, "client"), grpc_client(far, keys, "client")
        devices = [f"/job:ps/replica:0/task:{index}/device:CPU:0" for index in range(2)]
        edge = {"tensor_name": "edge", "send_device": devices[1], "recv_device": devices[0]}
        graph = Graph(message("DeviceAttributes"))
        graph.add("_Send", graph.const(np.float32([4, 5])), name="send", T=tf.float32, **edge)
        graph.const(7.0, name="seven")
        lists = {"Tin": {}, "Tout": {"type": [1]}, "feed_names": {}, "fetch_names": {"s": [b"seven"]}}
        attrs = {name: AttrValue(list=value) for name, value in lists.items()}
        attrs["handle"] = AttrValue(s=second.register(graph, fetches=["seven"], targets=["send"]).encode())
        graph = Graph(message("DeviceAttributes"))
        graph.add("StarRunGraph", name="by_star", target=AttrValue(s=far.address.encode()), **attrs)
        graph.add("_Recv", name="by_grpc", tensor_type=tf.float32, **edge)
        result = first.run(first.register(graph, fetches=["by_star", "by_grpc"]), step=(5, 1))
        assert (result["by_star:0"], list(result["by_grpc:0"])) == (7, [4, 5])


def test_files_as_they_are_pasted(keys, tmp_path):
    text = (keys / "ps.key").read_text() + "\n" + (keys / "ps.crt").read_text()
    both = tmp_path / "both.pem"
    both.write_bytes(("\ufeff" + "".join(f"  {line} \r\n\r\n" for line in text.splitlines()).rstrip()).encode())
    with Daemon.alone("--tls-cert", both, "--tls-key", both) as task:
        assert paramctl(task.address, "status", *trusting(keys))[1]["path"] == "star"


def test_joined_files_may_each_have_a_byte_order_mark(keys, tmp_path):
    both = tmp_path / "both.pem"
    both.write_bytes(b"".join((keys / name).read_text().encode("utf-8-sig") for name in ("ps.key", "ps.crt")))
    with Daemon.alone("--tls-cert", both, "--tls-key", both) as task:
        assert paramctl(task.address, "status", *trusting(keys))[1]["path"] == "star"


def test_bad_files_are_named(keys):
    (keys / "wide.crt").write_text((keys / "ps.crt").read_text(), "utf-16")
    locking = ["openssl", "pkey", "-in", "ps.key", "-aes128", "-passout", "pass:word", "-out", "locked.key"]
    subprocess.run(locking, cwd=keys, check=True)
    (keys / "cut.crt").write_text((keys / "ps.crt").read_text()[:-100])
    for flags, cause in [
        ("--tls-cert ps.crt", "both --tls-cert and --tls-key"),
        ("--tls-client-ca ca.crt", "need TLS on"),
        ("--tls-cert absent.crt --tls-key ps.key", "absent.crt"),
        ("--tls-cert wide.crt --tls-key ps.key", "wide.crt is not in PEM form: line 1: the byte 0xFF is not UTF-8"),
        ("--tls-cert ps.key --tls-key ps.crt", "ps.key has no certificate"),
        ("--tls-cert ps.crt --tls-key ps.crt", "ps.crt has no private key"),
        ("--tls-cert cut.crt --tls-key ps.key", "cut.crt has a certificate that cannot be used"),
        ("--tls-cert ps.crt --tls-key client.key", "client.key is not the key"),
        ("--tls-cert ps.crt --tls-key locked.key", "locked.key is encrypted"),
    ]:
        command = [PARAMD, "--check-config", *flags.split()]
        done = subprocess.run(command, capture_output=True, text=True, cwd=keys, env=environment())
        assert done.returncode == 2 and cause in done.stderr, done.stderr


def test_the_members_of_a_collective_group_use_tls(keys):
    with Cluster([Daemon] * 3, *mutual_flags(keys), *trusting(keys)) as cluster:
        command = [BUILD / "bin/paramd-bench", "--workload", "allreduce", "--target", ",".join(cluster.addresses)]
        command += ["--sizes", "4K,2M", "--seconds", "0.05", *identity(keys, "client"), *trusting(keys)]
        subprocess.run(command, check=True, timeout=90)


@pytest.mark.parametrize("path", ["grpc", "star"])
def test_a_client_that_names_no_authority_trusts_the_systems(keys, one_way, path):
    command = [BUILD / "bin/paramctl", "--target", one_way.address, "--tls", "--path", path, "tables"]
    subprocess.run([*on_a_system_that_trusts(keys / "ca.crt"), *command], env=environment(), check=True, timeout=60)
