# For `promtool test rules`. Each alert fires, alone, on the fault that it is for.
rule_files: [../../tuning/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="flotilla"}', values: 0x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaMemberDown"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'etcd_server_has_leader{job="flotilla"}', values: 0x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaNoPrimary"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'etcd_server_leader_changes_seen_total{job="flotilla"}', values: 0+1x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaFrequentElections"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'etcd_network_peer_sent_failures_total{job="flotilla"}', values: 0+5x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaPeerUnreachable"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'etcd_network_peer_round_trip_time_seconds_bucket{job="flotilla", le="1"}', values: 0+9x20}
      - {series: 'etcd_network_peer_round_trip_time_seconds_bucket{job="flotilla", le="+Inf"}', values: 0+9x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaSlowNetwork"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="flotilla", le="1"}', values: 0+9x20}
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="flotilla", le="+Inf"}', values: 0+9x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaSlowDisk"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'etcd_mvcc_db_total_size_in_bytes{job="flotilla"}', values: 90x20}
      - {series: 'etcd_server_quota_backend_bytes{job="flotilla"}', values: 100x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaNearQuota"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'etcd_mvcc_db_total_size_in_bytes{job="flotilla"}', values: 0+1x20}
      - {series: 'etcd_server_quota_backend_bytes{job="flotilla"}', values: 100x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaFillingUp"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'flotilla_alarm{job="flotilla"}', values: 1x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaAlarm"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'flotilla_requests_refused_total{job="flotilla"}', values: 0+5x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaOverloaded"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'flotilla_executor_busy_seconds_total{job="flotilla"}', values: 0+58x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaExecutorSaturated"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'process_open_fds{job="flotilla"}', values: 90x20}
      - {series: 'process_max_fds{job="flotilla"}', values: 100x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaFewDescriptors"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'flotilla_certificate_expiry_timestamp_seconds{job="flotilla", file="soon"}', values: 1000000x20}
      - {series: 'flotilla_certificate_expiry_timestamp_seconds{job="flotilla", file="later"}', values: 2000000x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaCertificateExpiring"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'flotilla_stores_set_aside{job="flotilla"}', values: 1x20}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaStoreSetAside"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'flotilla_members_replaced_total{job="flotilla"}', values: 0x10 1x10}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaMemberReplaced"}', value: 1}]}
  - interval: 1m
    input_series:
      - {series: 'flotilla_member_catch_up_ratio{job="flotilla", member="slow"}', values: 0+0.01x20}
      - {series: 'flotilla_member_catch_up_ratio{job="flotilla", member="quick"}', values: 0+0.25x4 1x15}
    promql_expr_test:
      - {expr: 'sum by (alertname) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: '{alertname="FlotillaMemberCatchingUp"}', value: 1}]}
