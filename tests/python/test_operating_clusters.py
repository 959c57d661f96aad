"""What an operator sees of a replicated cluster, and does to it: paramctl, metrics, alerts and the status page."""

import json
import re
import subprocess
import urllib.request

import numpy as np
import pytest

import paramd
from conftest import DAEMON_ENVIRONMENT
from harness.browser import Browser
from harness.members import Cluster
from harness.tasks import BUILD, PARAMD, ROOT, environment, free_addresses, wait_for

HOSTILE_ZONE = '<img src=x onerror=alert(1)>"\u202e'


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, env=environment(**DAEMON_ENVIRONMENT), timeout=120)


def paramctl(*arguments):
    return run(BUILD / "bin/paramctl", *arguments)


def http_address(member):
    return member.daemon.wait_for_log(r"status page is at http://(\S+)/")[1]


def get(member, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{http_address(member)}{path}", timeout=60) as answer:
        return answer.read().decode()


def metrics_of(member):
    samples = (line.rsplit(" ", 1) for line in get(member, "/metrics").splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in samples}


def filled_table(cluster, rows=1000, dim=4):
    table = paramd.EmbeddingTable(cluster.addresses, "items", dim, optimizer=paramd.SGD(1.0))
    table.push(np.arange(rows), np.ones((rows, dim), np.float32))
    return table


def test_members_tables_and_metrics_through_a_failure():
    with Cluster(3, "--partitions", "6", "--http", "0") as cluster:
        cluster.wait_until_settled()
        first, second, third = cluster.members
        filled_table(cluster)
        report = first.report()
        assert (report["name"], report["copies"], report["missing_copies"]) == (cluster.prefix, 2, 0)
        held = {row["address"]: (row["state"], row["primaries"], row["copies"]) for row in report["members"]}
        assert held == dict.fromkeys(cluster.addresses, ("up", 2, 4))
        assert [row["number"] for row in report["partitions"]] == list(range(6))
        # paramctl waits only briefly for each of the other members.
        for rows in ("members", "partitions"):
            wait_for(lambda rows=rows: all("lag_seconds" in row for row in first.report()[rows]), "every lag")
        assert "PARTITION" not in first.paramctl("members").stdout
        assert first.paramctl("members", "--partitions").stdout.count(" ok ") == 6

        # Any one member stands for all, and each row counts once.
        (table,) = json.loads(second.paramctl("tables", "--json").stdout)["tables"]
        assert (table["name"], table["rows"], table["shards_found"], table["shard_count"]) == ("items", 1000, 6, 6)

        assert "items <partition " in first.paramctl("top", "--seconds", "0.01", "--by", "size").stdout

        text = get(first, "/metrics")
        promtool = [ROOT / "deploy/promtool", "check", "metrics"]
        subprocess.run(promtool, input=text, text=True, check=True, env=environment(LD_PRELOAD=""))
        for name in re.findall(r"paramd_(?!follower_)\w+", (ROOT / "deploy/prometheus/alerts.yaml").read_text()):
            assert f"\n{name} " in text
        metrics = metrics_of(first)
        assert (metrics['paramd_cluster_members{state="up"}'], metrics["paramd_member_copies"]) == (3, 4)

        third.kill()
        cluster.wait_until_settled()
        second.kill()
        wait_for(lambda: metrics_of(first)["paramd_member_primaries"] == 6, "the last member to take over")
        wait_for(lambda: metrics_of(first)['paramd_cluster_members{state="down"}'] == 2, "both to be down")
        metrics = metrics_of(first)
        assert (metrics["paramd_cluster_missing_copies"], metrics["paramd_cluster_unavailable_partitions"]) == (6, 0)
        assert metrics["paramd_member_failovers_total"] >= 3
        assert "no longer a member" in first.paramctl("forget", "--member", third.address).stdout
        targets = f"{third.address},{first.address}"
        printed = paramctl("members", "--target", targets, "--connect-timeout", "0.5")
        assert printed.returncode == 0 and "Missing copies: 6." in printed.stdout
        assert printed.stdout.count(" degraded ") == 6
        assert json.loads(first.paramctl("tables", "--json").stdout)["tables"][0]["rows"] == 1000
        assert len(json.loads(get(first, "/status.json?limit=2"))["cluster"]["partitions"]) == 2


def test_drain_returns_when_the_member_holds_nothing():
    with Cluster(3, "--partitions", "6") as cluster:
        cluster.wait_until_settled()
        table = filled_table(cluster)
        before = table.pull(np.arange(1000))
        drained, kept, _ = cluster.members
        assert "holds nothing" in drained.paramctl("drain").stdout
        assert all(drained.address not in row["in_sync"] for row in drained.report()["partitions"])
        assert json.loads(drained.paramctl("drain", "--json").stdout) == {"drained": drained.address}

        refused = kept.paramctl("drain", check=False)
        assert refused.returncode == 1 and "FAILED_PRECONDITION" in refused.stderr
        assert kept.report()["own"]["state"] == "up"
        drained.kill()
        np.testing.assert_array_equal(table.pull(np.arange(1000)), before)


def test_a_move_shows_its_progress():
    with Cluster(2, "--partitions", "3", "--copy-rate", "256KiB", "--http", "0") as cluster:
        cluster.wait_until_settled()
        filled_table(cluster, rows=50_000, dim=64)
        newcomer = cluster.add()

        def copy_under_way():
            copies = [row["copying"] for row in newcomer.report()["partitions"] if "copying" in row]
            return next((copy for copy in copies if 0 < copy["copied_bytes"] < copy["total_bytes"]), None)

        assert wait_for(copy_under_way, "a copy to be under way")["to"] == newcomer.address
        progress = re.compile(rf"\d+% of .* to {newcomer.address}")
        wait_for(lambda: progress.search(newcomer.paramctl("members").stdout), "the progress to be printed")
        assert sum(metrics_of(member)["paramd_member_bytes_left_to_copy"] for member in cluster.members) > 0
        assert metrics_of(newcomer)["paramd_cluster_moving_partitions"] > 0


def test_forgetting_a_dead_member_and_its_partitions():
    with Cluster(2, "--partitions", "4", "--copies", "1") as cluster:
        cluster.wait_until_settled()
        survivor, dead = cluster.members
        for what in (["--member", dead.address], ["--partition", "0"], ["--partition", "4"]):
            assert survivor.paramctl("forget", *what, check=False).returncode == 1
        dead.kill()
        wait_for(lambda: survivor.report()["unavailable_partitions"] == 2, "the death to be seen")
        assert dead.address in survivor.paramctl("members").stdout.splitlines()[-1]

        wait_for(lambda: survivor.report()["members_by_state"]["down"] == 1, "the member to be down")
        refused = survivor.paramctl("forget", "--member", dead.address, check=False)
        assert refused.returncode == 1 and "2 in all" in refused.stderr and "--accept-loss" in refused.stderr

        number = next(row["number"] for row in survivor.report()["partitions"] if not row["primary"])
        printed = survivor.paramctl("forget", "--partition", str(number), "--json").stdout
        assert json.loads(printed) == {"partition": number} and survivor.report()["unavailable_partitions"] == 1
        survivor.paramctl("forget", "--member", dead.address, "--accept-loss")
        assert [row["address"] for row in survivor.report()["members"]] == [survivor.address]
        cluster.wait_until_settled()


def test_after_etcd_has_lost_the_map_the_tables_can_be_saved_for_a_new_cluster(tmp_path):
    with Cluster(2, "--partitions", "4") as old:
        old.wait_until_settled()
        before = filled_table(old).pull(np.arange(1000))
        old.etcd.wipe()
        old.etcd.start()
        wait_for(lambda: "lost" in old.members[0].report().get("etcd_problem", ""), "the loss to be reported")
        paramd.save(old.addresses, tmp_path / "save")
        with Cluster(2, "--partitions", "6", etcd=old.etcd) as new:
            paramd.restore(new.addresses, tmp_path / "save")
            table = paramd.EmbeddingTable(new.addresses, "items", 4, optimizer=paramd.SGD(1.0))
            np.testing.assert_array_equal(table.pull(np.arange(1000)), before)


def test_the_page_shows_the_cluster_and_that_failover_is_off():
    with Cluster(0, "--partitions", "6", "--http", "0", has_state=False) as cluster, Browser() as page:

        def wait_for_text(selector, text):
            page.wait_for(f"document.querySelector('{selector}')?.textContent.includes({json.dumps(text)})")

        first = cluster.add("--zone", HOSTILE_ZONE)
        page.call("Page.navigate", url=f"http://{http_address(first)}/")
        wait_for_text("#alerts", "The cluster is forming: 1 of the 2 members")
        second = cluster.add()
        wait_for_text("#cluster", "All there")
        wait_for_text("#snapshots", "No partition")
        zones = {row[0]: row[1] for row in page.rows("members")}
        assert zones[f"{first.address} (this one)"] == HOSTILE_ZONE.replace("\u202e", "\\u202e")
        assert second.address in zones and len(page.rows("partitions")) == 6
        assert not page.evaluate("document.querySelector('img')")
        cluster.wait_until_settled()
        assert "\\u202e" in second.paramctl("members").stdout

        cluster.etcd.kill()
        wait_for_text("#alerts", f"Failover is off: etcd at {cluster.etcd.endpoints}")
        assert metrics_of(first)["paramd_etcd_reachable"] == 0
        assert "Failover is off" in first.paramctl("members").stdout
        assert first.paramctl("drain", check=False).returncode != 0
        cluster.etcd.start()
        wait_for(lambda: first.report()["etcd_reachable"], "etcd to be found again")
        second.kill()
        wait_for_text("#alerts", "6 copies are missing. That takes 2 members, and 1 is up.")
        wait_for_text("#snapshots", "6 of its partitions")
        assert not page.reported("Runtime.exceptionThrown")


def test_the_alert_rules_fire_when_they_should():
    done = run(ROOT / "deploy/promtool", "test", "rules", ROOT / "tests/python/alerts_test.yaml")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("command", [["members"], ["drain"], ["forget", "--partition", "0"]])
def test_a_plain_daemon_says_that_it_is_in_no_cluster(client, command):
    done = paramctl(*command, "--target", client.target)
    assert done.returncode == 1 and "started without --etcd" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["drain"], "drain needs --target"),
        (["drain", "--target", "127.0.0.1:1,127.0.0.1:2"], "one --target"),
        (["forget"], "either --member HOST:PORT or --partition N"),
        (["forget", "--member", "127.0.0.1:1", "--partition", "0"], "either --member"),
        (["forget", "--partition", "4294967296"], "the number of a partition"),
        (["forget", "--member", "nameless"], "--member: "),
    ],
)
def test_bad_usage(arguments, message):
    done = paramctl(*arguments)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    "flag", ["etcd-prefix=a", "copies=3", "partitions=8", "advertise=a:1", "zone=a", "copy-rate=1M", "etcd-ca=a"]
)
def test_settings_of_a_cluster_are_refused_without_etcd(flag):
    done = run(PARAMD, f"--{flag}", "--check-config")
    assert done.returncode == 2 and f"--{flag.split('=')[0]}, from a flag, needs --etcd" in done.stderr


def test_checking_the_settings_needs_no_etcd_and_finds_a_bad_one():
    assert run(PARAMD, "--etcd", free_addresses(1)[0], "--check-config").returncode == 0
    done = run(PARAMD, "--etcd", "http://127.0.0.1:1", "--check-config")
    assert done.returncode == 2 and "not the URL" in done.stderr


def test_the_daemon_takes_the_settings_of_the_deployment_examples(tmp_path):
    config = tmp_path / "member.conf"
    config.write_text(re.sub(r"^#(?=\w)", "", (ROOT / "deploy/systemd/member.conf").read_text(), flags=re.M))
    done = run(PARAMD, "--config", config, "--check-config")
    assert done.returncode == 0 and "zone = rack-1" in done.stdout, done.stderr

    manifest = re.sub(r"\$\((\w+)\)", r"\1", (ROOT / "deploy/kubernetes/statefulset.yaml").read_text())
    done = run(PARAMD, *re.findall(r"^ +- (--\S+)$", manifest, flags=re.M), "--check-config")
    assert done.returncode == 0 and "zone = NODE" in done.stdout, done.stderr
