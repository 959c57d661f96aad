"""A real etcd of one or more nodes, as child processes on loopback."""

import base64
import functools
import json
import os
import shutil
import subprocess
import tempfile
import urllib.request
from pathlib import Path

from harness.tasks import ROOT, Process, free_addresses, wait_for


@functools.cache
def etcd_program():
    return subprocess.run([ROOT / "deploy/etcd"], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _encoded(text):
    return base64.b64encode(text.encode()).decode()


class EtcdNode:
    """It keeps its addresses and its data through `kill` and `start`."""

    def __init__(self, folder, address, peer_address, tls):
        self.folder, self.address, self.peer_url, self._tls = folder, address, f"http://{peer_address}", tls
        self.url = f"{'https' if tls else 'http'}://{address}"
        self.command = self.process = None

    def start(self):
        self.process = Process(self.command, env={"LD_PRELOAD": ""})

    def kill(self):
        self.process.kill()

    def freeze(self):
        self.process.freeze()

    def thaw(self):
        self.process.thaw()

    def call(self, method, **request):
        """Calls a method such as "kv/put" through etcd's JSON gateway."""
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        )
        with opener.open(f"{self.url}/v3/{method}", json.dumps(request).encode(), timeout=10) as answer:
            return json.load(answer)

    def is_serving(self):
        assert self.process.process.poll() is None, f"etcd has exited:\n{self.process.log()}"
        try:
            return bool(self.call("kv/range", key=_encoded("any")))
        except OSError:
            return False

    def is_leader(self):
        status = self.call("maintenance/status")
        return status.get("leader") == status["header"]["member_id"]

    def put(self, key, value):
        """Returns the revision, as `delete` does."""
        return int(self.call("kv/put", key=_encoded(key), value=_encoded(value))["header"]["revision"])

    def delete(self, key):
        return int(self.call("kv/deleterange", key=_encoded(key))["header"]["revision"])

    def compact(self, revision):
        self.call("kv/compaction", revision=revision, physical=True)

    def keys(self, prefix):
        """Gives the value of each key under the prefix and a slash."""
        pairs = self.call("kv/range", key=_encoded(prefix + "/"), range_end=_encoded(prefix + "0")).get("kvs", [])
        return {base64.b64decode(pair["key"]).decode(): base64.b64decode(pair.get("value", "")) for pair in pairs}


class Etcd:
    """`endpoints` is the value for --etcd. `flags` go to each node.

    `tls` is the ssl.SSLContext with which the tests reach an etcd whose flags give it a certificate. With `machine`, of
    harness.machines, a single node runs there, and is out of this process's reach.
    """

    def __init__(self, nodes=1, *flags, tls=None, machine=None):
        # etcd syncs each write, and a disk that other tests keep busy would make it lose its leader.
        self._folder = tempfile.TemporaryDirectory(
            prefix="etcd-", dir="/dev/shm" if os.path.isdir("/dev/shm") else None
        )
        self._machine = machine
        addresses = [f"{machine.address}:2379"] if machine else free_addresses(nodes)
        self.nodes = [
            EtcdNode(Path(self._folder.name, f"node{index}"), address, peer_address, tls)
            for index, (address, peer_address) in enumerate(zip(addresses, free_addresses(nodes), strict=True))
        ]
        self.endpoints = ",".join(addresses)
        peers = ",".join(f"{node.folder.name}={node.peer_url}" for node in self.nodes)
        # A lone node waits out an election's time-out before it leads.
        timing = ["--heartbeat-interval=10", "--election-timeout=100"] if nodes == 1 else []
        for node in self.nodes:
            node.command = [
                *(machine.prefix if machine else []),
                etcd_program(),
                f"--name={node.folder.name}",
                f"--data-dir={node.folder}",
                f"--listen-client-urls={node.url}",
                f"--advertise-client-urls={node.url}",
                f"--listen-peer-urls={node.peer_url}",
                f"--initial-advertise-peer-urls={node.peer_url}",
                f"--initial-cluster={peers}",
                *timing,
                *flags,
            ]
        try:
            self.start()
        except BaseException:
            self.stop()
            raise

    def start(self):
        """Starts all nodes, and returns once they serve."""
        for node in self.nodes:
            node.start()
        for node in self.nodes:
            if self._machine:
                node.process.wait_for_log("ready to serve client requests")
            else:
                wait_for(node.is_serving, "etcd to serve", pause=0.02)

    def kill(self):
        for node in self.nodes:
            if node.process:
                node.kill()

    def wipe(self):
        """Kills all nodes, and removes their data."""
        self.kill()
        for node in self.nodes:
            shutil.rmtree(node.folder)

    def leader(self):
        return wait_for(lambda: next(filter(EtcdNode.is_leader, self.nodes), None), "etcd to have a leader")

    def stop(self):
        self.kill()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
