# For compose.yaml, where the name `tokend` has an address for each replica.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tokend
    dns_sd_configs:
      - { names: [tokend], type: A, port: 8081, refresh_interval: 10s }
