{{/* A StatefulSet's name may have 52 characters, since a hash is added to it in a label. */}}
{{- define "gateway.name" -}}
{{ contains "gateway" .Release.Name | ternary .Release.Name (printf "%s-gateway" .Release.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "gateway.labels" -}}
app.kubernetes.io/name: ingest-sidecar
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Pods on embedded NATS know nothing of each other's rows, so only pods that share NATS default to two. */}}
{{- define "gateway.replicas" -}}
{{- if not (kindIs "invalid" .Values.replicas) -}}
  {{- int .Values.replicas -}}
{{- else if eq (include "sidecar.storage" .) "nats" -}}
  2
{{- else -}}
  1
{{- end -}}
{{- end }}
