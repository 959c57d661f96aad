"""The socket on which systemd listens to a service."""

import contextlib
import socket


class NotifySocket(contextlib.AbstractContextManager):
    """`name` is a path, or starts with @ for an abstract socket. Each message is a dict."""

    def __init__(self, name):
        self.name = str(name)
        self.heard = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind("\0" + self.name[1:] if self.name.startswith("@") else self.name)

    def environment(self, watchdog=None):
        return {"NOTIFY_SOCKET": self.name} | ({"WATCHDOG_USEC": str(int(watchdog * 1e6))} if watchdog else {})

    def _receive(self, timeout):
        self._socket.settimeout(timeout)
        self.heard.append(dict(line.split("=", 1) for line in self._socket.recv(4096).decode().splitlines()))
        return self.heard[-1]

    def wait_for(self, key):
        for _ in range(1000):
            if key in (message := self._receive(60)):
                return message
        raise AssertionError(f"no {key} among {self.heard[-10:]}")

    def pending(self):
        messages = []
        with contextlib.suppress(BlockingIOError):
            while True:
                messages.append(self._receive(0))
        return messages

    def __exit__(self, *_):
        self._socket.close()
