# Grafana reads this twice: once for its data source, and once for its dashboards.
apiVersion: 1
datasources:
  - {name: Prometheus, type: prometheus, url: "http://prometheus:9090", isDefault: true}
providers:
  - {name: fidfleet, type: file, options: {path: /dashboards}}
