from harness.differential import covered_by

# Each runs in groups that have a stock member, whose result must have the same bits.
for op in ("CollectiveReduce", "CollectiveGather", "CollectiveBcastSend", "CollectiveBcastRecv"):
    covered_by("test_collectives.py", op, f"{op}V2")
