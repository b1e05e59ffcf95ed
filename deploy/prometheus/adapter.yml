# For prometheus-adapter. It serves tokend_saturation to the autoscaler of ../kubernetes/pool.yaml.
rules:
  - seriesQuery: tokend_saturation{namespace!="",pod!=""}
    resources:
      overrides:
        namespace: { resource: namespace }
        pod: { resource: pod }
    metricsQuery: avg by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
