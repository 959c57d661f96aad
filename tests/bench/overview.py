"""Measures paramd, stock TensorFlow and the floors in one run, and draws the chart in build/cost.svg."""

import subprocess
import sys
from pathlib import Path

import chart
import cost
import native
from harness.tasks import BUILD
from measure import parse_options

UNCHANGED_CODE = {
    "counter": "One scalar update",
    "dense": "Adam on one 4 MiB variable",
    "many": "Adam on 100 small variables",
    "sparse": "Adagrad on 4,096 embedding rows",
}
ON_STAR = {
    "echo": "A scalar in and out",
    "many": "Push and pull 100 small variables",
    "rows": "Push and pull 4,096 embedding rows",
    "bulk": "4 MiB in and out",
}
# Each needs a process of its own.
SCRIPTS = {"strategy": ["adagrad"], "allreduce": [], "checkpoint": []}


def main():
    options = parse_options(__doc__, ["graph", "native", *SCRIPTS])
    groups = {}
    if "graph" in options.names:
        results = {name: cost.compare(name, options) for name in cost.WORKLOADS}
        bars = {label: results[name].ratio("stock", "paramd") for name, label in UNCHANGED_CODE.items()}
        groups["A TensorFlow training step, unchanged"] = bars
    if "native" in options.names:
        results = {name: native.compare(name, options) for name in native.WORKLOADS}
        groups["A call on the Star path"] = {
            label: results[name].ratio("stock", "Star") for name, label in ON_STAR.items()
        }
    if groups:
        (BUILD / "cost.svg").write_text(chart.draw(groups))
    for name in filter(options.names.__contains__, SCRIPTS):
        print(f"\n{name}", flush=True)
        subprocess.run([sys.executable, "-B", Path(__file__).with_name(f"{name}.py"), *SCRIPTS[name]], check=True)


if __name__ == "__main__":
    main()
