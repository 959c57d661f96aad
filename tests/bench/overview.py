"""Runs the main benchmarks, each in a process of its own, and then reports their results (see report.py).

    make bench ARGS="[--quick] [--publish] [PART ...]"

Parts that are not named keep the results of their last run.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import results
from harness.tasks import ROOT
from report import report

ONE_ROUND = "--rounds 1"
ONE_SHORT_ROUND = "--rounds 1 --seconds 0.1"
# A part's Python environment, its script with the arguments, and the arguments that --quick adds.
PARTS = {
    "tables": ("tf", "tables.py", ONE_ROUND),
    "torch": ("torch", "torch_step.py", ONE_ROUND),
    "keras": ("tf", "keras_step.py", ONE_SHORT_ROUND),
    "serving": ("tf", "serving.py reads", ONE_ROUND),
    "failover": ("tf", "failover.py pauses --rounds 3", ONE_ROUND),
    "strategy": ("tf", "strategy.py adagrad", ONE_SHORT_ROUND),
    "graph": ("tf", "cost.py --seconds 1", ONE_SHORT_ROUND),
    "native": ("tf", "native.py --seconds 0.7", ONE_SHORT_ROUND),
    "allreduce": ("tf", "allreduce.py --sizes 4096,16777216 --seconds 0.7", ONE_SHORT_ROUND),
    "checkpoint": ("tf", "checkpoint.py --rounds 3 sparse", f"{ONE_ROUND} --mib 16"),
}


def run_keras(command):
    """That script prints its medians as a table in milliseconds, and they are saved as one round."""
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, end="")
    if not done.returncode:
        heading, *rows = (re.split(r" {2,}", line) for line in done.stdout[done.stdout.index("ms a") :].splitlines())
        results.save("keras", "step", [{row[0]: float(row[heading.index("all")]) * 1000 for row in rows}])
    return done.returncode


def run_part(name, is_quick):
    """Returns whether it succeeded."""
    environment, command, quick_arguments = PARTS[name]
    script, *arguments = command.split() + (quick_arguments.split() if is_quick else [])
    python = subprocess.check_output([ROOT / "deploy/python-env", environment], text=True).strip()
    print(f"\n==== {name}: {script} {' '.join(arguments)}", flush=True)
    start = time.monotonic()
    run = run_keras if name == "keras" else subprocess.call
    code = run([python, "-B", Path(__file__).with_name(script), *arguments])
    print(f"==== {name} {'failed after' if code else 'took'} {time.monotonic() - start:.0f} s", flush=True)
    return code == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=" ".join(PARTS))
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--quick", action="store_true", help="only check that the parts run; the figures are rough")
    choice.add_argument("--publish", action="store_true", help="update the manual's figures and chart")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown: {' '.join(sorted(unknown))}")
    failed = [name for name in args.parts if not run_part(name, args.quick)]
    report(args.publish and not failed)
    if failed:
        sys.exit(f"These parts failed, so their figures are old or missing, and nothing was published: {failed}")


if __name__ == "__main__":
    main()
