"""What systemd hears, draining and --idle-exit."""

import os
import resource
import signal
import socket
import subprocess
import time

import pytest

from harness.notify import NotifySocket
from harness.tasks import ROOT, Daemon, wait_for
from harness.worker import Worker, fails_with, fetched


def relay(worker):
    """Two graphs of one step: the first hands on what the second sends."""
    first, second = worker.graph(), worker.graph()
    first.send(first.receive("edge"), "out")
    second.send(second.const([4.0]), "edge")
    return worker.register(first), worker.register(second)


def park(worker, handle, step_id):
    call = worker.start_run(handle, fetches=["out"], step_id=step_id)
    worker.until_waiting(1, step_id=step_id)
    return call


@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_hears_ready_watchdog_and_stopping(tmp_path, abstract):
    with NotifySocket(f"@paramd-test-{os.getpid()}" if abstract else tmp_path / "notify") as systemd:
        with Daemon.alone(env=systemd.environment(watchdog=0.1)) as daemon:
            ready = systemd.wait_for("READY")
            assert ready["STATUS"].startswith(f"Serving /job:ps/task:0 on {daemon.address}: 0 runs/s")
            for _ in range(3):
                systemd.wait_for("WATCHDOG")
        systemd.wait_for("STOPPING")
        assert all(" info: " in line for line in daemon.log().splitlines())


def test_the_probe_passes_quietly_under_mutual_tls_and_an_allow_list_without_loopback(tmp_path):
    subprocess.run([ROOT / "deploy/install-packages", "tls-tests"], check=True)
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ps -keyout key -out cert"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = [f"--tls-cert={tmp_path}/cert", f"--tls-key={tmp_path}/key", f"--tls-client-ca={tmp_path}/cert"]
    for index, flags in enumerate([tls, ["--allow", "192.0.2.0/24"]]):
        systemd = NotifySocket(tmp_path / f"notify{index}")
        with systemd, Daemon.alone(*flags, env=systemd.environment(watchdog=0.1)) as daemon:
            before = daemon.log()
            for _ in range(5):
                systemd.wait_for("WATCHDOG")
            assert daemon.log() == before


def test_a_failed_start_is_not_ready(tmp_path, daemon):
    with NotifySocket(tmp_path / "notify") as systemd:
        with pytest.raises(AssertionError, match="exited with 1"):
            Daemon("--listen", daemon.address, env=systemd.environment())
        assert systemd.pending() == []


def test_the_status_line_follows_the_load_and_no_watchdog_is_fed_unasked(tmp_path):
    with NotifySocket(tmp_path / "notify") as systemd, Daemon.alone(env=systemd.environment()) as daemon:
        worker = Worker(daemon.address)
        call = park(worker, relay(worker)[0], 1)
        wait_for(lambda: "1 steps under way" in systemd.wait_for("STATUS")["STATUS"], "the status")
        call.cancel()
        assert not any("WATCHDOG" in message for message in systemd.heard)


def test_the_watchdog_starves_when_the_port_accepts_no_more(tmp_path):
    """The daemon lives and serves its old connections, but a new worker would hang."""
    with NotifySocket(tmp_path / "notify") as systemd, Daemon.alone(env=systemd.environment(watchdog=0.2)) as daemon:
        worker = Worker(daemon.address)
        systemd.wait_for("WATCHDOG")
        pid = daemon.process.pid
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        host, port = daemon.address.split(":")
        with socket.create_connection((host, int(port))):
            daemon.wait_for_log("Too many open files")
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        daemon.wait_for_log("the gRPC port has served no new connection")
        systemd.pending()
        systemd.heard.clear()
        wait_for(lambda: systemd.wait_for("STATUS")["STATUS"].startswith("Not serving"), "the status")
        assert worker.is_answered() and not any("WATCHDOG" in message for message in systemd.heard)


def test_a_step_under_way_finishes_and_a_new_one_is_refused():
    with Daemon.alone("--drain-timeout", "50s") as daemon:
        worker = Worker(daemon.address)
        first, second = relay(worker)
        waiting = park(worker, first, 7)
        daemon.process.terminate()
        daemon.wait_for_log("SIGTERM: shutting down")
        wait_for(lambda: worker.start_run(second).exception(), "the drain to begin")
        with fails_with("UNAVAILABLE", "shutting down"):
            worker.run(second, step_id=8)
        worker.run(second, step_id=7)
        assert list(fetched(waiting.result())["out"]) == [4]
        assert daemon.process.wait(20) == 0


def test_a_tensor_that_a_run_has_left_can_still_be_fetched():
    with Daemon.alone("--drain-timeout", "50s") as daemon:
        worker = Worker(daemon.address)
        first, second = relay(worker)
        waiting = park(worker, first, 1)  # keeps the drain going however slow this test is
        worker.run(second, step_id=2)
        daemon.process.terminate()
        daemon.wait_for_log("SIGTERM: shutting down")
        assert worker.call("RecvTensor", step_id=2, rendezvous_key=worker.graph().key("edge")).HasField("tensor")
        waiting.cancel()
        assert daemon.process.wait(20) == 0


@pytest.mark.parametrize(
    ("timeout", "signals", "logged"),
    [("0.2", 1, "unfinished after --drain-timeout 200ms, and now fail: 1"), ("1h", 2, "shutting down at once")],
)
def test_a_drain_ends_with_its_time_or_a_second_signal(timeout, signals, logged):
    with Daemon.alone("--drain-timeout", timeout) as daemon:
        worker = Worker(daemon.address)
        waiting = park(worker, relay(worker)[0], 1)
        for _ in range(signals):
            daemon.process.send_signal(signal.SIGINT)
            daemon.wait_for_log("SIGINT: shutting down")
        with fails_with("UNAVAILABLE", "shutting down"):
            waiting.result()
        assert daemon.process.wait(20) == 0 and logged in daemon.log()


def test_a_hang_up_stops_it_cleanly_except_under_nohup():
    with Daemon.alone(wrapper=["env", "--default-signal=HUP"]) as plain, Daemon.alone(wrapper=["nohup"]) as kept:
        for daemon in (kept, plain):
            daemon.process.send_signal(signal.SIGHUP)
        assert plain.process.wait(20) == 0 and "SIGHUP: shutting down" in plain.log()
        assert Worker(kept.address).is_answered() and "SIGHUP" not in kept.log()


def test_idle_exit_waits_for_the_job_to_begin_and_for_its_last_call():
    flags = ["--idle-exit", "0.5s"]
    with Daemon.alone(*flags) as unused, Daemon.alone(*flags) as waited_on, Daemon.alone(*flags) as finished:
        Worker(unused.address)
        worker = Worker(waited_on.address)
        waiting = park(worker, relay(worker)[0], 1)
        other = Worker(finished.address)
        other.run(other.register(other.graph()))
        wait_for(lambda: not other.is_answered(), "the exit, which status calls do not put off")
        assert finished.process.wait(20) == 0 and "idle for 500ms: shutting down" in finished.log()
        time.sleep(0.5)
        assert (unused.process.poll(), waited_on.process.poll()) == (None, None)
        waiting.cancel()
        assert waited_on.process.wait(20) == 0
