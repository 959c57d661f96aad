"""What the tests of clients on replicated clusters share."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from harness.members import Cluster
from harness.tasks import wait_for


def settled_cluster(count=3, *flags, **options):
    cluster = Cluster(count, *flags, **options)
    with contextlib.ExitStack() as stack:
        stack.push(cluster)
        cluster.wait_until_settled()
        stack.pop_all()
    return cluster


class Load:
    """Calls each function again and again, on a thread of its own. `counts` says how often each has returned.

    A load that `rests` is at full speed only around each `wait_for_progress`, which is where a test puts its faults. At
    other times it pauses between calls, since it would otherwise take all cores for as long as a cluster settles.
    """

    def __init__(self, *functions, rests=False):
        self.counts, self._stop = [0] * len(functions), threading.Event()
        self._rests, self._busy_until = rests, 0
        self._threads = ThreadPoolExecutor(len(functions))
        self._futures = [self._threads.submit(self._repeat, *numbered) for numbered in enumerate(functions)]

    def _repeat(self, index, function):
        while not self._stop.is_set():
            function()
            self.counts[index] += 1
            if self._rests and time.monotonic() > self._busy_until:
                time.sleep(0.01)

    def wait_for_progress(self, calls=3):
        def has_progressed():
            self._busy_until = time.monotonic() + 0.2
            for future in self._futures:
                if future.done():
                    future.result()
            return all(count >= earlier + calls for count, earlier in zip(self.counts, before))

        before = list(self.counts)
        wait_for(has_progressed, "calls to go on", 60)

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        self._stop.set()
        self._threads.shutdown()
        for future in [] if error_type else self._futures:
            future.result()


# Each leaves the cluster settled, with as many members as before. `meanwhile` runs while the member is away.


def kill_and_return(cluster, member, meanwhile):
    member.kill()
    meanwhile()
    member.start()
    cluster.wait_until_settled()


def freeze_and_thaw(cluster, member, meanwhile):
    member.freeze()
    try:
        meanwhile()
    finally:
        member.thaw()
    cluster.wait_until_settled()


def drain_and_replace(cluster, member, meanwhile):
    cluster.add()
    member.paramctl("drain")
    member.stop()
    meanwhile()
    cluster.wait_until_settled()


UPHEAVALS = [kill_and_return, freeze_and_thaw, drain_and_replace]
