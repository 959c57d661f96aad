"""ps tasks and stock workers that can be killed and started again at their addresses."""

import contextlib

from harness.tasks import Daemon, Stock, free_addresses


class Cluster:
    def __init__(self, ps=2, workers=1, ps_kind=Daemon, worker_kind=Stock):
        addresses = free_addresses(ps + workers)
        self.spec, self.kinds = {"ps": addresses[:ps], "worker": addresses[ps:]}, {"ps": ps_kind, "worker": worker_kind}
        self.tasks, self._stack = {}, contextlib.ExitStack()

    def start_task(self, job, index):
        self.tasks[job, index] = self._stack.enter_context(self.kinds[job].in_cluster(self.spec, job, index))

    def kill_task(self, job, index):
        self.tasks[job, index].kill()

    def flags(self):
        return ["--ps", ",".join(self.spec["ps"]), "--worker", ",".join(self.spec["worker"])]

    def __enter__(self):
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.stop)
            for job, addresses in self.spec.items():
                for index in range(len(addresses)):
                    self.start_task(job, index)
            on_error.pop_all()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._stack.close()
