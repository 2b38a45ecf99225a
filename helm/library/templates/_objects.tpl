{{/* The objects beside the workload: the settings, and what the Prometheus Operator reads. */}}
{{- define "sidecar.objects" -}}
{{- $values := .Values.sidecar -}}
apiVersion: v1
kind: ConfigMap
{{ include "sidecar.metadata" (list . dict) }}
data:
  sidecar.toml: |
    {{- include "sidecar.settingsFile" . | trim | nindent 4 }}
{{- if $values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "sidecar.metadata" (list . $values.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "sidecar.podLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: sidecar-ops
      path: /metrics
      interval: {{ $values.podMonitor.interval }}
      scheme: {{ include "sidecar.opsScheme" . }}
      {{- with $values.podMonitor.tlsConfig }}
      tlsConfig: {{ toJson . }}
      {{- end }}
{{- end }}
{{- if $values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "sidecar.metadata" (list . $values.prometheusRule.labels) }}
spec:
  {{- .Subcharts.sidecar.Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes (list root labels). */}}
{{- define "sidecar.metadata" -}}
{{- $root := index . 0 -}}
{{- $ours := dict "app.kubernetes.io/instance" $root.Release.Name "app.kubernetes.io/managed-by" $root.Release.Service -}}
metadata:
  name: {{ include "sidecar.name" $root }}
  labels: {{ merge dict (index . 1 | default dict) $ours | toJson }}
{{- end }}
