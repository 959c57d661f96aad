"""A replicated cluster of paramd on loopback, whose members can be killed, frozen, restarted and added."""

import contextlib
import itertools
import json
import os
import subprocess
import tempfile
from pathlib import Path

from harness.etcd import Etcd
from harness.tasks import BUILD, Daemon, environment, free_addresses, wait_for

# Under ASan the tests' own process may have the runtime preloaded, and its leaks ignored. The members' are not.
_ENVIRONMENT = {"LD_PRELOAD": "", "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":detect_leaks=1"}
_prefixes = (f"test{number}" for number in itertools.count())


class Member:
    """It keeps its address, flags and state directory through restarts. `daemon` is its newest process."""

    def __init__(self, address, state_dir, flags, env, wrapper):
        self.address, self.state_dir, self.flags = address, state_dir, list(flags)
        self._env, self._wrapper = _ENVIRONMENT | (env or {}), wrapper
        self.daemon, self.is_running = None, False

    def start(self):
        """Returns once it listens, which may be before it has joined."""
        flags = ["--listen", self.address, "--state-dir", str(self.state_dir or "off"), *self.flags]
        self.daemon = Daemon(*flags, env=self._env, wrapper=self._wrapper)
        self.is_running = True

    def kill(self):
        self.is_running = False
        self.daemon.kill()

    def stop(self):
        """Sends SIGTERM, and requires exit 0."""
        if self.is_running:
            self.is_running = False
            self.thaw()
            self.daemon.stop()

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        self.daemon.freeze()

    def thaw(self):
        self.daemon.thaw()

    def log(self):
        return self.daemon.log()

    def paramctl(self, command, *arguments, check=True, timeout=120):
        """Runs paramctl on this member, and returns the finished process."""
        words = [*self._wrapper, BUILD / "bin/paramctl", command, "--target", self.address, *arguments]
        run = subprocess.run(words, capture_output=True, text=True, env=environment(**self._env), timeout=timeout)
        assert run.returncode == 0 or not check, run.stderr
        return run

    def report(self):
        """The cluster as this member sees it: as `paramctl members --json` prints it."""
        return json.loads(self.paramctl("members", "--json").stdout)


class Cluster(contextlib.ExitStack):
    """Starts `count` members with these flags. It has an etcd of its own unless it is given one, which it may share.

    Leaving the `with` block stops the members that run, and requires exit 0 of each, so that sanitizers are heard.
    """

    def __init__(self, count=3, *flags, etcd=None, has_state=True, env=None):
        super().__init__()
        self.members, self.prefix, self._has_state, self._env = [], next(_prefixes), has_state, env
        try:
            self.etcd = etcd or self.enter_context(Etcd())
            self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="members-")))
            self.flags = ["--etcd", self.etcd.endpoints, "--etcd-prefix", self.prefix, "--threads", "2", *flags]
            self.callback(self._kill_all)
            self.push(self._stop_all)
            for _ in range(count):
                self.add()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise

    def add(self, *flags, env=None, machine=None):
        """Starts one more member, on loopback or on a machine of harness.machines, and returns it."""
        number = len(self.members)
        address = f"{machine.address}:{2222 + number}" if machine else free_addresses(1)[0]
        state_dir = self._folder / f"member{number}/state" if self._has_state else None
        wrapper = machine.prefix if machine else ()
        member = Member(address, state_dir, [*self.flags, *flags], (self._env or {}) | (env or {}), wrapper)
        member.start()
        self.members.append(member)
        return member

    @property
    def running(self):
        return [member for member in self.members if member.is_running]

    @property
    def addresses(self):
        return [member.address for member in self.running]

    def wait_until_settled(self, timeout=60):
        """Waits until each running member sees just those as up, and every partition where it is wanted."""

        def sees_it_settled(member):
            run = member.paramctl("members", "--json", check=False)
            report = json.loads(run.stdout or "{}")
            present = {other["address"] for other in report.get("members", []) if other["state"] != "down"}
            return report.get("is_settled") and present == set(self.addresses)

        wait_for(lambda: all(map(sees_it_settled, self.running)), "the cluster to settle", timeout, pause=0.1)

    def _stop_all(self, error_type, *_):
        if error_type:
            for member in self.members:
                print(f"---- The end of the log of {member.address} ----\n{member.log()[-4000:]}")
            return
        # All are told at once, so that none builds copies on another that is about to stop.
        for member in self.running:
            # No SIGCONT may come later. It would discard the SIGSTOP that ASan's leak check waits for at the exit.
            member.thaw()
            member.daemon.process.terminate()
        for member in self.running:
            member.daemon.stop()

    def _kill_all(self):
        for member in self.running:
            member.kill()
