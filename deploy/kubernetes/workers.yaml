# One GPU for each pod. autoscaling.yaml sets the number of pods.
apiVersion: apps/v1
kind: Deployment
metadata: {name: fidfleet-worker}
spec:
  selector: {matchLabels: {app: fidfleet-worker}}
  template:
    metadata:
      labels: {app: fidfleet-worker}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      # A worker hands its shard back at once, so it needs no time to finish it.
      terminationGracePeriodSeconds: 20
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      volumes: [{name: cache, emptyDir: {}}]
      containers:
        - name: worker
          image: fidfleet
          args: [worker, --device, "cuda:0", --heartbeat-file, /tmp/heartbeat]
          envFrom: [{secretRef: {name: fidfleet}}]
          volumeMounts: [{name: cache, mountPath: /home/fidfleet/.cache}]
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          # A worker that cannot compute, or cannot use the store, leaves the file untouched.
          readinessProbe:
            exec: {command: [sh, -c, 'test -n "$(find /tmp/heartbeat -mmin -1)"']}
          # The heartbeat also stops while Redis is down, which a worker outlasts by itself.
          livenessProbe:
            exec: {command: [sh, -c, 'test -n "$(find /tmp/heartbeat -mmin -15)"']}
            initialDelaySeconds: 120
            periodSeconds: 60
