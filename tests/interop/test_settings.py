"""Config files and the environment, on the daemon itself. tests/unit/settings_test.c has their spellings."""

import socket
import subprocess

from harness.tasks import PARAMD, Daemon, environment
from harness.worker import Worker


def check_config(*flags, **env):
    command = [PARAMD, *flags, "--check-config"]
    return subprocess.run(command, capture_output=True, text=True, timeout=30, env=environment(**env))


def test_a_daemon_starts_from_a_file_that_notepad_saved(tmp_path):
    (tmp_path / "cluster.json").write_text('{"store": ["far.invalid:1", "localhost:0"]}', "utf-16")
    config = tmp_path / "ps.conf"
    config.write_text("cluster = @cluster.json \r\n\r\n job = store\r\ntask = 0\r\ndevices = 2\r\n", "utf-8-sig")
    with Daemon("--task", "1", env={"PARAMD_CONFIG": str(config), "PARAMD_DEVICES": "3"}) as daemon:
        assert Worker(daemon.address).devices[-1].name == "/job:store/replica:0/task:1/device:CPU:2"


def test_check_config_opens_no_port_and_prints_a_file_with_the_same_settings(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cluster = f'{{"ps": ["127.0.0.1:{taken.getsockname()[1]}"]}}'
        done = check_config("--cluster", cluster, "--job=ps", "--task=0", PARAMD_IDLE_EXIT="1.5h")
    assert (done.returncode, done.stderr) == (0, "")
    assert "idle-exit = 90min  # from the environment" in done.stdout
    (tmp_path / "again.conf").write_text(done.stdout)
    again = check_config("--config", tmp_path / "again.conf").stdout
    assert [line.split("  #")[0] for line in again.splitlines()] == [
        line.split("  #")[0] for line in done.stdout.splitlines()
    ]


def test_mistakes_are_named(tmp_path):
    config = tmp_path / "ps.conf"
    for text, cause in [
        ("\ntreads = 2", f"{config}: line 2: unknown key treads; did you mean threads?"),
        ("ps_hosts = a:1\njob = ps\ntask = 1", "none has the index 1"),
    ]:
        config.write_text(text)
        done = check_config("--config", config)
        assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
    assert "No such file" in check_config("--config", tmp_path / "absent.conf").stderr
    done = check_config(PARAMD_TREADS="2")
    assert done.returncode == 0 and "PARAMD_TREADS is not a setting" in done.stderr
