{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $hasIngestPort := include "sidecar.ingestPort" . }}
{{- if and $hasIngestPort (not $policy.ingestFrom) }}
{{- fail "networkPolicy.ingestFrom is empty, so nothing could write. List your clients, as in [{podSelector: {}}] for this namespace" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gateway.name" . }}
  labels:
    {{- include "gateway.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gateway.labels" . | nindent 6 }}
  policyTypes:
    - Ingress
    {{- if $policy.egress }}
    - Egress
    {{- end }}
  {{- /* A rule with an empty `from` would let everyone in, so such a rule is left out. */}}
  ingress:
    {{- if $hasIngestPort }}
    - from: {{ toJson $policy.ingestFrom }}
      ports: [{port: sidecar-ingest}]
    {{- end }}
    {{- with $policy.opsFrom }}
    - from: {{ toJson . }}
      ports: [{port: sidecar-ops}]
    {{- end }}
  {{- with $policy.egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
