"""Installing the Python package with pip, into a virtual environment that borrows pip and NumPy from this one."""

import os
import shutil
import subprocess
import sys

from harness.tasks import ROOT

USE = """
import subprocess, sys, paramd
assert paramd.__file__.startswith(sys.prefix)
client = paramd.start().connect()
table = paramd.EmbeddingTable(client, "t", 2, optimizer=paramd.SGD(1), initializer=paramd.Normal(0, 0))
table.push([10**18], [[1, 2]])
assert table.pull(10**18).tolist() == [-1, -2]
assert b"paramd" in subprocess.check_output([sys.executable, "-m", "paramd", "--version"])
for command in ("paramd", "paramctl", "paramd-bench"):
    assert command in subprocess.check_output([f"{sys.prefix}/bin/{command}", "--help"], text=True)
"""


def environment(build):
    """With a `build` of None, pip has to compile."""
    dropped = ("PARAMD_BUILD", "PYTHONPATH", "MAKEFLAGS", "MAKELEVEL", "MODE")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | ({"PARAMD_BUILD": str(build)} if build else {})


def commit(paths, folder):
    """Puts these paths of the checkout into a new repository, and returns its URL."""
    repository = folder / "repository"
    for path in paths:
        (repository / path).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, repository / path)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *arguments], cwd=repository, check=True)
    return f"git+file://{repository}"


def install_and_use(requirement, folder, build):
    python = folder / "venv/bin/python"
    subprocess.run(
        [sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", folder / "venv"], check=True
    )
    install = [
        python,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-index",
        "--no-build-isolation",
        "--no-cache-dir",
        requirement,
    ]
    subprocess.run(install, env=environment(build), cwd=folder, check=True)
    subprocess.run([python, "-c", USE], env=environment(None), cwd=folder, check=True, timeout=120)
