# For `promtool test rules`. Each alert fires for the job or replica with the fault, and for no other.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: replicas stop answering
    interval: 1m
    input_series:
      - { series: 'up{job="tokend/a", instance="a1"}', values: 1x4 0x20 }
      - { series: 'up{job="tokend/b", instance="b1"}', values: 1x25 }
      - { series: 'up{job="tokend/b", instance="b2"}', values: 1x4 0x20 }
      - { series: 'up{job="other", instance="c1"}', values: 0x25 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 5m, exp_samples: [] }
      - expr: &firing count by (alertname, job, instance) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="TokendDown", job="tokend/a"}', value: 1 }
          - { labels: '{alertname="TokendReplicaDown", job="tokend/a", instance="a1"}', value: 1 }
          - { labels: '{alertname="TokendReplicaDown", job="tokend/b", instance="b2"}', value: 1 }

  - name: discovery finds nothing
    interval: 1m
    input_series:
      - { series: 'up{job="tokend", instance="a1"}', values: 1x4 stale }
    promql_expr_test:
      - { expr: *firing, eval_time: 8m, exp_samples: [] }
      - expr: *firing
        eval_time: 12m
        exp_samples: [{ labels: '{alertname="TokendMissing"}', value: 1 }]

  - name: one model has two fingerprints
    interval: 1m
    input_series:
      - &alive { series: 'up{job="tokend"}', values: 1x40 }
      - { series: 'tokend_model_info{job="a", instance="1", model="m", fingerprint="x"}', values: 1x9 }
      - { series: 'tokend_model_info{job="a", instance="2", model="m", fingerprint="y"}', values: 1x9 }
      - { series: 'tokend_model_info{job="b", instance="3", model="m", fingerprint="x"}', values: 1x9 }
      - { series: 'tokend_model_info{job="b", instance="4", model="m", fingerprint="x"}', values: 1x9 }
      - { series: 'tokend_model_info{job="b", instance="4", model="n", fingerprint="y"}', values: 1x9 }
    alert_rule_test:
      - alertname: TokendFingerprintsDiffer
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: a, model: m }
            exp_annotations:
              summary: Replicas have different files for m, so ids may differ. Pin one revision.

  - name: requests fail, and the callers' own mistakes do not count
    interval: 1m
    input_series:
      - *alive
      - { series: 'tokend_requests_total{job="a", status="OK"}', values: 0+10000x20 }
      - { series: 'tokend_requests_total{job="a", status="INTERNAL"}', values: 0+20x20 }
      - { series: 'tokend_requests_total{job="a", status="RESOURCE_EXHAUSTED"}', values: 0+50x20 }
      - { series: 'tokend_requests_total{job="b", status="OK"}', values: 0+10000x20 }
      - { series: 'tokend_requests_total{job="b", status="INTERNAL"}', values: 0+5x20 }
      - { series: 'tokend_requests_total{job="b", status="RESOURCE_EXHAUSTED"}', values: 0+200x20 }
      - { series: 'tokend_requests_total{job="c", status="INVALID_ARGUMENT"}', values: 0+9000x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="TokendInternalErrors", job="a"}', value: 1 }
          - { labels: '{alertname="TokendRefusingRequests", job="b"}', value: 1 }

  - name: saturation lasts, and a burst does not count
    interval: 1m
    input_series:
      - *alive
      - { series: 'tokend_saturation{job="a", instance="1"}', values: 0.9x20 }
      - { series: 'tokend_saturation{job="b", instance="2"}', values: 0.5x7 1x7 0.5x7 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="TokendSaturated", job="a"}', value: 1 }]

  - name: short requests wait, and long ones may
    interval: 1m
    input_series:
      - *alive
      - { series: 'tokend_queue_wait_seconds_bucket{job="a", lane="short", le="0.05"}', values: 0+90x20 }
      - { series: 'tokend_queue_wait_seconds_bucket{job="a", lane="short", le="0.1"}', values: 0+100x20 }
      - { series: 'tokend_queue_wait_seconds_bucket{job="a", lane="short", le="+Inf"}', values: 0+100x20 }
      - { series: 'tokend_queue_wait_seconds_bucket{job="b", lane="long", le="0.05"}', values: 0x20 }
      - { series: 'tokend_queue_wait_seconds_bucket{job="b", lane="long", le="0.1"}', values: 0+100x20 }
      - { series: 'tokend_queue_wait_seconds_bucket{job="b", lane="long", le="+Inf"}', values: 0+100x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="TokendShortRequestsWait", job="a"}', value: 1 }]

  - name: workers keep restarting, and one restart does not count
    interval: 1m
    input_series:
      - *alive
      - { series: 'tokend_worker_restarts_total{job="a", instance="1"}', values: 0x15 1 2 3 3 }
      - { series: 'tokend_worker_restarts_total{job="a", instance="2"}', values: 7x15 8 8 8 8 }
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: [{ labels: '{alertname="TokendWorkersRestarting", job="a", instance="1"}', value: 1 }]

  - name: a reload stays failed, and one that was mended does not count
    interval: 1m
    input_series:
      - *alive
      - { series: 'tokend_reload_failed{job="a", instance="1"}', values: 0x4 1x10 }
      - { series: 'tokend_reload_failed{job="a", instance="2"}', values: 0x4 1 1 0x8 }
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples: [{ labels: '{alertname="TokendReloadFailed", job="a", instance="1"}', value: 1 }]

  - name: a model stays forwarded, and following an engine's restart does not count
    interval: 1m
    input_series:
      - *alive
      - { series: 'tokend_upstream_forwarding{job="a", instance="1"}', values: 0x4 1x10 }
      - { series: 'tokend_upstream_forwarding{job="a", instance="2", model="m"}', values: 0x8 1 0x5 }
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: [{ labels: '{alertname="TokendDiffersFromEngine", job="a", instance="1"}', value: 1 }]
