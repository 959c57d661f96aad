"""A server on this machine, as a child that ends with this process."""

import atexit
import collections
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Self

from paramd._errors import DeadlineExceeded, Error

_KEPT_LOG_LINES = 1000
_STOP_SECONDS = 600  # a last snapshot may be large

# Asks the kernel for SIGTERM when the thread that started it ends (PR_SET_PDEATHSIG), and becomes the server.
_LAUNCHER = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGTERM))
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


class Child:
    """Is made once a line of its log matches `listening`. It runs until `stop`, or until this process ends."""

    def __init__(
        self, command: list[str], environment: dict[str, str], listening: str, timeout: float, folder: str | None = None
    ) -> None:
        self._name, self._owner = os.path.basename(command[0]), os.getpid()
        self._log: collections.deque[str] = collections.deque(maxlen=_KEPT_LOG_LINES)
        self._process: subprocess.Popen[str] | None = None
        match: Future[re.Match[str]] = Future()
        launch = [sys.executable, "-ISc", _LAUNCHER, str(self._owner), *command]
        arguments = (launch, environment, folder, listening, match)
        self._watcher = threading.Thread(target=self._watch, args=arguments, name=f"{self._name} log", daemon=True)
        self._watcher.start()
        try:
            self._listening = match.result(timeout)
        except BaseException as error:
            self.stop()
            if isinstance(error, TimeoutError):
                raise DeadlineExceeded(f"{self._name} was not listening after {timeout} s:\n{self.log()}") from None
            raise
        atexit.register(self.stop)

    def _watch(
        self,
        command: list[str],
        environment: dict[str, str],
        folder: str | None,
        listening: str,
        match: Future[re.Match[str]],
    ) -> None:
        try:
            # A session of its own keeps Ctrl-C at a prompt from reaching it.
            with subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                cwd=folder,
                start_new_session=True,
                errors="replace",
            ) as process:
                self._process = process
                for line in process.stdout or ():
                    self._log.append(line)
                    if not match.done() and (found := re.search(listening, line)):
                        match.set_result(found)
            failure: Exception = Error(f"{self._name} exited with {process.returncode}:\n{self.log()}")
        except (OSError, ValueError) as error:
            failure = error
        if not match.done():
            match.set_exception(failure)

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._watcher.is_alive()

    def log(self) -> str:
        """The end of what it has written."""
        return "".join(self._log.copy())

    def _send(self, number: signal.Signals) -> None:
        if self._process and os.getpid() == self._owner:
            # A stopped process would not act on SIGTERM. SIGCONT comes first, since during the exit it would
            # discard the SIGSTOP that a sanitizer's leak check waits for.
            if number == signal.SIGTERM:
                self._process.send_signal(signal.SIGCONT)
            self._process.send_signal(number)

    def _wait(self) -> int | None:
        if not self._process or os.getpid() != self._owner:
            return None
        atexit.unregister(self.stop)
        self._watcher.join(_STOP_SECONDS)
        self._process.kill()
        return self._process.wait()

    def stop(self) -> int | None:
        """Sends SIGTERM, waits, and returns the exit code. Does nothing in a forked child."""
        self._send(signal.SIGTERM)
        return self._wait()

    def kill(self) -> None:
        """Ends it as a crash would, with SIGKILL, and waits."""
        self._send(signal.SIGKILL)
        self._wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def stop_together(children: Sequence[Child]) -> None:
    """Tells all to stop before it waits for any."""
    for child in children:
        child._send(signal.SIGTERM)
    for child in children:
        child._wait()
