# For a Prometheus in the cluster that may list pods. It finds the pool and the sidecars, as a job each.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: tokend
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: tokend-monitor
        action: keep
      - source_labels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_label_app_kubernetes_io_name]
        separator: /
        replacement: tokend/$1
        target_label: job
      # The metrics adapter needs these two.
      - { source_labels: [__meta_kubernetes_namespace], target_label: namespace }
      - { source_labels: [__meta_kubernetes_pod_name], target_label: pod }
