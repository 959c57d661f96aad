"""The stock TensorFlow task that the tests share."""

import contextlib
import warnings

from harness import differential
from harness.tasks import Stock
from harness.worker import Worker

# On some processors stock swaps in oneDNN's kernels, whose error codes, spare outputs and node labels are their own.
OWN_KERNELS = {"TF_ENABLE_ONEDNN_OPTS": "0"}


class Oracle(contextlib.ExitStack):
    task = None

    def connect(self):
        """A client of the task. If bad input has crashed it, another starts."""
        if not self.task or not self._client.is_answered():
            self.task = self.enter_context(Stock.alone(OWN_KERNELS))
            self._client = Worker(self.task.address)
        return self._client

    def outcome(self, op, case):
        """A crash may be the late effect of an earlier case, so only one that a new task repeats is this case's."""
        with contextlib.suppress(differential.TaskDied):
            return differential.outcome(self._client if self.task else self.connect(), op, case)
        warnings.warn(f"stock died by {op.name} {case}, and is asked again:\n{self.task.log()[-2000:]}", stacklevel=2)
        return differential.outcome(self.connect(), op, case)
