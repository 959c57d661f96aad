from harness import pip_installs


def test_pip_builds_the_package_from_a_fresh_clone(tmp_path):
    sources = ["pyproject.toml", "LICENSE", "Makefile", "client", "common", "deploy", "proto", "server", "tests"]
    pip_installs.install_and_use(pip_installs.commit(sources, tmp_path), tmp_path, None)
