# In a chart that depends on this one, these values go under `sidecar:`.

image:
  # Required. No image is published: build the Dockerfile and push it.
  repository: ""
  # The chart's appVersion if empty. It may end in a digest: 0.3.0@sha256:…
  tag: ""
  pullPolicy: IfNotPresent

# The settings file, written as YAML. Running pods adopt a change without a restart.
# A secret, or a setting that names a file, is a reference:
#   clickhouse:
#     password: {secretKeyRef: {name: clickhouse, key: password}}
settings:
  server:
    listen: 127.0.0.1:8124
    # The kubelet and Prometheus call the pod's address. On an IPv6 cluster: "[::]:9124".
    ops_listen: 0.0.0.0:9124
    drain_timeout: 20s
    # Processes that take inserts. Give each a core, and about 100Mi more memory.
    workers: 1

# A Secret of the type kubernetes.io/tls. The ingest port then speaks TLS, and takes up a renewal by itself.
tlsSecret: ""

# Where rows wait, unless settings.nats.url is set. Choose one.
storage:
  # A volume for each pod of a StatefulSet. It must hold all tenants' budgets together.
  claimTemplate:
    size: ""
    storageClassName: ""
  # A claim of your own, for a workload that never has two pods at once.
  existingClaim: ""
  # An emptyDir: the rows that a pod holds when it is deleted are lost.
  acceptDataLoss: false

# How long the sidecar goes on taking rows while your own containers stop. Then it drains, even if they still run.
# The pod's grace period is this, plus settings.server.drain_timeout, plus 15 seconds.
workloadStopSeconds: 30

# A sidecar's readiness is its pod's: with this on, a NATS outage takes your pods out of their Services.
readinessProbe: false
# How long a start may take. Embedded NATS reads its whole store after a crash.
startupSeconds: 600

plugins:
  # pip requirements, installed each time a pod starts. Turn them on in settings.plugins.enabled.
  install: []

resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 1Gi

securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault

# For the sidecar and for the container that installs plugins.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# Both need the Prometheus Operator. `labels` are those that your Prometheus selects by.
podMonitor:
  enabled: false
  interval: 30s
  # With settings.server.ops_tls: how Prometheus checks the certificate, such as {serverName: ingest.example}.
  tlsConfig: {}
  labels: {}
# The rules cover every sidecar that a Prometheus scrapes, so turn them on in one release only.
prometheusRule:
  enabled: false
  labels: {}
