"""libparamd as its users meet it: through pkg-config, in the demo, and behind a firewall. tests/lib has its API."""

import contextlib
import ctypes
import json
import os
import re
import socket
import subprocess
import sys
import threading

import pytest

from harness.tasks import BUILD, ROOT, SANITIZED, Daemon


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_learns():
    output = output_of(ROOT / "examples/demo", BUILD / "bin", "500")
    losses = [[float(loss) for loss in re.findall(rf"client {client} .* loss (\S+)", output)] for client in range(4)]
    assert [len(own) for own in losses] == [5] * 4
    # The clients go at their own pace: one may end before the others have taught the model, or begin after.
    assert min(own[-1] for own in losses) < 0.65 < max(own[0] for own in losses)
    assert "examples/s." in output and "Both daemons have stopped" in output


@pytest.mark.parametrize("static", [False, True])
def test_a_program_builds_with_pkg_config(daemon, tmp_path, static):
    environment = os.environ | {"PKG_CONFIG_PATH": str(BUILD / "lib/pkgconfig")}
    flags = output_of("pkg-config", "--cflags", "--libs", *["--static"] * static, "paramd", env=environment).split()
    if static:
        flags[flags.index("-lparamd")] = "-l:libparamd.a"
    else:
        environment["LD_LIBRARY_PATH"] = str(BUILD / "lib")
    flags += ["-fsanitize=address,undefined"] * SANITIZED
    program = tmp_path / "click_model"
    output_of("cc", "-std=c11", "-pedantic", "-Werror", ROOT / "examples/click_model.c", *flags, "-lm", "-o", program)
    assert "reached by Star" in output_of(program, "init", daemon.address, daemon.address, env=environment)


@pytest.mark.parametrize("library, flag", [("libparamd.so", "-D"), ("libparamd.a", "-g")])
def test_exactly_the_headers_functions_are_exported(library, flag):
    header = re.sub(r"//.*|typedef [^;{]*;", "", (BUILD / "include/paramd.h").read_text())
    symbols = output_of("nm", "--defined-only", flag, BUILD / "lib" / library)
    assert set(re.findall(r" [A-Z] ([a-z]\w+)", symbols)) == set(re.findall(r"\b(pd_\w+)\((?!\*)", header))


@pytest.mark.skipif(SANITIZED, reason="a sanitised library cannot be loaded into a running program")
def test_it_connects_from_a_process_that_has_tensorflow_and_grpcio(daemon):
    assert {"tensorflow", "grpc"} <= sys.modules.keys()
    library, client = ctypes.CDLL(str(BUILD / "lib/libparamd.so")), ctypes.c_void_p()
    library.pd_connect.restype = ctypes.c_void_p
    assert library.pd_connect(daemon.address.encode(), None, ctypes.byref(client)) is None
    library.pd_client_close(client)


@contextlib.contextmanager
def forwarded(address):
    """The same port on another loopback host, where the Star port is closed."""
    host, port = address.rsplit(":", 1)

    def relay(source, sink):
        with contextlib.suppress(OSError), sink:
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def accept(listener):
        with contextlib.suppress(OSError):
            while near := listener.accept()[0]:
                far = socket.create_connection((host, int(port)))
                for ends in [(near, far), (far, near)]:
                    threading.Thread(target=relay, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.2", int(port))) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        yield f"127.0.0.2:{port}"
        listener.shutdown(socket.SHUT_RDWR)


def test_it_falls_back_to_grpc_unless_star_is_asked_for():
    with Daemon.alone() as daemon, forwarded(daemon.address) as address:
        output = output_of(BUILD / "bin/click_model", "init", address, daemon.address)
        assert re.findall(r"reached by (\w+)", output) == ["gRPC", "Star"]
        refused = subprocess.run([BUILD / "bin/paramd-bench", "--target", address, "--json"], capture_output=True)
        assert "cannot reach the Star port" in json.loads(refused.stdout)["error"]["message"]
