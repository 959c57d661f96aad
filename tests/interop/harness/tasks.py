"""paramd and stock TensorFlow tasks, as child processes on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[3]
BUILD = ROOT / os.environ.get("PARAMD_BUILD", "build")
PARAMD = BUILD / "bin" / "paramd"
SANITIZED = BUILD.name in ("asan", "tsan")
_reservations = []


def on_a_system_that_trusts(authority):
    """What to put before a command, so that it alone sees this file as the system's list of authorities."""
    script = 'mount --bind "$0" /etc/ssl/certs/ca-certificates.crt && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, authority]


def free_addresses(count):
    """Ports that refuse connections until a task listens on them, and that nobody else is given meanwhile.

    Each stays bound for as long as this process lives. Linux passes over a bound port when it is asked for port 0, but
    lets a server that names the port listen there, if both have set SO_REUSEADDR.
    """
    sockets = [socket.socket() for _ in range(count)]
    for reservation in sockets:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
    _reservations.extend(sockets)
    return [f"127.0.0.1:{reservation.getsockname()[1]}" for reservation in sockets]


def wait_for(condition, what, timeout=60, pause=0.005):
    """Polls until `condition` gives something true, and returns that. A dear one should have a longer `pause`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause)
    return result


def sample_until(measure, saw_load):
    """Repeats a measurement over a short interval, which a load can miss on a busy machine, and returns the last."""
    deadline = time.monotonic() + 60
    while not saw_load(sample := measure()):
        assert time.monotonic() < deadline, f"no sample saw the load; the last was {sample}"
    return sample


def task_flags(cluster, job="ps", index=0):
    return ["--cluster", json.dumps(cluster), "--job", job, "--task", str(index)]


def environment(**extra):
    """Without the settings of whoever runs the tests. Calls that a test leaves waiting do not delay its end."""
    theirs = ("TF_CONFIG", "PARAMD_", "NOTIFY_SOCKET", "WATCHDOG_", "STATE_DIRECTORY", "SYSTEMD_EXEC_PID")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    threads = {"PARAMD_THREADS": os.environ["TEST_THREADS"]} if "TEST_THREADS" in os.environ else {}
    return inherited | {"PARAMD_DRAIN_TIMEOUT": "0"} | threads | extra


class Process:
    def __init__(self, command, env=None):
        self._log = tempfile.NamedTemporaryFile(prefix="task-", suffix=".log")  # noqa: SIM115 - lives with the task
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=environment(**env or {}))

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_for_log(self, pattern):
        def search():
            ended = self.process.poll() is not None
            found = re.search(pattern, self.log())
            assert found or not ended, f"the task exited with {self.process.returncode}:\n{self.log()}"
            return found

        return wait_for(search, f"{pattern!r} in the log")

    def cpu_seconds(self):
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def memory_mb(self, field="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(field + ":")[1].split()[0]) / 1024

    def freeze(self):
        """Returns once all its threads have stopped. Its kernel still acknowledges packets."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Daemon(Process):
    """A listening paramd. Leaving the `with` block sends SIGTERM and requires exit 0, so sanitizers are heard."""

    def __init__(self, *flags, env=None, wrapper=()):
        super().__init__([*wrapper, PARAMD, *flags], env)
        self._killed = False
        try:
            self.address = self.wait_for_log(r"listening on (\S+)\n")[1]
        except BaseException:
            self.kill()
            raise

    @classmethod
    def alone(cls, *flags, **options):
        return cls("--listen", "127.0.0.1:0", *flags, **options)

    @classmethod
    def in_cluster(cls, cluster, job="ps", index=0, *flags, **options):
        return cls(*task_flags(cluster, job, index), *flags, **options)

    def kill(self):
        self._killed = True
        super().kill()

    def stop(self):
        if self._killed:
            return
        self.process.terminate()
        try:
            code = self.process.wait(60)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"paramd has not stopped:\n{self.log()}") from None
        finally:
            self.kill()
        assert code == 0, f"paramd exited with {code}:\n{self.log()}"
        assert "the stop is stuck" not in self.log(), self.log()


class Stock(Process):
    """A listening stock TensorFlow task."""

    # The tests make it lean. Benchmarks, which report its memory, start it as users do.
    is_lean = False

    def __init__(self, cluster, job="ps", index=0, *flags, env=None):
        script = Path(__file__).with_name("stock_server.py")
        flags += ("--lean",) * self.is_lean
        super().__init__([sys.executable, script, *task_flags(cluster, job, index), *flags], env)
        self.address = cluster[job][index]
        try:
            self.wait_for_log("the task is listening")
        except BaseException:
            self.kill()
            raise

    @classmethod
    def alone(cls, env=None):
        return cls({"ps": free_addresses(1)}, env=env)

    @classmethod
    def in_cluster(cls, *arguments):
        return cls(*arguments)

    def stop(self):
        self.kill()
