# One machine's fleet, with Prometheus and Grafana. README.md in this folder says how to start it.
name: fidfleet

x-fidfleet: &fidfleet
  image: fidfleet
  pull_policy: never  # the orchestrator's service builds it, and no registry has it
  restart: unless-stopped
  init: true
  depends_on: [redis]
  environment:
    FIDFLEET_STORE: ${FIDFLEET_STORE:?give an s3:// URL}
    FIDFLEET_BROKER: redis://:${REDIS_PASSWORD:?choose one of letters and digits}@redis:6379/0
    AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?}
    AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?}
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:

services:
  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?}"]
    ports: ["127.0.0.1:6379:6379"]

  orchestrator:
    <<: *fidfleet
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [orchestrator]

  worker:
    <<: *fidfleet
    command: [worker]
    volumes: ["cache:/home/fidfleet/.cache"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  monitor:
    <<: *fidfleet
    command: [monitor, --host, 0.0.0.0, --port, "9310"]
    ports: ["127.0.0.1:9310:9310"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose one}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./monitoring/grafana.yml:/etc/grafana/provisioning/datasources/fidfleet.yml:ro
      - ./monitoring/grafana.yml:/etc/grafana/provisioning/dashboards/fidfleet.yml:ro
      - ./monitoring/dashboard.json:/dashboards/fidfleet.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  cache:
  prometheus:
