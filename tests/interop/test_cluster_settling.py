"""A cluster that says it has settled moves nothing more, also in the moments before its planner has seen a change."""

import pytest

from harness.members import Cluster
from harness.tasks import wait_for


def first_settled_report(cluster):
    """Asks without a pause, so as to be there before the planner."""

    def report_if_settled():
        report = cluster.members[0].report()
        return report if report["is_settled"] and report["members_by_state"]["up"] == len(cluster.members) else None

    return wait_for(report_if_settled, "the cluster to settle", 60, pause=0)


def test_it_waits_for_the_plan_with_more_members_than_partitions():
    with Cluster(2, "--partitions", "2", has_state=False) as cluster:
        cluster.wait_until_settled()
        cluster.add()
        assert sorted(member["copies"] for member in first_settled_report(cluster)["members"]) == [1, 1, 2]


@pytest.mark.parametrize(("zone", "copies"), [("b", 1), ("a", 0)])
def test_it_waits_for_the_plan_only_if_that_wants_the_newcomer(zone, copies):
    with Cluster(2, "--partitions", "1", "--zone", "a", has_state=False) as cluster:
        cluster.wait_until_settled()
        newcomer = cluster.add("--zone", zone)
        held = {member["address"]: member["copies"] for member in first_settled_report(cluster)["members"]}
        assert held[newcomer.address] == copies
