"""What the tests of a cluster's members share."""

import contextlib
import json
import urllib.error
import urllib.request

import numpy as np

import paramd
from clusters import Load
from counting import COUNTING, add_one, counts

KEYS = np.arange(2000)


@contextlib.contextmanager
def counting(cluster, tls=None):
    """Adds to all keys from two threads, reads from a third, and in the end requires that each push counted once."""
    daemons = paramd.Client(cluster.addresses[0], tls=tls) if tls else cluster.addresses
    table = paramd.EmbeddingTable(daemons, "counted", 4, timeout=120, **COUNTING)

    answered = []

    def add():
        add_one(table, KEYS)
        answered.append(1)

    def read():
        least = len(answered)
        assert table.pull(KEYS).min() >= least

    with Load(add, add, read, rests=True) as load:
        load.wait_for_progress()
        yield load
        load.wait_for_progress()
    assert counts(table, KEYS) == {len(answered): len(KEYS)}


def holders(member):
    return [set(partition["in_sync"]) for partition in member.report()["partitions"]]


def _get(member, path):
    address = member.daemon.wait_for_log(r"status page is at http://(\S+)/")[1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}{path}", timeout=60
    ) as page:
        return page.read()


def status_of(member):
    """For a member that has --http, as is the next."""
    return json.loads(_get(member, "/status.json"))


def is_ready(member):
    try:
        _get(member, "/readyz")
    except urllib.error.HTTPError as error:
        assert error.code == 503
        return False
    return True
