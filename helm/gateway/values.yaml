replicas: 2

service:
  type: ClusterIP
  port: 8124
  annotations: {}

imagePullSecrets: []
serviceAccountName: ""
podLabels: {}
podAnnotations: {}
podSecurityContext:
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}

# helm/library/values.yaml has all of these. Three are required:
#   image.repository, settings.clickhouse.url, and settings.tenants.default.keys or .allow_anonymous
sidecar:
  settings:
    server:
      listen: 0.0.0.0:8124
  # Without settings.nats.url the gateway is a StatefulSet with a volume for each pod; with it, a Deployment.
  storage:
    claimTemplate:
      size: 16Gi
  readinessProbe: true
  # A pod goes on serving for this long after it is deleted, while the Service stops sending to it.
  workloadStopSeconds: 5
