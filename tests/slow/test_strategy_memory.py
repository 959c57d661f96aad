"""A ps's memory stays flat under a real coordinator and worker."""

from harness.cluster import Cluster
from harness.coordinator import Coordinator


def test_memory_is_flat_over_20000_steps():
    with Cluster(ps=1) as cluster, Coordinator(cluster) as coordinator:
        sizes = []
        for _ in range(11):
            steps = coordinator("train", 2000, timeout=600)
            sizes.append(cluster.tasks["ps", 0].memory_mb())
    print("MB after each 2,000 steps:", *(f"{size:.1f}" for size in sizes))
    assert steps == 22_000 and sizes[-1] - sizes[0] < 2
