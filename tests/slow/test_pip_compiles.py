from harness import packaging


def test_pip_builds_the_package_from_a_fresh_clone(tmp_path):
    sources = ["pyproject.toml", "LICENSE", "Makefile", "client", "common", "deploy", "proto", "server", "tests"]
    packaging.install_and_use(packaging.commit(sources, tmp_path), tmp_path, None)
