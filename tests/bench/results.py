"""The results that benchmarks leave in build/bench, from which report.py makes the tables and the chart.

A part is one script. For each of its workloads it saves a list of rounds, and a round maps names to numbers.
"""

import json
import statistics

from harness.tasks import BUILD

FOLDER = BUILD / "bench"


class Rounds:
    def __init__(self, rounds):
        self._rounds = rounds

    def median(self, name):
        return statistics.median(figures[name] for figures in self._rounds)

    def most(self, name):
        return max(figures[name] for figures in self._rounds)

    def ratio(self, over, under):
        """The median of the ratios within each round, so that a slow spell of the machine falls on both alike."""
        return statistics.median(figures[over] / figures[under] for figures in self._rounds)


def _path(part, workload):
    return FOLDER / part / f"{workload}.json"


def save(part, workload, rounds):
    """Replaces what an earlier run left for this workload."""
    path = _path(part, workload)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(list(rounds), default=float))


def load(part, workload):
    """Raises FileNotFoundError if that workload has not been run."""
    return Rounds(json.loads(_path(part, workload).read_text()))
