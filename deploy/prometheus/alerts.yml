# A job is one pool, or one workload's sidecars. Its name must start with "tokend".
groups:
  - name: tokend
    rules:
      - alert: TokendDown
        expr: sum by (job) (up{job=~"tokend.*"}) < 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No replica of {{ $labels.job }} answers. Read their logs.

      # Discovery drops a replica that is gone, and then no `up` is left to be 0.
      - alert: TokendMissing
        expr: (count(up{job=~"tokend.*"}) or vector(0)) < 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Prometheus finds no tokend to scrape. Check the replicas and the scrape job.

      - alert: TokendReplicaDown
        expr: up{job=~"tokend.*"} < 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."

      - alert: TokendFingerprintsDiffer
        expr: count by (job, model) (count by (job, model, fingerprint) (tokend_model_info)) > 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Replicas have different files for {{ $labels.model }}, so ids may differ. Pin one revision.

      - alert: TokendInternalErrors
        expr: |
          sum by (job) (rate(tokend_requests_total{status="INTERNAL"}[5m]))
            / sum by (job) (rate(tokend_requests_total[5m])) > 0.001
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} fails requests through its own fault. The log says where."

      - alert: TokendRefusingRequests
        expr: |
          sum by (job) (rate(tokend_requests_total{status="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (job) (rate(tokend_requests_total[5m])) > 0.01
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} refuses requests for lack of room. Add replicas."

      - alert: TokendSaturated
        expr: avg by (job) (avg_over_time(tokend_saturation[5m])) > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} uses over 80% of its CPU. Add replicas, or raise the autoscaler's maximum."

      - alert: TokendShortRequestsWait
        expr: |
          histogram_quantile(0.99,
            sum by (job, le) (rate(tokend_queue_wait_seconds_bucket{lane="short"}[5m]))) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Short requests to {{ $labels.job }} queue for over 50 ms. Look for one busy worker or CPU throttling.

      - alert: TokendWorkersRestarting
        expr: increase(tokend_worker_restarts_total[15m]) > 2
        labels: { severity: warning }
        annotations:
          summary: Workers of {{ $labels.instance }} keep being replaced. Check its memory limit and its log.

      - alert: TokendReloadFailed
        expr: tokend_reload_failed > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not reload, and serves its old files. The log says why."

      - alert: TokendDiffersFromEngine
        expr: tokend_upstream_forwarding > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot match the engine of {{ $labels.model }}, and forwards every body. The log says why."
