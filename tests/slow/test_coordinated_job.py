"""A ParameterServerStrategy job that learns of its failed tasks from TensorFlow's coordination service."""

import pytest

from harness.cluster import Cluster
from harness.coordinator import Coordinator
from harness.tasks import Daemon, Stock

PS_FAILURE = {"error": "PSUnavailableError"}


def start_cluster(leader_kind):
    """Only ps 0 is of that kind."""

    class Ps:
        @staticmethod
        def in_cluster(spec, job, index):
            return (Daemon if index else leader_kind).in_cluster(spec, job, index)

    return Cluster(ps_kind=Ps)


@pytest.mark.parametrize("leader_kind", [Daemon, Stock])
def test_training_survives_a_worker_and_resumes_after_a_ps(leader_kind, tmp_path):
    path = str(tmp_path / "checkpoint")
    with start_cluster(leader_kind) as cluster:
        with Coordinator(cluster, "--coordinated") as coordinator:
            assert coordinator("train", 3) == 3
            coordinator("stall", 1)
            cluster.kill_task("worker", 0)
            cluster.start_task("worker", 0)
            assert coordinator("train", 2) == 6
            coordinator("save", path)

            coordinator("stall", 1)
            cluster.tasks["ps", 1].stop()
            assert coordinator("join") == PS_FAILURE
        cluster.start_task("ps", 1)
        with Coordinator(cluster, "--coordinated") as coordinator:
            assert coordinator("restore", path)
            assert coordinator("train", 1) == 7
            assert coordinator("failed_tasks") == []


def test_the_other_tasks_stay_when_the_leader_restarts():
    with Cluster() as cluster:
        with Coordinator(cluster, "--coordinated") as coordinator:
            coordinator("stall", 1)
            cluster.kill_task("ps", 0)
            assert coordinator("join") == PS_FAILURE
        cluster.start_task("ps", 0)
        with Coordinator(cluster, "--coordinated") as coordinator:
            assert coordinator("train", 2) == 2
            assert coordinator("failed_tasks") == []
            coordinator("stall", 1)
            cluster.kill_task("ps", 1)
            assert coordinator("join") == PS_FAILURE
