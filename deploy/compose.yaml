# Three replicas behind HAProxy, with Prometheus and Grafana. Every port is published on loopback only.
#
#     MODELS=HuggingFaceTB/SmolLM2-135M-Instruct docker compose -f deploy/compose.yaml up --build
name: tokend

services:
  tokend:
    build: ..
    command: [serve, --drain-delay=3, --drain-timeout=20]
    environment:
      TOKEND_MODELS: ${MODELS:-demo}
      # Passed on from the shell, if they are set there.
      HF_TOKEN:
      TOKEND_TOKEN:
    deploy:
      replicas: 3
      resources:
        limits: { cpus: "1", memory: 2g }
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

  haproxy:
    image: haproxy:lts
    environment:
      PROXY_GRPC: 0.0.0.0:50051
      PROXY_HTTP: 0.0.0.0:8080
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8080:8080"]
    depends_on:
      tokend: { condition: service_healthy }
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:latest
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:latest
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/tokend.json
    volumes:
      - ./grafana/dashboard.json:/etc/grafana/tokend.json:ro
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped
