"""The commands that pip installs. Each becomes the program of its name that comes with the package.

They stand outside the package so that they start without importing it, or NumPy.
"""

import os
import signal
import sys


def _become(program: str) -> None:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    path = os.path.join(os.path.dirname(os.path.abspath(__file__)), "paramd/_native/bin", program)
    os.execv(path, [program, *sys.argv[1:]])


def paramd() -> None:
    _become("paramd")


def paramctl() -> None:
    _become("paramctl")


def paramd_bench() -> None:
    _become("paramd-bench")
