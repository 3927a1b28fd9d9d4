apiVersion: v1
kind: ConfigMap
metadata: {name: fidfleet-watches}
data:
  fidfleet.toml: |
    [[watch]]
    name = "dcgan-faces"
    checkpoints = "s3://runs/faces/step-*.pt"
    generator = "dcgan"
    reference = "celeba"
    samples = 50000
    schedule = "0 2 * * *"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: fidfleet-nightly}
spec:
  replicas: 1
  selector: {matchLabels: {app: fidfleet-nightly}}
  template:
    metadata:
      labels: {app: fidfleet-nightly}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      volumes: [{name: watches, configMap: {name: fidfleet-watches}}]
      containers:
        - name: nightly
          image: fidfleet
          args: [nightly]
          envFrom: [{secretRef: {name: fidfleet}}]
          volumeMounts: [{name: watches, mountPath: /home/fidfleet/work}]
          resources: {requests: {cpu: "1", memory: 2Gi}}
