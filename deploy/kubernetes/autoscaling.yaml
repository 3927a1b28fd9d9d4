# Needs KEDA, and a Prometheus that scrapes the monitor. It follows the real backlog, which is in
# the store: the lists in Redis never hold more than two tasks for each worker.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: fidfleet-worker}
spec:
  scaleTargetRef: {name: fidfleet-worker}
  minReplicaCount: 0
  maxReplicaCount: 32
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        query: max(fidfleet_shards_pending{queue="default"})
        threshold: "20"  # shards for each worker
        ignoreNullValues: "false"  # an outage is not an empty queue
