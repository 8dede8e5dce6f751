# For a scrape job named flotilla.
groups:
  - name: flotilla
    rules:
      - alert: FlotillaMemberDown
        expr: up{job="flotilla"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The member does not answer. The cluster can take one failure fewer.
      - alert: FlotillaNoPrimary
        expr: etcd_server_has_leader{job="flotilla"} == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The member knows no primary. If all say so, the quorum is lost.
      - alert: FlotillaFrequentElections
        expr: increase(etcd_server_leader_changes_seen_total{job="flotilla"}[15m]) > 6
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: More elections than a rolling restart causes. Look at the disks, the network and other users of the cores.
      - alert: FlotillaPeerUnreachable
        expr: rate(etcd_network_peer_sent_failures_total{job="flotilla"}[1m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Messages to member {{ $labels.To }} are being lost.
      - alert: FlotillaSlowNetwork
        expr: histogram_quantile(0.99, rate(etcd_network_peer_round_trip_time_seconds_bucket{job="flotilla"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Round trips to member {{ $labels.To }} take a quarter of the default election timeout.
      - alert: FlotillaSlowDisk
        expr: histogram_quantile(0.99, rate(etcd_disk_wal_fsync_duration_seconds_bucket{job="flotilla"}[5m])) > 0.025
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Log writes are slow. Run flotilla doctor on the host.
      - alert: FlotillaNearQuota
        expr: etcd_mvcc_db_total_size_in_bytes{job="flotilla"} / etcd_server_quota_backend_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Data takes over 80% of the quota. Compact, delete keys or raise the quota.
      - alert: FlotillaFillingUp
        expr: predict_linear(etcd_mvcc_db_total_size_in_bytes{job="flotilla"}[1h], 4 * 3600) > etcd_server_quota_backend_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: At this rate the quota is reached within four hours. Is anything compacting?
      - alert: FlotillaAlarm
        expr: flotilla_alarm{job="flotilla"} == 1
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.alarm }} alarm is raised, and writes are refused.
      - alert: FlotillaStoreSetAside
        expr: flotilla_stores_set_aside{job="flotilla"} > 0
        labels: {severity: warning}
        annotations:
          summary: The member has rebuilt itself. Its log says why. Look at store.aside-N in its data directory, then delete it.
      - alert: FlotillaMemberReplaced
        expr: increase(flotilla_members_replaced_total{job="flotilla"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A member had lost its data, and this primary replaced it. Find out why.
      - alert: FlotillaMemberCatchingUp
        expr: flotilla_member_catch_up_ratio{job="flotilla"} < 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Member {{ $labels.member }} is still being sent the data, and has {{ $value | humanizePercentage }} of it.
      - alert: FlotillaOverloaded
        expr: rate(flotilla_requests_refused_total{job="flotilla"}[1m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests are being refused as too many.
      - alert: FlotillaExecutorSaturated
        expr: rate(flotilla_executor_busy_seconds_total{job="flotilla"}[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Executor {{ $labels.core }} has no time to spare.
      - alert: FlotillaFewDescriptors
        expr: process_open_fds{job="flotilla"} / process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: New connections will soon be turned away. Look for a client that leaks them.
      - alert: FlotillaCertificateExpiring
        expr: flotilla_certificate_expiry_timestamp_seconds{job="flotilla"} - time() < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The certificate in {{ $labels.file }} expires within two weeks. Replace the file, which needs no restart.
