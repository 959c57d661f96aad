"""What the tests of followers share."""

import http.client
import json

import numpy as np

import paramd
from conftest import DAEMON_ENVIRONMENT
from harness.tasks import Daemon, wait_for


class Follower(Daemon):
    """Of `source`, which is a list of addresses, or None if the flags name a save."""

    def __init__(self, source, *flags, address="127.0.0.1:0", env=None):
        following = ["--follow", ",".join(source)] if source else []
        flags = ["--listen", address, "--http", "0", "--threads", "2", *following, *flags]
        super().__init__(*flags, env=DAEMON_ENVIRONMENT | (env or {}))
        self.http = self.wait_for_log(r"status page is at http://(\S+)/")[1]

    def get(self, path):
        connection = http.client.HTTPConnection(self.http, timeout=60)
        try:
            connection.request("GET", path)
            answer = connection.getresponse()
            return answer.status, answer.read().decode()
        finally:
            connection.close()

    def state(self):
        return json.loads(self.get("/status.json?limit=1")[1])["follower"]

    def wait_for_trouble(self, words):
        wait_for(lambda: words in self.state().get("trouble", ""), f"the follower to say {words!r}")

    def wait_for_scans(self):
        wait_for(lambda: not self.state()["scanning_shards"], "the follower to read all shards in full")

    def open(self, name):
        """Waits until it has the table."""
        wait_for(lambda: name in [info.name for info in paramd.list_tables(self.address)], f"the table {name}")
        return paramd.EmbeddingTable.open(self.address, name, read_only=True)


UNKNOWN_KEYS = np.arange(-20, 0)


def is_equal(copy, table):
    rows, expected = copy.export(), table.export()
    return (
        np.array_equal(rows.keys, expected.keys)
        and rows.values.tobytes() == expected.values.tobytes()
        and np.array_equal(copy.pull(UNKNOWN_KEYS), table.pull(UNKNOWN_KEYS, training=False))
    )


def wait_until_equal(copy, table):
    """In every bit of every row, and in how keys without a row read."""
    wait_for(lambda: is_equal(copy, table), f"the follower to equal {table.name}")


def stepper(table, key_count=3000, batch=200, seed=0):
    """Each call of the result takes a step, and removes a few keys."""
    random = np.random.default_rng(seed)

    def step():
        keys = random.integers(0, key_count, batch)
        table.pull(keys)
        table.push(keys, random.standard_normal((batch, table.dim), np.float32))
        table.remove(random.integers(0, key_count, 5))

    return step


def train(table, steps=10, **options):
    step = stepper(table, **options)
    for _ in range(steps):
        step()
    return table
