"""pip installs the package, with no index, from a wheel and from a git URL. tests/slow also compiles it."""

import subprocess
import sys

import pytest

from harness import pip_installs
from harness.tasks import BUILD, ROOT


def test_from_a_wheel(tmp_path):
    command = [sys.executable, "-B", ROOT / "client/python/paramd_build.py", tmp_path]
    subprocess.run(command, env=pip_installs.environment(BUILD), check=True)
    pip_installs.install_and_use(*tmp_path.glob("*.whl"), tmp_path, BUILD)


@pytest.mark.parametrize("suffix", ["", "#subdirectory=client/python"])
def test_from_git(tmp_path, suffix):
    url = pip_installs.commit(["pyproject.toml", "LICENSE", "client/python", "common/base/version.h"], tmp_path)
    pip_installs.install_and_use(url + suffix, tmp_path, BUILD)
