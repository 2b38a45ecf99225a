# Unset, this is 1 on embedded NATS, and 2 with sidecar.settings.nats.url.
replicas:
# Allows several pods on embedded NATS. Each then knows only its own rows: an event id or a retry can land
# once through each pod, and a statement through one pod does not wait for the rows that another holds.
independentPods: false

service:
  type: ClusterIP
  port: 8124
  annotations: {}

ingress:
  enabled: false
  host: ""
  className: ""
  annotations: {}
  # A Secret of the type kubernetes.io/tls for the host. For TLS on the pods themselves, see sidecar.tlsSecret.
  tlsSecret: ""
  # "/" also publishes ClickHouse's protocol, and so passes queries on to ClickHouse.
  paths: [/v1]

networkPolicy:
  enabled: false
  # Who may reach each port, written as the `from` of a rule. Prometheus needs the ops port.
  ingestFrom: []
  opsFrom: []
  # If there are any rules here, the pods reach nothing else. They need DNS, ClickHouse, and any external
  # NATS or jwks_url.
  egress: []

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
# A constraint is given the labels of the gateway's pods as its labelSelector.
topologySpreadConstraints:
  - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
  - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
# Containers of your own in each pod. They can mount sidecar.extraVolumes.
extraContainers: []

# helm/library/values.yaml has all of these. Three are required:
#   image.repository, settings.clickhouse.url, and settings.tenants.default.keys, .jwt or .allow_anonymous
sidecar:
  settings:
    server:
      listen: 0.0.0.0:8124
  # Without settings.nats.url the gateway is a StatefulSet with a volume for its pod; with it, a Deployment.
  storage:
    claimTemplate:
      size: 16Gi
  readinessProbe: true
  # A pod goes on serving for this long after it is deleted, while the Service stops sending to it.
  workloadStopSeconds: 5
