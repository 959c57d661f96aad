# Prometheus rules for a replicated cluster of paramd, and for followers. They take each cluster to be one Prometheus job.
groups:
  - name: paramd-replication
    rules:
      - alert: ParamdPartitionUnavailable
        expr: max by (job) (paramd_cluster_unavailable_partitions) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No member serves {{ $value }} partitions, so training stands still. paramctl members says who had them."

      - alert: ParamdFailoverOff
        expr: paramd_etcd_reachable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use etcd. If a member fails now, its partitions wait until etcd is back."

      - alert: ParamdCopiesMissing
        expr: max by (job) (paramd_cluster_missing_copies) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} copies are missing. Check that enough members are up, and that they have the memory."

      - alert: ParamdMoveStuck
        expr: >-
          max by (job) (paramd_cluster_moving_partitions) > 0
          and on (job) sum by (job) (increase(paramd_member_copied_bytes_total[5m])) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partitions should move, and nothing is being copied. The members' logs say why."

      - alert: ParamdCopiesLag
        expr: paramd_member_lag_seconds > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Changes on {{ $labels.instance }} wait {{ $value | humanizeDuration }} for their copies."

  - name: paramd-followers
    rules:
      - alert: ParamdFollowerLag
        expr: paramd_follower_lag_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The follower {{ $labels.instance }} is {{ $value | humanizeDuration }} behind its source. Its status page says why."
