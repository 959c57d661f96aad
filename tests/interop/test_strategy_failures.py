"""What a ParameterServerStrategy job sees when its processes are killed."""

import pytest

from harness.cluster import Cluster
from harness.coordinator import Coordinator
from harness.tasks import wait_for


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as started:
        yield started


def test_training_survives_a_worker_and_resumes_after_a_ps(cluster, tmp_path):
    path = str(tmp_path / "checkpoint")
    with Coordinator(cluster) as coordinator:
        assert coordinator("train", 3) == 3
        coordinator("stall", 2)
        cluster.kill_task("worker", 0)
        cluster.start_task("worker", 0)
        assert coordinator("train", 2) == 7
        coordinator("save", path)

        # One step only: a second would be cancelled as it starts, which can cost a stock worker a thread for good.
        coordinator("stall", 1)
        cluster.kill_task("ps", 0)
        assert coordinator("join") == {"error": "UnavailableError", "is_ps_failure": True}
        cluster.start_task("ps", 0)
        restarted = {"error": "AbortedError", "is_ps_failure": True}
        wait_for(lambda: coordinator("train", 1) == restarted, "the coordinator to reach the new ps")
    with Coordinator(cluster) as coordinator:
        assert coordinator("restore", path)
        assert coordinator("train", 1) == 8


def test_the_variables_of_a_vanished_coordinator_are_freed(cluster):
    ps = cluster.tasks["ps", 0]
    with Coordinator(cluster, "--keep-alive", "3") as coordinator:
        coordinator("allocate", 300)
        holding = ps.memory_mb()
    ps.wait_for_log("has expired after 3 s")
    wait_for(lambda: ps.memory_mb() < holding - 250, "the memory to go back")
