# Orchestrators take turns, so the second is a standby.
apiVersion: apps/v1
kind: Deployment
metadata: {name: fidfleet-orchestrator}
spec:
  replicas: 2
  selector: {matchLabels: {app: fidfleet-orchestrator}}
  template:
    metadata:
      labels: {app: fidfleet-orchestrator}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: orchestrator
          image: fidfleet
          args: [orchestrator]
          envFrom: [{secretRef: {name: fidfleet}}]
          resources: {requests: {cpu: 250m, memory: 512Mi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: fidfleet-monitor}
spec:
  replicas: 1
  selector: {matchLabels: {app: fidfleet-monitor}}
  template:
    metadata:
      labels: {app: fidfleet-monitor}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: monitor
          image: fidfleet
          args: [monitor, --host, 0.0.0.0, --port, "9310"]
          envFrom: [{secretRef: {name: fidfleet}}]
          resources: {requests: {cpu: 100m, memory: 512Mi}}
          # Not /healthz: it fails during an outage, which is when the monitor is needed.
          readinessProbe: {tcpSocket: {port: 9310}}
          livenessProbe: {tcpSocket: {port: 9310}, initialDelaySeconds: 30}
---
apiVersion: v1
kind: Service
metadata: {name: fidfleet-monitor}
spec:
  selector: {app: fidfleet-monitor}
  ports: [{name: http, port: 9310}]
