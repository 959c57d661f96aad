# Cases for `promtool test rules`: each alert is quiet through a brief fault, and fires in a long one.
rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 30s
tests:
  - interval: 1m
    input_series:
      - {series: 'paramd_cluster_unavailable_partitions{job="ads",instance="a"}', values: 0x19 2x20}
      - {series: 'paramd_etcd_reachable{job="ads",instance="a"}', values: 1x19 0x20}
      - {series: 'paramd_cluster_missing_copies{job="ads",instance="a"}', values: 8x4 0x14 8x20}
      - {series: 'paramd_cluster_moving_partitions{job="ads",instance="a"}', values: 8x40}
      - {series: 'paramd_member_copied_bytes_total{job="ads",instance="a"}', values: 0+100x19 1900x20}
      - {series: 'paramd_member_copied_bytes_total{job="ads",instance="b"}', values: 0x40}
      - {series: 'paramd_member_lag_seconds{job="ads",instance="a"}', values: 0x2 1 0x15 1x20}
      - {series: 'paramd_follower_lag_seconds{job="ads",instance="c"}', values: 0.05 65 125 185 0.05x15 60+60x20}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 19m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 39m
        exp_samples:
          - {labels: '{alertname="ParamdPartitionUnavailable"}', value: 1}
          - {labels: '{alertname="ParamdFailoverOff"}', value: 1}
          - {labels: '{alertname="ParamdCopiesMissing"}', value: 1}
          - {labels: '{alertname="ParamdMoveStuck"}', value: 1}
          - {labels: '{alertname="ParamdCopiesLag"}', value: 1}
          - {labels: '{alertname="ParamdFollowerLag"}', value: 1}
