# Run with `promtool test rules alerts.test.yml`.
# Each check lists every alert that fires, so it also shows that no other alert fires.
# OutboxdLatencyHigh is tested on a relay's own histogram, in crates/e2e/tests/relay/operations/telemetry.rs.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy leader and its standby
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_database_up{job="relay", instance="b", outbox="orders"}
        values: 1x150
      - series: outboxd_leader{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_leader{job="relay", instance="b", outbox="orders"}
        values: 0x150
      - series: outboxd_blocked{job="relay", instance="a", outbox="orders"}
        values: 0x150
      - series: outboxd_blocked{job="relay", instance="b", outbox="orders"}
        values: 0x150
      - series: outboxd_has_leader{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_oldest_pending_seconds{job="relay", instance="a", outbox="orders"}
        values: 2x150
      - series: outboxd_lag_seconds{job="relay", instance="a", outbox="orders"}
        values: 2x150
      - series: outboxd_held_keys{job="relay", instance="a", outbox="orders"}
        values: 0x150
      - series: outboxd_stuck_keys{job="relay", instance="a", outbox="orders"}
        values: 0x150
      - series: outboxd_retained_log_bytes{job="relay", instance="a", outbox="orders"}
        values: 50000x150
      - series: outboxd_oldest_transaction_seconds{job="relay", instance="a", outbox="orders"}
        values: 30x150
      - series: outboxd_published_events_total{job="relay", instance="a", outbox="orders"}
        values: 0+6000x150
      - series: outboxd_retries_total{job="relay", instance="a", outbox="orders"}
        values: 0+1x150
      - series: outboxd_leases_total{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_pruned_events_total{job="relay", instance="a", outbox="orders"}
        values: 0+6000x150
      - series: outboxd_prune_failures_total{job="relay", instance="a", outbox="orders"}
        values: 0x150
      - series: outboxd_publish_latency_seconds_bucket{job="relay", instance="a", outbox="orders", le="1"}
        values: 0+6000x150
      - series: outboxd_publish_latency_seconds_bucket{job="relay", instance="a", outbox="orders", le="60"}
        values: 0+6000x150
      - series: outboxd_publish_latency_seconds_bucket{job="relay", instance="a", outbox="orders", le="+Inf"}
        values: 0+6000x150
    promql_expr_test:
      - expr: &firing count by (alertname, severity, job, outbox) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 2h
        exp_samples: []

  - name: a failover, a brief outage and a transient refusal
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x5 stale
      - series: outboxd_database_up{job="relay", instance="b", outbox="orders"}
        values: 1x60
      - series: outboxd_has_leader{job="relay", instance="b", outbox="orders"}
        values: 1x5 0 1x50
      - series: outboxd_leases_total{job="relay", instance="b", outbox="orders"}
        values: 0x6 1x50
      - series: outboxd_blocked{job="relay", instance="b", outbox="orders"}
        values: 0x6 1 1 1 0x50
      - series: outboxd_held_keys{job="relay", instance="b", outbox="orders"}
        values: 0x6 1x5 0x40
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: []
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples: []

  - name: nothing is scraped
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - labels: '{alertname="OutboxdMetricsAbsent", severity="critical"}'
            value: 1

  - name: one of two outboxes is no longer scraped
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x9 stale
      - series: outboxd_database_up{job="relay", instance="a", outbox="payments"}
        values: 1x30
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - labels: '{alertname="OutboxdOutboxVanished", severity="critical", job="relay", outbox="orders"}'
            value: 1

  - name: one relay loses the database, and then both
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 0x30
      - series: outboxd_database_up{job="relay", instance="b", outbox="orders"}
        values: 1x9 0x20
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - labels: '{alertname="OutboxdDatabaseDown", severity="critical", job="relay", outbox="orders"}'
            value: 1

  - name: no leader
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_has_leader{job="relay", instance="a", outbox="orders"}
        values: 0x30
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - labels: '{alertname="OutboxdNoLeader", severity="critical", job="relay", outbox="orders"}'
            value: 1

  - name: the leader is blocked
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_leader{job="relay", instance="a", outbox="orders"}
        values: 1x30
      - series: outboxd_blocked{job="relay", instance="a", outbox="orders"}
        values: 1x30
      - series: outboxd_leader{job="relay", instance="b", outbox="orders"}
        values: 0x30
      - series: outboxd_blocked{job="relay", instance="b", outbox="orders"}
        values: 0x30
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - labels: '{alertname="OutboxdBlocked", severity="critical", job="relay", outbox="orders"}'
            value: 1
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - labels: '{alertname="OutboxdBlocked", severity="critical", job="relay", outbox="orders"}'
            value: 1

  - name: a blocked relay has no lease
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_leader{job="relay", instance="a", outbox="orders"}
        values: 0x30
      - series: outboxd_blocked{job="relay", instance="a", outbox="orders"}
        values: 1x30
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - labels: '{alertname="OutboxdBlocked", severity="critical", job="relay", outbox="orders"}'
            value: 1

  - name: only the standby is blocked
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_leader{job="relay", instance="a", outbox="orders"}
        values: 1x30
      - series: outboxd_blocked{job="relay", instance="a", outbox="orders"}
        values: 0x30
      - series: outboxd_leader{job="relay", instance="b", outbox="orders"}
        values: 0x30
      - series: outboxd_blocked{job="relay", instance="b", outbox="orders"}
        values: 1x30
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - labels: '{alertname="OutboxdStandbyBlocked", severity="warning", job="relay", outbox="orders"}'
            value: 1

  - name: the oldest pending event exceeds the age limit
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_oldest_pending_seconds{job="relay", instance="a", outbox="orders"}
        values: 0+60x30
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - labels: '{alertname="OutboxdBacklogOld", severity="critical", job="relay", outbox="orders"}'
            value: 1

  - name: the CDC lag exceeds the limit
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_lag_seconds{job="relay", instance="a", outbox="orders"}
        values: 0+60x30
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - labels: '{alertname="OutboxdLogLagging", severity="critical", job="relay", outbox="orders"}'
            value: 1

  - name: stuck keys, which both relays report, alert once
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_held_keys{job="relay", instance="a", outbox="orders"}
        values: 3x30
      - series: outboxd_stuck_keys{job="relay", instance="a", outbox="orders"}
        values: 2x30
      - series: outboxd_stuck_keys{job="relay", instance="b", outbox="orders"}
        values: 2x30
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - labels: '{alertname="OutboxdKeysStuck", severity="critical", job="relay", outbox="orders"}'
            value: 1
    alert_rule_test:
      - alertname: OutboxdKeysStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: relay, outbox: orders}
            exp_annotations:
              summary: "Stuck keys in orders: 2"
              description: >-
                An event of each key has been refused max_attempts times. Other keys are still published.
                Run `outboxd held list` for the reasons, and `outboxd held show ID` for the repair.

  - name: keys stay held
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_held_keys{job="relay", instance="a", outbox="orders"}
        values: 3x30
      - series: outboxd_stuck_keys{job="relay", instance="a", outbox="orders"}
        values: 0x30
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - labels: '{alertname="OutboxdKeysHeld", severity="warning", job="relay", outbox="orders"}'
            value: 1

  - name: the slot retains log
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_retained_log_bytes{job="relay", instance="a", outbox="orders"}
        values: 6000000000x30
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - labels: '{alertname="OutboxdLogRetained", severity="warning", job="relay", outbox="orders"}'
            value: 1

  - name: a transaction stays open
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_oldest_transaction_seconds{job="relay", instance="a", outbox="orders"}
        values: 0+60x90
    promql_expr_test:
      - expr: *firing
        eval_time: 65m
        exp_samples: []
      - expr: *firing
        eval_time: 66m
        exp_samples:
          - labels: '{alertname="OutboxdTransactionOpen", severity="warning", job="relay", outbox="orders"}'
            value: 1

  - name: rows have an unknown status, and a precondition does not hold
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_unknown_status_rows{job="relay", instance="a", outbox="orders"}
        values: 3x30
      - series: outboxd_warnings{job="relay", instance="a", outbox="orders"}
        values: 1x30
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - labels: '{alertname="OutboxdUnknownStatus", severity="critical", job="relay", outbox="orders"}'
            value: 1
          - labels: '{alertname="OutboxdPreconditionViolated", severity="warning", job="relay", outbox="orders"}'
            value: 1

  - name: a tenth of the sends fail
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_published_events_total{job="relay", instance="a", outbox="orders"}
        values: 0+100x30
      - series: outboxd_retries_total{job="relay", instance="a", outbox="orders"}
        values: 0+10x30
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: []
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - labels: '{alertname="OutboxdSendsFailing", severity="warning", job="relay", outbox="orders"}'
            value: 1

  - name: the lease alternates between two relays
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x150
      - series: outboxd_leases_total{job="relay", instance="a", outbox="orders"}
        values: 0x1 1x3 2x3 3x3 4x3 5x3 6x3 7x3
      - series: outboxd_leases_total{job="relay", instance="b", outbox="orders"}
        values: 0x1 1x3 2x3 3x3 4x3 5x3 6x3 7x3
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - labels: '{alertname="OutboxdLeaseFlapping", severity="warning", job="relay", outbox="orders"}'
            value: 1

  - name: pruning fails intermittently, and then permanently
    interval: 1m
    input_series:
      - series: outboxd_database_up{job="relay", instance="a", outbox="orders"}
        values: 1x240
      - series: outboxd_prune_failures_total{job="relay", instance="a", outbox="orders"}
        values: 0+1x240
      - series: outboxd_pruned_events_total{job="relay", instance="a", outbox="orders"}
        values: 0+100x90 9000x150
    promql_expr_test:
      - expr: *firing
        eval_time: 90m
        exp_samples: []
      - expr: *firing
        eval_time: 220m
        exp_samples:
          - labels: '{alertname="OutboxdPruningFails", severity="warning", job="relay", outbox="orders"}'
            value: 1
