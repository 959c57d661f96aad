"""The workers of a MultiWorkerMirroredStrategy all run the same program, but share their tables.

So what replaces a table must happen once, and while no worker trains. They meet for that in a team's step, which they
then discard. Unlike TensorFlow's collectives, that works in any scope and has a time-out.
"""

import dataclasses
from collections.abc import Callable
from concurrent import futures
from typing import Self

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended

from paramd._embedding import EmbeddingTable
from paramd._errors import Aborted
from paramd._steps import Team
from paramd._table_group import TableGroup

_MEETING_TIMEOUT = 300
_HEARTBEAT_SECONDS = 30  # The chief's work may take far longer than the time-out, so it keeps meeting the others.

# What the chief tells the others, as the one gradient of a meeting.
_GOING_ON, _DONE, _FAILED = range(3)


@dataclasses.dataclass(frozen=True)
class Workers:
    """This process among the workers. The chief has rank 0."""

    rank: int = 0
    count: int = 1

    @classmethod
    def of_present_strategy(cls) -> Self:
        extended = tf.distribute.get_strategy().extended
        if not isinstance(extended, CollectiveAllReduceExtended):
            return cls()
        return cls(extended._id_in_cluster, extended._num_workers)

    def on_chief(self, table: EmbeddingTable, action: Callable[[], object]) -> None:
        """All workers call it. `action` runs on the chief while all wait, and if it fails, all raise."""
        if self.count == 1:
            action()
            return
        team = Team(f"workers of {table.id}", self.rank, self.count, _MEETING_TIMEOUT)
        _meet(team, table, _GOING_ON)
        if self.rank:
            while (news := _meet(team, table, _GOING_ON)) == _GOING_ON:
                pass
            if news == _FAILED:
                raise Aborted(f"the chief has failed to save or restore the table {table.name!r}, and says why")
            return
        with futures.ThreadPoolExecutor(1) as thread:
            work = thread.submit(action)
            while not futures.wait([work], _HEARTBEAT_SECONDS).done:
                _meet(team, table, _GOING_ON)
        _meet(team, table, _FAILED if work.exception() else _DONE)
        work.result()


def _meet(team: Team, table: EmbeddingTable, news: int) -> int:
    """Waits for all workers, and returns the sum of their news."""
    gradient = np.zeros((1, table.dim), np.float32)
    gradient[0, 0] = news
    try:
        with TableGroup([table]).stage([[0]], [gradient], team=team) as step:
            return round(step.norms[0] * team.size)
    except Aborted as error:
        raise Aborted(f"all workers must restore the table {table.name!r}, or save it, together: {error}") from None
